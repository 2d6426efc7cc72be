"""Functions of complex numbers. Each takes and gives real and imaginary parts.

Arithmetic takes NumPy's own steps. The other functions are on NumPy's side of each branch cut,
which the sign of a zero decides.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.native.llvm.code import Local
from tapelib.native.llvm.value import Value
from tapelib.native.math import circular, exponentials, logarithms
from tapelib.native.math.arithmetic import (
    copysign,
    is_finite,
    is_infinite,
    is_nan,
    like,
    maximum,
    minimum,
    sqrt,
    where,
)
from tapelib.native.math.floats import bias, fma
from tapelib.native.math.powers import hypot

Parts = tuple[Value, Value]


def _chosen(condition: Value, x: tuple[Value | float, Value | float], y: Parts) -> Parts:
    return where(condition, x[0], y[0]), where(condition, x[1], y[1])


def _is_zero(x: Value, y: Value) -> Value:
    return x.equals(0) & y.equals(0)


def _is_infinite(x: Value, y: Value) -> Value:
    return is_infinite(x) | is_infinite(y)


def multiply(a: Value, b: Value, c: Value, d: Value) -> Parts:
    return a * c - b * d, a * d + b * c


def divide(a: Value, b: Value, c: Value, d: Value) -> Parts:
    """Smith's method, which squares nothing."""
    is_flat = abs(c) >= abs(d)
    large, small = _chosen(is_flat, (c, d), (d, c))
    by_zero = _is_zero(c, d)
    ratio = small / large
    scale = 1 / where(by_zero, 0, large + small * ratio)
    x, y = _chosen(is_flat, (a + b * ratio, b - a * ratio), (a * ratio + b, b * ratio - a))
    return where(by_zero, a, x) * scale, where(by_zero, b, y) * scale


def _zero_wins(op: Callable[..., Parts], kills: Callable[..., Value]) -> Callable[..., Parts]:
    def repaired(a: Value, b: Value, c: Value, d: Value) -> Parts:
        plain = op(a, b, c, d)
        failed, results = is_nan(plain[0]) | is_nan(plain[1]), [Local(part) for part in plain]
        with a.code.when(failed.any_lane(), rare=True):
            for result, part in zip(results, plain, strict=True):
                result.set(where(failed & (_is_zero(a, b) | kills(c, d)), 0, part))
        return results[0].get(), results[1].get()

    return repaired


times, over = _zero_wins(multiply, _is_zero), _zero_wins(divide, _is_infinite)


def _times_ratio(*parts: Any) -> Parts:
    code, d, a, b = parts[0].code, parts[:2], parts[2:4], parts[4:]
    ratio = divide(*a, *b)
    size = maximum(abs(ratio[0]), abs(ratio[1]))
    fits = (size >= np.finfo(size.dtype).smallest_normal) & (size < np.inf)
    real, imaginary = map(Local, multiply(d[0], d[1], *ratio))
    unusual = ~fits & ~_is_zero(*a) | is_nan(real.get()) | is_nan(imaginary.get())
    with code.when(unusual.any_lane(), rare=True):
        careful = over(*times(*d, *_chosen(fits, ratio, a)), *_chosen(fits, (1, 0), b))
        real.set(careful[0])
        imaginary.set(careful[1])
    return real.get(), imaginary.get()


def _direction(x: Value, y: Value) -> Parts:
    size = hypot(x, y)
    usual = _chosen(size.equals(0), (0, 0), (x / size, y / size))
    across = _chosen(is_infinite(y), (np.nan, np.nan), (copysign(1, x), like(x, 0)))
    endless = _chosen(is_infinite(x), across, (like(x, 0), copysign(1, y)))
    return _chosen(is_infinite(size), endless, usual)


def _unless_endless(is_endless: Value, angle: Value, part: Value, size: Value | float) -> Value:
    """An infinite size stays infinite at an angle that has no cosine."""
    return where(is_endless & ~is_finite(angle), size, part)


def _exp(x: Value, y: Value) -> Parts:
    # In two factors at the edge, since the result may be in range where its modulus is not.
    step = bias(x) // 2
    size = exponentials.exp(where(x > step, x - step, x))
    rest = where(x > step, like(x, np.exp(step)), 1)
    y = where(x.equals(-np.inf) & ~is_finite(y), 0, y)
    cosine, sine = circular.cos(y), circular.sin(y)
    return _unless_endless(x.equals(np.inf), y, size * cosine * rest, np.inf), where(
        y.equals(0), y, size * sine * rest
    )


def _log(x: Value, y: Value) -> Parts:
    large, small = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    # Near the unit circle the logarithm is small, and so must its error be.
    is_near = (large > 0.5) & (large < 2)
    ratio = where(large > 0, small / large, 0)
    excess = where(is_near, fma(small, small, (large - 1) * (large + 1)), ratio * ratio)
    size = logarithms.log(where(is_near, 1, large)) + logarithms.log1p(excess) * 0.5
    return where(_is_infinite(x, y), np.inf, size), circular.arctan2(y, x)


