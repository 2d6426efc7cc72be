"""Linear filters."""

from typing import Any

import numpy as np
from scipy import ndimage

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.core.tensor import Tensor
from tapelib.errors import ConversionError, InvalidValueError
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.ops.aliasing.adoption import adopt
from tapelib.ops.declaring.rules import conjugate
from tapelib.plumbing.frames import user_line
from tapelib.scipy._correlation import correlation, extended
from tapelib.scipy._declare import stock
from tapelib.scipy._values import double

MODES = {name: name for name in ("constant", "mirror", "nearest", "reflect", "wrap")}
MODES |= {"grid-constant": "constant", "grid-mirror": "reflect", "grid-wrap": "wrap"}


def edge_for(mode: Any) -> str:
    if not isinstance(mode, str) or mode not in MODES:
        raise RuntimeError("boundary mode not supported")
    return MODES[mode]


def delivered(result: Array, output: Any, like: Array) -> Array:
    """`output` is an array to write to, a dtype, or None for that of `like`."""
    is_array = isinstance(output, (np.ndarray, Tensor))
    dtype = output.dtype if is_array else np.dtype(like.dtype if output is None else output)
    if dtype.kind not in "fc":
        raise ConversionError(
            f"scipy.ndimage would round this result to {dtype}, the dtype of the image or of "
            f"`output`, and that has no derivative. Give the image a float dtype.\n  {user_line()}"
        )
    if not is_array:
        is_complex = result.dtype.kind == "c"
        return in_dtype(result, np.promote_types(dtype, np.complex64) if is_complex else dtype)
    if output.shape != result.shape:
        raise RuntimeError("output shape not correct")
    adopt(output)[...] = result
    return output


def _filtered(x: Any, weights: Array, origins: Any, axes: Any, mode: str, cval: Any) -> Array:
    """`weights` has an axis, and `origins` a number, for each of the `axes`."""
    x = double(x)
    axes = [range(x.ndim)[axis] for axis in axes]
    if weights.ndim != len(axes) or not weights.size:
        raise RuntimeError("filter weights array has incorrect shape.")
    margins, shape = [(0, 0)] * x.ndim, [1] * x.ndim
    for axis, n, origin in zip(
        axes, weights.shape, np.broadcast_to(origins, len(axes)), strict=True
    ):
        if not 0 <= (before := n // 2 + int(origin)) < n:
            raise InvalidValueError(f"The origin {origin} lies outside a filter of length {n}.")
        margins[axis], shape[axis] = (before, n - 1 - before), n
    weights = np.transpose(weights, np.argsort(axes)).reshape(shape)
    return correlation(extended(x, margins, edge_for(mode), cval), weights)


def _axes(x: Array, axes: Any) -> Any:
    return range(x.ndim) if axes is None else np.sort(np.atleast_1d(axes) % x.ndim)


@stock(ndimage.correlate)
def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    x = as_array(input)
    result = _filtered(x, conjugate(double(weights)), origin, _axes(x, axes), mode, cval)
    return delivered(result, output, x)


@stock(ndimage.convolve)
def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    flipped = conjugate(np.flip(double(weights)))
    origin = np.negative(origin) - (np.array(flipped.shape) + 1) % 2
    return correlate(input, flipped, output, mode, cval, origin, axes=axes)


@stock(ndimage.correlate1d)
def correlate1d(input: Any, weights: Any, axis: int = -1, *args: Any, **options: Any) -> Array:
    return correlate(input, weights, *args, axes=axis, **options)


@stock(ndimage.uniform_filter1d)
def uniform_filter1d(input: Any, size: int, *args: Any, **options: Any) -> Array:
    return correlate1d(input, np.ones(size) / size, *args, **options)
