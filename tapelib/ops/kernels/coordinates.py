"""Kernels for arrays of points, whose last axis holds two coordinates or three.

NumPy's loops run along the last axis, and start afresh for each point when they broadcast or
reduce. Taking one coordinate of all the points at a time is two to four times as fast, for as
long as the array fits the cache, and does the same arithmetic.
"""

import math
from collections.abc import Callable

import numpy as np

from tapelib.core.keys import LARGE, Shape
from tapelib.core.op import Array


def suits(shape: Shape) -> bool:
    return 4096 < math.prod(shape) < LARGE and shape[-1] in (2, 3)


def add_up(points: Array) -> Array:
    # NumPy starts from zero too, which turns a sum of negative zeros positive.
    total = points[..., 0] + 0.0
    for coordinate in range(1, points.shape[-1]):
        total += points[..., coordinate]
    return total


def repeat(values: Array, count: int) -> Array:
    points = np.empty((*values.shape, count), values.dtype)
    for coordinate in range(count):
        points[..., coordinate] = values
    return points


def for_pairs(ufunc: np.ufunc, kernel: Callable[..., Array]) -> Callable[..., Array]:
    """`kernel`, made quick for all the pairs of two sets of points, as in `x[:, None] - y`."""

    def paired(x: Array, y: Array) -> Array:
        if not (type(x) is type(y) is np.ndarray and x.shape != y.shape and _are_alike(x, y)):
            return kernel(x, y)
        try:
            shape = np.broadcast(x, y).shape
        except ValueError:
            return kernel(x, y)  # For the error in its usual words.
        if not suits(shape):
            return kernel(x, y)
        result = np.empty(shape, x.dtype)
        for coordinate in range(shape[-1]):
            ufunc(x[..., coordinate], y[..., coordinate], out=result[..., coordinate])
        return result

    return paired


def _are_alike(x: Array, y: Array) -> bool:
    return (
        x.shape[-1:] == y.shape[-1:] in ((2,), (3,))
        and x.dtype is y.dtype
        and x.dtype in (np.float64, np.float32)
        # The result of any others would have another memory order.
        and x.flags.c_contiguous
        and y.flags.c_contiguous
    )
