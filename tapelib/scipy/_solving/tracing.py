"""Tracing a callback. What it takes from around it becomes further parameters of its body."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from tapelib.core.chain import current
from tapelib.core.op import Array
from tapelib.core.operands import as_tensor
from tapelib.core.tensor import wrap
from tapelib.errors import StateError
from tapelib.following.caches import STAND_IN, Cache, empty_ones
from tapelib.following.reachable import reachable
from tapelib.following.stakes import is_at_stake
from tapelib.following.state.contents import Elements
from tapelib.following.state.journal import Journal
from tapelib.following.state.places import SavedPlace
from tapelib.graph.composites.composite import calls_back
from tapelib.graph.composites.replay import replay
from tapelib.graph.control.side_effects import traced_once
from tapelib.graph.ir.body import Body
from tapelib.graph.tracing.traced import value_in
from tapelib.graph.tracing.tracer import Tracer
from tapelib.plumbing import nest
from tapelib.plumbing.contexts import run_with
from tapelib.scipy._solving.pure import Callback, Pure


class _NoEffects(Journal):
    """Outside a trace, an effect has to happen in each of the solver's calls. This stops at one."""

    def give_up(self, reason: str) -> NoReturn:
        raise StateError(f"The callback of a solver {reason}, so it cannot be traced.")

    def ask_world(self, how: str) -> None:
        self.give_up(how)

    def write(self, place: SavedPlace) -> None:
        if self.is_outside(place.owner):
            self.give_up("changes state")

    def advance(self, place: SavedPlace, name: str, operand: Any) -> None:
        self.write(place)

    def append(self, container: Any, items: Any) -> None:
        if id(container) in self.outside:
            self.give_up("adds to a list")


@contextlib.contextmanager
def _without_effects(function: Any, tracer: Tracer, must: bool) -> Iterator[None]:
    tracer.journal = journal = _NoEffects(None)
    journal.mark(function)
    try:
        yield
    finally:
        changed = [place for place in journal.originals.values() if not place.is_unchanged()]
        for place in changed:
            if place.can_be_put_back and (
                type(place) is not Elements or place.owner.flags.writeable
            ):
                place.put_back()
    journal.check_generators()
    # A graph's errors may not be quite the function's, which is run instead if it can be.
    if changed or (journal.catches and not must) or calls_back(tracer.body(())):
        journal.give_up("changes state, catches errors or calls a primitive")


def _would_keep_traced(cache: Cache) -> bool:
    """One that has entries must answer with those, which may have come from other state."""
    return not cache.cache_info().currsize and any(map(is_at_stake, reachable(cache)))


def traced(
    function: Callable[..., Any], origin: Any, *examples: Array, must: bool = False
) -> Callback:
    """`function` gives an array or a tuple of them. `origin` is the user's own function in it."""
    is_nested, tracer = current().tracer is not None, Tracer(looping=False)
    given = [wrap(tracer.parameter_like(value_in(x), "argument")) for x in examples]

    caches = empty_ones(_would_keep_traced)

    def results() -> Any:
        return nest.map_leaves(tracer.value_of, run_with(STAND_IN, caches, function, *given))

    with traced_once(function, tracer) if is_nested else _without_effects(function, tracer, must):
        outputs = tracer.run(results)
    if tracer.assigned():
        raise StateError("The callback of a solver cannot assign to a Variable.")
    body = tracer.body(nest.leaves(outputs))
    return Callback(_shared(body, origin), list(map(as_tensor, tracer.captured())))


# By the code of a function: its last few graphs, with all that has been compiled from each.
_KEPT: weakref.WeakKeyDictionary[types.CodeType, dict[Any, Pure]] = weakref.WeakKeyDictionary()
_FEW, _MOST_BYTES = 4, 1 << 16


def _shared(body: Body, origin: Any) -> Pure:
    """An optimiser solves the same equations many times, with other numbers."""
    pure = Pure(functools.partial(_replayed, body), body=body)
    code = getattr(origin, "__code__", None)
    if type(code) is not types.CodeType or (key := _structure(body)) is None:
        return pure
    kept = _KEPT.get(code, {})
    pure = kept.get(key, pure)
    _KEPT[code] = dict(list(kept.items())[1 - _FEW :]) | {key: pure}
    return pure


def _replayed(body: Body, *arrays: Array) -> Any:
    results = replay(body, arrays)
    return results[0] if len(results) == 1 else tuple(results)


class _Incomparable(Exception):
    pass


def _structure(body: Body) -> Any:
    """What is equal only for bodies that compute the same. None if that is large or unknown."""

    def of_param(x: Any) -> Any:
        if isinstance(x, (tuple, list)):
            return type(x), *map(of_param, x)
        if type(x) is Body:
            numbers = {value: n for n, value in enumerate(x.types())}
            nodes = [
                (n.op, *map(numbers.get, n.inputs), n.types, of_param(n.params)) for n in x.nodes
            ]
            return *nodes, *map(numbers.get, x.outputs)
        if isinstance(x, (np.ndarray, np.generic)) and x.nbytes <= _MOST_BYTES:
            return x.dtype.str, x.shape, x.tobytes()
        if (
            isinstance(x, (int, float, complex, str, slice, np.dtype, type))
            or x is None
            or x is ...
        ):
            return repr(x)
        raise _Incomparable

    try:
        return of_param(body)
    except _Incomparable:
        return None
