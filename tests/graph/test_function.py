"""`tl.function`: when it traces, what it sees, and what it refuses."""

import copy
import dataclasses
import functools
import gc
import math
import pickle
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import tapelib as tl
import tapelib.numpy as tnp
from tapelib.errors import ConversionError, StateError
from tapelib.graph import RetracingWarning
from tests.support.numerical import assert_close

X = np.array([0.3, -1.2, 2.5])


def counted(f, **options):
    """The traced function, and a list that grows with each trace."""
    traces = []

    def body(*args, **kwargs):
        traces.append(None)
        return f(*args, **kwargs)

    return tl.function(body, **options), traces


@dataclasses.dataclass
class Params:
    weights: object
    power: int


class TestSignatures:
    def test_one_trace_for_each(self):
        f, traces = counted(lambda x, n=2, scale=1.0: scale * x**n)
        for x, scale in ((X, 0.5), (2 * X, 3.0), (tl.constant(X), -1.0), (X[::-1], math.inf)):
            assert_close(f(x, scale=scale), scale * np.asarray(x) ** 2)
        assert len(traces) == 1
        f(X[:2], scale=1.0), f(X.astype(np.float32), scale=1.0), f(X, 3), f(X, True), f(X, 3)
        assert len(traces) == 5

    def test_nests(self):
        f, traces = counted(
            lambda p, d: {"y": p.weights**p.power * d["a"], "name": d["name"], "n": None}
        )
        for power in (2, 2, 3):
            result = f(Params(X, power), {"a": 2.0, "name": "text"})
            assert_close(result["y"], 2 * X**power)
            assert (result["name"], result["n"]) == ("text", None)
        assert len(traces) == 2

    def test_python_floats_are_weak(self):
        f = tl.function(
            lambda x, h: (x + h / 2 * x, np.clip(x, -h, h), np.sin(h) * x, x * ((h > 0) + (h > -1)))
        )
        x = X.astype(np.float32)
        for got, wanted in zip(f(x, 0.1), f.__wrapped__(x, 0.1), strict=True):
            assert got.dtype == np.asarray(wanted).dtype
            np.testing.assert_array_equal(got, wanted)

    @pytest.mark.parametrize(
        "x", [X.tolist(), pd.Series(X), np.broadcast_to(X, (3,)), tl.Variable(X)]
    )
    def test_input_as_people_give_it(self, x):
        assert_close(tl.function(lambda x: np.sum(np.sin(x)))(x), np.sin(X).sum())

    def test_the_layout_counts(self):
        f, a = tl.function(lambda a: (2 * a).ravel("K")), np.arange(6.0).reshape(2, 3)
        for given in (a, np.asfortranarray(a)):
            assert_close(f(given), 2 * given.ravel("K"))

    def test_an_argument_without_a_hash(self):
        with pytest.raises(TypeError, match="no hash"):
            tl.function(lambda x, s: x)(X, {1, 2})

    def test_frequent_tracing_warns_once_and_the_cache_is_bounded(self):
        f, traces = counted(lambda x, n: x * n)
        with pytest.warns(RetracingWarning, match="traced 6 times") as caught:
            for n in range(100):
                f(X, n), f(X, 0)
        assert [warning.filename for warning in caught] == [__file__]
        f(X, 99), f(X, 0)
        assert len(traces) == 100
        f(X, 1)
        assert len(traces) == 101

    def test_threads_share_one_trace(self):
        f, traces = counted(lambda x: np.sum(np.sin(x)))
        barrier = threading.Barrier(4)

        def call(k):
            barrier.wait()
            return [f(k * X) for _ in range(50)]

        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(call, range(4)))
        assert_close(found, [[np.sin(k * X).sum()] * 50 for k in range(4)])
        assert len(traces) == 1

    def test_methods(self):
        class Model:
            def __init__(self, weights):
                self.weights = weights

            @tl.function
            def predict(self, x):
                return np.sum(2 * self.weights * x)

        first, second = Model(np.ones(3)), Model(np.zeros(3))
        assert_close([first.predict(X), second.predict(X)], [2 * X.sum(), 0])
        first.weights *= 2
        assert_close([first.predict(X), first.predict.trace(X)(X)], [4 * X.sum()] * 2)


