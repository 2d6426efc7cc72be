"""Arithmetic, powers, rounding, and the parts of complex numbers."""

import math
import operator
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.keys import LARGE
from tapelib.core.op import Array
from tapelib.core.operands import PYTHON_SCALARS, SCALARS, as_array, as_operand
from tapelib.core.overrides import OPS, UFUNCS
from tapelib.core.tensor import Tensor
from tapelib.ops.declaring.declare import constant_valued, elementwise, general, linear
from tapelib.ops.declaring.registry import REGISTRY
from tapelib.ops.declaring.rules import Reciprocal, Stepwise, conjugate
from tapelib.ops.declaring.table import NONZERO, POSITIVE, REALS, Domain, broadcasting
from tapelib.ops.declaring.zero_wins import over, times
from tapelib.ops.elementwise.ratios import times_ratio
from tapelib.ops.elementwise.singularities import Pole, corner, infinity, jump, pole, root, tie
from tapelib.ops.results.basic import by_values, each_element

elementwise(np.add, 1, 1, kernel=operator.add, traits={"additive", "passes NaN"})
elementwise(np.subtract, 1, -1, kernel=operator.sub, traits={"additive", "passes NaN"})
elementwise(
    np.multiply, lambda y: y, lambda x: x, kernel=operator.mul, promote=False, traits={"passes NaN"}
)
elementwise(
    np.divide,
    Reciprocal(lambda y: y),
    Stepwise(lambda d, y, out: times_ratio(d, -out, y)),
    domain=(REALS, NONZERO),
    kernel=operator.truediv,
    singularity=lambda out, x, y: pole(y, 1),
    promote=False,
    traits={"passes NaN"},
)
elementwise(np.negative, -1, kernel=operator.neg, traits={"additive", "passes NaN"})
elementwise(np.positive, 1, kernel=operator.pos, traits={"additive"})
elementwise(
    np.reciprocal,
    Stepwise(lambda d, out: times(times(d, out), -out)),
    domain=NONZERO,
    singularity=infinity,
)
elementwise(np.square, lambda x: x + x)
elementwise(
    np.sqrt,
    Reciprocal(lambda out: out + out),
    domain=POSITIVE,
    singularity=lambda out, x: root(out),
    traits={"passes NaN"},
)
elementwise(
    np.cbrt,
    Reciprocal(lambda out: 3 * out * out),
    domain=NONZERO,
    singularity=lambda out, x: pole(out),
)


def _times_slope_in_base(d: Array, x: Array, y: Array) -> Array:
    """`x**(y - 1)` lies between `1 / x` and `x**y`, and so is in range, unless `y` is negative."""
    if not isinstance(y, np.floating):
        negative = y.real < 0
        power, divisor = x ** np.where(negative, y, y - 1), np.where(negative, x, 1)
        return times(over(times(d, power), divisor), y)
    return times(over(times(d, x**y), x) if y < 0 else times(d, x ** (y - 1)), y)


def _zero_base(out: Array, x: Array, y: Array) -> Pole | None:
    exponent = y._value if type(y) is Tensor and y._key is None else y
    if type(exponent) not in SCALARS:
        return None if y is None else pole(np.where((y.real < 1) & (y != 0), x, 1))
    # A base that is a Python number is a constant.
    if exponent == 0 or exponent.real >= 1 or type(x) in PYTHON_SCALARS:
        return None
    return root(x) if exponent == 0.5 else pole(x)


# Zero wins in both partials, so x**0 is flat at x = 0 and 0**y is flat for y > 0.
_POWER = (
    Stepwise(_times_slope_in_base),
    Stepwise(lambda d, x, out: times(times(d, out), np.log(x))),
)
elementwise(
    np.power, *_POWER, domain=(POSITIVE, REALS), kernel=operator.pow, singularity=_zero_base
)
elementwise(np.float_power, *_POWER, domain=(POSITIVE, REALS), singularity=_zero_base)
_any_power = UFUNCS[np.power]
_multiply = OPS[np.multiply].kernel


def _squared(x: Array) -> Array:
    return _multiply(x, x) if type(x) is np.ndarray and x.size >= LARGE else x * x


elementwise(_squared, lambda x: x + x, traits={"passes NaN"})
_SQUARED = REGISTRY["_squared"]


def _power(x: Array, y: Array) -> Array:
    # Most powers are squares, whose rule is a third of the work.
    if type(y) in (int, float) and y == 2 and type(x) is Tensor and x._value.dtype.kind == "f":
        return current().entrance.unary(_SQUARED, x, ())
    return _any_power(x, y)


UFUNCS[np.power] = _power


def nonzero(x: Array) -> Array:
    """`x` with ones for its zeros: the divisor that gives a corner the slope 0."""
    return np.where(x == 0, 1, x)


def per_length(x: Array, length: Array) -> Array:
    """`x / length`, which is flat where the length is zero."""
    return over(x, np.where(length == 0, np.inf, length))


