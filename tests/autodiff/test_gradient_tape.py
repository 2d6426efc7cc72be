import threading
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import tapelib as tl
from tapelib.errors import StateError
from tests.support.numerical import assert_close


def recorded(f, *values, **options):
    """A tape that has recorded `f` of watched tensors, the result, and the tensors."""
    tensors = [tl.constant(value) for value in values]
    with tl.GradientTape(**options) as tape:
        tape.watch(tensors)
        result = f(*tensors)
    return tape, result, *tensors


def test_tensor_tape_and_op_tape_describe_the_computation():
    tape, y, x = recorded(lambda x: np.sin(x) * 3.0, np.float32([1, 2]))
    (x_id, watched), (sine_id, sine_op), (y_id, y_op) = tape.tensor_tape.items()
    assert watched == -1
    assert tape.op_tape[sine_op][:3] == ("sin", (x_id,), (sine_id,))
    entry = tape.op_tape[y_op]
    assert entry[:5] == ("multiply", (sine_id, None), (y_id,), ((2,),), (np.float32,))
    share, nothing = entry.backward_function([1, 10])
    assert (share.tolist(), nothing) == ([3, 30], None)
    for mapping in (tape.tensor_tape, tape.op_tape):
        with pytest.raises(TypeError):
            mapping[0] = 0
    assert_close(tape.gradient(y, x), 3 * np.cos([1, 2]), 1e-6)


def test_only_ops_on_tracked_floats_are_recorded():
    x, count = tl.constant([1.0, 2.0]), tl.constant([1, 2])
    with tl.GradientTape() as tape:
        tape.watch([x, count, x])
        results = [tl.constant(2.0) * 3, count * 2.5, x > 1, x.astype(int)]
        assert tape.should_record([count, x])
        assert not tape.should_record(results)
    assert (len(tape.tensor_tape), len(tape.op_tape)) == (1, 0)


def test_uses_before_the_watch_do_not_contribute():
    x, w = tl.constant(3.0), tl.constant(2.0)
    with tl.GradientTape() as tape:
        tape.watch(w)
        early = w * x
        tape.watch(x)
        y = early + x * x
    assert tape.gradient(y, x) == 6


@pytest.mark.parametrize("given", [1.0, np.ones(2), [tl.constant(1.0), "x"]])
def test_watching_what_is_no_tensor(given):
    with pytest.raises(ValueError, match=r"tl\.constant"):
        tl.GradientTape().watch(given)


def test_reentering_resumes_also_after_an_exception():
    x, tape = tl.constant(2.0), tl.GradientTape()
    tape.watch(x)
    with pytest.raises(KeyError), tape:
        y = x * x
        raise KeyError
    unrecorded = y * 5
    with tape:
        with pytest.raises(ValueError, match="already entered"):
            tape.__enter__()
        z = y * x + unrecorded
    assert tape.gradient(z, x) == 12


def test_tapes_may_exit_in_any_order():
    x = tl.constant(2.0)
    first, second = tl.GradientTape().__enter__(), tl.GradientTape().__enter__()
    first.watch(x)
    second.watch(x)
    y = x * x
    first.__exit__(None, None, None)
    z = y * x
    second.__exit__(None, None, None)
    assert first.gradient([y, z], x) == 4
    assert second.gradient(z, x) == 12


def test_pauses_nest_and_affect_one_tape():
    x = tl.constant(2.0)
    with tl.GradientTape() as outer, tl.GradientTape() as inner:
        outer.watch(x)
        inner.watch(x)
        with inner.stop_recording():
            with inner.stop_recording():
                assert not inner.should_record(x)
            square = x * x
        y = square * x
    assert (inner.gradient(y, x), outer.gradient(y, x)) == (4, 12)


def test_reset_forgets_and_revives():
    tape, y, x = recorded(lambda x: x * x, 3.0)
    tape.gradient(y, x)
    for use in (tape.__enter__, lambda: tape.gradient(y, x), lambda: tape.jacobian(y, x)):
        with pytest.raises(StateError, match="persistent=True"):
            use()
    tape.reset()
    with tape:
        forgotten = x * y
        assert len(tape.tensor_tape) == 0
        tape.watch(x)
        z = 5 * x + forgotten
    assert tape.gradient(z, x) == 5


