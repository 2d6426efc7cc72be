"""What a user's rule closes over, whether it is linear, and where its slope comes from."""

import math
import types

import numpy as np
import pytest
from scipy import sparse

import tapelib as tl
from tapelib.errors import NoRuleError
from tests.support.numerical import assert_close
from tests.support.unfollowed import as_plain

X = np.array([0.5, -2.0])
ROWS = np.array([[1.0, 2.0], [30.0, 40.0]])


def as_primitive(f, rule):
    return tl.primitive(f, lambda g, out, x: [rule(g)])


def as_custom_gradient(f, rule):
    return tl.custom_gradient(lambda x: (f(x), rule))


def as_operation(f, rule):
    return lambda x: tl.record_operation("own", f(tl.stop_gradient(x)), x, lambda g: [rule(g)])


def summed(f):
    return lambda x: np.sum(f(x))


def forward(f):
    return lambda x: tl.jvp(f, (x,), (np.ones_like(tl.stop_gradient(x)),))[1]


def reverse(f):
    return tl.grad(summed(f))


kinds = pytest.mark.parametrize("own", [as_primitive, as_custom_gradient, as_operation])
DERIVATIVES = {
    "reverse": reverse,
    "forward": forward,
    "jacobian": lambda f: lambda x: tl.jacobian(f, mode="reverse")(x).sum(0),
    "batched": lambda f: lambda x: tl.vmap(reverse(f))(x[None])[0],
    "of a batch": lambda f: reverse(lambda x: tl.vmap(f)(x[None])),
    "traced": lambda f: tl.function(reverse(f)),
    "of a trace": lambda f: reverse(tl.function(f)),
}
derivatives = pytest.mark.parametrize("derive", DERIVATIVES.values(), ids=DERIVATIVES)


class TestClosures:
    @kinds
    @derivatives
    def test_a_rule_sees_what_its_call_saw(self, own, derive):
        buffer, model = np.zeros(2), types.SimpleNamespace()

        def f(x):
            total, settings = 0, {}
            for row in ROWS:
                buffer[:] = model.gain = settings["row"] = row

                def scaled(x):
                    return buffer * model.gain * settings["row"] * row * x  # noqa: B023

                total = total + own(scaled, scaled)(x)
            return total

        assert_close(derive(f)(X), np.sum(ROWS**4, axis=0))
        assert_close(buffer, ROWS[-1])

    def test_a_sparse_matrix_a_tensor_and_a_variable(self):
        matrix, tensor = sparse.csr_array(np.eye(2)), tl.constant(np.ones(2))
        variable = tl.Variable(np.ones(2), trainable=False)

        def scaled(x):
            return matrix @ np.asarray(x * tensor * variable)

        def f(x):
            total = 0
            for row in ROWS:
                matrix.data[:] = tensor[:] = row
                variable.assign(row)
                total = total + as_primitive(scaled, scaled)(x)
            return total

        assert_close(reverse(f)(X), np.sum(ROWS**3, axis=0))

    @kinds
    def test_a_rule_keeps_its_own_state(self, own):
        total, counts, log = np.zeros(2), {"calls": 0}, []
        mean = tl.Variable(0.0, trainable=False)

        def rule(g):
            total[:] += np.asarray(g)
            counts["calls"] += 1
            log.append(None)
            mean.assign(mean + 1)
            return g * counts["calls"]

        hook = own(lambda x: x, rule)
        assert_close(reverse(lambda x: hook(x) + hook(x) + hook(x))(X), [6, 6])
        assert (total.tolist(), counts, len(log), mean) == ([3, 3], {"calls": 3}, 3, 3)

    def test_a_name_that_the_result_takes(self):
        def f(x):
            x = tl.record_operation("sin", np.sin(x), x, lambda g: [g * np.cos(x)])
            y = 0
            y = tl.record_operation("exp", np.exp(x), x, lambda g: [g * y])
            return y

        assert_close(reverse(f)(X), np.exp(np.sin(X)) * np.cos(X))

    def test_a_total_that_is_cleared_before_the_backward_pass(self):
        total = np.full(2, 100.0)

        def rule(g):
            total[:] += g
            return g

        pullback = tl.vjp(as_primitive(np.copy, rule), X)[1]
        total[:] = 0
        assert_close(pullback(X)[0], X)
        assert_close(total, X)

    def test_a_traced_primitive_reads_anew_what_changes_between_calls(self):
        gain = np.ones(2)
        f = tl.function(reverse(as_primitive(lambda x: gain * x, lambda g: gain * g)))
        f(X)
        gain[:] = 5
        assert_close(f(X), [5, 5])

    def test_a_traced_rule_reads_the_present_variable(self):
        w = tl.Variable(2.0)
        layer = tl.custom_gradient(lambda x: (w * x, lambda g, variables: (w * g, [g * x])))
        slopes = [tl.function(tl.grad(layer)), tl.grad(tl.function(layer))]
        for value in (2.0, 7.0):
            w.assign(value)
            assert [slope(1.0) for slope in slopes] == [value] * 2


