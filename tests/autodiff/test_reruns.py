"""Code that runs again must be the same computation, and have its effects once."""

import itertools
import queue
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import tapelib as tl
from tapelib import numpy as drop_in
from tapelib.errors import StateError
from tapelib.transforms import columns
from tests.support.numerical import assert_close

ZERO = np.zeros(3)
ROWS = np.arange(1.0, 13).reshape(4, 3) ** 2


def recomputed(f):
    return tl.recompute_grad(f)


def scanned(f):
    return lambda x: tl.scan(lambda _, __: (f(x), None), ZERO, length=1, checkpoints=1)[0]


def nested(f):
    return recomputed(scanned(recomputed(f)))


def summed(f):
    return lambda x: np.sum(f(x))


reruns = pytest.mark.parametrize("rerun", [recomputed, scanned, nested])
DERIVATIVES = {
    "grad": lambda f: tl.grad(summed(f)),
    "forward": lambda f: lambda x: tl.jacobian(f, mode="forward")(x).sum(0),
    "reverse": lambda f: lambda x: tl.jacobian(f, mode="reverse")(x).sum(0),
    "batched": lambda f: lambda x: tl.vmap(tl.grad(summed(f)))(x[None])[0],
    "of a batch": lambda f: tl.grad(lambda x: np.sum(tl.vmap(f)(x[None]))),
}
derivatives = pytest.mark.parametrize("derive", DERIVATIVES.values(), ids=DERIVATIVES)


def seeded_globally():
    np.random.seed(0)  # noqa: NPY002
    return lambda: np.random.rand(3)  # noqa: NPY002


def seeded_in_the_drop_in():
    drop_in.random.seed(0)
    return lambda: drop_in.random.rand(3)


def from_the_standard_library():
    generator = random.Random(0)
    return lambda: np.array([generator.random() for _ in range(3)])


def in_an_attribute():
    model = types.SimpleNamespace(noise=np.random.default_rng(0))
    return lambda: model.noise.normal(size=3)


def counting():
    count = 0

    def draw():
        nonlocal count
        count += 1
        return ROWS[count % 4]

    return draw


def popping():
    return list(ROWS).pop


def doubling(state):
    def draw():
        state[1:] *= 2
        return state

    return draw


SOURCES = [
    seeded_globally,
    seeded_in_the_drop_in,
    from_the_standard_library,
    in_an_attribute,
    counting,
    popping,
    lambda: doubling(np.ones(3)),
    lambda: doubling(tl.constant(np.ones(3))),
]


@reruns
@derivatives
@pytest.mark.parametrize("source", SOURCES)
def test_state_is_found_as_it_was_and_advanced_once(source, derive, rerun):
    draw = source()
    first, second, third = (np.array(draw()) for _ in range(3))
    draw = source()
    block = rerun(lambda x: 1 + x * draw())
    assert_close(derive(lambda x: block(x) + 10 * block(x))(ZERO), first + 10 * second)
    assert_close(draw(), third)


@pytest.mark.parametrize("checkpoints", [1, 3])
@pytest.mark.parametrize("source", [s for s in SOURCES if s is not popping])
def test_each_step_finds_the_state_that_it_found(source, checkpoints):
    draw = source()
    *drawn, last = (np.array(draw()) for _ in range(8))
    draw = source()

    def f(x):
        def step(state, _):
            return 2 * state + x * draw(), None

        return np.sum(tl.scan(step, ZERO, length=7, checkpoints=checkpoints)[0])

    pullback = tl.vjp(f, ZERO)[1]
    for _ in range(2):
        assert_close(pullback(1.0)[0], 2.0 ** np.arange(6, -1, -1) @ drawn)
    assert_close(draw(), last)