def test_plain_results_are_the_callers_own():
    constant = tl.constant([1.0, 2.0])

    def f(x):
        y = 2 * x
        x[0] = 7
        return y, y, y[1:], constant, x

    traced = tl.function(f)
    for _ in range(2):
        results = traced(x := X.copy())
        assert [type(y) for y in results] == [np.ndarray] * 5
        for got, wanted in zip(
            results, [2 * X, 2 * X, 2 * X[1:], [1, 2], [7, *X[1:]]], strict=True
        ):
            assert_close(got, wanted)
            got[:] = 0
        assert_close(x, [7, *X[1:]])
    assert type(tl.function(lambda x: x)(tl.constant(X))) is tl.Tensor


class TestCaptures:
    @pytest.mark.parametrize("make", [np.array, tl.constant])
    @pytest.mark.parametrize(
        "use", ["x * a", "x * a[::-1]", "x * np.sum(2 * a)", "x * (a[0] > 0)", "x * tl.constant(a)"]
    )
    @pytest.mark.parametrize("change", ["a[0] = -5", "a *= -2", "a[:1][:] = -5"])
    def test_a_change_is_seen(self, make, use, change):
        names = {"a": make([1.0, 2.0, 3.0]), "np": np, "tl": tl}
        f = eval(f"lambda x: {use}", names)
        traced, traces = counted(f)
        for _ in range(3):
            assert_close([traced(X), traced(X)], [np.asarray(f(X))] * 2)
            exec(change, names)
        assert 1 < len(traces) <= 3

    def test_a_change_of_an_index_is_seen(self):
        places = np.array([0, 1])
        f = tl.function(lambda x: x[places])
        f(X)
        places[0] = 2
        assert_close(f(X), X[[2, 1]])

    def test_an_array_counts_as_it_was_at_each_use(self):
        buffer = np.zeros(3)

        def f(x):
            total = 0
            for k in (1, 2):
                buffer[:] = k
                total = total + x * buffer
            return total

        traced, traces = counted(f)
        assert_close([traced(X) for _ in range(4)], [3 * X] * 4)
        assert len(traces) <= 2

    def test_an_array_that_the_function_changes_after_using_it(self):
        u, calls = np.ones(3), np.zeros(1)

        @tl.function
        def f(x):
            y = x * u
            u[:] = 5
            calls[0] += 1
            return y

        assert_close([f(X), f(X), f(X)], [X, 5 * X, 5 * X])
        assert calls[0] == 3

    @pytest.mark.parametrize(
        "path", ["module.a", "Holder.a", "held.slot", "held.through", "held[0]", "rows[-1]"]
    )
    def test_an_array_that_numpy_alone_touches(self, path):
        a = np.ones(3)

        class Holder:
            __slots__ = ("slot",)
            through = property(lambda self: self.slot)

            def __getitem__(self, index):
                return self.slot

        held, module = Holder(), types.ModuleType("settings")
        held.slot = module.a = a
        if path == "Holder.a":
            Holder.a = a
        rows = [*np.zeros((3000, 3)), a]
        f = tl.function(eval(f"lambda x: x * (2 * {path})", locals()))
        f(X)
        a += 1
        assert_close(f(X), 4 * X)

    @pytest.mark.parametrize(
        ("use", "change"),
        [
            ("model.rate", "model.rate = 3.0"),
            ("model.rate", "Model.rate = 3.0"),
            ("model.weights", "model.weights = 3 * model.weights"),
            ("table['y']", "table['y'] = np.full(3, 3.0)"),
            ("table.get('z', 1)", "table['z'] = 3"),
            ("numbers", "numbers[:] = [3.0] * 3"),
            ("frame['y']", "frame['y'] *= 3"),
        ],
    )
    def test_an_attribute_or_item_that_is_replaced(self, use, change):
        class Model:
            rate = 1.0

        model = Model()
        model.weights = np.ones(3)
        names = {"np": np, "Model": Model, "table": {"y": np.ones(3)}, "numbers": [1.0] * 3}
        names["frame"] = pd.DataFrame({"y": np.ones(3)})
        f, traces = counted(eval(f"lambda x, model: x * {use}", names))
        assert_close([f(X, model), f(X, model)], [X, X])
        exec(change, {**names, "model": model})
        assert_close([f(X, model), f(X, model)], [3 * X, 3 * X])
        assert len(traces) == 2

    def test_a_graph_refuses_to_run_on_stale_constants(self):
        a = np.ones(3)
        graph = tl.function(lambda x: x * a).trace(X)
        a[0] = 2
        with pytest.raises(StateError, match="has changed"):
            graph(X)

    def test_constants_may_decide_branches_and_shapes(self):
        grid = tnp.linspace(-1, 1, 3)
        assert_close(tl.function(lambda x: x[grid >= 0] if grid[0] < 0 else x)(X), X[1:])

    def test_a_tensor_is_differentiated_even_if_it_was_traced_as_a_constant(self):
        c = tl.constant(X)
        f, traces = counted(lambda x: np.sum(np.sin(c[::-1]) * x))
        f(X)
        for _ in range(2):
            with tl.GradientTape() as tape:
                tape.watch(c)
                y = f(X)
            assert_close(tape.gradient(y, c), np.cos(X) * X[::-1])
        assert len(traces) == 2

    def test_a_name_that_is_rebound_to_another_tracked_tensor(self):
        held = {"w": X}
        f = tl.function(lambda x: np.sum(held["w"] ** 2 * x))

        def loss(w):
            held["w"] = w
            return f(X)

        f(X)
        for w in (X, 2 * X):
            assert_close(tl.grad(loss)(w), 2 * w * X)

    def test_losing_a_captured_derivative_is_refused(self):
        with pytest.raises(ConversionError, match="Tensor"):
            tl.grad(lambda w: tl.function(lambda x: x * len(w.tobytes()))(1.0))(2.0)
        assert tl.grad(lambda w: tl.function(lambda x: x * float(w))(3.0))(2.0) == 3

    @pytest.mark.parametrize("write", ["c[0] = x[0]", "c += 1", "c[1:][0] = 5"])
    def test_a_write_to_a_captured_tensor_happens_once_in_each_call(self, write):
        c, expected = tl.constant(X), X.copy()
        f = tl.function(lambda x: exec(write, {"c": c, "x": x}) or x)
        for x in (2 * X, 3 * X):
            f(x)
            exec(write, {"c": expected, "x": x})
            assert_close(c, expected)
        with pytest.raises(StateError, match=r"no graph.*outlives"):
            f.trace(X)
        assert_close(c, expected)

    def test_state_that_an_eager_gradient_has_left_can_be_written_to(self):
        state = {"h": np.zeros(3), "calls": 0}

        def reset(x):
            state["h"] = 2 * x
            return np.sum(state["h"])

        def loss(x):
            state["calls"] += 1
            state["h"] += x
            return np.sum(state["h"] ** 2)

        tl.grad(reset)(X)
        fast = tl.function(tl.grad(loss))
        for calls in (1, 2, 3):
            assert_close(fast(X), 2 * (2 + calls) * X)
            assert state["calls"] == calls

    def test_garbage_is_collected_only_for_a_write_that_a_cycle_holds(self, monkeypatch):
        def filled(x, recursively):
            out = np.zeros(3, like=tl.constant(X))

            def fill(n):
                if n:
                    out[n - 1] = x[0]
                    fill(n - 1)

            fill(3)
            fill = fill if recursively else None
            return out

        collections, collect = [], gc.collect
        monkeypatch.setattr(gc, "collect", lambda: collections.append(collect()))
        assert_close(tl.function(filled)(X, False), [X[0]] * 3)
        assert not collections
        assert_close(tl.function(filled)(X, True), [X[0]] * 3)


