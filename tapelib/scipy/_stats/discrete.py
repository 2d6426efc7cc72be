"""The distributions of counts. Their tails are those of a gamma or beta variable at a parameter."""

import numpy as np
from scipy.special import betaln, gammaln, xlog1py, xlogy

from tapelib.core.op import Array
from tapelib.scipy._declare import Function
from tapelib.scipy._special.densities import beta_density
from tapelib.scipy._stats.continuous import gamma_pdf
from tapelib.scipy._stats.distribution import Discrete
from tapelib.scipy._stats.tails import BETA, EXPONENTIAL, GAMMA, through, with_logs


def _is_probability(p: Array) -> Array:
    return (p >= 0) & (p <= 1)


def _binomial(k: Array, n: Array, p: Array) -> Array:
    return xlogy(k, p) + xlog1py(n - k, -p) - betaln(k + 1, n - k + 1) - np.log1p(n)


def _by_trials(tail: Function) -> Function:
    return lambda k, n, p: tail(p, k + 1, n - k)


Discrete(
    "poisson",
    lambda k, mu: xlogy(k, mu) - mu - gammaln(k + 1),
    lambda k, mu: gamma_pdf(mu, k + 1),
    with_logs(lambda k, mu: GAMMA.sf(mu, k + 1), lambda k, mu: GAMMA.cdf(mu, k + 1)),
    valid=lambda mu: mu >= 0,
)
Discrete(
    "binom",
    _binomial,
    lambda k, n, p: beta_density(k + 1, n - k + 1, p) / (n + 1),
    with_logs(_by_trials(BETA.sf), _by_trials(BETA.cdf)),
    valid=lambda n, p: (n >= 0) & (n == np.floor(n)) & _is_probability(p),
    ends=lambda n, p: (0, n),
    counts=1,
)
Discrete(
    "bernoulli",
    lambda k, p: xlogy(k, p) + xlog1py(1 - k, -p),
    lambda k, p: np.where(k == 1, p, 1 - p),
    with_logs(lambda k, p: 1 - p, lambda k, p: p),
    valid=_is_probability,
    ends=(0, 1),
)
Discrete(
    "nbinom",
    lambda k, n, p: xlogy(n, p) + xlog1py(k, -p) - betaln(n, k + 1) - np.log(n + k),
    lambda k, n, p: beta_density(n, k + 1, p) * p / (n + k),
    with_logs(lambda k, n, p: BETA.cdf(p, n, k + 1), lambda k, n, p: BETA.sf(p, n, k + 1)),
    valid=lambda n, p: (n > 0) & (p > 0) & (p <= 1),
)
Discrete(
    "geom",
    lambda k, p: xlog1py(k - 1, -p) + np.log(p),
    lambda k, p: (1 - p) ** (k - 1) * p,
    through(EXPONENTIAL, lambda k, p: -k * np.log1p(-p)),
    valid=lambda p: (p > 0) & (p <= 1),
    ends=(1, np.inf),
)