def test_another_thread_is_recorded_and_may_convert():
    x, results = tl.constant(2.0), []
    with tl.GradientTape() as tape:
        tape.watch(x)
        thread = threading.Thread(target=lambda: results.extend([x * x, float(x)]))
        thread.start()
        thread.join()
    assert results[1] == 2
    assert tape.gradient(results[0], x) == 4


def test_targets_add_up_with_their_seeds():
    tape, (a, b), x = recorded(lambda x: (x * x, 3 * x), [1.0, 2.0])
    gradient = tape.gradient([a, b, a], x, output_gradients=[[1, 10], None, np.ones(2)])
    assert gradient.tolist() == [2 + 3 + 2, 40 + 3 + 4]


def test_intermediate_repeated_and_target_sources():
    tape, (y, z), x = recorded(lambda x: (y := x * x, 3 * y), 2.0)
    unwatched = tl.constant(1.0)
    gradients = tape.gradient([z, y, unwatched], [x, y, z, x, unwatched], [1.0, 10.0, 7.0])
    assert gradients == [52, 13, 1, 52, 7]


def test_results_mirror_the_sources():
    Pair = namedtuple("Pair", "a b")

    @dataclass(frozen=True)
    class Model:
        weight: object
        bias: object = None

    tape, y, a, b, unused = recorded(lambda a, b, _: np.sum(a * b), np.float32([1, 2]), 3.0, [1.0])
    found = tape.gradient(y, {"pair": Pair(a, [b]), "model": Model(unused)}, None, "zero")
    assert (found["pair"].a.dtype, found["pair"].a.tolist()) == (np.float32, [3, 3])
    assert found["pair"].b == [3]
    assert (found["model"].weight.tolist(), found["model"].bias) == ([0], None)


def test_cancelling_contributions_give_zeros_and_none_give_none():
    tape, y, x, unused = recorded(lambda x, _: x - x, 1.0, 1.0)
    assert tape.gradient(y, [x, unused]) == [0, None]


def test_complex_gradients_are_conjugated():
    tape, (square, modulus), z = recorded(lambda z: (z * z, abs(z) ** 2), 3 + 4j, persistent=True)
    assert_close(tape.gradient(modulus, z), 6 + 8j)
    assert_close(tape.gradient(square, z, 1j), 1j * (6 - 8j))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda y, x: (None, x), TypeError, "target is None"),
        (lambda y, x: (1.0, x), TypeError, "target must be a Tensor"),
        (lambda y, x: (y, {"w": np.ones(2)}), TypeError, r"sources\['w'\] must be a Tensor"),
        (lambda y, x: ([y], x, [None, None]), ValueError, "list of 1"),
        (lambda y, x: (y, x, np.ones(3)), ValueError, r"shape \(3,\).*broadcast_to"),
        (lambda y, x: (y, x, 1.0), ValueError, r"shape \(\)"),
        (lambda y, x: (y, x, [1j, 1j]), ValueError, "is real"),
        (lambda y, x: (y, x, None, "zeros"), ValueError, "'none' or 'zero'"),
    ],
)
def test_bad_arguments_leave_the_tape_unconsumed(arguments, error, message):
    tape, y, x = recorded(lambda x: x * x, [1.0, 2.0])
    with pytest.raises(error, match=message) as caught:
        tape.gradient(*arguments(y, x))
    assert isinstance(caught.value, tl.errors.TapelibError)
    assert tape.gradient(y, x).tolist() == [2, 4]


def test_the_seed_and_the_gradients_are_independent_arrays():
    tape, y, a, b = recorded(lambda a, b: a + b, [1.0, 2.0], [3.0, 4.0])
    seed = np.array([1.0, 2.0])
    da, db = tape.gradient(y, [a, b], seed)
    da[0] = 5
    seed[1] = 6
    assert (da.tolist(), db.tolist(), seed.tolist()) == ([5, 2], [1, 2], [1, 6])


def spy(calls, *inputs, outputs=1):
    def backward(*gradients):
        calls.append(gradients)
        return [gradients[0]] * len(inputs)

    return tl.record_operation("spy", [sum(inputs).numpy()] * outputs, inputs, backward)


def test_each_entry_runs_once_and_only_if_it_lies_between_source_and_target():
    on_path, to_other_source, unused = [], [], []

    def f(x, other):
        [shared], [aside], kept = spy(on_path, x), spy(to_other_source, other), spy(unused, x)
        return shared * shared + aside, kept

    tape, (y, _), x, _ = recorded(f, 3.0, 1.0)
    assert tape.gradient(y, x) == 6
    assert (len(on_path), to_other_source, unused) == (1, [], [])


