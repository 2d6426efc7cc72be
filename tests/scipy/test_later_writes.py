"""Some of SciPy's objects share the arrays that they were made from, and others copy them."""

import numpy as np
import pytest
from scipy import interpolate, optimize, sparse, stats

import tapelib as tl
from tests.support.numerical import assert_close, numerical_gradient

KNOTS, POINTS = np.linspace(0, 1, 6), np.array([0.13, 0.47, 0.82])
P = np.array([0.4, 0.9, 0.6])


def check(f, tolerance=1e-7):
    for transform in (tl.follow, tl.function):
        value, gradient = transform(tl.value_and_grad(f))(P)
        assert_close(value, f(P), tolerance)
        assert_close(gradient, numerical_gradient(f, P, 1e-4), tolerance)


def on_grid(knots, y, **options):
    table = interpolate.RegularGridInterpolator((knots,), y, **options)
    return lambda x: table(x[:, None])


OBJECTS = {
    "grid": lambda y: on_grid(KNOTS, y),
    "descending grid": lambda y: on_grid(KNOTS[::-1], y),
    "cubic grid": lambda y: on_grid(KNOTS, y, method="cubic", solver=sparse.linalg.spsolve),
    "line": lambda y: interpolate.make_interp_spline(KNOTS, y, 1),
    "strided line": lambda y: interpolate.make_interp_spline(KNOTS[::2], y[::2], 1),
    "curve": lambda y: interpolate.InterpolatedUnivariateSpline(KNOTS, y, k=1),
    "diagonal": lambda y: sparse.spdiags(y[:3], 0, 3, 3).dot,
    "copied diagonal": lambda y: sparse.diags_array(y[:3]).dot,
    "mean": lambda y: stats.multivariate_normal(y[:3]).logpdf,
    "covariance": lambda y: stats.multivariate_normal(np.ones(3), y[:3]).logpdf,
}


@pytest.mark.parametrize("is_tracked", [False, True])
@pytest.mark.parametrize("name", OBJECTS)
def test_a_write_to_the_data(name, is_tracked):
    def f(p):
        y = 2 + np.sin(KNOTS * (p[0] if is_tracked else 1))
        evaluate = OBJECTS[name](y)
        y[:] = 2 + np.cos(3 * KNOTS * p[1])
        return np.sum(evaluate(POINTS * p[2]) ** 2)

    check(f)


def test_a_frozen_normal_keeps_its_covariance_and_takes_a_new_mean():
    def f(p):
        fixed, moving = np.eye(2), np.diag(p[:2])
        first, second = (stats.multivariate_normal([0, 0], cov) for cov in (fixed, moving))
        fixed[0, 0] = moving[0, 0] = 5
        second.mean = p[1:]
        return first.logpdf(p[:2]) + second.pdf([0, 1])

    check(f)


RELATIVES = {
    "its class": lambda a: type(a)(a),
    "its class, copied": lambda a: type(a)(a, copy=True),
    "transpose": lambda a: a.T,
    "triplets": lambda a: a.tocoo(copy=False),
    "triplets, copied": lambda a: a.tocoo(copy=True),
    "same shape": lambda a: a.reshape(3, 3),
}


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.coo_array, sparse.dia_matrix])
@pytest.mark.parametrize("name", RELATIVES)
def test_a_write_to_a_sparse_matrix(name, kind):
    def f(p):
        a = kind(sparse.diags_array([p, p[:2] ** 2], offsets=[0, 1]).tocsr())
        b = RELATIVES[name](a)
        b.data *= p[1]
        a.setdiag(np.sin(p))
        return np.sum((a @ POINTS) * (b @ POINTS))

    check(f)


@pytest.mark.parametrize(
    "solve",
    [
        lambda a, b: optimize.nnls(a, b)[0],
        lambda a, b: optimize.minimize(lambda x: x @ x, b + 1, bounds=optimize.Bounds(b, 9)).x,
        lambda a, b: (
            optimize.minimize(
                lambda x: x @ x, b, constraints=optimize.LinearConstraint(a, b, b), tol=1e-12
            ).x
        ),
    ],
)
def test_a_write_after_a_solve(solve):
    def f(p):
        a, b = np.diag(p) + 0.1, p**2
        x = solve(a, b)
        a *= 2
        b += 1
        return x @ POINTS

    check(f, 1e-6)
