"""`cond`, `while_loop` and `scan` as nodes of a graph."""

import math
import tracemalloc

import numpy as np
import pytest

import tapelib as tl
from tapelib.errors import StateError
from tests.support.numerical import assert_close

X = np.array([0.3, -1.2, 2.5])


def op_types(graph):
    return [node.op_type for node in graph.nodes if node.op_type not in ("parameter", "constant")]


class TestControlFlow:
    def test_each_is_one_node(self):
        def f(x):
            y, _ = tl.scan(lambda y, _: (np.sin(y), None), x, length=1000)
            y = tl.while_loop(lambda y: np.sum(y**2) < 9, lambda y: 2 * y, y)
            return tl.cond(x[0] > 0, np.exp, np.negative, y)

        graph = tl.function(f).trace(X)
        assert {"scan", "while_loop", "cond"} < set(op_types(graph)) and len(graph.nodes) < 10
        assert "sin" in str(graph)
        for x in (X, -X):
            assert_close(graph(x), f(x))

    def test_only_the_branch_taken_runs(self):
        f = tl.function(lambda a: tl.cond(np.linalg.det(a) != 0, np.linalg.inv, lambda a: a, a))
        assert_close([f(np.zeros((2, 2))), f(2 * np.eye(2))], [np.zeros((2, 2)), np.eye(2) / 2])

    def test_numbers_in_the_state_take_the_steps_types(self):
        def f(xs):
            def step(state, x):
                total, t, n = state
                return (total + t * n * x, t + 0.5, n + 1), {"n": n, "one": 1}

            return tl.scan(step, (0, 0.0, 0), xs)

        xs = np.ones((4, 2), np.float32)
        (total, t, n), ys = tl.function(f)(xs)
        assert (total.dtype, total.tolist(), t, n) == (np.float32, [7, 7], 2, 4)
        assert (ys["n"].tolist(), ys["one"].tolist()) == ([0, 1, 2, 3], [1] * 4)

    def test_no_steps(self):
        state, ys = tl.function(lambda x, xs: tl.scan(lambda s, v: (s + v, s), x, xs))(
            X, np.zeros(0)
        )
        assert (state.tolist(), ys.shape) == (X.tolist(), (0, 3))

    def test_branches_may_list_their_results_in_another_order(self):
        f = tl.function(
            lambda x: tl.cond(x > 0, lambda: {"a": x, "b": 1}, lambda: {"b": -x, "a": 0})
        )
        assert (f(2.0), f(-2.0)) == ({"a": 2, "b": 1}, {"a": 0, "b": 2})

    @pytest.mark.parametrize("wrapper", ["eager", "tape inside", "tape outside"])
    def test_variables_in_bodies(self, wrapper):
        w, scale, calls = tl.Variable(1.0), tl.Variable(2.0), tl.Variable(0)

        def step(total, x):
            total = total + scale * w**2 * x
            w.assign_add(1.0)
            tl.cond(x > 0, lambda: calls.assign_add(1) * 1, lambda: 0)
            return total, None

        def loss(xs):
            return tl.scan(step, 0.0, xs)[0] + w

        def gradients(xs, loss=tl.function(loss) if wrapper == "tape outside" else loss):  # noqa: B008
            with tl.GradientTape() as tape:
                y = loss(xs)
            return y, *tape.gradient(y, [w, scale])

        found = (tl.function(gradients) if wrapper == "tape inside" else gradients)(X)
        seen = np.arange(1, 4)
        assert_close(found, [2 * seen**2 @ X + 4, 4 * seen @ X + 1, seen**2 @ X])
        assert (w, calls) == (4, 2)

    def test_a_while_loop_in_reverse_and_in_a_batch(self):
        def power(x):
            return tl.while_loop(lambda y: y < 10, lambda y: y * x, 1.0)

        xs = np.array([3.0, 2.0, 11.0])
        for f in (tl.vmap(tl.grad(tl.function(power))), tl.function(tl.vmap(tl.grad(power)))):
            assert_close(f(xs), [27, 32, 1])

    def test_results_keep_their_layout_and_weak_dtype(self):
        def f(a):
            turned = tl.cond(a[0, 0] > 0, lambda: 2 * a.T, lambda: 3 * a.T)
            return turned.ravel("K") * tl.cond(a[0, 0] > 0, lambda: 1.0, lambda: 2.0)

        a = np.arange(6, dtype=np.float32).reshape(2, 3)
        assert tl.function(f)(a).dtype == np.float32
        assert_close(tl.function(f)(a), 6 * a.ravel())

    def test_a_primitive_in_a_branch_that_guards_its_domain(self):
        f = tl.function(lambda x: tl.cond(x > 0, tl.primitive(math.log), lambda x: x, x))
        assert (f(-1.0), f(1.0)) == (-1, 0)

    def test_the_gradient_keeps_of_a_step_only_what_it_needs(self):
        def loss(u):
            def step(u, i):
                u[i] = np.sin(u[i - 1])
                return u, None

            return np.sum(tl.scan(step, u, np.arange(1, len(u)))[0])

        u, gradient = np.ones(1000), tl.function(tl.grad(loss))
        assert_close(gradient(u), tl.grad(loss)(u))
        tracemalloc.start()
        gradient(u)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 30 * u.nbytes

    def test_a_branch_cannot_write_to_a_plain_array(self):
        def f(x):
            hits = np.zeros(1)
            return tl.cond(x > 0, lambda: hits.fill(1) or x, lambda: x) + hits[0]

        with pytest.raises(StateError, match="plain array"):
            tl.function(f)(-1.0)

    def test_a_body_cannot_write_to_what_it_closes_over(self):
        def f(x):
            total = x.copy()
            return tl.scan(lambda s, v: (s + total.__iadd__(v)[0], None), 0.0, x)[0]

        with pytest.raises(StateError, match="outlives"):
            tl.function(f)(X)

    @pytest.mark.parametrize(
        ("f", "message"),
        [
            (lambda x: tl.cond(x[0] > 0, lambda: x, lambda: x[1:]), "must agree"),
            (lambda x: tl.while_loop(lambda y: y[0] > 0, lambda y: y[1:], x), "must keep"),
            (lambda x: tl.scan(lambda s, v: s, x, x), "must return a pair"),
        ],
    )
    def test_misfits(self, f, message):
        with pytest.raises(tl.errors.TapelibError, match=message):
            tl.function(f)(X)


def test_a_batch_is_still_usable_after_a_custom_rule_was_traced():
    @tl.custom_gradient
    def steep(x):
        return x, lambda g: 3 * g

    def f(x):
        return steep(x) + tl.while_loop(lambda y: y < 4, lambda y: 2 * y, x)

    assert tl.function(tl.vmap(tl.grad(f)))(np.array([1.0, 3.0])).tolist() == [7, 5]
