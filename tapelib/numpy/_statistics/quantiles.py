"""Medians and quantiles. As in `max`, equal entries share their derivative evenly."""

from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.opaque import is_python_number
from tapelib.core.operands import PYTHON_SCALARS, as_array, as_tensor, is_inexact, is_opaque
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import as_floats, flattened, in_dtype
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.numpy._dispatch.declare import axes_of, composite, on_values
from tapelib.numpy._statistics.averages import aligned_weights
from tapelib.numpy._statistics.nan_functions import with_gaps
from tapelib.numpy._statistics.reductions import reduction_samples
from tapelib.numpy._statistics.sorting import gather
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.reductions import as_rows
from tapelib.ops.declaring.declare import OpFunction, general, linear
from tapelib.ops.declaring.table import Domain, Draw, Sample, Samples, call
from tapelib.ops.declaring.zero_wins import times
from tapelib.ops.results.matrices import like_first

# Hyndman and Fan's alpha and beta, for the methods that are continuous in the level.
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


def _mean_of_runs(x: Array, opens_run: Array) -> Array:
    starts = np.flatnonzero(opens_run)
    if len(starts) == x.size:
        return x
    lengths = np.diff(starts, append=x.size)
    means = np.add.reduceat(x.ravel(), starts) / lengths
    return np.repeat(means.astype(x.dtype), lengths).reshape(x.shape)


_even_out: OpFunction = linear(
    "mean_of_runs",
    _mean_of_runs,
    "x, opens_run",
    transpose=(lambda g, opens_run: _even_out(g, opens_run), None),
    result=like_first("(n),(n)->(n)"),
    samples=lambda draw: [call(draw(2, 3), np.array([[True, False, True], [True, False, False]]))],
)


def _shared_within_ties(derivative: Array, x: Array) -> Array:
    first = np.ones((*x.shape[:-1], 1), bool)
    return _even_out(derivative, shapes.concatenate([first, x[..., 1:] != x[..., :-1]], x.ndim - 1))


# The identity on sorted rows, except that equal neighbours pool their derivatives.
_share_ties = general(
    "share_ties",
    lambda x: x,
    "x",
    vjp=_shared_within_ties,
    jvp=_shared_within_ties,
    result=like_first("(n)->(n)"),
    samples=lambda draw: [call(draw(2, 3))],
)


class _Ranking:
    """The entries of each reduction in ascending order, as rows with their NaNs last."""

    def __init__(self, a: Array, axis: Any, skip_nans: bool) -> None:
        self.shape, self.axes, self.skip_nans = a.shape, axes_of(axis, a.ndim), skip_nans
        rows = as_rows(a, self.axes)
        self.last = rows.ndim - 1
        self.order = np.argsort(rows)
        self.rows = _share_ties(gather(rows, self.order, self.last))
        # How many entries of each row take part. An all-NaN row gives its first NaN.
        self.count = np.intp(rows.shape[-1])
        if skip_nans:
            count = np.sum(~np.isnan(rows), -1, keepdims=True)
            complain_if(count == 0, RuntimeWarning, "All-NaN slice encountered")
            self.count = np.maximum(count, 1)

    def at(self, ranks: Array) -> Array:
        ranks = np.clip(in_dtype(ranks, np.intp), 0, self.count - 1)
        return gather(self.rows, ranks, self.last)

    def result(self, columns: Array, leading: tuple[int, ...], keepdims: Any) -> Array:
        """Turn one column for each level into NumPy's result, which has the levels first."""
        if not self.skip_nans and is_inexact(self.rows):
            largest = self.rows[..., -1:]
            columns = np.where(np.isnan(largest), largest, columns)
        kept = shapes.kept_shape(self.shape, self.axes) if keepdims else columns.shape[:-1]
        result = shapes.reshape(np.moveaxis(columns, -1, 0), leading + kept)
        return shapes.copy(result, "C") if result.ndim else result[()]


