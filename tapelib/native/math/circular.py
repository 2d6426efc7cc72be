"""Circular functions of vectors, and their inverses.

With `|x| = n π/2 + r`, the sine and the cosine are each ±sin r or ±cos r.
"""

import functools
import math
from fractions import Fraction

import numpy as np

from tapelib.native.llvm import machine
from tapelib.native.llvm.code import Local
from tapelib.native.llvm.value import F64, DType, Value
from tapelib.native.math import libm
from tapelib.native.math.arithmetic import bits, copysign, like, sqrt, where
from tapelib.native.math.floats import fma, in_parts, polynomial, rounder
from tapelib.native.math.libm import for_vectors

_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472296")


@functools.cache
def _quarter_turn(dtype: DType, fused: bool) -> tuple[list[float], float]:
    """π/2 in pieces whose products with n lose nothing, and the angle up to which that holds."""
    if dtype == F64:
        widths, limit = ((53, 53, 53), 2.0**40) if fused else ((33, 33, 33, 53), 2.0**20)
    else:
        widths, limit = ((24, 24, 24), 2.0**17) if fused else ((12, 12, 12, 24), 2.0**12)
    return in_parts(_HALF_PI, widths), limit


def _flipped(x: Value, signs: Value) -> Value:
    """`x`, negated where the integer `signs` is negative."""
    return (bits(x) ^ (signs & np.iinfo(signs.dtype).min)).bits_as(x.dtype)


def _sine_and_cosine(x: Value) -> tuple[Value, Value]:
    code, size = x.code, abs(x)
    parts, limit = _quarter_turn(x.dtype, machine.processor().fuses_multiply_add)
    rounded = fma(size, 2 / math.pi, rounder(x))
    n, r, quadrant = rounded - rounder(x), size, bits(rounded)
    for part in parts:
        r = fma(n, -part, r)
    z = r * r
    odd, even = fma(r * z, polynomial("sin", z), r), fma(z, polynomial("cos", z), 1)
    # The lowest bit of n says which series is which, and the next one gives the sign.
    straight, to_sign = (quadrant & 1).equals(0), 8 * x.dtype.itemsize - 2
    sine = Local(_flipped(where(straight, odd, even), (quadrant << to_sign) ^ bits(x)))
    cosine = Local(_flipped(where(straight, even, odd), (quadrant + 1) << to_sign))
    huge = size > limit
    # One branch serves both, since each takes as long to compile as all the rest.
    with code.when(huge.any_lane(), rare=True):
        sine.set(where(huge, libm.call("sin", x), sine.get()))
        cosine.set(where(huge, libm.call("cos", x), cosine.get()))
    return sine.get(), cosine.get()


@for_vectors("sin")
def sin(x: Value) -> Value:
    return x.code.once(_sine_and_cosine, x)[0]


@for_vectors("cos")
def cos(x: Value) -> Value:
    return x.code.once(_sine_and_cosine, x)[1]


@for_vectors("tan")
def tan(x: Value) -> Value:
    return sin(x) / cos(x)


def _first_quadrant(slope: Value, steep: Value) -> Value:
    """The angle with a slope of at most 1, which is measured from the y axis where `steep`."""
    z = slope * slope
    angle = fma(slope * z, polynomial("arctan", z), slope)
    return where(steep, math.pi / 2 - angle, angle)


@for_vectors("atan")
def arctan(x: Value) -> Value:
    size = abs(x)
    steep = size > 1
    return copysign(_first_quadrant(where(steep, 1 / size, size), steep), x)


@for_vectors("atan2")
def arctan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = where(steep, run, rise) / where(steep, rise, run)
    # Two zeros or two infinities have no quotient.
    slope = where(rise.equals(run), where(run > 0, 1, like(x, 0)), slope)
    angle = _first_quadrant(slope, steep)
    return copysign(where(bits(x) < 0, math.pi - angle, angle), y)


def _other_side(x: Value) -> Value:
    fused = machine.processor().fuses_multiply_add
    return sqrt(fma(-x, x, 1) if fused else (1 - x) * (1 + x))


@for_vectors("asin")
def arcsin(x: Value) -> Value:
    return arctan2(x, _other_side(x))


@for_vectors("acos")
def arccos(x: Value) -> Value:
    return arctan2(_other_side(x), x)
