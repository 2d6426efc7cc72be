"""The distributions, by their densities at location 0 and scale 1."""

import math

import numpy as np

from tapelib.core.op import Array
from tapelib.scipy._special.densities import beta_density, gamma_density, plain_log_gamma_density
from tapelib.scipy._special.error_functions import log_ndtr, ndtr, ndtri
from tapelib.scipy._special.exponential import xlog1py, xlogy
from tapelib.scipy._special.gamma import betaln, gammaln, poch
from tapelib.scipy._stats.distribution import Continuous, Discrete
from tapelib.scipy._stats.multivariate_normal import MultivariateNormal


def _normal(z: Array) -> Array:
    return -(z**2) / 2 - math.log(2 * math.pi) / 2


norm = Continuous("norm", _normal)
norm.declare_standardised("cdf", lambda z, scale: ndtr(z))
norm.declare_standardised("sf", lambda z, scale: ndtr(-z))
norm.declare_standardised("logcdf", lambda z, scale: log_ndtr(z))
norm.declare_standardised("logsf", lambda z, scale: log_ndtr(-z))
norm.declare_quantile("ppf", ndtri)
norm.declare_quantile("isf", lambda q: -ndtri(q))

multivariate_normal = MultivariateNormal()


def _student(z: Array, df: Array) -> Array:
    # As a difference of two gammaln, the constant would lose its digits for large df.
    constant = np.log(poch(df / 2, 0.5)) - np.log(math.pi * df) / 2
    return np.where(df == np.inf, _normal(z), constant - (df + 1) / 2 * np.log1p(z**2 / df))


def _gamma_pdf(z: Array, a: Array) -> Array:
    return gamma_density(a, z, plain_log_gamma_density)


def _not_negative(z: Array) -> Array:
    return z >= 0


def _unit_interval(z: Array) -> Array:
    return (z >= 0) & (z <= 1)


t = Continuous("t", _student)
cauchy = Continuous("cauchy", lambda z: -2 * np.log(np.hypot(1, z)) - math.log(math.pi))
laplace = Continuous("laplace", lambda z: -abs(z) - math.log(2))
expon = Continuous("expon", lambda z: -z, support=_not_negative)
uniform = Continuous("uniform", lambda z: 0.0, support=_unit_interval)
gamma = Continuous("gamma", lambda z, a: plain_log_gamma_density(a, z), _gamma_pdf, _not_negative)
chi2 = Continuous(
    "chi2",
    lambda z, df: plain_log_gamma_density(df / 2, z / 2) - math.log(2),
    lambda z, df: _gamma_pdf(z / 2, df / 2) / 2,
    _not_negative,
)
beta = Continuous(
    "beta",
    lambda z, a, b: xlogy(a - 1, z) + xlog1py(b - 1, -z) - betaln(a, b),
    lambda z, a, b: beta_density(a, b, z),
    _unit_interval,
)
lognorm = Continuous(
    "lognorm", lambda z, s: _normal(np.log(z) / s) - np.log(s * z), support=lambda z: z > 0
)

poisson = Discrete(
    "poisson",
    lambda k, mu: xlogy(k, mu) - mu - gammaln(k + 1),
    lambda k, mu: _gamma_pdf(mu, k + 1),
    valid=lambda mu: mu >= 0,
    largest=lambda mu: np.inf,
)
binom = Discrete(
    "binom",
    lambda k, n, p: xlogy(k, p) + xlog1py(n - k, -p) - betaln(k + 1, n - k + 1) - np.log1p(n),
    lambda k, n, p: beta_density(k + 1, n - k + 1, p) / (n + 1),
    valid=lambda n, p: (n >= 0) & (n == np.floor(n)) & (p >= 0) & (p <= 1),
    largest=lambda n, p: n,
)
