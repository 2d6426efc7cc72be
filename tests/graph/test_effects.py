"""A traced function changes what the plain call changes, and sees what that would see."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import os
import random
import threading
import time
import types

import numpy as np
import pytest

import tapelib as tl
from tapelib import monitoring
from tapelib.errors import ConversionError, InvalidValueError, StateError
from tapelib.graph import RetracingWarning
from tests.support.numerical import assert_close

X = np.array([0.5, -1.0, 2.0])
CALLS = 8
RATE = 1.0


@pytest.fixture(params=["numpy", "llvm"])
def back_end(request):
    if request.param == "llvm":
        pytest.importorskip("llvmlite")
    return request.param


@contextlib.contextmanager
def traces_at_most(count):
    reader = monitoring.Reader("/tapelib/traces")
    yield
    assert reader.read() <= count


def history(make, wrap, between=lambda state, call: None):
    """The results of several calls of `make()`'s function, and its state after each."""
    f, state = make()
    f, found = wrap(f), []
    for call in range(CALLS):
        found.append((f(X + call), [np.copy(x) for x in state()], list(map(type, state()))))
        between(state, call)
    return found


def assert_like_plain(make, most_traces, wrap=tl.function, plain=lambda f: f):
    with traces_at_most(most_traces):
        traced = history(make, wrap)
    for (y, state, kinds), (wanted, wanted_state, wanted_kinds) in zip(
        traced, history(make, plain), strict=True
    ):
        assert_close(y, wanted)
        assert kinds == wanted_kinds
        for value, wanted_value in zip(state, wanted_state, strict=True):
            assert_close(value, wanted_value)


def counters():
    model, table, cell, calls = types.SimpleNamespace(n=0), collections.Counter(n=0), [0], 0

    def f(x):
        nonlocal calls
        calls += 1
        model.n += 2
        table["n"] -= 1
        cell[0] += 0.5
        return np.sum(x**2)

    return f, lambda: (calls, model.n, table["n"], cell[0])


def adam():
    class Adam:
        def __init__(self):
            self.t, self.m, self.layers = 0, np.zeros(3), [np.ones(2), np.ones(3)]

        def __call__(self, g):
            self.t += 1
            self.m = 0.9 * self.m + 0.1 * g
            self.layers = [w * np.sum(g) for w in self.layers]
            return np.sum(self.m / (1 - 0.9**self.t))

    optimiser = Adam()
    return optimiser, lambda: (optimiser.t, optimiser.m, *optimiser.layers)


def workspace():
    work, total = np.zeros((2, 3)), np.zeros(3)
    row = work[1]

    def f(x):
        work[0] = x**2
        row[:] = work[0] * x
        np.add(total, row, out=total)
        return np.sum(work) + np.sum(total)

    return f, lambda: (work, total)


def blind_stores():
    model = types.SimpleNamespace()

    def f(x):
        model.last, model.pair, model.flag = 2 * x, (np.sum(x), 3), True
        return np.sum(model.last)

    return f, lambda: (model.last, *model.pair, model.flag)


def log_of_results():
    log = []

    def f(x):
        log.append(y := np.sum(x**2))
        return y

    return f, lambda: log


def draws():
    rng, legacy, own = np.random.default_rng(0), np.random.RandomState(1), random.Random(2)
    data = np.arange(30.0).reshape(10, 3)

    def f(x):
        rows = data[rng.integers(10, size=4)]
        noise = rng.normal(x, 2.0) + legacy.uniform(0, x[0], 3) + own.gauss(0, 1)
        mask = rng.random(3) < 0.5
        return np.sum(rows @ x) + np.sum(noise * x * mask) + np.random.default_rng(3).normal()

    return f, lambda: (rng.bit_generator.state["state"]["state"] % 1000,)


@pytest.mark.parametrize(
    ("make", "most_traces"),
    [(counters, 1), (adam, 2), (workspace, 2), (blind_stores, 1), (log_of_results, 1), (draws, 1)],
)
def test_state_goes_on_advancing_in_one_graph(make, most_traces, back_end):
    assert_like_plain(make, most_traces, functools.partial(tl.function, back_end=back_end))


@pytest.mark.parametrize("make", [counters, workspace, draws])
def test_also_with_a_gradient_inside_or_around(make):
    assert_like_plain(make, 2, lambda f: tl.function(tl.grad(f)), tl.grad)
    assert_like_plain(make, 2, lambda f: tl.grad(tl.function(f)), tl.grad)


def iterator():
    steps = itertools.count(1)
    return lambda x: x * next(steps), tuple


