"""Elementwise work on large arrays, in blocks that fit the cache and on several threads.

NumPy runs a ufunc on one core and makes a full-size temporary for each step of a formula. Each
element is computed by the same NumPy code here as there, so the results are the same to the bit.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.core.keys import LARGE, Shape
from tapelib.core.op import Array
from tapelib.core.operands import SCALARS
from tapelib.ops.kernels import short_rows
from tapelib.ops.kernels.threads import for_each

# Smaller blocks would suit the cache better, but the threads would then queue for the GIL.
_BLOCK = 1 << 16


def can_split(array: Array, shape: Shape) -> bool:
    """Whether `split` works on this operand of an elementwise op whose result has this shape."""
    if type(array) is not np.ndarray:
        return array is None or type(array) in SCALARS
    whole = array.shape == shape and (array.flags.c_contiguous or not any(array.strides))
    return whole or not array.ndim


def split(array: Array, part: slice) -> Array:
    return array.reshape(-1)[part] if type(array) is np.ndarray and array.ndim else array


def by_blocks(compute: Callable[[slice], dict[Any, Array]], shape: Shape) -> dict[Any, Array]:
    """Named arrays of this shape, put together from what `compute` gives for each flat slice."""
    firsts = compute(slice(_BLOCK))
    results = {name: np.empty(shape, first.dtype) for name, first in firsts.items()}

    def work(start: int) -> None:
        part = slice(start, start + _BLOCK)
        for name, block in (compute(part) if start else firsts).items():
            split(results[name], part)[...] = block

    for_each(work, range(0, math.prod(shape), _BLOCK))
    return results


def for_large_arrays(ufunc: np.ufunc, kernel: Callable[..., Array]) -> Callable[..., Array]:
    """`kernel`, or for large operands its `ufunc` on several threads, or by columns."""
    # What has an operator is so cheap that threads take longer to pay for their start.
    least = LARGE if kernel is ufunc else 2 * LARGE

    def unary(x: Array) -> Array:
        if type(x) is np.ndarray and x.size >= least and x.flags.c_contiguous:
            return _ufunc_on_threads(ufunc, [x], x.shape)
        return kernel(x)

    def binary(x: Array, y: Array) -> Array:
        lead = x if type(x) is np.ndarray else y
        if type(lead) is not np.ndarray:
            return kernel(x, y)
        large = lead.size >= least and lead.flags.c_contiguous
        if large and can_split(x, lead.shape) and can_split(y, lead.shape):
            return _ufunc_on_threads(ufunc, [x, y], lead.shape)
        if type(x) is type(y) and x.shape != y.shape and (shape := short_rows.shape_of(x, y)):
            return short_rows.broadcast(ufunc, x, y, shape)
        return kernel(x, y)

    return unary if ufunc.nin == 1 else binary


def _ufunc_on_threads(ufunc: np.ufunc, operands: Sequence[Array], shape: Shape) -> Array:
    result = np.empty(shape, ufunc(*[split(array, slice(0)) for array in operands]).dtype)
    # No temporaries need fit the cache here, so the blocks can be larger.
    length = 2 * _BLOCK

    def work(start: int) -> None:
        part = slice(start, start + length)
        ufunc(*[split(array, part) for array in operands], out=split(result, part))

    for_each(work, range(0, result.size, length))
    return result
