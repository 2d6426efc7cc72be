"""`Graph`: calling and importing it, its custom rules, and what its back end saves."""

import math
import tracemalloc

import numpy as np
import pytest

import tapelib as tl
from tapelib.errors import NoRuleError, StateError
from tapelib.graph import import_graph
from tests.support.numerical import assert_close

X = np.array([0.3, -1.2, 2.5])


class TestGraph:
    graph = tl.function(lambda x, n, h: {"y": np.sin(x) * n * h}).trace(X, 2, 0.5)

    def test_calls(self):
        assert_close(self.graph(X.tolist(), 2, 1)["y"], 2 * np.sin(X))
        assert [like.shape for like in self.graph.input_types] == [(3,), ()]
        assert "sin" in str(self.graph) and "sin" in self.graph.to_dot()

    @pytest.mark.parametrize(
        ("args", "message"),
        [
            ((X[:2], 2, 0.5), r"shape \(3,\).*args\[0\]"),
            ((X.astype(np.float32), 2, 0.5), "float32"),
            ((X, 3, 0.5), r"args\[1\] = 2"),
            ((X, 2), "must mirror"),
        ],
    )
    def test_other_arguments_are_refused(self, args, message):
        with pytest.raises(ValueError, match=message):
            self.graph(*args)

    def test_back_ends_are_chosen_by_name(self):
        assert_close(self.graph.with_options(back_end="numpy")(X, 2, 0.5)["y"], np.sin(X))
        with pytest.raises(ValueError, match=r"no back end 'fortran'.*'numpy'"):
            tl.function(np.sin, back_end="fortran")

    def test_import(self):
        sine = tl.function(np.sin).trace(X)
        placed = tl.function(lambda x: np.cos(import_graph(sine, x, prefix="a", device="CPU:1")))

        def f(x):
            for _ in range(2):
                x = import_graph(placed.trace(X), x, prefix="block", device="CPU:0")
            return x + 1

        graph = tl.function(f).trace(X)
        assert [(node.name, node.device) for node in graph.nodes[1:5]] == [
            ("block/a/sin", "CPU:1"),
            ("block/cos", "CPU:0"),
            ("block_1/a/sin", "CPU:1"),
            ("block_1/cos", "CPU:0"),
        ]
        assert graph.nodes[-1].device is None
        assert_close(graph(X), np.cos(np.sin(np.cos(np.sin(X)))) + 1)


class TestCustomRules:
    @staticmethod
    @tl.custom_gradient
    def tripled_sine(x):
        slope = 3 * np.cos(x)
        return np.sin(x), lambda g: g * slope

    sine = staticmethod(tl.primitive(math.sin, vjp=lambda g, y, x: [3 * g * np.cos(x)]))

    @pytest.mark.parametrize("name", ["tripled_sine", "sine"])
    def test_the_rule_is_used_inside_and_outside(self, name):
        f = getattr(self, name)
        graph = tl.function(f).trace(0.1)
        for transform, expected in (
            (lambda f: f, np.sin(X)),
            (tl.grad, 3 * np.cos(X)),
            (lambda f: lambda x: tl.jvp(f, (x,), (1.0,))[1], 3 * np.cos(X)),
            (tl.hessian, -3 * np.sin(X)),
        ):
            assert_close(tl.vmap(transform(graph))(X), expected)
            assert_close(tl.function(transform(f)).trace(0.1)(X[0]), expected[0])
            assert_close(tl.function(tl.vmap(transform(f))).trace(2 * X)(X), expected)

    def test_a_primitive_runs_in_every_call(self):
        seen = []
        f = tl.function(lambda x: (tl.primitive(lambda x: seen.append(x) or x)(x), 2 * x)[1])
        f.trace(0.0)
        seen.clear()
        f(1.0), f(2.0)
        assert seen == [1, 2]

    def test_an_opaque_rule(self):
        f = tl.primitive(math.sin, vjp=lambda g, y, x: [float(g) * math.cos(x)])
        assert_close(tl.function(tl.grad(f)).trace(0.0)(0.5), math.cos(0.5))

    def test_a_rule_that_cannot_be_traced_runs_in_python(self):
        @tl.custom_gradient
        def f(x):
            return 2 * x, lambda g: g if g.numpy() > 0 else 5 * g

        assert tl.grad(lambda x: -tl.function(f)(x))(1.0) == -5
        with pytest.raises(NoRuleError, match="cannot be traced"):
            tl.grad(tl.function(f).trace(1.0))(1.0)

    def test_a_rule_that_calls_its_own_function(self):
        @tl.custom_gradient
        def exp(x):
            return np.exp(x), lambda g: 2 * g * exp(x)

        assert_close(tl.grad(tl.grad(tl.grad(tl.function(exp))))(0.0), 8)

    def test_a_primitive_cannot_capture(self):
        with pytest.raises(StateError, match="closes over a traced Tensor"):
            tl.function(tl.grad(lambda x: tl.primitive(lambda y: y * x, lambda g, *_: [g])(x)))(1.0)

    def test_recompute_and_implicit_root(self):
        root = tl.implicit_root(lambda x, p: x * x - p, math.sqrt)
        f = tl.recompute_grad(lambda p: root(p) ** 3)
        assert_close(tl.function(tl.grad(f)).trace(1.0)(4.0), 3)
        assert_close(tl.grad(tl.function(f).trace(1.0))(4.0), 3)


