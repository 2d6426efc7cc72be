"""The journal of a trace: what the function reads from outside itself, and what it changes there.

An object is *outside* if the function was given it, or read it from a place that is outside. Globals
and classes always are. Everything else the function has made itself, and will make again in the
same way. A body of a loop has a journal of its own, to which more is outside.
"""

import builtins
import collections
import contextlib
import contextvars
import functools
import io
import os
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tapelib import nest
from tapelib.core.chain import ADOPTED
from tapelib.core.foreign import is_pandas
from tapelib.core.operands import SCALARS
from tapelib.core.tensor import Tensor
from tapelib.errors import StateError
from tapelib.following.copies import Origin, copies_of, origin_of_class
from tapelib.following.reachable import named_by, names_in, parts_of, reachable
from tapelib.following.stakes import ATOMS, resolved
from tapelib.following.state.contents import Answer, Length, records_of
from tapelib.following.state.locating import attribute_place, item_place, own_dict
from tapelib.following.state.places import (
    UNBOUND,
    Binding,
    ClassAttribute,
    ClosureCell,
    GeneratorState,
    SavedPlace,
    is_generator,
)
from tapelib.ops.aliasing.adoption import root_of
from tapelib.plumbing.frames import calling_frame, user_line

_CONTAINERS = (list, dict, set, collections.deque)
_UNCHANGING = (tuple, frozenset, types.BuiltinMethodType, types.MethodType, np.dtype, type(np.sum))
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
# Each call of a function in these asks the world, which no guard can see.
_WORLDLY = """
    _io _random _socket _sqlite3 _thread _uuid h5py io mmap nt numpy.lib._npyio_impl posix queue
    secrets socket subprocess time urllib uuid
""".split()  # noqa: SIM905
_WORLDLY_NAMES = (
    "now",
    "today",
    "utcnow",
    "fromfile",
    "input",
    "load",
    "loadtxt",
    "genfromtxt",
    "open",
)
_IDLE_NAMES = ("fspath", "flush", "get_ident", "sleep", "write", "writelines")


def _in_each(method: Callable[..., None]) -> Callable[..., None]:
    """Tell the enclosing journals too."""

    @functools.wraps(method)
    def report(self: "Journal | None", *args: Any) -> None:
        while self is not None:
            method(self, *args)
            self = self.parent

    return report


