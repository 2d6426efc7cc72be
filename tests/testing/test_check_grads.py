"""`check_grads` and `check_function`. Warnings are errors here, so a pass is a silent one."""

import dataclasses
import math
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tapelib as tl
from tapelib.testing import InconclusiveWarning, check_function, check_grads
from tests.support.unfollowed import as_float

X = np.array([0.3, -1.2, 2.5])


def with_rule(function, rule):
    @tl.custom_gradient
    def mine(x):
        return function(x), lambda g: rule(g, x)

    return mine


slightly_off = with_rule(np.sin, lambda g, x: 1.0001 * g * np.cos(x))


def failure(f, *args, **options):
    with pytest.raises(AssertionError) as caught:
        check_grads(f, args, **options)
    return str(caught.value)


def both_values(message):
    return [float(number) for number in re.findall(r"gives? (\S+)", message)[:2]]


@dataclasses.dataclass
class Model:
    weights: np.ndarray
    name: str


@pytest.mark.parametrize(
    ("f", "args"),
    [
        (lambda z: abs(z) ** 2 * z, (X + 1j,)),
        (np.exp, (X.astype(np.float32),)),
        (np.exp, ((X + 1j).astype(np.complex64),)),
        (lambda x: np.exp(x.astype(np.float32)), (X,)),
        (lambda x: np.log(x).sum(), (np.array([1e-30, 1, 1e30]),)),
        (lambda x: 1e200 * np.sin(1e-90 * x), (1e90,)),
        (lambda x: 1e12 + x, (1.0,)),
        (np.sin, (1e8,)),
        (np.tanh, (30.0,)),
        (lambda x: np.sin(x) / x, (1e-9,)),
        (lambda x: x**3, (0.0,)),
        (np.arcsin, (0.999,)),
        (np.max, (np.array([1.0, 1.001]),)),
        (lambda x: np.sum(x - x.mean()), (X,)),
        (np.linalg.cholesky, (np.array([[1, 0.99], [0.99, 1]]),)),
        (lambda x: x[x > 0], (X,)),
        (lambda x: (np.argmax(x), x * x), (X,)),
        (lambda m, n, ys: {"a": m.weights**n, "b": np.sum(ys)}, (Model(X, "m"), 2, [1.0, 2.0])),
        (np.sin, (pd.Series(X),)),
        (np.sin, (tl.Variable(X),)),
        (np.sin, (np.broadcast_to(X[::-1], (2, 3)),)),
        (np.sin, (np.zeros(0),)),
        (lambda x: np.sum(np.sin(x)), (np.linspace(0, 9, 20_000),)),
        (lambda x: tl.grad(lambda y: np.sum(x * y**3))(x), (X,)),
    ],
)
def test_right_derivatives_pass_in_silence(f, args):
    check_grads(f, args)


def test_arguments_are_copied_for_each_evaluation():
    def f(x, counts):
        counts += 1
        x *= x * counts
        return x

    x, counts = X.copy(), np.arange(3)
    check_grads(f, (x, counts))
    check_grads(f, (x, counts), grad=lambda x, counts: np.diag(2 * x * (counts + 1)))
    assert (x.tolist(), counts.tolist()) == (X.tolist(), [0, 1, 2])


def test_the_callers_tape_sees_nothing():
    w = tl.Variable(2.0)
    with tl.GradientTape() as tape:
        check_grads(lambda x: w * x, (X,))
    assert tape.watched_variables() == ()


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_failure_names_the_entry_the_mode_the_values_and_the_rule(mode):
    def f(a, p):
        return np.sum(a * np.exp(p["w"][0])) + slightly_off(2 * p["w"][1, 2])

    message = failure(f, 1.0, {"w": np.ones((2, 3))}, modes=[mode])
    assert "by args[1]['w'][1, 2]," in message
    assert f"  {mode} mode gives" in message
    assert both_values(message) == pytest.approx([2.0002 * math.cos(2), 2 * math.cos(2)])
    assert "custom rule of mine" in message
    assert "+ slightly_off(2 *" in message


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (slightly_off, X.astype(np.float32)),
        (lambda x: 1e-20 * slightly_off(x), X),
        (lambda x: 1e4 + slightly_off(x), X),
        (lambda x: 1 + slightly_off(x), 1e-30),
        (lambda x: slightly_off(1e9 * x), 1e-9),
        (slightly_off, 1e5),
        (lambda x: np.stack([1e15 * x[0], slightly_off(x[1])]), X),
        (lambda x: np.sum(np.abs(x[:2])) + slightly_off(x[2]), np.array([0.0, 0.0, 1.0])),
        (lambda x: np.sum(x) + slightly_off(x[777]), np.ones(1000)),
    ],
)
def test_a_small_fault_is_found_at_any_scale(f, x):
    actual, expected = both_values(failure(f, x, modes=["reverse"]))
    assert 1.00001 < actual / expected < 1.00011


