"""Interpolating between scattered points. SciPy finds those that are around each query."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import interpolate, spatial
from scipy.interpolate import LinearNDInterpolator, NearestNDInterpolator

from tapelib.core.op import Array
from tapelib.errors import InvalidValueError
from tapelib.following.calls import run_followed
from tapelib.following.stakes import is_at_stake, resolved
from tapelib.following.tables import CALLABLE_PREPARERS, Arguments, Keywords, Prepared, version_of
from tapelib.numpy._dispatch.arguments import as_floats
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.scipy._declare import stock
from tapelib.scipy._interpolate.polynomials import spread
from tapelib.scipy._values import StandIn, detached, double, is_concrete, on_values, take


def _as_points(given: Any, rank: int = 1) -> Array:
    """With the coordinates along the last axis. A tuple has an array for each of them."""
    given = given[0] if isinstance(given, tuple) and len(given) == 1 else given
    if isinstance(given, tuple):
        return np.stack(np.broadcast_arrays(*map(double, given)), -1)
    points = double(given)
    return points.reshape(-1, rank) if points.ndim == 1 else points


class _Scattered(StandIn):
    """Its `_locator` is a plain interpolator over the numbers of the points."""

    def __init__(self, points: Any, values: Array, **options: Any) -> None:
        is_mesh = isinstance(points, spatial.Delaunay)
        self._points = double(points.points) if is_mesh else _as_points(points).copy()
        if len(values) != len(self._points):
            raise InvalidValueError("different number of values and points")
        self._values, kind, numbers = values.copy(), self._original, np.arange(len(values))
        self._build: Callable[[Any], Any] = lambda points: kind(points, numbers, **options)
        self._locator = None
        if is_concrete(self._points):
            self._locator = self._build(
                getattr(points, "_plain", points) if is_mesh else detached(self._points)
            )

    def _located(self, search: Any, xi: Array) -> Any:
        """`search(locator, xi)`, also in a graph, which must not keep this object's tensors."""
        if (locator := self._locator) is not None:
            return on_values(lambda xi: search(locator, xi), xi)
        build = self._build
        return on_values(lambda points, xi: search(build(points), xi), self._points, xi)


class _Nearest(_Scattered):
    _original = NearestNDInterpolator

    def __init__(self, x: Any, y: Any, rescale: bool = False, tree_options: Any = None) -> None:
        super().__init__(x, as_floats(y), rescale=rescale, tree_options=tree_options)

    def __call__(self, *args: Any, **options: Any) -> Array:
        xi = _as_points(args, self._points.shape[1])
        numbers = self._located(lambda locator, xi: locator(xi, **options), xi)
        values = double(take(self._values, np.nan_to_num(numbers).astype(int)))
        return np.where(spread(np.isnan(numbers), values), np.nan, values)


def _corners(locator: Any, xi: Array) -> tuple[Array, Array]:
    """The points of the simplex around each query, and whether there is one."""
    scaled = xi if locator.scale is None else (xi - locator.offset) / locator.scale
    found = locator.tri.find_simplex(scaled)
    return locator.tri.simplices[found], found >= 0


class _Linear(_Scattered):
    _original = LinearNDInterpolator

    def __init__(
        self, points: Any, values: Any, fill_value: Any = np.nan, rescale: bool = False
    ) -> None:
        super().__init__(points, double(values), rescale=rescale)
        self.fill_value = fill_value

    def __call__(self, *args: Any) -> Array:
        rank = self._points.shape[1]
        if (xi := _as_points(args, rank)).shape[-1] != rank:
            raise InvalidValueError("number of dimensions in xi does not match x")
        shape, xi = xi.shape[:-1], xi.reshape(-1, rank)
        corners, is_inside = self._located(_corners, xi)
        places, values = take(self._points, corners), take(self._values, corners)
        edges = np.where(is_inside[:, None, None], places[:, 1:] - places[:, :1], np.eye(rank))
        shares = np.linalg.solve(edges.mT, (xi - places[:, 0])[..., None])[..., 0]
        weights = np.concatenate([1 - np.sum(shares, 1, keepdims=True), shares], 1)
        found = np.sum(spread(weights, values) * values, 1)
        found = np.where(spread(is_inside, found), found, self.fill_value)
        return found.reshape(shape + found.shape[1:])


stock(NearestNDInterpolator)(_Nearest)
stock(LinearNDInterpolator)(_Linear)


@version_of(LinearNDInterpolator, NearestNDInterpolator, table=CALLABLE_PREPARERS)
def _at_tracked_points(plain: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if not is_at_stake(args):
        return None
    if isinstance(plain, NearestNDInterpolator):
        return functools.partial(on_values, lambda *xs: plain(*xs, **kwargs), *resolved(args))
    values = plain.values.reshape(-1, *plain.values_shape)
    table = _Linear.__new__(_Linear)
    table._points = (
        plain.points if plain.scale is None else plain.points * plain.scale + plain.offset
    )
    table._values, table._locator, table.fill_value = values, plain, plain.fill_value
    return functools.partial(table, *resolved(args), **kwargs)


@stock(interpolate.griddata)
def _griddata(
    points: Any,
    values: Any,
    xi: Any,
    method: str = "linear",
    fill_value: Any = np.nan,
    rescale: bool = False,
) -> Array:
    points = _as_points(points)
    if points.shape[1] == 1:
        order = np.argsort(points[:, 0])
        line = take(points[:, 0], order), take(as_floats(values), order)
        options = {"fill_value": "extrapolate" if method == "nearest" else fill_value}
        curve = run_followed(interpolate.interp1d, *line, method, 0, bounds_error=False, **options)
        return run_followed(curve, xi[0] if isinstance(xi, tuple) else xi)
    if method == "nearest":
        return _Nearest(points, values, rescale)(xi)
    if method != "linear":
        unsupported(f"the method {method!r}")
    return _Linear(points, values, fill_value, rescale)(xi)
