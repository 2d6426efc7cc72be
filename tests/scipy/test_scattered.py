"""Interpolation off a grid."""

import numpy as np
import pytest
from scipy import interpolate, spatial
from scipy.interpolate import LinearNDInterpolator, NearestNDInterpolator, RBFInterpolator

import tapelib as tl
from tests.support.numerical import assert_close
from tests.support.stock_scipy import X, check, check_transforms, table

POINTS = np.random.default_rng(3).uniform(0, [2, 3], (12, 2))
QUERIES = np.array([[0.9, 1.3], [1.1, 1.9], [0.5, 1.0], [5.0, 1.0]])
VALUES = np.cos(POINTS @ [[1, 2], [0.5, -1]])
TABLES = [
    LinearNDInterpolator(POINTS, VALUES, 0.5, rescale=True),
    LinearNDInterpolator(POINTS, VALUES[:, 0], 0.5),
    RBFInterpolator(POINTS, VALUES),
    RBFInterpolator(POINTS, VALUES[:, 0], neighbors=6),
    NearestNDInterpolator(POINTS, VALUES),
]


def points(x):
    return POINTS + np.outer(x, [0.1, -0.1])


def queries(x):
    return QUERIES + x[:8].reshape(4, 2) / 10


def reused(x):
    """New values spare a second triangulation."""
    tables = [
        kind(POINTS, y) for kind in (LinearNDInterpolator, NearestNDInterpolator) for y in (X, x)
    ]
    for each in tables:
        each.values = np.sin(x).reshape(each.values.shape)
    return [each(QUERIES[:3]) for each in tables]


PROGRAMS = (
    reused,
    lambda x: interpolate.griddata(POINTS, x, QUERIES, fill_value=x[0]),
    lambda x: interpolate.griddata(tuple(points(x).T), x, tuple(queries(x).T), "linear", 0, True),
    lambda x: interpolate.griddata(points(x), x * 1j, (x[:2, None], x[2:5]), "nearest"),
    lambda x: interpolate.griddata(x, np.sin(x), x[:3] / 2 + 0.4),
    lambda x: LinearNDInterpolator(spatial.Delaunay(POINTS), x.reshape(12, 1), 0)(x[0], 1.5),
    lambda x: LinearNDInterpolator(np.c_[points(x), x], VALUES * 1j, 0)([0.9, 1.5, 0.85]),
    lambda x: [f(queries(x)) * x[0] for f in TABLES],
    lambda x: RBFInterpolator(POINTS, x)(POINTS[:2]),
    lambda x: RBFInterpolator(points(x), np.outer(x, x[:2]), 7, x / 10, degree=2)(queries(x)),
)


@table(*PROGRAMS)
def test_value_and_derivatives(program):
    check(program)


@table(*PROGRAMS)
def test_traced_and_batched(program):
    check_transforms(program)


@pytest.mark.parametrize(
    "kernel",
    """cubic gaussian inverse_multiquadric inverse_quadratic linear multiquadric quintic
    thin_plate_spline""".split(),  # noqa: SIM905
)
def test_each_kernel(kernel):
    check(lambda x: RBFInterpolator(points(x), x, None, 0.01, kernel, 2 * x[0])(queries(x)))


def test_a_plane_has_its_slope_also_at_the_given_points():
    for kind in (LinearNDInterpolator, RBFInterpolator):
        plane = kind(POINTS, POINTS @ [2.0, -3.0])
        assert_close(tl.grad(lambda q, f=plane: f(q).sum())(POINTS), [[2, -3]] * 12, 1e-8)


def test_points_and_values_must_match():
    with pytest.raises(ValueError, match="number of values"):
        tl.grad(lambda x: interpolate.griddata(POINTS, x[1:], QUERIES).sum())(X)
