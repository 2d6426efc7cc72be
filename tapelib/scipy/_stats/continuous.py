"""The continuous distributions, by their log-densities and tails at location 0 and scale 1."""

import math
from typing import Any

import numpy as np
from scipy import special
from scipy.special import betaln, gammaln, xlog1py, xlogy

from tapelib.core.op import Array
from tapelib.scipy._special.densities import beta_density, gamma_density, plain_log_gamma_density
from tapelib.scipy._stats import tails
from tapelib.scipy._stats.distribution import Continuous
from tapelib.scipy._stats.tails import EXPONENTIAL, GAMMA, LOG_ODDS, NORMAL, through

_LOG_2, _LOG_PI = math.log(2), math.log(math.pi)
_POSITIVE, _UNIT = (0, np.inf), (0, 1)


def _normal(z: Array) -> Array:
    return -(z**2) / 2 - (_LOG_2 + _LOG_PI) / 2


def _cauchy(z: Array) -> Array:
    return -2 * np.log(np.hypot(1, z)) - _LOG_PI


def _logistic(z: Array) -> Array:
    return special.log_expit(z) + special.log_expit(-z)


def _student(z: Array, df: Array) -> Array:
    # As a difference of two gammaln, the constant would lose its digits for large df.
    constant = np.log(special.poch(df / 2, 0.5)) - np.log(math.pi * df) / 2
    return np.where(df == np.inf, _normal(z), constant - (df + 1) / 2 * np.log1p(z**2 / df))


Continuous("norm", _normal, NORMAL)
Continuous("t", _student, tails.STUDENT)
Continuous("cauchy", _cauchy, tails.CAUCHY)
Continuous("logistic", _logistic, tails.LOGISTIC)
Continuous("laplace", lambda z: -abs(z) - _LOG_2, tails.LAPLACE)
Continuous("uniform", lambda z: 0.0, tails.UNIFORM, _UNIT)
Continuous("halfnorm", lambda z: _normal(z) + _LOG_2, tails.HALF_NORMAL, _POSITIVE)
Continuous("halfcauchy", lambda z: _cauchy(z) + _LOG_2, tails.HALF_CAUCHY, _POSITIVE)
Continuous(
    "truncnorm",
    lambda z, a, b: _normal(z) - tails.log_normal_mass(a, b),
    tails.TRUNCATED_NORMAL,
    lambda a, b: (a, b),
    valid=lambda a, b: a < b,
    example=(-0.5, 1.5),
)
Continuous(
    "lognorm",
    lambda z, s: _normal(np.log(z) / s) - np.log(s * z),
    through(NORMAL, lambda z, s: np.log(z) / s, lambda y, s: np.exp(s * y)),
    _POSITIVE,
    is_open=True,
)
Continuous(
    "fisk",
    lambda z, c: np.log(c) + xlogy(c - 1, z) + 2 * special.log_expit(-c * np.log(z)),
    through(tails.LOGISTIC, lambda z, c: c * np.log(z), lambda y, c: np.exp(y / c)),
    _POSITIVE,
)
Continuous(
    "loguniform",
    lambda z, a, b: -np.log(z) - np.log(np.log(b) - np.log(a)),
    through(
        tails.UNIFORM,
        lambda z, a, b: np.log(z / a) / np.log(b / a),
        lambda y, a, b: a * (b / a) ** y,
    ),
    lambda a, b: (a, b),
    valid=lambda a, b: (a > 0) & (b > a),
    example=(0.05, 3),
)


# Those that are exponential after a change of variable.


def _weibull(z: Array, c: Array) -> Array:
    return np.log(c) + xlogy(c - 1, z) - z**c


def _hazard(z: Array, c: Array) -> Array:
    """log(1 + c z) / c, which is smooth in c at zero."""
    log = np.log1p(c * z)
    return np.where(abs(log) < 1, z / special.exprel(log), log / c)


def _from_hazard(y: Array, c: Array) -> Array:
    return y * special.exprel(c * y)


def _pareto(z: Array, c: Array) -> Array:
    return np.where(c * z == -1, -xlog1py(c + 1, c * z) / c, -(1 + c) * _hazard(z, c))


def _extreme(z: Array, c: Array) -> Array:
    log = _hazard(-z, c)
    return np.where(c * z == 1, np.where(c == 1, 0, -np.inf), (1 - c) * log - np.exp(log))


_WEIBULL = through(EXPONENTIAL, lambda z, c: z**c, lambda y, c: y ** (1 / c))
_GUMBEL = through(EXPONENTIAL, lambda z: np.exp(-z), lambda y: -np.log(y), falling=True)


def _same(*shapes: Array) -> tuple[Array, ...]:
    return shapes


def _negated(z: Array, *shapes: Array) -> Array:
    return -z


def _inverted(z: Array, *shapes: Array) -> Array:
    return 1 / z


