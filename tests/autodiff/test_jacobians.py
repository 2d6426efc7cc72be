"""Batched tangents, and Jacobians that come in chunks."""

import tracemalloc

import numpy as np
import pytest

import tapelib as tl
from tapelib.autodiff.reverse import jacobians
from tapelib.transforms import columns
from tests.support.numerical import assert_close

X = np.array([0.3, -1.2, 2.5])
MODES = pytest.mark.parametrize("mode", ["forward", "reverse"])


def test_batched_tangents():
    x, w = tl.constant(X), tl.Variable(2.0)
    with tl.ForwardAccumulator([x, w], [np.eye(4, 3), [0, 0, 0, 1]], batched=True) as acc:
        y = w * np.sin(x) + np.ones((2, 1))
        steps, unrelated = np.floor(x), tl.constant([1.0]) * 2
    rows = np.vstack([np.diag(2 * np.cos(X)), np.sin(X)])
    assert_close(acc.jvp(y), np.stack([rows, rows], 1))
    assert_close(acc.jvp(x), np.eye(4, 3))
    assert_close(acc.jvp(steps), np.zeros((4, 3)))
    assert acc.jvp(unrelated) is None
    assert_close(acc.jvp(unrelated, "zero"), np.zeros((4, 1)))


def test_watching_again_adds_batched_tangents():
    x = tl.constant(X)
    acc = tl.ForwardAccumulator(x, np.eye(3), batched=True)
    acc.watch(x, np.ones((3, 3)))
    assert_close(acc.jvp(x), np.eye(3) + 1)
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(3, 3\)"):
        acc.watch(x, np.ones((2, 3)))
    with pytest.raises(ValueError, match="one more axis"):
        tl.ForwardAccumulator(x, X, batched=True)


def test_batched_accumulators_nest_with_other_recorders():
    x = tl.constant(X)
    with (
        tl.GradientTape() as tape,
        tl.ForwardAccumulator(x, np.eye(3)[:2], batched=True) as outer,
        tl.ForwardAccumulator(x, np.eye(3), batched=True) as inner,
    ):
        tape.watch(x)
        y = np.sum(x**3)
    assert_close(outer.jvp(inner.jvp(y)), np.diag(6 * X)[:2])
    assert_close(tape.gradient(inner.jvp(y), x), 6 * X)


def test_batched_tangents_follow_views_after_the_block():
    whole = tl.constant(X)
    part = whole[1:]
    with tl.ForwardAccumulator(part, np.eye(2), batched=True) as acc:
        whole[0] = part[0] * part[1]
    assert_close(acc.jvp(whole), [[X[2], 1, 0], [X[1], 0, 1]])
    assert_close(acc.jvp(part), np.eye(2))


@MODES
def test_one_pass_serves_all_rows_or_columns(mode):
    calls = []

    def rule(derivative):
        calls.append(derivative)
        return [2 * derivative]

    def f(x):
        return tl.record_operation("double", 2 * x.numpy(), [x], rule, rule)

    assert_close(tl.jacobian(f, mode=mode)(np.ones(50)), 2 * np.eye(50))
    assert len(calls) == 1


@MODES
def test_rules_for_plain_arrays_run_in_a_loop(mode):
    def cumulative(values):
        total = np.zeros(3)
        for place in range(3):
            total[place:] += float(values[place])
        return total

    f = tl.primitive(
        np.cumsum,
        vjp=lambda g, y, x: [cumulative(np.ascontiguousarray(g)[::-1])[::-1] if g.any() else None],
        jvp=lambda t, y, x: cumulative(t[0]),
    )
    expected = np.vstack([np.tri(3), np.eye(3)])
    assert_close(tl.jacobian(lambda x: np.append(f(x), x), mode=mode)(X), expected)


@MODES
def test_the_function_may_branch_and_select_on_its_values(mode):
    def f(x):
        while np.sum(x) < 5:
            x = 2 * x
        return x[x > 0] ** 2

    assert_close(tl.jacobian(f, mode=mode)(X), np.diag(32 * X)[[0, 2]])


@MODES
@pytest.mark.parametrize("budget", [1, 60, 200])
def test_any_size_of_chunk_gives_the_same(mode, budget, monkeypatch):
    for module in (jacobians, columns):
        monkeypatch.setattr(module, "CHUNK_ELEMENTS", budget)

    def f(p):
        y = p["x"].copy()
        y[0] *= p["a"]
        return np.outer(y, y).sum(1), 1j * p["a"], np.argmax(y), np.zeros(0)

    by_rows, by_a, by_index, empty = tl.jacobian(f, mode=mode)({"a": 2.0, "x": X})
    scale = np.array([2, 1, 1])
    by_y = np.sum(scale * X) * np.eye(3) + (scale * X)[:, None]
    assert_close(by_rows["x"], by_y * scale)
    assert_close(by_rows["a"], by_y[:, 0] * X[0])
    assert (by_a["a"], by_a["x"].tolist(), by_index["a"]) == (1j, [0, 0, 0], 0)
    assert empty["x"].shape == (0, 3)
    second = tl.jacobian(tl.jacobian(lambda x: np.outer(x, x**2).sum(1), mode=mode), mode=mode)(X)
    unit = np.eye(3)
    terms = 2 * unit[:, :, None] * X + 2 * unit[:, None, :] * X[:, None]
    assert_close(second, terms + 2 * X[:, None, None] * unit)


@MODES
@pytest.mark.parametrize("wrapper", [lambda f: f, tl.recompute_grad])
def test_chunks_bound_memory(mode, wrapper, monkeypatch):
    for module in (jacobians, columns):
        monkeypatch.setattr(module, "CHUNK_ELEMENTS", 100_000)
    x = np.linspace(0, 1, 100)
    tracemalloc.start()
    try:
        found = tl.jacobian(wrapper(lambda x: np.sin(x[:, None] - x).sum(1)), mode=mode)(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    cosines = np.cos(x[:, None] - x)
    assert_close(found, np.diag(cosines.sum(1)) - cosines)
    # All the rows of one intermediate array would take 8 MB.
    assert peak < 3e6


@pytest.mark.parametrize(("inputs", "outputs", "cheaper"), [(2, 40, "forward"), (40, 2, "reverse")])
def test_auto_takes_the_cheaper_direction(inputs, outputs, cheaper):
    matrix, used = np.arange(80.0).reshape(outputs, inputs), set()
    f = tl.primitive(
        lambda x: matrix @ x,
        vjp=lambda g, y, x: used.add("reverse") or [g @ matrix],
        jvp=lambda t, y, x: used.add("forward") or matrix @ t[0],
    )
    assert_close(tl.jacobian(f)(np.ones(inputs)), matrix)
    assert used == {cheaper}


def test_auto_differentiates_the_first_call_of_a_function_with_a_state():
    def f(x, state):
        state *= 2
        return x * state

    assert (tl.jacobian(f)(1.0, np.ones(500)) == 2).all()


@MODES
def test_an_op_with_several_outputs_before_an_elementwise_one(mode):
    found = tl.jacobian(lambda w: 2 * np.linalg.eigh(np.diag(w))[0], mode=mode)(np.sort(X))
    assert_close(found, 2 * np.eye(3))
