"""The derivatives of traced loops are loops too, and do not run the original again."""

import tracemalloc

import numpy as np
import pytest

import tapelib as tl
from tapelib.graph.calling import preparation
from tapelib.graph.control import stack
from tapelib.plumbing import nest
from tests.support.numerical import assert_close, numerical_gradient

X = np.array([0.3, 0.7, 0.5])


def loops(body):
    return [node.op_type for node in body.nodes if node.op_type in ("scan", "while_loop")]


@pytest.fixture
def lowered(monkeypatch):
    """The bodies that reach the back end."""
    bodies, back_end = [], preparation._BACK_ENDS["numpy"]
    monkeypatch.setitem(preparation._BACK_ENDS, "numpy", lambda b: bodies.append(b) or back_end(b))
    return bodies


def grown(x):
    """Grows until it is large, in a number of steps that depends on `x`."""
    return np.sum(np.sin(tl.while_loop(lambda y: y[0] < 3, lambda y: y * (1.1 + x**2), x)))


def swept(x, checkpoints=None):
    rows = np.sin(np.arange(11)[:, None] * x)
    state, ys = tl.scan(lambda s, row: (np.sin(s) * x + row, s[0]), x, rows, None, checkpoints)
    return np.sum(state**2) + np.sum(ys**2)


def checkpointed(x):
    return swept(x, 3)


@pytest.mark.parametrize(("f", "back_end"), [(grown, "llvm"), (checkpointed, "numpy")])
def test_the_gradient_is_made_of_loops(f, back_end):
    gradient = tl.function(tl.grad(f), back_end=back_end)
    assert "derived" not in str(gradient.trace(X))
    for x in (X, np.array([3.1, 0.1, -0.2]) if f is grown else -X):
        assert_close(gradient(x), numerical_gradient(f, x, 1e-5), 1e-6)


def test_past_its_budget_the_reversal_of_many_steps_keeps_few_states(monkeypatch):
    monkeypatch.setattr(stack, "BUDGET", 1 << 20)

    def f(rate):
        def step(state):
            return state[0] + 1, state[1] * rate

        return np.sum(tl.while_loop(lambda state: state[0] < 300, step, (0, np.ones(4096)))[1])

    gradient = tl.function(tl.grad(f))
    assert_close(gradient(1.001), 4096 * 300 * 1.001**299)
    tracemalloc.start()
    gradient(1.001)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 4096 * 8


def test_each_example_takes_its_own_number_of_steps():
    batch = np.array([X, [4.0, 0.1, 0.2], [1.0, -0.3, 0.2]])
    graph = tl.function(tl.vmap(tl.grad(grown))).trace(batch)
    assert "derived" not in str(graph)
    assert_close(graph(batch), [numerical_gradient(grown, x, 1e-5) for x in batch], 1e-6)


class TestSharedLoops:
    @pytest.mark.parametrize(
        ("f", "traced_first", "expected"),
        [
            (swept, False, ["scan"] * 2),
            (swept, True, ["scan"] * 2),
            (grown, False, ["while_loop"] * 2),
            # A stack cannot be handed from one graph to the next, so that one fills its own.
            (grown, True, ["while_loop"] * 3),
        ],
    )
    def test_value_and_gradient_go_forward_once(self, f, expected, traced_first, lowered):
        g = tl.value_and_grad(tl.function(f)) if traced_first else tl.function(tl.value_and_grad(f))
        value, gradient = g(X)
        assert [name for body in lowered for name in loops(body)] == expected
        assert_close(value, f(X))
        assert_close(gradient, numerical_gradient(f, X, 1e-5), 1e-6)

    def test_also_if_only_some_results_are_differentiated(self, lowered):
        gradient, _ = tl.grad(tl.function(lambda x: (swept(x), np.exp(x))), has_aux=True)(X)
        assert list(map(loops, lowered)) == [["scan"], ["scan"]]
        assert_close(gradient, numerical_gradient(swept, X, 1e-5), 1e-6)

    @pytest.mark.parametrize("f", [swept, grown])
    def test_a_tangent_goes_along_with_the_value(self, f):
        graph = tl.function(lambda x: tl.jvp(f, (x,), (np.exp(x),))).trace(X)
        assert len(loops(graph)) == 1
        assert_close(graph(X), [f(X), numerical_gradient(f, X, 1e-5) @ np.exp(X)], 1e-6)

    def test_loops_in_loops(self, lowered):
        def f(x):
            return tl.scan(lambda s, _: (0.1 * swept(s * x), None), 1.0, length=2)[0]

        value, gradient = tl.function(tl.value_and_grad(f))(X)
        forward, _ = [node for node in lowered[0].nodes if node.op_type == "scan"]
        assert loops(forward.params[0]) == ["scan"]
        assert_close([value, *gradient], [f(X), *numerical_gradient(f, X, 1e-5)], 1e-6)

    def test_loops_that_only_start_alike_stay_right(self):
        def f(x):
            def run(step, init=(x, x, x), length=4):
                return tl.scan(lambda s, _: (step(*s), s[0]), init, length=length)

            def until(bound):
                return tl.while_loop(lambda y: y[0] < bound, lambda y: 2 * y, x)

            first = run(lambda a, b, c: (b, c, 2 * c))
            return [
                first,
                # These differ from the first only after some steps, or in their number.
                run(lambda a, b, c: (b, c, 3 * c)),
                run(lambda a, b, c: (b, c, 2 * c), length=5),
                run(lambda a, b, c: (b, c, 2 * c), (x, x, first[0][0])),
                tl.scan(lambda s, _: ((2 * s[0], s[1] + first[0][0]), None), (x, x), length=4),
                until(1),
                until(9),
            ]

        for got, wanted in zip(*map(nest.leaves, (tl.function(f)(X), f(X))), strict=True):
            assert_close(got, wanted)


@pytest.mark.parametrize("outer", [lambda f: f, tl.function], ids=["eager", "traced"])
@pytest.mark.parametrize("inner", [lambda f: f, tl.function], ids=["eager", "traced"])
def test_a_loop_is_not_run_for_examples_that_take_the_other_branch(outer, inner):
    def step(state):
        # Below 1 it would never end. The index turns that into an error.
        count, y = state
        return count + 1, y * y + tl.constant(np.zeros(9))[count]

    @inner
    def squares(x):
        def once(x, _):
            return tl.while_loop(lambda state: state[1] < 5, step, (0, x))[1], None

        return tl.scan(once, x, length=1)[0]

    f = outer(tl.vmap(tl.grad(lambda x: tl.cond(x > 1, squares, np.negative, x))))
    assert f(np.array([4.0, 0.5, 2.0])).tolist() == [8, -1, 32]


def test_the_tangent_of_a_loop_whose_state_starts_from_a_numpy_scalar():
    def power(x):
        first = np.int64(0), np.float64(1)
        return tl.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * x), first)[1]

    assert tl.function(lambda x: tl.jvp(power, [x], [1.0])[1])(2.0) == 3 * 2**2
