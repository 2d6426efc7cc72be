"""Products in which zero times inf or NaN is zero.

Every product of a partial derivative with a tangent or cotangent is one of these. The branch of a
`where` that was not taken gets a cotangent of zero, and must give back zero even if its own slope
is infinite. The price: `sqrt(x) ** 2` gets the slope 0 at 0, not 1.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.dispatch import fast_path
from tapelib.core.op import Array
from tapelib.core.tensor import Tensor
from tapelib.ops.rules import Elementwise
from tapelib.ops.table import REALS, broadcasting, enter


def has_nan(array: Array) -> bool:
    """`np.isnan(array).any()` for a raw array, several times as fast."""
    if type(array) is not np.ndarray:
        return array != array
    if array.size > 4096:
        found = array.min()
    elif array.size:
        found = array.item(array.argmax())
    else:
        return False
    return found != found


def times(a: Array, b: Array) -> Array:
    """`a * b`, where zero wins."""
    if type(a) is Tensor or type(b) is Tensor:
        return _recorded_times(a, b)
    product = a * b
    if type(product) is np.float64:
        if product == product:
            return product
    elif (type(b) is float and 0.0 < abs(b) < math.inf) or not has_nan(product):
        return product
    return np.where((a == 0) | (b == 0), 0, product)[()]


# An op of its own, whose rules use it again. With `where(g == 0, 0, g * slope)` the derivative by
# g would vanish wherever g happens to be zero, and second derivatives would be wrong there.
_recorded_times = fast_path(
    Elementwise("times", times, [lambda y: y, lambda x: x], times, promote=False), 2
)
enter("times", times, broadcasting(REALS, REALS), real_only=False)


def sum_of_products(contract: Callable[[Any, Any], Any], a: Array, b: Array) -> Array:
    """`contract(a, b)` for raw arrays, where zero wins in each of the products that it adds up."""
    result = contract(a, b)
    if not has_nan(result):
        return result
    a, b = np.asarray(a), np.asarray(b)
    clean = contract(np.where(np.isfinite(a), a, 0), np.where(np.isfinite(b), b, 0))

    def meetings(a_flags: Array, b_flags: Array) -> Array:
        """Where a sum includes a product of a flagged entry with a flagged entry."""
        return contract(a_flags.astype(np.float32), b_flags.astype(np.float32)) > 0

    if clean.dtype.kind == "c":
        spoilt = meetings(~np.isfinite(a), b != 0) | meetings(a != 0, ~np.isfinite(b))
        return np.where(spoilt, np.nan, clean)[()]

    def infinities(b: Array) -> Array:
        """Where a sum includes a product that is +inf."""
        return (
            meetings(a == np.inf, b > 0)
            | meetings(a == -np.inf, b < 0)
            | meetings(a > 0, b == np.inf)
            | meetings(a < 0, b == -np.inf)
        )

    above, below = infinities(b), infinities(-1.0 * b)
    spoilt = (above & below) | meetings(np.isnan(a), b != 0) | meetings(a != 0, np.isnan(b))
    return np.where(spoilt, np.nan, np.where(above, np.inf, np.where(below, -np.inf, clean)))[()]
