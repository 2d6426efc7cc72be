"""Distances between all pairs of points. A metric takes its vectors along the last axis."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial import distance

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.errors import InvalidValueError
from tapelib.following.calls import run_followed
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.scipy import special
from tapelib.scipy._declare import stock
from tapelib.scipy._values import double, require


def _total(terms: Array, w: Any) -> Array:
    return np.sum(terms if w is None else terms * double(w), -1)


def minkowski(u: Array, v: Array, p: Any = 2, w: Any = None) -> Array:
    if p == np.inf:
        return np.max(abs(u - v) if w is None else abs(u - v) * (double(w) > 0), -1)
    if p == 2 and w is None:
        return np.linalg.norm(u - v, axis=-1)
    return _total(abs(u - v) ** p, w) ** (1 / p)


def _cosine(u: Array, v: Array, w: Any = None) -> Array:
    return 1 - _total(u * v, w) / np.sqrt(_total(u * u, w) * _total(v * v, w))


def _correlation(u: Array, v: Array, w: Any = None) -> Array:
    u, v = (x - (_total(x, w) / _total(0 * x + 1, w))[..., None] for x in (u, v))
    return _cosine(u, v, w)


def _canberra(u: Array, v: Array, w: Any = None) -> Array:
    sizes = abs(u) + abs(v)
    return _total(abs(u - v) / np.where(sizes == 0, 1, sizes), w)


def _jensen_shannon(u: Array, v: Array) -> Array:
    u, v = (x / np.sum(x, -1, keepdims=True) for x in (u, v))
    return np.sqrt(
        np.sum(special.rel_entr(u, (u + v) / 2) + special.rel_entr(v, (u + v) / 2), -1) / 2
    )


_METRICS: dict[str, Callable[..., Array]] = {
    "braycurtis": lambda u, v, w=None: _total(abs(u - v), w) / _total(abs(u + v), w),
    "canberra": _canberra,
    "chebyshev": functools.partial(minkowski, p=np.inf),
    "cityblock": lambda u, v, w=None: _total(abs(u - v), w),
    "correlation": _correlation,
    "cosine": _cosine,
    "euclidean": minkowski,
    "jensenshannon": _jensen_shannon,
    "mahalanobis": lambda u, v, VI: np.sqrt(np.sum((u - v) @ double(VI) * (u - v), -1)),
    "minkowski": minkowski,
    "seuclidean": lambda u, v, V: np.sqrt(np.sum((u - v) ** 2 / double(V), -1)),
    "sqeuclidean": lambda u, v, w=None: _total((u - v) ** 2, w),
}


def _metric(metric: Any, options: dict[str, Any], *sets: Array) -> Callable[[Array, Array], Array]:
    if any(x.ndim != 2 or x.shape[1] != sets[0].shape[1] for x in sets):
        raise InvalidValueError("The points must be the rows of matrices, all of one length.")
    if options.pop("out", None) is not None:
        unsupported("out")
    if callable(metric) and getattr(distance, getattr(metric, "__name__", ""), None) is not metric:

        def each(u: Array, v: Array) -> Array:
            u, v = (x.reshape(-1, x.shape[-1]) for x in np.broadcast_arrays(u, v))
            found = [run_followed(metric, *pair, **options) for pair in zip(u, v, strict=True)]
            return double(found)

        return each
    name = getattr(metric, "__name__", metric).lower()
    if name not in _METRICS:
        unsupported(f"the metric {name!r}")
    if name == "seuclidean" and options.get("V") is None:
        options["V"] = np.var(np.concatenate(sets), 0, ddof=1)
    if name == "mahalanobis" and options.get("VI") is None:
        options["VI"] = np.linalg.inv(np.atleast_2d(np.cov(np.concatenate(sets).T)))
    return functools.partial(_METRICS[name], **options)


@stock(distance.cdist)
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", **options: Any) -> Array:
    a, b = double(XA), double(XB)
    return _metric(metric, options, a, b)(a[:, None], b).reshape(len(a), len(b))


@stock(distance.pdist)
def pdist(X: Any, metric: Any = "euclidean", **options: Any) -> Array:
    x = double(X)
    measure, (first, second) = _metric(metric, options, x), np.triu_indices(len(x), 1)
    return measure(x[first], x[second])


@stock(distance.squareform)
def squareform(X: Any, force: str = "no", checks: bool = True) -> Array:
    x = as_array(X)
    if x.ndim == 1 and force.lower() != "tovector":
        places = distance.squareform(np.arange(1, len(x) + 1))
        return np.concatenate([np.zeros(1, x.dtype), x])[places]
    if force.lower() == "tomatrix" or x.shape != (math.isqrt(x.size),) * 2:
        raise InvalidValueError(f"squareform cannot take the shape {x.shape} with force={force!r}.")
    if checks:
        require(x == x.T, "Distance matrix 'X' must be symmetric.")
        require(np.diagonal(x) == 0, "Distance matrix 'X' diagonal must be zero.")
    return x[np.triu_indices(len(x), 1)]