@pytest.mark.parametrize(("build_zeros", "expected"), [(True, 0), (False, None)])
def test_unused_outputs_get_zeros_or_none(build_zeros, expected):
    calls = []
    tape, (y, _), x = recorded(lambda x: spy(calls, x, outputs=2), 3.0)
    assert tape.compute_gradient([y], [x], [2.0], build_zeros) == [2]
    assert calls == [(2, expected)]


@pytest.mark.parametrize("persistent", [True, False])
def test_a_failed_walk_consumes_all_but_a_persistent_tape(persistent):
    failures = [ZeroDivisionError()]

    def backward(g):
        if failures:
            raise failures.pop()
        return [2 * g]

    tape, y, x = recorded(
        lambda x: tl.record_operation("flaky", 1.0, [x], backward), 1.0, persistent=persistent
    )
    with pytest.raises(ZeroDivisionError):
        tape.gradient(y, x)
    if persistent:
        assert tape.gradient(y, x) == 2
    else:
        with pytest.raises(RuntimeError, match="consumed"):
            tape.gradient(y, x)


def test_a_persistent_tape_records_its_own_backward_passes():
    x = tl.constant(0.5)
    with tl.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = np.exp(2 * x)
        for _ in range(4):
            y = tape.gradient(y, x)
    assert_close(y, 16 * np.e)


def test_a_gradient_inside_the_block_stops_the_tape():
    x = tl.constant(3.0)
    with tl.GradientTape() as tape:
        tape.watch(x)
        gradient = tape.gradient(x * x, x)
        assert float(gradient * x) == 18
    assert len(tape.op_tape) == 0


def test_gradients_that_are_equal_are_still_separate_tensors():
    a, b = tl.constant(1.0), tl.constant(2.0)
    with tl.GradientTape() as outer:
        outer.watch(a)
        with tl.GradientTape() as inner:
            inner.watch([a, b])
            y = np.sin(a + b)
        da, db = inner.gradient(y, [a, b])
        z = 2 * da + 3 * db
    assert outer.gradient(z, [da, db]) == [2, 3]


def test_an_outer_tape_knows_a_saved_output_that_it_saw_nobody_use():
    x = tl.constant(1.0)
    with tl.GradientTape() as outer, tl.GradientTape() as inner:
        outer.watch(x)
        inner.watch(x)
        y = np.exp(x)
        with outer.stop_recording():
            y = 2 * y
        slope = inner.gradient(y, x)
    assert_close(outer.gradient(slope, x), 2 * np.e)


def test_jacobian():
    matrix = np.arange(6.0).reshape(2, 3)
    tape, y, x, unused = recorded(lambda x, _: matrix @ x**2, [1.0, 2.0, 3.0], [[1.0]])
    jacobian, zeros = tape.jacobian(y, [x, unused], unconnected_gradients="zero")
    assert_close(jacobian, matrix * [2, 4, 6])
    assert_close(zeros, np.zeros((2, 1, 1)))


def test_jacobian_is_differentiable():
    x = tl.constant([1.0, 2.0])
    with tl.GradientTape() as outer:
        outer.watch(x)
        with tl.GradientTape() as inner:
            inner.watch(x)
            y = x**3
        jacobian = inner.jacobian(y, x)
    expected = np.zeros((2, 2, 2))
    expected[0, 0, 0], expected[1, 1, 1] = 6, 12
    assert_close(outer.jacobian(jacobian, x), expected)


@pytest.mark.parametrize("rows", [0, 3])
def test_batch_jacobian(rows):
    weights, data = np.arange(8.0).reshape(4, 2), np.arange(4.0 * rows).reshape(rows, 4)
    tape, y, x, unused = recorded(lambda x, _: x**2 @ weights, data, data, persistent=True)
    assert_close(tape.batch_jacobian(y, x), 2 * data[:, None, :] * weights.T)
    assert tape.batch_jacobian(y, unused) is None
    assert_close(tape.batch_jacobian(y, unused, "zero"), np.zeros((rows, 2, 4)))
    for target, source in [(y[:, 0], x), (tl.constant(np.ones((5, 2))), x)]:
        with pytest.raises(ValueError, match="two dimensions"):
            tape.batch_jacobian(target, source)
