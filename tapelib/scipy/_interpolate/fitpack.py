"""The older names for B-splines. With tracked data they must interpolate, and not smooth."""

import functools
import inspect
from typing import Any

import numpy as np
from scipy import interpolate
from scipy.interpolate import InterpolatedUnivariateSpline, RectBivariateSpline, UnivariateSpline

from tapelib.core.op import Array
from tapelib.following.access.attributes import store_attribute
from tapelib.following.calls import run_followed
from tapelib.following.stakes import resolved
from tapelib.following.tables import PREPARERS, Arguments, Keywords, Prepared
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.scipy._declare import stock
from tapelib.scipy._interpolate import splines
from tapelib.scipy._interpolate.splines import basis, tensor_product, values_of
from tapelib.scipy._values import StandIn, attributes, double, is_concrete, require

_BEYOND = {"extrapolate": 0, "zeros": 1, "raise": 2, "const": 3}


def _through(x: Any, y: Any, k: int, s: Any, limits: Any, axis: int = 0) -> tuple[Array, Array]:
    if s != 0 or any(limit is not None for limit in limits):
        unsupported("smoothing or a bounding box")
    t, c = attributes(splines.make_interp_spline(x, y, k, axis=axis), "t c")
    # For k = 1 these are the data themselves, which FITPACK would have copied.
    return t, np.moveaxis(c, 0, axis).copy()


@stock(interpolate.splrep)
def _splrep(
    x: Any, y: Any, w: Any = None, xb: Any = None, xe: Any = None, k: int = 3, **options: Any
) -> Any:
    smoothing = options.pop("s", None if w is not None else 0)
    if options:
        unsupported(" or ".join(options))
    t, c = _through(x, y, k, smoothing, (xb, xe))
    return t, np.pad(c, (0, k + 1)), k


@stock(interpolate.splev)
def splev(x: Any, tck: Any, der: int = 0, ext: Any = 0) -> Any:
    t, c, k = attributes(tck, "t c k") if isinstance(tck, interpolate.BSpline) else tck
    if isinstance(c, list) and np.ndim(c[0]):
        return [splev(x, (t, part, k), der, ext) for part in c]
    x, t, ext = double(x), double(t), _BEYOND.get(ext, ext)
    points, start, stop = np.ravel(x), t[k], t[len(t) - k - 1]
    is_inside = (points >= start) & (points <= stop)
    if ext == 2:
        require(is_inside, "Found x value not in the domain")
    if ext == 3 and not der:
        points = np.where(is_inside, points, np.clip(points, start, stop))
    values = values_of(t, double(c), k, points, der, True)
    return (np.where(is_inside, values, 0) if ext == 1 else values).reshape(x.shape)


@stock(interpolate.splint)
def _splint(a: Any, b: Any, tck: Any) -> Array:
    t, c, k = attributes(tck, "t c k") if isinstance(tck, interpolate.BSpline) else tck
    return splines.integral(double(t), double(c), k, a, b, False)


class _Curve(StandIn):
    _original = InterpolatedUnivariateSpline

    def __init__(self, tck: Any, ext: Any) -> None:
        self._tck, self.ext = tck, _BEYOND.get(ext, ext)

    def __call__(self, x: Any, nu: int = 0, ext: Any = None) -> Array:
        return splev(x, self._tck, nu, self.ext if ext is None else ext)

    def integral(self, a: Any, b: Any) -> Array:
        return _splint(a, b, self._tck)

    def derivative(self, n: int = 1) -> "_Curve":
        t, c, k = self._tck
        tck = run_followed(interpolate.splder, (t, np.pad(c, (0, len(t) - len(c))), k), n)
        return _Curve(tck, 1 if self.ext == 3 else self.ext)

    def antiderivative(self, n: int = 1) -> "_Curve":
        tck = functools.reduce(lambda tck, _: splines.integrated(*tck), range(n), self._tck)
        return _Curve(tck, self.ext)