class TestVariables:
    def test_reads_and_assignments_are_live_and_in_order(self):
        w, steps = tl.Variable(X), tl.Variable(0)

        def f(x):
            before = w * 1
            w.assign_add(x)
            steps.assign_add(1)
            return before, w * steps

        traced, traces = counted(f)
        traced.trace(X)
        assert steps == 0
        assert_close(traced(X), [X, 2 * X])
        w.assign(np.zeros(3))
        assert_close(traced(X), [0 * X, 2 * X])
        assert_close(w, X)
        assert len(traces) == 1

    def test_a_training_step(self):
        w = tl.Variable(X)

        @tl.function
        def step(rate):
            with tl.GradientTape() as tape:
                loss = np.sum(w**2)
            w.assign_sub(rate * tape.gradient(loss, w))
            return loss

        assert_close([step(0.25), step(0.1)], np.sum(X**2) * np.array([1, 0.25]))
        assert_close(w, 0.4 * X)

    def test_the_gradients_of_all_reads_add_up(self):
        w, log = tl.Variable(2.0), tl.Variable(0.0)

        @tl.function
        def f(x):
            first = w**2
            w.assign(3 * x)
            log.assign(x)
            return first + w**2

        x = tl.constant(1.0)
        with tl.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        assert tape.watched_variables() == (w,)
        by_w, by_x = tape.gradient(y, [w, x])
        assert (y, by_w, by_x) == (13, 10, None)

    def test_threads_lose_no_update(self):
        counter = tl.Variable(0)
        f = tl.function(lambda: counter.assign_add(1) * 1)
        with ThreadPoolExecutor(4) as pool:
            assert sorted(pool.map(lambda _: f(), range(200))) == list(range(1, 201))

    def test_one_that_is_created_inside_cannot_be_assigned(self):
        with pytest.raises(StateError, match="before the first call"):
            tl.function(lambda x: tl.Variable(0.0).assign(x))(1.0)


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("x if x[0] > 0 else -x", "tl.cond"),
        ("x[x > 0]", "depend on the data"),
        ("np.unique(x)", "depends on the data"),
        ("np.where(x > 0)", "depends on the data"),
        ("x[: np.argmax(x)]", "take an integer from"),
        ("X[np.argmax(x)]", "Cannot convert"),
        ("math.sin(x[0])", "Cannot convert"),
        ("x.numpy()", r"\.numpy\(\)"),
        ("np.zeros(3).__setitem__(0, x[0])", "Cannot convert"),
    ],
)
def test_what_needs_the_values_says_so(code, advice):
    with pytest.raises(ConversionError, match=advice) as caught:
        tl.function(eval(f"lambda x: {code}"))(X)
    assert '"<string>", line 1' in str(caught.value)
    assert_close(tl.function(np.sin)(X), np.sin(X))


