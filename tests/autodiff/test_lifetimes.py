"""What recorders keep, and that they let go of it without the cycle collector."""

import contextvars
import tracemalloc
import weakref

import numpy as np
import pytest

import tapelib as tl
from tests.support.depth import DEEP

pytestmark = pytest.mark.usefixtures("no_cycle_collector")

# Far deeper than the interpreter's stack; benchmarks/memory.py goes to a million.
LONG = 50_000 if DEEP else 10_000


def data_of(tensor):
    return weakref.ref(tensor._value)


def chain(x, length):
    for _ in range(length):
        x = x * 1.0 + 0.5
    return x


def test_an_entry_lasts_while_something_needs_one_of_its_outputs():
    x = tl.constant(np.eye(2))
    with tl.GradientTape() as tape:
        tape.watch(x)
        np.sin(x)
        assert len(tape.op_tape) == 0
        sign, logarithm = np.linalg.slogdet(np.exp(x))
        y = 2 * logarithm
    del logarithm
    assert len(tape.op_tape) == 3
    del y
    assert len(tape.op_tape) == 2
    del sign
    assert (len(tape.op_tape), len(tape.tensor_tape)) == (0, 1)
    del x
    assert len(tape.tensor_tape) == 0


def test_the_tape_keeps_only_what_the_needed_rules_read():
    x = tl.constant([1.0, 2.0])
    with tl.GradientTape() as tape:
        tape.watch(x)
        scaled = 2 * x
        shifted = scaled + 1
        grown = np.exp(shifted)
        y = np.sum(3 * grown)
    data = list(map(data_of, (scaled, shifted, grown)))
    del scaled, shifted, grown
    assert [reference() is not None for reference in data] == [False, False, True]
    tape.gradient(y, x)
    assert data[2]() is None


@pytest.mark.parametrize("ending", ["gradient", "drop result", "drop tape", "reset"])
def test_a_long_chain_is_walked_and_freed_without_recursion(ending):
    x = tl.constant([1.0])
    with tl.GradientTape() as tape:
        tape.watch(x)
        y = np.exp(x)
        first = data_of(y)
        y = chain(y, LONG)
    assert (len(tape.op_tape), first() is not None) == (2 * LONG + 1, True)
    if ending == "gradient":
        assert tape.gradient(y, x) == np.e
    elif ending == "reset":
        tape.reset()
    elif ending == "drop result":
        del y
    else:
        del tape
    assert first() is None


def test_a_long_chain_under_two_tapes():
    x = tl.constant(1.0)
    with tl.GradientTape() as outer, tl.GradientTape() as inner:
        outer.watch(x)
        inner.watch(x)
        y = chain(x, LONG // 5)
    del y
    assert len(outer.op_tape) == len(inner.op_tape) == 0


def test_tangents_die_with_their_tensors():
    x = tl.constant([1.0])
    with tl.ForwardAccumulator(x, [1.0]) as acc:
        y = chain(x, 100)
    assert len(acc._accumulator.tangents) == 2
    tangent = data_of(acc.jvp(y))
    del x, y
    assert tangent() is None


def test_a_variable_does_not_collect_its_old_tapes():
    w = tl.Variable(1.0)
    for _ in range(10):
        with tl.GradientTape() as tape:
            tape.watch(w)
    assert len(w._key.watchers) <= 2


softplus = tl.custom_gradient(lambda x: (np.log1p(np.exp(x)), lambda g: g / (1 + np.exp(-x))))
sine = tl.primitive(np.sin, lambda g, out, x: g * np.cos(x))


def program(x):
    y = tl.recompute_grad(np.tanh)(sine(softplus(x)))
    y[1:] *= x[:-1]
    return np.sum(np.exp(y))


@pytest.mark.parametrize(
    "run",
    [
        tl.grad(program),
        lambda x: tl.jvp(program, (x,), (x,)),
        lambda x: tl.hvp(program)(x, x),
        lambda x: tl.grad(lambda x: tl.jvp(program, (x,), (x,))[1])(x),
        lambda x: tl.grad(lambda x: np.sum(tl.grad(program)(x)))(x),
        lambda x: tl.vjp(program, x),
        lambda x: tl.jacobian(program)(x),
    ],
)
def test_no_cycle_keeps_an_array_alive(run):
    x = np.full(100_000, 0.1)
    tracemalloc.start()
    try:
        run(x)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < x.nbytes / 4 < peak


def test_an_accumulator_takes_its_tangents_with_it():
    w = tl.Variable([1.0])
    with tl.ForwardAccumulator(w, [1.0]) as acc:
        y = w * w
    tangent = data_of(acc.jvp(y))
    del acc
    assert tangent() is None


def test_a_context_that_outlives_a_gradient_keeps_none_of_its_arrays():
    contexts, saved = [], []

    def f(x):
        contexts.append(contextvars.copy_context())
        y = np.exp(x)
        saved.append(weakref.ref(y._value))
        return np.sum(y * y)

    value, _ = tl.value_and_grad(f)(tl.constant(np.zeros(3)))
    assert (value, saved[0]()) == (3, None)