def test_zero_wins():
    def f(x):
        return np.sum(np.where(x > 0, np.sqrt(abs(x)), 0))

    x = np.array([0.0, 4.0])
    assert tl.function(tl.grad(f))(x).tolist() == [0, 0.25]
    assert tl.function(lambda x: tl.grad(f)(x) >= 0)(x).all()


def test_large_arrays_go_by_blocks():
    def f(x, y):
        return np.sum(np.sin(x) * y + np.where(x > 0, np.sqrt(abs(x)), 0) * np.mean(x))

    x = np.linspace(0, 1, 300_001)
    traced = tl.function(tl.grad(f))
    for y in (x + 1, np.linspace(0, 1, 600_001)[::2]):
        assert_close(traced(x, y), tl.grad(f)(x, y), 1e-9)


def peak_memory(f, *args):
    f(*args)
    tracemalloc.start()
    try:
        f(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_values_are_freed_and_their_memory_is_reused():
    def chain(x):
        for _ in [None] * 30:  # Unlike a range, this is unrolled.
            x = np.sin(x) + 1
        return x

    x = np.zeros(50_000)
    assert peak_memory(tl.function(chain), x) < 1.5 * x.nbytes


def fill(u):
    u = u.copy()
    for i in range(1, 20):
        u[i] = u[i - 1] * 0.5 + 1
    return u


def fill_by_scan(u):
    def step(u, i):
        u[i] = u[i - 1] * 0.5 + 1
        return u, None

    return tl.scan(step, u, np.arange(1, 20))[0]


@pytest.mark.parametrize(("f", "copies"), [(fill, 1), (fill_by_scan, 1)])
def test_writes_reuse_one_buffer(f, copies):
    u = np.zeros(50_000)
    assert_close(tl.function(f)(u), fill(u.copy()))
    assert peak_memory(tl.function(f), u) < (copies + 0.5) * u.nbytes
    assert not u.any()


def test_a_long_body_runs_in_pieces(monkeypatch):
    monkeypatch.setattr("tapelib.graph.backends.numpy_backend._NODES_PER_PIECE", 3)

    def f(x, unused):
        y = x.copy()
        for i in range(6):
            y[i % 3] *= np.sin(x[0] + i)
        return np.sum(y * x)

    both = tl.value_and_grad(f, (0, 1))
    (value, (gradient, zero)), (wanted, (slopes, _)) = tl.function(both)(X, 1.0), both(X, 1.0)
    assert_close([value, zero, *gradient], [wanted, 0, *slopes])
