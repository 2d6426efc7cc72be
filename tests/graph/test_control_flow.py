"""`cond`, `while_loop` and `scan`, eagerly and under vmap."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapelib as tl
from tapelib.errors import InvalidTypeError, InvalidValueError, StateError


def test_cond_calls_one_branch_on_copies():
    def double(x):
        x *= 2
        return x

    x = np.ones(2)
    result = tl.cond(np.array(3), double, pytest.fail, x)
    assert type(result) is np.ndarray
    assert_array_equal([result, x], [[2, 2], [1, 1]])


def test_scan_steps_along_nests_and_lists():
    def step(total, x):
        return total + x["a"] * x["b"], (total, None)

    total, (before, nothing) = tl.scan(step, 0, {"a": [1, 2, 3], "b": np.float32([1, 1, 2])})
    assert (total, nothing) == (9, None)
    assert_array_equal(before, [0, 1, 3])


def test_python_numbers_and_integers_adapt():
    total, ys = tl.scan(lambda s, x: (s + x, s), 0, np.ones(300, np.float32))
    assert total.dtype == ys.dtype == np.float32
    assert_array_equal(ys, np.arange(300))
    assert_array_equal(tl.scan(lambda s, x: (s + x, None), 0.0, np.eye(2))[0], [1, 1])
    assert_array_equal(tl.while_loop(lambda s: s[0] > 1, lambda s: s / 2, np.array([4])), [1])


def test_no_steps():
    count = tl.Variable(0)

    def step(state, x):
        count.assign_add(1)
        return state + 1, state / x

    state, ys = tl.scan(step, np.ones(2), np.zeros((0, 2)))
    assert (state.tolist(), ys.shape, count.item()) == ([1, 1], (0, 2), 0)
    assert tl.scan(lambda i, _: (i + 1, [][i]), 0, length=0) == (0, None)


@pytest.mark.parametrize("convert", [np.array, tl.constant])
def test_writes_reach_only_the_state(convert):
    def step(state, x):
        a, b = state
        x += 1
        a += x
        return (a, a), b

    init, xs = convert([0.0]), convert([[1.0], [2.0], [3.0]])
    (a, _), ys = tl.scan(step, (init, init), xs)
    assert (a.tolist(), ys.tolist()) == ([9], [[0], [2], [5]])
    assert (init.tolist(), xs.tolist()) == ([0], [[1], [2], [3]])


def test_filling_a_state_does_not_copy_it():
    buffers = []

    def fill(w):
        def step(state, i):
            state[i] = w * i
            buffers.append(state._view.storage.buffer._value)
            return state, state[i]

        return np.sum(tl.scan(step, np.zeros(50), np.arange(5))[0])

    assert tl.grad(fill)(1.0) == 10
    assert all(np.shares_memory(buffer, buffers[0]) for buffer in buffers)


def same(state, x):
    return state, x


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tl.cond(np.ones(2), int, int), "single boolean"),
        (lambda: tl.while_loop(lambda s: None, int, 0), "single boolean"),
        (lambda: tl.scan(same, 0), "length="),
        (lambda: tl.scan(same, 0, 3), "scalar"),
        (lambda: tl.scan(same, 0, [1, 2], length=3), "3 from length and 2 from xs"),
        (lambda: tl.scan(same, 0, length=-1), "at least 0"),
        (lambda: tl.scan(same, 0, length=1, checkpoints=0), "at least 1"),
        (lambda: tl.scan(same, 0, length=1, checkpoints=2.0), "integer"),
        (lambda: tl.scan(lambda s, x: s, np.ones(2), length=1), "pair"),
        (lambda: tl.scan(lambda s, x: ((1, 2, 3), x), (1, 2), length=1), "mirror init"),
        (lambda: tl.scan(lambda s, x: (s, np.ones(x)), 0, [1, 2]), "cannot stack y"),
        (lambda: tl.while_loop(bool, lambda s: None, 1), "number or an array"),
        (lambda: tl.while_loop(bool, lambda s: {"a": s["a"][1:]}, {"a": np.ones(2)}), r"\['a'\]"),
        (lambda: tl.while_loop(bool, np.float64, np.float32(1)), "float32 to .* float64"),
        (lambda: tl.vmap(lambda x: tl.cond(x[0], np.sum, np.sin, x))(np.eye(2)), "must agree"),
    ],
)
def test_errors(call, message):
    with pytest.raises((InvalidTypeError, InvalidValueError), match=message):
        call()


def root_or_square(x):
    return tl.cond(x > 0, np.sqrt, lambda _: x * x, x)


def power_past_ten(x):
    return tl.while_loop(lambda y: y < 10, lambda y: y * x, x)


@pytest.mark.parametrize(
    ("f", "x", "values", "slopes"),
    [
        (root_or_square, [4.0, -3.0, 0.0], [2, 9, 0], [0.25, -6, 0]),
        (power_past_ten, [2.0, 4.0, 1e200], [16, 16, 1e200], [32, 8, 1]),
    ],
)
def test_batched_predicates(f, x, values, slopes):
    x, ones = np.array(x), np.ones(3)
    assert_allclose(tl.vmap(f)(x), values)
    assert_allclose(tl.vmap(tl.grad(f))(x), slopes)
    assert_allclose(tl.grad(lambda x: np.sum(tl.vmap(f)(x)))(x), slopes)
    assert_allclose(tl.jvp(tl.vmap(f), (x,), (ones,))[1], slopes)
    assert_allclose(tl.vmap(lambda x: tl.jvp(f, (x,), (1.0,))[1])(x), slopes)
    both = np.stack([x, x[::-1]])
    assert_allclose(tl.vmap(tl.vmap(tl.grad(f)))(both), [slopes, slopes[::-1]])


def test_finished_examples_take_no_further_step():
    def total(row, start):
        def body(state):
            return state[0] + 1, state[1] + row[state[0]]

        return tl.while_loop(lambda state: state[0] < 3, body, (start, 0))[1]

    totals = tl.vmap(total)(np.float32([[1, 2, 3], [4, 5, 6]]), np.array([0, 2]))
    assert_array_equal(totals, np.float32([6, 6]), strict=True)


def test_a_loop_in_an_untaken_branch_ends():
    def f(x):
        return tl.cond(x > 1, power_past_ten, lambda x: 0, x)

    assert_array_equal(tl.vmap(f)(np.array([0.5, 4.0])), [0, 16])


def test_no_assignment_under_a_batched_predicate():
    count = tl.Variable(0)

    def bump(x):
        count.assign_add(1)
        return x - 1

    for f in (lambda x: tl.cond(x, bump, bump, x), lambda x: tl.while_loop(lambda y: y, bump, x)):
        with pytest.raises(StateError, match="assign after vmap"):
            tl.vmap(f)(np.arange(2))
    assert count.item() == 0
