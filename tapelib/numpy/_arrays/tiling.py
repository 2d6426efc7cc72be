"""Repeating an array, deleting from it and inserting into it, and sliding a window over it."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib import stride_tricks

from tapelib.core.keys import Shape
from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidValueError
from tapelib.numpy._arrays.taking import take
from tapelib.numpy._dispatch.arguments import flattened, ordered_like, plain, stored_as, with_axis
from tapelib.numpy._dispatch.declare import axes_of, blank, composite
from tapelib.ops.aliasing.views import read_only, view
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.indexing import write_part
from tapelib.ops.arrays.precision import is_long, wider
from tapelib.ops.declaring.declare import OpFunction, linear
from tapelib.ops.declaring.table import call
from tapelib.ops.results.rearranging import in_windows, overlapped


def _lengths(value: Any) -> Shape:
    value = plain(value)
    lengths = tuple(map(operator.index, value if np.iterable(value) else [value]))
    if any(length < 0 for length in lengths):
        raise InvalidValueError("negative dimensions are not allowed")
    return lengths


def _copies(a: Array, spaced: Shape, stretched: Shape, merged: Shape) -> Array:
    """Repeats by broadcasting, whose gradient is a sum: many times as fast as that of an index."""
    copies = shapes.broadcast_to(shapes.reshape(a, spaced), stretched)
    return shapes.reshape(shapes.copy(copies, "C"), merged)


@composite(
    np.tile,
    samples=lambda draw: [call(draw(2), (2, 1, 2)), call(draw(2, 2), 2), call(draw(), 0)],
    asks_layout=True,
)
def tile(A: Any, reps: Any) -> Array:
    a, reps = as_array(A), _lengths(reps)
    extra = len(reps) - a.ndim
    pairs = list(zip((1,) * -extra + reps, (1,) * extra + a.shape, strict=True))
    spaced = tuple(n for _, length in pairs for n in (1, length))
    return _copies(a, spaced, sum(pairs, ()), tuple(map(math.prod, pairs)))


@composite(
    np.repeat,
    samples=lambda draw: [
        call(draw(2, 2), 2),
        call(draw(2, 3), 2, 0),
        call(draw(2, 3), [2, 0, 1], 1),
    ],
)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Array:
    a, repeats = as_array(a), plain(repeats)
    a, axis = with_axis(a if a.ndim else flattened(a), axis)
    if not isinstance(repeats, (int, np.integer)):
        return take(a, np.repeat(np.arange(a.shape[axis]), repeats), axis)
    (count,) = _lengths(repeats)
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    return _copies(
        a,
        (*before, length, 1, *after),
        (*before, length, count, *after),
        (*before, length * count, *after),
    )


def cycled(values: Array, count: int) -> Array:
    """The first `count` elements of `values`, starting over as often as it takes."""
    values = flattened(values)
    if len(values) < count:
        values = tile(values, -(-count // len(values)))
    return values if len(values) == count else values[:count]


@composite(np.resize, samples=lambda draw: [call(draw(3), (2, 4)), call(draw(2, 3), 4)])
def resize(a: Any, new_shape: Any) -> Array:
    a, shape = as_array(a), _lengths(new_shape)
    if not a.size:
        return np.zeros_like(a, shape=shape)
    return shapes.reshape(shapes.copy(cycled(a, math.prod(shape)), "C"), shape)


@composite(
    np.delete,
    samples=lambda draw: [
        call(draw(2, 3), [0, -1, 0]),
        call(draw(2, 3), 1, 1),
        call(draw(4, 2), slice(None, None, 2), 0),
    ],
)
def delete(arr: Any, obj: Any, axis: Any = None) -> Array:
    arr, axis = with_axis(arr, axis)
    kept = np.zeros(arr.shape[axis], bool)
    kept[np.delete(np.arange(len(kept)), plain(obj))] = True
    result = arr[shapes.along(axis, kept)]
    # For several positions, NumPy too has whatever layout indexing gives.
    return result if np.size(obj) > 1 else ordered_like(result, arr)


@composite(
    np.insert,
    samples=lambda draw: [
        call(draw(2, 2), [3, 0, 3], draw(3)),
        call(draw(2, 3), 1, draw(2), 1),
        call(draw(2, 3), [-1], draw(2, 2), 1),
        call(draw(3, 2), slice(0, 3, 2), 7, 0),
    ],
)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Array:
    arr, axis = with_axis(arr, axis)
    values, obj = stored_as(as_array(values), arr.dtype), plain(obj)
    old = np.full(arr.shape[axis], -1)
    count = len(np.insert(old, obj, 0)) - len(old)
    if count == 1:
        # One position takes any number of slices. For a scalar one they lie along the first axis.
        values = shapes.reshape(values, (1,) * (arr.ndim - values.ndim) + values.shape)
        if not isinstance(obj, slice) and not np.ndim(obj):
            values = np.moveaxis(values, 0, axis)
        count = values.shape[axis]
    sources = np.insert(old, obj, np.arange(count))
    fresh = np.flatnonzero(sources >= 0)
    places = fresh[np.argsort(sources[fresh])]
    result = np.zeros((*arr.shape[:axis], len(sources), *arr.shape[axis + 1 :]), arr.dtype)
    result = write_part(arr, result, None, shapes.along(axis, sources < 0), True)
    return ordered_like(write_part(values, result, None, shapes.along(axis, places), False), arr)


def _add_windows(windows: Array, axis: int) -> Array:
    *shape, width = windows.shape
    count = shape[axis]
    shape[axis] += width - 1
    dtype = wider(windows.dtype) if is_long(min(count, width), windows.dtype) else windows.dtype
    total = np.zeros(shape, dtype, like=windows)
    # Entry j of window i goes to i + j, so the loop can run over whichever there are fewer of.
    if count < width:
        windows, count, width = windows.swapaxes(axis, -1), width, count
    for offset in range(width):
        total[shapes.along(axis, slice(offset, offset + count))] += windows[..., offset]
    return total if dtype == windows.dtype else total.astype(windows.dtype)


_windows: OpFunction = linear(
    "sliding_windows",
    stride_tricks.sliding_window_view,
    "x; width, axis",
    transpose=lambda g, axis: _overlap_add(g, axis),
    result=in_windows,
    reach="gather",
    samples=lambda draw: [call(draw(2, 4), 2, 1), call(draw(4, 2), 3, 0)],
    traits={"moves", "view", "reorders"},
)

_overlap_add: OpFunction = linear(
    "overlap_add",
    _add_windows,
    "windows; axis",
    transpose=lambda g, axis, like: _windows(g, like.shape[-1], axis),
    result=overlapped,
    reach="scatter",
    samples=lambda draw: [call(draw(2, 3, 2), 1), call(draw(2, 2, 3), 0)],
)


@composite(
    stride_tricks.sliding_window_view,
    samples=lambda draw: [call(draw(3, 4), (2, 3)), call(draw(2, 5), (2, 2), (-1, 1))],
)
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Array:
    # Windows overlap, so those of a Tensor are read-only anyway. SciPy asks, and does not write.
    x, widths = as_array(x), _lengths(window_shape)
    stride_tricks.sliding_window_view(blank(x.shape), widths, axis)
    axes = range(x.ndim) if axis is None else [int(a) % x.ndim for a in np.atleast_1d(axis)]
    if isinstance(x, Tensor):
        # This also brings it up to date. An outdated view is read by a general, slower op.
        x = read_only(x)
    for width, along in zip(widths, axes, strict=True):
        x = view(x, _windows, width, along)
    return x


@composite(np.flipud, samples=lambda draw: [call(draw(3, 2))])
def flipud(m: Any) -> Array:
    return np.flip(as_array(m), 0)


@composite(np.fliplr, samples=lambda draw: [call(draw(2, 3))])
def fliplr(m: Any) -> Array:
    return np.flip(as_array(m), 1)


@composite(np.rot90, samples=lambda draw: [call(draw(2, 3, 2), k, (-1, 1)) for k in range(-1, 3)])
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Array:
    m = as_array(m)
    if len(axes) != 2:
        raise InvalidValueError("len(axes) must be 2.")
    first, second = axes_of(tuple(axes), m.ndim)
    turns = operator.index(plain(k)) % 4
    flipped = np.flip(m, [(), (second,), (first, second), (first,)][turns])
    return np.swapaxes(flipped, first, second) if turns % 2 else flipped
