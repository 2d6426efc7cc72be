"""When a sum of derivatives is made in a wider dtype than that of its terms.

NumPy adds pairwise along a contiguous axis, so `np.mean` of a million float32 numbers is right to
the last digit. The sums of the backward pass run along any axis, or through an index, and so add
one term after the other. In float32 that is 1% off after a million terms, and in float16 the total
stops growing after 2048.
"""

from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.arrays.shapes import cast

DType = np.dtype[Any]

_WIDER: dict[DType, DType] = {
    np.dtype(np.float16): np.dtype(np.float64),
    np.dtype(np.float32): np.dtype(np.float64),
    np.dtype(np.complex64): np.dtype(np.complex128),
}
# A running sum of so many terms loses a third of its digits at the very worst.
LONGEST_SUM = {dtype: int(np.finfo(dtype).eps ** (-1 / 3)) for dtype in _WIDER}


def is_long(terms: float, dtype: DType) -> bool:
    """Whether a sum of so many terms needs `wider(dtype)`."""
    return dtype in LONGEST_SUM and terms > LONGEST_SUM[dtype]


def wider(dtype: DType) -> DType:
    return _WIDER.get(dtype, dtype)


def widened(x: Array) -> Array:
    return cast(x, _WIDER[x.dtype]) if x.dtype in _WIDER else x