@stock(InterpolatedUnivariateSpline)
def _interpolated(
    x: Any, y: Any, w: Any = None, bbox: Any = (), k: int = 3, ext: Any = 0, check_finite: Any = 0
) -> _Curve:
    return _Curve((*_through(x, y, k, 0, bbox), k), ext)


@stock(UnivariateSpline)
def _univariate(
    x: Any, y: Any, w: Any = None, bbox: Any = (), k: int = 3, s: Any = None, ext: Any = 0, **_: Any
) -> _Curve:
    return _Curve((*_through(x, y, k, s, bbox), k), ext)


def _as_curve(spline: Any) -> _Curve:
    knots, c = run_followed(spline.get_knots), run_followed(spline.get_coeffs)
    k = len(c) - len(knots) + 1
    return _Curve((np.pad(knots, k, "edge"), c, k), *attributes(spline, "ext"))


stock(UnivariateSpline.__call__)(lambda self, *args, **kwargs: _as_curve(self)(*args, **kwargs))
stock(UnivariateSpline.integral)(lambda self, a, b: _as_curve(self).integral(a, b))


@stock(RectBivariateSpline.__call__)
def _on_surface(self: Any, x: Any, y: Any, dx: int = 0, dy: int = 0, grid: bool = True) -> Array:
    tck, degrees = attributes(self, "tck degrees")
    return _surface_at([*tck, *degrees], x, y, dx, dy, grid)


@stock(interpolate.bisplev)
def _bisplev(x: Any, y: Any, tck: Any, dx: int = 0, dy: int = 0) -> Array:
    values = _surface_at(tck, x, y, dx, dy, grid=True)
    return values if len(values) > 1 else values[0] if values.size > 1 else values[0, 0]


def _surface_at(tck: Any, x: Any, y: Any, dx: int, dy: int, grid: bool) -> Array:
    (*knots, c, x, y), degrees = map(double, (*tck[:3], x, y)), tck[3:]
    x, y = np.broadcast_arrays(*((x.reshape(-1, 1), np.ravel(y)) if grid else (x, y)))
    bases = []
    for t, k, points, nu in zip(knots, degrees, map(np.ravel, (x, y)), (dx, dy), strict=True):
        is_inside = (points >= t[0]) & (points <= t[-1])
        bases.append(basis(t, k, np.where(is_inside, points, np.clip(points, t[0], t[-1])), nu))
    return tensor_product(c.reshape(len(knots[0]) - degrees[0] - 1, -1), bases).reshape(x.shape)


class _Surface(StandIn):
    _original = RectBivariateSpline
    __call__ = _on_surface

    def __init__(
        self, x: Any, y: Any, z: Any, bbox: Any = (), kx: int = 3, ky: int = 3, s: Any = 0
    ) -> None:
        tx, c = _through(x, z, kx, s, bbox)
        ty, c = _through(y, c, ky, s, bbox, axis=1)
        self.tck, self.degrees = (tx, ty, np.ravel(c)), (kx, ky)

    def ev(self, xi: Any, yi: Any, dx: int = 0, dy: int = 0) -> Array:
        return self(xi, yi, dx, dy, grid=False)


stock(RectBivariateSpline)(_Surface)


_ORDERS = {"quadratic": 2, "cubic": 3}


def _interp1d(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """For these kinds SciPy picks a method by whether there is a NaN, which no graph can do."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    order = _ORDERS.get(kind := given.get("kind"), kind)  # type: ignore[arg-type]
    if type(order) is not int or order < 2 or is_concrete(resolved((given["x"], given["y"]))):
        return None

    def construct() -> None:
        run_followed(function, **given | {"kind": 1})
        spline = splines.make_interp_spline(*attributes(given["self"], "x _y"), order)
        store_attribute(given["self"], "_spline", spline)

    return construct


PREPARERS[interpolate.interp1d.__init__] = _interp1d
