"""The arguments that strategies share: shapes and dtypes, each given outright or as a strategy."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from hypothesis import strategies as st
from numpy.typing import DTypeLike

from tapelib.core.keys import Shape
from tapelib.errors import InvalidTypeError, InvalidValueError

Shapes = int | Sequence[int] | st.SearchStrategy[Any]
DTypes = DTypeLike | st.SearchStrategy[Any]
Checked = TypeVar("Checked")


def strategy_of(check: Callable[[Any], Checked], given: Any) -> st.SearchStrategy[Checked]:
    """A strategy for an argument. One that is given outright is checked at once."""
    return given.map(check) if isinstance(given, st.SearchStrategy) else st.just(check(given))


def as_shape(given: Any) -> Shape:
    try:
        shape = tuple(map(operator.index, given if np.iterable(given) else [given]))
    except TypeError:
        raise InvalidTypeError(
            f"A shape must be an integer, a tuple of them or a strategy for one, not {given!r}."
        ) from None
    if min(shape, default=0) < 0:
        raise InvalidValueError(f"The shape {shape} has a negative length. Spell each one out.")
    return shape


def as_dtype(given: Any) -> np.dtype[Any]:
    try:
        dtype = np.dtype(given)
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if dtype.char not in "efdFD":
        raise InvalidTypeError(
            f"dtype must be float16, float32, float64, complex64 or complex128, not {given!r}. "
            "For values that have no derivative, use hypothesis.extra.numpy.arrays."
        )
    return dtype
