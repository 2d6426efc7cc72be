"""Exponentials, logarithms, and the circular and hyperbolic functions.

Where the textbook partial overflows or cancels although the true slope is an ordinary number, a
longer one stands in its place. Where the slope itself may be out of range, its factors are applied
one by one.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.introspect import opt_func_info

from tapelib.core.op import Array
from tapelib.ops.declaring.declare import OpFunction, elementwise
from tapelib.ops.declaring.rules import Reciprocal, Stepwise
from tapelib.ops.declaring.table import NONZERO, POSITIVE, UNIT, Domain
from tapelib.ops.declaring.zero_wins import over
from tapelib.ops.elementwise.ratios import times_ratio
from tapelib.ops.elementwise.singularities import jump, pole, root

_LOG_2, _LOG_10 = math.log(2), math.log(10)

elementwise(np.exp, lambda out: out)
elementwise(np.exp2, lambda out: out * _LOG_2)
elementwise(np.expm1, Reciprocal(lambda x: np.exp(-0.5 * x), squared=True))
_LOGARITHM: Any = {"domain": POSITIVE, "singularity": lambda out, x: pole(x)}
elementwise(np.log, Reciprocal(lambda x: x), **_LOGARITHM)
elementwise(np.log2, Reciprocal(lambda x: x * _LOG_2), **_LOGARITHM)
elementwise(np.log10, Stepwise(lambda d, x: over(d / _LOG_10, x)), **_LOGARITHM)
elementwise(
    np.log1p,
    Reciprocal(lambda x: 1 + x),
    domain=Domain(-0.7, 3),
    singularity=lambda out, x: pole(x + 1),
)


def _logistic(x: Array) -> Array:
    # exp overflows to inf for very negative x, which gives the right limit.
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


logistic: OpFunction = elementwise(_logistic, lambda x, out: out * logistic(-x), real_only=True)
elementwise(np.logaddexp, lambda x, y: logistic(x - y), lambda x, y: logistic(y - x))
elementwise(
    np.logaddexp2, lambda x, y: logistic((x - y) * _LOG_2), lambda x, y: logistic((y - x) * _LOG_2)
)


@functools.cache
def _tangent_is_vectorised() -> bool:
    targets = opt_func_info("^tan$", "float64").get("tan", {}).values()
    return any("AVX512" in target["current"] or "V4" in target["current"] for target in targets)


def _quicker_by_tangent(x: Array) -> bool:
    # With AVX-512, NumPy's float64 tan is seven times as fast as its sin and cos. Slopes, unlike
    # values, need not be NumPy's to the last bit, so they come from tan(x / 2) there.
    return x.size > 2048 and x.dtype == np.float64 and _tangent_is_vectorised()


def _sine_for_slopes(x: Array) -> Array:
    if not _quicker_by_tangent(x):
        return np.sin(x)
    t = np.tan(0.5 * x)
    return (t + t) / (1 + t * t)


def _cosine_for_slopes(x: Array) -> Array:
    if not _quicker_by_tangent(x):
        return np.cos(x)
    cosine = 2 / (1 + np.square(np.tan(0.5 * x))) - 1
    cancelled = np.nonzero(abs(cosine) < 1 / 16)
    cosine[cancelled] = np.cos(x[cancelled])
    return cosine


_sine: OpFunction = elementwise(_sine_for_slopes, lambda x: _cosine(x))
_cosine: OpFunction = elementwise(_cosine_for_slopes, lambda x: -_sine(x))
elementwise(np.sin, lambda x: _cosine(x))
elementwise(np.cos, lambda x: -_sine(x))
elementwise(np.tan, Reciprocal(lambda x: _cosine(x), squared=True), domain=UNIT)


def _root_of_one_minus_square(x: Array) -> Array:
    if x.dtype.kind == "c":
        # On a branch cut the sign of a zero imaginary part picks the side, and 1 - x would lose it.
        return np.sqrt(-(x - 1)) * np.sqrt(-(-x - 1))
    return np.sqrt((1 - x) * (1 + x))


elementwise(
    np.arcsin,
    Reciprocal(_root_of_one_minus_square),
    domain=UNIT,
    singularity=lambda out, x: root(x * x - 1, kept=x, residue=-x, side=-x, blur=np.pi / 2),
)
elementwise(
    np.arccos,
    Reciprocal(lambda x: -_root_of_one_minus_square(x)),
    domain=UNIT,
    singularity=lambda out, x: root(x * x - 1, kept=x, residue=-x, side=x, blur=np.pi),
)


def _over_one_plus_square(d: Array, x: Array) -> Array:
    """For a large `x` the divisor is `x * (1 / x + x)`, whose factors cannot overflow."""
    large = abs(x) > 1
    first = np.where(large, x, 1)
    return over(over(d, first), 1 / first + x * np.where(large, 1, x))


elementwise(np.arctan, Stepwise(_over_one_plus_square), domain=NONZERO)


def _times_slope_of_angle(d: Array, across: Array, along: Array) -> Array:
    radius = np.hypot(across, along)
    # Zero, not NaN, if the radius is infinite.
    return times_ratio(d, across / radius, radius)


elementwise(
    np.arctan2,
    Stepwise(lambda d, x, y: _times_slope_of_angle(d, y, x)),
    Stepwise(lambda d, x, y: _times_slope_of_angle(d, -x, y)),
    singularity=lambda out, x, y: jump(abs(x) + abs(y)),
    traits={"flips"},
    domain=NONZERO,
)


def _root_of_one_plus_square(x: Array) -> Array:
    if x.dtype.kind == "c":
        return np.sqrt(1 + 1j * x) * np.sqrt(1 - 1j * x)
    return np.hypot(x, 1)


elementwise(np.sinh, lambda x: np.cosh(x))
elementwise(np.cosh, lambda x: np.sinh(x))
# 1 - out**2 has no correct digit left at x = 19, and none in float32 at x = 9.
elementwise(np.tanh, Reciprocal(lambda x: np.cosh(x), squared=True))
elementwise(np.arcsinh, Reciprocal(_root_of_one_plus_square))
elementwise(
    np.arccosh,
    Reciprocal(lambda x: np.sqrt(x - 1) * np.sqrt(x + 1)),
    domain=Domain(1.3, 4),
    singularity=lambda out, x: root(x - 1, kept=x, residue=1.0),
)
elementwise(
    np.arctanh,
    Stepwise(lambda d, x: over(over(d, 1 - x), 1 + x)),
    domain=UNIT,
    singularity=lambda out, x: pole(x * x - 1),
)
