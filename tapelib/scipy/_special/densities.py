"""The densities of the gamma and beta distributions, which are the slopes of their integrals."""

import math

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.declaring.declare import OpFunction
from tapelib.ops.declaring.rules import Formula
from tapelib.ops.declaring.table import POSITIVE
from tapelib.ops.declaring.zero_wins import over, times
from tapelib.scipy._special.exponential import PROBABILITIES, xlog1py, xlogy
from tapelib.scipy._special.gamma import betaln, digamma, digamma_step, gammaln
from tapelib.scipy._special.ufuncs import op

# From this shape on, two terms of Stirling's series give every digit.
_LARGE = 1e3


def _in_double(kernel: Formula) -> Formula:
    def widened(*operands: Array) -> Array:
        with np.errstate(all="ignore"):
            result = kernel(*(operand * np.float64(1) for operand in operands))
            return result.astype(np.result_type(*operands, 1.0))[()]

    return widened


def plain_log_gamma_density(a: Array, x: Array) -> Array:
    """As `scipy.stats` has it. Near the peak its terms cancel, and lose a log(a) eps."""
    return xlogy(a - 1, x) - x - gammaln(a)


def _log_gamma_density(a: Array, x: Array) -> Array:
    # With Stirling's series for gammaln, the large terms cancel on paper.
    excess = (x - a) / a
    rest = np.log(a / (2 * math.pi)) / 2 - (1 / 12 - 1 / (360 * a * a)) / a
    near_peak = a * (np.log1p(excess) - excess) - np.log(x) + rest
    return np.where((a > _LARGE) & (abs(excess) < 0.5), near_peak, plain_log_gamma_density(a, x))


def _log_beta_density(a: Array, b: Array, x: Array) -> Array:
    n = a + b
    of_gammas = _log_gamma_density(a, n * x) + _log_gamma_density(b, n * (1 - x))
    plain = xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b)
    return np.where(n > _LARGE, of_gammas - _log_gamma_density(n, n) + np.log(n), plain)


log_gamma_density: OpFunction = op(
    "log_gamma_density",
    _in_double(_log_gamma_density),
    lambda x, y: np.log(y) - digamma(x),
    lambda x, y: over(x - y - 1, y),
    domain=POSITIVE,
)
log_beta_density: OpFunction = op(
    "log_beta_density",
    _in_double(_log_beta_density),
    lambda x, y, z: np.log(z) + digamma_step(x, y),
    lambda x, y, z: np.log1p(-z) + digamma_step(y, x),
    lambda x, y, z: over(x - 1, z) - over(y - 1, 1 - z),
    domain=(POSITIVE, POSITIVE, PROBABILITIES),
)


def gamma_density(a: Array, x: Array, logarithm: Formula = log_gamma_density) -> Array:
    inside = np.exp(logarithm(a, x))
    # Through the logarithm, x e^-x would be flat at 0.
    at_zero = times(x ** (a - 1), np.exp(-x - gammaln(a)))
    return np.where(x == 0, at_zero, np.where(x == np.inf, 0, inside))


def beta_density(a: Array, b: Array, x: Array) -> Array:
    inside = np.exp(log_beta_density(a, b, x))
    at_end = times(x ** (a - 1) * (1 - x) ** (b - 1), np.exp(-betaln(a, b)))
    return np.where((x == 0) | (x == 1), at_end, inside)