def test_a_missing_conjugate():
    message = failure(with_rule(lambda z: z * z, lambda g, z: 2 * z * g), 3 + 4j)
    actual, expected = both_values(message)
    assert ".imag" in message
    assert actual == pytest.approx(-expected) and abs(actual) == 8


def test_a_rule_that_is_wrong_only_at_second_order():
    f = with_rule(np.sin, lambda g, x: g * np.cos(tl.stop_gradient(x)))
    check_grads(f, (X,), order=1)
    message = failure(f, X)
    place = int(re.search(r"second derivative of output\[(\d)\] by args\[0\]\[\1\]", message)[1])
    assert both_values(message) == pytest.approx([0, -math.sin(X[place])])
    assert "forward over forward mode" in message


def test_a_rule_that_is_wrong_only_at_third_order():
    slope = with_rule(np.cos, lambda g, x: -g * np.sin(tl.stop_gradient(x)))
    f = with_rule(np.sin, lambda g, x: g * slope(x))
    check_grads(f, (0.5,))
    assert both_values(failure(f, 0.5, order=3)) == pytest.approx([0, -math.cos(0.5)])


def test_a_rule_that_detaches_its_seed():
    f = with_rule(np.sin, lambda g, x: tl.stop_gradient(g) * np.cos(x))
    assert "must not detach it" in failure(f, X, modes=["reverse"])


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (with_rule(np.sin, lambda g, x: np.cos(x)), 0.5),
        (with_rule(np.sin, lambda g, x: abs(g) * np.cos(x)), 0.5),
        (with_rule(np.copy, lambda g, x: np.clip(g, -1, 1)), X),
        (with_rule(lambda x: x * np.ones(8), lambda g, x: np.max(g)), 0.5),
    ],
)
def test_a_rule_that_is_not_linear_in_its_seed(f, x):
    message = failure(f, x, order=1, modes=["reverse"])
    assert "must be linear" in message and "custom rule of mine" in message
    assert "custom rule of mine" in failure(f, x)


def test_a_masked_output_does_not_end_the_check_of_the_others():
    f = with_rule(np.sin, lambda g, x: g * np.cos(tl.stop_gradient(x)))
    assert "second derivative" in failure(lambda x: np.where(X > 0, f(x), -np.inf), X)


def test_only_the_mode_with_the_wrong_rule_fails():
    f = tl.primitive(np.sin, lambda g, y, x: [g * np.cos(x)], lambda t, y, x: -t[0] * np.cos(x))
    check_grads(f, (X,), modes=["reverse"])
    assert "custom rule of sin" in failure(f, X)


def test_a_rule_that_fails_only_at_a_zero():
    message = failure(with_rule(np.prod, lambda g, x: g * np.prod(x) / x), np.array([0.0, 2, 3]))
    assert both_values(message) == pytest.approx([np.nan, 6], nan_ok=True)
    assert "right close by" in message


def test_a_detached_value_is_not_blamed_on_a_rule():
    assert "An operand of multiply" in failure(lambda x: x * np.sin(x.numpy()), X)
    assert "No op is at fault" in failure(lambda x: np.sin(x.numpy()), X)


def test_a_kink_does_not_hide_a_fault():
    message = failure(lambda x: np.abs(slightly_off(x)), 0.0)
    assert "close to the given point" in message and "kink" in message