Continuous("expon", lambda z: -z, EXPONENTIAL, _POSITIVE)
Continuous(
    "weibull_min", _weibull, _WEIBULL, _POSITIVE, lambda z, c: c * z ** (c - 1) * np.exp(-(z**c))
)
Continuous(
    "weibull_max",
    lambda z, c: _weibull(-z, c),
    through(_WEIBULL, _negated, _negated, _same, falling=True),
    (-np.inf, 0),
    lambda z, c: c * (-z) ** (c - 1) * np.exp(-((-z) ** c)),
)
Continuous(
    "invweibull",
    lambda z, c: np.log(c) - (c + 1) * np.log(z) - z**-c,
    through(_WEIBULL, _inverted, _inverted, _same, falling=True),
    _POSITIVE,
    is_open=True,
)
Continuous(
    "rayleigh",
    lambda z: np.log(z) - z**2 / 2,
    through(EXPONENTIAL, lambda z: z**2 / 2, lambda y: np.sqrt(2 * y)),
    _POSITIVE,
    is_open=True,
)
Continuous("gumbel_r", lambda z: -z - np.exp(-z), _GUMBEL)
Continuous("gumbel_l", lambda z: z - np.exp(z), through(_GUMBEL, _negated, _negated, falling=True))
Continuous(
    "gompertz",
    lambda z, c: np.log(c) + z - c * np.expm1(z),
    through(EXPONENTIAL, lambda z, c: c * np.expm1(z), lambda y, c: np.log1p(y / c)),
    _POSITIVE,
)
Continuous(
    "pareto",
    lambda z, b: np.log(b) - (b + 1) * np.log(z),
    through(EXPONENTIAL, lambda z, b: b * np.log(z), lambda y, b: np.exp(y / b)),
    (1, np.inf),
)
Continuous(
    "lomax",
    lambda z, c: np.log(c) - (c + 1) * np.log1p(z),
    through(EXPONENTIAL, lambda z, c: c * np.log1p(z), lambda y, c: np.expm1(y / c)),
    _POSITIVE,
)
Continuous(
    "genpareto",
    _pareto,
    through(EXPONENTIAL, _hazard, _from_hazard),
    lambda c: (0, np.where(c < 0, -1 / c, np.inf)),
    valid=np.isfinite,
    example=(-0.3,),
)
Continuous(
    "genextreme",
    _extreme,
    through(_GUMBEL, lambda z, c: -_hazard(-z, c), lambda y, c: -_from_hazard(-y, c)),
    lambda c: (np.where(c < 0, 1 / c, -np.inf), np.where(c > 0, 1 / c, np.inf)),
    valid=np.isfinite,
    example=(0.3,),
)


# Those that are gamma or beta.


def gamma_pdf(z: Array, a: Array) -> Array:
    return gamma_density(a, z, plain_log_gamma_density)


def _root_of_gamma(name: str, shape: Any, rate: Any) -> None:
    """A family whose square has the gamma distribution with these functions of its shapes."""

    def constant(*own: Array) -> Array:
        return _LOG_2 + shape(*own) * np.log(rate(*own)) - gammaln(shape(*own))

    Continuous(
        name,
        lambda z, *own: constant(*own) + xlogy(2 * shape(*own) - 1, z) - rate(*own) * z**2,
        through(
            GAMMA,
            lambda z, *own: rate(*own) * z**2,
            lambda y, *own: np.sqrt(y / rate(*own)),
            lambda *own: (shape(*own),),
        ),
        _POSITIVE,
    )


def _beta_prime(z: Array, a: Array, b: Array) -> Array:
    return xlogy(a - 1, z) - xlog1py(a + b, z) - betaln(a, b)


Continuous("gamma", lambda z, a: plain_log_gamma_density(a, z), GAMMA, _POSITIVE, gamma_pdf)
Continuous(
    "chi2",
    lambda z, df: plain_log_gamma_density(df / 2, z / 2) - _LOG_2,
    through(GAMMA, lambda z, df: z / 2, lambda y, df: 2 * y, lambda df: (df / 2,)),
    _POSITIVE,
    lambda z, df: gamma_pdf(z / 2, df / 2) / 2,
)
Continuous(
    "invgamma",
    lambda z, a: -(a + 1) * np.log(z) - gammaln(a) - 1 / z,
    through(GAMMA, _inverted, _inverted, _same, falling=True),
    _POSITIVE,
    is_open=True,
)
_root_of_gamma("chi", lambda df: df / 2, lambda df: 0.5)
_root_of_gamma("maxwell", lambda: 1.5, lambda: 0.5)
_root_of_gamma("nakagami", lambda nu: nu, lambda nu: nu)
Continuous(
    "beta",
    lambda z, a, b: xlogy(a - 1, z) + xlog1py(b - 1, -z) - betaln(a, b),
    tails.BETA,
    _UNIT,
    lambda z, a, b: beta_density(a, b, z),
)
Continuous(
    "betaprime",
    _beta_prime,
    through(LOG_ODDS, lambda z, a, b: np.log(z), lambda y, a, b: np.exp(y), _same),
    _POSITIVE,
    is_open=True,
)
Continuous(
    "f",
    lambda z, m, n: _beta_prime(z * m / n, m / 2, n / 2) + np.log(m / n),
    through(
        LOG_ODDS,
        lambda z, m, n: np.log(z * m / n),
        lambda y, m, n: np.exp(y) * n / m,
        lambda m, n: (m / 2, n / 2),
    ),
    _POSITIVE,
)