def queue():
    waiting = list(range(20))
    return lambda x: x * waiting.pop(), lambda: (len(waiting),)


def branch_on_a_count():
    model = types.SimpleNamespace(step=0)

    def f(x):
        model.step += 1
        return x if model.step % 3 else -x * len(f"{model.step}")

    return f, lambda: (model.step,)


def branch_on_a_draw():
    rng = np.random.default_rng(0)
    return lambda x: x[rng.random(3) < 0.5].sum() if rng.random() < 0.7 else -x[0], tuple


def shuffled_indices():
    rng, order = np.random.default_rng(0), np.arange(3)

    def f(x):
        rng.shuffle(order)
        return x[order]

    return f, lambda: (order,)


def without_source():
    names = {"state": [0], "rng": np.random.default_rng(0)}
    exec("def f(x):\n    state[0] += 1\n    return x * state[0] + rng.normal()", names)
    return names["f"], lambda: names["state"]


def swapped_buffers():
    grid = types.SimpleNamespace(old=np.ones(3), new=np.zeros(3))

    def f(x):
        grid.new[:] = 0.5 * grid.old + x
        grid.old, grid.new = grid.new, grid.old
        return np.sum(grid.old)

    return f, lambda: (grid.old, grid.new)


@pytest.mark.parametrize(
    "make",
    [
        iterator,
        queue,
        branch_on_a_count,
        branch_on_a_draw,
        shuffled_indices,
        without_source,
        swapped_buffers,
    ],
)
def test_what_no_graph_can_repeat_runs_as_python(make):
    with pytest.warns(RetracingWarning, match="runs as Python, since it"):
        assert_like_plain(make, 5)


def test_the_time_and_a_file_are_read_in_each_call(tmp_path):
    path = tmp_path / "scale.txt"
    f = tl.function(lambda x: x * np.loadtxt(path))
    for scale in (2, 3):
        path.write_text(str(scale))
        assert_close(f(X), scale * X)
    clock = tl.function(lambda x: x + time.perf_counter())
    assert clock(0.0) < clock(0.0)


SETTING = contextvars.ContextVar("setting", default=1.0)
LOCAL = threading.local()


@functools.cache
def cached_table():
    return np.ones(3)


class Base:
    scale = 1.0

    def factor(self):
        return self.scale


class Derived(Base):
    __slots__ = ()

    def factor(self):
        return super().factor()


def with_default(rate=1.0):
    return rate


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda: RATE, lambda patch: patch.setitem(globals(), "RATE", 3.0)),
        (lambda: eval("RATE"), lambda patch: patch.setitem(globals(), "RATE", 3.0)),
        (lambda: globals()["RATE"], lambda patch: patch.setitem(globals(), "RATE", 3.0)),
        (
            lambda: functools.reduce(lambda *_: RATE, "ab"),
            lambda patch: patch.setitem(globals(), "RATE", 3.0),
        ),
        (lambda: abs(-1), lambda patch: patch.setitem(globals(), "abs", lambda _: 3)),
        (SETTING.get, lambda patch: SETTING.set(3.0)),
        (lambda: getattr(LOCAL, "rate", 1), lambda patch: patch.setattr(LOCAL, "rate", 3, False)),
        (lambda: float(os.environ.get("A_RATE", 1)), lambda patch: patch.setenv("A_RATE", "3")),
        (lambda: float(os.getenv("A_RATE", 1)), lambda patch: patch.setenv("A_RATE", "3")),
        (cached_table, lambda patch: cached_table().fill(3)),
        (lambda: Derived().factor(), lambda patch: patch.setattr(Base, "scale", 3.0)),
        (Derived().factor, lambda patch: patch.setattr(Base, "factor", lambda self: 3)),
        (with_default, lambda patch: patch.setattr(with_default, "__defaults__", (3.0,))),
    ],
)
def test_a_change_is_seen_and_nothing_else_is(read, change, monkeypatch):
    def check():
        f = tl.function(lambda x: x * read())
        with traces_at_most(1):
            assert_close([f(X), f(X)], [X, X])
        change(monkeypatch)
        assert_close(f(X), 3 * X)

    contextvars.copy_context().run(check)


def test_a_module_that_supplies_its_attributes():
    lazy, computed, rates = types.ModuleType("lazy"), types.ModuleType("computed"), [2.0]
    lazy.__getattr__ = eval("lambda name: vars(lazy).setdefault(name, 3.0)", {"lazy": lazy})
    computed.__getattr__ = lambda name: rates[0]
    f = tl.function(lambda x: x * computed.rate)
    for rates[0] in (2.0, 5.0):
        assert_close(f(X), rates[0] * X)
    f = tl.function(lambda x: x * lazy.rate)
    with traces_at_most(1):
        assert_close([f(X), f(X)], [3 * X, 3 * X])


