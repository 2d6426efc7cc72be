import functools
import math
import types
import weakref

import numpy as np
import pytest
import scipy.special

import tapelib as tl
from tapelib.errors import CaptureError, ConversionError, NoRuleError, StateError
from tests.support.numerical import assert_close
from tests.support.unfollowed import as_plain

X = np.array([0.3, -1.2])


def forward(f):
    return lambda x: tl.jvp(f, (x,), (np.ones_like(tl.stop_gradient(x)),))[1]


def reverse(f):
    return tl.grad(lambda x: np.sum(f(x)))


both_modes = pytest.mark.parametrize("derive", [forward, reverse])
outer_modes = pytest.mark.parametrize("derive_again", [forward, reverse])


@tl.custom_gradient
def exp(x):
    value = np.exp(x)
    return value, lambda g: g * value


class TestCustomGradient:
    @both_modes
    def test_the_rule_is_used_and_not_the_body(self, derive):
        rounded = tl.custom_gradient(lambda x: (np.round(x) + x**2, lambda g: 7 * g))
        assert_close(derive(rounded)(X), [7, 7])

    @both_modes
    @outer_modes
    def test_higher_orders_flow_through_what_the_rule_captures(self, derive, derive_again):
        assert_close(derive_again(derive(lambda x: exp(2 * x)))(X), 4 * np.exp(2 * X))

    def test_outputs_are_fresh(self):
        same = tl.custom_gradient(lambda x: (x, lambda g: 10 * g))
        assert tl.grad(lambda x: same(x) + x)(1.0) == 11

    def test_several_outputs_and_nested_arguments(self):
        @tl.custom_gradient
        def mix(pair, scale, label):
            def grad(g, h):
                return {"b": scale * g - h, "a": scale * g + h}, None, None

            return (scale * (pair["a"] + pair["b"]), pair["a"] - pair["b"]), grad

        def first(pair):
            return mix(pair, 3.0, "text")[0] + 10 * mix(pair, 3.0, "text")[1]

        assert tl.grad(first)({"a": 1.0, "b": 2.0}) == {"a": 13, "b": -7}

    def test_as_a_method_and_on_plain_arrays(self):
        class Layer:
            @tl.custom_gradient
            def double(self, x):
                return 2 * x, lambda g: 3 * g

        assert tl.grad(Layer().double)(1.0) == 3
        assert type(Layer().double(X)) is np.ndarray

    @pytest.mark.parametrize(
        ("rule", "message"),
        [(lambda g: (g, g), "2 gradients for 1"), (lambda g: g[:1], r"shape \(1,\)")],
    )
    @both_modes
    def test_misshapen_gradients(self, derive, rule, message):
        with pytest.raises(ValueError, match=message):
            derive(tl.custom_gradient(lambda x: (x, rule)))(X)

    def test_variables_come_in_creation_order(self):
        first, second = tl.Variable(2.0), tl.Variable(3.0)

        @tl.custom_gradient
        def layer(x):
            def grad(g, variables):
                assert list(map(id, variables)) == [id(first), id(second)]
                return 100 * g, [10 * g, 20 * g]

            return second * x + first, grad

        x = tl.constant(1.0)
        with tl.GradientTape() as tape, tl.ForwardAccumulator(second, 1.0) as acc:
            tape.watch(x)
            y = layer(x)
        assert acc.jvp(y) == 20
        assert tape.gradient(y, [x, first, second]) == [100, 10, 20]

    def test_reading_a_variable_needs_the_keyword(self):
        w = tl.Variable(2.0)
        with pytest.raises(TypeError, match="variables="):
            tl.custom_gradient(lambda x: (w * x, lambda g: g))(1.0)
        with tl.GradientTape() as tape:
            y = exp(w)
        assert_close(tape.gradient(y, w), np.exp(2))

    @pytest.mark.parametrize(
        "use",
        [
            lambda x: tl.custom_gradient(lambda a: (a * x, lambda g: g))(x),
            lambda x: tl.custom_gradient(lambda a: (x, lambda g: g))(1.0),
            lambda x: tl.custom_gradient(lambda a, k: (a * k, lambda g: g))(1.0, k=x),
            lambda x: tl.primitive(lambda a: a * x, lambda g, out, a: g)(x),
            lambda x: tl.primitive(lambda a: a * float(x), lambda g, out, a: g)(1.0),
            lambda x: tl.primitive(lambda a, k: a * k, lambda g, out, a: g)(1.0, k=x),
        ],
    )
    @both_modes
    def test_tracked_tensors_must_be_positional_arguments(self, derive, use):
        with pytest.raises(CaptureError, match="Pass it as a positional argument"):
            derive(use)(np.float64(2))

    def test_a_stopped_tensor_may_be_captured(self):
        def f(x):
            return tl.custom_gradient(lambda a: (a * tl.stop_gradient(x), lambda g: 5 * g))(x)

        assert tl.grad(f)(2.0) == 5

    def test_later_writes_do_not_reach_the_rule(self):
        scaled = tl.custom_gradient(lambda x, c: (c * x**2, lambda g: (2 * g * c * x, None)))

        def f(x):
            weights = np.ones(2)
            y = scaled(x, weights)
            x[:] = weights[:] = 0
            return np.sum(y)

        assert_close(tl.grad(f)(X), 2 * X)

    def test_a_rule_may_write_to_its_gradient(self):
        def doubling(g):
            g *= 2
            return g

        twice = tl.custom_gradient(lambda x: (x, doubling))
        assert_close(reverse(lambda x: twice(x) + twice(x) + x)(X), [5, 5])

    def test_detaching_in_a_rule_that_is_differentiated_is_refused(self):
        square = tl.custom_gradient(lambda x: (x * x, lambda g: g * 2 * x.numpy()))
        assert_close(reverse(square)(X), 2 * X)
        with pytest.raises(ConversionError, match="itself being differentiated"):
            reverse(reverse(square))(X)

    @pytest.mark.parametrize("rule", [lambda g: g.numpy(), lambda g: np.ones(2)])
    def test_forward_mode_from_a_rule_that_cannot_give_it(self, rule):
        with pytest.raises(NoRuleError, match="no forward rule"):
            forward(tl.custom_gradient(lambda x: (x, rule)))(X)


