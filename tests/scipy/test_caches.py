"""What a solver's callback has cached keeps its derivative, or its use raises."""

import functools
import weakref

import numpy as np
import pytest

import tapelib as tl
from tapelib.errors import StateError
from tests.support.numerical import assert_close

integrate = pytest.importorskip("scipy.integrate")
optimize = pytest.importorskip("scipy.optimize")

TIGHT = {"rtol": 1e-10, "atol": 1e-12}


class Soil:
    def __init__(self, n):
        self.n = n

    @functools.cached_property
    def square(self):
        return self.n**2

    @functools.cached_property
    def doubled(self):
        return np.array([2 * self.square])

    @functools.cached_property
    def history(self):
        return []


def by_property(n):
    soil = Soil(n)
    return lambda: soil.square


def by_two_properties(n):
    soil = Soil(n)
    return lambda: soil.doubled[0] / 2


def by_cache(n):
    @functools.cache
    def power(k):
        return 1.0 if k == 0 else power(k - 1) * n

    return lambda: power(2)


def falls_to(limit):
    def event(t, y):
        return y[0] - limit()

    event.terminal = True
    return integrate.solve_ivp(lambda t, y: -y, (0, 9), [9.0], events=event, **TIGHT).t_events[0][0]


# Each with its derivative at 1.5.
SOLVES = {
    "quad": (lambda m, n: integrate.quad(lambda h: m() * h + n, 0, 1)[0], 2.5),
    "brentq": (lambda m, n: optimize.brentq(lambda h: m() * h + n - 3, -9, 9), -4 / 3),
    "fsolve": (lambda m, n: optimize.fsolve(lambda h: m() * h + n - 3, [0.0])[0], -4 / 3),
    "solve_ivp": (
        lambda m, n: integrate.solve_ivp(lambda t, y: m() + n + 0 * y, (0, 1), [0.0]).y[0, -1],
        4.0,
    ),
}
MODES = {"reverse": tl.grad, "forward": lambda f: lambda x: tl.jvp(f, [x], [1.0])[1]}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("cached", [by_property, by_two_properties, by_cache])
@pytest.mark.parametrize("solver", SOLVES)
def test_a_cache_that_the_callback_fills(solver, cached, mode):
    solve, slope = SOLVES[solver]
    np.testing.assert_allclose(MODES[mode](lambda n: solve(cached(n), n))(1.5), slope, 1e-6)


@pytest.mark.parametrize("cached", [by_property, by_two_properties])
@pytest.mark.parametrize("solver", SOLVES)
def test_a_cached_property_serves_the_rest_of_the_program(solver, cached):
    solve, slope = SOLVES[solver]

    def f(n):
        square = cached(n)
        return solve(square, n) + solve(square, n) + square()

    np.testing.assert_allclose(tl.grad(f)(1.5), 2 * slope + 3, 1e-6)


def test_one_that_an_event_fills():
    np.testing.assert_allclose(tl.grad(lambda n: falls_to(by_property(n)))(1.5), -4 / 3, 1e-6)
    with pytest.raises(StateError, match="stored was used afterwards"):
        tl.grad(lambda n: falls_to(by_cache(n)))(1.5)


def test_a_cached_log_keeps_its_entries():
    lengths = []

    def f(n):
        soil = Soil(n)

        def residual(h):
            soil.history.append(n * h)
            return n * h - 3

        root, report = optimize.brentq(residual, -9, 9, full_output=True)
        lengths.append((len(soil.history), report.function_calls))
        return root

    assert_close(tl.grad(f)(1.5), -4 / 3)
    [(logged, calls)] = lengths
    assert logged >= calls > 0


def test_a_cache_that_cannot_be_put_back_is_no_constant():
    def f(n):
        store = weakref.WeakKeyDictionary()
        return optimize.brentq(lambda h: store.setdefault(Soil, n**2) * h + n - 3, -9, 9)

    with pytest.raises(StateError, match="stored was used afterwards"):
        tl.grad(f)(1.5)
