"""Sums, means, products, extremes and spreads, and running sums and products."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import INEXACT, as_array, is_inexact
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import flattened, in_dtype
from tapelib.numpy._dispatch.declare import UNSET, axes_of, composite, unsupported
from tapelib.ops.arrays import cumulative, reductions, shapes
from tapelib.ops.arrays.casting import astype
from tapelib.ops.arrays.euclidean import root_of_squares
from tapelib.ops.declaring.declare import OpFunction
from tapelib.ops.declaring.table import Draw, Sample, call


def reduction_samples(draw: Draw) -> list[Sample]:
    return [
        call(draw(2, 3)),
        call(draw(2, 3, 2), axis=(0, -1)),
        call(draw(3, 4), 1, keepdims=True),
        call(draw()),
    ]


def masked_samples(draw: Draw) -> list[Sample]:
    return [*reduction_samples(draw), call(draw(2, 3), 1, initial=0.1, where=draw.mask(3))]


def _reduce(op: OpFunction, a: Array, axis: Any, keepdims: Any) -> Array:
    # NumPy lets a scalar be reduced along the axis that it would have as a vector.
    ndim = a.ndim
    axes = axes_of(axis, ndim) if ndim or axis not in (0, -1) else ()
    result = op(a, axes)
    return shapes.reshape(result, shapes.kept_shape(a.shape, axes)) if keepdims and axes else result


def _selected(a: Array, where: Any, neutral: Any) -> Array:
    return a if where is True else np.where(np.broadcast_to(where, a.shape), a, neutral)


def _total_samples(draw: Draw) -> list[Sample]:
    return [*masked_samples(draw), call(draw(7)), call(draw(0, 2), axis=0)]


def _declare_total(function: Any, op: OpFunction, join: Any, neutral: bool) -> Callable[..., Array]:
    @composite(function, samples=_total_samples)
    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = None,
        where: Any = True,
    ) -> Array:
        if dtype is initial is None and where is True:
            return _reduce(op, as_array(a), axis, keepdims)
        a = in_dtype(as_array(a), dtype)
        result = _reduce(op, _selected(a, where, neutral), axis, keepdims)
        if initial is not None:
            result = join(result, in_dtype(as_array(initial), result.dtype))
        return in_dtype(result, dtype)

    return total


sum = _declare_total(np.sum, reductions.sum_over, operator.add, False)
prod = _declare_total(np.prod, reductions.prod_over, operator.mul, True)


def _declare_extreme(op: OpFunction, *functions: Any) -> Callable[..., Array]:
    @composite(*functions, samples=masked_samples)
    def extreme(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = None,
        where: Any = True,
    ) -> Array:
        a = as_array(a)
        if initial is None:
            if where is not True:
                raise InvalidValueError(
                    "To use a `where` mask with max or min, give `initial` too."
                )
            return _reduce(op, a, axis, keepdims)
        # As one more element of each reduction, `initial` shares in a tie like any other.
        axes = axes_of(axis, a.ndim)
        initial = in_dtype(as_array(initial), a.dtype)
        rows = reductions.as_rows(_selected(a, where, initial), axes)
        extra = np.broadcast_to(initial, (*rows.shape[:-1], 1))
        result = op(np.concatenate([rows, extra], -1), (rows.ndim - 1,))
        return shapes.reshape(result, shapes.kept_shape(a.shape, axes)) if keepdims else result

    return extreme


max = _declare_extreme(reductions.max_over, np.max, np.amax)
min = _declare_extreme(reductions.min_over, np.min, np.amin)

if hasattr(np, "minmax"):

    @composite(np.minmax, samples=masked_samples)
    def minmax(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = None,
        where: Any = True,
    ) -> tuple[Array, Array]:
        a = as_array(a)
        for_min, for_max = initial if type(initial) is tuple else (initial, initial)
        smallest = min(a, axis, None, keepdims, for_min, where)
        return smallest, max(a, axis, None, keepdims, for_max, where)


@composite(np.ptp, samples=reduction_samples)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Array:
    a = as_array(a)
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


def _count(a: Array, axis: Any, keepdims: Any, where: Any) -> Array:
    """How many elements each reduction takes in, in a form that leaves float32 as it is."""
    if where is True:
        return math.prod([a.shape[axis] for axis in axes_of(axis, a.ndim)])
    count = np.sum(np.broadcast_to(where, a.shape), axis, keepdims=keepdims)
    return astype(count, np.finfo(a.dtype).dtype)


def _for_averaging(a: Array, dtype: Any) -> tuple[Array, Any]:
    """`a` in the dtype to add it up in, and the dtype of the result."""
    if dtype is None:
        dtype = a.dtype if a.dtype.kind in INEXACT else np.float64
    return in_dtype(a, np.promote_types(dtype, np.float32)), dtype


@composite(
    np.mean,
    samples=lambda draw: [
        *reduction_samples(draw),
        call(draw(2, 3), 1, where=np.array([True, False, True])),
    ],
)
def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Array:
    a, dtype = _for_averaging(as_array(a), dtype)
    total = _reduce(reductions.sum_over, _selected(a, where, False), axis, keepdims)
    return in_dtype(total / _count(a, axis, keepdims, where), dtype)


def squared_modulus(x: Array) -> Array:
    """`abs(x) ** 2`, without the corner that `abs` has at zero."""
    return x.real**2 + x.imag**2 if x.dtype.kind == "c" else x**2


def spread_samples(draw: Draw) -> list[Sample]:
    return [
        *reduction_samples(draw)[:3],
        call(draw(2, 4), 1, ddof=1, where=np.array([True, False, True, True])),
        call(draw(2, 4), 1, mean=draw(2, 1), correction=1),
    ]


def lost_freedom(ddof: Any, correction: Any) -> Any:
    """The one of these two synonyms that was given."""
    if correction is UNSET:
        return ddof
    if ddof != 0:
        raise InvalidValueError("ddof and correction can't be provided simultaneously.")
    return correction


@composite(np.var, samples=spread_samples)
def var(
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
    if dtype is not None and np.dtype(dtype).kind not in "fc":
        unsupported(f"dtype={np.dtype(dtype)}")
    ddof = lost_freedom(ddof, correction)
    a, dtype = _for_averaging(as_array(a), dtype)
    centre = np.mean(a, axis, keepdims=True, where=where) if mean is None else as_array(mean)
    total = sum(squared_modulus(a - centre), axis, keepdims=keepdims, where=where)
    freedom = np.maximum(_count(a, axis, keepdims, where) - ddof, 0)
    return in_dtype(total / in_dtype(freedom, total.dtype), np.finfo(dtype).dtype)


@composite(np.std, samples=spread_samples)
def std(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **options: Any
) -> Array:
    return root_of_squares(var(a, axis, dtype, None, *args, **options))


def running_samples(draw: Draw) -> list[Sample]:
    return [call(draw(2, 3)), call(draw(2, 3), -1), call(draw(3, 2), 0), call(draw(0, 2), 0)]


def _running(ufunc: np.ufunc, a: Any, axis: Any, dtype: Any) -> Array:
    a = in_dtype(as_array(a), dtype)
    if axis is None or not a.ndim:
        a, axis = flattened(a), axis or 0
    if not is_inexact(a):
        # Small integers are widened, unless a dtype was asked for.
        a = in_dtype(a, ufunc.reduce(np.ones(1, a.dtype)).dtype)
    return in_dtype(cumulative.accumulate(ufunc, a, *axes_of(axis, a.ndim)), dtype)


@composite(np.cumsum, samples=running_samples)
def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Array:
    return _running(np.add, a, axis, dtype)


@composite(np.cumprod, samples=running_samples)
def cumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Array:
    return _running(np.multiply, a, axis, dtype)


def _declare_cumulative(function: Any, ufunc: np.ufunc) -> None:
    @composite(
        function,
        samples=lambda draw: [call(draw(3)), call(draw(2, 3), axis=-1, include_initial=True)],
    )
    def cumulative(
        x: Any,
        /,
        *,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        include_initial: bool = False,
    ) -> Array:
        x = as_array(x)
        if axis is None and x.ndim > 1:
            raise InvalidValueError("For an array of more than one dimension, give `axis`.")
        result = _running(ufunc, x, axis, dtype)
        if not include_initial:
            return result
        axes = axes_of(axis or 0, result.ndim)
        first = np.full(shapes.kept_shape(result.shape, axes), ufunc.identity, result.dtype)
        return shapes.concatenate([first, result], *axes)


_declare_cumulative(np.cumulative_sum, np.add)
_declare_cumulative(np.cumulative_prod, np.multiply)