def test_stop_gradient_holds_for_every_recorder():
    x = tl.constant([1.0, 2.0])
    with tl.GradientTape() as tape, tl.ForwardAccumulator(x, [1, 1]) as acc:
        tape.watch(x)
        [y] = tl.stop_gradient([x])
    y[0] = 5
    assert (acc.jvp(y), tape.gradient(y, x), x.tolist()) == (None, None, [1, 2])


def test_record_operation_gives_zeros_for_absent_tangents():
    a, b = tl.constant(2.0), tl.constant(3.0)
    with tl.ForwardAccumulator(a, 1.0) as acc:
        [y] = tl.record_operation(
            "product", [6.0], [a, b], lambda g: [g * b, g * a], lambda s, t: [s * b + a * t]
        )
    assert acc.jvp(y) == 3


def erf_slope(x):
    return 2 / np.sqrt(np.pi) * np.exp(-x * x)


opaque_erf = np.vectorize(math.erf)
erfs = pytest.mark.parametrize(
    "erf",
    [
        tl.primitive(opaque_erf, vjp=lambda g, out, x: (g * erf_slope(x),)),
        tl.primitive(opaque_erf, jvp=lambda tangents, out, x: tangents[0] * erf_slope(x)),
    ],
    ids=["from vjp", "from jvp"],
)


class TestPrimitive:
    @erfs
    @both_modes
    @outer_modes
    def test_one_rule_gives_both_modes_and_higher_orders(self, erf, derive, derive_again):
        assert_close(derive(erf)(X), erf_slope(X))
        assert_close(derive_again(derive(erf))(X), -2 * X * erf_slope(X))

    @both_modes
    @outer_modes
    def test_a_rule_that_reads_the_output(self, derive, derive_again):
        opaque_exp = tl.primitive(np.vectorize(math.exp), lambda g, out, x: g * out)
        assert_close(derive_again(derive(opaque_exp))(X), np.exp(X))

    @both_modes
    def test_a_rule_may_be_opaque_in_the_arguments(self, derive):
        def slope(x):
            return scipy.special.airy(as_plain(x))[1]

        airy = tl.primitive(lambda x: scipy.special.airy(x)[0], lambda g, out, x: g * slope(x))
        assert_close(derive(airy)(X), slope(X))
        with pytest.raises(ConversionError, match="has no source"):
            reverse(reverse(airy))(X)

    def test_a_rule_that_is_opaque_in_the_gradient_serves_its_own_mode_only(self):
        double = tl.primitive(lambda x: 2 * x, lambda g, out, x: 2 * as_plain(g))
        assert_close(reverse(double)(X), [2, 2])
        assert_close(tl.jacobian(lambda a: double(a * X))(1.0), 2 * X)
        with pytest.raises(NoRuleError, match="give both rules"):
            forward(double)(X)

    def test_a_rule_is_followed(self):
        sine = tl.primitive(np.sin, lambda g, out, x: np.asarray(g) * [math.cos(v) for v in x])
        assert_close(forward(sine)(X), np.cos(X))
        assert_close(reverse(reverse(sine))(X), -np.sin(X))

    def test_complex_modes_agree(self):
        cube = tl.primitive(lambda z: z**3, lambda g, out, z: g * np.conj(3 * z**2))
        assert_close(tl.jvp(cube, (1 + 2j,), (1j,))[1], 3j * (1 + 2j) ** 2)

    @both_modes
    def test_outputs_keywords_and_other_arguments(self, derive):
        def routine(x, order, label, *, scale, verbose=False):
            return scale * x**order, np.sum(x)

        def vjp(g, out, x, order, label, scale):
            return g[0] * scale * order * x ** (order - 1) + g[1], None, None

        def f(x):
            powers, total = tl.primitive(routine, vjp)(x, 3, "text", scale=2.0, verbose=True)
            return powers + 0 * total

        assert_close(derive(f)(X), 6 * X**2)

    def test_foreign_code_may_overwrite_its_input_and_reuse_its_output(self):
        buffer = np.empty(2)

        def routine(x):
            np.square(x, out=buffer)
            x[:] = np.nan
            return buffer

        square = tl.primitive(routine, lambda g, out, x: 2 * g * out / x)
        assert_close(reverse(lambda x: square(x) * square(x + 1))(X), 2 * X * (X + 1) * (2 * X + 1))

    def test_without_rules(self):
        opaque = tl.primitive(opaque_erf)
        assert_close(opaque(tl.constant(X)), opaque_erf(X))
        with pytest.raises(NoRuleError, match="vjp="):
            reverse(opaque)(X)