@pytest.mark.parametrize(
    "code",
    [
        "y[y < 0] = 0",
        "y[x < 0, 1] = x[0]",
        "y[np.argmax(x)][0] = 5",
        "y[np.argsort(x)[:2], 1] *= 2",
        "np.putmask(y, y > 0, x)",
        "y += np.roll(x, np.argmax(x)) + np.median(x) + np.interp(x, [-1, 0, 2], [1, 5, 2])",
    ],
)
def test_places_that_depend_on_the_data(code):
    def f(x):
        y = np.outer(x, x[::-1])
        exec(code, {"np": np, "x": x, "y": y})
        return y

    for transform in (lambda f: f, tl.jacobian):
        graph = tl.function(transform(f)).trace(X)
        assert_close(graph(-X), transform(f)(-X))
    assert_close(tl.jacobian(tl.function(f).trace(X))(-X), tl.jacobian(f)(-X))


def test_a_shape_that_changes_after_the_trace_is_an_error():
    f = tl.function(lambda x, counts: np.repeat(x, counts))
    assert_close(f(X, np.array([1, 0, 1])), X[::2])
    with pytest.raises(ValueError, match="cannot depend on the data"):
        f(X, np.array([1, 1, 1]))


def test_errors_come_when_the_graph_runs():
    f = tl.function(lambda a, i: np.linalg.inv(a)[i])
    f(np.eye(2), np.int64(0))
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        f(np.zeros((2, 2)), np.int64(0))
    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        f(np.eye(2), np.int64(2))
    assert_close(f(2 * np.eye(2), np.int64(1)), [0, 0.5])