def _declare_median(function: Any, samples: Samples, skip_nans: bool) -> None:
    @composite(function, samples=samples, asks_layout=True)
    def median(
        a: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        keepdims: Any = False,
    ) -> Array:
        # `overwrite_input` permits a change to `a`, and obliges to none.
        a = as_array(a)
        if not a.size:
            return np.nanmean(a, axis, keepdims=keepdims)
        ranking = _Ranking(as_floats(a), axis, skip_nans)
        low, high = ranking.at((ranking.count - 1) // 2), ranking.at(ranking.count // 2)
        # A single middle entry is not added to itself, which could overflow.
        single = ranking.count % 2 == 1
        middle = np.where(single, low, (low + np.where(single, 0, high)) / 2)
        return ranking.result(middle, (), keepdims)


_declare_median(np.median, reduction_samples, skip_nans=False)
_declare_median(np.nanmedian, with_gaps(reduction_samples), skip_nans=True)


def _position(method: str, count: Array, levels: Array) -> Array:
    """Where the quantiles lie among the sorted entries, counted from 0."""
    if method in _ROUNDINGS:
        return _ROUNDINGS[method]((count - 1) * levels)
    if method == "linear":
        return (count - 1) * levels
    if method == "midpoint":
        return (_position("lower", count, levels) + _position("higher", count, levels)) / 2
    if method == "inverted_cdf":
        return np.ceil(count * levels - 1)
    if method == "averaged_inverted_cdf":
        return (np.ceil(count * levels - 1) + np.floor(count * levels - 1) + 1) / 2
    if method == "closest_observation":
        return np.rint(count * levels) - 1
    alpha, beta = _PLOTTING_POSITIONS[method]
    return count * levels + (alpha + levels * (1 - alpha - beta)) - 1


def _interpolated(ranking: _Ranking, method: str, levels: Array, dtype: Any) -> Array:
    count = in_dtype(ranking.count, levels.dtype)
    position = _position(method, count, levels)
    if method in (*_ROUNDINGS, "inverted_cdf", "closest_observation"):
        return ranking.at(position)
    # The level 1 belongs to the last gap, so that it has that gap's slope.
    below = np.maximum(np.minimum(np.floor(shapes.stop_gradient(position)), count - 2), 0)
    # `clip` would halve the slope in the level wherever that falls on an entry.
    fraction = position - below
    fraction = np.where(fraction < 0, 0, np.where(fraction > 1, 1, fraction))
    rank = in_dtype(below, np.intp)
    low, high = as_floats(ranking.at(rank)), as_floats(ranking.at(rank + 1))
    # Measuring from the nearer entry makes the result exact at both.
    upper = fraction >= 0.5
    offset = in_dtype(np.where(upper, fraction - 1, fraction), dtype)
    with np.errstate(invalid="ignore"):
        return in_dtype(np.where(upper, high, low) + times(high - low, offset), dtype)


def _weighted(ranking: _Ranking, method: str, levels: Array, weights: Array) -> Array:
    """The quantiles are entries, and NumPy tells which by taking the quantiles of the ranks."""
    weights = as_rows(np.broadcast_to(weights, ranking.shape), ranking.axes)
    weights = gather(shapes.stop_gradient(weights), ranking.order, ranking.last)
    if ranking.skip_nans:
        missing = np.isnan(ranking.rows)
        weights = np.where(missing, missing[..., :1], weights)
    ranks = np.broadcast_to(np.arange(weights.shape[-1]), weights.shape)
    chosen = on_values(np.quantile, (ranks, levels, -1), {"method": method, "weights": weights})
    return ranking.at(np.moveaxis(chosen, 0, -1))


def _declare_quantile(function: Any, whole: int, skip_nans: bool) -> None:
    """`whole` is the level of the maximum: 1 or 100."""
    inner = Domain(0.4 * whole, 0.45 * whole)

    def samples(draw: Draw) -> list[Sample]:
        return [
            call(draw(5), 0.3 * whole),
            call(draw(2, 4), draw(2, domain=inner), 1, keepdims=True),
            call(draw(2, 2, 2), [0, 0.7 * whole], (0, 2), method="hazen"),
            call(draw(3, 2), whole / 2, 0, method="inverted_cdf", weights=[[1, 4]] * 3),
        ]

    @composite(
        function, samples=samples, real_only=True, asks_layout="always" if skip_nans else True
    )
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: Any = False,
        *,
        weights: Any = None,
    ) -> Array:
        # A traced level can index a Tensor only.
        a, given = as_tensor(a) if is_opaque(q) else as_array(a), as_array(q)
        # NumPy's rules for the dtype differ by method and version. It also checks the method.
        trial: Any = np.zeros((1,) * given.ndim, given.dtype)
        if is_python_number(getattr(q, "_value", None)):
            trial = trial.item()
        trial = q if type(q) in PYTHON_SCALARS else trial
        dtype = function(np.zeros(1, a.dtype), trial, method=method).dtype
        levels = flattened(given) / whole
        outside = ~((levels >= 0) & (levels <= 1))
        complain_if(outside, InvalidValueError, f"q must be in the range [0, {whole}].")
        if skip_nans and not a.size:
            return np.nanmean(a, axis, keepdims=keepdims)
        ranking = _Ranking(a, axis, skip_nans)
        if weights is None:
            columns = _interpolated(ranking, method, levels, dtype)
        else:
            columns = _weighted(ranking, method, levels, aligned_weights(weights, a, axis))
        return ranking.result(columns, given.shape, keepdims)


_declare_quantile(np.quantile, 1, skip_nans=False)
_declare_quantile(np.percentile, 100, skip_nans=False)
_declare_quantile(np.nanquantile, 1, skip_nans=True)
_declare_quantile(np.nanpercentile, 100, skip_nans=True)
