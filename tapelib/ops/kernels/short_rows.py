"""Kernels for arrays whose last axis is short, such as points, colours or pairs.

NumPy's loops run along the last axis, and start afresh for each row when they broadcast or reduce.
That costs as much as several elements do, so here the loops run down each column in turn. The
arithmetic is the same.
"""

import math

import numpy as np

from tapelib.core.keys import Shape
from tapelib.core.op import Array

# Each column takes a pass over the whole memory, and a call of its own.
_LONGEST = 4


def suit(shape: Shape) -> bool:
    return len(shape) > 1 and 1 < shape[-1] <= _LONGEST and math.prod(shape[:-1]) >= 1024


def add_up(x: Array) -> Array:
    # NumPy starts from zero too, which turns a sum of negative zeros positive.
    total = x[..., 0] + 0.0
    for column in range(1, x.shape[-1]):
        total += x[..., column]
    return total


def repeat(x: Array, shape: Shape) -> Array:
    result = np.empty(shape, x.dtype)
    for column in range(shape[-1]):
        result[..., column] = x
    return result


def shape_of(x: Array, y: Array) -> Shape | None:
    """That of two arrays broadcast together, if it suits."""
    if not (x.ndim and y.ndim and x.shape[-1] <= _LONGEST >= y.shape[-1]):
        return None
    try:
        shape = np.broadcast(x, y).shape
    except ValueError:
        return None  # The kernel says so in the usual words.
    # The result of any others would have another memory order.
    return shape if suit(shape) and x.flags.c_contiguous and y.flags.c_contiguous else None


def broadcast(ufunc: np.ufunc, x: Array, y: Array, shape: Shape) -> Array:
    result = np.empty(shape, ufunc.resolve_dtypes((x.dtype, y.dtype, None))[-1])
    for column in range(shape[-1]):
        ufunc(x[..., column % x.shape[-1]], y[..., column % y.shape[-1]], out=result[..., column])
    return result
