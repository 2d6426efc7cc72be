"""Reading, overwriting and adding to part of an array, each at the cost of that part.

The part is `x[index]`, or `window.onto(x)[index]` if there is a window. `index` has been through
`normalise_index`. The two writing ops return the whole array; with `donate` the caller gives up
`x`, which it must own, and they write into its memory.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core.devices import IN_USE, devices
from tapelib.core.keys import Key
from tapelib.core.op import Array
from tapelib.core.opaque import OpenIndex
from tapelib.core.storage import Window
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.arrays.index_batching import reading, writing
from tapelib.ops.arrays.indices import BASIC
from tapelib.ops.arrays.precision import LONGEST_SUM, is_long, widened, wider
from tapelib.ops.arrays.shapes import cast
from tapelib.ops.declaring.declare import OpFunction, linear
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.ops.elementwise.logic import where
from tapelib.ops.results.indexing import selected_part, written_to


def _may_repeat(index: Any) -> bool:
    return isinstance(index, tuple) and any(
        type(part) not in BASIC and part.dtype.kind != "b" and math.prod(part.shape) > 1
        for part in index
    )


class Patch:
    """A cotangent that is zero except for `part`. The backward walk adds it with `add_patch`."""

    __slots__ = ("index", "part", "window")

    def __init__(self, part: Array, window: Window | None, index: Any) -> None:
        self.part, self.window, self.index = part, window, index


def _read_part(x: Array, window: Window | None, index: Any, copy: bool) -> Array:
    part = (x if window is None else window.onto(x))[index]
    return part.copy(order="K") if copy and type(part) is np.ndarray else part


def _target(x: Array, window: Window | None, donate: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    """The array that a write returns, and the view of it that the index applies to."""
    result = np.array(x, order="C", copy=None if donate else True)
    return result, result if window is None else window.onto(result)


def _write_part(value: Array, x: Array, window: Window | None, index: Any, donate: bool) -> Array:
    result, target = _target(x, window, donate)
    # Where an index repeats, the last write wins; but NumPy's order of writing follows the
    # memory layout of the value, and the tangent's layout may be another.
    target[index] = np.asarray(value, order="C") if _may_repeat(index) else value
    return result


def _add_at(target: Array, index: Any, value: Array) -> None:
    if target.ndim == np.ndim(value) == 1:
        # With a 2-D index, NumPy would read past the end of the value instead of repeating it.
        parts = index if isinstance(index, tuple) else (index,)
        if any(np.ndim(part) > 1 for part in parts):
            value = np.broadcast_to(value, target[index].shape)
    np.add.at(target, index, value)


def _add_part(value: Array, x: Array, window: Window | None, index: Any, donate: bool) -> Array:
    result, target = _target(x, window, donate)
    if window is not None and window.may_overlap():
        # Both += and add.at would work on a copy of a target that overlaps itself.
        flat = result.reshape(-1).view(window.dtype)
        _add_at(flat, _places(window)[index], value)
    elif _may_repeat(index):
        _add_at(target, index, value)
    else:
        target[index] += value
    return result


def _places(window: Window) -> NDArray[Any]:
    """For each element of the window, its number in the buffer."""
    grids = np.indices(window.shape, sparse=True)
    offsets = sum(grid * stride for grid, stride in zip(grids, window.strides, strict=True))
    return np.broadcast_to((window.offset + offsets) // window.dtype.itemsize, window.shape)


def _surviving_writes(g: Array, window: Window | None, index: Any) -> Array:
    """The cotangent of written values: zero for those that a repeated index overwrote."""
    part = read_part(g, window, index, True)
    if not _may_repeat(index):
        return part
    # Only the indexed entries of this are touched, so the rest is never even paged in.
    blank = np.empty((g if window is None else window).shape, np.intp)
    writers = np.arange(part.size).reshape(part.shape)
    given = wrap(writers) if type(index) is OpenIndex else writers
    last_writer = write_part(given, blank, None, index, True)
    return where(read_part(last_writer, None, index, False) == writers, part, 0)


def _samples(draw: Draw) -> list[Sample]:
    size = draw.dtype.itemsize
    columns = Window((4, 3), draw.dtype, 0, (size, 4 * size))
    return [
        call(draw(2), draw(3, 4), None, (1, slice(None, None, 2)), False),
        call(draw(3, 4), draw(3, 4), None, (np.array([2, 0, 2]),), False),
        call(draw(), draw(3, 4), None, (draw.mask(3, 4),), False),
        call(draw(3), draw(3, 4), columns, 2, False),
    ]


read_part = linear(
    "getitem",
    _read_part,
    "x; window, index, copy",
    transpose=lambda g, window, index: Patch(g, window, index),
    result=selected_part,
    batch=reading,
    reach="read",
    samples=lambda draw: [call(*sample.args[1:]) for sample in _samples(draw)],
    traits={"moves", "view"},
)

# The value comes first so that its share of the cotangent is read before that part is cleared.
write_part: OpFunction = linear(
    "setitem",
    _write_part,
    "value, x; window, index, donate",
    transpose=(
        _surviving_writes,
        lambda g, window, index: write_part(0, g, window, index, True),
    ),
    hands_down=1,
    result=written_to(adding=False),
    batch=writing,
    reach="write",
    samples=_samples,
    traits={"moves", "fresh", "gives array"},
)

add_part = linear(
    "additem",
    _add_part,
    "value, x; window, index, donate",
    transpose=(lambda g, window, index: read_part(g, window, index, True), lambda g: g),
    hands_down=1,
    result=written_to(adding=True),
    batch=writing,
    reach="add",
    samples=_samples,
    traits={"fresh", "gives array"},
)


def add_patch(patch: Patch, total: Array | None, owned: bool, like: Key) -> Array:
    """`total` plus the patch, as an array that the caller owns."""
    part, window, index = patch.part, patch.window, patch.index
    if like.dtype in LONGEST_SUM:
        if total is not None and total.dtype != like.dtype:
            part = widened(part)
            window = window and _widened(window)
        elif _has_long_sums(patch, like) and (not owned or _is_comparable(part, like)):
            total = _zeros(like, wider(like.dtype)) if total is None else widened(total)
            return cast(add_patch(patch, total, True, like), like.dtype)
    if total is None:
        total, owned = _zeros(like, like.dtype), True
    raw = type(total) is np.ndarray and type(part) is not Tensor
    if owned and raw and window is None and type(index) is not tuple:
        if type(index) is slice:
            # Python's `+=` would go on to copy the view onto itself.
            np.add(view := total[index], part, view)
        else:
            total[index] += part
        return total
    # A fingerprint has to find a constant as it was. That costs one copy, as the sum is none.
    is_constant = type(total) is Tensor and not (total._key and total._key.watchers)
    is_first = is_constant and type(part) is Tensor and part._key and part._key.watchers
    return add_part(part, total, window, index, owned and not is_first)


def _zeros(like: Key, dtype: np.dtype[Any]) -> Array:
    # Zeros from the host would have to be copied to a device, at the cost of the whole array.
    if IN_USE and isinstance(zeros := devices().filled(0, like), Tensor):
        return zeros if dtype == like.dtype else cast(zeros, dtype)
    return np.zeros(like.shape, dtype)


def _widened(window: Window) -> Window:
    """The same elements of a buffer in the wider dtype."""
    dtype = wider(window.dtype)
    scale = dtype.itemsize // window.dtype.itemsize
    strides = tuple(scale * stride for stride in window.strides)
    return Window(window.shape, dtype, scale * window.offset, strides)


def _has_long_sums(patch: Patch, like: Key) -> bool:
    """Whether very many elements of the patch may fall on one place."""
    if None in patch.part.shape or not is_long(patch.part.size, like.dtype):
        return False
    if patch.window is not None and patch.window.may_overlap():
        return True
    if not _may_repeat(patch.index):
        return False
    arrays = [part for part in patch.index if type(part) not in BASIC and part.dtype.kind != "b"]
    return is_long(math.prod(np.broadcast_shapes(*[part.shape for part in arrays])), like.dtype)


def _is_comparable(part: Array, like: Key) -> bool:
    """Whether `np.add.at` of the part takes as long as a pass over the whole array."""
    return 64 * part.size >= math.prod(like.shape)
