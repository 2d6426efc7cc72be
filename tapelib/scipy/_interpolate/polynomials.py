"""`PPoly`, and with it the cubic splines. The object is SciPy's own, and holds tensors."""

import math
from typing import Any

import numpy as np
from scipy.interpolate import PPoly

from tapelib.core.op import Array
from tapelib.following.calls import run_followed
from tapelib.ops.arrays import shapes
from tapelib.scipy._declare import stock
from tapelib.scipy._values import attributes, double, take


def interval_of(knots: Array, points: Array, side: Any = "right") -> Array:
    """The number of the last knot that each point has reached, within those that begin a piece."""
    found = np.searchsorted(shapes.stop_gradient(knots), shapes.stop_gradient(points), side)
    return np.clip(found - 1, 0, len(knots) - 2)


def spread(x: Array, like: Array) -> Array:
    """`x`, with further last axes to broadcast with `like`."""
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


def in_place_of_axis(values: Array, shape: tuple[int, ...], axis: int) -> Array:
    """The values at some points, with the `shape` of those where the data had its `axis`."""
    values = values.reshape(shape + values.shape[1:])
    return np.moveaxis(values, range(len(shape)), range(axis, axis + len(shape)))


def _horner(c: Array, offsets: Array, nu: int) -> Array:
    degree = len(c) - 1
    total = np.zeros(c.shape[1:], c.dtype)
    for power in range(degree, nu - 1, -1):
        total = total * offsets + c[degree - power] * math.perm(power, nu)
    return total


def _values(c: Array, knots: Array, points: Array, nu: int, extrapolate: Any) -> Array:
    if extrapolate == "periodic":
        points = knots[0] + (points - knots[0]) % (knots[-1] - knots[0])
    direction = np.where(knots[-1] < knots[0], -1.0, 1.0)
    piece = interval_of(knots * direction, points * direction)
    c = take(c, (slice(None), piece))
    values = _horner(c, spread(points - take(knots, piece), c[0]), nu)
    if extrapolate:
        return values
    is_inside = (points - knots[0]) * (points - knots[-1]) <= 0
    return np.where(spread(is_inside, values), values, np.nan)


@stock(PPoly.__call__)
def _call(self: Any, x: Any, nu: int = 0, extrapolate: Any = None) -> Array:
    c, knots, axis, own = attributes(self, "c x axis extrapolate")
    x = double(x)
    values = _values(c, knots, np.ravel(x), nu, own if extrapolate is None else extrapolate)
    return in_place_of_axis(values, x.shape, axis)


def _integrated(c: Array, knots: Array) -> Array:
    """The coefficients of the antiderivative that is zero at the first knot."""
    raised = np.concatenate([c / spread(np.arange(len(c), 0, -1), c), np.zeros((1, *c.shape[1:]))])
    areas = _horner(raised, spread(np.diff(knots), c[0]), 0)
    return np.concatenate([raised[:-1], (np.cumsum(areas, 0) - areas)[None]])


@stock(PPoly.antiderivative)
def _antiderivative(self: Any, nu: int = 1) -> Any:
    if nu <= 0:
        return run_followed(self.derivative, -nu)
    c, knots, axis, extrapolate = attributes(self, "c x axis extrapolate")
    for _ in range(nu):
        c = _integrated(c, knots)
    return run_followed(
        self.construct_fast, c, knots, extrapolate != "periodic" and extrapolate, axis
    )


def periodic_integral(antiderivative: Any, ends: Array, start: Array, stop: Array) -> Array:
    periods = (ends - start) // (stop - start)
    values = antiderivative(
        np.concatenate([ends - periods * (stop - start), np.stack([start, stop])])
    )
    return values[1] - values[0] + (periods[1] - periods[0]) * (values[3] - values[2])


@stock(PPoly.integrate)
def _integrate(self: Any, a: Any, b: Any, extrapolate: Any = None) -> Array:
    c, knots, own = attributes(self, "c x extrapolate")
    c, ends = _integrated(c, knots), np.stack([double(a), double(b)])
    extrapolate = own if extrapolate is None else extrapolate
    if extrapolate == "periodic":
        return periodic_integral(lambda x: _values(c, knots, x, 0, True), ends, knots[0], knots[-1])
    values = _values(c, knots, ends, 0, extrapolate)
    return values[1] - values[0]
