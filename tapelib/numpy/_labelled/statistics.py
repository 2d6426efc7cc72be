"""The statistics of pandas, which skip what is missing and divide a variance by n - 1."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.op import Array

# statistic(x, missing, axis, **options)
Statistic = Callable[..., Array]


def _count(x: Array, missing: Array, axis: Any) -> Array:
    return np.sum(~missing, axis)


def _per_element(total: Array, count: Array) -> Array:
    """NaN, without a warning, where there are too few."""
    return np.where(count > 0, total / np.maximum(count, 1).astype(_real(total)), np.nan)[()]


def _real(x: Array) -> np.dtype[Any]:
    return np.finfo(np.result_type(x.dtype, 1.0)).dtype


def _filled(x: Array, missing: Array, value: Any) -> Array:
    return np.where(missing, value, x) if x.dtype.kind in "fc" else x


def _mean(x: Array, missing: Array, axis: Any) -> Array:
    return _per_element(np.sum(_filled(x, missing, 0), axis), _count(x, missing, axis))


def _var(x: Array, missing: Array, axis: Any, ddof: int = 1) -> Array:
    mean = _mean(x, missing, axis)
    deviations = np.where(missing, 0, x - (mean if axis is None else np.expand_dims(mean, axis)))
    squares = np.real(deviations * np.conj(deviations))
    return _per_element(np.sum(squares, axis), _count(x, missing, axis) - ddof)


def _std(x: Array, missing: Array, axis: Any, ddof: int = 1) -> Array:
    return np.sqrt(_var(x, missing, axis, ddof))


def _reduction(function: Any, neutral: Any) -> Statistic:
    return lambda x, missing, axis: function(_filled(x, missing, neutral), axis)


def _extreme(function: Any, neutral: float) -> Statistic:
    def extreme(x: Array, missing: Array, axis: Any) -> Array:
        found = function(_filled(x, missing, neutral), axis)
        return _filled(found, np.all(missing, axis), np.nan)[()]

    return extreme


def _running(function: Any, neutral: Any) -> Statistic:
    return lambda x, missing, axis: _filled(
        function(_filled(x, missing, neutral), axis or 0), missing, np.nan
    )


def _median(x: Array, missing: Array, axis: Any) -> Array:
    return np.where(np.any(np.isnan(x) & ~missing, axis), np.nan, np.nanmedian(x, axis))[()]


REDUCTIONS: dict[str, Statistic] = {
    "all": _reduction(np.all, 1),
    "any": _reduction(np.any, 0),
    "argmax": _reduction(np.argmax, -np.inf),
    "argmin": _reduction(np.argmin, np.inf),
    "count": _count,
    "max": _extreme(np.max, -np.inf),
    "mean": _mean,
    "median": _median,
    "min": _extreme(np.min, np.inf),
    "prod": _reduction(np.prod, 1),
    "std": _std,
    "sum": _reduction(np.sum, 0),
    "var": _var,
}
RUNNING: dict[str, Statistic] = {
    "cummax": _running(np.maximum.accumulate, -np.inf),
    "cummin": _running(np.minimum.accumulate, np.inf),
    "cumprod": _running(np.cumprod, 1),
    "cumsum": _running(np.cumsum, 0),
}
