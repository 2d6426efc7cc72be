"""Watches count for all aliases of the elements, and writes detach only those that they set."""

import contextlib
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tapelib as tl
from tapelib import runtime
from tapelib.errors import InvalidValueError, StateError
from tests.support.numerical import assert_close, numerical_gradient

TABLE = np.arange(1.0, 7.0).reshape(2, 3)
PARTS = [lambda x: x[0], lambda x: x[:, 1:], lambda x: x.T, lambda x: x[::-1, 2]]


def through_aliases(x, column, part):
    return np.sum(x**2) + np.sum(column**3) + x[0, 1] * x[1, 2] + np.sum(np.sin(part)) + x[0][1]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("take", PARTS)
@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_watched_view_counts_by_whichever_alias_it_is_read(order, take, is_tracked):
    def with_part(values):
        x = TABLE.copy()
        take(x)[...] = values
        return through_aliases(x, x[:, 1], take(x))

    expected = numerical_gradient(with_part, take(TABLE))
    x = tl.constant(np.array(TABLE, order=order))
    column, part = x[:, 1], take(x)
    with tl.GradientTape(persistent=True) as tape:
        tape.watch([x, part] if is_tracked else part)
        with tl.ForwardAccumulator(part, np.ones(part.shape)) as acc:
            y = through_aliases(x, column, part)
    assert_close(tape.gradient(y, part), expected, 1e-6)
    assert_close(acc.jvp(y), np.sum(expected), 1e-6)
    if is_tracked:
        whole = numerical_gradient(lambda x: through_aliases(x, x[:, 1], take(x)), TABLE)
        assert_close(tape.gradient(y, x), whole, 1e-6)
    else:
        assert tape.gradient(y, x) is None


def test_overlapping_views_and_then_their_array_are_watched():
    x = tl.constant([1.0, 2.0, 3.0])
    head, tail = x[:2], x[1:]
    with tl.GradientTape() as tape:
        tape.watch([head, tail, x])
        y = np.sum(head) + 10 * np.sum(tail) + 100 * np.sum(x)
    found = tape.gradient(y, [head, tail, x])
    assert [g.tolist() for g in found] == [[101, 111], [111, 110], [101, 111, 110]]


def test_intermediate_sources_beside_a_view_that_is_watched_later():
    x = tl.constant([1.0, 2.0, 3.0, 4.0])
    with tl.GradientTape(persistent=True) as tape:
        tape.watch(x)
        h = 2 * x
        apart, overlapping, watched = h[:1], h[1:3], h[2:]
        y = np.sum(apart) + np.sum(overlapping) + np.sum(h)
        tape.watch(watched)
        y = y + np.sum(apart) + np.sum(overlapping) + np.sum(h)
    assert tape.gradient(y, apart).tolist() == [2]
    assert tape.gradient(y, h).tolist() == [4, 4, 4, 2]
    with pytest.raises(InvalidValueError, match="watch the view before"):
        tape.gradient(y, overlapping)


def test_watching_a_batch_does_not_copy_the_data():
    data = tl.constant(np.ones((1000, 500)))
    data[0]
    tracemalloc.start()
    try:
        for start in range(0, 50, 10):
            with tl.GradientTape() as tape:
                tape.watch(batch := data[start : start + 10])
                y = np.sum(batch * data[-1])
            assert_close(tape.gradient(y, batch), np.ones((10, 500)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < data.nbytes / 4


@pytest.mark.parametrize("watches_the_view", [False, True])
def test_threads_watch_one_array_or_its_view(watches_the_view):
    x = tl.constant([1.0, 2.0, 3.0])
    backward = x[::-1]
    source = backward if watches_the_view else x

    def work(_):
        for _ in range(60):
            with tl.GradientTape() as tape:
                tape.watch(source)
                y = np.sum(x * x) + np.sum(backward) + np.sum(backward[:])
            assert_close(tape.gradient(y, source), 2 * source.numpy() + 2)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, range(3)))
    finally:
        sys.setswitchinterval(interval)


WRITES = [
    lambda y: y.__setitem__(0, 5.0),
    lambda y: y.__setitem__([0], y[2] * y[1]),
    lambda y: y[:1].__imul__(2),
    lambda y: y.__setitem__(y < 2, y[1]),
    lambda y: np.copyto(y[::-1][2:], y[1:2]),
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_paused", [False, True])
def test_a_write_that_a_tape_does_not_record_detaches_its_own_elements_only(write, is_paused):
    x, tape = tl.constant([1.0, 2.0, 3.0]), tl.GradientTape()
    with tape:
        tape.watch(x)
        y = x**2
        tail = y[1:]
    with tape if is_paused else contextlib.nullcontext(), tape.stop_recording():
        write(y)
    with tape:
        total = np.sum(y) + np.sum(tail)
    assert tape.gradient(total, x).tolist() == [0, 8, 12]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_outside_an_accumulators_block_keeps_the_other_tangents(write):
    x = tl.constant([1.0, 2.0, 3.0])
    with tl.ForwardAccumulator(x, np.ones(3)) as acc:
        y = x**2
    write(y)
    assert acc.jvp(y).tolist() == [0, 4, 6]


def paused_write(x):
    with tl.GradientTape() as tape:
        tape.watch(x)
        y = x**2
        with tape.stop_recording():
            y[0] = 3 * y[1]
        total = np.sum(y * y)
    return total, tape.gradient(total, x)


@pytest.mark.parametrize(
    "around", [lambda f: f, tl.function, lambda f: lambda x: tl.vmap(f)(x[None])]
)
def test_a_paused_write_under_other_handlers(around):
    x = tl.constant([1.0, 2.0])
    with tl.GradientTape() as outer:
        outer.watch(x)
        total, inner = around(paused_write)(x)
    assert_close(np.ravel(inner), [0, 32])
    assert_close(outer.gradient(total, x), [0, 320])


def across_two_shards(f):
    with runtime.Context(cpu_devices=2):
        runtime.data_parallel(lambda _, x: (f(x), 0.0)[1], ["CPU:0", "CPU:1"])(0.0, np.arange(2.0))


@pytest.mark.parametrize(
    "write",
    [
        lambda total, x: total.__setitem__(0, total[0] + x[0]),
        lambda total, x: total.__iadd__(x),
        lambda total, x: total[::-1][int(x[0]) :].__setitem__(..., x[0]),
    ],
)
def test_shards_may_not_write_to_the_same_elements(write):
    total = tl.constant([0.0, 0.0])
    with pytest.raises(StateError, match="same elements"):
        across_two_shards(lambda x: write(total, x))


def test_shards_may_write_side_by_side_and_add_in_one_step():
    found = tl.constant([0.0, 0.0, 0.0])

    def f(x):
        found[int(x[0])] = x[0] + 5
        np.add.at(found, [2], x + 1)
        x += 1

    across_two_shards(f)
    assert found.tolist() == [5, 6, 3]
