"""Kernels for arrays whose last axis is short, such as points, colours or pairs.

NumPy's loops run along the last axis, and start afresh for each row when they broadcast or reduce.
That costs as much as several elements do, so here the loops run down each column in turn. The
arithmetic is the same.
"""

import math
from collections.abc import Sequence

import numpy as np

from tapelib.core.keys import Shape
from tapelib.core.op import Array
from tapelib.ops.kernels.buffers import empty


def suit(shape: Shape) -> bool:
    """Each column takes a pass over the whole memory, and a call of its own."""
    return len(shape) > 1 and 1 < shape[-1] <= 4 and math.prod(shape[:-1]) >= 1024


def add_up(x: Array) -> Array:
    # NumPy starts from zero too, which turns a sum of negative zeros positive.
    total = x[..., 0] + 0.0
    for column in range(1, x.shape[-1]):
        total += x[..., column]
    return total


def repeat(x: Array, shape: Shape) -> Array:
    result = empty(shape, x.dtype)
    for column in range(shape[-1]):
        result[..., column] = x
    return result


def broadcast(ufunc: np.ufunc, arrays: Sequence[Array], result: Array) -> Array:
    for column in range(result.shape[-1]):
        ufunc(*[x[..., column % x.shape[-1]] for x in arrays], out=result[..., column])
    return result
