"""The records of a trace: what the function reads from outside itself, and what it changes there.

An object is *outside* if the function was given it, or read it from a place that is outside.
Globals and classes always are. Everything else the function has made itself, and will make again in
the same way. A body of a loop has records of its own, for which more is outside.
"""

import functools
import io
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from tapelib.core.foreign import is_pandas
from tapelib.core.opaque import HiddenValueError
from tapelib.core.operands import SCALARS
from tapelib.core.tensor import Tensor
from tapelib.errors import StateError
from tapelib.following.copies import Origin, copies_of, origin_of_class
from tapelib.following.reachable import named_by, parts_of, reachable
from tapelib.following.stakes import ATOMS, resolved
from tapelib.following.state.contents import CONTAINERS, Bytes, Elements, Length, Parts, records_of
from tapelib.following.state.places import (
    UNBOUND,
    Binding,
    ClosureCell,
    GeneratorState,
    PandasContents,
    SavedPlace,
    is_generator,
)
from tapelib.ops.aliasing.adoption import adoption_of
from tapelib.plumbing.frames import user_line

_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_UNCHANGING = (tuple, frozenset, *_METHODS)
_VIEWS: Any = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))

Guards = dict[Any, SavedPlace]


def in_each(method: Callable[..., None]) -> Callable[..., None]:
    """Tell the enclosing ledgers too."""

    @functools.wraps(method)
    def report(self: "Ledger | None", *args: Any) -> None:
        while self is not None:
            method(self, *args)
            self = self.parent

    return report