class Journal:
    def __init__(self, parent: "Journal | None") -> None:
        self.parent = parent
        self.outside: dict[int, Any] = {}
        # By address, each with what it held when the function first read it, or first wrote to it.
        self.reads: dict[Any, SavedPlace] = {}
        self.writes: dict[Any, SavedPlace] = {}
        # What code that is not followed could have read.
        self.exposed: dict[Any, SavedPlace] = {}
        # For a number that was only ever advanced, as by `+= 1`: each operator and operand.
        self.counts: dict[Any, list[tuple[str, Any]]] = {}
        # For a list that was only appended to: the list and the items.
        self.logs: dict[int, tuple[Any, list[Any]]] = {}
        # Those that code which is not followed could draw from, as they were after the last draw.
        self.generators: dict[int, GeneratorState] = {}
        # What the function does that no graph could repeat, and what of that cannot be undone.
        self.unrepeatable: str | None = None
        self.consumed: str | None = None
        # False if the only such thing is to ask the world, as for the time or for a file.
        self.is_stateful = False
        # True if the function may catch an error that depends on the data.
        self.catches = False
        # The places and lists that a body has changed once, for however many times it will run.
        self.stale: set[Any] = set()
        # The places that hold inputs of the graph, and so need no guard.
        self.lifted: set[Any] = set()
        # Each tensor from outside, with its value and the count of writes to its storage.
        self._tensors: dict[int, tuple[Tensor, Any, int]] = {}
        self._assigned: set[Any] = set()
        self._advancing: Any = None
        # What has been dealt with, each as an id and a tag.
        self._done: set[tuple[int, Any]] = set()
        # What turns a draw into an input of the graph. It is given the draw's generator and maker.
        self.on_draw: Callable[[Any, Callable[[], Any]], Any] | None = None

    def root(self) -> "Journal":
        return self if self.parent is None else self.parent.root()

    def is_outside(self, value: Any) -> bool:
        return id(value) in self.outside or isinstance(value, (type, types.ModuleType))

    def mark(self, *values: Any) -> None:
        """Learn that these are outside, and so are their parts that can never change."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if type(value) is Tensor:
                self._tensors.setdefault(id(value), (value, value._value, _writes(value)))
            if type(value) in ATOMS or id(value) in self.outside or isinstance(value, Tensor):
                continue
            self.outside[id(value)] = value
            if isinstance(value, np.ndarray):
                # NumPy computes `2 * a` without telling anyone.
                self._guard_all(value, self.reads)
                pending += [*parts_of(value), resolved(value)]
            elif isinstance(value, (tuple, frozenset)):
                pending += value if type(value) in (tuple, frozenset) else parts_of(value)
            elif isinstance(value, (*_METHODS, staticmethod, classmethod)):
                pending += [getattr(value, "__func__", None), getattr(value, "__self__", None)]
            elif (
                isinstance(value, functools.partial)
                and origin_of_class(type(value)) is not Origin.OWN
            ):
                pending += [value.func, value.args, *value.keywords.values()]
                self._guard_all(value.keywords, self.reads)
            elif isinstance(value, property):
                pending += [value.fget, value.fset, value.fdel]
            elif isinstance(value, types.FunctionType):
                pending += value.__closure__ or ()
                if copies_of(value).origin is Origin.OWN:
                    # It is not followed, but may wrap a function that is.
                    pending += filter(
                        callable, [ClosureCell(c).value for c in value.__closure__ or ()]
                    )
            elif isinstance(
                value,
                (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
            ):
                self._guard_all(viewed := parts_of(value)[0], self.reads)
                pending += parts_of(viewed)
            elif origin_of_class(type(value)) is Origin.OWN:
                pending += parts_of(value)

    def _guard(self, place: SavedPlace, guards: dict[Any, SavedPlace]) -> None:
        if place.address in self.stale:
            raise _stale_error()
        if place.address in self.lifted:
            return
        before = self.writes.get(place.address)
        if before is None or before.is_unchanged() or place.address in self.counts:
            self.counts.pop(place.address, None)
            guards.setdefault(place.address, before or place)
            self.mark(place.value)

    def _guard_all(self, item: Any, guards: dict[Any, SavedPlace]) -> None:
        self._look_at_log(item)
        is_adopted = ADOPTED and isinstance(item, np.ndarray) and id(root_of(item)) in ADOPTED
        if not is_adopted and self._is_new(item, guards is self.reads):
            for record in records_of(item):
                guards.setdefault(record.address, record)

    def _is_new(self, item: Any, tag: Any) -> bool:
        is_new = (id(item), tag) not in self._done
        self._done.add((id(item), tag))
        return is_new

    def _look_at_log(self, item: Any) -> None:
        if id(item) in self.stale:
            raise _stale_error()
        if id(item) in self.logs:
            self.give_up("reads a list that it has added to")

    def give_up(self, reason: str) -> None:
        self.unrepeatable, self.is_stateful = self.unrepeatable or reason, True

    def has_written_tensors(self) -> bool:
        return any(
            _writes(tensor) != writes or (tensor._view is None and tensor._value is not value)
            for tensor, value, writes in self._tensors.values()
        )

    def disown(self, blind_writes: bool) -> None:
        """For a body: its changes were made for one run, so nobody may read them or repeat them."""
        changed = [address for address, place in self.writes.items() if not place.is_unchanged()]
        stale = {a for a in changed if a in self.counts or (blind_writes and self._is_value(a))}
        journal = self.parent
        while journal is not None:
            journal.stale |= stale | self.logs.keys()
            for address in changed:
                journal.counts.pop(address, None)
                journal.writes.pop(address, None)
            for log in self.logs:
                journal.logs.pop(log, None)
            journal = journal.parent

    def _is_value(self, address: Any) -> bool:
        """False for a cache that has been filled."""
        return self.writes[address].value is not UNBOUND or address not in self.reads

    @_in_each
    def depend_on(self, guards: list[SavedPlace]) -> None:
        """Take over the guards of a graph that is called."""
        for place in guards:
            self.reads.setdefault(place.address, place)

    # Places

    @_in_each
    def know(self, value: Any) -> None:
        self.mark(value)

    @_in_each
    def know_globals(self, names: dict[str, Any]) -> None:
        self.outside[id(names)] = names

    @_in_each
    def read(self, place: SavedPlace) -> None:
        if self.is_outside(place.owner):
            self._guard(place, self.reads)
        elif place.address in self.stale:
            raise _stale_error()

    @_in_each
    def write(self, place: SavedPlace) -> None:
        """Hear of a write that is about to happen."""
        if self._advancing != place.address:
            self.stale.discard(place.address)
        if self._advancing == place.address:
            self._advancing = None
        elif self.is_outside(place.owner):
            if self.counts.pop(place.address, None) is None:
                self.writes.setdefault(place.address, place)
            self._assigned.add(place.address)

    @_in_each
    def advance(self, place: SavedPlace, name: str, operand: Any) -> None:
        """Hear of such as `place += operand`, whose write may be reported too."""
        if not self.is_outside(place.owner) or place.address in self.lifted:
            self._advancing = place.address
            return
        is_count = type(place.value) in SCALARS and type(operand) in SCALARS
        if is_count and place.address not in self.reads and place.address not in self._assigned:
            self.counts.setdefault(place.address, []).append((name, operand))
            self._advancing = place.address
        else:
            self._guard(place, self.reads)
        self.writes.setdefault(place.address, place)

    @_in_each
    def enter(self, function: types.FunctionType) -> None:
        """Hear that a function is about to run, followed."""
        if id(function) in self.outside and self._is_new(function, "entered"):
            for name in ("__code__", "__defaults__"):
                self._guard(Answer(functools.partial(getattr, function, name)), self.reads)
            if function.__kwdefaults__:
                self.mark(function.__kwdefaults__)
                self._look_into(function.__kwdefaults__)

    # Attributes and items

    def read_member(self, bases: tuple[type, ...], name: str) -> None:
        for base in bases:
            if origin_of_class(base) is Origin.ANYBODYS:
                self.read(ClassAttribute(base, name))
            if name in vars(base):
                break

    @_in_each
    def _open(self, instance: Any) -> None:
        if self.is_outside(instance) and (stored := own_dict(instance)) is not None:
            self.outside[id(stored)] = stored

    def read_attribute(self, instance: Any, name: str, found: Any) -> None:
        """`found` is what its class has under that name."""
        if type(instance) is super or type(instance) in SCALARS or type(instance) is np.ndarray:
            return
        self._open(instance)
        if isinstance(instance, type):
            self.read_member(instance.__mro__, name)
        elif (place := attribute_place(instance, name)) is not None:
            self.read(place)
        elif isinstance(found, types.GetSetDescriptorType) and not name.startswith("__"):
            self.use(instance)

    def place_for_attribute(self, instance: Any, name: str) -> SavedPlace | None:
        self._open(instance)
        return attribute_place(instance, name)

    def write_attribute(self, instance: Any, name: str, found: Any) -> None:
        if (place := self.place_for_attribute(instance, name)) is None:
            self.use(instance)
        else:
            self.write(place)

    def read_item(self, container: Any, index: Any) -> None:
        if (place := item_place(container, index)) is not None:
            self._read_in(container, place)
        elif isinstance(container, (*_CONTAINERS, tuple)):
            self.look_into(container)
        elif container is os.environ:
            self.ask(functools.partial(os.environ.get, index))
        else:
            self.use(container)

    @_in_each
    def _read_in(self, container: Any, place: SavedPlace) -> None:
        self._look_at_log(container)
        if self.is_outside(container) or place.address in self.stale:
            self._guard(place, self.reads)

    def write_item(self, container: Any, index: Any) -> None:
        if (place := item_place(container, index)) is None:
            self.read_item(container, index)
        else:
            self.write(place)

    # Whole objects

    @_in_each
    def measure(self, value: Any) -> None:
        self._look_at_log(value)
        if self.is_outside(value) and isinstance(value, _CONTAINERS):
            self._guard(Length(value), self.reads)
        elif not isinstance(value, tuple):
            self._use(value)

    def _look_into(self, value: Any) -> None:
        self._look_at_log(value)
        if id(value) not in self.outside or isinstance(value, (tuple, frozenset)):
            return
        if isinstance(value, Iterator):
            self._consume(value)
        elif isinstance(value, _CONTAINERS):
            self._guard_all(value, self.reads)
            self.mark(*self._unwritten_parts(value))
        else:
            self._use(value)

    def _unwritten_parts(self, value: Any) -> list[Any]:
        """Its parts, but for those that the function has put there."""
        own = {
            id(p.read()) for p in self.writes.values() if p.owner is value and not p.is_unchanged()
        }
        return [part for part in parts_of(value) if id(part) not in own]

    look_into = _in_each(_look_into)

    def look_into_nest(self, value: Any) -> None:
        if not nest.is_leaf(value) and value is not None:
            self.look_into(value)
            for child in nest.named_children(value).values():
                self.look_into_nest(child)

    def consume(self, how: str) -> None:
        self.consumed = self.consumed or how
        self.give_up(how)

    def _consume(self, iterator: Any) -> None:
        self.consume(f"takes items from a {type(iterator).__name__} that it did not make")

    def _use(self, value: Any) -> None:
        if type(value) in ATOMS or isinstance(value, Tensor) or type(value) is np.ndarray:
            return
        for item in reachable(value, is_whole=is_pandas):
            self._look_at_log(item)
            if type(item) is types.FunctionType:
                for names, name in named_by(item):
                    self.outside[id(names)] = names
                    self._guard(Binding(names, name), self.exposed)
            if self.is_outside(item) and not isinstance(item, (types.ModuleType, Tensor)):
                self._expose(item)

    def _expose(self, item: Any) -> None:
        if is_generator(item):
            self.generators.setdefault(id(item), GeneratorState(item))
        elif isinstance(item, Iterator) and not isinstance(item, io.IOBase):
            self._consume(item)
        else:
            if (
                not isinstance(item, _UNCHANGING)
                and origin_of_class(type(item)) is not Origin.MESSENGER
            ):
                self._guard_all(item, self.reads if type(item) in _CONTAINERS else self.exposed)
            self.mark(*([] if is_pandas(item) else self._unwritten_parts(item)))

    use = _in_each(_use)

    def ask(self, question: Callable[[], Any]) -> None:
        """Depend on what a function without effects gives."""
        self._ask(Answer(question))

    @_in_each
    def _ask(self, answer: Answer) -> None:
        self._guard(answer, self.reads)

    # Calls of code that is not followed

    def query(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Call a function that has a cache, whose result is outside from then on."""
        self.use((args, kwargs))
        self.ask(question := functools.partial(function, *args, **kwargs))
        return question()

    def call_on_container(self, container: Any, name: str, args: tuple[Any, ...]) -> None:
        if (
            name in ("append", "extend")
            and len(args) == 1
            and getattr(container, "maxlen", None) is None
        ):
            self._log(container, args if name == "append" else args[0])
        elif (
            name in ("get", "__getitem__", "__contains__") and isinstance(container, dict) and args
        ):
            self.read_item(container, args[0])
        elif name == "__setitem__" and args:
            self.write_item(container, args[0])
        else:
            for value in (container, *args):
                self.look_into(value)

    @_in_each
    def _log(self, container: Any, items: Any) -> None:
        if id(container) in self.outside:
            self.logs.setdefault(id(container), (container, []))[1].extend(items)

    def call(self, function: Any, args: Any, kwargs: Any, origin: Origin) -> None:
        name, instance = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        module = getattr(function, "__module__", None) or type(instance).__module__
        if (
            origin is Origin.MESSENGER
            or function is print
            or name in _IDLE_NAMES
            and module in _WORLDLY
        ):
            return
        if origin is Origin.OWN:
            # It follows the functions among them, and takes the nests apart.
            self.look_into_nest((args, kwargs))
            for leaf in nest.leaves((args, kwargs)):
                if hasattr(type(leaf), "__array__"):
                    self.use(leaf)
        elif isinstance(instance, contextvars.ContextVar):
            self._of_context_variable(instance)
        elif function is os.getenv or (args and args[0] is os.environ and name == "get"):
            self.ask(functools.partial(function, *args, **kwargs))
        elif function is builtins.vars and args:
            self._open(args[0])
        elif function is builtins.globals:
            self.know_globals(calling_frame().f_globals)
        elif function in (builtins.eval, builtins.exec) and args:
            self._of_evaluation(*args)
        elif module in _WORLDLY or (name in _WORLDLY_NAMES and origin is not Origin.ANYBODYS):
            self._ask_the_world(f"calls {name}, which may give something else each time")
        else:
            self.use((function, args, kwargs))
            if origin is not Origin.NUMERICAL or module.startswith("scipy"):
                self._watch_global_generators()

    def _of_evaluation(self, source: Any, names: Any = None, variables: Any = None) -> None:
        if names is None:
            frame = calling_frame()
            names, variables = frame.f_globals, dict(frame.f_locals)
            self.know_globals(names)
        with contextlib.suppress(SyntaxError):
            is_code = isinstance(source, types.CodeType)
            for name in names_in(source if is_code else compile(source.strip(), "", "exec")):
                for space in filter(dict.__instancecheck__, (names, variables)):
                    self.read_item(space, name)
                    self.use(space.get(name))

    @_in_each
    def _of_context_variable(self, variable: Any) -> None:
        """The first use finds what it held before. If the function leaves another value, it shows."""
        if self.is_outside(variable) and self._is_new(variable, "variable"):
            self._guard(Answer(functools.partial(_value_of, variable)), self.reads)

    @_in_each
    def _ask_the_world(self, reason: str) -> None:
        self.unrepeatable = self.unrepeatable or reason

    @_in_each
    def _watch_global_generators(self) -> None:
        for generator in global_generators():
            if id(generator) not in self.generators:
                self.generators[id(generator)] = GeneratorState(generator)

    def check_generators(self) -> None:
        if not all(state.is_unchanged() for state in self.generators.values()):
            self.consume("draws random numbers in code that is not followed")

    def is_shared(self, generator: Any) -> bool:
        """Whether another call would find the generator in another state."""
        return id(generator) in self.outside or any(generator is g for g in global_generators())

    def draw(self, generator: Any, make: Callable[[], Any]) -> Any:
        if not self.is_shared(generator):
            return make()
        if self.on_draw is None:
            self.consume("draws random numbers")
            return make()
        self.check_generators()
        drawn = self.on_draw(generator, make)
        if id(generator) in self.generators:
            self.generators[id(generator)] = GeneratorState(generator)
        return drawn


def _writes(tensor: Tensor) -> int:
    return 0 if tensor._view is None else tensor._view.storage.writes


def _value_of(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return UNBOUND


def global_generators() -> list[Any]:
    """Those whose methods the functions of `random` and `np.random` are."""
    modules = [random, sys.modules.get("numpy.random")]
    return [module.random.__self__ for module in modules if module is not None]


def _stale_error() -> StateError:
    return StateError(
        "A body of cond, scan or while_loop changed a variable, an attribute or a list that is read "
        "here. The body is traced once, whether it would run many times or never. Keep the value "
        f"in the state, or return it.\n  {user_line()}"
    )
