"""Tensors that stand for Python's own numbers, such as the argument of `grad(f)(2.0)`.

They compute as NumPy's scalars do. But to Python a comparison gives a bool, which counts as an
integer: `(a > 0) + (b > 0)` may be 2. So their keys are marked, and operators pass the mark on.
"""

from typing import Any

import numpy as np

from tapelib.core.devices import key_for
from tapelib.core.opaque import is_python_number
from tapelib.core.overrides import UFUNCS

_COUNTING = (np.add, np.negative, np.positive, np.subtract)


def stands_for_number(x: Any) -> bool:
    if (key := getattr(x, "_key", None)) is not None and key.is_number:
        return True
    if isinstance(x, (int, float, complex)):
        return not isinstance(x, np.generic)
    return is_python_number(getattr(x, "_value", None))


def as_number(tensor: Any) -> Any:
    """Mark the new result of an op."""
    if tensor._key is None:
        tensor._key = key_for(tensor._value)
    tensor._key.is_number = True
    return tensor


def on_numbers(ufunc: np.ufunc, *operands: Any) -> Any:
    """An operator, of whose operands at least one is marked."""
    if not all(map(stands_for_number, operands)):
        return UFUNCS[ufunc](*operands)
    if ufunc in _COUNTING and all(map(_is_bool, operands)):
        operands = tuple(x * 1 for x in operands)
    return as_number(UFUNCS[ufunc](*operands))


def _is_bool(x: Any) -> bool:
    return type(x) is bool or getattr(x, "dtype", None) == np.bool
