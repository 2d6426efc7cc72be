"""`RegularGridInterpolator`, as a product of splines along its axes."""

from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import PchipInterpolator, RegularGridInterpolator, interpn

from tapelib.core.op import Array
from tapelib.errors import InvalidValueError
from tapelib.following.calls import run_followed
from tapelib.numpy._dispatch.arguments import as_floats
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.scipy._declare import stock
from tapelib.scipy._interpolate import splines
from tapelib.scipy._interpolate.polynomials import interval_of, spread
from tapelib.scipy._values import (
    StandIn,
    attributes,
    detached,
    double,
    is_concrete,
    pinned,
    require,
    take,
)

_DEGREES = {"slinear": 1, "cubic": 3, "quintic": 5}


def _by_neighbours(grid: Any, values: Array, points: Any, is_linear: bool) -> Array:
    bases = []
    for knots, x in zip(grid, points, strict=True):
        if len(knots) == 1:
            bases.append((np.zeros((len(x), 1), int), np.where(np.isnan(x), np.nan, 1)[:, None]))
            continue
        piece = interval_of(knots, x)
        left = take(knots, piece)
        share = ((x - left) / (take(knots, piece + 1) - left))[:, None]
        if is_linear:
            bases.append((piece[:, None] + np.arange(2), np.concatenate([1 - share, share], 1)))
        else:
            bases.append((piece[:, None] + (share > 0.5), np.where(np.isnan(share), np.nan, 1)))
    return splines.tensor_product(values, bases)


class _Spline(NamedTuple):
    """It has the attributes of SciPy's `NdBSpline`."""

    t: list[Array]
    c: Array


def _spline_through(grid: Any, values: Array, method: str, **solver: Any) -> _Spline:
    k, knots, c = _DEGREES[method.removesuffix("_legacy")], [], values
    for axis, x in enumerate(grid):
        knots.append(splines.not_a_knot(x, k))
        c = np.moveaxis(splines.coefficients(knots[-1], k, x, np.moveaxis(c, axis, 0)), 0, axis)
    if method in _DEGREES and is_concrete(grid, values):
        # SciPy finds these by iteration, to some six digits.
        c = pinned(
            c, RegularGridInterpolator(*detached((grid, values)), method, **solver)._spline.c
        )
    return _Spline(knots, c)


def _by_pchip(grid: Any, values: Array, points: Any) -> Array:
    """It is not linear in the data, so the axes go one by one, from the last."""

    def along(axis: int, data: Array, x: Array) -> Array:
        return run_followed(run_followed(PchipInterpolator, grid[axis], data, axis), x)

    last, found = len(grid) - 1, []
    for number, data in enumerate(np.moveaxis(along(last, values, points[last]), last, 0)):
        for axis in reversed(range(last)):
            data = along(axis, data, points[axis][number])
        found.append(data)
    return np.stack(found)


@stock(RegularGridInterpolator.__call__)
def _call(self: Any, xi: Any, method: Any = None, *, nu: Any = None) -> Array:
    grid, values, own, raises, fill = attributes(self, "grid values method bounds_error fill_value")
    rank, name = len(grid), method or own
    if isinstance(xi, tuple) and len(xi) > 1:
        xi = np.stack(np.broadcast_arrays(*map(double, xi)), -1)
    xi = double(xi[0] if isinstance(xi, tuple) else xi)
    shape = xi.shape[:-1] if xi.ndim != 1 else (len(xi) // rank,)
    if xi.size != np.prod(shape) * rank:
        raise InvalidValueError(f"Points of shape {xi.shape} do not fit a grid of {rank} axes.")
    points, is_outside = xi.reshape(-1, rank).T, np.False_
    for axis, (knots, x) in enumerate(zip(grid, points, strict=True)):
        is_outside = is_outside | (x < knots[0]) | (x > knots[-1])
        if raises:
            message = f"One of the requested xi is out of bounds in dimension {axis}"
            require((x >= knots[0]) & (x <= knots[-1]), message)
    if name in ("linear", "nearest"):
        found = _by_neighbours(grid, values, points, name == "linear")
    elif name == "pchip":
        found = _by_pchip(grid, values, points)
    elif k := _DEGREES.get(name.removesuffix("_legacy")):
        # For its own method it keeps the spline of the values that it was made with.
        is_kept = name == own and name in _DEGREES
        spline = attributes(self, "_spline")[0] if is_kept else _spline_through(grid, values, name)
        knots, c = attributes(spline, "t c")
        parts = zip(knots, points, [0] * rank if nu is None else nu, strict=True)
        found = splines.tensor_product(c, [splines.basis(t, k, x, order) for t, x, order in parts])
    else:
        raise InvalidValueError(f"Method '{name}' is not defined")
    if fill is not None and not raises:
        found = np.where(spread(is_outside, found), fill, found)
    return found.reshape(shape + values.shape[rank:])


class _Grid(StandIn):
    _original = RegularGridInterpolator
    __call__ = _call

    def __init__(
        self,
        points: Any,
        values: Any,
        method: str = "linear",
        bounds_error: bool = True,
        fill_value: Any = np.nan,
        **solver: Any,
    ) -> None:
        self.values, axes = as_floats(values), list(map(double, points))
        if tuple(map(len, axes)) != self.values.shape[: len(axes)]:
            raise InvalidValueError(f"The points do not fit values of shape {self.values.shape}.")
        self._descends = [knots[-1] < knots[0] for knots in axes]
        self.grid = tuple(map(_flipped_if, axes, self._descends))
        for knots in self.grid:
            require(np.diff(knots) > 0, "The points must be strictly ascending or descending")
        self.method, self.bounds_error, self.fill_value = method, bounds_error, fill_value
        if method in _DEGREES:
            self._spline = _spline_through(self.grid, self.values, method, **solver)

    @property
    def values(self) -> Array:
        """Like SciPy's, they follow later writes to the array that was given."""
        [values] = attributes(self, "_values")
        for axis, descends in enumerate(self._descends):
            values = _flipped_if(values, descends, axis)
        return values

    @values.setter
    def values(self, values: Array) -> None:
        self._values, self._descends = values, []


def _flipped_if(x: Array, flag: Array, axis: int = 0) -> Array:
    if is_concrete(flag):
        return np.flip(x, axis) if flag else x
    return np.where(flag, np.flip(x, axis), x)


stock(RegularGridInterpolator)(_Grid)


@stock(interpn)
def _interpn(
    points: Any, values: Any, xi: Any, method: str = "linear", *args: Any, **options: Any
) -> Array:
    if method == "splinef2d":
        unsupported("the method 'splinef2d'")
    return _Grid(points, values, method, *args, **options)(xi)
