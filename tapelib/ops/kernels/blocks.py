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
from tapelib.ops.kernels.buffers import WORTH_REUSING, empty
from tapelib.ops.kernels.threads import for_each

# Smaller blocks would suit the cache better, but the threads would then queue for the GIL.
LENGTH = 1 << 16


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
    firsts = compute(slice(LENGTH))
    results = {name: empty(shape, first.dtype) for name, first in firsts.items()}

    def work(start: int) -> None:
        part = slice(start, start + LENGTH)
        for name, block in (compute(part) if start else firsts).items():
            split(results[name], part)[...] = block

    for_each(work, range(0, math.prod(shape), LENGTH))
    return results


def for_large_arrays(ufunc: np.ufunc, kernel: Callable[..., Array]) -> Callable[..., Array]:
    """`kernel`, or for large operands in C order its `ufunc`, run in whichever way is quickest."""
    # The operator has short cuts for some exponents, which only threads make up for.
    least = LARGE if ufunc is np.power else WORTH_REUSING

    def unary(x: Array) -> Array:
        if type(x) is np.ndarray and x.size >= least and x.flags.c_contiguous:
            return _into_buffer(ufunc, (x,), x.shape)
        return kernel(x)

    def binary(x: Array, y: Array) -> Array:
        lead = x if type(x) is np.ndarray else y
        if type(lead) is not np.ndarray:
            return kernel(x, y)
        shape, size = lead.shape, lead.size
        if type(x) is type(y) and shape != y.shape and size * y.size >= least:
            try:
                size = math.prod(shape := np.broadcast(x, y).shape)
            except ValueError:
                return kernel(x, y)  # For the error in its usual words.
        if size >= least and _gives_c_order(x) and _gives_c_order(y):
            return _into_buffer(ufunc, (x, y), shape)
        return kernel(x, y)

    return unary if ufunc.nin == 1 else binary


def _gives_c_order(x: Array) -> bool:
    if type(x) is not np.ndarray:
        return type(x) in SCALARS
    return x.flags.c_contiguous or not any(x.strides)


def _into_buffer(ufunc: np.ufunc, operands: Sequence[Array], shape: Shape) -> Array:
    kinds = [np.dtype(bool) if type(x) is bool else getattr(x, "dtype", type(x)) for x in operands]
    result = empty(shape, ufunc.resolve_dtypes((*kinds, None))[-1])
    if short_rows.suit(shape) and any(np.shape(x) not in (shape, ()) for x in operands):
        return short_rows.broadcast(ufunc, operands, result)
    if result.size < LARGE or not all(can_split(x, shape) for x in operands):
        return ufunc(*operands, out=result)
    # No temporaries need fit the cache here, so the blocks can be larger.
    length = 2 * LENGTH

    def work(start: int) -> None:
        part = slice(start, start + length)
        ufunc(*[split(array, part) for array in operands], out=split(result, part))

    for_each(work, range(0, result.size, length))
    return result
