"""Weighted averages, covariances and correlations."""

import math
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array, is_inexact
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.numpy._dispatch.declare import axes_of, composite, on_values
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.table import POSITIVE, call
from tapelib.ops.linalg.matmul import adjoint


def aligned_weights(weights: Any, a: Array, axis: Any) -> Array:
    """`weights`, given for all of `a` or along `axis`, in a shape that broadcasts against `a`."""
    weights = as_array(weights)
    if weights.shape == a.shape:
        return weights
    if axis is None:
        raise InvalidTypeError(
            f"The weights have shape {weights.shape} and the data {a.shape}: give `axis`."
        )
    axes = axes_of(axis, a.ndim)
    wanted = tuple(a.shape[axis] for axis in axes)
    if weights.shape != wanted:
        raise InvalidValueError(
            f"The weights must have shape {a.shape} or {wanted}, not {weights.shape}."
        )
    others = tuple(axis for axis in range(a.ndim) if axis not in axes)
    in_order = shapes.transpose(weights, shapes.inverse_permutation(axes))
    return shapes.reshape(in_order, shapes.kept_shape(a.shape, others))


@composite(
    np.average,
    samples=lambda draw: [
        call(draw(2, 3), 1, returned=True),
        call(draw(3), weights=draw(3, domain=POSITIVE)),
        call(draw(2, 2, 3), (2, 0), draw(3, 2, domain=POSITIVE), True, keepdims=True),
    ],
)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: Any = False
) -> Any:
    a = as_array(a)
    if weights is None:
        mean = np.mean(a, axis, keepdims=keepdims)
        total = mean.dtype.type(math.prod(a.shape[axis] for axis in axes_of(axis, a.ndim)))
    else:
        weights = aligned_weights(weights, a, axis)
        dtype = np.promote_types(a.dtype if is_inexact(a) else np.float64, weights.dtype)
        weights = in_dtype(weights, dtype)
        total = np.sum(weights, axis, keepdims=keepdims)
        complain_if(total == 0, ZeroDivisionError, "Weights sum to zero, can't be normalized")
        mean = np.sum(a * weights, axis, keepdims=keepdims) / total
    if not returned:
        return mean
    return mean, total if total.shape == mean.shape else np.broadcast_to(total, mean.shape).copy()


def _variables(m: Any, y: Any, rowvar: bool, dtype: Any) -> Array:
    """One row for each variable and one column for each observation."""
    tables = [as_array(table) for table in (m, y) if table is not None]
    if any(table.ndim > 2 for table in tables):
        raise InvalidValueError("The data for a covariance must have at most 2 dimensions.")
    if dtype is None:
        dtype = np.result_type(*(table.dtype for table in tables), np.float64)
    rows = [in_dtype(np.atleast_2d(table), dtype) for table in tables]
    if not rowvar:
        rows = [rows[0] if tables[0].ndim == 1 else rows[0].T] + [
            row if len(row) == 1 else row.T for row in rows[1:]
        ]
    return rows[0] if y is None else shapes.concatenate(rows, 0)


@composite(
    np.cov,
    samples=lambda draw: [
        call(draw(4)),
        call(draw(4, 2), draw(4), rowvar=False, bias=True),
        call(draw(2, 3), fweights=[1, 3, 2], aweights=draw.real(3, domain=POSITIVE)),
        call(draw(2, 3), ddof=2, fweights=[1, 3, 2]),
    ],
)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Array:
    if ddof is None:
        ddof = 0 if bias else 1
    elif ddof != int(ddof):
        raise InvalidValueError(f"ddof must be an integer, not {ddof!r}.")
    rows = _variables(m, y, rowvar, dtype)
    count = rows.shape[1]
    if fweights is None and aweights is None:
        weighted = centred = rows - np.mean(rows, 1, keepdims=True)
        freedom = np.float64(count - ddof)
    else:
        repeats, trust = (
            np.ones(count) if given is None else in_dtype(as_array(given), np.float64)
            for given in (fweights, aweights)
        )
        # NumPy checks the weights: one kind at a time, or it would write their product into one.
        for given in ({"fweights": repeats}, {"aweights": trust}):
            on_values(np.cov, (np.zeros(count),), {"ddof": 0, **given})
        weights = repeats * trust
        centred = in_dtype(rows - average(rows, 1, weights, keepdims=True), rows.dtype)
        weighted = centred * weights
        total = np.sum(weights)
        freedom = total - ddof * np.sum(weights * trust) / total
    complain_if(freedom <= 0, RuntimeWarning, "Degrees of freedom <= 0 for slice")
    products = centred @ adjoint(weighted)
    return np.squeeze(in_dtype(products * (1 / np.maximum(freedom, 0)), products.dtype))


@composite(
    np.corrcoef,
    samples=lambda draw: [call(draw(2, 4)), call(draw(4, 2), draw(4), False), call(draw(3))],
)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    deviations = np.sqrt(np.diagonal(covariance).real)
    correlation = covariance / deviations[:, None] / deviations
    # Only rounding takes an entry beyond 1. Clipping it would flatten a perfect correlation,
    # which has curvature, so the excess is taken off as a constant.
    value = shapes.stop_gradient(correlation)
    excess = value.real - np.clip(value.real, -1, 1)
    if value.dtype.kind == "c":
        excess = excess + 1j * (value.imag - np.clip(value.imag, -1, 1))
    return correlation - excess
