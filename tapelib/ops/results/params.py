"""The kinds of param that ops take. A param is allowed if the derivative rules can take it too."""

import sys
from typing import Any

import numpy as np

from tapelib.core.operands import NUMERIC
from tapelib.ops.results.inference import MAX_RANK, Allowed


def is_integer(value: Any) -> bool:
    return type(value) is int or isinstance(value, np.integer)


def between(low: int, high: int = sys.maxsize) -> Allowed:
    return Allowed(
        f"an integer from {low} to {high}", lambda value: is_integer(value) and low <= value <= high
    )


def one_of(*choices: str | None) -> Allowed:
    return Allowed(
        f"one of {choices}", lambda value: isinstance(value, str | None) and value in choices
    )


def optional(allowed: Allowed) -> Allowed:
    return Allowed(
        f"None or {allowed.description}", lambda value: value is None or allowed.test(value)
    )


def tuple_of(allowed: Allowed, longest: int = MAX_RANK) -> Allowed:
    return Allowed(
        f"a tuple in which each item is {allowed.description}",
        lambda value: (
            type(value) is tuple and len(value) <= longest and all(map(allowed.test, value))
        ),
    )


def keywords(*names: str) -> Allowed:
    """Keyword arguments for the kernel to pass on, as pairs. It checks their values."""

    def is_option(pair: Any) -> bool:
        if type(pair) is not tuple or len(pair) != 2 or not one_of(*names).test(pair[0]):
            return False
        parts = pair[1] if type(pair[1]) in (tuple, list) else [pair[1]]
        return all(isinstance(part, int | float | str | np.generic | None) for part in parts)

    return tuple_of(Allowed(f"a name from {names} with a plain value", is_option))


INTEGER = Allowed("an integer", is_integer)
LENGTH = between(0)
SHAPE = tuple_of(LENGTH)
AXIS = Allowed("an axis, counted from 0", LENGTH.test)
AXES = tuple_of(AXIS)
FLAG = Allowed(
    "True or False", lambda flag: isinstance(flag, int | np.bool | np.integer) and flag in (0, 1)
)
REAL = Allowed("a real number", lambda value: isinstance(value, float | np.floating | int))
TEXT = Allowed("a string", lambda value: isinstance(value, str))
DTYPE = Allowed(
    "a dtype of numbers", lambda value: isinstance(value, np.dtype) and value.kind in NUMERIC
)
# The work of a kernel grows with these two.
DERIVATIVE_ORDER = between(0, 64)
DECIMALS = between(-1000, 1000)
MEMORY_ORDER = one_of(*"KACFkacf", None)
TRIANGLE = one_of("L", "U")
EXCEPTION = Allowed(
    "a class of exceptions", lambda value: isinstance(value, type) and issubclass(value, Exception)
)
BINARY_UFUNC = Allowed(
    "an elementwise ufunc of two arguments",
    lambda f: isinstance(f, np.ufunc) and (f.nin, f.nout, f.signature) == (2, 1, None),
)