def test_only_what_is_read_is_guarded():
    settings = {"rate": 2.0, "other": 0, "rows": [{"w": 1.0} for _ in range(25_000)]}
    f = tl.function(lambda x: x * settings["rate"] * settings["rows"][7]["w"] if x.ndim else RATE)
    with traces_at_most(1):
        for step in range(3):
            settings["other"], settings["rows"][8]["w"], settings["rate"] = step, step, float("2")
            assert_close(f(X), 2 * X)


def test_a_rule_is_guarded_like_its_function():
    options = {"gain": 2.0}
    scaled = tl.custom_gradient(lambda x: (x, lambda g: options["gain"] * g))
    for f in (tl.function(tl.grad(scaled)), tl.grad(tl.function(scaled))):
        for options["gain"] in (2.0, 3.0):
            assert f(1.0) == options["gain"]


class TestArguments:
    def test_writes_reach_arrays_views_and_tensors(self, back_end):
        def step(u, dt):
            u[1:] += dt * u[:-1]

        traced, grid = tl.function(step, back_end=back_end), np.ones((3, 2))
        wanted, tensor = grid.copy(), tl.constant(np.ones(3))
        for _ in range(2):
            traced(grid[:, 0], 0.5), step(wanted[:, 0], 0.5), traced(tensor, 0.5)
        assert_close(grid, wanted)
        assert_close(tensor, wanted[:, 0])

    def test_containers_change_too(self):
        @dataclasses.dataclass
        class Particle:
            x: np.ndarray
            mass: np.ndarray
            steps: int = 0

        def step(particle, table):
            particle.x = particle.x + table["v"][0]
            table["v"][0] = table["v"][0] / particle.mass

        particle, table = Particle(np.zeros(3), np.full(3, 2.0)), {"v": [X]}
        traced, mass = tl.function(step), particle.mass
        with traces_at_most(1):
            traced(particle, table), traced(particle, table)
        assert_close([particle.x, *table["v"]], [1.5 * X, X / 4])
        assert particle.mass is mass

        @tl.function
        def count(particle):
            particle.steps += 1
            return particle.x * particle.steps

        assert_close([count(particle), count(particle)], [1.5 * X, 3 * X])

    def test_an_argument_that_is_also_captured(self):
        u = np.ones(3)

        @tl.function
        def double(v):
            v *= 2
            return np.sum(u)

        assert [double(np.ones(3)), double(u), double(u[:1])] == [3, 6, 8]

    def test_a_read_only_one_raises_as_it_does_plainly(self):
        with pytest.raises(ValueError, match="read-only"):
            tl.function(lambda u: u.fill(0))(np.broadcast_to(1.0, 3))


class TestErrors:
    def test_each_call_takes_its_own_branch_of_a_try(self, back_end):
        def f(a):
            try:
                np.linalg.cholesky(a)
            except np.linalg.LinAlgError:
                return -np.trace(a)
            return np.trace(a)

        traced = tl.function(f, back_end=back_end)
        assert [traced(a) for a in (np.eye(2), np.diag([3.0, -1]), np.eye(2))] == [2, -2, 2]

    def test_an_op_whose_result_is_unused_still_raises(self, back_end):
        traced = tl.function(lambda a: (np.linalg.inv(a), a[0, 0])[1], back_end=back_end)
        assert traced(np.eye(2)) == 1
        with pytest.raises(np.linalg.LinAlgError, match="Singular"):
            traced(np.ones((2, 2)))

    def test_errstate_inside_and_around(self, back_end):
        def guarded(x):
            try:
                with np.errstate(over="raise"):
                    return np.exp(x)
            except FloatingPointError:
                return 0 * x

        traced, log = tl.function(guarded, back_end=back_end), tl.function(np.log)
        assert_close([traced(X), traced(1000 * X)], [np.exp(X), 0 * X])
        assert np.isnan(log(X)[1])
        with np.errstate(invalid="raise"):
            assert_close(log(X**2), np.log(X**2))
            with pytest.raises(FloatingPointError, match="invalid value"):
                log(X)

    def test_what_comes_before_an_error_has_happened_once(self):
        rng, model = np.random.default_rng(0), types.SimpleNamespace(before=0, after=0)

        @tl.function
        def f(a):
            model.before += 1
            noise = rng.normal()
            y = np.linalg.inv(a)
            model.after += 1
            return y + noise

        with pytest.raises(np.linalg.LinAlgError, match="Singular"):
            f(np.zeros((1, 1)))
        assert_close(f(np.ones((1, 1))), [[1 + np.random.default_rng(0).normal(size=2)[1]]])
        assert (model.before, model.after) == (2, 1)

    @pytest.mark.parametrize("kind", ["attribute", "array", "dict"])
    def test_also_what_the_rest_of_the_function_would_have_undone(self, kind, back_end):
        model, work, table = types.SimpleNamespace(stage=0), np.zeros(1), {"stage": 0}
        put, get = {
            "attribute": (lambda n: setattr(model, "stage", n), lambda: model.stage),
            "array": (lambda n: np.add(n, 0.0, out=work), lambda: work[0]),
            "dict": (lambda n: table.update(stage=n), lambda: table["stage"]),
        }[kind]

        @tl.function(back_end=back_end)
        def f(a):
            put(get() + 1)
            y = np.linalg.cholesky(a)
            put(0)
            return y

        for _ in range(3):
            assert_close(f(np.array([[4.0]])), [[2.0]])
        with pytest.raises(np.linalg.LinAlgError):
            f(np.array([[-1.0]]))
        assert get() == 1

    def test_a_refused_trace_leaves_no_traced_value(self):
        model, work = types.SimpleNamespace(last=None), np.ones(3)

        def f(x):
            model.last = work[:] = x
            return x.numpy()

        with pytest.raises(ConversionError, match="traced Tensor"):
            tl.function(f)(X)
        assert model.last is None
        assert_close(work, np.ones(3))