elementwise(
    np.absolute,
    lambda x: conjugate(np.sign(x)),
    domain=NONZERO,
    kernel=operator.abs,
    kink=lambda out, x: corner(x, x),
)
elementwise(np.fabs, lambda x: np.sign(x), domain=NONZERO, kink=lambda out, x: corner(x, x))
elementwise(
    np.hypot,
    lambda x, out: per_length(x, out),
    lambda y, out: per_length(y, out),
    kink=lambda out, x, y: corner(out, x, y),
    domain=NONZERO,
)
elementwise(
    np.copysign, lambda x, y: np.sign(x) * np.copysign(1, y), 0, domain=NONZERO, traits={"flips"}
)
elementwise(
    np.ldexp,
    Stepwise(lambda d, y: np.ldexp(d, y)),
    0,
    domain=(REALS, Domain(integer=True)),
    promote=False,
)
elementwise(np.nextafter, 1, 0)
_ufunc: np.ufunc
for _ufunc in (np.deg2rad, np.radians):
    elementwise(_ufunc, math.pi / 180)
for _ufunc in (np.rad2deg, np.degrees):
    elementwise(_ufunc, 180 / math.pi)

# Step functions are flat between their jumps, and are given the slope 0 at the jumps too.
_BETWEEN_JUMPS = Domain(1.1, 1.4, signed=True)
_DIVISION = (Domain(2.3, 2.7, signed=True), Domain(0.95, 1.05, signed=True))
for _ufunc in (np.floor, np.ceil, np.trunc, np.rint, np.spacing):
    elementwise(_ufunc, 0, domain=_BETWEEN_JUMPS, real_only=True, traits={"stairs"})
elementwise(np.sign, 0, domain=_BETWEEN_JUMPS, real_only=True, traits={"steps"})
elementwise(np.heaviside, 0, lambda x: x == 0, domain=NONZERO, traits={"steps"})
elementwise(np.floor_divide, 0, 0, domain=_DIVISION, kernel=operator.floordiv, traits={"stairs"})
elementwise(
    np.remainder, 1, lambda x, y: -(x // y), domain=_DIVISION, kernel=operator.mod, traits={"saw"}
)
elementwise(np.fmod, 1, lambda x, y, out: np.rint((out - x) / y), domain=_DIVISION, traits={"saw"})
_real_sign = UFUNCS[np.sign]


def _turn(d: Array, x: Array, out: Array) -> Array:
    """The part of `d` that is across the direction, over the length. That is its own adjoint."""
    return times(per_length(np.imag(times(d, out, True)), abs(x)), 1j * out)


# The sign of a complex number, which is no step function.
_direction = general(
    "direction",
    np.sign,
    "x",
    vjp=lambda g, x, out: _turn(g, x, out),
    jvp=lambda t, x, out: _turn(t, x, out),
    result=each_element(),
    samples=broadcasting(NONZERO),
)


def _sign(x: Array) -> Array:
    x = as_array(x)
    return _direction(x) if x.dtype.kind == "c" else _real_sign(x)


UFUNCS[np.sign] = _sign


def _share_of_maximum(x: Array, y: Array) -> Array:
    """1 where x is the larger, a half at a tie, and NaN where the maximum is NaN."""
    above = x > y
    share = above.astype(np.result_type(x, y))
    if np.count_nonzero(above) + np.count_nonzero(x < y) == share.size:
        return share
    return np.where(x == y, 0.5, np.where((x != x) | (y != y), np.nan, share))[()]


_share = constant_valued(
    _share_of_maximum, 2, result=by_values("biu", each_element()), traits={"steps"}
)


def _share_among_numbers(share: Array, x: Array, y: Array) -> Array:
    return np.where(np.isnan(x), 0, np.where(np.isnan(y), 1, share))


elementwise(
    np.maximum, lambda x, y: _share(x, y), lambda x, y: _share(y, x), kink=tie(1), selects=True
)
elementwise(
    np.minimum, lambda x, y: _share(y, x), lambda x, y: _share(x, y), kink=tie(-1), selects=True
)
elementwise(
    np.fmax,
    lambda x, y: _share_among_numbers(_share(x, y), x, y),
    lambda x, y: _share_among_numbers(_share(y, x), y, x),
    kink=tie(1),
    selects=True,
)
elementwise(
    np.fmin,
    lambda x, y: _share_among_numbers(_share(y, x), x, y),
    lambda x, y: _share_among_numbers(_share(x, y), y, x),
    kink=tie(-1),
    selects=True,
)

real = elementwise(np.real, 1, traits={"moves", "view", "keeps kind", "additive", "passes NaN"})
imag = elementwise(np.imag, -1j, traits={"moves", "view", "keeps kind", "additive", "passes NaN"})
angle = elementwise(
    np.angle, Reciprocal(lambda x: 1j * x), domain=NONZERO, singularity=lambda out, x: jump(x)
)
UFUNCS[np.conjugate] = linear(
    "conjugate",
    np.conjugate,
    "x",
    transpose=lambda g: conjugate(g),
    result=each_element(),
    samples=broadcasting(REALS),
)


def _divmod(x: Any, y: Any) -> tuple[Array, Array]:
    x, y = as_operand(x), as_operand(y)
    return np.floor_divide(x, y), np.remainder(x, y)


UFUNCS[np.divmod] = _divmod
