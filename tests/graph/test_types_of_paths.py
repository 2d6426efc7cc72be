"""Variables whose type is not the same on all paths, or in all rounds of a loop."""

import numpy as np
import pytest

import tapelib as tl
from tapelib.errors import ConversionError
from tests.support.numerical import assert_close, numerical_gradient

# For the last, the loops whose length it decides have no round.
RATES = np.array([0.11, 0.23, 0.017])


def stepped(y, rate):
    """While `y` holds integers, so does the slope."""
    slope = np.zeros_like(y)
    slope[0], slope[1] = -0.37 * y[0], 0.21 * y[1]
    return y + rate * slope


def fixed_length(rate):
    y = np.array([10, 5])
    for _ in range(20):
        y = stepped(y, rate)
    return y[0] * y[1] * rate


def until_small(rate):
    y = np.array([10, 5])
    while y[0] * rate > 0.3:
        y = stepped(y, rate)
    return y[0] * y[1] * rate


def traced_length(rate):
    y = np.array([10, 5])
    for i in range(int(30 * rate)):
        y = stepped(y, rate * (i + 1))
    return y[0] * y[1] * rate


def with_jumps(rate):
    y = np.array([10, 5])
    for i in range(int(30 * rate)):
        y = stepped(y, rate)
        if y[0] < 9.5 and i < 2:
            break
        if rate < 0.2:
            continue
        y = y * 1.5
    else:
        y = y + 1
    return y[0] * y[1] * rate


def with_a_return(rate):
    y = np.array([10, 5])
    while y[1] * rate < 2 and rate > 0.05:
        y = stepped(y, rate)
        if y[0] < 9.5:
            return y[1] * rate
    return y[0] * rate


def after_a_break(rate):
    y = np.array([10, 5])
    for _ in range(50):
        if rate < 0.05:
            break
        y = stepped(y, rate)
    return y[0] * y[1] * rate


LOOPS = [fixed_length, until_small, traced_length, with_jumps, with_a_return, after_a_break]


@pytest.mark.parametrize("f", LOOPS)
def test_a_first_round_on_integers_truncates_as_it_does_plainly(f):
    values = list(map(f, RATES))
    assert_close(tl.vmap(f)(RATES), values)
    graph = tl.function(f).trace(RATES[0])
    assert_close([graph(rate) for rate in RATES], values)
    slope = tl.grad(graph)
    assert_close(list(map(slope, RATES)), [numerical_gradient(f, x, 1e-6) for x in RATES], 1e-5)


def test_a_write_after_the_loop_is_refused_only_if_that_has_left_the_integers():
    def f(rate):
        y = start = np.array([10, 5])
        while y[0] * rate > 0.3:
            y = y * (1 - rate)
        y[1] = 2.5
        return y[1] * y[0] + start[1]

    assert_close(tl.vmap(f)(RATES[:2]), list(map(f, RATES[:2])))
    with pytest.raises(ValueError, match="Start it with floats"):
        tl.vmap(f)(RATES)
    traced = tl.function(f)
    assert_close(list(map(traced, RATES)), list(map(f, RATES)))


def writes_after_a_branch(rate):
    y = np.array([1, 2]) if rate > 0.15 else np.array([1.5, 2]) * rate
    y[0] = 2.7
    return y[0] * rate


def asks_after_a_loop(rate):
    total = 0
    while total + rate < 0.15:
        total = total + rate
    return rate * isinstance(total, int)


def asks_in_a_loop(rate):
    total = 0
    while total + rate < 0.2:
        total = total + (rate if isinstance(total, float) else rate / 3)
    return total * 1.0


def asks_after_max(rate):
    return rate * isinstance(max([1, 8 * rate], key=abs), int)


def asks_after_a_sort(rate):
    return rate * isinstance(sorted([1, 8 * rate])[0], int)


@pytest.mark.parametrize(
    "f",
    [writes_after_a_branch, asks_after_a_loop, asks_in_a_loop, asks_after_max, asks_after_a_sort],
)
def test_what_depends_on_the_type_needs_python(f):
    traced = tl.function(f)
    assert_close([traced(rate) for rate in RATES], list(map(f, RATES)))
    with pytest.raises(ConversionError, match="chosen by the data"):
        tl.vmap(f)(RATES)


def test_numpy_may_ask_in_order_to_convert():
    line = np.polynomial.Polynomial([0.2, 0.5])

    def f(rate):
        total = 0
        while total + rate < 0.2:
            total = total + rate * line(total)
        return line(total) + line(1 if rate > 0.15 else rate)

    assert_close(tl.vmap(f)(RATES), list(map(f, RATES)))


def test_a_write_that_loses_nothing_is_the_same_on_all_paths():
    def f(rate):
        y = np.array([1, 2]) if rate > 0.15 else np.array([1.5, 2]) * rate
        y[0] = 0.0
        y[1] = 3
        return y * rate

    assert_close(tl.vmap(f)(RATES), list(map(f, RATES)))


def test_choosing_between_chosen_numbers_takes_no_longer_each_time():
    def f(rate):
        low, high = 0, rate
        for _ in range(60):
            low, high = min(low, high), max(low, high)
        return high - low

    assert_close(tl.vmap(f)(RATES), RATES)
