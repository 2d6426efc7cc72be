"""A traced function under tapes, accumulators and `vmap`, where it is one op."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tapelib as tl
from tapelib.graph.calling.graph_op import GraphOp
from tests.support.numerical import assert_close, numerical_gradient

X, V = np.array([0.3, 0.7, 0.5]), np.array([1.0, -2.0, 0.5])
BATCH = np.array([X, [0.9, -0.2, 0.4]])


@pytest.fixture(autouse=True)
def _never_op_by_op(monkeypatch):
    monkeypatch.setattr(GraphOp, "_replayed", None)


def cubes(x):
    y = x.copy()
    y[0] = 2 * y[0]
    return np.sum(y * x * x)


C = np.array([2.0, 1.0, 1.0])


def along(f):
    return lambda x: tl.jvp(f, (x,), (V,))[1]


@pytest.mark.parametrize("back_end", ["numpy", "llvm"])
def test_every_mix_of_transforms(back_end):
    f = tl.function(cubes, back_end=back_end)
    for x in (X, -2 * X):
        assert_close(tl.grad(f)(x), 3 * C * x**2)
        assert_close(along(f)(x), np.sum(3 * C * x**2 * V))
        assert_close(tl.hessian(f)(x), np.diag(6 * C * x))
        assert_close(tl.grad(along(along(f)))(x), 6 * C * V**2)
    assert_close(tl.vmap(f)(BATCH), np.sum(C * BATCH**3, 1))
    assert_close(tl.vmap(tl.grad(f))(BATCH), 3 * C * BATCH**2)
    assert_close(tl.grad(lambda b: np.sum(tl.vmap(f)(b)))(BATCH), 3 * C * BATCH**2)


def test_a_tape_gets_one_entry_for_all_the_ops():
    def sines(x):
        for _ in range(20):
            x = np.sin(x)
        return x

    x = tl.constant(X)
    with tl.GradientTape() as tape:
        tape.watch(x)
        y = tl.function(sines)(x)
    assert len(tape.op_tape) == 1
    assert_close(tape.gradient(y, x), numerical_gradient(lambda x: sines(x).sum(), X), 1e-8)


def test_variables_and_captured_tensors():
    w, calls, c = tl.Variable(X), tl.Variable(0), tl.constant(V)

    @tl.function
    def f(x):
        calls.assign_add(1)
        return np.sum(w**2 * c * x)

    for scale in (1, 2):
        w.assign(scale * X)
        with tl.GradientTape() as tape:
            tape.watch(c)
            y = f(np.full(3, 3.0))
        w.assign(0 * X)
        assert_close(tape.gradient(y, [w, c]), [6 * scale * X * V, 3 * (scale * X) ** 2])
    assert calls.item() == 2


def test_what_is_unconnected_stays_so():
    f = tl.function(lambda a, b: (2 * a, tl.cond(a > 0, lambda: a, lambda: 3 * b), a > 0))
    for value, expected in ((1.0, [1, None]), (-1.0, [None, 3])):
        a, b = tl.constant(value), tl.constant(5.0)
        with tl.GradientTape(persistent=True) as tape:
            tape.watch([a, b])
            first, second, _ = f(a, b)
        assert tape.gradient(first, [a, b]) == [2, None]
        assert tape.gradient(second, [a, b]) == expected
    with tl.ForwardAccumulator(b, 1.0) as accumulator:
        assert accumulator.jvp(f(a, b)[0]) is None


@pytest.mark.parametrize("back_end", ["numpy", "llvm"])
def test_custom_gradients_and_zero_wins(back_end):
    @tl.custom_gradient
    def steep(x):
        return np.sin(x), lambda g: 3 * g * np.cos(x)

    @tl.function(back_end=back_end)
    def f(x):
        return np.sum(steep(x) + np.where(x > 0, np.sqrt(x), 0))

    x = np.array([4.0, -1.0, 0.0])
    assert_close(tl.grad(f)(x), 3 * np.cos(x) + [0.25, 0, 0])
    assert_close(tl.hessian(f)(x), np.diag(-3 * np.sin(x) - [1 / 32, 0, 0]))


def test_later_writes_do_not_reach_the_gradient():
    f = tl.function(lambda x, data: np.exp(x * data))
    x, data = tl.constant(X), V.copy()
    with tl.GradientTape() as tape:
        tape.watch(x)
        y = f(x, data)
        total = np.sum(y)
    data[:], y[:] = 0, 0
    assert_close(tape.gradient(total, x), V * np.exp(X * V))


def test_a_result_that_the_examples_share_may_be_branched_on():
    f = tl.function(lambda x, n: (x * n, n + 1))

    def scaled(x):
        y, shared = f(x, 2.0)
        return y if shared > 0 else x

    assert_close(tl.vmap(scaled)(BATCH), 2 * BATCH)


def test_threads_share_the_rules():
    gradient = tl.grad(tl.function(cubes))
    xs = [scale * X for scale in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(gradient, xs)), 3 * C * np.square(xs))


def test_the_rules_are_freed_with_the_function():
    graph = tl.function(cubes).trace(X)
    tl.hessian(graph)(X)
    op = weakref.ref(graph._as_op.kernel)
    del graph
    gc.collect()
    assert op() is None
