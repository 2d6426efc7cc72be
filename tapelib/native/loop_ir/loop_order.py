"""Arranging a fused loop: the order of its axes, its vectors, and its chunks for the threads."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from tapelib.native.linalg.routine import c_strides
from tapelib.native.llvm.machine import processor
from tapelib.native.loop_ir import expressions
from tapelib.native.loop_ir.expressions import AXES, CHUNK, Affine, Buffer, Expression, Store
from tapelib.native.loop_ir.statements import LoopNest

# Chunks depend on the loop alone, not on the number of threads, so a sum is the same everywhere.
_LEAST_WORK_TO_SHARE = 1 << 18
_WORK_OF_A_CHUNK = 1 << 16
_MOST_CHUNKS = 32
# Each chunk has partial sums of its own, which must be few beside what it adds up.
_LEAST_SUMMED_SPAN = 16
# In vector instructions.
_COST_OF_FINISHING_A_SUM = 16
# Between the elements of neighbouring lanes. These are read and written as whole vectors.
SHORT_STEPS = range(-1, 5)


# For each expression, the axes on which it depends.
Dependence = dict[Expression, frozenset[Expression]]


class Dimension(NamedTuple):
    axis: Expression
    length: int


class VectorLoop(LoopNest):
    """A loop with its `dimensions`, outermost first. The last goes `lanes` indices at a time.

    The first is cut into `chunks` of `span` indices. An axis without a dimension has been merged
    into the next.
    """

    dimensions: Sequence[Dimension]
    lanes: int
    chunks: int
    span: int

    def is_reduced(self, store: Store) -> list[bool]:
        return [not store.offset.step(axis) for axis, _ in self.dimensions]


def axes_within(loop: LoopNest) -> Dependence:
    found = {axis: frozenset([axis]) for axis in (*AXES, CHUNK)}
    for x in loop.expressions:
        if x.op == "load" and x.detail.buffer in loop.writes:
            found[x] = frozenset(AXES[: len(loop.shape)])
        elif x.op != "axis":
            found[x] = frozenset().union(*[found[part] for part in x.parts()])
    return found


def vectorised(loop: LoopNest) -> list[LoopNest]:
    """The loop with its vectors and chunks, followed by any that finish its reductions."""
    if not loop.shape:
        return [loop]
    dependence, dimensions = axes_within(loop), _merged(loop)
    if len(loop.shape) > 2 and _adds_few_slabs(loop):
        dimensions = [Dimension(*pair) for pair in zip(AXES, loop.shape, strict=False)]
        dimensions[:2] = dimensions[1::-1]
    sizes = [x.dtype.itemsize for x in loop.expressions if x.op != "axis" and dependence[x]]
    widest = max(4, *sizes, *[store.value.dtype.itemsize for store in loop.stores])
    lanes = processor().vector_bytes // widest if widest <= 8 else 1
    if not loop.serial:
        best = min(reversed(dimensions), key=lambda d: _cost_along(d, lanes, loop, dependence))
        dimensions.append(dimensions.pop(dimensions.index(best)))
    lanes = min(lanes, 1 << (dimensions[-1].length - 1).bit_length())
    lanes = 1 if loop.serial == len(loop.shape) else lanes
    chunks, span = _chunks(loop, dimensions, lanes)

    stores, last_stores = [], collections.defaultdict(list)
    for store in loop.stores:
        steps = [store.offset.step(axis) for axis, _ in dimensions]
        if store.combine and ((chunks > 1 and not steps[0]) or steps[-1] not in (0, 1)):
            store, shape, last = _through_partials(store, dimensions, 1 if steps[0] else chunks)
            last_stores[shape].append(last)
        stores.append(store)
    main = VectorLoop(loop.shape, stores, loop.ops, loop.serial)
    main.dimensions, main.lanes, main.chunks, main.span = dimensions, lanes, chunks, span
    return [main, *[last for pair in last_stores.items() for last in vectorised(LoopNest(*pair))]]


def _adds_few_slabs(loop: LoopNest) -> bool:
    """Whether the first axis is summed over, and too short to be shared among threads."""
    is_summed = any(s.offset.terms and not s.offset.step(AXES[0]) for s in loop.stores)
    is_shared = loop.work >= _LEAST_WORK_TO_SHARE and not loop.serial
    return is_summed and is_shared and loop.shape[0] < min(2 * _LEAST_SUMMED_SPAN, loop.shape[1])


def _merged(loop: LoopNest) -> list[Dimension]:
    """Axes that follow each other in every array make one long dimension."""
    affines, dimensions = loop.affines(), list[Dimension]()
    for axis, length in zip(AXES, loop.shape, strict=False):
        if dimensions and axis.detail != loop.serial:
            outer = dimensions[-1].axis
            if all(x.step(outer) == x.step(axis) * length for x in affines):
                length *= dimensions.pop().length
        dimensions.append(Dimension(axis, length))
    return dimensions


def _cost_along(dimension: Dimension, lanes: int, loop: LoopNest, dependence: Dependence) -> float:
    """Instructions for each element, if the vectors run along this dimension."""
    axis, length = dimension

    def extra(offset: Affine) -> int:
        indirect = any(x is not axis and axis in dependence[x] for x, _ in offset.terms)
        step = offset.step(axis)
        return 2 * lanes if indirect or step not in SHORT_STEPS else step * (step > 1)

    gathers = sum(extra(x.detail.offset) for x in loop.expressions if x.op == "load")
    scatters = sum(extra(store.offset) for store in loop.stores if not store.combine)
    sums = sum(not store.offset.step(axis) for store in loop.stores)
    each_vector = loop.cost + gathers + scatters
    return (each_vector * math.ceil(length / lanes) + sums * _COST_OF_FINISHING_A_SUM) / length


def _chunks(loop: LoopNest, dimensions: list[Dimension], lanes: int) -> tuple[int, int]:
    axis, length = dimensions[0]
    if loop.serial or loop.work < _LEAST_WORK_TO_SHARE:
        return 1, length
    wanted = min(1 << (loop.work // _WORK_OF_A_CHUNK).bit_length() - 1, _MOST_CHUNKS)
    span = math.ceil(length / wanted)
    if len(dimensions) == 1:
        span += -span % (8 * lanes)
    elif any(store.offset.terms and not store.offset.step(axis) for store in loop.stores):
        span = max(span, _LEAST_SUMMED_SPAN)
    return math.ceil(length / span), span


def _through_partials(
    store: Store, dimensions: list[Dimension], copies: int
) -> tuple[Store, tuple[int, ...], Store]:
    """The reduction into consecutive elements, with a copy for each chunk if they share them.

    Also the shape and the store of the loop that puts the result in its place.
    """
    assert store.combine
    kept = [dimension for dimension in dimensions if store.offset.step(dimension.axis)]
    shape, dtype = tuple(length for _, length in kept), store.value.dtype
    size, strides = math.prod(shape), c_strides(shape)
    partials = Buffer(copies * size * dtype.itemsize)
    terms = [*zip([axis for axis, _ in kept], strides, strict=True), (CHUNK, size * (copies > 1))]
    each = Affine(0, tuple(zip(AXES, strides, strict=False)))
    loads = [expressions.load(dtype, partials, each + n * size) for n in range(copies)]
    final = [(new, store.offset.step(old)) for new, (old, _) in zip(AXES, kept, strict=False)]
    final += [pair for pair in store.offset.terms if pair[0].op != "axis"]
    offset = Affine(store.offset.constant, expressions.collected(final))
    last = Store(store.buffer, offset, expressions.pairwise(store.combine, loads))
    first = store._replace(buffer=partials, offset=Affine(0, expressions.collected(terms)))
    return first, shape, last
