"""What the elementary functions are made of: polynomials, and the parts of a float."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tapelib.native.llvm import machine
from tapelib.native.llvm.value import F64, I32, Value
from tapelib.native.math.arithmetic import bits, like, where
from tapelib.native.math.coefficients import COEFFICIENTS


def fma(x: Value | float, y: Value | float, z: Value | float) -> Value:
    """`x * y + z`, with a single rounding if the processor can do that."""
    return next(v for v in (x, y, z) if isinstance(v, Value)).code.intrinsic("fmuladd", x, y, z)


def polynomial(name: str, x: Value) -> Value:
    coefficients = COEFFICIENTS[x.dtype][name]
    if len(coefficients) < 8:
        return _horner(coefficients, x)
    # Two chains run side by side. The largest term comes last, to be rounded only once.
    square = x * x
    rest = fma(_horner(coefficients[2::2], square), x, _horner(coefficients[1::2], square))
    return fma(rest, x, coefficients[0])


def _horner(coefficients: Sequence[float], x: Value) -> Value:
    total = like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def digits(x: Value) -> int:
    """The number of bits after the binary point."""
    return 52 if x.dtype == F64 else 23


def bias(x: Value) -> int:
    """What is added to the exponent to store it, which is also the largest exponent."""
    return 1023 if x.dtype == F64 else 127


def rounder(x: Value) -> float:
    """Adding this rounds to an integer, and leaves that integer in the lowest bits of the sum."""
    return 1.5 * 2 ** digits(x)


def in_parts(number: Fraction, widths: Sequence[int]) -> list[float]:
    """Floats with so many bits each that add up to nearly `number`. All have its sign."""
    found = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        found.append(int(number / unit) * unit)
        number -= found[-1]
    return [float(piece) for piece in found]


def exact_product(x: Value, y: Value | float) -> tuple[Value, Value]:
    """The product and its rounding error. This needs a fused multiply-add."""
    product = x * y
    return product, fma(x, y, -product)


def exact_sum(larger: Value | float, smaller: Value) -> tuple[Value, Value]:
    total = smaller + larger
    return total, (larger - total) + smaller


def power_of_two(n: Value, factor: int = 1) -> Value:
    """`2 ** (factor * n)` for a whole number, if that is a normal float."""
    return (bits(fma(n, factor, rounder(n) + bias(n))) << digits(n)).bits_as(n.dtype)


def scaled(x: Value, n: Value) -> Value:
    """`x * 2**n`, for a whole number within twice the range of exponents."""
    if _has_avx512(x):
        return _avx512("scalef", x, n)
    # In two steps, since 2**n may be out of range when the result is not.
    both = bits(n + (rounder(n) + 2 * bias(n)), "u")
    first = both >> 1 << digits(n)
    second = (both << digits(n)) - first
    return x * first.bits_as(x.dtype) * second.bits_as(x.dtype)


def exponent_and_mantissa(x: Value) -> tuple[Value, Value]:
    """`n` and `m`, with `x == 2**n * m` and `m` between √½ and √2.

    Where the logarithm of `x` is not finite, `n + log(m)` is that logarithm.
    """
    if _has_avx512(x):
        # This asks for a number from 1 to 2, or NaN if x is negative.
        m = _avx512("getmant", x, x.code.constant(0b1100, I32))
        n, high = _avx512("getexp", x), m > math.sqrt(2)
        return where(high, n + 1, n), where(high, m * 0.5, m)
    width, subnormal = digits(x), x < 2.0 ** (1 - bias(x))
    root = int(np.array(math.sqrt(0.5), x.dtype).view(f"u{x.dtype.itemsize}"))
    # The sum carries into the exponent from √2 on.
    moved = bits(where(subnormal, x * 2.0**width, x), "u") + ((bias(x) << width) - root)
    m = ((moved & (1 << width) - 1) + root).bits_as(x.dtype)
    offset = rounder(x) + bias(x)
    n = (moved >> width | bits(like(x, rounder(x)), "u")).bits_as(x.dtype)
    n = n - where(subnormal, offset + width, like(x, offset))
    unusual = where(x.equals(0), -np.inf, like(x, np.nan))
    return where(x > 0, where(x < np.inf, n, x), unusual), m


def _has_avx512(x: Value) -> bool:
    return x.lanes * x.dtype.itemsize in (16, 32, 64) and "avx512vl" in machine.processor().features


def _avx512(name: str, x: Value, *others: Value) -> Value:
    """AVX-512 takes floats apart in an instruction, which saves a third of `exp` and of `log`."""
    code, width = x.code, 8 * x.dtype.itemsize * x.lanes
    every_lane = code.constant(-1, np.dtype(np.int16 if x.lanes == 16 else np.int8))
    usual_rounding = [code.constant(4, I32)] * (width == 512)
    function = f"@llvm.x86.avx512.mask.{name}.{'pd' if x.dtype == F64 else 'ps'}.{width}"
    return code.call(function, [x, *others, x, every_lane, *usual_rounding], x.dtype, x.lanes)
