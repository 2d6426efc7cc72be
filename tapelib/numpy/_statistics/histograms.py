"""Counting into bins.

Which bin a value falls in is a step function of it. What has a derivative is the weights, the
edges, and through their widths the density.
"""

import math
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.numpy._dispatch.arguments import flattened, in_dtype
from tapelib.numpy._dispatch.declare import composite, on_values
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.indexing import add_part
from tapelib.ops.arrays.indices import normalise_index
from tapelib.ops.declaring.table import POSITIVE, Domain, call


def _totals(bins: Array, weights: Array, length: int) -> Array:
    index, _ = normalise_index(in_dtype(bins, np.intp))
    return add_part(weights, np.zeros(length, weights.dtype), None, index, False)


def _real_weights(weights: Any, count: int) -> Array:
    weights = as_array(weights)
    if weights.shape != (count,):
        raise InvalidValueError(f"The weights must have shape {(count,)}, not {weights.shape}.")
    if not np.can_cast(weights.dtype, np.float64):
        raise InvalidTypeError(f"The weights must fit into float64, and {weights.dtype} does not.")
    return in_dtype(weights, np.float64)


@composite(
    np.bincount,
    samples=lambda draw: [call([2, 0, 2], draw(3)), call([1, 1], draw(2), minlength=4)],
    real_only=True,
)
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Array:
    counts = on_values(np.bincount, (x,), {"minlength": minlength})
    if weights is None:
        return counts
    x = as_array(x)
    return _totals(x, _real_weights(weights, len(x)), len(counts))


def _moving_edges(edges: Array, values: Array, bins: Any, limits: Any) -> Array:
    """NumPy's `edges`, with the derivative of whatever it computed them from."""
    if np.iterable(bins) and not isinstance(bins, str):
        return as_array(bins)
    if limits is None and not values.size:
        return edges
    low, high = (np.min(values), np.max(values)) if limits is None else map(as_array, limits)
    fractions = np.linspace(0, 1, len(edges))
    even = low * (1 - fractions) + high * fractions
    # The difference is exactly zero, so the edges stay NumPy's to the last bit.
    return edges + in_dtype(even - shapes.stop_gradient(even), edges.dtype)


def _weighted_counts(columns: list[Array], edges: list[Array], weights: Array) -> Array:
    # Along each axis there is one more bin on either side, for what lies outside.
    shape = tuple(len(bounds) + 1 for bounds in edges)
    places = [
        np.searchsorted(bounds, column, "right") - (column == bounds[-1])
        for column, bounds in zip(columns, edges, strict=True)
    ]
    totals = _totals(np.ravel_multi_index(places, shape), weights, math.prod(shape))
    return shapes.copy(shapes.reshape(totals, shape)[(slice(1, -1),) * len(shape)], "C")


def _density(counts: Array, edges: list[Array]) -> Array:
    total = np.sum(counts)
    for axis, bounds in enumerate(edges):
        widths = in_dtype(np.diff(bounds), np.float64)
        counts = counts / shapes.reshape(widths, (-1,) + (1,) * (len(edges) - axis - 1))
    return counts / total


_LOW, _HIGH = Domain(-3, -2.5), Domain(2.5, 3)


@composite(
    np.histogram_bin_edges,
    samples=lambda draw: [
        call(draw(2, 3), "sqrt"),
        call(draw(3), 2, (draw(domain=_LOW), draw(domain=_HIGH))),
    ],
    real_only=True,
)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Array:
    a = as_array(a)
    edges = on_values(np.histogram_bin_edges, (a, bins, range, weights), {})
    return _moving_edges(edges, in_dtype(a, np.uint8 if a.dtype == bool else None), bins, range)


@composite(
    np.histogram,
    samples=lambda draw: [
        call(draw(6), 3),
        call(draw(2, 3), 2, density=True, weights=draw(2, 3, domain=POSITIVE)),
        call(draw(5), [draw(domain=_LOW), 0, 1], density=True),
    ],
    real_only=True,
)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Array, Array]:
    a = as_array(a)
    edges = histogram_bin_edges(a, bins, range, weights)
    if weights is None:
        counts, _ = on_values(np.histogram, (a, bins, range), {})
    else:
        weights = flattened(as_array(weights))
        # Added up one by one in single precision, a large count would stop growing.
        wide = np.promote_types(weights.dtype, np.float64 if weights.dtype.kind in "fc" else bool)
        counts = _weighted_counts([flattened(a)], [edges], in_dtype(weights, wide))
        counts = in_dtype(counts, weights.dtype)
    return _density(counts, [edges]) if density else counts, edges


@composite(
    np.histogramdd,
    samples=lambda draw: [
        call(draw(5, 2), 2, density=True, weights=draw(5, domain=POSITIVE)),
        call([draw(4), draw(4)], [2, [-2, 0, 2]], [(draw(domain=_LOW), 2), None], True),
    ],
    real_only=True,
)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Array, list[Array]]:
    # A matrix has a point in each row, but a list has a coordinate in each item.
    points = as_array(sample)
    if len(getattr(sample, "shape", ())) != 2:
        points = np.atleast_2d(points).T
    counts, fixed = on_values(np.histogramdd, (points, bins, range), {})
    columns = list(points.T)
    each_bins = list(bins) if np.iterable(bins) else [bins] * len(columns)
    each_range = [None] * len(columns) if range is None else list(range)
    edges = list(map(_moving_edges, fixed, columns, each_bins, each_range))
    if weights is not None:
        counts = _weighted_counts(columns, edges, _real_weights(weights, len(points)))
    return _density(counts, edges) if density else counts, edges


@composite(
    np.histogram2d,
    samples=lambda draw: [
        call(draw(4), draw(4), (2, 3), weights=draw(4)),
        call(draw(4), draw(4), [-2, 0, draw(domain=_HIGH)], density=True),
    ],
    real_only=True,
)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Array, Array, Array]:
    if np.iterable(bins) and len(list(bins)) not in (1, 2):
        bins = [as_array(bins)] * 2
    counts, edges = histogramdd([x, y], bins, range, density, weights)
    return counts, edges[0], edges[1]
