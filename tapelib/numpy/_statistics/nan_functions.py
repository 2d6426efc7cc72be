"""Reductions that leave out NaNs. An entry that is left out gets a derivative of zero."""

from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array, is_inexact
from tapelib.core.overrides import FUNCTIONS
from tapelib.errors import InvalidTypeError
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.numpy._dispatch.declare import UNSET, composite
from tapelib.numpy._statistics import reductions
from tapelib.numpy._statistics.reductions import masked_samples, running_samples, spread_samples
from tapelib.ops.arrays.euclidean import root_of_squares
from tapelib.ops.declaring.table import Samples, call


def with_gaps(samples: Samples) -> Samples:
    """The samples, and one with a NaN."""
    return lambda draw: [*samples(draw), call([[draw(), np.nan], [draw(), draw()]], 1)]


def _nans_as(a: Any, neutral: float) -> Array:
    a = as_array(a)
    return np.where(np.isnan(a), neutral, a) if is_inexact(a) else a


def _declare_total(function: Any, of_all: Any, neutral: int, samples: Samples) -> None:
    @composite(function, samples=with_gaps(samples))
    def total(a: Any, *args: Any, **options: Any) -> Array:
        return FUNCTIONS[of_all](_nans_as(a, neutral), *args, **options)


_declare_total(np.nansum, np.sum, 0, masked_samples)
_declare_total(np.nanprod, np.prod, 1, masked_samples)
_declare_total(np.nancumsum, np.cumsum, 0, running_samples)
_declare_total(np.nancumprod, np.cumprod, 1, running_samples)


def _numbers(a: Array, where: Any) -> Array:
    """Which entries take part."""
    present = ~np.isnan(a)
    return present if where is True else present & np.broadcast_to(as_array(where), a.shape)


def extreme_of_numbers(
    ufunc: np.ufunc, a: Array, axis: Any, keepdims: Any, initial: Any, where: Any
) -> Array:
    """`ufunc.reduce` for `np.fmax` or `np.fmin`."""
    extreme, loser = (reductions.max, -np.inf) if ufunc is np.fmax else (reductions.min, np.inf)
    start = None if initial is None else _nans_as(initial, loser)
    result = extreme(_nans_as(a, loser), axis, None, keepdims, start, where)
    if not is_inexact(a):
        return result
    empty = reductions.sum(_numbers(a, where), axis, keepdims=keepdims) == 0
    if initial is not None:
        empty = empty & np.isnan(initial)
    return np.where(empty, np.nan, result)[()]


def _declare_extreme(function: Any, ufunc: np.ufunc) -> None:
    @composite(function, samples=with_gaps(masked_samples))
    def extreme(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = None,
        where: Any = True,
    ) -> Array:
        result = extreme_of_numbers(ufunc, as_array(a), axis, keepdims, initial, where)
        complain_if(np.isnan(result), RuntimeWarning, "All-NaN slice encountered")
        return result


_declare_extreme(np.nanmax, np.fmax)
_declare_extreme(np.nanmin, np.fmin)


def _check_dtypes(a: Array, dtype: Any, out: Any) -> None:
    dtypes = [dtype, None if out is None else out.dtype]
    if is_inexact(a) and any(np.dtype(d).kind not in "fc" for d in dtypes if d is not None):
        raise InvalidTypeError("The result may be NaN: `dtype` and `out` must be float or complex.")


@composite(np.nanmean, samples=with_gaps(reductions.reduction_samples))
def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **options: Any
) -> Array:
    a = as_array(a)
    _check_dtypes(a, dtype, out)
    numbers = _numbers(a, options.pop("where", True))
    complain_if(reductions.sum(numbers, axis) == 0, RuntimeWarning, "Mean of empty slice")
    with np.errstate(invalid="ignore"):
        return reductions.mean(a, axis, dtype, None, *args, where=numbers, **options)


@composite(np.nanvar, samples=with_gaps(spread_samples))
def nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = UNSET,
) -> Array:
    a, ddof = as_array(a), reductions.lost_freedom(ddof, correction)
    _check_dtypes(a, dtype, out)
    numbers = _numbers(a, where)
    too_few = reductions.sum(numbers, axis, keepdims=keepdims) <= ddof
    complain_if(too_few, RuntimeWarning, "Degrees of freedom <= 0 for slice.")
    with np.errstate(invalid="ignore", divide="ignore"):
        variance = reductions.var(a, axis, dtype, None, ddof, keepdims, where=numbers, mean=mean)
    return np.where(too_few, np.nan, variance)[()]


@composite(np.nanstd, samples=with_gaps(spread_samples))
def nanstd(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **options: Any
) -> Array:
    return root_of_squares(nanvar(a, axis, dtype, out, *args, **options))
