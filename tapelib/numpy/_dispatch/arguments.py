"""Reading the arguments of NumPy's functions, and making their results."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core.op import Array
from tapelib.core.opaque import is_scalar
from tapelib.core.operands import INEXACT, PYTHON_SCALARS, as_array, holds_tensor, is_inexact
from tapelib.core.storage import layout_of
from tapelib.core.tensor import Tensor, new_tensor
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.numpy._dispatch.declare import axes_of
from tapelib.ops.aliasing import writes
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.casting import astype
from tapelib.plumbing import nest


def plain(value: Any) -> Any:
    """`value` without its tensors, for an argument with no derivative, such as an index."""
    if isinstance(value, Tensor):
        return value._peek()
    if not holds_tensor(value):
        return value
    return plain(value._inner()) if isinstance(value, nest.Wrapper) else list(map(plain, value))


def copy_mode(copy: Any) -> bool | None:
    """NumPy's `copy` in any of its spellings: always (True), never (False) or if needed (None)."""
    return None if copy is None or copy is np._CopyMode.IF_NEEDED else bool(copy)


def in_order(a: Tensor, order: Any) -> bool:
    """Whether `a` is an array, not a scalar, that lies in memory as `order` asks."""
    if is_scalar(a._value):
        return False
    if order in (None, "K", "k", "A", "a"):
        return True
    if order not in ("C", "c", "F", "f"):
        raise InvalidValueError(f"order must be 'C', 'F', 'A' or 'K', not {order!r}.")
    return layout_of(a).flags[order.upper()]


def common_dtype(*operands: Array) -> np.dtype[Any]:
    """The dtype that operands promote to. Python numbers take on that of the others."""
    return np.result_type(*map(_for_promotion, operands))


def _for_promotion(operand: Array) -> Any:
    if type(operand) in PYTHON_SCALARS:
        return operand
    is_weak = getattr(getattr(operand, "_value", None), "weak", False)
    return operand.dtype.type(0).item() if is_weak else operand.dtype


def in_dtype(value: Array, dtype: Any) -> Array:
    """An operand as an array of `dtype`: itself, if that is what it is or `dtype` is None."""
    if dtype is None:
        return value
    if type(value) in PYTHON_SCALARS:
        return np.array(value, dtype)[()]
    return value if value.dtype == dtype else astype(value, dtype)


def as_floats(value: Any) -> Array:
    """`as_array`, in float64 for integers and booleans."""
    a = as_array(value)
    return a if is_inexact(a) else astype(a, np.float64)


def check_cast(source: np.dtype[Any], target: Any, casting: Any) -> None:
    if not np.can_cast(source, target, casting):
        raise InvalidTypeError(
            f"Cannot cast from {source} to {np.dtype(target)} under {casting!r}."
        )


def stored_as(value: Array, dtype: np.dtype[Any]) -> Array:
    """What an array of `dtype` holds once `value` is assigned to it.

    Unlike a cast that the user asked for, this refuses to round a tracked value to an integer.
    """
    if value.dtype == dtype:
        return value
    holder = new_tensor(np.empty(value.shape, dtype))
    writes.setitem(holder, ..., value)
    return holder


def created(array: NDArray[Any]) -> Array:
    """A new array as the user gets it: floats as a Tensor, which tracked values can go into."""
    fits = type(array) is np.ndarray and array.dtype.kind in INEXACT and array.dtype.isnative
    return new_tensor(array) if fits else array


def flattened(a: Array) -> Array:
    """The elements of `a` in a row, for reading: if `a` is plain, this may be a view of it."""
    return a if a.ndim == 1 else shapes.reshape(a, (a.size,))


def with_axis(value: Any, axis: Any) -> tuple[Array, int]:
    """An array and one of its axes, where None stands for that of the flattened array."""
    a = as_array(value)
    return (flattened(a), 0) if axis is None else (a, axes_of(axis, a.ndim)[0])


def ordered_like(result: Array, source: Array) -> Array:
    """A new `result` in Fortran order if `source` is, and otherwise in C order."""
    if result.ndim < 2:
        return result
    order: Any = "F" if layout_of(source).flags.fnc else "C"
    return result if layout_of(result).flags[order] else shapes.copy(result, order)
