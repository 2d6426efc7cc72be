"""Turning what people pass, such as lists and pandas columns, into what ops take."""

from typing import Any

import numpy as np

from tapelib.core.chain import ADOPTED, current
from tapelib.core.foreign import numbers_of
from tapelib.core.op import Array
from tapelib.core.opaque import Opaque
from tapelib.core.overrides import OPERATIONS, NotAnOperand
from tapelib.core.snapshots import compact_copy
from tapelib.core.tensor import Tensor, new_tensor, wrap
from tapelib.plumbing import nest

NUMERIC = "biufc"
INEXACT = "fc"
PYTHON_SCALARS = frozenset({bool, int, float, complex})
SCALARS = PYTHON_SCALARS | {
    kind for kind in np.sctypeDict.values() if np.dtype(kind).kind in NUMERIC
}


def holds_tensor(value: Any) -> bool:
    """Whether `value` is a Tensor, or a list or tuple with one somewhere inside."""
    if isinstance(value, (list, tuple)):
        # Looking at the set of types first keeps a long list of numbers at C speed.
        return not set(map(type, value)) <= SCALARS and any(map(holds_tensor, value))
    return isinstance(value._inner() if isinstance(value, nest.Wrapper) else value, Tensor)


def as_operand(value: Any) -> Array:
    """`value` as a Tensor, a numeric ndarray, or a number.

    Python numbers stay as they are, because NumPy lets them take on the other operand's dtype.
    """
    if isinstance(value, Tensor) or type(value) in SCALARS:
        return value
    if type(value) is not np.ndarray:
        if isinstance(value, nest.Wrapper):
            return as_operand(value._inner())
        if holds_tensor(value := numbers_of(value)):
            return OPERATIONS.from_nested(value)
    array = np.asarray(value)
    if array.dtype.kind in NUMERIC:
        return array
    if array.dtype == object:
        items = array.tolist()
        if holds_tensor(items):
            return as_operand(items)
        if (array := np.asarray(items)).dtype.kind in NUMERIC:
            return array
    raise NotAnOperand(
        f"Expected numbers, but got {describe(value)}. Convert it first, for instance with "
        "np.asarray(value, dtype=float), or A.toarray() for a sparse matrix."
    )


def as_array(value: Any) -> Array:
    """Like `as_operand`, but the result always has a shape and a dtype."""
    if type(value) is Tensor:
        return value._as_numpy_would() if current().tracer else value
    operand = as_operand(value)
    return np.asarray(operand)[()] if type(operand) in PYTHON_SCALARS else operand


def as_tensor(value: Any) -> Tensor:
    """A Tensor with the present value of `value`, which later writes to `value` do not reach."""
    kind = type(value)
    is_ready = kind is Tensor or (kind is np.ndarray and value.dtype.kind in NUMERIC)
    array = value if is_ready else as_array(value)
    if ADOPTED and type(array) is np.ndarray:
        array = OPERATIONS.behind(array)
    if isinstance(array, Tensor):
        tensor = array._read()
        return wrap(tensor._value, tensor._key)
    if isinstance(array, np.ndarray):
        array = compact_copy(array)
    return new_tensor(array)


def is_numeric(value: Any) -> bool:
    """Whether `value` is an operand as it stands."""
    if type(value) is np.ndarray:
        return value.dtype.kind in NUMERIC
    return isinstance(value, Tensor) or type(value) in SCALARS


def is_opaque(value: Any) -> bool:
    """Whether `value` is a Tensor whose value is no plain array."""
    return type(value) is Tensor and isinstance(value._read()._value, Opaque)


def is_inexact(array: Array) -> bool:
    return array.dtype.kind in INEXACT


def describe(value: Any) -> str:
    """A value as error messages name it."""
    if isinstance(value, (Tensor, np.ndarray)):
        return f"a {type(value).__name__} of shape {value.shape} and dtype {value.dtype}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
