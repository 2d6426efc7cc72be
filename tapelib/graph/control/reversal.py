"""Reverse mode through a loop whose states are not all kept, as a loop of static shapes.

It follows the binomial schedule of `revolve.py`, but works it out as it runs, so the number of
steps need not be known and has no limit. The kept states are the rows of one buffer, a stack.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapelib.autodiff.batching.batcher import Batcher
from tapelib.core.chain import Chain
from tapelib.core.dispatch import dispatch
from tapelib.core.keys import Keys
from tapelib.core.op import Array, Params, Values
from tapelib.core.operands import as_tensor
from tapelib.core.tensor import Tensor, wrap
from tapelib.graph.composites.composite import Composite, check_types
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.indexing import read_part, write_part
from tapelib.ops.arrays.indices import normalise_index
from tapelib.ops.results.inference import ArrayType

ZERO = np.int64(0)

# With 16 states a step is repeated at most 4 times up to 4,845 steps, and 8 up to 735,471. A small
# state gets more: with 256 it is twice up to 33,153 steps, and 3 times up to 2.8 million.
_FEWEST_SLOTS, _MOST_SLOTS, _BYTES = 16, 256, 1 << 18


def slots_for(state: Sequence[Array]) -> int:
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in state)
    return min(max(_BYTES // max(size, 1), _FEWEST_SLOTS), _MOST_SLOTS)


class _UpperBound(Composite):
    """A count, or under `vmap` the largest of all the examples' counts.

    With that they all follow one schedule, and no stack has to be selected from in every step.
    """

    differentiable = False

    def expand(self, tensors: list[Tensor], *params: Any) -> Sequence[Array]:
        return tensors

    def result_types(self, types: list[ArrayType], params: Params) -> tuple[ArrayType, ...]:
        check_types(types, [ArrayType((), ZERO.dtype)], self.name)
        return tuple(types)

    def meets_batcher(
        self, batcher: Batcher, outer: Chain, keys: Keys, values: Values, params: Params
    ) -> Any:
        if not batcher.owns(values[0]):
            return dispatch(outer, self, keys, values, params)
        return tuple(outer.run(lambda: self([np.max(wrap(values[0].data), initial=0)])))


UPPER_BOUND = _UpperBound("upper_bound", 0)
UPPER_BOUND.traits = {"restates"}


def row_at(array: Array, number: Array) -> Array:
    return read_part(as_tensor(array), None, normalise_index((number,))[0], False)


def with_row(array: Array, number: Array, value: Array) -> Array:
    return write_part(value, as_tensor(array), None, normalise_index((number,))[0], False)


class Reversal(NamedTuple):
    """Takes a loop's states from the last to the first, with at most `slots` of them kept."""

    cond: Callable[..., Any]
    while_loop: Callable[..., Any]
    slots: int
    # advance(state, number) is the state after that step.
    advance: Callable[[Any, Array], Sequence[Array]]
    # retreat(state, number, totals), given the state before a step, gives the new totals and one
    # row for each table.
    retreat: Callable[[Any, Array, Any], tuple[Sequence[Array], Sequence[Array]]]

    def run(
        self, init: Sequence[Array], steps: Array, totals: Sequence[Array], tables: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """The totals and the tables after all the steps, of which there must be some."""
        is_known = type(steps) is int
        [bound] = [np.int64(steps)] if is_known else UPPER_BOUND([steps])

        def turn(loop: Any) -> Any:
            """Lay one more state on the stack, or reverse the last step that is left."""
            end, top, stack, totals, tables = loop
            start, *state = (row_at(kept, top) for kept in stack)
            stop = start + self._stride(end - start, self.slots - top)
            # An example with fewer steps than the bound waits before its last one.
            state = self._advanced(state, start, stop if is_known else np.minimum(stop, steps - 1))
            is_last = stop == end - 1
            totals, rows = self.cond(
                is_last if is_known else is_last & (stop < steps),
                lambda: tuple(map(list, self.retreat(state, stop, totals))),
                lambda: (list(totals), [np.zeros(t.shape[1:], t.dtype)[()] for t in tables]),
            )
            # Both writes are made in every turn, since only outside a branch are they in place.
            stack = [
                with_row(kept, top + 1, x) for kept, x in zip(stack, [stop, *state], strict=True)
            ]
            tables = [with_row(table, end - 1, x) for table, x in zip(tables, rows, strict=True)]
            return end - is_last, top + ~is_last - (stop == start), stack, totals, tables

        stack = [
            shapes.broadcast_to(as_tensor(x), (self.slots + 1, *x.shape)) for x in (ZERO, *init)
        ]
        first = (bound, ZERO, stack, list(totals), list(tables))
        *_, totals, tables = self.while_loop(lambda loop: loop[0] > 0, turn, first)
        return list(totals), list(tables)

    def _advanced(self, state: list[Array], start: Array, stop: Array) -> list[Array]:
        return self.while_loop(
            lambda loop: loop[0] < stop,
            lambda loop: (loop[0] + 1, list(self.advance(loop[1], loop[0]))),
            (start, state),
        )[1]

    def _stride(self, steps: Array, slots: Array) -> Array:
        """As in `revolve.py`. For a single step it is 0."""

        def repeated(loop: Any) -> Any:
            repeats, _, reach = loop
            return repeats + 1, reach, reach * (slots + repeats + 2) // (repeats + 2)

        repeats, reach, _ = self.while_loop(
            lambda loop: loop[2] < steps, repeated, (ZERO, np.int64(1), slots + 1)
        )
        return np.minimum(reach, steps - reach * slots // (slots + repeats))