@reruns
@derivatives
def test_what_a_loop_rebinds_or_refills(derive, rerun):
    class Layer:
        __slots__ = ("gain",)

    def f(x):
        total, buffer, options, layer = 0, np.zeros(3), {}, Layer()
        series = pd.Series(np.zeros(3))
        for row in ROWS:
            buffer[:] = series[:] = options["row"] = layer.gain = row

            def block(x):
                return np.tanh(x * row * buffer * options["row"] * layer.gain * series.to_numpy())  # noqa: B023

            total = total + rerun(block)(x)
        return total

    assert_close(derive(f)(ZERO), np.sum(ROWS**5, axis=0))


# Each gives the same results at zero whatever it is told, but another derivative.
CHOICES = {
    "number": lambda x, n: x * (-1 - n),
    "array": lambda x, n: x * np.roll(ROWS[0], n),
    "large array": lambda x, n: np.roll(np.eye(300, 3), n, 0)[:3] @ x + 0 * (np.eye(300, 3) @ x)[0],
    "index": lambda x, n: x[np.full(3, n % 3)],
    "param": lambda x, n: np.roll(x, n),
    "op": lambda x, n: [np.sin, np.square, np.negative][n % 3](x),
    "order": lambda x, n: np.stack(list(itertools.permutations(x))[n % 6]),
    "offset": lambda x, n: x * np.cos(x + n),
    "rule": lambda x, n: tl.custom_gradient(lambda x: (n * x, lambda g: n * g))(x),
    "inner rerun": lambda x, n: tl.recompute_grad(lambda x: n * x)(x),
    "inner argument": lambda x, n: tl.recompute_grad(lambda x, a: a[:3] * x)(x, np.full(999, n)),
}


def changing(choice):
    """An iterator cannot be taken back."""
    numbers = itertools.count()
    return lambda x: choice(x, next(numbers))


@pytest.mark.parametrize("rerun", [recomputed, scanned])
@pytest.mark.parametrize("choice", CHOICES.values(), ids=CHOICES)
def test_another_computation_with_the_same_results_is_refused(choice, rerun):
    with pytest.raises(StateError, match="did not repeat itself"):
        tl.grad(summed(rerun(changing(choice))))(ZERO)


def test_one_late_step_that_differs_is_refused():
    seen = itertools.count()

    def step(x, index):
        return x * (2.0 if index == 5 and next(seen) else 1.0), None

    with pytest.raises(StateError, match="did not repeat itself"):
        tl.grad(lambda x: tl.scan(step, x, np.arange(9), checkpoints=2)[0])(0.0)


@reruns
def test_what_leads_to_no_result_may_differ(rerun):
    ticks, log = itertools.count(), []

    def block(x):
        if not next(ticks):
            log.append(np.sum(3 * x).item())
        return 2 * x

    assert_close(tl.grad(summed(rerun(block)))(ZERO), [2, 2, 2])
    assert log == [0]


@reruns
def test_a_layer_that_makes_its_weights_on_first_use(rerun):
    class Layer:
        weight = None

        def __call__(self, x):
            if self.weight is None:
                self.weight = tl.Variable(ROWS[0])
            return self.weight * x

    layer, x = Layer(), tl.constant(ROWS[1])
    with tl.GradientTape() as tape:
        y = rerun(layer)(x)
    weight = layer.weight
    assert_close(tape.gradient(y, weight), ROWS[1])
    assert layer.weight is weight


def test_an_attribute_that_each_call_sets_keeps_its_last_value():
    layer = types.SimpleNamespace()

    @tl.recompute_grad
    def double(x):
        layer.last = x.numpy()
        return 2 * x

    assert tl.grad(lambda x: double(double(x)))(1.0) == 4
    assert layer.last == 2


@pytest.mark.parametrize("meanwhile", [1.0, 2.0])
def test_what_another_thread_sets_during_a_rerun_stays(meanwhile):
    settings, requests = types.SimpleNamespace(rate=1.0), queue.Queue()

    @tl.recompute_grad
    def block(x):
        y = settings.rate * x
        if not requests.empty():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(requests.get()).result()
        return y

    pullback = tl.vjp(block, 0.0)[1]
    settings.rate = meanwhile
    requests.put(lambda: setattr(settings, "rate", 3.0))
    assert (pullback(1.0), settings.rate) == ((1,), 3)


