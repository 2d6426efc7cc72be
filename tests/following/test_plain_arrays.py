"""Plain arrays: tracked values are written into them, and routines for real arrays get those."""

import types

import numpy as np
import pytest
from scipy import linalg, ndimage, sparse
from scipy.sparse.linalg import splu

import tapelib as tl
import tapelib.numpy as tnp
from tests.support.numerical import assert_close

X = np.array([0.5, 1.5, 2.0])


def fill(out, values):
    for i, value in enumerate(values):
        out[i] = value * value


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros(3),
        lambda: np.arange(3) * 0.5,
        lambda: np.random.default_rng(0).normal(size=3),
        lambda: np.empty((3, 2), order="F")[::-1, 1],
        lambda: np.eye(3).ravel()[::4],
        lambda: np.zeros(3, np.float32),
        lambda: np.frombuffer(bytearray(24)),
    ],
)
def test_a_helper_fills_one_of_any_origin(make):
    def f(x):
        array = make()
        earlier_view = array[1:]
        fill(array, x)
        return array[0] + 2 * earlier_view.sum()

    for gradient in (tl.grad(f), tl.function(tl.grad(f))):
        assert_close(gradient(X), 2 * X * [1, 2, 2])


def test_a_helper_converts_the_array_that_it_fills():
    def f(x):
        out = np.zeros_like(x)
        fill(np.asarray(out), x)
        np.ascontiguousarray(out)[0] = 1
        return out.sum()

    for gradient in (tl.grad(f), tl.function(tl.grad(f))):
        assert_close(gradient(X), 2 * X * [0, 1, 1])


def test_a_workspace_keeps_its_identity_and_gets_its_final_values():
    class Solver:
        def __init__(self):
            self.work = np.zeros(3)

        def energy(self, x):
            np.multiply(x, x, out=self.work)
            self.copy = np.zeros(3)
            self.copy += self.work
            return self.work @ self.copy

    solver = Solver()
    work = solver.work
    for x in (X, 2 * X):
        assert_close(tl.grad(solver.energy)(x), 4 * x**3)
        assert solver.work is work
        assert type(solver.copy) is np.ndarray
        assert_close([work, solver.copy], [x**2, x**2])


def test_it_is_whole_again_after_an_error():
    work = np.zeros(3)

    def f(x):
        work[:2] = x[:2]
        raise KeyError("stop")

    with pytest.raises(KeyError, match="stop"):
        tl.grad(f)(X)
    assert_close(work, [0.5, 1.5, 0])


def smoothed(np, x):
    out = np.zeros(3)
    ndimage.uniform_filter1d(np.ones(3), 3, output=out)
    return out


def drawn_into(np, x):
    out = np.zeros_like(x)
    np.random.default_rng(0).random(out=out)
    return 1 + (out == 0)


ROUTINES = {
    "diags": lambda np, x: sparse.diags(np.ones(3)) @ np.ones(3),
    "splu": lambda np, x: splu(sparse.eye(3, format="csc")).solve(np.ones(3)),
    "blas": lambda np, x: linalg.blas.daxpy(np.ones(3), np.zeros(3)),
    "output": smoothed,
    "out": drawn_into,
}


@pytest.mark.parametrize("module", [np, tnp])
@pytest.mark.parametrize("ones", ROUTINES.values(), ids=ROUTINES)
def test_a_routine_gets_real_arrays_where_no_derivative_is_at_stake(ones, module):
    def f(x):
        return np.sum(ones(module, x) * x**2)

    for gradient in (tl.grad(f), tl.function(tl.grad(f))):
        assert_close(gradient(X), 2 * X)


def test_an_array_that_no_tracked_value_has_met_stays_plain():
    kept = types.SimpleNamespace()

    def f(x):
        kept.grid, kept.table = np.linspace(0, 1, 3), np.array([[1.0, 2.0]])
        return x @ kept.grid

    tl.grad(f)(X)
    assert type(kept.grid) is type(kept.table) is np.ndarray
