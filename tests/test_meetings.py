"""Where two features meet, and each is right alone."""

import numpy as np
import pytest
from scipy import integrate, interpolate, optimize, stats

import tapelib as tl
from tapelib import runtime
from tests.support.numerical import assert_close, numerical_gradient


def test_forward_mode_through_a_function_that_a_batch_shares():
    sine = tl.function(np.sin)

    def f(x):
        return tl.vmap(lambda c: c * sine(x))(np.array([1.0, 2.0]))

    assert_close(tl.jvp(f, (0.8,), (1.0,))[1], np.cos(0.8) * np.array([1, 2]))


@pytest.mark.parametrize("outer", [tl.vmap, tl.function])
def test_a_root_under_two_transforms_that_hide_values(outer):
    def cube_root(a):
        return optimize.brentq(lambda r: r**3 - a, 0, 9, xtol=1e-15)

    own = tl.implicit_root(lambda r, a: r**3 - a, lambda a: np.cbrt(np.asarray(a)))
    a = np.array([[1.0, 8.0], [27.0, 2.0]])
    for f in (cube_root, own):
        found = outer(tl.vmap(tl.grad(f)))(a if outer is tl.vmap else a[0])
        assert_close(found, (a if outer is tl.vmap else a[0]) ** (-2 / 3) / 3)


def test_the_tangent_of_an_ode_under_an_asynchronous_executor():
    def decayed(k):
        return integrate.solve_ivp(lambda t, y: -k * y, (0, 1), [1.0], rtol=1e-10).y[0, -1]

    with runtime.Executor(asynchronous=True):
        assert_close(tl.jvp(decayed, (0.5,), (1.0,))[1], -np.exp(-0.5), 1e-5)


def test_a_rerun_does_not_see_what_np_empty_held():
    def f(x):
        np.full(4, np.random.default_rng().normal())
        y = np.empty(4)
        y[:] = x
        return interpolate.CubicSpline([0, 1, 2, 3], y * np.arange(4))(1.5)

    assert_close(tl.grad(tl.recompute_grad(f))(2.0), 1.5)


def test_an_array_that_only_a_cycle_holds_has_not_outlived_vmap():
    def f(x):
        table = np.zeros(2)
        table[1] = x

        def power(n):
            return table[1] * power(n - 1) if n else 1.0

        return power(3)

    assert_close(tl.vmap(tl.grad(f))(np.array([1.0, 2.0])), [3, 12])


@pytest.mark.parametrize("transform", [tl.vmap, lambda f: lambda xs: list(map(tl.function(f), xs))])
def test_the_extreme_by_a_key(transform):
    def f(x):
        return (
            max(x, key=abs) + 10 * min(x[0], x[1], key=lambda v: -v) + len(max("a", "bb", key=len))
        )

    xs = np.array([[1.0, -3.0, 3.0], [2.0, 5.0, -1.0]])
    assert_close(transform(f)(xs), [9, 57])


@pytest.mark.parametrize("transform", [tl.vmap, lambda f: lambda xs: list(map(tl.function(f), xs))])
def test_a_function_of_scipys_that_has_to_see_the_values(transform):
    def f(x):
        return stats.skew(x) + stats.hmean(x**2) + stats.linregress(np.arange(4), x).pvalue

    xs = np.array([[1.0, -3.0, 3.5, 0.5], [2.0, 5.0, -1.0, 0.3]])
    assert_close(transform(tl.grad(f))(xs), [numerical_gradient(f, x, 1e-5) for x in xs], 1e-6)


def test_the_pullback_of_a_root_can_be_traced_later():
    root = tl.implicit_root(lambda r, a: r**3 - a, np.cbrt)
    assert_close(tl.function(tl.vjp(root, 8.0)[1])(12.0)[0], 1.0)


@pytest.mark.parametrize("transform", [tl.vmap, lambda f: lambda xs: list(map(tl.function(f), xs))])
def test_pieces_and_an_order_that_depend_on_the_values(transform):
    def f(x):
        y = np.piecewise(x, [x < 0, x > 2], [lambda v: v - v.mean(), np.log, 0.5])
        return (
            y @ np.arange(4) + sorted(2 * v for v in x)[1] + np.piecewise(x[0], x[0] > 1, [np.sin])
        )

    xs = np.array([[1.5, -3.0, 3.5, -0.5], [-2.0, 5.0, -1.0, 0.3]])
    assert_close(transform(f)(xs), [f(x) for x in xs])
    assert_close(transform(tl.grad(f))(xs), [numerical_gradient(f, x, 1e-5) for x in xs], 1e-6)


def test_a_lambda_with_stars_is_found_beside_one_without():
    assert tl.grad(lambda a: (lambda x, *more, **named: float(x) * 2)(a))(1.0) == 2


def test_a_tensor_leaves_a_comparison_to_an_operand_that_opts_out():
    class Limit:
        __array_ufunc__ = None

        def __le__(self, other):
            return "asked"

    assert (tl.constant(1.0) >= Limit()) == "asked"


def test_an_error_in_a_loop_that_has_no_round_is_not_raised():
    def f(x):
        while x > 1:
            x = {}["absent"]
        return 2 * x

    traced = tl.function(f)
    assert traced(0.25) == 0.5
    with pytest.raises(KeyError, match="absent"):
        traced(2.0)


def test_the_search_for_singular_points_gives_no_warning_of_its_own():
    value, _ = tl.value_and_grad(lambda z: np.arccos(z).real)(complex(np.inf, 0))
    assert value == np.arccos(complex(np.inf, 0)).real