class Ledger:
    def __init__(self, parent: Self | None) -> None:
        self.parent = parent
        self.outside: dict[int, Any] = {}
        # By address, each with what it held when the function first read it, or first wrote to it.
        self.reads: Guards = {}
        self.writes: Guards = {}
        # What code that is not followed could have read.
        self.exposed: Guards = {}
        # The first record of each of those places, and of each list that grows, oldest first.
        self.originals: Guards = {}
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
        # The places that hold inputs of the graph, and so need no guard.
        self.lifted: set[Any] = set()
        # The places and lists that a body has changed once, for however many times it will run.
        self._stale: set[Any] = set()
        self._spoilt: dict[int, tuple[Any, str]] = {}
        # Each tensor from outside, with its value and the count of writes to its storage.
        self._tensors: dict[int, tuple[Tensor, Any, int]] = {}
        # The place whose `+=` is about to store its result.
        self._advancing: Any = None
        self._done: set[tuple[int, Any]] = set()

    def root(self) -> Self:
        return self if self.parent is None else self.parent.root()

    def is_new(self, item: Any, tag: Any) -> bool:
        """True the first time that it is asked about an outside object with this tag."""
        is_new = (id(item), tag) not in self._done
        self._done.add((id(item), tag))
        return is_new

    def give_up(self, reason: str) -> None:
        self.unrepeatable, self.is_stateful = self.unrepeatable or reason, True

    def ask_world(self, how: str) -> None:
        if self.parent is not None:
            self.parent.ask_world(how)
        else:
            self.unrepeatable = self.unrepeatable or how

    def consume(self, how: str) -> None:
        self.consumed = self.consumed or how
        self.give_up(how)

    # What is outside

    def is_outside(self, value: Any) -> bool:
        return id(value) in self.outside or isinstance(value, (type, types.ModuleType))

    def mark(self, *values: Any) -> None:
        """Learn that these are outside, and so are the parts that code gets with no report."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if type(value) is Tensor:
                self._tensors.setdefault(id(value), (value, value._value, _writes(value)))
            if not (type(value) in ATOMS or id(value) in self.outside or isinstance(value, Tensor)):
                self.outside[id(value)] = value
                pending += self._implied_by(value)

    def _implied_by(self, value: Any) -> list[Any]:
        if isinstance(value, np.ndarray):
            # NumPy computes `2 * a` without telling anyone.
            self._guard_all(value, self.reads)
            return [*parts_of(value), resolved(value)]
        if isinstance(value, (*_METHODS, staticmethod, classmethod)):
            return [getattr(value, "__func__", None), getattr(value, "__self__", None)]
        if isinstance(value, property):
            return [value.fget, value.fset, value.fdel]
        if isinstance(value, types.FunctionType):
            cells = list(value.__closure__ or ())
            if copies_of(value).origin is not Origin.OWN:
                return cells
            # It is not followed, but may wrap a function that is.
            return list(filter(callable, [ClosureCell(cell).value for cell in cells]))
        if isinstance(value, _VIEWS):
            self._guard_all(viewed := parts_of(value)[0], self.reads)
            return [viewed, *parts_of(viewed)]
        if (
            isinstance(value, (tuple, frozenset, weakref.ref))
            or origin_of_class(type(value)) is Origin.OWN
        ):
            return parts_of(value)
        if isinstance(value, functools.partial):
            self._guard_all(value.keywords, self.reads)
            return [value.func, value.args, value.keywords, *value.keywords.values()]
        return []

    @in_each
    def know(self, value: Any) -> None:
        self.mark(value)

    @in_each
    def know_globals(self, names: dict[str, Any]) -> None:
        self.outside[id(names)] = names

    # Places

    def guard(self, place: SavedPlace, guards: Guards | None = None) -> None:
        """Depend on what a place holds, unless the function has put that there."""
        if place.address in self._stale:
            raise _stale_error()
        before = self.writes.get(place.address)
        is_original = before is None or before.is_unchanged() or place.address in self.counts
        if is_original and place.address not in self.lifted:
            self.counts.pop(place.address, None)
            (self.reads if guards is None else guards).setdefault(place.address, before or place)
            self.originals.setdefault(place.address, place)
            self.mark(place.value)

    @in_each
    def read(self, place: SavedPlace) -> None:
        self._look_at_log(place.owner)
        if self.is_outside(place.owner) or place.address in self._stale:
            self.guard(place)

    @in_each
    def depend_on(self, *places: SavedPlace) -> None:
        """Guard these, whoever owns them."""
        for place in places:
            self.guard(place)

    @in_each
    def write(self, place: SavedPlace) -> None:
        """Hear of a write that is about to happen."""
        if self._advancing == place.address:
            self._advancing = None
            return
        self._stale.discard(place.address)
        if self.is_outside(place.owner):
            if place.address in self.counts:
                # The write may be one that a block only announces, and then the count stays.
                self.guard(place)
            self.writes.setdefault(place.address, place)
            self.originals.setdefault(place.address, place)

    @in_each
    def advance(self, place: SavedPlace, name: str, operand: Any) -> None:
        """Hear of such as `place += operand`, whose write may be reported too."""
        address = self._advancing = place.address
        if not self.is_outside(place.owner) or address in self.lifted:
            return
        is_count = type(place.value) in SCALARS and type(operand) in SCALARS
        is_only_counted = address in self.counts or address not in self.writes
        if is_count and is_only_counted and address not in self.reads:
            self.counts.setdefault(address, []).append((name, operand))
        else:
            self.guard(place)
        self.writes.setdefault(address, place)
        self.originals.setdefault(address, place)

    # Containers and whole objects

    @in_each
    def append(self, container: Any, items: Any) -> None:
        if id(container) in self.outside:
            self.originals.setdefault((length := Length(container)).address, length)
            self.logs.setdefault(id(container), (container, []))[1].extend(items)

    @in_each
    def spoil(self, log: Any, reason: str) -> None:
        """Hear that a list is not what it would be in the plain call."""
        self._spoilt[id(log)] = log, reason

    def _look_at_log(self, item: Any) -> None:
        if id(item) in self._spoilt:
            raise HiddenValueError(f"{self._spoilt[id(item)][1]}\n  {user_line()}")
        if id(item) in self._stale:
            raise _stale_error()
        if id(item) in self.logs:
            self.give_up("reads a list that it has added to")

    def _guard_all(self, item: Any, guards: Guards) -> None:
        is_adopted = isinstance(item, np.ndarray) and adoption_of(item)
        if not is_adopted and self.is_new(item, guards is self.reads):
            for record in records_of(item):
                guards.setdefault(record.address, record)
                self.originals.setdefault(record.address, record)

    def _mark_parts(self, item: Any) -> None:
        """All but those that the function has put there."""
        if self.is_new(item, "parts"):
            written = [p for p in self.writes.values() if p.owner is item and not p.is_unchanged()]
            own = {id(place.read()) for place in written}
            self.mark(*[part for part in parts_of(item) if id(part) not in own])

    @in_each
    def measure(self, value: Any) -> None:
        """Hear that its length is read."""
        self._look_at_log(value)
        if self.is_outside(value) and isinstance(value, CONTAINERS):
            self.guard(Length(value))
        elif not isinstance(value, (tuple, *CONTAINERS)):
            self._use(value)

    @in_each
    def look_into(self, value: Any) -> None:
        """Hear that its items are read, as by a loop."""
        self._look_at_log(value)
        if id(value) not in self.outside or isinstance(value, (tuple, frozenset, *_VIEWS)):
            return
        if isinstance(value, CONTAINERS):
            self._guard_all(value, self.reads)
            self._mark_parts(value)
        elif isinstance(value, Iterator):
            self.consume(f"takes items from a {type(value).__name__} that it did not make")
        else:
            self._use(value)

    def _use(self, value: Any) -> None:
        """Hear that code which is not followed gets it, and may read all that it leads to."""
        if type(value) in ATOMS or isinstance(value, Tensor):
            return
        for item in reachable(value, is_whole=is_pandas):
            self._look_at_log(item)
            if type(item) is types.FunctionType:
                for names, name in named_by(item):
                    self.outside[id(names)] = names
                    self.guard(Binding(names, name), self.exposed)
            if self.is_outside(item) and not isinstance(item, types.ModuleType):
                self._expose(item)

    use = in_each(_use)

    def _expose(self, item: Any) -> None:
        if is_generator(item):
            self.generators.setdefault(id(item), GeneratorState(item))
        elif isinstance(item, Iterator) and not isinstance(item, io.IOBase):
            self.consume(f"takes items from a {type(item).__name__} that it did not make")
        elif type(item) is not np.ndarray:
            if not isinstance(item, _UNCHANGING):
                self._guard_all(item, self.reads if type(item) in CONTAINERS else self.exposed)
            if not is_pandas(item):
                self._mark_parts(item)

    def may_have_changed_state(self) -> bool:
        """Even if it has left all as it found it. A write to a plain array is not reported."""
        wholes = (Elements, Parts, Bytes, PandasContents)
        return bool(self.writes) or any(isinstance(p, wholes) for p in self.originals.values())

    # For a body

    def has_written_tensors(self) -> bool:
        return any(
            _writes(tensor) != writes or (tensor._view is None and tensor._value is not value)
            for tensor, value, writes in self._tensors.values()
        )

    def disown(self, blind_writes: bool) -> None:
        """Its changes were made for one run, so nobody around it may read them or repeat them."""
        changed = [address for address, place in self.writes.items() if not place.is_unchanged()]
        filled = {a for a in changed if self.writes[a].value is UNBOUND and a in self.reads}
        stale = {a for a in changed if a in self.counts or (blind_writes and a not in filled)}
        ledger = self.parent
        while ledger is not None:
            ledger._stale |= stale | self.logs.keys()
            for address in set(changed) - filled:
                ledger.counts.pop(address, None)
                ledger.writes.pop(address, None)
            for log in self.logs:
                ledger.logs.pop(log, None)
            ledger = ledger.parent


def _writes(tensor: Tensor) -> int:
    return 0 if tensor._view is None else tensor._view.storage.writes


def _stale_error() -> StateError:
    return StateError(
        "A body of cond, scan or while_loop changed a variable, an attribute or a list that is "
        "read here. The body is traced once, whether it would run many times or never. Keep the "
        f"value in the state, or return it.\n  {user_line()}"
    )
