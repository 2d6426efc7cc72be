"""Interpolating between scattered points. SciPy finds those that are around each query."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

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
from tapelib.scipy._values import (
    StandIn,
    attributes,
    detached,
    double,
    is_concrete,
    on_values,
    take,
)


def _as_points(given: Any, rank: int = 1) -> Array:
    """With the coordinates along the last axis. A tuple has an array for each of them."""
    given = given[0] if isinstance(given, tuple) and len(given) == 1 else given
    if isinstance(given, tuple):
        return np.stack(np.broadcast_arrays(*map(double, given)), -1)
    points = double(given)
    return points.reshape(-1, rank) if points.ndim == 1 else points


class _Locator(NamedTuple):
    """The tree or the triangulation of a plain interpolator, which is of its rescaled points."""

    structure: Any
    offset: Array
    scale: Array

    @classmethod
    def of(cls, plain: Any) -> Self:
        structure = plain.tree if isinstance(plain, NearestNDInterpolator) else plain.tri
        return cls(structure, *((0, 1) if plain.scale is None else (plain.offset, plain.scale)))

    def nearest(self, xi: Array, **options: Any) -> tuple[Array, Array]:
        """The number of the nearest point for each query, and whether there is one."""
        distances, numbers = self.structure.query((xi - self.offset) / self.scale, **options)
        return np.where(is_found := np.isfinite(distances), numbers, 0), is_found

    def corners(self, xi: Array) -> tuple[Array, Array]:
        """The same for the points of the simplex around each."""
        found = self.structure.find_simplex((xi - self.offset) / self.scale)
        return self.structure.simplices[found], found >= 0


class _Scattered(StandIn):
    """It has the attributes of SciPy's that a program may set, such as new `values`."""

    def __init__(self, points: Any, values: Array, **options: Any) -> None:
        is_mesh = isinstance(points, spatial.Delaunay)
        self._points = double(points.points) if is_mesh else _as_points(points).copy()
        if len(values) != len(self._points):
            raise InvalidValueError("different number of values and points")
        self.values, kind, blanks = values, self._original, np.zeros(len(values))
        self._locate: Callable[[Any], _Locator] = lambda x: _Locator.of(kind(x, blanks, **options))
        self._locator: _Locator | None = None
        if is_concrete(self._points):
            mesh = getattr(points, "_plain", points)
            self._locator = self._locate(mesh if is_mesh else detached(self._points))

    @classmethod
    def like(cls, plain: Any) -> Self:
        self = object.__new__(cls)
        names = [name for name in ("values", "values_shape", "fill_value") if hasattr(plain, name)]
        vars(self).update(zip(names, attributes(plain, " ".join(names)), strict=True))
        locator = self._locator = _Locator.of(plain)
        self._points = plain.points * locator.scale + locator.offset
        return self

    def _search(self, search: Any, coordinates: Any) -> Any:
        """The shape of the queries, those in rows, and what `search` finds for them."""
        rank = self._points.shape[1]
        if (xi := _as_points(coordinates, rank)).shape[-1] != rank:
            raise InvalidValueError("number of dimensions in xi does not match x")
        # A graph keeps these functions, which must not keep this object's tensors.
        rows, locator = xi.reshape(-1, rank), self._locator
        if locator is not None:
            return xi.shape[:-1], rows, *on_values(lambda x: search(locator, x), rows)
        locate = self._locate
        return (
            xi.shape[:-1],
            rows,
            *on_values(lambda p, x: search(locate(p), x), self._points, rows),
        )


class _Nearest(_Scattered):
    _original = NearestNDInterpolator

    def __init__(self, x: Any, y: Any, rescale: bool = False, tree_options: Any = None) -> None:
        super().__init__(x, as_floats(y), rescale=rescale, tree_options=tree_options)

    def __call__(self, *args: Any, **options: Any) -> Array:
        search = functools.partial(_Locator.nearest, **options)
        shape, _, numbers, is_found = self._search(search, args)
        found = take(double(*attributes(self, "values")), numbers)
        return np.where(spread(is_found, found), found, np.nan).reshape(shape + found.shape[1:])


class _Linear(_Scattered):
    _original = LinearNDInterpolator

    def __init__(
        self, points: Any, values: Any, fill_value: Any = np.nan, rescale: bool = False
    ) -> None:
        values = double(values)
        super().__init__(points, values.reshape(len(values), -1), rescale=rescale)
        self.values_shape, self.fill_value = values.shape[1:], fill_value

    def __call__(self, *args: Any) -> Array:
        values, each, fill = attributes(self, "values values_shape fill_value")
        shape, xi, corners, is_inside = self._search(_Locator.corners, args)
        places, unit = take(self._points, corners), np.eye(xi.shape[1])
        edges = np.where(is_inside[:, None, None], places[:, 1:] - places[:, :1], unit)
        shares = np.linalg.solve(edges.mT, (xi - places[:, 0])[..., None])
        weights = np.concatenate([1 - np.sum(shares, 1, keepdims=True), shares], 1)
        found = np.sum(weights * take(values, corners), 1)
        return np.where(is_inside[:, None], found, fill).reshape(shape + each)


stock(NearestNDInterpolator)(_Nearest)
stock(LinearNDInterpolator)(_Linear)


@version_of(LinearNDInterpolator, NearestNDInterpolator, table=CALLABLE_PREPARERS)
def _of_plain(plain: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if not is_at_stake((plain, args)):
        return None
    kind = _Nearest if isinstance(plain, NearestNDInterpolator) else _Linear
    return functools.partial(kind.like(plain), *resolved(args), **kwargs)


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
