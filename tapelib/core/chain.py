"""The chain of handlers that every op passes through.

There are two kinds of handler. A `Recorder` lets the op run and then takes note of it. An
`Interceptor` decides how the op runs: it may pass other ops on to the handlers outside it, or
end the chain. If no interceptor ends the chain, NumPy does. While debugging there may also be a
`Monitor`, which only looks on.

Chains are immutable and the current one lives in a `ContextVar`, so each thread and each asyncio
task has its own.
"""

from __future__ import annotations

import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from tapelib.core.devices import devices
from tapelib.core.keys import LARGE, Key, Keys, Shape, SiblingKey, Watchers, lineage, new_id
from tapelib.core.opaque import Opaque
from tapelib.core.overrides import OPERATIONS
from tapelib.errors import InvalidValueError, StateError
from tapelib.plumbing import forking
from tapelib.plumbing.contexts import context_variable
from tapelib.plumbing.weak import Emptier, WeakKeys, remover

if TYPE_CHECKING:
    from tapelib.core.op import Op, Params, Values
    from tapelib.core.storage import Storage
    from tapelib.core.tensor import Tensor
    from tapelib.core.variable import Variable

Result = TypeVar("Result")


class Handler:
    # The arrays that got a tensor while it was innermost; see `tapelib.ops.aliasing.adoption`.
    adoptions: WeakKeys[Any, None] | None = None
    # Who is told what followed code reads and changes; see `tapelib.following.state`.
    journal: Any = None

    def release_adopted(self) -> None:
        """Call it on leaving the chain, from a `finally` clause."""
        if self.adoptions is not None:
            OPERATIONS.release(self, sys.exception() is not None)

    # Differentiable ops with one operand or two start here. A handler that is alone in its chain
    # gets them itself, and may take a short cut.

    # True for a tape that only walks back, so that a solve may hand it a factorisation.
    keeps_factors = False

    def unary(self, op: Op, x: Any, params: Params) -> Tensor:
        return OPERATIONS.unary(op, x, params)

    def binary(self, op: Op, x: Any, y: Any) -> Tensor:
        return OPERATIONS.binary(op, x, y)

    def read_variable(self, variable: Variable, snapshot: Tensor) -> Tensor:
        """Called, outermost handler first, for each read. Returns the tensor to use."""
        return snapshot

    def assign_variable(self, variable: Variable, value: Any) -> bool:
        """Called before each assignment. Returns True if this handler has dealt with it."""
        return False


class Interceptor(Handler):
    # For the batcher of a `vmap`: what it knows of the random generators that its function uses.
    seeding: Any = None

    def __init__(self) -> None:
        self.entry_number = new_id()
        # True once the function that it served has returned. Its values are then of no use.
        self.finished = False
        # To be called when the function has returned. They raise if its results would be wrong.
        self.checks: list[Callable[[], None]] = []
        # By the id of a container that must not change until then: what can `check` it.
        self.twins: dict[int, Any] = {}

    def run_checks(self) -> None:
        checks, self.checks, self.twins = self.checks, [], {}
        for check in checks:
            check()

    def process(self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params) -> Any:
        """Run `op`, with the help of the `outer` handlers or without, and return new tensors.

        Their values can be any object with a `shape` and a `dtype`.
        """
        raise NotImplementedError

    def call_elsewhere(self, function: Any, arguments: Any, error: Exception | None) -> Any:
        """Serve a call that has to see the elements of `arguments`, an `(args, kwargs)`.

        `error` is what a function of NumPy or SciPy raised for that reason.
        """
        raise error or NotImplementedError()


class Tracing(Interceptor):
    """An interceptor that writes ops down for later, so that no value inside it is known.

    This is all that the packages below `tapelib.graph` know of its tracer.
    """

    # `tapelib.cond`, for a derivative that depends on a traced flag.
    cond: ClassVar[Callable[..., Any]]

    def notice(self, tensor: Tensor) -> None:
        """Hear that a tensor is being used."""
        raise NotImplementedError

    def is_unknown(self, value: Any, key: Key | None) -> bool:
        """Whether an op on this value cannot just be run now."""
        raise NotImplementedError

    def traced(self, tensor: Tensor) -> Any:
        """A value of its own for this one, so that ops on it are written down."""
        raise NotImplementedError

    def before_write(self, storage: Storage) -> None:
        raise NotImplementedError

    def update_variable(self, variable: Variable, combine: Any, given: Any) -> None:
        raise NotImplementedError

    def fingerprint(self, value: Any) -> int:
        """A hash of the nodes behind one of its values, which has no elements yet."""
        raise NotImplementedError


