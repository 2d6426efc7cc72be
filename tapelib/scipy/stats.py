"""A drop-in for `scipy.stats`. `__all__` lists the distributions whose densities take tensors."""

import scipy.stats as _original

from tapelib.scipy import _declare
from tapelib.scipy._stats.families import (
    beta,
    binom,
    cauchy,
    chi2,
    expon,
    gamma,
    laplace,
    lognorm,
    multivariate_normal,
    norm,
    poisson,
    t,
    uniform,
)

__all__ = [
    "beta",
    "binom",
    "cauchy",
    "chi2",
    "expon",
    "gamma",
    "laplace",
    "lognorm",
    "multivariate_normal",
    "norm",
    "poisson",
    "t",
    "uniform",
]
__getattr__ = _declare.passing_through(_original, __name__)
