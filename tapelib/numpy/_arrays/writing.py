"""Functions that write into an array, each at the cost of the part written."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core.op import Array
from tapelib.core.operands import PYTHON_SCALARS, as_array, as_operand, describe
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.numpy._arrays.taking import flat_index, index_along, positions_in, read_flat
from tapelib.numpy._arrays.tiling import cycled
from tapelib.numpy._dispatch.arguments import check_cast, flattened, plain
from tapelib.numpy._dispatch.declare import composite, write
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.table import call


def _check_target(target: Any) -> None:
    if not isinstance(target, (Tensor, np.ndarray)):
        raise InvalidTypeError(f"Can only write into an array, not into {describe(target)}.")


def write_flat(target: Array, positions: NDArray[np.intp], values: Any) -> None:
    """`target.flat[positions] = values`, which repeats the values or cuts them short."""
    values = as_array(values)
    if values.size:
        # A scalar stays one, so that the write is refused.
        target = target if target.ndim or np.isscalar(plain(target)) else target[None]
        values = flattened(values) if values.size == 1 else cycled(values, positions.size)
        write(target, flat_index(target.shape or (1,), positions.ravel()), values)


@composite(
    np.copyto,
    samples=lambda draw: [
        call(draw(2, 3), draw(3)),
        call(draw(2, 3), draw(1, 2, 1), where=np.array([True, False, True])),
    ],
)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    _check_target(dst)
    src = as_operand(src)
    if type(src) in PYTHON_SCALARS:
        number, src = src, np.empty((), dst.dtype)
        np.copyto(src, number, casting)
    check_cast(src.dtype, dst.dtype, casting)
    if where is True:
        write(dst, ..., src)
        return
    where = plain(where)
    if isinstance(where, np.ndarray):
        check_cast(where.dtype, bool, "safe")
    mask = np.broadcast_to(np.asarray(where, bool), dst.shape)
    if src.ndim:
        spare = (1,) * (src.ndim - dst.ndim)
        src = shapes.broadcast_to(src, spare + dst.shape)[(0,) * len(spare) + (mask,)]
    write(dst, mask, src)


@composite(
    np.put,
    samples=lambda draw: [
        call(draw(2, 3), [4, -1, 4, 0], draw(3)),
        call(draw(2, 3), [7, -2], draw(), "wrap"),
        call(draw(3), [[9], [-1]], draw(2, 2), "clip"),
    ],
)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    _check_target(a)
    write_flat(a, positions_in(a.size, ind, mode), v)


@composite(
    np.put_along_axis,
    samples=lambda draw: [
        call(draw(2, 3), np.array([[2, 2], [0, -1]]), draw(2, 2), 1),
        call(draw(2, 3), np.array([[1, 0, 1]]), draw(), 0),
    ],
)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    _check_target(arr)
    if axis is None:
        put(arr, index_along((arr.size,), indices, 0)[0], values)
    else:
        write(arr, index_along(arr.shape, indices, axis), as_operand(values))


def _masked_write(target: Any, mask: Any, values: Any) -> tuple[NDArray[np.intp], Array]:
    """The flat positions and the values of `putmask` and `place`, checked as NumPy checks them."""
    _check_target(target)
    mask = np.asarray(plain(mask), bool)
    if mask.size != target.size:
        raise InvalidValueError("mask and data must be the same size")
    if isinstance(values, (Tensor, np.ndarray)) and values.ndim:
        check_cast(values.dtype, target.dtype, "safe")
    return np.flatnonzero(mask), as_array(values)


@composite(np.putmask, samples=lambda draw: [call(draw(2, 3), draw.mask(2, 3), draw(4))])
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    positions, values = _masked_write(a, mask, values)
    if values.size > 1:
        values = read_flat(values, positions % values.size)
    write_flat(a, positions, values)


@composite(np.place, samples=lambda draw: [call(draw(2, 3), [1, 0, 1, 1, 0, 1], draw(3))])
def place(arr: Any, mask: Any, vals: Any) -> None:
    positions, vals = _masked_write(arr, mask, vals)
    if positions.size and not vals.size:
        raise InvalidValueError("Cannot insert from an empty array!")
    write_flat(arr, positions, vals)


@composite(
    np.fill_diagonal,
    samples=lambda draw: [
        call(draw(2, 3), draw()),
        call(draw(5, 2), draw(3), wrap=True),
        call(draw(2, 2, 2), draw(2)),
    ],
)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    _check_target(a)
    if a.ndim < 2:
        raise InvalidValueError("array must be at least 2-d")
    if a.ndim > 2 and len(set(a.shape)) > 1:
        raise InvalidValueError("All dimensions of input must be of equal length")
    width = a.shape[1]
    end = a.size if wrap else min(a.size, width**a.ndim)
    write_flat(a, np.arange(0, end, sum(width**axis for axis in range(a.ndim))), val)