class Monitor(Handler):
    """Looks on while ops run. Since it changes nothing, it does not make a chain `observed`."""

    def run_op(self, chain: Chain, op: Op, keys: Keys, values: Values, params: Params) -> Any:
        """Dispatch an op, with `monitored=True`."""
        raise NotImplementedError

    def wants(self, function: Any) -> bool:
        """Whether this call of a NumPy or SciPy function should go through `run_function`."""
        raise NotImplementedError

    def run_function(self, function: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Return `run()`, which makes the call. Meanwhile `wants` must be false."""
        raise NotImplementedError

    def backward(self, entries: Any, seeds: Any, sources: Any, default_zeros: bool) -> Any:
        """Walk a tape's entries, as `tapelib.autodiff.reverse.backward` would."""
        raise NotImplementedError


class Recorder(Handler):
    # Several threads may start to watch one value at the same moment.
    watching = forking.new_lock()
    # False for one that only raises errors, and so need not see the ops of derivative rules.
    observes = True
    # True if it looks into what it records, so that a traced function must not be a single op.
    needs_each_op = False
    # True for the scope of a body whose derivative comes from a rule, and not from its ops.
    has_own_rule = False
    # The first plain value that was made from a number it tracks; see `tapelib.core.losses`.
    loss: Any = None
    # For a tape or an accumulator that the user holds: the thread that last entered it, and who
    # follows the values that it has missed. See `tapelib.core.absent`.
    thread: int | None = None
    gaps: Any = None

    def __init__(self) -> None:
        self.recording = False
        self.entered = False
        # Of two recorders, the one that was entered first is the outer one.
        self.entry_number = new_id()
        # True if `check_use` has to approve every use of the values that this recorder tracks.
        self.confined = False
        # Confined recorders that guard values on this one's behalf, and must live as long.
        self.guards: list[Recorder] = []
        # The interceptors that were outside it, whose values it may hold.
        self.within: tuple[Interceptor, ...] = ()
        self.alone: Watchers = (weakref.ref(self),)
        # A note on each value that it knows, under a weak reference to the value's key. The
        # reference's callback drops the note, and runs no Python code that could swallow Ctrl-C.
        self.notes: dict[weakref.ref[Key], Any] = {}
        self.drop_note = remover(self.notes)
        self._emptier = Emptier(self.notes)

    def file(self, key: Key, note: Any) -> None:
        """Keep a note for as long as anybody can use the value."""
        key = key.member if type(key) is SiblingKey else key
        self.notes[weakref.ref(key, self.drop_note)] = note

    def note_on(self, key: Key | None) -> Any:
        return None if key is None else self.notes.get(weakref.ref(key))

    def clear(self) -> None:
        # In this order for the reason that `Emptier` gives.
        notes = list(self.notes.values())
        self.notes.clear()
        del notes

    def enter(self) -> None:
        if self.entered:
            raise InvalidValueError(
                "This recorder is already entered. Leave its `with` block before entering it "
                "again, or create a second one."
            )
        self.entry_number = new_id()
        # An asyncio task inherits its parent's chain, and may find an exited recorder still in it.
        chain = current()
        self.within = chain.interceptors() if chain.interceptor else ()
        try:
            self.entered = self.recording = True
            CURRENT.set((chain.without(self) if chain.handlers else chain).extended([self]))
            if self.confined:
                RUNNING.set((*RUNNING.get(), self))
                if self.thread is not None:
                    OPEN[self.alone[0]] = None
        except BaseException:
            # After Ctrl-C at this point, nobody else would call it.
            self.exit()
            raise

    def belong_to_this_thread(self) -> None:
        """Make it one that the user holds, whose values other threads may use."""
        if not self.entered:
            self.thread, self.confined = threading.get_ident(), True

    def exit(self) -> None:
        """Leave the current chain. Recorders may do so in any order, and more than once."""
        self.entered = self.recording = False
        CURRENT.set(current().without(self))
        if self.confined:
            running = RUNNING.get()
            others = () if running == (self,) else [r for r in running if r is not self]
            RUNNING.set(tuple(others))
            if self.thread is not None:
                OPEN.pop(self.alone[0], None)
        if self.adoptions is not None:
            self.release_adopted()

    def around(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        """Call `function` while this recorder is entered."""
        self.enter()
        try:
            return function(*args, **kwargs)
        finally:
            try:
                self.exit()
            except BaseException:
                # Ctrl-C may have cut it short.
                self.exit()
                raise

    def is_away(self) -> bool:
        """For one that the user holds: whether it belongs to another thread or task."""
        if self.entered:
            is_here = self in RUNNING.get()
        else:
            is_here = self.thread in (None, threading.get_ident())
            # The thread of a device works for whoever started it.
            is_here = is_here or devices().is_in_component()
        return not (is_here or (current().forced and self in current().handlers))

    def check_use(self) -> bool:
        """Whether it would miss an op on one of its values. A transform's recorder raises then."""
        if self.entered and self in RUNNING.get():
            return False
        if self.thread is not None or not self.entered:
            return self.is_away()
        raise StateError(
            "A tensor that is being differentiated was used from another thread, where its "
            "ops would go unrecorded and the derivative would be wrong. Do this work in the "
            "calling thread, or hand each task the caller's context: "
            "pool.submit(contextvars.copy_context().run, task, *args)."
        )

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        """Take note of an op that has run and that the `outer` recorders have already seen."""
        raise NotImplementedError

    def tracks(self, key: Key) -> bool:
        return weakref.ref(key) in self.notes

    def read_elsewhere(self, variable: Variable) -> None:
        """Hear that a thread with no recorder of its own is reading a variable."""

    def note_cut(self, key: Key, how: str, rule: str = "") -> None:
        """Hear that a value's derivative was dropped on purpose, by the custom `rule` if given."""

    def adopt(self, out: Tensor) -> Key:
        """Become a watcher of an op's output, and return its key."""
        key = out._key
        if key is None:
            value = out._value
            key = out._key = Key(value.shape, value.dtype, self._alone_for(value.shape))
        else:
            key.watchers += self.alone
        return key

    def adopt_all(self, outs: tuple[Tensor, ...]) -> list[Key]:
        if outs[0]._key is None:
            family = tuple(Key(out.shape, out.dtype) for out in outs)
            for position, out in enumerate(outs):
                out._key = SiblingKey(family, position)
        # An integer output has a key, as part of its family, but nobody tracks it.
        return [self.adopt(out) if out.dtype.kind in "fc" else out._key for out in outs]  # type: ignore[misc]

    def file_outputs(self, op: Op, out: Any, note: Any = True) -> list[Key]:
        """Keep this note on each float or complex output of an op, and return their keys."""
        keys = self.adopt_all(out) if op.several_outputs else [self.adopt(out)]
        inexact = [key for key in keys if key.dtype.kind in "fc"]
        for key in inexact:
            self.file(key, note)
        return inexact

    def enrol(self, key: Key) -> None:
        """Become a watcher of a value that already exists."""
        with self.watching:
            # A variable meets a new tape at every training step; the dead ones must not pile up.
            others = key.watchers and [ref for ref in key.watchers if ref() not in (None, self)]
            key.watchers = (*others, *self.alone) if others else self._alone_for(key.shape)

    def _alone_for(self, shape: Shape) -> Watchers:
        # An equal tuple that is not the same one keeps a large value off the fast paths.
        return self.alone if None not in shape and math.prod(shape) < LARGE else (*self.alone,)


_NO_SHORT_CUTS = Handler()


class Chain:
    """Handlers, outermost first, laid out so that dispatch is a flat loop."""

    __slots__ = (
        "beyond",
        "entrance",
        "forced",
        "handlers",
        "interceptor",
        "journal",
        "monitor",
        "recorders",
        "tracer",
    )

    def __init__(self, forced: bool = False) -> None:
        self.handlers: tuple[Handler, ...] = ()
        # The innermost interceptor, and the chain outside it.
        self.interceptor: Interceptor | None = None
        self.beyond: Chain | None = None
        # The recorders inside that interceptor, each with the chain outside itself.
        self.recorders: tuple[tuple[Recorder, Chain], ...] = ()
        # A forced chain's recorders record even if they are paused or have been exited.
        self.forced = forced
        self.entrance = _NO_SHORT_CUTS
        self.monitor: Monitor | None = None
        self.tracer: Tracing | None = None
        self.journal: Any = None

    def extended(self, handlers: Iterable[Handler]) -> Chain:
        outer = self
        for handler in handlers:
            chain = Chain(self.forced)
            chain.handlers = (*outer.handlers, handler)
            chain.monitor = handler if isinstance(handler, Monitor) else outer.monitor
            chain.tracer = handler if isinstance(handler, Tracing) else outer.tracer
            chain.journal = handler.journal or outer.journal
            if isinstance(handler, Interceptor):
                chain.interceptor, chain.beyond = handler, outer
            else:
                chain.interceptor, chain.beyond = outer.interceptor, outer.beyond
                chain.recorders = outer.recorders
            if isinstance(handler, Recorder):
                chain.recorders += ((handler, outer),)
                if not outer.handlers:
                    chain.entrance = handler
            outer = chain
        return outer

    def without(self, handler: Handler) -> Chain:
        if handler not in self.handlers:
            return self
        if self.recorders and self.recorders[-1][0] is handler is self.handlers[-1]:
            return self.recorders[-1][1]
        return EMPTY.extended(other for other in self.handlers if other is not handler)

    def active_recorders(self) -> list[Recorder]:
        return [
            handler
            for handler in self.handlers
            if isinstance(handler, Recorder) and (handler.recording or self.forced)
        ]

    def interceptors(self) -> tuple[Interceptor, ...]:
        return tuple(handler for handler in self.handlers if isinstance(handler, Interceptor))

    def observed(self) -> bool:
        """Whether anybody would notice an op. If not, rules can run on raw arrays."""
        return bool(self.handlers) and (
            self.interceptor is not None or any(r.observes for r in self.active_recorders())
        )

    def run(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        """Call `function` with this as the current chain."""
        before = current()
        try:
            CURRENT.set(self)
            return function(*args, **kwargs)
        finally:
            CURRENT.set(before)


EMPTY = Chain()
CURRENT: ContextVar[Chain] = context_variable("tapelib.chain", EMPTY)
current = CURRENT.get


def chain_of_watchers(*tensors: Tensor) -> Chain:
    """A chain in which all who know one of the tensors record, wherever they are at present.

    For ops that only restate a value, such as bringing a view up to date after its tape has been
    exited: whoever knows the derivative of the original must know that of the result.
    """
    found: set[Any] = set()
    for tensor in tensors:
        found.update(watcher() for key in lineage(tensor._key) for watcher in key.watchers)
        value = tensor._value
        while isinstance(value, Opaque):
            found.add(value.owner)
            value = value.data
    found.discard(None)
    found.update(*[handler.within for handler in found if isinstance(handler, Recorder)])
    handlers = sorted(found, key=lambda handler: handler.entry_number)
    return Chain(forced=True).extended(handlers) if handlers else EMPTY


def hushed() -> AbstractContextManager[Any]:
    """For plain NumPy code whose result a monitor will check: its warnings must not come first."""
    return nullcontext() if current().monitor is None else np.errstate(all="ignore")


# The recorders of the transforms and `with` blocks that are running in this context. Unlike the
# chain, this is not cut short while a tangent rule runs.
RUNNING: ContextVar[tuple[Recorder, ...]] = context_variable("tapelib.running", ())
# Those of the `with` blocks in all threads, oldest first.
OPEN: dict[weakref.ref[Recorder], None] = {}
# By the id of the array that owns the memory: the plain arrays that have a tensor behind them.
ADOPTED: dict[int, Any] = {}


def check_confinement(keys: Keys) -> bool:
    """Whether a recorder that must see every use of these values would miss this one."""
    is_missed = False
    for key in keys:
        while key is not None:
            for watcher in key.watchers:
                recorder = watcher()
                if recorder is not None and recorder.confined and recorder.check_use():
                    is_missed = True
            key = key.behind
    return is_missed
