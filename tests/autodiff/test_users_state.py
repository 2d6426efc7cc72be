"""Rules and reruns look into the past. The user's data must come through that whole."""

import contextlib
import sys
import threading
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tapelib as tl
from tapelib.autodiff.user_state import past, visits
from tapelib.following.state import places


def as_primitive(rule):
    return tl.primitive(np.copy, lambda g, out, x: [rule(g)])


def as_custom_gradient(rule):
    return tl.custom_gradient(lambda x: (x, rule))


def scanned(f):
    return lambda x: tl.scan(lambda x, _: (f(x), None), x, length=1, checkpoints=1)[0]


def plain(f):
    return f


def nested(f):
    return tl.recompute_grad(scanned(f))


arounds = pytest.mark.parametrize("around", [plain, tl.recompute_grad, scanned, nested])
kinds = pytest.mark.parametrize("hook", [as_primitive, as_custom_gradient])


class TestSettings:
    @kinds
    @arounds
    def test_those_of_the_backward_pass_are_read_then(self, hook, around):
        model, options, rate = types.SimpleNamespace(on=False), {"gain": 1}, 1.0
        weight = tl.Variable(1.0, trainable=False)
        reverse = hook(lambda g: -g * rate * options["gain"] * weight if model.on else g)
        pullback = tl.vjp(around(lambda x: reverse(x) + reverse(x)), 1.0)[1]
        assert pullback(1.0) == (2,)
        model.on, options["gain"], rate = True, 3, 5.0
        weight.assign(7.0)
        assert pullback(1.0) == (-210,)

    def test_a_layer_has_both_kinds(self):
        class Layer:
            def __init__(self):
                self.gain, self.strength = 2.0, 0.0

            @tl.custom_gradient
            def __call__(self, x):
                return self.gain * x, lambda g: self.strength * self.gain * g

        layer = Layer()
        pullback = tl.vjp(layer, 1.0)[1]
        layer.gain, layer.strength = 100.0, -3.0
        assert pullback(1.0) == (-6,)

    def test_a_function_that_calls_its_rule_reads_what_that_reads(self):
        gain = 2.0

        def outer(v):
            return gain * v

        def with_inner(x):
            def inner(v):
                return gain * v

            return inner(x), inner

        functions = [with_inner, lambda x: (outer(x), outer)]
        pullbacks = [tl.vjp(tl.custom_gradient(f), 1.0)[1] for f in functions]
        gain = 100.0
        assert [pullback(1.0) for pullback in pullbacks] == [(2,), (2,)]

    @kinds
    @arounds
    def test_one_that_changes_from_call_to_call_belongs_to_the_call(self, hook, around):
        model = types.SimpleNamespace()
        scaled = around(hook(lambda g: model.rate * g))

        def f(x):
            for model.rate in (2.0, 3.0, 5.0):
                x = scaled(x)
            return x

        assert tl.grad(f)(1.0) == 30

    @kinds
    def test_or_from_step_to_step(self, hook):
        options = {"rate": 1}
        scaled = hook(lambda g: options["rate"] * g)

        def step(x, _):
            options["rate"] += 1
            return scaled(x), None

        assert tl.grad(lambda x: tl.scan(step, x, length=5, checkpoints=2)[0])(1.0) == 720

    @kinds
    def test_a_key_that_is_added_later(self, hook):
        box = {}
        pullback = tl.vjp(hook(lambda g: box["mask"] * g), 1.0)[1]
        box["mask"] = 4
        assert pullback(1.0) == (4,)


class TestEffectsOfRules:
    @kinds
    @arounds
    def test_they_happen_once_after_a_reset(self, hook, around, capsys):
        model, saved, stats = types.SimpleNamespace(total=9.0), {"g": 9}, {"calls": 9, "gain": 1}
        log = [None]

        def rule(g):
            print("rule", len(log))
            log.append(None)
            model.total += float(g)
            saved["g"] = float(g)
            stats["calls"] += 1
            return g * stats["gain"]

        pullback = tl.vjp(around(lambda x: hook(rule)(hook(rule)(x))), 1.0)[1]
        model.total = stats["calls"] = 0
        saved.clear()
        log.clear()
        pullback(2.0)
        assert (model.total, saved, stats["calls"]) == (4, {"g": 2}, 2)
        assert capsys.readouterr().out == "rule 0\nrule 1\n"

    @arounds
    def test_a_checkpoint_undoes_those_of_the_function_only(self, around):
        counts, saved, total = {"forward": 0, "backward": 0}, {}, np.zeros(1)

        @tl.custom_gradient
        def watched(x, *, name):
            counts["forward"] += 1

            def rule(g):
                counts["backward"] += 1
                saved[name] = float(g)
                total[:] += float(g)
                return 2 * g

            return 2 * x, rule

        block = around(lambda x: watched(watched(x, name="in"), name="out"))
        assert tl.grad(lambda x: block(block(x)))(1.0) == 16
        assert (counts, saved, total) == ({"forward": 4, "backward": 4}, {"out": 4, "in": 8}, 15)

    def test_a_name_that_it_binds_in_one_place_and_reads_in_another(self):
        saved, model = {}, types.SimpleNamespace()

        def f(x):
            for mask in (2.0, 3.0):

                def rule(g):
                    saved["mask"] = model.mask = mask  # noqa: B023
                    return mask * g  # noqa: B023

                x = as_primitive(rule)(x)
            return x

        assert (tl.grad(f)(1.0), saved, model.mask) == (6, {"mask": 2}, 2)

    @kinds
    def test_a_trial_of_the_rule_leaves_no_trace(self, hook):
        totals = [0.0]

        def rule(g):
            totals[0] = totals[0] + 1
            return g

        shared = hook(rule)
        assert tl.grad(lambda w: np.sum(tl.vmap(lambda x: shared(w) * x)(np.ones(3))))(1.0) == 3
        assert totals == [1]

    def test_a_rule_that_pops_what_its_function_pushed(self):
        stack, log, calls = [], [], tl.Variable(0, trainable=False)

        def square(x):
            stack.append(2 * x)
            return x * x

        def rule(g, out, x):
            log.append(float(g))
            calls.assign_add(1)
            return [stack.pop() * g]

        f = tl.primitive(square, rule)
        assert tl.grad(lambda x: f(f(x)))(3.0) == 108
        assert (stack, log, calls) == ([], [1, 18], 2)


