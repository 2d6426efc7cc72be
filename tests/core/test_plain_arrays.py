"""A plain array counts as it was when it was used, whatever happens to it afterwards."""

import tracemalloc

import numpy as np
import pytest

import tapelib as tl
from tests.support.numerical import assert_close


@pytest.mark.parametrize("size", [2, 5000])
@pytest.mark.parametrize("second_recorder", [False, True])
def test_a_buffer_that_is_refilled(size, second_recorder):
    def f(x):
        buffer, total = np.zeros(size), 0
        for value in (1.0, 1.0, 2.0):
            buffer[-1] = value
            total = total + buffer @ x + np.sum(x * buffer)
        buffer[:] = np.nan
        return total

    x = np.ones(size)
    gradient = tl.jvp(tl.grad(f), (x,), (x,))[0] if second_recorder else tl.grad(f)(x)
    assert (gradient[-1], np.count_nonzero(gradient)) == (8, 1)


def test_a_read_only_array_that_changes_through_another_view():
    def f(x):
        base = np.arange(5000.0)
        frozen = base.view()
        frozen.flags.writeable = False
        first = frozen @ x
        base[[1, 2]] = 2, 1
        return first - frozen @ x

    assert tl.grad(f)(np.ones(5000))[:4].tolist() == [0, -1, 1, 0]


@pytest.mark.parametrize("index", [np.array([0, 0]), [0, 0], np.array([True, False, False])])
def test_indices_and_masks(index):
    def f(x):
        chosen = index.copy()
        y = np.mean(x[chosen]) + np.sum(np.where(mask := np.array([False, False, True]), x, 0))
        chosen[:] = chosen[::-1] if len(chosen) == 3 else [1, 1]
        mask[:] = True
        return y

    assert tl.grad(f)(np.ones(3)).tolist() == [1, 0, 1]


def test_a_large_array_that_is_used_again_and_again_is_copied_once():
    matrix = np.eye(300)

    def f(x):
        for _ in range(100):
            x = matrix @ x
        return np.sum(x)

    tracemalloc.start()
    try:
        gradient = tl.grad(f)(np.ones(300))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_close(gradient, np.ones(300))
    assert peak < 3 * matrix.nbytes