def by_norm(g):
    return g * 100 / np.linalg.norm(g) if np.linalg.norm(g) > 100 else g


NONLINEAR = {
    "clip": lambda g: np.clip(g, -1, 1),
    "wide clip": lambda g: np.clip(g, -1e6, 1e6),
    "from above": lambda g: np.minimum(g, 5),
    "from below": lambda g: np.maximum(g, -5),
    "by norm": by_norm,
    "gate": lambda g: np.where(g > 0, g, 0),
    "threshold": lambda g: np.where(abs(g) < 0.01, 0, g),
    "largest only": lambda g: g * (np.arange(2) == np.argmax(abs(g))),
    "binned": lambda g: g * np.digitize(g, [0.0]),
    "sign": np.sign,
    "round": np.round,
    "offset": lambda g: g + 1e-3,
}
LINEAR = {
    "zero guard": lambda g: np.where(g == 0, 0, 3 * g),
    "NaN guard": lambda g: np.nan_to_num(3 * g),
    "rescaled": lambda g: 3 * (g / np.max(abs(g))) * np.max(abs(g)),
    "checked": lambda g: 3 * g if np.all(np.isfinite(g)) else None,
}


class TestLinearity:
    @kinds
    @pytest.mark.parametrize("rule", NONLINEAR.values(), ids=NONLINEAR)
    def test_a_rule_that_is_not_linear_has_no_forward_mode(self, own, rule):
        with pytest.raises(NoRuleError, match="not linear"):
            forward(own(lambda x: x, rule))(X)

    @pytest.mark.parametrize("around", [tl.vmap, tl.function])
    @pytest.mark.parametrize("x", [ROWS, 0 * ROWS])
    def test_nor_when_batched_or_traced(self, around, x):
        square = tl.custom_gradient(lambda x: (x * x, lambda g: np.clip(2 * x * g, -1, 1)))
        with pytest.raises(NoRuleError, match="not linear"):
            around(forward(square))(x if around is tl.function else x + 1)

    @pytest.mark.parametrize("rule", LINEAR.values(), ids=LINEAR)
    @pytest.mark.parametrize("dtype", [np.float16, np.float32, float, complex])
    def test_one_that_only_looks_at_its_gradient_has(self, rule, dtype):
        x = X.astype(dtype)
        assert_close(forward(as_custom_gradient(lambda x: 3 * x, rule))(x), [3, 3], 1e-2)

    @pytest.mark.parametrize("guard", [lambda g: g, np.nan_to_num])
    @pytest.mark.parametrize("slope", [3e-323, 1e-310, 1e300])
    def test_a_slope_at_the_end_of_the_range(self, guard, slope):
        scaled = as_custom_gradient(lambda x: slope * x, lambda g: guard(g) * slope)
        assert tl.jvp(scaled, (X,), (np.full(2, 0.37),))[1].tolist() == [0.37 * slope] * 2

    def test_a_plainly_linear_rule_runs_once(self):
        calls = []

        def rule(g):
            calls.append(None)
            return np.linalg.solve(ROWS.T, ROWS.T @ g[::-1][::-1] / 2) + sum(g) * 0

        assert_close(forward(as_custom_gradient(lambda x: x / 2, rule))(X), [0.5, 0.5])
        assert len(calls) == 1

    WAYS = {  # noqa: RUF012
        "eager": lambda use: tl.grad(summed(lambda w: tl.vmap(use, (None, 0))(w, ROWS))),
        "traced outside": lambda use: tl.function(TestLinearity.WAYS["eager"](use)),
        "traced between": lambda use: reverse(
            tl.function(lambda w: tl.vmap(use, (None, 0))(w, ROWS))
        ),
        "traced inside": lambda use: TestLinearity.WAYS["eager"](tl.function(use)),
        "two batches": lambda use: TestLinearity.WAYS["eager"](
            lambda w, x: tl.vmap(use, (None, 0))(w, x[None])
        ),
        "recomputed": lambda use: TestLinearity.WAYS["eager"](tl.recompute_grad(use)),
        "recomputed outside": lambda use: reverse(
            tl.recompute_grad(lambda w: tl.vmap(use, (None, 0))(w, ROWS))
        ),
    }

    @kinds
    @pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
    def test_a_shared_call_clips_for_each_example(self, own, way):
        clipped = own(lambda w: w, lambda g: np.clip(g, -3, 3))
        assert_close(way(lambda w, x: clipped(w) * x)(X), [4, 5])

    @pytest.mark.parametrize("way", ["eager", "traced outside", "traced inside"])
    @pytest.mark.parametrize(
        "around",
        [
            tl.recompute_grad,
            lambda f: tl.recompute_grad(tl.function(f)),
            lambda f: lambda w: tl.scan(lambda w, _: (f(w), None), w, length=2)[0],
            lambda f: lambda w: tl.cond(w[0] > 0, f, np.sin, w),
        ],
    )
    def test_also_within_a_part_that_is_all_shared(self, around, way):
        clipped = around(as_custom_gradient(lambda w: w, lambda g: np.clip(g, -3, 3)))
        assert_close(self.WAYS[way](lambda w, x: clipped(w) * x)(X), [4, 5])

    def test_rules_for_plain_arrays_and_their_effects(self):
        seen = []

        def rule(g):
            seen.append(as_plain(g).tolist())
            return as_plain(g).clip(-3, 3)

        clipped = as_primitive(np.copy, rule)
        assert_close(self.WAYS["eager"](lambda w, x: clipped(w) * x)(X), [4, 5])
        assert seen == ROWS.tolist()

    @pytest.mark.parametrize("rule", [lambda g: 2 * g, lambda g: 2 * as_plain(g)])
    def test_a_linear_rule_stays_shared(self, rule):
        double = as_primitive(lambda w: 2 * w, rule)

        def use(w, x):
            return x * double(w) if double(w)[0] > 0 else x

        assert_close(self.WAYS["eager"](use)(X), 2 * ROWS.sum(0))


