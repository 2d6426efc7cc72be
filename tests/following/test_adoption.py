"""A plain array with tracked values, beside reruns, iterators and code that is not followed."""

import types

import numpy as np
import pandas as pd
import pytest

import tapelib as tl
from tapelib.errors import ConversionError, StateError
from tests.support.numerical import assert_close

X = np.array([0.5, 1.5, 2.0])


def test_a_view_that_is_made_in_one_call_is_a_view_in_the_next():
    grid = types.SimpleNamespace(u=np.zeros(5))

    def first(x):
        grid.u[1:-1] = x
        grid.inner, grid.column, grid.same = grid.u[1:-1], grid.u.reshape(5, 1), np.asarray(grid.u)
        return grid.inner.sum() + grid.column[1, 0]

    def second(x):
        grid.u[1:-1] = x**2
        return grid.inner.sum() + grid.column[1, 0]

    assert_close(tl.grad(first)(X), [2, 1, 1])
    assert {type(array) for array in vars(grid).values()} == {np.ndarray}
    assert_close(tl.grad(second)(X), 2 * X * [2, 1, 1])


def by_enumeration(a, x):
    for index, value in np.ndenumerate(a):
        a[index] = max(value, 0) * x[index]
    return sum(value for _, value in np.ndenumerate(a))


def by_earlier_iterators(a, x):
    flat, backward = a.flat, reversed(a)
    a[:] = x
    return next(flat) + next(flat) + max(0, next(backward))


def by_truth(a, x):
    a[:] = x - x
    return np.sum(3 * x if a[:1] else x)


@pytest.mark.parametrize("f", [by_enumeration, by_earlier_iterators, by_truth])
def test_its_own_memory_is_not_what_is_read(f):
    assert_close(tl.grad(lambda x: f(np.ones(3), x))(X), np.ones(3))


def through_a_series(x):
    series = pd.Series(a := np.zeros(3), copy=False)
    a[:] = x
    return series.sum()


def through_a_memoryview(x):
    memory = memoryview(a := np.zeros(3))
    a[:] = x
    return np.float64(memory[0]) + x[0]


@pytest.mark.parametrize("f", [through_a_series, through_a_memoryview])
def test_a_reader_that_is_not_followed_is_noticed(f):
    with pytest.raises(ConversionError, match="plain array that holds tracked values"):
        tl.grad(f)(X)


def test_integers_that_are_traced_or_batched():
    def f(x):
        place, mask = np.zeros(2, int), np.zeros(3, bool)
        place[1], mask[:] = np.argmax(x), x > 1
        return x[place[1]] * np.sum(x * mask)

    assert_close(tl.function(f)(X), 7)
    assert_close(tl.vmap(f)(np.stack([X, X[::-1] + 1])), [7, 21])


class TestReruns:
    def test_they_read_it_as_it_was(self):
        def f(x):
            u = np.ones(1)
            u[0] = x * x
            y = tl.recompute_grad(lambda y: y * u[0])(x)
            u[0] = 3 * x
            return y + u[0]

        assert tl.grad(f)(2.0) == 15
        assert tl.grad(tl.grad(f))(2.0) == 12

    def test_what_a_body_leaves_in_it_is_no_constant(self):
        u = np.ones(1)

        def body(x):
            u[0] = x * x
            return x

        with pytest.raises(StateError, match="did not return"):
            tl.grad(lambda x: tl.recompute_grad(body)(x) + u[0])(2.0)

    def test_a_checkpointed_step_fills_one_of_its_own(self):
        def step(state, rate):
            change = np.zeros(2)
            change[1] = rate * state[0]
            return state + change, None

        def f(rates):
            return tl.scan(step, np.ones(2), rates, checkpoints=1)[0][1] ** 2

        assert_close(tl.grad(f)(X), np.full(3, 2 * (1 + X.sum())))


def test_a_traced_function_writes_to_one_from_around_it():
    def f(x):
        u = np.ones(1)
        u[0] = x * x
        tl.function(lambda y: np.multiply(u, y, out=u))(x)
        return u[0]

    assert tl.grad(f)(2.0) == 12