@pytest.mark.parametrize(
    ("f", "x", "reason"),
    [
        (np.abs, np.array([1.0, 0.0]), r"args\[0\]\[1\].*slope -1 on one side and 1 on"),
        (lambda x: np.where(x > 0, x, 0).sum(), np.zeros(500), "kink"),
        (lambda x: x * abs(x), 0.0, "second derivative.*kink"),
        (np.median, np.ones(3), "kink"),
        (np.sqrt, 0.0, "edge"),
        (np.log, -1.0, "output is nan"),
        (np.floor, 1.0, "ill-conditioned"),
        (lambda x: np.floor(10 * x), 6698922.25383, "ill-conditioned"),
        (np.floor, 1e20, "ill-conditioned"),
        (lambda x: x % 1, 1e300, "ill-conditioned"),
        (np.sin, 1e15, "ill-conditioned"),
        (lambda x: x + 1e-17 * np.sin(1e17 * x), 0.7, "ill-conditioned"),
        (lambda x: (x + 1e17) - 1e17, 1.0, "ill-conditioned"),
        (lambda x: np.log(1 + np.exp(x)), -50.0, "ill-conditioned"),
        (with_rule(lambda x: np.log(1 + np.exp(x)), lambda g, x: g * np.exp(x)), -50.0, "ill-"),
        (lambda x: np.sin(1e4 * (x + 1000)), np.float32(0.13377), "precision of the arguments"),
    ],
)
def test_what_finite_differences_cannot_judge_warns(f, x, reason):
    with pytest.warns(InconclusiveWarning, match=reason) as caught:
        check_grads(f, (x,))
    assert [warning.filename for warning in caught] == [__file__]


class TestBlackBox:
    @staticmethod
    def f(x, a):
        return a * math.sin(x[0]) * x[1]

    @staticmethod
    def by_x(x, a):
        return [a * math.cos(x[0]) * x[1], a * math.sin(x[0])]

    @pytest.mark.parametrize("x", [X[:2], X[:2].tolist()])
    def test_by_the_first_argument_or_by_each(self, x):
        check_grads(self.f, (x, 2.0), grad=self.by_x)
        check_grads(self.f, (x, 2.0), grad=lambda x, a: np.array(self.by_x(x, a)))
        check_grads(self.f, (x, 2.0), grad=lambda x, a: (self.by_x(x, a), self.f(x, 1)))

    def test_a_wrong_one(self):
        message = failure(self.f, X[:2], 2.0, grad=lambda x, a: (None, 1.0))
        assert "by args[1]," in message
        assert both_values(message) == pytest.approx([1, self.f(X, 1)])

    def test_integers_in_a_list_count(self):
        assert "by args[0][0]," in failure(math.prod, [1, 2.5], grad=lambda x: [99, x[0]])

    def test_nests_complex_numbers_and_jacobians(self):
        check_grads(lambda p: abs(p["z"]) ** 2, ({"z": 3 + 4j},), grad=lambda p: {"z": 2 * p["z"]})
        check_grads(np.cumsum, (X,), grad=lambda x: np.tri(3))
        assert "given gradient" in failure(np.cumsum, X, grad=lambda x: np.tri(3).T)

    def test_single_precision_inside(self):
        def f(x):
            return float(np.sin(np.float32(x)))

        check_grads(f, (0.7,), grad=math.cos)
        assert both_values(failure(f, 0.7, grad=math.sin))[1] == pytest.approx(math.cos(0.7), 1e-3)

    def test_a_change_that_is_absorbed(self):
        with pytest.warns(InconclusiveWarning):
            check_grads(lambda x: math.cos(1e12 + x), (1e-8,), grad=lambda x: -math.sin(1e12 + x))

    def test_a_tie(self):
        with pytest.warns(InconclusiveWarning, match="kink"):
            check_grads(np.median, (np.ones(3),), grad=tl.grad(np.median))

    def test_a_misshapen_gradient(self):
        with pytest.raises(ValueError, match=r"must have the shape \(3,\)"):
            check_grads(np.sum, (X,), grad=lambda x: np.ones(2))


