"""NumPy's arithmetic, where it is more than one instruction. No input makes any of it trap."""

import operator
import struct
from collections.abc import Callable

import numpy as np

from tapelib.native.llvm.code import Local
from tapelib.native.llvm.value import BOOL, Value
from tapelib.native.math import libm

Binary = Callable[[Value, Value], Value]

# A branch takes long to compile. After so many scalar products, the rest call one function.
_MOST_BRANCHES = 200


def where(condition: Value, x: Value | float, y: Value | float) -> Value:
    return condition.code.select(condition, x, y)


def bits(x: Value, kind: str = "i") -> Value:
    return x.bits_as(np.dtype(f"{kind}{x.dtype.itemsize}"))


def like(x: Value, number: float) -> Value:
    return x.code.constant(number, x.dtype, x.lanes)


def is_nan(x: Value) -> Value:
    return x.differs_from(x)


def is_infinite(x: Value) -> Value:
    return abs(x).equals(np.inf) if x.dtype.kind == "f" else is_nan(x)


def is_finite(x: Value) -> Value:
    return abs(x) < np.inf if x.dtype.kind == "f" else x.equals(x)


def copysign(x: Value | float, y: Value) -> Value:
    return y.code.intrinsic("copysign", x, y)


def sqrt(x: Value) -> Value:
    return x.code.intrinsic("sqrt", x)


def sign(x: Value) -> Value:
    if x.dtype.kind == "f":
        return where(abs(x) > 0, copysign(1, x), abs(x))
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def heaviside(x: Value, at_zero: Value) -> Value:
    return where(x.equals(0), at_zero, where(x > 0, 1, where(x < 0, 0, x)))


def larger(x: Value | float, y: Value) -> Value:
    """`y` if either is NaN. This is one instruction on x86."""
    return where(y < x, x, y)


def smaller(x: Value | float, y: Value) -> Value:
    """`y` if either is NaN."""
    return where(y > x, x, y)


def maximum(x: Value, y: Value) -> Value:
    return where(is_nan(x), x, larger(x, y))


def minimum(x: Value, y: Value) -> Value:
    return where(is_nan(x), x, smaller(x, y))


def share_of_maximum(x: Value, y: Value) -> Value:
    return where(x > y, 1, where(x < y, 0, where(x.equals(y), 0.5, like(x, np.nan))))


def _is_ordinary_constant(x: Value) -> bool:
    """Whether it is known now to be finite and not zero."""
    _, found, digits = x.name.removesuffix(")").partition("0x")
    if not found or len(digits) != 16:
        return False
    return 0 < abs(struct.unpack(">d", bytes.fromhex(digits))[0]) < np.inf


def _zero_wins(op: Binary, has_zero_factor: Binary) -> Binary:
    """`op`, with 0 in place of a NaN where it has a zero factor."""

    def repaired(x: Value, y: Value) -> Value:
        plain = op(x, y)
        if plain.lanes > 1:
            return where(is_nan(plain) & has_zero_factor(x, y), 0, plain)
        # The processor guesses a branch and goes on, but would have to wait for a selection.
        result = Local(plain)
        with plain.code.when(is_nan(plain), rare=True):
            result.set(where(has_zero_factor(x, y), 0, plain))
        return result.get()

    def in_place_or_called(x: Value, y: Value) -> Value:
        cache, is_scalar = x.code.module.cache, x.lanes == y.lanes == 1
        cache["branches"] = cache.get("branches", 0) + is_scalar
        if is_scalar and cache["branches"] > _MOST_BRANCHES:
            return x.code.outlined(repaired, x, y)
        return repaired(x, y)

    return in_place_or_called


_product = _zero_wins(operator.mul, lambda x, y: x.equals(0) | y.equals(0))
_quotient = _zero_wins(operator.truediv, lambda x, y: x.equals(0) | is_infinite(y))


def times(x: Value, y: Value) -> Value:
    is_plain = x.dtype.kind != "f" or _is_ordinary_constant(x) or _is_ordinary_constant(y)
    return x * y if is_plain else _product(x, y)


def over(x: Value, y: Value) -> Value:
    return x / y if _is_ordinary_constant(y) else _quotient(x, y)


def times_ratio(d: Value, a: Value, b: Value) -> Value:
    code, ratio = d.code, a / b
    size = abs(ratio)
    fits = (size >= np.finfo(ratio.dtype).smallest_normal) & (size < np.inf)
    result = Local(d * ratio)
    unusual = ~fits & a.differs_from(0) | is_nan(result.get())
    with code.when(unusual.any_lane(), rare=True):
        result.set(over(times(d, where(fits, ratio, a)), where(fits, 1, b)))
    return result.get()


def _safe_divisor(y: Value) -> Value:
    """Division by 0 traps, and so does that of the least integer by -1."""
    return where(y.equals(0) | y.equals(-1) if y.dtype.kind == "i" else y.equals(0), 1, y)


def fmod(x: Value, y: Value) -> Value:
    return libm.call("fmod", x, y) if x.dtype.kind == "f" else x % _safe_divisor(y)


def _has_wrong_sign(rest: Value, y: Value) -> Value:
    return rest.differs_from(0) & ((rest < 0) ^ (y < 0))


def remainder(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    rest = where(_has_wrong_sign(rest, y), rest + y, rest)
    return copysign(rest, y) if x.dtype.kind == "f" else rest


def floor_divide(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    excess = _has_wrong_sign(rest, y).to(x.dtype)
    if x.dtype.kind != "f":
        quotient = x // _safe_divisor(y) - excess
        return where(y.equals(0) | y.equals(-1) & (y < 0), x * y, quotient)
    # `floor(x / y)` would make 1 // 0.1 ten, although 0.1 is a little more than a tenth.
    nearly = (x - rest) / y - excess
    whole = x.code.intrinsic("floor", nearly)
    whole = where(nearly - whole > 0.5, whole + 1, whole)
    return where(y.equals(0), x / y, copysign(whole, x / y))


def _shifts_all_out(count: Value) -> Value:
    return bits(count, "u") >= 8 * count.dtype.itemsize


def left_shift(x: Value, count: Value) -> Value:
    return where(_shifts_all_out(count), 0, x << count)


def right_shift(x: Value, count: Value) -> Value:
    return where(_shifts_all_out(count), -(x < 0).to(x.dtype), x >> count)


def rounding(intrinsic: str) -> Callable[[Value], Value]:
    return lambda x: x.code.intrinsic(intrinsic, x) if x.dtype.kind == "f" else x


def fractional_part(x: Value) -> Value:
    return copysign(where(is_infinite(x), 0, x - x.code.intrinsic("trunc", x)), x)


def add(x: Value, y: Value) -> Value:
    return x | y if x.dtype == BOOL else x + y
