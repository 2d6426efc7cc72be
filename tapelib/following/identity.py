"""`is` in followed code, where a tensor may stand for a bool, and a copy for an argument."""

from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.numbers import stands_for_number
from tapelib.core.opaque import NeedsPython, is_array, is_scalar
from tapelib.core.operands import is_numeric
from tapelib.core.overrides import load
from tapelib.core.tensor import Tensor
from tapelib.following.drivers.deciding import negated, truth
from tapelib.following.twins import twins_so_far
from tapelib.following.unsure import is_chosen
from tapelib.plumbing import nest
from tapelib.plumbing.frames import user_line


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
    if current().interceptor is not None and is_numeric(a) and is_numeric(b):
        if is_chosen(a) or is_chosen(b):
            raise NeedsPython(
                f"`is` cannot tell which number was chosen by the data.\n  {user_line()}"
            )
        if (
            all(is_array(getattr(x, "_value", x)) for x in (a, b))
            and (flag := load("graph.statements.identities").are_one(a, b)) is not None
        ):
            return truth(flag)
    if current().interceptor is not None and type(a) is type(b) and not nest.is_leaf(a):
        twins = twins_so_far()
        if id(a) in twins and id(b) in twins:
            raise NeedsPython(f"`is` cannot tell which was chosen by the data.\n  {user_line()}")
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
