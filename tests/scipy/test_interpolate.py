"""`scipy.interpolate`, and the sums of `scipy.integrate`, under their own names."""

import numpy as np
import pytest
from scipy import integrate, interpolate
from scipy.interpolate import (
    Akima1DInterpolator,
    BSpline,
    CubicHermiteSpline,
    CubicSpline,
    PchipInterpolator,
    PPoly,
    RegularGridInterpolator,
    interp1d,
    make_interp_spline,
)

import tapelib as tl
from tests.support.stock_scipy import X, check, check_transforms, table


def knots(x):
    return np.cumsum(x[:7])


def data(x):
    return np.sin(3 * x[5:])


def closed(x):
    return np.append(data(x)[:-1], data(x)[0])


def at(x):
    return x[2:8] * [1, 2.3, 3.1, 9.5, 2, 4.9] + [0, 0, 0, 0, 0, 2]


def beyond(x):
    return np.append(at(x), [-x[0], 8 * x[2]])


def columns(x):
    return np.outer(data(x), x[:2])


def field(x):
    return np.sin(np.outer(x[:7], x[5:]) * 2)


def grid(x):
    return knots(x), knots(x[::-1])


def points(x):
    return np.column_stack([at(x), at(x)[::-1] * 0.7 + 0.6])


SURFACE = [*interpolate.RectBivariateSpline(*grid(X), field(X)).tck, 3, 3]


def calculus(spline, x):
    return (
        spline(at(x), 1),
        spline.derivative(2)(at(x)),
        spline.antiderivative()(at(x)),
        spline.integrate(x[2], 4 * x[4]),
    )


