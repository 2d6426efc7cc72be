"""Taking elements by their positions. Each costs the part taken, and so does its gradient."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core.keys import Shape
from tapelib.core.op import Array
from tapelib.core.operands import as_array, as_operand, as_tensor, is_opaque
from tapelib.core.storage import layout_of
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import common_dtype, in_dtype, plain, with_axis
from tapelib.numpy._dispatch.declare import axes_of, blank, composite
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.table import call


def integers(indices: Any) -> NDArray[np.intp]:
    """`indices` as `take` and `put` read them: booleans count as 0 and 1."""
    indices = plain(indices)
    if isinstance(indices, np.ndarray):
        return indices.astype(np.intp, casting="same_kind", copy=False)
    return np.asarray(indices, np.intp)


def positions_in(length: int, indices: Any, mode: str = "raise") -> NDArray[np.intp]:
    """`indices` as numbers from 0 to `length - 1`, by one of NumPy's three modes."""
    if mode not in ("raise", "wrap", "clip"):
        raise InvalidValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    positions = integers(indices)
    if not positions.size:
        return positions
    if mode == "raise" or not length:
        # Indexing an array without data raises NumPy's own IndexError.
        blank((length,))[[positions.min(), positions.max()]]
    return np.asarray(positions.clip(0, length - 1) if mode == "clip" else positions % length)


def flat_index(shape: Shape, positions: NDArray[np.intp]) -> tuple[Any, ...]:
    """The index of the elements at `positions` in `a.flat`, for an `a` with at least one axis."""
    if len(shape) == 1 or not positions.size:
        return (positions,) * len(shape)
    return tuple(
        part.reshape(positions.shape) for part in np.unravel_index(positions.ravel(), shape)
    )


def read_flat(a: Array, positions: NDArray[np.intp]) -> Array:
    """`a.flat[positions]`. Flattening `a` first would cost all of it."""
    if not a.ndim:
        a = shapes.reshape(a, (1,))
    return a[flat_index(a.shape, positions)]


@composite(
    np.take,
    samples=lambda draw: [
        call(draw(2, 3), [[0, -1], [4, 0]]),
        call(draw(2, 3), [5, -4, 2], 1, mode="wrap"),
        call(draw(3, 2), 7, 0, mode="clip"),
        call(draw(), 0),
    ],
)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Array:
    a = as_array(a)
    if is_opaque(indices) and indices.dtype.kind != "b" and mode == "raise" and a.ndim:
        a, axis = with_axis(a, axis)
        return as_tensor(a)[shapes.along(axis, indices)]
    if axis is None or (not a.ndim and axis in (0, -1)):
        return read_flat(a, positions_in(a.size, indices, mode))
    (axis,) = axes_of(axis, a.ndim)
    part = a[shapes.along(axis, positions_in(a.shape[axis], indices, mode))]
    # Indexing puts the indexed axes first in memory, and `take` does not.
    return shapes.copy(part, "C") if a.ndim > 1 else part


def index_along(shape: Shape, indices: Any, axis: Any) -> tuple[Any, ...]:
    """The index that takes `indices` along `axis`, and every position along the other axes."""
    opaque = is_opaque(indices)
    indices = indices if opaque else np.asarray(plain(indices))
    (axis,) = axes_of(axis, len(shape))
    # NumPy checks the indices, on an array with no data.
    np.take_along_axis(blank(shape), np.zeros_like(layout_of(indices)) if opaque else indices, axis)
    others = np.indices([1 if at == axis else n for at, n in enumerate(shape)], sparse=True)
    return (*others[:axis], indices, *others[axis + 1 :])


@composite(
    np.take_along_axis,
    samples=lambda draw: [
        call(draw(2, 3), np.array([[2, 2], [0, -1]]), 1),
        call(draw(2, 3), np.array([[1], [0], [1]]), 0),
        call(draw(2, 3), np.array([5, 0]), None),
    ],
)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Array:
    arr = as_array(arr)
    if axis is None:
        return take(arr, *index_along((arr.size,), indices, 0))
    return (as_tensor(arr) if is_opaque(indices) else arr)[index_along(arr.shape, indices, axis)]


@composite(
    np.compress,
    samples=lambda draw: [call([0, 1, 1], draw(2, 3), 1), call([True, False, True], draw(2, 3))],
)
def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Array:
    condition = np.asarray(plain(condition))
    if condition.ndim != 1:
        raise InvalidValueError("condition must be a 1-d array")
    return take(a, np.flatnonzero(condition), axis)


@composite(np.extract, samples=lambda draw: [call(draw.mask(2, 3), draw(2, 3))])
def extract(condition: Any, arr: Any) -> Array:
    return take(arr, np.flatnonzero(plain(condition)))


@composite(
    np.choose,
    samples=lambda draw: [
        call([[0], [2]], [draw(3), 1.5, draw(2, 1)]),
        call([4, -1, 0], draw(2, 3), mode="wrap"),
        call([4, -1], draw(3), mode="clip"),
    ],
)
def choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Array:
    if not isinstance(choices, (Tensor, np.ndarray)):
        operands = [as_operand(choice) for choice in choices]
        dtype = common_dtype(*operands)
        choices = np.stack(np.broadcast_arrays(*(in_dtype(x, dtype) for x in operands)))
    choices, which = as_array(choices), integers(np.asarray(plain(a)))
    if mode == "raise" and np.any((which < 0) | (which >= len(choices))):
        raise InvalidValueError("invalid entry in choice array")
    np.broadcast_shapes(which.shape, choices.shape[1:])
    everywhere = np.indices(choices.shape[1:], sparse=True)
    return choices[(positions_in(len(choices), which, mode), *everywhere)]
