"""The incomplete gamma and beta functions, and their inverses.

Their slopes in the shape parameters have no closed form. Each is the integral, over one tail, of
the density times its *score*, the slope of its logarithm in that parameter. Differentiating such
an integral gives others with higher powers of the score, so one op serves every order.
"""

import math
from collections.abc import Callable

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.declaring.declare import OpFunction, general
from tapelib.ops.declaring.rules import Reciprocal
from tapelib.ops.declaring.table import POSITIVE, REALS, Domain, call
from tapelib.ops.declaring.zero_wins import over, times
from tapelib.ops.results.basic import each_element
from tapelib.ops.results.params import DERIVATIVE_ORDER
from tapelib.scipy._special import densities
from tapelib.scipy._special.densities import beta_density, gamma_density
from tapelib.scipy._special.exponential import PROBABILITIES
from tapelib.scipy._special.gamma import betaln, digamma, digamma_step, trigamma
from tapelib.scipy._special.ufuncs import ORDERS, Fixed, ufunc

# The double exponential rule for an integral from 0 to infinity.
_STEP = 1 / 32
_LEVELS = np.arange(-4, 3.5, _STEP)
_NODES = np.exp(math.pi / 2 * np.sinh(_LEVELS))
_WEIGHTS = _STEP * math.pi / 2 * np.cosh(_LEVELS) * _NODES


