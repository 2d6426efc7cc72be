import threading

import numpy as np
import pytest

import tapelib as tl
from tests.support.numerical import assert_close


def test_jvp_looks_up_nests_primals_and_unconnected_values():
    x, other = tl.constant([1.0, 2.0]), tl.constant(np.float32(1))
    with tl.ForwardAccumulator({"x": x}, {"x": [1, 10]}) as acc:
        y = x * x
    found = acc.jvp({"y": y, "rest": (x, other)})
    assert (found["y"].tolist(), found["rest"][0].tolist()) == ([2, 40], [1, 10])
    assert found["rest"][1] is None
    zero = acc.jvp(other, unconnected_gradients="zero")
    assert (zero, zero.dtype) == (0, np.float32)


def test_tangents_are_copied_in_and_out():
    x, tangent = tl.constant([1.0]), np.array([2.0])
    with tl.ForwardAccumulator(x, tangent) as acc:
        tangent[0] = 100
        acc.jvp(x)[0] = 200
        y = 3 * x
    assert acc.jvp(y).tolist() == [6]


def test_watching_again_adds():
    x = tl.constant(3.0)
    with tl.ForwardAccumulator(x, 1.0) as acc:
        before = x * x
        acc.watch(x, 2.0)
        after = x * x
    assert acc.jvp([before, after]) == [6, 18]


def test_reentry_resumes_and_other_threads_count():
    x, results = tl.constant(3.0), []
    acc = tl.ForwardAccumulator(x, 1.0)
    with acc:
        y = x * x
        thread = threading.Thread(target=lambda: results.append(x * x))
        thread.start()
        thread.join()
    outside = y * x
    with acc:
        z = y * x
    assert acc.jvp([z, outside, *results]) == [27, None, 6]


def test_complex_derivatives_are_not_conjugated():
    z = tl.constant(3 + 4j)
    with tl.ForwardAccumulator(z, 1j) as acc:
        square, modulus = z * z, abs(z)
    assert_close(acc.jvp(square), 1j * (6 + 8j))
    assert_close(acc.jvp(modulus), 4 / 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: ([x, x], [np.ones(2), np.ones(2)]), "more than once"),
        (lambda x: ([x], [np.ones(2), np.ones(2)]), "must mirror the primals"),
        (lambda x: ({"a": x}, {"b": np.ones(2)}), "must mirror the primals"),
        (lambda x: (x, np.ones(2, np.float32)), r"astype\(np.float64\)"),
        (lambda x: (x, np.ones(3)), r"shape \(3,\), but its primal has shape \(2,\)"),
        (lambda x: (x, None), "must be an array"),
        (lambda x: (np.ones(2), np.ones(2)), "must be a Tensor"),
    ],
)
def test_mismatched_primals_and_tangents(arguments, message):
    with pytest.raises(ValueError, match=message):
        tl.ForwardAccumulator(*arguments(tl.constant([1.0, 2.0])))


def test_only_earlier_accumulators_see_tangent_arithmetic():
    x = tl.constant(2.0)
    with tl.ForwardAccumulator(x, 1.0) as outer, tl.ForwardAccumulator(x, 1.0) as inner:
        y = x**3
    assert outer.jvp(inner.jvp(y)) == 12
    assert inner.jvp(outer.jvp(y)) is None


def test_only_earlier_tapes_see_tangent_arithmetic():
    x = tl.constant(2.0)
    with tl.GradientTape() as before, tl.ForwardAccumulator(x, 1.0) as acc:
        before.watch(x)
        with tl.GradientTape() as after:
            after.watch(x)
            y = x**3
    assert before.gradient(acc.jvp(y), x) == 12
    assert after.gradient(acc.jvp(y), x) is None


@pytest.mark.parametrize("tape_first", [True, False])
def test_an_accumulator_sees_the_backward_pass_of_any_tape(tape_first):
    x = tl.constant(0.5)
    tape, acc = tl.GradientTape(), tl.ForwardAccumulator(x, 1.0)
    first, second = (tape, acc) if tape_first else (acc, tape)
    with first, second:
        tape.watch(x)
        slope = tape.gradient(np.exp(2 * x) + 1, x)
    assert_close(acc.jvp(slope), 4 * np.e)


def test_a_tangent_can_be_differentiated_by():
    x, v = tl.constant(3.0), tl.constant(1.0)
    acc = tl.ForwardAccumulator(x, v)
    with tl.GradientTape() as tape:
        tape.watch(v)
        with acc:
            y = x * x
    assert tape.gradient(acc.jvp(y), v) == 6


def test_an_absent_tangent_does_not_meet_an_infinite_slope():
    x = tl.constant(2.0)
    with tl.ForwardAccumulator(x, 1.0) as acc:
        y = np.power(tl.constant(-3.0), 2.0) * x + np.sqrt(tl.constant(0.0))
    assert acc.jvp(y) == 9


def test_states_inside_a_forward_rule():
    x, seen = tl.constant(3.0), {}

    def forward(tangent):
        seen["busy"] = acc.should_record([x]), acc.jvp(x * x)
        acc.push_state()
        seen["pushed"] = acc.should_record([x]), acc.jvp(x * x)
        acc.pop_state()
        seen["popped"] = acc.should_record([x]), acc.jvp(x * x)
        return [5 * tangent]

    with tl.ForwardAccumulator(x, 1.0) as acc:
        assert acc.should_record([x])
        assert not acc.should_record([tl.constant(1.0), tl.constant(1)])
        y = tl.record_operation("op", 0.0, [x], lambda g: [7 * g], forward)
        assert acc.should_record([y])
    assert seen == {"busy": (False, None), "pushed": (True, 6), "popped": (False, None)}
    assert acc.jvp(y) == 5


def test_during_the_fallback_the_temporary_tape_decides():
    x, seen = tl.constant(3.0), []

    def backward(g):
        seen.append((g.shape, acc.should_record([g]), acc.should_record([x])))
        return [g * x]

    with tl.ForwardAccumulator(x, 2.0) as acc:
        y = tl.record_operation("op", 0.0, [x], backward)
    assert (acc.jvp(y), seen) == (6, [((), True, False)])


def test_a_rule_that_raises_after_a_push_leaves_the_accumulator_usable():
    x = tl.constant(3.0)

    def forward(tangent):
        acc.push_state()
        raise KeyError

    with tl.ForwardAccumulator(x, 1.0) as acc:
        with pytest.raises(KeyError):
            tl.record_operation("op", 0.0, [x], lambda g: [g], forward)
        with pytest.raises(RuntimeError, match="without a push_state"):
            acc.pop_state()
        assert acc.should_record([x])
        y = x * x
    assert acc.jvp(y) == 6
