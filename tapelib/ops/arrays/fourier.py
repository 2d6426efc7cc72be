"""Fourier transforms along one axis. `n` is the length of the signal, to pad or cut it to."""

from typing import Any

import numpy as np

from tapelib.core.keys import Key
from tapelib.core.op import Array
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.declare import OpFunction, linear
from tapelib.ops.declaring.rules import Formula
from tapelib.ops.declaring.table import call
from tapelib.ops.results.basic import transformed

# The adjoint of a transform is the opposite one, with the factor 1 / n where the first had it.
OPPOSITE_NORM: dict[Any, str] = {"backward": "forward", "forward": "backward", "ortho": "ortho"}


def _resized(g: Array, axis: int, like: Key) -> Array:
    """The transpose of padding or cutting `like` to the length of `g`."""
    missing = like.shape[axis] - g.shape[axis]
    if missing <= 0:
        return g[shapes.along(axis, slice(like.shape[axis]))] if missing else g
    zeros = np.zeros((*g.shape[:axis], missing, *g.shape[axis + 1 :]), g.dtype)
    return shapes.concatenate([g, zeros], axis)


def _multiplicities(g: Array, n: int, axis: int) -> Array:
    """How many bins of the full spectrum each bin of the half spectrum stands for."""
    counts = np.ones(n // 2 + 1, np.finfo(g.dtype).dtype)
    counts[1 : (n + 1) // 2] = 2
    return counts.reshape(-1, *[1] * (g.ndim - axis - 1))


def _declare(name: str, kernel: Formula, adjoint: Formula, real_only: bool = False) -> OpFunction:
    return linear(
        name,
        kernel,
        "x; n, axis, norm",
        transpose=lambda g, n, axis, norm, like: _resized(
            adjoint(g, n, axis, OPPOSITE_NORM[norm]), axis, like
        ),
        real_only=real_only,
        result=transformed(lambda n: n // 2 + 1 if name == "rfft" else n),
        samples=lambda draw: [
            call(draw(4), 4, 0, "backward"),
            call(draw(2, 2), 7, 0, "forward"),
            call(draw(2, 5), 3, 1, "ortho"),
            call(draw(3), 1, 0, "backward"),
        ],
    )


fft: OpFunction = _declare("fft", np.fft.fft, lambda g, *params: ifft(g, *params))
ifft: OpFunction = _declare("ifft", np.fft.ifft, lambda g, *params: fft(g, *params))
rfft: OpFunction = _declare(
    "rfft",
    np.fft.rfft,
    lambda g, n, axis, norm: irfft(g / _multiplicities(g, n, axis), n, axis, norm),
    real_only=True,
)
irfft: OpFunction = _declare(
    "irfft",
    np.fft.irfft,
    lambda g, n, axis, norm: rfft(g, n, axis, norm) * _multiplicities(g, n, axis),
)
