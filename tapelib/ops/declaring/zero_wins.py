"""Products in which zero times inf or NaN is zero.

Every product of a partial derivative with a tangent or cotangent is one of these. The branch of a
`where` that was not taken gets a cotangent of zero, and must give back zero even if its own slope
is infinite. A zero that is merely the value at this point, as in `sqrt(x) ** 2` at 0, must not
win: `tapelib.autodiff.limits` sees to it that none gets here.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from tapelib.core.dispatch import entry_point
from tapelib.core.op import Array
from tapelib.core.operands import SCALARS
from tapelib.core.tensor import Tensor
from tapelib.ops.declaring.registry import REGISTRY
from tapelib.ops.declaring.rules import Elementwise, Reciprocal, Stepwise, conjugate
from tapelib.ops.declaring.table import NONZERO, REALS, broadcasting, enter

Result = TypeVar("Result")

# While this is set the products are ordinary ones, and whoever set it looks for NaN at the end.
IN_HASTE = ContextVar("tapelib.in_haste", default=False)
in_haste = IN_HASTE.get


def has_nan(array: Array) -> bool:
    """`np.isnan(array).any()` for a raw array, several times as fast."""
    if type(array) is not np.ndarray:
        return array != array if type(array) in SCALARS else bool((array != array).any())
    # Both argmax and min stop at a NaN. The first starts sooner, and the second never copies.
    found = (
        array.item(array.argmax())
        if 0 < array.size <= 4096
        else np.minimum.reduce(array, None, initial=0)
    )
    return found != found


def again_on_nan(
    hasty: Callable[..., Result],
    careful: Callable[..., Result],
    suspects: Callable[[Result], Iterable[Array]],
    *args: Any,
) -> Result:
    """Run a pass with ordinary products, and again with these only if a NaN reaches a result.

    Zero wins only in a product that would be NaN, so otherwise the two give the same.
    """
    results = hasty(*args)
    return careful(*args) if any(map(has_nan, suspects(results))) else results


def times(a: Array, b: Array, conjugate_b: bool = False) -> Array:
    """`a * b`, where zero wins."""
    if type(b) is float and b and b - b == 0:
        return a * b
    if type(a) is Tensor or type(b) is Tensor:
        return _recorded_times(a, conjugate(b) if conjugate_b else b)
    product = a * b
    if type(product) is _DOUBLE:
        if product == product:
            return product
    elif conjugate_b and product.dtype.kind == "c":
        return times(a, conjugate(b))
    elif in_haste() or not has_nan(product):
        return product
    return np.where(np.isnan(product) & ((a == 0) | (b == 0)), 0, product)[()]


def over(a: Array, b: Array, conjugate_b: bool = False) -> Array:
    """`a * (1 / b)`, where zero wins."""
    if conjugate_b:
        b = conjugate(b)
    if type(a) is Tensor or type(b) is Tensor:
        return _recorded_over(a, b)
    quotient = a / b
    if not in_haste() and has_nan(quotient):
        return np.where(np.isnan(quotient) & ((a == 0) | np.isinf(b)), 0, quotient)[()]
    return quotient


def _times_ratio(d: Array, a: Array, b: Array) -> Array:
    # By name, since `tapelib.ops.elementwise.ratios` is built on this module.
    return REGISTRY["times_ratio"].kernel(d, a, b)


_DOUBLE = np.float64

# They are ops of their own, whose rules use them again. With `where(g == 0, 0, g * slope)` the
# derivative by g would vanish wherever g happens to be zero, and second derivatives with it.
_TIMES = Elementwise("times", times, [lambda y: y, lambda x: x], (times, over), promote=False)
_OVER = Elementwise(
    "over",
    over,
    [Reciprocal(lambda y: y), Stepwise(lambda d, y, out: _times_ratio(d, -out, y))],
    (times, over),
    True,
)
_TIMES.traits = _OVER.traits = {"zero wins"}
_recorded_times, _recorded_over = entry_point(_TIMES, 2), entry_point(_OVER, 2)
enter("times", times, broadcasting(REALS, REALS), real_only=False)
enter("over", over, broadcasting(REALS, NONZERO), real_only=False)


def sum_of_products(contract: Callable[[Any, Any], Any], a: Array, b: Array) -> Array:
    """`contract(a, b)` for raw arrays, where zero wins in each of the products that it adds up.

    This is many times slower than `contract`: call it once the plain result has shown a NaN.
    """
    clean = contract(np.where(np.isfinite(a), a, 0), np.where(np.isfinite(b), b, 0))

    # One of theirs, since its bits may say where it came from.
    nan = next((x[np.isnan(x)][0] for x in (a, b) if has_nan(x)), np.nan)

    def meetings(a_flags: Array, b_flags: Array) -> Array:
        """Where a sum includes a product of a flagged entry with a flagged entry."""
        return contract(a_flags.astype(np.float32), b_flags.astype(np.float32)) > 0

    if clean.dtype.kind == "c":
        spoilt = meetings(~np.isfinite(a), b != 0) | meetings(a != 0, ~np.isfinite(b))
        return np.where(spoilt, nan, clean)[()]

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
    return np.where(spoilt, nan, np.where(above, np.inf, np.where(below, -np.inf, clean)))[()]
