"""Sampled functions, polynomials, and the elementwise functions that are not ufuncs."""

import math

import numpy as np
import pytest
import scipy.special
from tapelib.numpy.polynomial.chebyshev import chebval

import tapelib as tl
from tapelib.errors import NoRuleError
from tests.support.like_numpy import assert_jacobian, assert_like_numpy
from tests.support.numerical import assert_close, numerical_gradient

nan, inf = np.nan, np.inf
TABLE = np.array([[1.5, 2.25, 4, 7.5, 9], [3, -8.5, 6.25, 2, -1], [5, 1, -4.5, 2.75, 8]])


def derivative(function, order):
    return derivative(tl.grad(function), order - 1) if order else function


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.diff(a, 7),
        lambda a: np.diff(a, -1),
        lambda a: np.diff(a > 2, prepend=True),
        lambda a: np.diff(a, axis=0, append=0),
        lambda a: np.ediff1d(a, [1, 2], 0.5),
        lambda a: np.gradient(a),
        lambda a: np.gradient(a, 2, a[0], edge_order=2),
        lambda a: np.gradient(a, np.arange(5) * 0.5, axis=1),
        lambda a: np.gradient(a[:2], edge_order=2),
        lambda a: np.gradient(a, a[0]),
        lambda a: np.gradient(a, a[0], axis=0),
        lambda a: np.trapezoid(a, a[0]),
        lambda a: np.trapezoid(a[0], a),
        lambda a: np.trapezoid(a[:, :1], dx=2),
        lambda a: np.interp(a, a[0], a[1]),
        lambda a: np.interp(a[0, 1], range(5), a[1] * 1j),
        lambda a: np.interp([nan, inf, -inf], a[0], a[1], -1, 1),
        lambda a: np.interp(np.arange(-1, 5, 0.5), [0, 1, 1, 3, 3], a[1]),
        lambda a: np.interp(a / 2, range(6), [-inf, -inf, 0, inf, 1, nan]),
        lambda a: np.interp(a, a[1], a[2], period=-7.25),
        lambda a: np.interp(a, a[1], a[2], period=0),
        lambda a: np.interp(a, [], []),
        lambda a: np.interp(a, a[0], a[1, :2]),
        lambda a: np.convolve(a[0], 2),
        lambda a: np.convolve(a[0], [nan, 1, 2], "same"),
        lambda a: np.convolve(a[0], []),
        lambda a: np.convolve(a, a),
        lambda a: np.convolve(a[0], a[1], "circular"),
        lambda a: np.unwrap(a),
        lambda a: np.unwrap(a, axis=0, period=4),
        lambda a: np.unwrap(a, 6, period=5),
        lambda a: np.polyval(a[0], a),
        lambda a: np.polyval(np.poly1d([1, 2]), a),
        lambda a: np.polyadd(a[0], 1),
        lambda a: np.polysub([1, 2], a[0]),
        lambda a: np.polymul([0, 0], a[0]),
        lambda a: np.polydiv(a[0], [2, 1, 1]),
        lambda a: np.polyder(a[0], -1),
        lambda a: np.polyint(a[0], 3, [1, 2]),
        lambda a: np.poly(a[1]),
        lambda a: np.poly(a[0, 0] + np.array([1j, -1j])),
        lambda a: np.poly(a),
        lambda a: np.roots(a[1] * np.array([0, 1, 1, 1, 0], a.dtype)),
        lambda a: np.vander(a[0], 3),
        lambda a: np.vander(a),
        lambda a: np.polyfit(a[0], a[1:].T, 2, full=True),
        lambda a: np.polyfit(a[0], a[1], 1, w=a[0], cov=True),
        lambda a: np.polyfit(a[0], a[1], 4, cov=True),
        lambda a: np.polyfit(a[0, :2], a[1, :2], 3),
        lambda a: np.polyfit(a[0], a[1, :2], 1),
        lambda a: np.sinc(a - a[0]),
        lambda a: np.i0(a),
        lambda a: np.i0(a * 1j),
        lambda a: np.nan_to_num(a),
        lambda a: np.nan_to_num(a[0, :3] + np.array([nan, complex(1, inf), -inf]), nan=2),
        lambda a: (np.nan_to_num(b := a[0, :2] + np.array([nan, inf]), False, posinf=3), b),
        lambda a: np.real_if_close(a + 1e-20j),
        lambda a: np.emath.sqrt(a),
        lambda a: np.emath.power(a, -2),
        lambda a: np.emath.logn(-2, a),
    ],
)
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
def test_values_and_errors_are_numpys(function, dtype):
    assert_like_numpy(function, TABLE.astype(dtype))


@pytest.mark.parametrize("function", [np.convolve, np.correlate])
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_filters_of_all_lengths(function, mode):
    for left in range(1, 6):
        for right in range(1, 6):
            a, v = TABLE[1, :left], TABLE[2, :right]
            assert_like_numpy(lambda a, v: function(a, v, mode), a + 1j, v - 2j)
            expected = np.transpose([function(unit, v, mode) for unit in np.eye(left)])
            assert_jacobian(lambda a, v=v: function(a, v, mode), a, expected)


def test_a_dropped_part_of_a_convolution_may_hold_nans():
    def smoothed(taps):
        return np.convolve([1, 2, nan, inf], taps, "valid")[0]

    assert_jacobian(smoothed, [3, 4], [2, 1])


@pytest.mark.parametrize("edge_order", [1, 2])
def test_evenly_spaced_coordinates_each_have_a_derivative(edge_order):
    def total(x):
        return np.gradient(TABLE[1], x, edge_order=edge_order) @ TABLE[2]

    assert_jacobian(total, np.arange(5), numerical_gradient(total, np.arange(5)), 1e-8)


