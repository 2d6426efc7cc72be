"""Joining arrays and splitting them."""

import operator
from itertools import pairwise
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.op import Array
from tapelib.core.operands import NUMERIC, as_array, as_operand, is_opaque
from tapelib.core.overrides import FUNCTIONS
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.numpy._dispatch.arguments import check_cast, common_dtype, flattened, in_dtype, plain
from tapelib.numpy._dispatch.declare import as_in_numpy, axes_of, blank, composite, unsupported
from tapelib.numpy._dispatch.layouts import with_layout_of
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.table import Draw, Sample, Samples, call


def _pieces(arrays: Any, out: Any, dtype: Any, casting: Any) -> list[Array]:
    pieces = list(map(as_array, arrays))
    if not pieces:
        raise InvalidValueError("Need at least one array to join.")
    if out is None and dtype is None and casting == "same_kind":
        return pieces
    if out is not None and dtype is not None:
        raise InvalidTypeError("Give only one of `out` and `dtype`.")
    if dtype is None:
        dtype = np.result_type(*(piece.dtype for piece in pieces)) if out is None else out.dtype
    if np.dtype(dtype).kind not in NUMERIC:
        unsupported(f"dtype={np.dtype(dtype)}")
    for piece in pieces:
        check_cast(piece.dtype, dtype, casting)
    # The write to `out` does its own cast, and refuses to round a tracked value.
    return pieces if out is not None else [in_dtype(piece, dtype) for piece in pieces]


@composite(
    np.concatenate,
    samples=lambda draw: [
        call([draw(2, 3), draw(1, 3), [[1, 2, 3]]]),
        call((draw(2, 1), draw(2, 3)), -1),
        call([draw(2, 2), draw(3)], axis=None, dtype=complex),
    ],
)
def concatenate(
    arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Array:
    if axis is None and dtype is None and out is None:
        # Only here may the pieces be Python numbers, which take on the dtype of the others.
        operands = list(map(as_operand, arrays))
        common = common_dtype(*operands)
        arrays = [x if np.ndim(x) else in_dtype(x, common) for x in operands]
    pieces = _pieces(arrays, out, dtype, casting)
    if axis is None:
        pieces, axis = list(map(flattened, pieces)), 0
    if not pieces[0].ndim:
        raise InvalidValueError("Zero-dimensional arrays cannot be concatenated; use np.stack.")
    [axis] = axes_of(axis, pieces[0].ndim)
    return _laid_out(np.concatenate, pieces, axis, shapes.concatenate(pieces, axis))


def _laid_out(function: Any, pieces: list[Array], axis: int, joined: Array) -> Array:
    """NumPy orders the axes by all the pieces' strides, among which a batch has one more."""
    if not (is_opaque(joined) and current().interceptor):
        return joined
    return with_layout_of(function, ((pieces, axis), {}), joined)


@composite(
    np.stack,
    samples=lambda draw: [call([draw(), 2.0, draw()]), call([draw(2, 3), draw(2, 3)], axis=-2)],
)
def stack(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Array:
    pieces = _pieces(arrays, out, dtype, casting)
    [axis] = axes_of(axis, pieces[0].ndim + 1)
    return _laid_out(np.stack, pieces, axis, shapes.stack(*pieces, axis))


def _stacking_samples(draw: Draw) -> list[Sample]:
    return [call([draw(), draw()]), call([draw(3), draw(3)]), call([draw(2, 3), draw(2, 3)])]


@composite(np.vstack, samples=_stacking_samples)
def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Array:
    return concatenate([np.atleast_2d(as_array(a)) for a in tup], dtype=dtype, casting=casting)


@composite(np.hstack, samples=_stacking_samples)
def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Array:
    pieces = [np.atleast_1d(as_array(a)) for a in tup]
    axis = 0 if pieces and pieces[0].ndim == 1 else 1
    return concatenate(pieces, axis, dtype=dtype, casting=casting)


@composite(np.dstack, samples=_stacking_samples)
def dstack(tup: Any) -> Array:
    return concatenate([np.atleast_3d(as_array(a)) for a in tup], 2)


@composite(np.column_stack, samples=_stacking_samples)
def column_stack(tup: Any) -> Array:
    pieces = map(as_array, tup)
    return concatenate([a if a.ndim > 1 else shapes.reshape(a, (a.size, 1)) for a in pieces], 1)


@composite(
    np.append, samples=lambda draw: [call(draw(2, 2), draw()), call(draw(2, 2), draw(1, 2), 0)]
)
def append(arr: Any, values: Any, axis: Any = None) -> Array:
    return concatenate([as_array(arr), as_array(values)], axis)


if hasattr(np, "row_stack"):
    # NumPy's own warns that it is deprecated, and hands over to vstack.
    _row_stack = vars(np)["row_stack"]
    FUNCTIONS[_row_stack] = lambda tup, **options: _row_stack(list(map(as_array, tup)), **options)


def _blocks(arrays: Any, convert: Any) -> Any:
    """`convert` of each block. Only lists count as nesting."""
    return [_blocks(item, convert) for item in arrays] if type(arrays) is list else convert(arrays)


def _assemble(blocks: Any, ndim: int) -> tuple[Array, int]:
    """The array that nested lists of blocks make, and how deep they are."""
    if type(blocks) is not list:
        return shapes.reshape(blocks, (1,) * (ndim - blocks.ndim) + blocks.shape), 0
    parts, depths = zip(*(_assemble(item, ndim) for item in blocks), strict=True)
    return shapes.concatenate(list(parts), ndim - 1 - depths[0]), depths[0] + 1


@composite(
    np.block,
    samples=lambda draw: [
        call([[draw(2, 2), draw(2, 1)], [draw(2), draw()]]),
        call([draw(2, 1), draw(2, 2)]),
        call(draw(2)),
    ],
)
def block(arrays: Any) -> Array:
    # NumPy checks the nesting and the shapes, on blocks without data. It refuses tuples.
    outline = _blocks(arrays, lambda a: a if type(a) is tuple else blank(as_array(a).shape))
    result, depth = _assemble(_blocks(arrays, as_array), np.block(outline).ndim)
    return result if depth else shapes.copy(result, "K")


def _declare_split(function: Any, samples: Samples) -> None:
    @composite(function, samples=samples)
    def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Array]:
        ary, indices_or_sections = as_array(ary), plain(indices_or_sections)
        (axis,) = axes_of(axis, ary.ndim)
        if np.ndim(indices_or_sections):
            bounds = [0, *map(operator.index, indices_or_sections), ary.shape[axis]]
        else:
            lengths = map(len, function(blank((ary.shape[axis],)), indices_or_sections))
            bounds = np.cumsum([0, *lengths]).tolist()
        return [ary[shapes.along(axis, slice(*pair))] for pair in pairwise(bounds)]


def _splitting_samples(draw: Draw) -> list[Sample]:
    return [call(draw(4, 2, 2), 2), call(draw(3, 3, 3), [1, 5])]


_declare_split(np.array_split, lambda draw: [call(draw(2, 5), 3, axis=1)])
_declare_split(np.split, _splitting_samples)
as_in_numpy(np.hsplit, np.vsplit, np.dsplit, samples=_splitting_samples)
as_in_numpy(np.unstack, samples=lambda draw: [call(draw(2, 3), axis=1)])
