"""Running a callback as the Python that it is, to find what it takes from around it."""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tapelib.autodiff.user_state.body_scope import BodyScope
from tapelib.autodiff.user_state.past import Past, Unrepeated
from tapelib.core.chain import EMPTY, RUNNING, Chain, Interceptor, Recorder, current
from tapelib.core.dispatch import dispatch
from tapelib.core.keys import Key, Keys, Watchers, lasting
from tapelib.core.looks import ONLOOKERS
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.operands import as_tensor
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor
from tapelib.core.variable import Variable
from tapelib.errors import StateError
from tapelib.following.caches import STAND_IN, Cache, empty_ones
from tapelib.following.calls import run_followed
from tapelib.following.reachable import reachable
from tapelib.following.stakes import resolved
from tapelib.ops.arrays import shapes
from tapelib.plumbing import nest
from tapelib.plumbing.contexts import context_variable, run_with
from tapelib.scipy._solving.pure import Callback, Pure
from tapelib.scipy._values import detached

# The recorders for which a callback is being run again.
_SERVED: ContextVar[tuple[Watchers, ...]] = context_variable("tapelib.served", ())


def detaching(function: Any) -> Any:
    """For a function that only guides a solver, such as a Jacobian. Anything else is kept."""
    if not callable(function) or isinstance(function, type):
        return function

    around = weakref.WeakSet(current().active_recorders())

    @functools.wraps(function)
    def on_values(*args: Any, **kwargs: Any) -> Any:
        guard = _Guide("a solver", list(around))
        try:
            return EMPTY.run(
                guard.around, lambda: detached(run_followed(function, *args, **kwargs))
            )
        finally:
            guard.finish()

    return on_values


class Watched(BodyScope):
    """Hides a solver's calls from the recorders, and notes the tracked tensors that they use."""

    def __init__(self, name: str, recorders: Sequence[Recorder], *functions: Any) -> None:
        super().__init__(name, recorders)
        self.confined, self._past = True, Past.for_rerun(*functions)
        self._captured: dict[int, Tensor] = {}
        # The caches of `functools` that hold values of the trials.
        self._spoilt: set[Cache] = set()
        self._hidden = [recorder.alone for recorder in self.outside]

    def capture(self, tensor: Tensor) -> None:
        assert tensor._key is not None
        self._captured.setdefault(lasting(tensor._key).id, tensor)

    def read_variable(self, variable: Variable, snapshot: Tensor) -> Tensor:
        for recorder in self.outside:
            snapshot = recorder.read_variable(variable, snapshot)
        return snapshot

    def check_use(self) -> bool:
        if self.entered:
            return False
        active = [recorder.alone for recorder in current().active_recorders()]
        if any(recorder in self._hidden for recorder in (*active, *_SERVED.get())):
            raise StateError(
                f"A value that the callback of {self.name} stored was used afterwards. It belongs "
                "to one of the solver's trials, and has no derivative. Compute it again from the "
                "solution, or wrap it in tl.stop_gradient."
            )
        return False

    def plain(
        self, function: Callable[..., Any], unknowns: Collection[int], caches: Any = None
    ) -> Callable[..., Any]:
        """For the solver. The arguments at the places of its `unknowns` become tensors."""
        caches = caches or (lambda cache: functools.partial(self._recall, cache))

        def inside(*args: Array) -> Any:
            given = [as_tensor(x) if n in unknowns else x for n, x in enumerate(args)]
            for place in unknowns:
                self.enrol(key := ensure_key(given[place]))
                self.file(key, True)
            return detached(
                nest.map_leaves(shapes.identity, run_with(STAND_IN, caches, function, *given))
            )

        def watched(*args: Array) -> Any:
            try:
                ONLOOKERS.append(self._look)
                return EMPTY.run(self.run, inside, args, {})
            finally:
                ONLOOKERS.remove(self._look)

        return watched

    def _recall(self, cache: Cache, /, *args: Any, **kwargs: Any) -> Any:
        found = cache(*args, **kwargs)
        if self._is_of_trial(found):
            self._spoilt.add(cache)
        return found

    def _is_of_trial(self, value: Any) -> bool:
        return any(type(x) is Tensor and self.accounts_for(x._key) for x in _arrays_in(value))

    def _cache_again(self) -> None:
        """Out here a cached property gets its derivative, for the rest of the program."""
        spoilt = [pair for pair in self._past.cached_since() if self._is_of_trial(getattr(*pair))]
        values = [vars(instance).pop(name) for instance, name in spoilt]
        for (instance, name), value in zip(spoilt, values, strict=True):
            before, now = map(_arrays_in, (value, run_followed(getattr, instance, name)))
            # Such as a buffer or a log, which the callback has changed since.
            if len(before) != len(now) or not all(map(np.array_equal, *detached((before, now)))):
                vars(instance)[name] = value

    def _look(self, keys: Keys, values: Values, by_op: bool) -> None:
        """A tensor that is only compared may move a jump."""
        if self in current().handlers:
            for value, key in zip(values, keys, strict=True):
                self.meet(value, key)

    def callback(self, function: Any, unknowns: Collection[int], *example: Array) -> Callback:
        """It takes all that has been used so far, and in one more call at the `example`."""
        past, example = self._past, detached(example)
        caches = functools.partial(empty_ones, self._spoilt.__contains__)
        served = (*self._hidden, *_SERVED.get())
        expected = run_with(
            _SERVED,
            served,
            past.repeat,
            lambda _: self.plain(function, unknowns, caches())(*example),
        )
        operands = list(self._captured.values())
        keys, name = [lasting(tensor._key) for tensor in operands], self.name  # type: ignore[arg-type]

        running = weakref.WeakSet(RUNNING.get())

        def afresh(args: list[Array]) -> Any:
            return _as_tensors(run_with(STAND_IN, caches(), function, *args))

        def rerun(*arrays: Array) -> Any:
            # A backward pass may have a context of its own, which would pass for another thread's.
            return run_with(RUNNING, (*running, *RUNNING.get()), substituted, *arrays)

        def substituted(*arrays: Array) -> Any:
            args = [_argument(x) for x in arrays[: len(example)]]
            substitution = _Substitution(keys, arrays[len(example) :])
            run = functools.partial(_Originals(keys).run, [substitution], past.repeat)
            return run_with(_SERVED, (*served, *_SERVED.get()), run, lambda _: afresh(args))

        @functools.cache
        def verify() -> None:
            # With tensors where the solver's calls had them, or else the roundings would differ,
            # and at a root they are all that there is.
            given = [as_tensor(x) if n in unknowns else x for n, x in enumerate(example)]
            tracking = _Originals([ensure_key(given[place]) for place in unknowns])
            found = detached(EMPTY.run(tracking.run, [], rerun, *given, *detached(operands)))
            pairs = zip(nest.leaves(found), nest.leaves(expected), strict=True)
            if not all(np.allclose(*pair, 1e-9, 0, True) for pair in pairs):
                raise Unrepeated(
                    f"The callback of {name} no longer computes what it did for the solver, so its "
                    "derivative would be that of other equations. It may read a large array that "
                    "has changed, or draw from a generator with no seed."
                )

        return Callback(Pure(lambda *xs: verify() or rerun(*xs), is_traceable=False), operands)

    def finish(self) -> None:
        self._cache_again()
        # What else the calls have stored lives on, and so must this guard.
        for recorder in self.outside if self.notes else ():
            recorder.guards.append(self)
        self.outside, self._captured, self._past = (), {}, Past([])