def test_interp_at_and_beyond_its_knots():
    # A knot has the slope of the segment that it starts, and the last that of the one it ends.
    x = [-1, 0, 1, 3, 4, inf]
    assert_jacobian(lambda x: np.interp(x, [0, 1, 3], [0, 2, 8]), x, np.diag([0, 2, 3, 3, 0, 0]))
    assert_jacobian(
        lambda fp: np.interp(x, [0, 1, 3], fp), [0, 2, 8], np.eye(3)[[0, 0, 1, 2, 2, 2]]
    )


def test_interp_ignores_segments_that_it_does_not_use():
    assert_jacobian(
        lambda fp: np.interp([0.25, 1], [0, 1, 2, 2], fp),
        [0, 2, nan, inf],
        [[0.75, 0.25, 0, 0], [0, 1, 0, 0]],
    )


def test_interp_between_an_infinite_knot_and_a_finite_one():
    def f(fp):
        return np.interp([-inf, -5, 0.5, 7], [-inf, 0, 1, inf], fp)

    assert_jacobian(f, [1, 2, 4, 8], [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0.5, 0.5, 0], [0, 0, 1, 0]])
    assert list(f(tl.constant([1.0, 2, 4, 8]))) == [1, 2, 3, 4]


def test_unwrap_at_a_jump_of_half_a_period():
    assert_jacobian(np.unwrap, [0, np.pi, 0], np.eye(3))


@pytest.mark.parametrize("order", range(1, 7))
def test_sinc_to_high_order_at_near_and_far_from_zero(order):
    # sinc(x) is the integral of cos(pi x t) over t from 0 to 1.
    nodes, weights = np.polynomial.legendre.leggauss(60)
    rates = np.pi * (nodes + 1) / 2
    for x in (0.0, 1e-300, 1e-7, 0.01, 0.3, -0.33, 1.2, 2.0, 11.5):
        expected = weights @ (rates**order * np.cos(rates * x + order * np.pi / 2)) / 2
        assert_close(derivative(np.sinc, order)(x), expected, 1e-14 * np.pi**order)


@pytest.mark.parametrize("order", range(1, 5))
def test_i0_to_high_order(order):
    for x in (0.0, 1e-9, -0.5, 8.0, -30.0, 690.0):
        assert_close(derivative(np.i0, order)(x), scipy.special.ivp(0, x, order))


def test_replaced_entries_take_the_derivative_of_their_replacement():
    assert_jacobian(
        lambda x: np.nan_to_num(x[1:], nan=x[0]),
        [1, nan, inf, 2],
        [[1, 0, 0, 0], [0] * 4, [0, 0, 0, 1]],
    )


def test_powers_of_zero():
    assert_close(tl.hessian(lambda x: np.vander(x, 4) @ [4, 3, 2, 1])(np.zeros(1)), [[[6]]])


def test_roots_move_with_zero_coefficients():
    # The root r of x² - 2x moves by -r**k / p'(r) with the coefficient of x**k.
    assert_jacobian(np.roots, [0, 1, -2, 0], [[-4, -2, -1, -0.5], [0, 0, 0, 0.5]])


def test_a_simple_root_beside_a_double_one():
    assert_jacobian(lambda p: np.roots(p)[0], [1, -2, 0, 0], [-2, -1, -0.5, -0.25])


def test_the_characteristic_polynomial_of_a_defective_matrix():
    expected = [np.zeros((2, 2)), -np.eye(2), [[3, 0], [-1, 3]]]
    assert_jacobian(np.poly, [[3, 1], [0, 3]], expected)


@pytest.mark.parametrize(
    "function", [lambda p: np.polymul(p, [1, 2]), lambda p: np.polydiv(p, [1, 0, 1])[1]]
)
def test_a_tracked_leading_zero_is_not_dropped(function):
    p = np.array([0.0, 1, 0, 5])
    assert_close(function(tl.constant(p)), function(p))
    with pytest.raises(NoRuleError, match="leading coefficient"):
        tl.vjp(function, p)


def test_a_poly1d_holds_a_tracked_result():
    assert_close(tl.grad(lambda p: np.polyadd(p, np.poly1d([1, 2]))(3.0))(np.ones(2)), [3, 1])


def test_the_slope_of_a_fitted_line():
    x = np.array([0.0, 1, 2, 5])
    centred = x - x.mean()
    assert_jacobian(lambda y: np.polyfit(x, y, 1)[0], np.zeros(4), centred / (centred @ centred))


def test_the_polynomial_drop_in_evaluates_each_series_at_each_point():
    # T2 = 2x² - 1 and T3 = 4x³ - 3x.
    series = np.eye(4)[:, 2:]
    assert_jacobian(lambda x: chebval(x, series), [0, 2], [np.diag([0, 8]), np.diag([-3, 45])])
    assert_jacobian(lambda c: tl.numpy.polynomial.polynomial.polyval(2, c), [0, 0, 0], [1, 2, 4])


def test_emath_follows_numpys_side_of_the_branch_cut():
    assert_jacobian(lambda x: np.emath.arccos(x).imag, 2, -1 / math.sqrt(3))
    assert_jacobian(lambda x: np.emath.sqrt(x).imag, -4, -0.25)


def test_poly1d_does_not_drop_a_tracked_leading_zero():
    slopes = tl.grad(lambda c: np.poly1d(c)(2.0))
    np.testing.assert_array_equal(slopes(np.array([3.0, 0.0])), [2, 1])
    with pytest.raises(NoRuleError, match=r"Write np\.polyval"):
        slopes(np.array([0.0, 1.0]))
