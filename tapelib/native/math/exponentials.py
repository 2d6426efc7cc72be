"""Exponentials and hyperbolic functions of vectors.

With `x = n log 2 + r`, all of them follow from `2**n` and two short series, for cosh r and sinh r.
"""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

from tapelib.native.llvm.value import F64, DType, Value
from tapelib.native.math import floats
from tapelib.native.math.arithmetic import copysign, larger, smaller, where
from tapelib.native.math.floats import exact_sum, fma, polynomial, power_of_two, rounder, scaled
from tapelib.native.math.libm import for_vectors


@functools.cache
def log_of_two(dtype: DType) -> list[float]:
    """In two pieces. The first is so short that its product with any exponent is exact."""
    exact = Fraction("0.6931471805599453094172321214581765680755")
    return floats.in_parts(exact, (42, 53) if dtype == F64 else (16, 24))


def reach(x: Value) -> float:
    """Far beyond overflow and underflow, since results that only just underflow are slow."""
    return 1.3 * floats.bias(x)


def _clamped(x: Value, low: float, high: float) -> Value:
    return larger(low, smaller(high, x))


def _doublings(x: Value) -> tuple[Value, Value, float]:
    """`n`, and the exact rest without the second piece of log 2, and that piece."""
    n = fma(x, 1 / math.log(2), rounder(x)) - rounder(x)
    high, low = log_of_two(x.dtype)
    return n, fma(n, -high, x), low


def _reduced(x: Value) -> tuple[Value, Value]:
    n, rest, low = _doublings(x)
    return n, fma(n, -low, rest)


def _curved(r: Value, plus: Value) -> Value:
    """`exp(r) - 1 - r + plus`."""
    z = r * r
    return fma(z, fma(r, polynomial("sinh", z), polynomial("cosh", z)), plus)


@for_vectors("exp")
def exp(x: Value) -> Value:
    n, r = _reduced(_clamped(x, -reach(x), reach(x)))
    return scaled(_curved(r, r) + 1, n)


def exp_of_sum(x: Value, correction: Value) -> Value:
    """With an error so little over half an ulp that a result which is a float comes out exactly."""
    n, rest, low = _doublings(_clamped(x, -reach(x), reach(x)))
    r, lost = exact_sum(rest, fma(n, -low, correction))
    line, rounded_off = exact_sum(1, r)
    return scaled(line + _curved(r, fma(lost, line, rounded_off)), n)


@for_vectors("exp2")
def exp2(x: Value) -> Value:
    x = _clamped(x, -reach(x), reach(x))
    n = x + rounder(x) - rounder(x)
    r = (x - n) * math.log(2)
    return scaled(_curved(r, r) + 1, n)


@for_vectors("expm1")
def expm1(x: Value) -> Value:
    n, r = _reduced(_clamped(x, -50, reach(x)))
    return copysign(scaled(_curved(r, r) + (1 - power_of_two(smaller(80, n), -1)), n), x)


class _Hyperbolic(NamedTuple):
    """Functions of |x|, each divided by `2**exponent`."""

    exponent: Value
    sine: Value
    cosine: Value
    difference: Value


def _hyperbolic(x: Value) -> _Hyperbolic:
    """The addition theorems need no division, and do not cancel near 0."""
    n, r = _reduced(smaller(reach(x), abs(x)))
    z = r * r
    odd, even = fma(r * z, polynomial("sinh", z), r), z * polynomial("cosh", z)
    small = power_of_two(smaller(40, n), -2)
    less, more, twice = 1 - small, 1 + small, small + small
    sine, cosine = fma(less, even, fma(more, odd, less)), more + fma(more, even, less * odd)
    return _Hyperbolic(n - 1, sine, cosine, fma(twice, even - odd, twice))


@for_vectors("sinh")
def sinh(x: Value) -> Value:
    parts = x.code.once(_hyperbolic, x)
    return copysign(scaled(parts.sine, parts.exponent), x)


@for_vectors("cosh")
def cosh(x: Value) -> Value:
    parts = x.code.once(_hyperbolic, x)
    return scaled(parts.cosine, parts.exponent)


@for_vectors("tanh")
def tanh(x: Value) -> Value:
    # Close to 1 the last bits matter, because programs go on to compute 1 - tanh².
    parts, far = x.code.once(_hyperbolic, x), abs(x) > 0.625
    ratio = where(far, parts.difference, parts.sine) / parts.cosine
    return copysign(where(far, 1 - ratio, ratio), x)


def logistic(x: Value) -> Value:
    return 1 / (1 + exp(-x))