class _Guide(Watched):
    """Around a function whose results need no derivative. It only guards what that stores."""


def is_guiding() -> bool:
    return all(isinstance(handler, _Guide) for handler in current().handlers)


def _arrays_in(value: Any) -> list[Array]:
    return [resolved(x) for x in reachable(value) if isinstance(x, (Tensor, np.ndarray))]


def _argument(x: Array) -> Array:
    """The function may hand what carries no derivative to any routine, and write to all."""
    return as_tensor(x) if isinstance(x, Tensor) and x._is_followed() else detached(as_tensor(x))


def _as_tensors(results: Any) -> Any:
    return nest.map_leaves(lambda y: shapes.identity(as_tensor(y)), results)


class _Substitution(Interceptor):
    """To the handlers outside, the ops that use a captured tensor use another in its place."""

    def __init__(self, keys: list[Key], others: Any) -> None:
        super().__init__()
        self._others = {key.id: as_tensor(other) for key, other in zip(keys, others, strict=True)}

    def process(self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params) -> Any:
        others = [None if key is None else self._others.get(key.id) for key in keys]
        keys = [key if x is None else x._key for key, x in zip(keys, others, strict=True)]
        values = tuple(v if x is None else x._value for v, x in zip(values, others, strict=True))
        return dispatch(outer, op, keys, values, params)


class _Originals(Recorder):
    """Has followed code take these tensors, and what it makes of them, for tracked ones."""

    observes = False

    def __init__(self, keys: list[Key]) -> None:
        super().__init__()
        self.recording = True
        for key in keys:
            self.file(key, True)

    def run(self, outer: list[Interceptor], function: Callable[..., Any], *args: Any) -> Any:
        try:
            return current().extended([*outer, self]).run(function, *args)
        finally:
            self.recording = False
            for handler in (self, *outer):
                handler.release_adopted()

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        if any(map(self.note_on, keys)):
            self.file_outputs(op, out)