TRACEABLE = (
    lambda x: interp1d(knots(x), data(x))(at(x)),
    lambda x: interp1d(knots(X), data(X))(x[2] * 2),
    lambda x: interp1d(knots(x)[::-1], columns(x), axis=0, fill_value="extrapolate")(beyond(x)),
    lambda x: interp1d(knots(x), data(x), bounds_error=False, fill_value=(x[0], 2))(beyond(x)),
    lambda x: [
        interp1d(knots(x), data(x), kind)(at(x)) for kind in ("nearest", "previous", "next")
    ],
    lambda x: [interp1d(knots(X), data(x), kind)(at(x)) for kind in ("zero", "slinear")],
    lambda x: [interp1d(knots(x), data(x), kind)(at(x)) for kind in ("quadratic", "cubic")],
    lambda x: CubicSpline(knots(x), data(x))(beyond(x)),
    lambda x: CubicSpline(knots(X), data(X))(2 * x[0]),
    lambda x: CubicSpline(knots(x), columns(x).T, 1, "natural")(at(x).reshape(2, 3)),
    lambda x: CubicSpline(knots(x), data(x), bc_type=((1, x[0]), (2, x[1])))(at(x)),
    lambda x: CubicSpline(knots(x), closed(x), bc_type="periodic")(beyond(x)),
    lambda x: [CubicSpline(x[:n].cumsum(), x[-n:])(at(x)) for n in (2, 3)],
    lambda x: np.nan_to_num(CubicSpline(knots(x), data(x), extrapolate=False)(beyond(x))),
    lambda x: calculus(CubicSpline(knots(x), data(x) * (1 + 1j)), x),
    lambda x: CubicHermiteSpline(knots(x), data(x), x[:7])(at(x)),
    lambda x: PchipInterpolator(knots(x), data(x))(beyond(x)),
    lambda x: calculus(PchipInterpolator(knots(X), columns(x)), x),
    lambda x: interpolate.pchip_interpolate(knots(x), data(x), at(x)),
    lambda x: PPoly(x.reshape(2, 6), knots(x)[::-1])(at(x)),
    lambda x: BSpline(np.cumsum(x), x[:8], 3)(beyond(x) + 3),
    lambda x: BSpline(np.arange(9.0), x.reshape(6, 2), 2, "periodic")(beyond(x), 1),
    lambda x: make_interp_spline(knots(x), data(x))(beyond(x)),
    lambda x: make_interp_spline(knots(x), columns(x).T, 2, axis=1)(at(x)),
    lambda x: make_interp_spline(knots(x), data(x), bc_type=([(1, x[0])], "natural"))(at(x)),
    lambda x: [make_interp_spline(knots(x), data(x), k)(at(x)) for k in (1, 5)],
    lambda x: calculus(make_interp_spline(knots(x), data(x)), x),
    lambda x: interpolate.splev(at(x), interpolate.splrep(knots(X), data(X)), der=1),
    lambda x: interpolate.splev(beyond(x), interpolate.splrep(knots(x), data(x)), ext=3),
    lambda x: interpolate.InterpolatedUnivariateSpline(knots(x), data(x))(at(x)),
    lambda x: interpolate.UnivariateSpline(knots(X), data(X), s=0.1)(at(x)),
    lambda x: RegularGridInterpolator(grid(x), field(x))(points(x)),
    lambda x: RegularGridInterpolator(grid(X), field(X))((x[2], 2 * x[:3] + 1)),
    lambda x: RegularGridInterpolator(grid(x), field(x), "nearest")(points(x)),
    lambda x: RegularGridInterpolator(
        (knots(x)[::-1],), columns(x), bounds_error=False, fill_value=None
    )(beyond(x)),
    lambda x: RegularGridInterpolator(grid(x), field(x), "linear", False, x[0])(points(x) * 2),
    lambda x: interpolate.interpn(grid(x), field(x), points(x)),
    lambda x: interpolate.RectBivariateSpline(*grid(x), field(x))(at(x)[:3], [2.0, 2.5 + x[0]]),
    lambda x: interpolate.bisplev(2 + x[0], 2 + x[1], SURFACE),
    lambda x: interpolate.bisplev(2 + x[0], [2.0, 2.5 + x[1]], SURFACE, dx=1),
    lambda x: interpolate.RectBivariateSpline(*grid(X), field(X), kx=2).ev(*points(x).T, dy=1),
    lambda x: (
        integrate.trapezoid(data(x), knots(x)),
        integrate.trapezoid(field(x), dx=x[0], axis=0),
    ),
    lambda x: (integrate.simpson(data(x), x=knots(x)), integrate.simpson(x, dx=x[0])),
    lambda x: integrate.simpson(columns(x)[1:], x=knots(x)[1:], axis=0),
    lambda x: integrate.cumulative_trapezoid(data(x), knots(x), initial=0),
    lambda x: integrate.cumulative_simpson(data(x), x=knots(x), initial=x[0]),
    lambda x: integrate.cumulative_simpson(field(x), dx=0.3, axis=0),
    lambda x: integrate.romb(x[:9], x[9]),
)
EAGER = (
    lambda x: Akima1DInterpolator(knots(x), data(x))(at(x)),
    lambda x: make_interp_spline(knots(x), closed(x), bc_type="periodic")(beyond(x)),
    lambda x: make_interp_spline(knots(x), data(x), 0)(at(x)),
    lambda x: interpolate.make_lsq_spline(np.cumsum(x), x, [0, 0, 0, 4 * x[0], 12, 12, 12], 2, x)(
        at(x)
    ),
    lambda x: RegularGridInterpolator(grid(x), field(x), "pchip")(points(x)),
    lambda x: RegularGridInterpolator(grid(x), field(x), "cubic_legacy")(points(x)),
)


@table(*TRACEABLE, *EAGER)
def test_value_and_derivatives(program):
    check(program, step=1e-5)


@table(*TRACEABLE)
def test_traced_and_batched(program):
    check_transforms(program)


@pytest.mark.parametrize("method", ["slinear", "cubic", "quintic"])
def test_splines_on_a_grid(method):
    """SciPy finds their coefficients by iteration, so differences need the exact solver."""
    from scipy.sparse.linalg import spsolve

    def program(x):
        return RegularGridInterpolator(grid(x), field(x), method, solver=spsolve)(
            points(x), nu=(1, 0)
        )

    check(program, step=1e-5, same=1e-9)


@pytest.mark.parametrize("transform", [lambda f: f, tl.function])
def test_a_point_out_of_bounds_raises_as_in_scipy(transform):
    for f in (interp1d(knots(X), data(X)), RegularGridInterpolator([knots(X)], data(X))):
        slope = transform(tl.grad(lambda x, f=f: f(x).sum()))
        slope(np.array([2.0]))
        with pytest.raises(ValueError, match=r"bounds|range"):
            slope(np.array([20.0]))
