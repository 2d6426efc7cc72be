"""Finding the jumps of an integrand that move with what is differentiated.

Where a jump moves, the integral changes, and no derivative of the integrand shows that. Each jump
comes of a *decision*, such as a comparison. So between two points at which the decisions differ,
bisection finds the place, and there the integrand either jumps or only has a kink.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapelib.autodiff.tape import Tape
from tapelib.core.chain import EMPTY, Chain, Interceptor, Recorder
from tapelib.core.conversions import DIFFERENTIATING_RULE
from tapelib.core.dispatch import dispatch
from tapelib.core.keys import Keys
from tapelib.core.looks import ONLOOKERS
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.operands import as_tensor
from tapelib.core.storage import ensure_key
from tapelib.errors import NoRuleError
from tapelib.graph.composites.composite import Mask
from tapelib.graph.composites.dependence import sources_of_values, union
from tapelib.graph.ir.body import Body, bodies_in
from tapelib.plumbing.contexts import run_with
from tapelib.scipy._solving.pure import Pure

# A jump counts if it is this share of the largest value on either side, or at the two points.
_NEGLIGIBLE = 1e-6
# Each halves the distance. Fewer than a float has bits, so that rounding decides nothing.
_BISECTIONS = 40
# Between two points. A solver crowds its points around a jump, so more of them are no jumps.
_MOST_SWITCHES = 4


def _is_step(op: Op) -> bool:
    return any(trait in op.traits for trait in ("stairs", "steps", "saw", "flips"))


def _decides(op: Op) -> bool:
    return _is_step(op) or not (
        op.differentiable or "restates" in op.traits or "checks" in op.traits
    )


def _holds_decision(body: Body) -> bool:
    types = body.types()
    return any(
        (_decides(node.op) and any(types[value].dtype.kind in "fc" for value in node.inputs))
        or any(map(_holds_decision, bodies_in(node.params)))
        for node in body.nodes
    )


class _Decisions(Interceptor):
    """Those that are made on the values which its tape tracks."""

    def __init__(self) -> None:
        super().__init__()
        self.tape, self.outcomes = Tape(), list[bytes]()

    def _move(self, keys: Keys) -> bool:
        return any(key is not None and self.tape.tracks(key) for key in keys)

    def process(self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params) -> Any:
        out = dispatch(outer, op, keys, values, params)
        if _decides(op) and not op.several_outputs and self._move(keys):
            outcome = out._value
            if "saw" in op.traits:
                outcome = np.rint((values[0] - outcome) / values[1]) + 0.0
            elif "flips" in op.traits:
                outcome = np.signbit(outcome)
            if _is_step(op) or np.result_type(outcome).kind in "biu":
                self.outcomes.append(np.asarray(outcome).tobytes())
        return out

    def look(self, keys: Keys, values: Values, by_op: bool) -> None:
        """Python has read a number, for `int` or `round` say."""
        if not by_op and np.ndim(values[0]) == 0 and self._move(keys):
            self.outcomes.append(np.floor(2 * np.real(values[0])).tobytes())

    def of(self, function: Pure, arrays: Sequence[Array], moving: Mask) -> list[bytes]:
        tensors = list(map(as_tensor, arrays))
        self.tape.watch(*[ensure_key(x) for x, flag in zip(tensors, moving, strict=True) if flag])
        self.tape.recording = True
        ONLOOKERS.append(self.look)
        try:
            # As in a rule, `float` then gives a tensor, whose comparisons are ops.
            run = EMPTY.extended([self.tape, self]).run
            run_with(DIFFERENTIATING_RULE, [Recorder()], run, function, *tensors)
        finally:
            ONLOOKERS.remove(self.look)
            self.tape.recording = False
            self.release_adopted()
        return self.outcomes


class Switches(NamedTuple):
    """For a function of `varying` arguments that change along the way, and then of operands."""

    function: Pure
    varying: int
    # For each of its arguments, whether that has a derivative.
    moving: Mask

    def are_possible(self, arrays: Sequence[Any]) -> bool:
        if not self.function.is_traceable:
            return True
        body = self.function.body(arrays[: len(self.moving)])
        sources, types = sources_of_values(body, False), body.types()
        moving = sum(flag << place for place, flag in enumerate(self.moving))
        for node in body.nodes:
            floats = union(sources[v] for v in node.inputs if types[v].dtype.kind in "fc")
            is_candidate = floats & moving and floats & (1 << self.varying) - 1
            if is_candidate and (
                _decides(node.op) or any(map(_holds_decision, bodies_in(node.params)))
            ):
                return True
        return False

    def refuse(self, path: Callable[[Any], list[Array]], places: Iterable[Any], error: Any) -> None:
        """`path(place)` gives the arguments, or more. `error(place)` tells of a jump there."""

        def decisions(place: Any) -> list[bytes]:
            return _Decisions().of(self.function, path(place)[:count], self.moving)

        def value(place: Any) -> Array:
            return self.function.on_values()(*path(place)[:count])

        (start, *others), count = places, len(self.moving)
        if not self.are_possible(path(start)):
            return
        before = decisions(start)
        for stop in others:
            after, ends = decisions(stop), (start, stop)
            for _ in range(_MOST_SWITCHES):
                if before == after:
                    break
                low, high, found = start, stop, after
                for _ in range(_BISECTIONS):
                    if (there := decisions(middle := (low + high) / 2)) == before:
                        low = middle
                    else:
                        high, found = middle, there
                sides = value(low), value(high)
                size = np.max(np.abs([*sides, *map(value, ends)]), 0)
                if np.any(abs(sides[1] - sides[0]) > _NEGLIGIBLE * size + 1e-12 * np.max(size)):
                    raise NoRuleError(error(high))
                start, before = high, found
            start, before = stop, after
