"""Changing dtype, and making tensors from lists and other arrays."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tapelib.core.op import Array
from tapelib.core.opaque import is_array
from tapelib.core.operands import INEXACT, NUMERIC, as_array, as_tensor, holds_tensor, is_opaque
from tapelib.core.overrides import OPERATIONS
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.declare import constant_valued
from tapelib.ops.elementwise import arithmetic
from tapelib.ops.results.basic import in_given_dtype

_truncate = constant_valued(
    lambda x, dtype: x.astype(dtype),
    1,
    "dtype",
    name="truncate",
    result=in_given_dtype,
    traits={"copies", "keeps kind"},
)


def astype(x: Array, dtype: DTypeLike) -> Array:
    """A new array with the elements of `x` in another dtype."""
    dtype = np.dtype(dtype)
    if dtype.kind not in NUMERIC:
        raise InvalidTypeError(
            f"A Tensor holds numbers, and cannot have dtype {dtype}. Convert t.numpy() instead."
        )
    if dtype.kind not in INEXACT:
        return _truncate(x, dtype)
    if x.dtype.kind == "c" and dtype.kind != "c":
        message = "Casting complex values to real discards the imaginary part"
        warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=2)
        x = arithmetic.real(x)
    return shapes.cast(x, dtype)


def from_nested(items: Any) -> Array:
    """The array that a nested list of tensors, arrays and numbers spells out."""
    if not isinstance(items, (list, tuple)):
        return items
    rows = [as_array(item) for item in items]
    if len({row.shape for row in rows}) > 1:
        raise InvalidValueError(
            "Cannot make one array from a list whose items have different shapes: "
            f"{list(dict.fromkeys(row.shape for row in rows))}."
        )
    return shapes.stack(*rows, 0)


def copy_in(value: Any, dtype: DTypeLike | None) -> Tensor:
    """A tensor of its own with the contents of `value`. A 0-d value becomes a scalar."""
    is_plain = not holds_tensor(value)
    tensor = as_tensor(np.asarray(value, dtype) if is_plain and dtype is not None else value)
    if is_plain and (tensor.ndim or not is_array(tensor._value)):
        return tensor
    if tensor._key is None and not is_opaque(tensor) and (dtype is None or tensor.dtype == dtype):
        return tensor if tensor.ndim else wrap(tensor._value[()])
    copy = astype(tensor, tensor.dtype if dtype is None else dtype)
    return copy if copy.ndim else copy[()]


OPERATIONS.from_nested = from_nested
OPERATIONS.copy_in = copy_in
