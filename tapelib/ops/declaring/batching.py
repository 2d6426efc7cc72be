"""Batching rules: how to run an op on many examples at once.

A rule gets a `Batch` and returns the results of all its examples, stacked along a first axis.
Like a derivative rule it is made of ops, so it runs on raw arrays or on tensors. An op that
has no rule is run in a loop.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.dispatch import apply
from tapelib.core.keys import Shape
from tapelib.core.op import Array, Op, Params
from tapelib.ops.declaring.registry import REGISTRY
from tapelib.ops.results.inference import ResultRule
from tapelib.ops.results.params import AXES, AXIS


def _run(name: str, *args: Any) -> Any:
    """An op of `arrays.shapes`. Those are declared with these rules, so they go by name."""
    return apply(REGISTRY[name], *args)


class Batch:
    """One call of an op. The operands that are `mapped` have the examples as a first axis."""

    __slots__ = ("mapped", "op", "operands", "params", "raw", "size")

    def __init__(
        self, op: Op, size: int, operands: list[Array], mapped: list[bool], params: Params
    ) -> None:
        self.op, self.size, self.params = op, size, params
        self.operands, self.mapped = operands, mapped
        # True if no operand is a Tensor.
        self.raw = False

    def run(self, *args: Any) -> Any:
        return self.op.kernel(*args) if self.raw else apply(self.op, *args)

    def shape(self, position: int) -> Shape:
        """The shape of one example of an operand."""
        shape = getattr(self.operands[position], "shape", ())
        return shape[1:] if self.mapped[position] else shape

    def aligned(self, position: int, rank: int) -> Array:
        """An operand, ready to broadcast with examples of this rank."""
        x = self.operands[position]
        return padded(x, rank) if self.mapped[position] else x

    def full(self, position: int, rank: int = 0) -> Array:
        """An operand with an axis of examples, even if they are all the same."""
        if self.mapped[position]:
            return self.aligned(position, rank)
        shape = self.shape(position)
        padding = [1] * (rank - len(shape))
        return _run("broadcast_to", self.operands[position], (self.size, *padding, *shape))


def padded(whole: Array, rank: int) -> Array:
    """A stack of examples, with axes of length one put before each until it has this rank."""
    shape = whole.shape
    if len(shape) > rank:
        return whole
    return _run("reshape", whole, (shape[0], *[1] * (rank + 1 - len(shape)), *shape[1:]))


BatchRule = Callable[[Batch], Any]


def broadcasting_rule(batch: Batch) -> Any:
    """For an op that works element by element."""
    positions = range(len(batch.operands))
    if len(positions) == 1:
        return batch.run(*batch.operands, *batch.params)
    rank = max(map(len, map(batch.shape, positions)))
    return batch.run(*[batch.aligned(position, rank) for position in positions], *batch.params)


def with_params(new_params: Callable[..., Params]) -> BatchRule:
    """For an op whose params name axes or shapes. `new_params` gets the batch and the old ones."""
    return lambda batch: batch.run(
        *map(batch.full, range(len(batch.operands))), *new_params(batch, *batch.params)
    )


class along_axis:
    """For an op whose param at this place is an axis, or a tuple of them, that it works along."""

    def __init__(self, place: int) -> None:
        self.place = place

    def __call__(self, batch: Batch) -> Any:
        params = list(batch.params)
        params[self.place] = shifted(params[self.place])
        return batch.run(*map(batch.full, range(len(batch.operands))), *params)


def shifted(axes: Any) -> Any:
    return tuple(map(shifted, axes)) if type(axes) is tuple else axes + (axes >= 0)


class stacking:
    """For an op that works on the last so many axes of each operand, and takes stacks of those."""

    def __init__(self, *core_ranks: int) -> None:
        self.core_ranks = core_ranks

    def __call__(self, batch: Batch) -> Any:
        spare = [len(batch.shape(i)) - rank for i, rank in enumerate(self.core_ranks)]
        if min(spare) < 0:
            # The axis of examples must not pass for one that the operand lacks.
            return in_a_loop(batch)
        operands = [batch.full(i, max(spare) + rank) for i, rank in enumerate(self.core_ranks)]
        return batch.run(*operands, *batch.params)


def implied_by(result: ResultRule) -> BatchRule | None:
    """The rule of an op that goes element by element, is a `gufunc`, or has an axis as a param."""
    if result.core_ranks is not None:
        return stacking(*result.core_ranks) if result.core_ranks else broadcasting_rule
    places = [place for place, kind in enumerate(result.params) if kind in (AXIS, AXES)]
    return along_axis(*places) if len(places) == 1 else None


def solving(batch: Batch) -> Any:
    """For an op that solves `a x = b`. One matrix is factorised once, for all the examples."""
    a, b = batch.operands
    if batch.mapped[0] or len(batch.shape(0)) != 2 or len(batch.shape(1)) != 2:
        return stacking(2, 2)(batch)
    size, rows, columns = b.shape
    sides = _run("reshape", _run("transpose", b, (1, 0, 2)), (rows, size * columns))
    solutions = _run("reshape", batch.run(a, sides, *batch.params), (rows, size, columns))
    return _run("transpose", solutions, (1, 0, 2))


def in_a_loop(batch: Batch) -> Any:
    if not batch.size:
        return _without_examples(batch)
    columns = [
        _run("unstack", x) if mapped else [x] * batch.size
        for x, mapped in zip(batch.operands, batch.mapped, strict=True)
    ]
    results = [batch.run(*example, *batch.params) for example in zip(*columns, strict=True)]
    if batch.op.several_outputs:
        return tuple(_run("stack", *parts, 0) for parts in zip(*results, strict=True))
    return _run("stack", *results, 0)


def _without_examples(batch: Batch) -> Any:
    """Empty results, with the shapes that an arbitrary example gives."""
    random = np.random.default_rng(0)
    operands = [
        random.uniform(1, 2, (1, *x.shape[1:])).astype(x.dtype) if mapped else x
        for x, mapped in zip(batch.operands, batch.mapped, strict=True)
    ]
    with np.errstate(all="ignore"):
        results = in_a_loop(Batch(batch.op, 1, operands, batch.mapped, batch.params))
    return tuple(part[:0] for part in results) if batch.op.several_outputs else results[:0]
