"""B-splines: their values, and the ones that fit data. The object is SciPy's own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse.linalg
from scipy import interpolate
from scipy.interpolate import BSpline

from tapelib.core.op import Array
from tapelib.errors import InvalidValueError
from tapelib.following.calls import run_followed
from tapelib.ops.arrays.indexing import add_part
from tapelib.scipy import linalg
from tapelib.scipy._declare import stock
from tapelib.scipy._interpolate.polynomials import (
    in_place_of_axis,
    interval_of,
    periodic_integral,
    spread,
)
from tapelib.scipy._values import attributes, detached, double, is_concrete, require, take


def basis(t: Array, k: int, points: Array, nu: int = 0) -> tuple[Array, Array]:
    """For each point, the numbers of the k + 1 splines that are not zero there, and their values.

    This is the recurrence of Cox and de Boor. Its last `nu` rounds take a derivative each.
    """
    inner = t[k : len(t) - k]
    # Where knots repeat at an end, the piece between them is empty.
    ends = interval_of(inner, inner[:1]), interval_of(inner, inner[-1:], "left")
    piece = interval_of(inner, points)
    # A step function takes its last value from there on.
    first = (np.clip(piece, *ends) if k else piece)[:, None]
    near = take(t, first + np.arange(1, 2 * k + 1))
    values, x = np.full((len(points), 1), float(nu <= k)), points[:, None]
    for degree in range(1, k + 1):
        left, right = near[:, k - degree : k], near[:, k : k + degree]
        shares = values / (right - left)
        rising, falling = (degree, -degree) if degree > k - nu else (x - left, right - x)
        values = np.pad(shares * rising, [(0, 0), (1, 0)]) + np.pad(
            shares * falling, [(0, 0), (0, 1)]
        )
    return first + np.arange(k + 1), values


def tensor_product(c: Array, bases: Sequence[tuple[Array, Array]]) -> Array:
    """The values of a spline with a `basis` along each of the first axes of its coefficients."""
    count = len(bases)
    index = tuple(
        numbers.reshape(-1, *[numbers.shape[1] if n == axis else 1 for n in range(count)])
        for axis, (numbers, _) in enumerate(bases)
    )
    terms = take(c, index)
    for _, weights in bases:
        terms = np.sum(terms * spread(weights, terms), 1)
    return terms


def values_of(t: Array, c: Array, k: int, points: Array, nu: int, extrapolate: Any) -> Array:
    start, stop = t[k], t[len(t) - k - 1]
    if extrapolate == "periodic":
        points = start + (points - start) % (stop - start)
    values = tensor_product(c, [basis(t, k, points, nu)])
    if extrapolate:
        return values
    return np.where(spread((points >= start) & (points <= stop), values), values, np.nan)


def _made(t: Array, c: Array, k: int, extrapolate: Any = True, axis: int = 0) -> Any:
    return run_followed(BSpline.construct_fast, t, c, k, extrapolate, axis)


@stock(BSpline)
def _construct(t: Any, c: Any, k: int, extrapolate: Any = True, axis: int = 0) -> Any:
    t, c = double(t), double(c)
    # For SciPy's own errors.
    like = BSpline(
        detached(t) if is_concrete(t) else np.arange(len(t)),
        np.zeros(c.shape),
        k,
        extrapolate,
        axis,
    )
    require(np.diff(t) >= 0, "Knots must be in a non-decreasing order.")
    return _made(t, np.moveaxis(c, axis, 0), like.k, like.extrapolate, like.axis)


@stock(BSpline.__call__)
def _call(self: Any, x: Any, nu: int = 0, extrapolate: Any = None) -> Array:
    t, c, k, axis, own = attributes(self, "t c k axis extrapolate")
    x = double(x)
    values = values_of(t, c, k, np.ravel(x), nu, own if extrapolate is None else extrapolate)
    return in_place_of_axis(values, x.shape, axis)


def integrated(t: Array, c: Array, k: int) -> tuple[Array, Array, int]:
    """The antiderivative."""
    count = len(t) - k - 1
    areas = c[:count] * spread(t[k + 1 :] - t[:count], c) / (k + 1)
    sums = np.concatenate([np.zeros((1, *c.shape[1:])), np.cumsum(areas, 0)])
    return np.concatenate([t[:1], t, t[-1:]]), sums, k + 1


def integral(t: Array, c: Array, k: int, a: Any, b: Any, extrapolate: Any) -> Array:
    ends, start, stop = np.stack([double(a), double(b)]), t[k], t[len(t) - k - 1]
    spline = integrated(t, c, k)
    if extrapolate == "periodic":
        return periodic_integral(lambda x: values_of(*spline, x, 0, True), ends, start, stop)
    values = values_of(*spline, ends if extrapolate else np.clip(ends, start, stop), 0, True)
    return values[1] - values[0]


@stock(BSpline.integrate)
def _integrate(self: Any, a: Any, b: Any, extrapolate: Any = None) -> Array:
    t, c, k, own = attributes(self, "t c k extrapolate")
    return integral(t, c, k, a, b, own if extrapolate is None else extrapolate)


def _with_ends(x: Array, inner: Array, k: int) -> Array:
    return np.concatenate([np.repeat(x[:1], k + 1), inner, np.repeat(x[-1:], k + 1)])


def not_a_knot(x: Array, k: int) -> Array:
    inner = x if k % 2 else (x[1:] + x[:-1]) / 2
    return _with_ends(x, inner[(k + 1) // 2 : len(inner) - (k + 1) // 2], k)


def coefficients(t: Array, k: int, x: Array, y: Array, ends: Any = ((), ())) -> Array:
    """Those of the spline through the data, with pairs of an order and a value at either end."""
    conditions = [
        *[(x[:1], nu, value) for nu, value in ends[0]],
        (x, 0, y),
        *[(x[-1:], nu, value) for nu, value in ends[1]],
    ]
    pairs = [basis(t, k, points, nu) for points, nu, _ in conditions]
    columns, entries = (np.concatenate(parts) for parts in zip(*pairs, strict=True))
    sides = [np.broadcast_to(double(value), (len(at), *y.shape[1:])) for at, _, value in conditions]
    size = len(columns)
    if size != len(t) - k - 1:
        raise InvalidValueError(f"{len(t)} knots of degree {k} do not go with {size} conditions.")
    rows = k + np.arange(size)[:, None] - columns
    require((rows >= 0) & (rows <= 2 * k), "The collocation matrix is singular.")
    bands = np.zeros((2 * k + 1) * size)
    if is_concrete(columns):
        bands = add_part(entries, bands, None, detached(rows * size + columns), False)
    else:
        np.add.at(bands := np.zeros(bands.shape, like=entries), rows * size + columns, entries)
    stacked = np.concatenate(sides).reshape(size, -1)
    found = linalg.solve_banded((k, k), bands.reshape(-1, size), stacked, check_finite=False)
    return found.reshape(size, *y.shape[1:])


def _periodic(x: Array, y: Array, k: int) -> tuple[Array, Array]:
    """Its knots and coefficients, which repeat with the period."""
    count, period = len(x) - 1, x[-1] - x[0]
    inner = x[:-1] if k % 2 else np.concatenate([x[:1], (x[:-2] + x[1:-1]) / 2])
    places = np.arange(-k, count + k + 1)
    t = inner[places % count] + places // count * period
    columns, entries = basis(t, k, x[:-1])
    pairs = np.repeat(np.arange(count), k + 1), np.ravel(detached(columns)) % count
    matrix = run_followed(scipy.sparse.csc_array, (np.ravel(entries), pairs), (count, count))
    found = run_followed(scipy.sparse.linalg.spsolve, matrix, y[:-1].reshape(count, -1))
    return t, found.reshape(count, *y.shape[1:])[np.arange(count + k) % count]


_NAMED_ENDS = {"clamped": [(1, 0.0)], "natural": [(2, 0.0)], None: []}


@stock(interpolate.make_interp_spline)
def make_interp_spline(
    x: Any,
    y: Any,
    k: int = 3,
    t: Any = None,
    bc_type: Any = None,
    axis: int = 0,
    check_finite: bool = True,
) -> Any:
    x, y = double(x), double(y)
    axis, y = range(y.ndim)[axis], np.moveaxis(y, axis, 0)
    if x.shape != y.shape[:1] or (t is None and bc_type is None and len(x) <= k):
        raise InvalidValueError(f"x of shape {x.shape} does not go with y of {y.shape} and k={k}.")
    require(np.diff(x) > 0, "Expect x to be a 1D strictly increasing sequence.")
    if check_finite:
        require(np.isfinite(y), "Array must not contain infs or nans.")
    # Up to degree 1 the data are the coefficients, and SciPy copies them only to make them compact.
    y = y if y.flags.c_contiguous else y.copy()
    if k == 0:
        return _made(np.concatenate([x, x[-1:]]), y, 0, True, axis)
    if bc_type == "periodic":
        require(np.isclose(y[0], y[-1], atol=1e-15), "First and last points does not match.")
        return _made(*_periodic(x, y, k), k, "periodic", axis)
    if k == 1 and t is None and bc_type is None:
        # With no system to solve, a NaN in the data stays where it is.
        return _made(_with_ends(x, x[1:-1], k), y, k, True, axis)
    bc_type = None if bc_type == "not-a-knot" else bc_type
    ends = [bc_type] * 2 if isinstance(bc_type, str | None) else bc_type
    ends = [_NAMED_ENDS[end] if isinstance(end, str | None) else end for end in ends]
    if t is None:
        t = _with_ends(x, x[1:-1], k) if any(ends) else not_a_knot(x, k)
    return _made(double(t), coefficients(double(t), k, x, y, ends), k, True, axis)


@stock(interpolate.make_lsq_spline)
def _make_lsq_spline(
    x: Any, y: Any, t: Any, k: int = 3, w: Any = None, axis: int = 0, *_: Any, **__: Any
) -> Any:
    x, y, t = double(x), double(y), double(t)
    axis, y = range(y.ndim)[axis], np.moveaxis(y, axis, 0)
    weights = np.ones((len(x), 1)) if w is None else double(w)[:, None]
    q, r = np.linalg.qr(tensor_product(np.eye(len(t) - k - 1), [basis(t, k, x)]) * weights)
    c = linalg.solve_triangular(r, q.T @ (y.reshape(len(x), -1) * weights))
    return _made(t, c.reshape(-1, *y.shape[1:]), k, True, axis)
