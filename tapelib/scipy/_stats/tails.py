"""Distribution functions and quantiles. Most families are one of these after a change of variable.

Neither tail is computed as one less the other, which would lose its digits and those of its slope.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from tapelib.core.op import Array
from tapelib.scipy._declare import Function


class Tails(NamedTuple):
    """Each takes a variable or a probability, and then the shape parameters."""

    cdf: Function
    sf: Function
    logcdf: Function
    logsf: Function
    ppf: Function
    isf: Function


def through(
    base: Tails,
    forward: Function,
    back: Any = None,
    shapes: Callable[..., tuple[Array, ...]] = lambda *_: (),
    falling: bool = False,
) -> Tails:
    """Those of z, if `forward(z, ...)` has the `base` distribution with these `shapes(...)`."""
    if falling:
        base = Tails(base.sf, base.cdf, base.logsf, base.logcdf, base.isf, base.ppf)

    def tail(f: Function) -> Function:
        return lambda z, *own: f(forward(z, *own), *shapes(*own))

    def quantile(f: Function) -> Function:
        return lambda q, *own: back(f(q, *shapes(*own)), *own)

    return Tails(*map(tail, base[:4]), *map(quantile, base[4:]))


def _log_of(tail: Function, other: Function) -> Function:
    def logarithm(*args: Array) -> Array:
        share = tail(*args)
        return np.where(share < 0.5, np.log(share), np.log1p(-other(*args)))

    return logarithm


def with_logs(cdf: Function, sf: Function, ppf: Any = None, isf: Any = None) -> Tails:
    return Tails(cdf, sf, _log_of(cdf, sf), _log_of(sf, cdf), ppf, isf)


def _symmetric(cdf: Function, ppf: Function, logcdf: Function | None = None) -> Tails:
    below = logcdf or _log_of(cdf, lambda z: cdf(-z))
    return Tails(cdf, lambda z: cdf(-z), below, lambda z: below(-z), ppf, lambda q: -ppf(q))


def log_of_rest(log: Array) -> Array:
    """log(1 - p), from log(p)."""
    return np.where(log > -math.log(2), np.log(-np.expm1(log)), np.log1p(-np.exp(log)))


def _cauchy_ppf(q: Array) -> Array:
    outer = np.where(q < 0.5, -1 / np.tan(math.pi * q), 1 / np.tan(math.pi * (1 - q)))
    return np.where(abs(q - 0.5) < 0.25, np.tan(math.pi * (q - 0.5)), outer)


NORMAL = _symmetric(special.ndtr, special.ndtri, special.log_ndtr)
LOGISTIC = _symmetric(special.expit, special.logit, special.log_expit)
CAUCHY = _symmetric(lambda z: np.arctan2(1, -z) / math.pi, _cauchy_ppf)
LAPLACE = _symmetric(
    lambda z: np.where(z < 0, np.exp(z) / 2, 1 - np.exp(-z) / 2),
    lambda q: np.where(q < 0.5, np.log(2 * q), -np.log(2 * (1 - q))),
    lambda z: np.where(z < 0, z - math.log(2), np.log1p(-np.exp(-z) / 2)),
)
UNIFORM = Tails(
    lambda z: z, lambda z: 1 - z, np.log, lambda z: np.log1p(-z), lambda q: q, lambda q: 1 - q
)
EXPONENTIAL = Tails(
    lambda z: -np.expm1(-z),
    lambda z: np.exp(-z),
    lambda z: log_of_rest(-z),
    lambda z: -z,
    lambda q: -np.log1p(-q),
    lambda q: -np.log(q),
)
HALF_NORMAL = with_logs(
    lambda z: special.erf(z / math.sqrt(2)),
    lambda z: 2 * special.ndtr(-z),
    lambda q: math.sqrt(2) * special.erfinv(q),
    lambda q: -special.ndtri(q / 2),
)._replace(
    logsf=lambda z: np.where(
        z < 1, np.log1p(-special.erf(z / math.sqrt(2))), math.log(2) + special.log_ndtr(-z)
    )
)
HALF_CAUCHY = with_logs(
    lambda z: np.arctan(z) / (math.pi / 2),
    lambda z: np.arctan2(1, z) / (math.pi / 2),
    lambda q: np.tan(math.pi / 2 * q),
    lambda q: 1 / np.tan(math.pi / 2 * q),
)
GAMMA = with_logs(
    lambda z, a: special.gammainc(a, z),
    lambda z, a: special.gammaincc(a, z),
    lambda q, a: special.gammaincinv(a, q),
    lambda q, a: special.gammainccinv(a, q),
)
BETA = with_logs(
    lambda z, a, b: special.betainc(a, b, z),
    lambda z, a, b: special.betaincc(a, b, z),
    lambda q, a, b: special.betaincinv(a, b, q),
    lambda q, a, b: special.betainccinv(a, b, q),
)


def _odds_cdf(y: Array, a: Array, b: Array) -> Array:
    is_low, near = y < 0, special.expit(np.where(y < 0, y, -y))
    return np.where(is_low, special.betainc(a, b, near), special.betaincc(b, a, near))


def _odds_ppf(q: Array, a: Array, b: Array) -> Array:
    share, rest = special.betaincinv(a, b, q), special.betainccinv(b, a, q)
    return np.where(share < rest, special.logit(share), -special.logit(rest))


# The log-odds of a beta variable, which unlike that can come as near to 1 as to 0.
LOG_ODDS = with_logs(
    _odds_cdf, lambda y, a, b: _odds_cdf(-y, b, a), _odds_ppf, lambda q, a, b: -_odds_ppf(q, b, a)
)


def _normal_if_infinite(student: Function, normal: Function) -> Function:
    return lambda z, df: np.where(
        df == np.inf, normal(z), student(z, np.where(df == np.inf, 1, df))
    )


# The usual form, with the square of the variable, has no derivative at zero.
_FINITE = through(
    LOG_ODDS,
    lambda z, df: 2 * np.arcsinh(z / np.sqrt(df)),
    lambda y, df: np.sqrt(df) * np.sinh(y / 2),
    lambda df: (df / 2, df / 2),
)
STUDENT = Tails(*map(_normal_if_infinite, _FINITE, NORMAL))


def log_normal_mass(a: Array, b: Array) -> Array:
    """Of the standard normal distribution between two points."""
    low, high = special.log_ndtr(np.where(a > 0, -b, a)), special.log_ndtr(np.where(a > 0, -a, b))
    return high + log_of_rest(low - high)


def _truncated_logcdf(z: Array, a: Array, b: Array) -> Array:
    whole = log_normal_mass(a, b)
    below, above = log_normal_mass(a, z) - whole, log_normal_mass(z, b) - whole
    return np.where(below < above, below, log_of_rest(above))


def _truncated_ppf(q: Array, a: Array, b: Array) -> Array:
    whole = log_normal_mass(a, b)
    below = np.logaddexp(special.log_ndtr(a), np.log(q) + whole)
    above = np.logaddexp(special.log_ndtr(-b), np.log1p(-q) + whole)
    return np.where(below < above, special.ndtri_exp(below), -special.ndtri_exp(above))


TRUNCATED_NORMAL = Tails(
    lambda z, a, b: np.exp(_truncated_logcdf(z, a, b)),
    lambda z, a, b: np.exp(_truncated_logcdf(-z, -b, -a)),
    _truncated_logcdf,
    lambda z, a, b: _truncated_logcdf(-z, -b, -a),
    _truncated_ppf,
    lambda q, a, b: -_truncated_ppf(q, -b, -a),
)
