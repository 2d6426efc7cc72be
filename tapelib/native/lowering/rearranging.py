"""The rules for ops that only move elements about. Most give a view, and add no statement."""

import contextlib
import functools

import numpy as np

from tapelib.graph.ir.body import Node
from tapelib.native.linalg.routine import c_strides
from tapelib.native.loop_ir import views
from tapelib.native.loop_ir.expressions import ZERO, Affine, Index
from tapelib.native.loop_ir.views import Filled, LazyView, Strided, reindexed, replaced
from tapelib.native.lowering.body import Lowering, rule
from tapelib.native.lowering.elementwise import cast_all
from tapelib.ops.arrays.shapes import inverse_permutation

# Every loop that reads a concatenation tries each of its pieces, so many are copied together.
_MOST_PIECES_IN_A_VIEW = 3


@rule("transpose")
def _transpose(lowering: Lowering, node: Node, x: LazyView) -> LazyView:
    places = inverse_permutation(tuple(axis % len(x.shape) for axis in node.params[0]))
    return reindexed(x, node.types[0].shape, lambda index: tuple([index[axis] for axis in places]))


@rule("broadcast_to")
def _broadcast_to(lowering: Lowering, node: Node, x: LazyView) -> LazyView:
    return reindexed(x, node.types[0].shape, x.own_index)


@rule("spread")
def _spread(lowering: Lowering, node: Node, x: LazyView) -> LazyView:
    axes, shape = node.params[0], node.types[0].shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    x = reshaped(lowering, x, tuple(shape[axis] for axis in kept)) if x.shape else x
    return reindexed(x, shape, lambda index: x.own_index(tuple([index[axis] for axis in kept])))


@rule("reshape")
def _reshape(lowering: Lowering, node: Node, x: LazyView) -> LazyView:
    return reshaped(lowering, x, node.types[0].shape)


def reshaped(lowering: Lowering, x: LazyView, shape: tuple[int, ...]) -> LazyView:
    def source_index(index: Index) -> Index:
        parts = (part for part, length in zip(index, shape, strict=True) if length > 1)
        return tuple([next(parts) if length > 1 else ZERO for length in x.shape])

    if type(x) is Filled or [n for n in x.shape if n > 1] == [n for n in shape if n > 1]:
        return reindexed(x, shape, source_index)
    if type(x) is Strided:
        # Whether strides can do it is NumPy's to say. Nothing is read from this stand-in.
        stand_in = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), x.shape, x.strides)
        with contextlib.suppress(ValueError):
            strides = stand_in.reshape(shape, copy=False).strides
            return Strided(shape, x.dtype, x.buffer, x.offset, strides)
    flat = lowering.copied(x)
    return Strided(shape, x.dtype, flat.buffer, flat.offset, c_strides(shape))


@rule("roll")
def _roll(lowering: Lowering, node: Node, x: LazyView) -> LazyView:
    shift, axis = node.params[0], node.params[1] % len(x.shape)
    split = -int(shift) % (length := x.shape[axis])
    if not split:
        return x
    last, first = views.sliced(x, axis, split, length), views.sliced(x, axis, 0, split)
    return views.concatenated(last, first, axis)


@rule("diagonal")
def _diagonal(lowering: Lowering, node: Node, x: LazyView) -> LazyView:
    row, column = max(-int(node.params[0]), 0), max(int(node.params[0]), 0)
    return reindexed(x, node.types[0].shape, lambda i: (*i[:-1], i[-1] + row, i[-1] + column))


@rule("sliding_windows")
def _sliding_windows(lowering: Lowering, node: Node, x: LazyView) -> LazyView:
    axis = node.params[1] % len(x.shape)
    return reindexed(x, node.types[0].shape, lambda i: replaced(i[:-1], axis, i[axis] + i[-1]))


@rule("unstack")
def _unstack(lowering: Lowering, node: Node, x: LazyView) -> list[LazyView]:
    return [views.row(x, Affine(number)) for number in range(x.shape[0])]


@rule("concatenate", "stack")
def _join(lowering: Lowering, node: Node, *operands: LazyView) -> LazyView | None:
    shape, dtype = node.types[0]
    axis, stacks = node.params[0] % len(shape), node.op.name == "stack"
    pieces = cast_all([x for x in operands if x.size], [dtype] * len(operands))
    if not pieces:
        return None
    if not stacks and len(pieces) <= _MOST_PIECES_IN_A_VIEW:
        return functools.reduce(lambda x, y: views.concatenated(x, y, axis), pieces)
    target, start = lowering.new_array(shape, dtype), 0
    for piece in pieces:
        strides = target.strides[:axis] + target.strides[axis + stacks :]
        offset = Affine(start * target.strides[axis])
        lowering.write(Strided(piece.shape, dtype, target.buffer, offset, strides), piece.element)
        start += 1 if stacks else piece.shape[axis]
    return target