def _tail_integral(integrand: Callable[[Array], Array], width: Array) -> Array:
    """The integral over all distances with the sign of `width`, within which most of it lies."""
    total = np.zeros(width.shape)
    # As many nodes at a time as keep the temporaries at about a million elements.
    count = max(1, 2**20 // max(width.size, 1))
    for start in range(0, len(_NODES), count):
        part = slice(start, start + count)
        values = integrand(np.multiply.outer(_NODES[part], width))
        total += np.tensordot(_WEIGHTS[part], values, 1)
    return total * abs(width)


def _width(first_rate: Array, last_rate: Array) -> Array:
    """Where to centre the nodes, from how fast the density decays at first and far out."""
    return first_rate**-0.25 * np.minimum(first_rate, last_rate) ** -0.75


def _gamma_side(a: Array, x: Array) -> Array:
    """1 to use the tail above x and -1 for that below: the one that leaves out the peak."""
    return np.where(x > a + 1, np.int8(1), np.int8(-1))


def _gamma_tail_kernel(a: Array, x: Array, power: int) -> Array:
    dtype, side = np.result_type(a, x), _gamma_side(a, x)
    a, x = np.asarray(a, float), np.asarray(x, float)
    with np.errstate(all="ignore"):
        score = np.log(x) - digamma(a)
        height = np.exp(densities.log_gamma_density(a, x) + np.log(x))
        # The variable of integration is log(t), in which the density has no singularity.
        total = _tail_integral(
            lambda d: (score + d) ** power * np.exp(a * d - x * np.expm1(d)),
            side * _width(abs(a - x) + np.sqrt(x), np.where(side < 0, a, np.inf)),
        )
        return np.where((x == 0) | (x == np.inf), 0, height * total).astype(dtype)[()]


def _gamma_tail_by_a(g: Array, a: Array, x: Array, power: int) -> Array:
    slope = _gamma_tail(a, x, power + 1)
    if power:
        slope = slope - power * trigamma(a) * _gamma_tail(a, x, power - 1)
    return times(g, slope)


def _gamma_tail_by_x(g: Array, a: Array, x: Array, power: int) -> Array:
    score = np.log(x) - digamma(a)
    return times(g, -_gamma_side(a, x) * times(score**power, gamma_density(a, x)))


_gamma_tail: OpFunction = general(
    "scipy.special.gamma_tail_moment",
    _gamma_tail_kernel,
    "a, x; power",
    vjp=(_gamma_tail_by_a, _gamma_tail_by_x),
    jvp=(_gamma_tail_by_a, _gamma_tail_by_x),
    result=each_element(DERIVATIVE_ORDER),
    samples=lambda draw: [call(draw(2, 1, domain=POSITIVE), draw(3, domain=POSITIVE) * 2, 1)],
    real_only=True,
)


def _gammainc_by_a(a: Array, x: Array) -> Array:
    return -_gamma_side(a, x) * _gamma_tail(a, x, 1)


def _declare_gamma(name: str, chi_square: str, sign: int) -> None:
    ufunc(
        name,
        lambda x, y: sign * _gammainc_by_a(x, y),
        lambda x, y: sign * gamma_density(x, y),
        domain=POSITIVE,
    )
    ufunc(
        f"{name}inv",
        lambda x, out: -over(_gammainc_by_a(x, out), gamma_density(x, out)),
        Reciprocal(lambda x, out: sign * gamma_density(x, out)),
        domain=(POSITIVE, PROBABILITIES),
    )
    ufunc(
        chi_square,
        lambda x, y: sign / 2 * _gammainc_by_a(x / 2, y / 2),
        lambda x, y: sign / 2 * gamma_density(x / 2, y / 2),
        domain=POSITIVE,
    )


_declare_gamma("gammainc", "chdtr", 1)
_declare_gamma("gammaincc", "chdtrc", -1)


def _beta_side(a: Array, b: Array, x: Array) -> Array:
    return np.where(x > (a + 1) / (a + b + 2), np.int8(1), np.int8(-1))


def _beta_scores(a: Array, b: Array, x: Array) -> tuple[Array, Array]:
    return np.log(x) + digamma_step(a, b), np.log1p(-x) + digamma_step(b, a)


def _beta_tail_kernel(a: Array, b: Array, x: Array, m: int, n: int) -> Array:
    dtype, side = np.result_type(a, b, x), _beta_side(a, b, x)
    a, b, x = (np.asarray(value, float) for value in (a, b, x))
    with np.errstate(all="ignore"):
        (by_a, by_b), log_x, log_rest = _beta_scores(a, b, x), np.log(x), np.log1p(-x)

        # The variable of integration is logit(t).
        def integrand(d: Array) -> Array:
            # How much log(t) and log(1 - t) have changed at this distance.
            of_t, of_rest = -np.logaddexp(log_x, log_rest - d), -np.logaddexp(log_rest, log_x + d)
            return (by_a + of_t) ** m * (by_b + of_rest) ** n * np.exp(a * of_t + b * of_rest)

        rate = abs(a - (a + b) * x) + np.sqrt((a + b) * x * (1 - x))
        width = side * _width(rate, np.where(side < 0, a, b))
        height = np.exp(densities.log_beta_density(a, b, x) + log_x + log_rest)
        total = height * _tail_integral(integrand, width)
        return np.where((x == 0) | (x == 1), 0, total).astype(dtype)[()]


def _beta_tail_by_shape(
    g: Array, a: Array, b: Array, x: Array, m: int, n: int, position: int
) -> Array:
    slope = _beta_tail(a, b, x, m + 1 - position, n + position)
    shared = trigamma(a + b)
    if m:
        of_score = shared if position else shared - trigamma(a)
        slope = slope + m * of_score * _beta_tail(a, b, x, m - 1, n)
    if n:
        of_score = shared - trigamma(b) if position else shared
        slope = slope + n * of_score * _beta_tail(a, b, x, m, n - 1)
    return times(g, slope)


def _beta_tail_by_x(g: Array, a: Array, b: Array, x: Array, m: int, n: int) -> Array:
    by_a, by_b = _beta_scores(a, b, x)
    return times(g, -_beta_side(a, b, x) * times(by_a**m * by_b**n, beta_density(a, b, x)))


# `m` and `n` are the powers of the scores of `a` and `b`.
_beta_tail: OpFunction = general(
    "scipy.special.beta_tail_moment",
    _beta_tail_kernel,
    "a, b, x; m, n",
    vjp=(_beta_tail_by_shape, _beta_tail_by_shape, _beta_tail_by_x),
    jvp=(_beta_tail_by_shape, _beta_tail_by_shape, _beta_tail_by_x),
    result=each_element(DERIVATIVE_ORDER, DERIVATIVE_ORDER),
    samples=lambda draw: [call(draw(2, 1) + 3, draw() + 3, draw(3, domain=PROBABILITIES), 1, 1)],
    real_only=True,
)


def _betainc_by_shape(a: Array, b: Array, x: Array, position: int) -> Array:
    return -_beta_side(a, b, x) * _beta_tail(a, b, x, 1 - position, position)


def _declare_beta(name: str, sign: int) -> None:
    domain = (Domain(0.8, 3), Domain(0.8, 3), PROBABILITIES)
    ufunc(
        name,
        lambda x, y, z: sign * _betainc_by_shape(x, y, z, 0),
        lambda x, y, z: sign * _betainc_by_shape(x, y, z, 1),
        lambda x, y, z: sign * beta_density(x, y, z),
        domain=domain,
    )
    ufunc(
        f"{name}inv",
        lambda x, y, out: -over(_betainc_by_shape(x, y, out, 0), beta_density(x, y, out)),
        lambda x, y, out: -over(_betainc_by_shape(x, y, out, 1), beta_density(x, y, out)),
        Reciprocal(lambda x, y, out: sign * beta_density(x, y, out)),
        domain=domain,
    )


_declare_beta("betainc", 1)
_declare_beta("betaincc", -1)


def _student_density(x: Array, y: Array) -> Array:
    return np.exp(-(x + 1) / 2 * np.log1p(y * y / x) - betaln(x / 2, 0.5)) / np.sqrt(x)


# The tests of `scipy.stats` take their p-values from it, also where only the statistic is wanted.
ufunc("stdtr", Fixed("its degrees of freedom"), _student_density, domain=(ORDERS, REALS))
