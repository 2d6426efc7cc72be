"""Recorders that see a backward pass, but were not there when the function ran."""

import numpy as np
import pytest

import tapelib as tl
from tapelib.errors import StateError
from tests.support.numerical import assert_close, numerical_gradient

POINT = np.array([[0.9, 0.2], [0.3, 1.4]])


def with_writes(x):
    y = np.exp(x)
    y[0] *= y[1]
    return np.sum(y**2)


FUNCTIONS = [
    lambda x: np.sum(np.tanh(x @ x) * x),
    lambda x: np.sum(np.exp(x)),
    lambda x: np.sum(np.linalg.eigh(x @ x.T)[1][0] ** 2 * [1, 3]),
    lambda x: np.linalg.slogdet(x * x)[1],
    with_writes,
    tl.function(lambda x: np.sum(np.cos(x * x))),
    lambda x: np.sum(tl.vmap(lambda row: np.sin(row @ row))(x)),
]
softplus = tl.custom_gradient(lambda x: (np.log1p(e := np.exp(x)), lambda g: g * e / (1 + e)))


def recorded(f, x):
    with tl.GradientTape() as tape:
        tape.watch(x)
        return tape, f(x)


@pytest.mark.parametrize("f", FUNCTIONS)
@pytest.mark.parametrize("method", ["gradient", "jacobian"])
def test_a_late_tape_gets_the_whole_second_derivative(f, method):
    x = tl.constant(POINT)
    first, y = recorded(f, x)
    with tl.GradientTape() as second:
        second.watch(x)
        penalty = np.sum(getattr(first, method)(y, x) ** 2)
    expected = numerical_gradient(lambda x: np.sum(tl.grad(f)(x) ** 2), POINT)
    assert_close(second.gradient(penalty, x), expected, 1e-6)


def test_a_late_tape_watches_the_variables_that_the_rules_read():
    x, w = tl.constant(0.5), tl.Variable(1.5)
    first, y = recorded(lambda x: np.sin(w * w * x), x)
    with tl.GradientTape(persistent=True) as second:
        slope = first.gradient(y, x)
        earlier = 2 * y
    assert_close(second.gradient(slope, w), 3 * np.cos(1.125) - 2.25 * 1.5 * np.sin(1.125))
    assert second.gradient(earlier, w) is None


def test_a_tape_that_was_paused_for_the_function_is_late_too():
    w = tl.Variable(0.5)
    with tl.GradientTape() as second:
        with second.stop_recording():
            first, y = recorded(lambda w: np.exp(3 * w), w)
        slope = first.gradient(y, w)
    assert_close(second.gradient(slope, w), 9 * np.exp(1.5))


def test_a_rule_that_may_hold_earlier_values_is_refused_only_where_it_counts():
    x, seed = tl.constant(0.5), tl.constant(2.0)
    first, y = recorded(softplus, x)
    with tl.GradientTape(persistent=True) as second:
        second.watch([x, seed])
        slope = 3 * first.gradient(y, x, seed)
    assert_close(second.gradient(slope, seed), 3 / (1 + np.exp(-0.5)))
    with pytest.raises(StateError, match="after the function had run"):
        second.gradient(slope, x)


def test_a_late_accumulator_is_refused_unless_the_rules_read_inputs_only():
    x = tl.constant(2.0)
    tapes = [recorded(f, x) for f in (lambda x: 2 * x**3, lambda x: np.sin(x * x))]
    with tl.ForwardAccumulator(x, 1.0) as acc:
        simple, nested = [tape.gradient(y, x) for tape, y in tapes]
        nested = nested + x
    assert_close(acc.jvp(simple), 24)
    with pytest.raises(StateError, match="after the function had run"):
        acc.jvp(nested)


def test_an_accumulator_that_was_there_is_not_late_for_a_step_without_a_tangent():
    x = tl.constant(2.5)
    with tl.ForwardAccumulator(x, 1.0) as acc:
        tape, y = recorded(lambda x: np.floor(x) * x * x, x)
        slope = tape.gradient(y, x)
    assert_close(acc.jvp(slope), 4)


def test_a_late_tape_differentiates_the_pullback_of_vjp():
    x, w = tl.constant(2.0), tl.Variable(0.5)
    _, pullback = tl.vjp(lambda x: np.sin(x * w), x)
    with tl.GradientTape() as tape:
        tape.watch(x)
        (slope,) = pullback(1.0)
    assert_close(tape.gradient(slope, x), -0.25 * np.sin(1))
    # The pullback has kept only what the derivative by x needs.
    with tl.GradientTape() as tape:
        tape.watch(w)
        (slope,) = pullback(1.0)
    with pytest.raises(StateError, match="after the function had run"):
        tape.gradient(slope, w)
