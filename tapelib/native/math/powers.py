"""Powers of vectors, and the logarithm in twice the precision that they need.

An error in `y log x` is a relative error in `x**y`, so it has to be right to ten more bits than a
float has. That also makes `10.0**k` and `log10(1000)` exact, as programs expect.
"""

from fractions import Fraction

import numpy as np

from tapelib.native.llvm.value import Value
from tapelib.native.math import arithmetic, floats
from tapelib.native.math.arithmetic import copysign, is_finite, is_infinite, like, sqrt, where
from tapelib.native.math.exponentials import exp_of_sum, log_of_two, reach
from tapelib.native.math.floats import bias, digits, exact_product, exact_sum, fma, polynomial
from tapelib.native.math.libm import for_vectors

_LOG10_OF_E = Fraction("0.4342944819032518276511289189166050822944")


def _long_log(x: Value) -> tuple[Value, Value]:
    """log x as a sum of two floats: `n log 2 + 2s + s³ (2/3 + s² p(s²))`."""
    n, m = floats.exponent_and_mantissa(x)
    f = m - 1
    divisor, divisor_low = exact_sum(2, f)
    inverse = 1 / divisor
    s = f * inverse
    s_low = fma(-s, divisor_low, fma(-s, divisor, f)) * inverse
    z, z_low = exact_product(s, s)
    cube, cube_low = exact_product(z, s)
    thirds, thirds_low = floats.in_parts(Fraction(2, 3), [digits(x) + 1] * 2)
    factor, factor_low = exact_sum(thirds, fma(z, polynomial("long_log", z), thirds_low))
    tail, low = exact_product(cube, factor)
    low = fma(fma(z_low, s, cube_low), factor, fma(cube, factor_low, low))
    # The slope of the series is 2 / (1 - s²).
    low = fma(s_low + s_low, fma(z, z, z) + 1, low)
    two, two_low = log_of_two(x.dtype)
    high, first_lost = exact_sum(n * two, s + s)
    high, second_lost = exact_sum(high, tail)
    high, low = exact_sum(high, fma(n, two_low, low + first_lost + second_lost))
    return where(is_finite(n), high, n + m), low


@for_vectors("log10", needs_fma=True)
def log10(x: Value) -> Value:
    high, low = _long_log(x)
    factor, factor_low = floats.in_parts(_LOG10_OF_E, [digits(x) + 1] * 2)
    return where(is_finite(high), fma(high, factor, fma(high, factor_low, low * factor)), high)


def _is_fraction(x: Value) -> Value:
    return x.code.intrinsic("trunc", x).differs_from(x)


@for_vectors("pow", needs_fma=True)
def power(x: Value, y: Value) -> Value:
    high, low = _long_log(abs(x))
    exponent, lost = exact_product(high, y)
    size = exp_of_sum(exponent, where(abs(exponent) < reach(x), fma(low, y, lost), 0))
    size = where(high.equals(0) | y.equals(0), 1, size)
    of_negative = where((x < 0) & (x > -np.inf), np.nan, size)
    of_whole = where(_is_fraction(y * 0.5), copysign(size, x), size)
    return where(_is_fraction(y), of_negative, of_whole)


@for_vectors("hypot")
def hypot(x: Value, y: Value) -> Value:
    # A power of two keeps the squares in range, and changes no digit.
    size = arithmetic.larger(abs(x), abs(y))
    edge, step = 2.0 ** (bias(x) // 3), bias(x) * 3 // 4
    huge, tiny = size > edge, size < 1 / edge
    down, up = like(x, 2.0**-step), like(x, 2.0**step)
    scale, back = where(huge, down, where(tiny, up, 1)), where(huge, up, where(tiny, down, 1))
    a, b = x * scale, y * scale
    return where(is_infinite(x) | is_infinite(y), np.inf, sqrt(fma(a, a, b * b)) * back)
