"""`is` in followed code, where a tensor may stand for a bool, and a copy for an argument."""

from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.numbers import stands_for_number
from tapelib.core.opaque import is_scalar
from tapelib.core.tensor import Tensor
from tapelib.following.drivers.deciding import negated, truth


def _kind_of_flag(x: Any) -> type | None:
    """Python has just one True and one False, and so has NumPy."""
    if type(x) is Tensor and x.dtype == bool and is_scalar(x._value):
        return bool if stands_for_number(x) else np.bool
    return type(x) if type(x) in (bool, np.bool) else None


def identical(a: Any, b: Any) -> Any:
    if a is b:
        return True
    if Tensor in (type(a), type(b)) and (kind := _kind_of_flag(a)):
        return kind is _kind_of_flag(b) and truth(a == b)
    if (journal := current().journal) is not None:
        journal.root().tell_apart(a, b)
    return False


def distinct(a: Any, b: Any) -> Any:
    return negated(identical(a, b))


class _Flag(type):
    value: bool

    def __instancecheck__(cls, subject: Any) -> bool:
        return bool(identical(subject, cls.value))


def flag_class(value: bool) -> type:
    """What takes the place of True or False in a pattern."""
    return _Flag(str(value), (), {"value": value})