class TestRecomputeGrad:
    @both_modes
    @outer_modes
    def test_arguments_and_captured_tensors_to_second_order(self, derive, derive_again):
        def f(x):
            square = x * x
            return tl.recompute_grad(lambda a, power: a**power * square * x)(x, power=2)

        assert_close(derive_again(derive(f))(X), 20 * X**3)

    def test_the_body_is_not_recorded_and_runs_once_per_pass(self):
        inner = []

        @tl.recompute_grad
        def block(x, unused):
            hidden = np.exp(x)
            inner.append(weakref.ref(hidden._value))
            return hidden * hidden

        x, unused = tl.constant(X), tl.constant(1.0)
        with tl.GradientTape(persistent=True) as tape:
            tape.watch([x, unused])
            y = block(x, unused)
        assert (len(tape.op_tape), inner[0]()) == (1, None)
        for runs in (2, 3):
            dx, nothing = tape.gradient(y, [x, unused])
            assert_close(dx, 2 * np.exp(2 * X))
            assert (nothing, len(inner)) == (None, runs)

    def test_variables_are_replayed_and_assigned_once(self):
        w, calls = tl.Variable(3.0), tl.Variable(0)

        @tl.recompute_grad
        def block(x):
            calls.assign_add(1)
            return w * w * x * calls

        with tl.GradientTape() as tape:
            y = block(2.0)
        w.assign(100.0)
        assert (tape.gradient(y, w), calls) == (12, 1)

    def test_nested(self):
        inner = tl.recompute_grad(np.sin)
        outer = tl.recompute_grad(lambda x: inner(inner(x)))
        assert_close(reverse(outer)(X), np.cos(np.sin(X)) * np.cos(X))

    def test_a_body_that_does_not_repeat_itself_is_refused(self):
        factors = iter([2.0, 3.0, 4.0])
        with pytest.raises(StateError, match="did not repeat itself"):
            reverse(tl.recompute_grad(lambda x: x * next(factors)))(X)

    def test_a_value_that_leaves_by_the_side_is_refused(self):
        def f(x):
            aside = []
            y = tl.recompute_grad(lambda a: aside.append(a * a) or 2 * a)(x)
            return y + aside[0]

        with pytest.raises(StateError, match="return it as well"):
            reverse(f)(X)

    def test_writing_to_an_argument_is_refused(self):
        with pytest.raises(ValueError, match="Write to a copy"):
            reverse(tl.recompute_grad(lambda x: x.__imul__(2)))(X)

    def test_a_result_inside_an_object_that_is_no_nest_is_refused_by_a_tape(self):
        block = tl.recompute_grad(lambda x: types.SimpleNamespace(y=x * x))
        with pytest.raises(StateError, match="return it as well"):
            reverse(lambda x: block(x).y)(X)
        assert_close(tl.jvp(lambda x: block(x).y, (X,), (np.ones(2),))[1], 2 * X)

    def test_a_cache_that_the_first_run_filled_is_refused_by_a_tape(self):
        def f(x):
            cached = functools.cache(lambda: np.exp(x))
            return tl.recompute_grad(lambda z: z * cached())(x)

        with pytest.raises(StateError, match="return it as well"):
            reverse(f)(X)
        assert_close(tl.jvp(f, (X,), (np.ones(2),))[1], (1 + X) * np.exp(X))

    def test_a_loop_variable_counts_as_it_was(self):
        def f(x):
            for k in (2.0, 3.0):
                x = tl.recompute_grad(lambda x: np.sin(k * x))(x)  # noqa: B023
            return x

        assert tl.grad(f)(0.0) == 6


