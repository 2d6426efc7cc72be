"""Saving a plain array, which its owner may change before the backward pass reads it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.plumbing.weak import WeakValues

# Up to this size a new copy is quicker than a comparison, and costs little memory.
_SMALL_BYTES = 8192

# The latest snapshot of each large array, for as long as some tape holds it.
_latest: WeakValues[Any, NDArray[Any]] = WeakValues()


def snapshot(array: NDArray[Any]) -> NDArray[Any]:
    """A copy of `array` that nobody will write to.

    A loop that multiplies by the same matrix a thousand times gets the same copy a thousand
    times, so long as the matrix has not changed. Only its contents can prove that: a read-only
    flag does not bind views made earlier, and NumPy counts no writes.
    """
    if array.nbytes <= _SMALL_BYTES:
        return array.copy(order="K")
    place = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
    copy = _latest.get(place)
    if copy is None or not same_bits(copy, array):
        copy = _latest[place] = array.copy(order="K")
    return copy


def compact_like(array: NDArray[Any]) -> NDArray[Any]:
    """A new array that lies in memory as `2 * array` would.

    `empty_like` takes a repeated axis for the fastest, so rows that repeat would be Fortran's.
    """
    return np.nditer([array, None], ["zerosize_ok"]).operands[1]


def compact_copy(array: NDArray[Any]) -> NDArray[Any]:
    """A copy to stand in for `array`: what is computed from either has the same layout."""
    if array.ndim < 2 or 0 not in array.strides:
        return array.copy(order="K")
    copy = compact_like(array).astype(array.dtype, copy=False)
    copy[...] = array
    return copy


def same_bits(array: NDArray[Any], other: NDArray[Any]) -> bool:
    if (array.shape, array.dtype) != (other.shape, other.dtype):
        return False
    if array.nbytes <= _SMALL_BYTES:
        return array.tobytes() == other.tobytes()
    return np.array_equal(_bits(array), _bits(other))


def _bits(array: NDArray[Any]) -> NDArray[Any]:
    """`array` in a form in which NaN equals itself and -0.0 differs from 0.0."""
    size = array.itemsize
    return array.view(f"u{size}" if size <= 8 else f"V{size}")