@reruns
@derivatives
def test_a_tangent_of_a_traced_function(derive, rerun):
    f = tl.function(lambda x: np.sin(np.exp(x)))
    block = rerun(lambda x: tl.jvp(f, (x,), (np.ones(3),))[1])
    assert_close(derive(block)(ZERO), np.full(3, np.cos(1) - np.sin(1)))


def test_unrelated_outputs_and_inputs_stay_unconnected():
    a, b = tl.constant(1.0), tl.constant(2.0)
    with tl.GradientTape() as tape, tl.ForwardAccumulator(a, 1.0) as accumulator:
        tape.watch([a, b])
        y, z = tl.recompute_grad(lambda a, b: (3 * a, np.log(b - 2 + 1e-320)))(a, b)
    assert (accumulator.jvp(y), accumulator.jvp(z)) == (3, None)
    assert tape.gradient(y, [a, b]) == [3, None]


class TestJacobians:
    @pytest.fixture
    def one_column_a_call(self, monkeypatch):
        monkeypatch.setattr(columns, "CHUNK_ELEMENTS", 1)

    @pytest.mark.parametrize("source", SOURCES)
    @pytest.mark.usefixtures("one_column_a_call")
    def test_each_chunk_finds_the_same_state(self, source):
        draw = source()
        first, second = np.array(draw()), np.array(draw())
        draw = source()
        assert_close(tl.jacobian(lambda x: x * draw(), mode="forward")(ZERO), np.diag(first))
        assert_close(draw(), second)

    @pytest.mark.parametrize("choice", CHOICES.values(), ids=CHOICES)
    @pytest.mark.usefixtures("one_column_a_call")
    def test_chunks_of_different_functions_are_refused(self, choice):
        with pytest.raises(StateError, match="did not repeat itself"):
            tl.jacobian(changing(choice), mode="forward")(ZERO)

    @pytest.mark.usefixtures("one_column_a_call")
    def test_traced_constants_are_compared_too(self):
        numbers = itertools.count()
        jacobian = tl.jacobian(lambda x, a: x * (a + next(numbers)), mode="forward")
        with pytest.raises(StateError, match="did not repeat itself"):
            tl.function(jacobian)(ZERO, ZERO)
        steady = tl.jacobian(lambda x, a: x * (a + 1), mode="forward")
        assert_close(tl.function(steady)(ZERO, ROWS[0]), np.diag(ROWS[0] + 1))

    @pytest.mark.parametrize("transform", [tl.jacobian, tl.sparse_jacobian])
    def test_the_first_call_decides(self, transform):
        ticks = itertools.count(1)
        identity = tl.primitive(np.copy, lambda g, out, x: [g])
        found = transform(lambda x: np.tile(identity(x) * next(ticks), 5))(ZERO)
        assert next(ticks) > 2
        assert_close(found @ np.eye(3), np.tile(np.eye(3), (5, 1)))

    @pytest.mark.parametrize("transform", [tl.jacobian, tl.sparse_jacobian])
    @pytest.mark.parametrize("wrap", [recomputed, scanned, tl.function])
    def test_a_steady_function_keeps_its_forward_mode(self, transform, wrap):
        def refuse(*args):
            raise AssertionError("reverse mode")

        double = tl.primitive(lambda x: 2 * x, refuse, lambda ts, out, x: 2 * ts[0])
        inner = wrap(np.sin)
        found = transform(lambda x: np.tile(double(inner(x)), 5))(ZERO)
        assert_close(found @ np.eye(3), np.tile(2 * np.eye(3), (5, 1)))


def test_a_batched_branch_that_returns_early_repeats_itself():
    def f(x):
        if x[0] > 0:
            return np.sin(x)
        return x * x

    found = tl.grad(lambda xs: tl.vmap(tl.recompute_grad(f))(xs).sum())(np.array([[1.0], [-2.0]]))
    assert_close(found, [[np.cos(1)], [-4]])