def test_a_rule_that_clips_its_gradient_has_no_forward_mode():
    clipped = tl.custom_gradient(lambda x: (x, lambda g: np.clip(g, -0.5, 0.5)))
    assert_close(tl.jacobian(lambda x: 0.1 * clipped(x) * np.ones(2))(1.0), [0.1, 0.1])
    with pytest.raises(NoRuleError, match="not linear"):
        forward(clipped)(X)


def test_a_linear_rule_whose_sums_cancel_has_one():
    @tl.custom_gradient
    def softmax(x):
        y = np.exp(x) / np.sum(np.exp(x))
        return y, lambda g: y * (g - np.sum(g * y))

    assert_close(forward(softmax)(np.linspace(0, 1, 7) ** 2), np.zeros(7))


def test_a_rule_reads_variables_as_its_function_did():
    w, x = tl.Variable(2.0), tl.constant(3.0)
    layer = tl.custom_gradient(lambda x: (x * w, lambda g, variables: (g * w, [g * x])))
    with tl.GradientTape() as tape:
        tape.watch(x)
        y = layer(x)
    w.assign(10.0)
    assert tape.gradient(y, [x, w]) == [2, 3]


def test_an_integer_output_is_not_tracked():
    ranked = tl.primitive(lambda x: (x, np.argsort(x)), lambda g, out, x: g[0])

    def f(x):
        values, order = ranked(x)
        return np.arange(3.0)[order + 1] @ values

    assert tl.grad(f)(X).tolist() == [2, 1]


def test_no_forward_rule_is_derived_from_one_that_detaches_its_gradient():
    f = tl.primitive(np.sin, vjp=lambda g, out, x: [tl.stop_gradient(g) * np.cos(x)])
    with pytest.raises(tl.errors.NoRuleError, match="detaches"):
        tl.jvp(f, (1.0,), (1.0,))


@pytest.mark.parametrize("mode", [tl.grad, forward])
def test_a_transform_inside_a_primitive_gives_plain_arrays(mode):
    def cosine(x):
        results = [tl.jacobian(np.sin)(x), tl.vmap(tl.grad(np.sin))(x), forward(np.sin)(x)]
        assert {type(result) for result in results} == {np.ndarray}
        return results[-1].sum()

    f = tl.primitive(cosine, vjp=lambda g, out, x: [-g * np.sin(x)])
    assert_close(np.sum(mode(f)(X)), -np.sum(np.sin(X)))


@pytest.mark.parametrize("mode", [tl.grad, forward])
@pytest.mark.parametrize(
    "inner",
    [
        lambda x, a: tl.grad(lambda y: y * a)(x),
        lambda x, a: tl.value_and_grad(lambda y: a)(x)[0],
        lambda x, a: tl.grad(lambda y: (y, a), has_aux=True)(x)[1],
        lambda x, a: tl.jvp(lambda y: y, (x,), (a,))[1],
        lambda x, a: tl.jvp(lambda y: a, (x,), (x,))[0],
        lambda x, a: tl.vjp(np.sin, x)[1](a)[0],
        lambda x, a: tl.vjp(lambda y: a, x)[0],
        lambda x, a: tl.vmap(lambda y: a)(X)[0],
    ],
)
def test_a_transform_inside_a_primitive_hides_no_capture(inner, mode):
    def f(a):
        return tl.primitive(lambda x: inner(x, a), vjp=lambda g, out, x: [g])(a)

    with pytest.raises(CaptureError, match="not among its arguments"):
        mode(f)(1.0)


def test_a_recomputed_function_may_fill_an_empty_array():
    litter = iter(range(1, 10))

    def step(x):
        np.full(2, float(next(litter)))
        y = np.empty_like(x)
        y[0], y[1] = x[0] * x[1], x[0]
        return y

    assert_close(tl.grad(lambda x: np.sum(tl.recompute_grad(step)(x)))(X), [X[1] + 1, X[0]])


def test_a_rule_that_writes_into_a_constant_hides_no_slope():
    @tl.custom_gradient
    def f(x):
        def rule(g):
            with tl.GradientTape() as tape:
                tape.watch(x)
                cube = x[1] ** 3
            found = 2 * g
            found[0] += 2 * x[0] * g[0]
            return found + tape.gradient(cube, x, g[1])

        a, b = x.numpy()
        return np.array([2 * a + a**2, 2 * b + b**3]), rule

    assert_close(tl.hessian(lambda x: f(x).sum())(np.array([1.0, 2.0])), np.diag([2, 12]))
