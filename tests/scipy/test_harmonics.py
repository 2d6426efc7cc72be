"""Spherical harmonics and Legendre functions."""

import numpy as np
import pytest
from scipy import special

import tapelib as tl
from tapelib.errors import NoRuleError
from tests.support.numerical import assert_close
from tests.support.stock_scipy import check, check_transforms, table

DEGREES, ORDERS = np.arange(5)[:, None, None], np.arange(-4, 5)[:, None]
PROGRAMS = (
    lambda x: special.sph_harm_y(DEGREES, ORDERS, 3 * x[:6] - 1, x[6:]),
    lambda x: special.sph_harm_y(90, -31, x[0], 0.3),
    lambda x: (special.sph_legendre_p(3, 2, x), special.legendre_p(4, x)),
    lambda x: np.nan_to_num(special.lpmv(ORDERS, DEGREES, x[:4] - 0.7)) / 100,
    lambda x: special.lpmv(1, -3.0, x / 2),
)


@table(*PROGRAMS)
def test_value_and_derivatives(program):
    check(program)


@table(*PROGRAMS)
def test_traced_and_batched(program):
    check_transforms(program)


def test_at_the_poles():
    # P₂⁰ is (3x² - 1) / 2, P₂² is 3 (1 - x²), and Y₁¹ is a multiple of sin θ.
    ends = np.array([-1.0, 1.0])
    assert_close(tl.grad(lambda x: special.lpmv(0, 2, x).sum())(ends), 3 * ends)
    assert_close(tl.hessian(lambda x: special.lpmv(2, 2, x).sum())(ends), -6 * np.eye(2))
    slope = tl.grad(lambda theta: special.sph_harm_y(1, 1, theta, 0).real)(0.0)
    assert_close(slope, -np.sqrt(3 / (8 * np.pi)))


def test_the_degree_is_a_whole_constant():
    with pytest.raises(NoRuleError, match="degree"):
        tl.grad(lambda n: special.lpmv(1, n, 0.3))(2.0)
    with pytest.raises(ValueError, match="whole"):
        tl.grad(lambda x: special.lpmv(1, 2.5, x))(0.3)