@contextlib.contextmanager
def interrupted_at(line):
    """Ctrl-C at the given one of the lines that run in the code which moves the user's state."""
    lines = iter(range(line, -1, -1))

    def trace(frame, event, argument):
        if frame.f_code.co_filename not in (past.__file__, places.__file__, visits.__file__):
            return None
        if event == "line" and next(lines) == 0:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.mark.parametrize(
    "wrap", [tl.recompute_grad, lambda f: tl.primitive(f, lambda g, out, x: [f(g)])]
)
def test_ctrl_c_at_any_line_leaves_the_present(wrap):
    def is_interrupted(line):
        buffer, rows, options = np.ones(1), [1], {"a": 1}
        pullback = tl.vjp(wrap(lambda x: x * buffer[0] * rows[0] * options["a"]), 1.0)[1]
        buffer[:], rows[:], options["a"], options["b"] = 2, [3, 4], 5, 6
        found = None
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(line):
            found = pullback(1.0)
        assert (buffer, rows, options) == (2, [3, 4], {"a": 5, "b": 6})
        assert found in (None, (1,))
        return found is None

    line = 0
    while is_interrupted(line):
        line += 1
    assert line > 20


@pytest.mark.parametrize("rerun", [tl.recompute_grad, scanned])
def test_threads_that_share_a_model_lose_no_counts(rerun):
    model, hits, runs = types.SimpleNamespace(calls=0), {"block": 0}, []
    lock, together = threading.Lock(), threading.Barrier(3, timeout=30)

    def block(x):
        together.wait()
        with lock:
            model.calls += 1
            hits["block"] += 1
            runs.append(None)
        together.wait()
        return 2 * x

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(tl.grad(rerun(block)), [1.0] * 3)) == [2] * 3
    assert model.calls == hits["block"] == len(runs)


def test_nor_do_their_rules():
    calls, hits, together = 0, {"calls": 0}, threading.Barrier(3, timeout=30)
    lock = threading.Lock()

    def count(x):
        nonlocal calls
        together.wait()
        with lock:
            calls += 1
            hits["calls"] += 1
        together.wait()
        return x

    f = tl.custom_gradient(lambda x: (count(x), count))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(tl.grad(lambda x: f(f(x))), [1.0] * 3)) == [1] * 3
    assert calls == hits["calls"] == 12


def test_a_thread_has_its_own_loop_variables_and_generator_put_back():
    generator = np.random.default_rng(0)

    def f(x):
        for gain in (2, 3):
            x = tl.recompute_grad(lambda x: gain * generator.random() * x)(x)  # noqa: B023
        return x

    with ThreadPoolExecutor(1) as pool:
        slope = pool.submit(tl.grad(f), 1.0).result()
    assert slope == pytest.approx(6 * np.random.default_rng(0).random(2).prod())


@pytest.mark.parametrize("wrap", [tl.recompute_grad, as_primitive])
@pytest.mark.parametrize("size", [10_000, 50_000])
def test_a_large_cache_is_not_copied_for_each_call(wrap, size):
    cache = dict.fromkeys(range(size), 1.0)
    step = wrap(lambda x: x * cache[0])

    def f(x):
        for _ in range(20):
            cache[len(cache)] = 1.0
            x = step(x)
        return x

    tl.grad(step)(1.0)
    tracemalloc.start()
    try:
        assert tl.grad(f)(1.0) == 1
        assert tracemalloc.get_traced_memory()[1] < 5 * sys.getsizeof(cache)
    finally:
        tracemalloc.stop()