def _sqrt(x: Value, y: Value) -> Parts:
    # Powers of four keep the sum from overflowing, and from losing digits to underflow.
    is_large, step = maximum(abs(x), abs(y)) > 1, bias(x) // 4
    scale = where(is_large, like(x, 0.25), 4.0**step)
    back = where(is_large, like(x, 2), 2.0**-step)
    large = sqrt((abs(x) * scale + hypot(x * scale, y * scale)) * 0.5) * back
    small = where(large.equals(0), 0, abs(y) / (large + large))
    large = where(is_nan(y) & is_finite(x), y, large)
    real, imaginary = _chosen(x < 0, (small, large), (large, small))
    real, imaginary = _chosen(is_infinite(y), (np.inf, np.inf), (real, imaginary))
    return real, copysign(imaginary, y)


def _keeping_zeros(wave: Value, growth: Value) -> Value:
    """A product in which either factor is exactly zero only if an argument was."""
    is_zero = wave.equals(0) | growth.equals(0)
    return where(is_zero, copysign(0, wave) * copysign(1, growth), wave * growth)


def _sinh(x: Value, y: Value) -> Parts:
    sinh, cosh = exponentials.sinh(x), exponentials.cosh(x)
    real = _unless_endless(is_infinite(x), y, _keeping_zeros(circular.cos(y), sinh), np.inf)
    return real, _keeping_zeros(circular.sin(y), cosh)


def _cosh(x: Value, y: Value) -> Parts:
    sinh, cosh = exponentials.sinh(x), exponentials.cosh(x)
    real = _unless_endless(is_infinite(x), y, circular.cos(y) * cosh, np.inf)
    return real, _keeping_zeros(circular.sin(y), sinh)


def _tanh(x: Value, y: Value) -> Parts:
    y = where(is_infinite(x) & ~is_finite(y), 0, y)
    sine, cosine = circular.sin(y), circular.cos(y)
    sinh, cosh = exponentials.sinh(x), exponentials.cosh(x)
    divisor = fma(sinh, sinh, cosine * cosine)
    usual = where(x.equals(0), x, sinh * cosh / divisor), sine * cosine / divisor
    far = copysign(1, x), sine * cosine * 4 * exponentials.exp(abs(x) * -2)
    real, imaginary = _chosen((abs(x) > 20) & is_finite(y), far, usual)
    return real, where(y.equals(0), y, imaginary)


def _turned(hyperbolic: Callable[..., Parts]) -> Callable[..., Parts]:
    """`-1j * hyperbolic(1j * z)`."""

    def turned(x: Value, y: Value) -> Parts:
        real, imaginary = hyperbolic(-y, x)
        return imaginary, -real

    return turned


def _power(a: Value, b: Value, c: Value, d: Value) -> Parts:
    size, angle = _log(a, b)
    # An infinite logarithm times the exponent's zero imaginary part must not be NaN.
    usual = _exp(size * c - angle * d, angle * c + where(d.equals(0), d, size * d))
    of_zero = where(c > 0, like(a, 0), np.nan)
    return _chosen(_is_zero(c, d), (1, 0), _chosen(_is_zero(a, b), (of_zero, of_zero), usual))


def _reciprocal(x: Value, y: Value) -> Parts:
    is_flat = abs(y) <= abs(x)
    large, small = _chosen(is_flat, (x, y), (y, x))
    ratio = small / large
    real, imaginary = _chosen(is_flat, (1, ratio), (ratio, like(x, 1)))
    divisor = large + small * ratio
    return real / divisor, -imaginary / divisor


def part_of(function: Callable[..., Parts], part: int) -> Callable[..., Value]:
    """The two parts share their work."""
    return lambda *operands: operands[0].code.once(function, *operands)[part]


# By the name of the op: the function, and roughly how many instructions it takes.
COMPLEX_FUNCTIONS: dict[str, tuple[Any, int]] = {
    "multiply": (multiply, 6),
    "times": (times, 12),
    "divide": (divide, 36),
    "over": (over, 42),
    "times_ratio": (_times_ratio, 56),
    "reciprocal": (_reciprocal, 32),
    "direction": (_direction, 60),
    "exp": (_exp, 70),
    "log": (_log, 140),
    "sqrt": (_sqrt, 70),
    "power": (_power, 220),
    "sinh": (_sinh, 90),
    "cosh": (_cosh, 90),
    "tanh": (_tanh, 130),
    "sin": (_turned(_sinh), 90),
    "cos": (lambda x, y: _cosh(-y, x), 90),
    "tan": (_turned(_tanh), 130),
}