class TestGraphs:
    def test_tracing_changes_nothing_and_each_call_does(self):
        (f, state), (plain, plain_state) = adam(), adam()
        graph = tl.function(f).trace(X)
        assert state()[0] == 0
        assert_close([graph(X), graph(-X)], [plain(X), plain(-X)])
        assert_close(state()[1], plain_state()[1])

    def test_one_with_inputs_of_its_own_cannot_be_saved(self, tmp_path):
        with pytest.raises(InvalidValueError, match="draws random numbers"):
            tl.function(draws()[0]).trace(X).save(tmp_path / "noisy.tlg")

    def test_there_is_none_for_an_iterator(self):
        with pytest.raises(StateError, match="has no graph, since it takes items from a count"):
            tl.function(iterator()[0]).trace(X)


class TestBodies:
    def test_a_count_that_is_read_after_the_loop(self):
        def f(x):
            steps = 0

            def step(y, _):
                nonlocal steps
                steps += 1
                return 2 * y, None

            return tl.scan(step, x, length=3)[0] / steps

        with pytest.raises(StateError, match="is read here"):
            tl.function(f)(X)

    def test_state_that_a_step_advances(self):
        model = types.SimpleNamespace(t=0.0)

        def step(y, _):
            model.t = model.t + 1
            return y * model.t, None

        with pytest.raises(StateError, match="that it reads"):
            tl.function(lambda x: tl.scan(step, x, length=3)[0])(X)

    def test_a_cache_and_an_array_of_its_own_are_fine(self):
        cache = {}

        def step(y, _):
            if "scale" not in cache:
                cache["scale"] = 2.0
            rate = np.zeros(3)
            rate[1:] = y[:-1]
            return cache["scale"] * y + rate, None

        def f(x):
            return tl.scan(step, x, length=3)[0]

        assert_close(tl.function(f)(X), f(X))


class TestBatches:
    @pytest.mark.parametrize(
        "wrap", [tl.vmap, lambda f: tl.function(tl.vmap(f)), lambda f: tl.vmap(tl.function(f))]
    )
    def test_each_example_of_each_call_draws(self, wrap):
        rng = np.random.default_rng(0)
        f = wrap(lambda x: x + rng.normal() + 10 * np.random.default_rng(1).random())
        wanted = (
            np.random.default_rng(0).normal(size=(2, 3)) + 10 * np.random.default_rng(1).random()
        )
        assert_close([f(X), f(X)], X + wanted)

    def test_nested_and_with_tracked_parameters(self):
        rng = np.random.default_rng(0)
        slopes = tl.vmap(tl.vmap(tl.grad(lambda s: rng.normal(1.0, s))))(np.ones((2, 3)))
        assert_close(slopes, np.random.default_rng(0).normal(size=(2, 3)))

    def test_an_array_that_outlives_the_batch_is_left_as_it_was(self):
        total = np.zeros(1)
        with pytest.raises(StateError, match="outlives"):
            tl.vmap(lambda x: np.add(total, x, out=total)[0])(X)
        assert total[0] == 0