def test_a_traced_value_prints_and_cannot_escape():
    # It cannot run again as Python, since it takes from an iterator.
    kept, once = [], iter("!")
    tl.function(lambda x: kept.extend([iter([x]), f"{x:.1f} {x!r}{next(once)}"]))(X)
    kept[0] = next(kept[0])
    assert "traced" in kept[1]
    for use in (np.sin, float, tl.function(lambda y: y + kept[0])):
        with pytest.raises(StateError, match="after its trace"):
            use(kept[0])


def test_functions_nest():
    a = np.ones(3)
    inner, traces = counted(lambda x: np.sin(x) * a)
    outer = tl.function(lambda x: inner(inner(x)))
    assert_close([outer(X), outer(X)], [np.sin(np.sin(X))] * 2)
    assert len(traces) == 2
    a[:] = 2
    assert_close(outer(X), 2 * np.sin(2 * np.sin(X)))
    closing = tl.function(lambda x: tl.function(lambda y: x * y)(x + 1))
    assert_close(tl.jacobian(closing)(X), np.diag(2 * X + 1))


def test_check_numerics_sees_the_functions_lines():
    f = tl.function(lambda x: np.log(x))
    f(X**2)
    with tl.debug.check_numerics(), pytest.raises(FloatingPointError, match="log gave nan"):
        f(X)
    inside = tl.function(tl.debug.check_numerics()(np.log))
    inside(X**2)
    with pytest.raises(FloatingPointError, match="log gave nan"):
        inside(X)


@tl.function
def doubled(x):
    return 2 * x


@pytest.mark.parametrize("jit_compile", [False, True])
def test_pickling_and_copying(jit_compile):
    assert pickle.loads(pickle.dumps(tl.function(np.sin, jit_compile)))(0.0) == 0
    table = {"scale": 2.0}
    f = tl.function(functools.partial(scaled, table), jit_compile)
    f(X)
    copies = [copy.deepcopy(f), pickle.loads(pickle.dumps(f))]
    table["scale"] = 3.0
    assert_close([g(X) for g in (f, *copies)], [3 * X, 2 * X, 2 * X])


def scaled(table, x):
    return table["scale"] * x


def test_a_decorated_function_is_pickled_by_its_name():
    assert pickle.loads(pickle.dumps(doubled)) is doubled


def test_a_frame_keeps_its_columns_and_its_array_says_that_it_has_none():
    frame, loss = pd.DataFrame({"y": [1.0, 2.0]}), tl.function(lambda d: np.sum(d["y"]))
    with pytest.raises(IndexError, match=r"dict\(frame\)"):
        loss(tl.constant(frame))
    assert loss(frame) == loss(dict(frame)) == 3


@pytest.mark.parametrize(
    "arrange", [lambda f: tl.function(tl.grad(f)), lambda f: tl.grad(tl.function(f))]
)
def test_a_traced_primitive_runs_once_for_its_derivative(arrange):
    calls = []
    exp = tl.primitive(lambda x: calls.append(1) or np.exp(x), vjp=lambda g, out, x: [g * out])
    slope = arrange(lambda x: exp(x) * x)
    slope(1.0)
    calls.clear()
    assert slope(2.0) == pytest.approx(3 * np.exp(2))
    assert len(calls) == 1


@pytest.mark.parametrize("is_passed", [False, True])
def test_a_vectorized_function_may_close_over_a_traced_value(is_passed):
    def f(p):
        ramp = np.vectorize(lambda t, end=None: p[0] * t if t < p[1] else p[1])
        return ramp([1.0, 2.0, 3.0], *[p[1]] * is_passed).sum()

    slope = tl.function(tl.grad(f))
    assert_close([slope(np.array([2.0, end])) for end in (1.5, 2.5)], [[1, 2], [3, 1]])
