"""`solve_bvp`."""

import numpy as np
import pytest
from scipy.integrate import solve_bvp

import tapelib as tl
from tests.support.numerical import assert_close
from tests.support.stock_scipy import check, table

MESH, FLAT = np.linspace(0, 1, 9), np.zeros((2, 9))


def bratu(x):
    def rate(t, y):
        return np.vstack([y[1], -x[0] * np.exp(y[0]) + x[1] * t])

    found = solve_bvp(rate, lambda a, b: [a[0] - x[2] / 9, b[0]], MESH * x[3], FLAT, tol=1e-8)
    return found.sol(x[4:7] / 4), found.sol(0.3, 1), found.y[:, 0], found.yp[:, -1], found.x[-1]


def string(x):
    def rate(t, y, p):
        return y[1], -(p[0] ** 2) * (1 + x[0] * t) * y[0]

    def ends(a, b, p):
        return np.array([a[0], b[0], a[1] - x[1] * p[0]])

    found = solve_bvp(
        rate, ends, MESH, np.stack([np.sin(3 * MESH), np.cos(3 * MESH)]), [3], tol=1e-7
    )
    return found.p, found.sol(0.4)


def pellet(x):
    def rate(t, y):
        return np.stack([y[1], x[0] * y[0] ** 2])

    singular = np.diag([0, -2.0])
    found = solve_bvp(
        rate, lambda a, b: [a[1], b[0] - x[1]], MESH, FLAT + x[2], S=singular, tol=1e-8
    )
    return found.y[0, 0], found.y[1, -1]


@table(bratu, string, pellet)
def test_value_and_derivatives(program):
    check(program, 1e-6)


def tip(k, tol=1e-3, **options):
    """That of a fin, which is 1 / cosh(k)."""
    rate, ends = lambda t, y: [y[1], k * k * y[0]], lambda a, b: [a[0] - 1, b[1]]
    return solve_bvp(rate, ends, MESH, FLAT, tol=tol, **options).y[0, -1]


@pytest.mark.parametrize("tol", [1e-3, 1e-9])
def test_as_accurate_as_asked(tol):
    slope = tl.function(tl.grad(lambda k: tip(k, tol, max_nodes=9000)))
    for k in (2.0, 3.0):
        assert_close(slope(k), -np.tanh(k) / np.cosh(k), tol)


def test_a_problem_with_no_solution_has_no_derivative():
    def middle(heat):
        rate, ends = lambda t, y: [y[1], -heat * np.exp(y[0])], lambda a, b: [a[0], b[0]]
        return solve_bvp(rate, ends, MESH, FLAT, max_nodes=30).sol(0.5)[0]

    with pytest.raises(ValueError, match="solve_bvp"), np.errstate(all="ignore"):
        tl.grad(middle)(5.0)
