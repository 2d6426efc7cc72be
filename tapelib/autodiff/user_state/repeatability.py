"""Checking that a function which has to run twice computed the same thing twice."""

from typing import Any

import numpy as np

from tapelib.core.opaque import contents
from tapelib.core.operands import is_inexact


def same_results(arrays: list[Any], originals: list[Any]) -> bool:
    """Whether two runs gave the same results, up to the rounding that BLAS threads can change."""
    arrays, originals = list(map(contents, arrays)), list(map(contents, originals))
    if [array.shape for array in arrays] != [array.shape for array in originals]:
        return False
    for array, original in zip(arrays, originals, strict=True):
        if not np.array_equal(array, original, equal_nan=True):
            if not is_inexact(original):
                return False
            scale = np.max(np.abs(original), initial=0, where=np.isfinite(original))
            slack = 64 * np.finfo(original.dtype).eps * scale
            if not np.allclose(array, original, rtol=0, atol=slack, equal_nan=True):
                return False
    return True
