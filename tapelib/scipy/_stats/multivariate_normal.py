"""The multivariate normal density. Like SciPy, it reads the lower triangle of the covariance."""

import math
from typing import Any

import numpy as np
import scipy.stats

from tapelib.core.op import Array
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.declare import holds_tracked, unsupported
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.declare import constant_valued
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.ops.linalg import systems
from tapelib.ops.results.matrices import gufunc
from tapelib.scipy._declare import refusal
from tapelib.scipy._linalg.matrix_ops import solve_triangle
from tapelib.scipy._linalg.solvers import checked
from tapelib.scipy._stats.distribution import Distribution, Frozen, double
from tapelib.scipy._values import attributes

_FROZEN = type(scipy.stats.multivariate_normal())


def _has_full_rank(cov: Array) -> Array:
    """By SciPy's measure, below which it confines the distribution to a subspace."""
    values = np.linalg.eigvalsh(cov)
    return values[0] > 1e6 * np.finfo(float).eps * values[-1]


_full_rank = constant_valued(
    _has_full_rank, 1, result=gufunc("(n,n)->()", stacks=False), name="scipy.stats.has_full_rank"
)


def _parameters(mean: Any, cov: Any) -> tuple[Array, Array]:
    """The mean as a vector and the covariance as a matrix, from any form that SciPy takes."""
    if isinstance(cov, scipy.stats.Covariance):
        cov = cov.covariance
    cov = checked(double(1 if cov is None else cov), True)
    mean = np.zeros(len(cov) if cov.ndim == 2 else 1) if mean is None else double(mean)
    size = mean.size
    if size == 1:
        mean = shapes.reshape(mean, (1,))
    if cov.ndim < 2:
        cov = np.diag(cov) if cov.ndim else cov * np.eye(size)
    if mean.ndim != 1 or cov.shape != (size, size):
        raise InvalidValueError(
            f"A mean of shape {mean.shape} does not go with a covariance of shape {cov.shape}: "
            "they must be a vector and a square matrix of the same length."
        )
    return mean, cov


def _logpdf(x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Array:
    mean, cov = _parameters(mean, cov)
    if allow_singular and not _full_rank(cov):
        unsupported("a singular covariance")
    factor = systems.cholesky(cov)

    def whitened(rows: Array) -> Array:
        return solve_triangle(factor, rows.T, True, False, False).T

    return _log_density(x, mean, whitened, 2 * np.sum(np.log(np.diagonal(factor))))


def _log_density(x: Any, mean: Array, whitened: Any, log_determinant: Array) -> Array:
    x, size = double(x), mean.size
    if x.ndim == 1 and size == 1:
        x = shapes.reshape(x, (x.size, 1))
    deviations = x - mean
    squares = np.sum(whitened(shapes.reshape(deviations, (-1, size))) ** 2, 1)
    result = -(squares + log_determinant + size * math.log(2 * math.pi)) / 2
    return shapes.reshape(result, tuple(n for n in deviations.shape[:-1] if n != 1))[()]


def logpdf_of_frozen(frozen: Any, x: Any) -> Array:
    """For SciPy's own, which keeps the factors of the covariance as it was at the start."""
    mean, cov = attributes(frozen, "mean cov_object")
    if cov.rank < mean.size:
        raise refusal("multivariate_normal with a singular covariance")
    factor = cov.whiten(np.eye(mean.size))
    return _log_density(x, mean, lambda rows: rows @ factor, cov.log_pdet)


def _pdf(x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Array:
    return np.exp(_logpdf(x, mean, cov, allow_singular))


def _samples(draw: Draw) -> list[Sample]:
    return [
        call(draw(2, 1, 3), draw(3), draw.positive_definite(3, 3)),
        call(draw(2), draw(2), draw(2) + 3),
        call(draw(4), cov=draw() + 3, allow_singular=True),
    ]


class _Frozen(Frozen):
    def entropy(self) -> Array:
        mean, cov = _parameters(*self.args[:2])
        return mean.size / 2 - _logpdf(mean, mean, cov, self.args[2])

    def __getattr__(self, name: str) -> Any:
        is_scipys = name not in self._family._methods and not name.startswith("_")
        if is_scipys and holds_tracked(self.args) and hasattr(_FROZEN, name):
            raise refusal(f"multivariate_normal.{name}")
        return super().__getattr__(name)

    @property
    def mean(self) -> Array:
        return _parameters(*self.args[:2])[0]

    @mean.setter
    def mean(self, mean: Any) -> None:
        self.args = (mean, *self.args[1:])
        vars(self).pop("_original", None)


class MultivariateNormal(Distribution):
    def __init__(self) -> None:
        super().__init__("multivariate_normal")
        self.declare("logpdf", _logpdf, _samples)
        self.declare("pdf", _pdf, _samples)

    def __call__(
        self,
        mean: Any = None,
        cov: Any = 1,
        allow_singular: bool = False,
        seed: Any = None,
        **options: Any,
    ) -> Frozen:
        # SciPy factorises it now, and so sees no later write.
        cov = cov.copy() if isinstance(cov, Tensor | np.ndarray) else cov
        return _Frozen(self, (mean, cov, allow_singular), {}, seed=seed, **options)


MultivariateNormal()