@tl.custom_gradient
def sine_outside(x):
    plain = x.numpy()
    return np.sin(plain), lambda g: g * np.cos(plain)


@tl.custom_gradient
def half_outside(x):
    cosine = np.cos(x.numpy())
    return np.sin(x), lambda g: g * (cosine + np.cos(x)) / 2


@tl.custom_gradient
def sine_by_items(x):
    slope = np.array([math.cos(item) for item in x.tolist()])
    return np.sin(x), lambda g: g * slope


def sine_with_a_workspace():
    workspace = np.zeros(2)

    def sine(x):
        workspace[:] = np.cos(x)
        return np.sin(x)

    return as_primitive(sine, lambda g: g * workspace)


def recorded_sine(x):
    slope = np.cos(x.numpy())
    return tl.record_operation("sine", np.sin(x.numpy()), x, lambda g: [g * slope])


second_derivatives = pytest.mark.parametrize(
    "twice",
    [
        lambda f: reverse(reverse(f)),
        lambda f: forward(reverse(f)),
        lambda f: reverse(forward(f)),
        lambda f: forward(forward(f)),
        lambda f: lambda x: tl.hessian(summed(f))(x).sum(0),
    ],
)


class TestSlopesFromOutside:
    @second_derivatives
    @pytest.mark.parametrize(
        "f", [sine_outside, half_outside, sine_with_a_workspace(), recorded_sine]
    )
    def test_the_first_derivative_is_right_and_the_second_refused(self, f, twice):
        assert_close(reverse(f)(X), np.cos(X))
        assert_close(forward(f)(X), np.cos(X))
        with pytest.raises(NoRuleError, match="pass for constants"):
            twice(f)(X)

    @second_derivatives
    def test_one_from_items_keeps_its_own_slope(self, twice):
        assert_close(twice(sine_by_items)(X), -np.sin(X))

    @pytest.mark.parametrize("x", [0.0, 1e-30, 1e10, np.float32(1)])
    def test_at_any_scale(self, x):
        with pytest.raises(NoRuleError, match="pass for constants"):
            tl.hessian(sine_outside)(x)

    @second_derivatives
    def test_rules_whose_constants_are_constant(self, twice):
        @tl.custom_gradient
        def sine(x):
            return np.vectorize(math.sin)(x.numpy()), lambda g: g * np.cos(x)

        @tl.custom_gradient
        def leaky(x):
            slope = np.where(x.numpy() > 0, 1.0, 0.1)
            return slope * x.numpy() + 1, lambda g: g * slope

        def recorded(x):
            return tl.record_operation("linear", X * x.numpy(), x, lambda g: [g * X])

        scaled = tl.primitive(lambda x: X * x**2, lambda g, out, x: [2 * X * x * g])
        assert_close(twice(sine)(X), -np.sin(X))
        assert_close(twice(lambda x: leaky(x) ** 2)(X), [2, 0.02])
        assert_close(twice(lambda x: recorded(x) ** 2)(X), 2 * X**2)
        assert_close(twice(scaled)(X), 2 * X)

    def test_derivatives_that_do_not_need_the_curvature(self):
        assert_close(reverse(lambda w: reverse(lambda x: w * sine_outside(x))(X))(X), np.cos(X))
        x = tl.constant(X)
        with tl.GradientTape(persistent=True) as tape:
            tape.watch(x)
            slope = tape.gradient(sine_outside(x), x)
        assert_close(slope, np.cos(X))

    def test_a_variable_that_is_read_outside(self):
        w = tl.Variable(1.0)

        @tl.custom_gradient
        def sine():
            plain = w.numpy()
            return np.sin(plain), lambda g, variables: ([], [g * np.cos(plain)])

        with tl.GradientTape() as outer:
            with tl.GradientTape() as inner:
                y = sine()
            slope = inner.gradient(y, w)
        with pytest.raises(NoRuleError, match="pass for constants"):
            outer.gradient(slope, w)
