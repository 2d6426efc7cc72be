"""Putting values on the card, and looking at its memory through other strides."""

from typing import Any

import cupy
import numpy as np

from tapelib.core.keys import Shape

# A CuPy array. Where a function converts it first, also a NumPy array or a number.
Raw = Any


class Declined(TypeError):
    """CuPy cannot do this, or might not give what NumPy gives."""


def is_array(x: Any) -> bool:
    return isinstance(x, (cupy.ndarray, np.ndarray))


def is_supported(dtype: np.dtype[Any]) -> bool:
    """A card has no long double."""
    return dtype.char not in "gG"


def on_card(x: Raw, dtype: Any = None) -> Raw:
    """A CuPy array of this dtype: `x` itself if it is one already."""
    if not is_supported(np.dtype(dtype) if dtype is not None else promoted(x)):
        raise Declined
    if isinstance(x, cupy.ndarray):
        return x if dtype is None else x.astype(dtype, copy=False)
    array = np.asarray(x, dtype)
    # CuPy would fill a 0-d array, and takes -0.0 for 0.0 in doing so.
    return cupy.asarray(array) if array.ndim else cupy.asarray(array[None]).reshape(())


def promoted(*operands: Raw) -> np.dtype[Any]:
    """The dtype in which NumPy would combine them."""
    return np.result_type(*[getattr(x, "dtype", x) for x in operands])


def alike(*operands: Raw) -> list[Raw]:
    """On the card and in one dtype, so that CuPy's own rules for promotion have no say."""
    dtype = promoted(*operands)
    return [on_card(x, dtype) for x in operands]


def strided(x: Raw, shape: Shape, dtype: Any, offset: int, strides: tuple[int, ...]) -> Raw:
    """A view that starts `offset` bytes after the first element of `x`."""
    if 0 in shape:
        return cupy.empty(shape, dtype)
    return cupy.ndarray(shape, dtype, x.data + offset, strides)
