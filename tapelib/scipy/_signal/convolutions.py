"""Convolutions, correlations, and the median of a window."""

from typing import Any

import numpy as np
from scipy import signal

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.errors import InvalidValueError
from tapelib.following.calls import run_followed
from tapelib.ops.declaring.rules import conjugate
from tapelib.scipy._correlation import correlation, extended
from tapelib.scipy._declare import stock

_EDGES = {"fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap"}
_EDGES |= {"symm": "reflect", "symmetric": "reflect"}


def _convolved(
    x: Array, y: Array, mode: str, edge: str = "constant", fill: Any = 0, late: bool = False
) -> Array:
    """With an even number of weights, "same" has two parts to choose from. `late` is the second."""
    if x.ndim != y.ndim:
        raise InvalidValueError("in1 and in2 should have the same dimensionality")
    if mode == "valid":
        x, y = (x, y) if all(np.greater_equal(x.shape, y.shape)) else (y, x)
        if not all(np.greater_equal(x.shape, y.shape)):
            raise InvalidValueError(
                "For 'valid' mode, one must be at least as large as the other in every dimension"
            )
        margins = []
    elif mode == "same":
        margins = [(n // 2, (n - 1) // 2)[:: -1 if late else 1] for n in y.shape]
    elif mode == "full":
        x, y = (
            (y, x)
            if y.size > x.size and edge == "constant" and type(fill) is int and not fill
            else (x, y)
        )
        margins = [(n - 1, n - 1) for n in y.shape]
    else:
        raise InvalidValueError("acceptable mode flags are 'valid', 'same', or 'full'")
    return correlation(extended(x, margins, edge, fill), np.flip(y)) if x.ndim else x * y


@stock(signal.convolve)
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Array:
    x, y = as_array(in1), as_array(in2)
    if method == "auto" and x.ndim == y.ndim > 0:
        blanks = (np.broadcast_to(z.dtype.type(0), z.shape) for z in (x, y))
        method = signal.choose_conv_method(*blanks, mode)
    return (
        run_followed(signal.fftconvolve, x, y, mode) if method == "fft" else _convolved(x, y, mode)
    )


@stock(signal.correlate)
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Array:
    return convolve(in1, conjugate(np.flip(as_array(in2))), mode, method)


@stock(signal.convolve2d)
def convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Array:
    return _convolved(*_images(in1, in2, boundary), mode, _EDGES[boundary], fillvalue)


@stock(signal.correlate2d)
def correlate2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Array:
    x, y = _images(in1, in2, boundary)
    return _convolved(x, conjugate(np.flip(y)), mode, _EDGES[boundary], fillvalue, late=True)


@stock(signal.medfilt2d)
def medfilt2d(input: Any, kernel_size: Any = 3) -> Array:
    if (image := as_array(input)).ndim != 2:
        raise InvalidValueError(f"medfilt2d takes an image, not the shape {image.shape}.")
    return run_followed(signal.medfilt, image, kernel_size)


def _images(in1: Any, in2: Any, boundary: str) -> tuple[Array, Array]:
    x, y = as_array(in1), as_array(in2)
    # For SciPy's own errors.
    signal.convolve2d(np.zeros([1] * x.ndim), np.zeros([1] * y.ndim), boundary=boundary)
    return x, y
