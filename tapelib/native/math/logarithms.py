"""Logarithms of vectors, and the inverse hyperbolic functions.

With `x = 2**n (1 + f)` and `s = f / (2 + f)`, log x is `n log 2 + 2 artanh s`, a short series.
"""

import math

import numpy as np

from tapelib.native.llvm.value import Value
from tapelib.native.math.arithmetic import copysign, larger, like, smaller, sqrt, where
from tapelib.native.math.exponentials import exp, exp2, log_of_two
from tapelib.native.math.floats import digits, exponent_and_mantissa, fma, polynomial, power_of_two
from tapelib.native.math.libm import for_vectors


def _near_one(f: Value) -> Value:
    # 2s is written as f - sf, so that the error of the division reaches only the smaller term.
    s = f / (2 + f)
    z = s * s
    return fma(s, fma(z, polynomial("log", z), -f), f)


def _joined(n: Value, f: Value) -> Value:
    high, low = log_of_two(f.dtype)
    return fma(n, high, fma(n, low, _near_one(f)))


@for_vectors("log")
def log(x: Value) -> Value:
    n, m = exponent_and_mantissa(x)
    return _joined(n, m - 1)


@for_vectors("log2")
def log2(x: Value) -> Value:
    n, m = exponent_and_mantissa(x)
    return fma(_near_one(m - 1), 1 / math.log(2), n)


@for_vectors("log1p")
def log1p(x: Value) -> Value:
    total = 1 + x
    n, m = exponent_and_mantissa(total)
    lost, f = x - (total - 1), m - 1
    return copysign(_joined(n, where(abs(n) < 60, fma(lost, power_of_two(n, -1), f), f)), x)


def _log1p_up_to_one(x: Value) -> Value:
    if x.lanes == 1:
        return log1p(x)
    high = x > math.sqrt(2) - 1
    small = _near_one(where(high, fma(x, 0.5, -0.5), x))
    return where(high, small + math.log(2), small)


def _distance(x: Value, y: Value) -> Value:
    """It is 0 between equal infinities."""
    return where(x.equals(y), 0, abs(x - y))


def logaddexp(x: Value, y: Value) -> Value:
    return larger(x, y) + _log1p_up_to_one(exp(-_distance(x, y)))


def logaddexp2(x: Value, y: Value) -> Value:
    return larger(x, y) + _log1p_up_to_one(exp2(-_distance(x, y))) * (1 / math.log(2))


def log_logistic(x: Value) -> Value:
    return smaller(-0.0, x) - _log1p_up_to_one(exp(-abs(x)))


def _log1p_unless_huge(usual: Value, x: Value) -> Value:
    """`log1p(usual)`, or log 2x where x is so large that its square might have overflowed."""
    huge = x > 2.0 ** digits(x)
    result = log1p(where(huge, x, usual))
    return where(huge, result + math.log(2), result)


@for_vectors("asinh")
def arcsinh(x: Value) -> Value:
    a = abs(x)
    return copysign(_log1p_unless_huge(fma(a, a / (1 + sqrt(fma(a, a, 1))), a), a), x)


@for_vectors("acosh")
def arccosh(x: Value) -> Value:
    excess = where(x < 1, like(x, np.nan), x - 1)
    return _log1p_unless_huge(excess + sqrt(fma(excess, excess, excess + excess)), x)


@for_vectors("atanh")
def arctanh(x: Value) -> Value:
    a = abs(x)
    return copysign(0.5 * log1p((a + a) / (1 - a)), x)