@pytest.mark.parametrize(
    ("f", "args", "options", "error", "advice"),
    [
        (np.sin, X, {}, TypeError, r"check_grads\(f, \(x,\)\)"),
        (np.sin, (np.arange(3),), {}, TypeError, "Pass floats"),
        (np.argmax, (X,), {}, TypeError, "no floats"),
        (np.sin, (X,), {"grad": 1.0}, TypeError, "must be a function"),
        (np.sin, (X,), {"order": 0}, ValueError, "order"),
        (np.sin, (X,), {"modes": ("fwd",)}, ValueError, "'forward', 'reverse'"),
        (lambda x: x * np.random.default_rng().random(), (X,), {}, RuntimeError, "Seed its"),
        (np.linalg.inv, (np.zeros((2, 2)),), {}, np.linalg.LinAlgError, "Singular"),
    ],
)
def test_bad_input(f, args, options, error, advice):
    with pytest.raises(error, match=advice):
        check_grads(f, args, **options)


def test_an_opaque_rule_is_checked_as_far_as_it_goes():
    f = tl.primitive(math.sin, vjp=lambda g, y, x: [as_float(g) * math.cos(x)])
    check_grads(f, (0.5,), order=1, modes=["reverse"])
    for options in ({}, {"modes": ["reverse"]}):
        with pytest.raises(TypeError) as caught:
            check_grads(f, (0.5,), **options)
        assert "order=1" in caught.value.__notes__[-1]


def test_check_function_shrinks_the_failing_input():
    f = with_rule(np.square, lambda g, x: 2 * g * np.where(x > 3, 0, x))
    arrays = hnp.arrays(float, st.integers(1, 6), elements=st.integers(-9, 9).map(float))
    with pytest.raises(AssertionError, match=r"args = \(array\(\[4\.\]\),\)") as caught:
        check_function(f, arrays)
    assert both_values(str(caught.value)) == [0, 8]


def test_check_function_takes_any_floats():
    check_function(lambda x: np.abs(x) * np.tanh(x), hnp.arrays(float, 2), order=1)
    check_function(np.sum, st.sampled_from([[], [1], [1.0]]))


@pytest.mark.parametrize("x", [np.nan, np.array([np.inf, -np.inf]), np.float32([np.nan])])
def test_arguments_that_cannot_be_varied_fail(x):
    wrong = with_rule(np.tanh, lambda g, x: 5 * g)
    assert "Nothing was checked" in failure(wrong, x)
    assert "Nothing was checked" in failure(np.tanh, x, grad=lambda x: np.zeros(2 * np.shape(x)))
    check_grads(lambda x, y: np.sin(y), (x, 1.0))


@pytest.mark.parametrize(
    ("f", "strategy", "reason"),
    [
        (np.abs, st.just(0.0), "all 1 examples.*kink"),
        (np.log, st.sampled_from([-1.0, -2.0]), "output is nan"),
        (np.tanh, st.sampled_from([np.nan, np.inf]), "NaN or infinite"),
        (np.sin, st.integers(0, 3), "no floats"),
        (np.sin, hnp.arrays(float, 0), "empty"),
        (lambda x: x[x > 9], st.just(X), "empty"),
        (np.sin, st.sampled_from([1.0, 2.0]).filter(lambda x: x < 0), "rejected"),
        (lambda x: assume(False), st.just(1.0), "rejected"),
        (np.abs, st.sampled_from([np.zeros(0), 0.0, np.nan, 1]), "all 4 examples"),
    ],
)
def test_a_search_that_checked_nothing_fails(f, strategy, reason):
    with pytest.raises(AssertionError, match=f"Nothing was checked.*{reason}"):
        check_function(f, strategy)


def test_one_conclusive_example_is_enough():
    check_function(np.abs, st.sampled_from([np.zeros(0), 0.0, np.nan, 1, 1.0]))


def test_check_function_needs_strategies():
    with pytest.raises(TypeError, match="strategy for each"):
        check_function(np.sin, X)
