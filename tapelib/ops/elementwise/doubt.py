"""The NaN that stands for a limit that has not been taken.

Arithmetic hands on the bits of a NaN, so whoever finds these in a result knows that the limit is
worth taking.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.core.dispatch import apply
from tapelib.core.op import Array, Saved
from tapelib.errors import NumericsError
from tapelib.ops.declaring.rules import Elementwise
from tapelib.ops.declaring.zero_wins import has_nan, over, times

# They fit into a float16.
_BITS = 0x7FFD_4000_0000_0000
DOUBT = np.uint64(_BITS).view(np.float64)


class InDoubt(NumericsError):
    """A graph needs a limit. `tl.function` catches this, and runs the Python function."""

    def __str__(self) -> str:
        return (
            "A derivative in this graph has met a singular point, such as sqrt at 0, where it is a "
            "limit that a graph cannot take. Call the Python function for this input, or guard "
            "that step with np.where."
        )


def doubt(like: Array) -> Array:
    return DOUBT.astype(like.dtype)


def is_in_doubt(value: Array) -> bool:
    """For a raw array. Where a processor drops the bits, the result just stays NaN."""
    if not has_nan(value):
        return False
    nans = np.asarray(value)[np.isnan(value)]
    bits = abs(np.array([nans.real, nans.imag], np.float64)).view(np.uint64)
    return bool(np.any(bits == _BITS))


def _beyond_doubt(x: Array) -> Array:
    if is_in_doubt(x):
        raise InDoubt
    return np.positive(x)


class _BeyondDoubt(Elementwise):
    def jvp(self, tangents: Sequence[Array | None], saved: Saved, out: Any) -> Any:
        """A doubt that a zero has hidden may show in the tangent, whose own slope is then wrong."""
        return apply(self, *tangents)


BEYOND_DOUBT = _BeyondDoubt("beyond_doubt", _beyond_doubt, [1], (times, over), promote=False)


def beyond_doubt(derivative: Array) -> Array:
    """A traced derivative as the user gets it. A comparison, say, would lose the NaN's bits."""
    return apply(BEYOND_DOUBT, derivative)
