"""`upfirdn`, into which `resample_poly` and `decimate` are followed."""

from typing import Any

import numpy as np
from scipy import signal

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.scipy._correlation import extended
from tapelib.scipy._declare import stock

_EDGES = {"constant": "constant", "edge": "nearest", "wrap": "wrap"}
_EDGES |= {"reflect": "mirror", "symmetric": "reflect"}


@stock(signal.upfirdn)
def upfirdn(
    h: Any,
    x: Any,
    up: Any = 1,
    down: Any = 1,
    axis: int = -1,
    mode: str = "constant",
    cval: Any = 0,
) -> Array:
    """Only the outputs that are kept are computed, and only from the samples that are not zero."""
    h, x, up, down = as_array(h), np.moveaxis(as_array(x), axis, -1), int(up), int(down)
    # Also for SciPy's own errors.
    dtype = signal.upfirdn(np.ones(h.shape, h.dtype), np.ones(2, x.dtype), up, down, 0, mode).dtype
    if mode not in _EDGES:
        unsupported(f"the mode {mode!r}")
    taps = -(-len(h) // up)
    newest, phases = np.divmod(np.arange(0, (x.shape[-1] - 1) * up + len(h), down), up)
    h = np.pad(in_dtype(h, dtype), (0, taps * up - len(h))).reshape(taps, up)
    margins = [(0, 0)] * (x.ndim - 1) + [(taps, taps)]
    x = extended(in_dtype(x, dtype), margins, _EDGES[mode], cval)
    terms = x[..., newest + taps - np.arange(taps)[:, None]] * h[:, phases]
    return np.moveaxis(in_dtype(np.sum(terms, -2), dtype), -1, axis)
