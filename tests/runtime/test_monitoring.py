import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tapelib as tl
from tapelib.runtime import Context, Counter, Gauge, Reader, Sampler

NAMES = (f"/test/{number}" for number in itertools.count())


def test_each_tuple_of_labels_has_one_atomic_cell():
    counter = Counter(next(NAMES), ["a", "b", "c"])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: counter.cell("x", "y", "z").increment(), range(2000)))
    assert (counter.cell("x", "y", "z").value, counter.cell("x", "y", "w").value) == (2000, 0)


@pytest.mark.parametrize(
    ("kind", "first", "then"), [(int, 0, -3), (str, "", "a"), (bool, False, True)]
)
def test_gauges(kind, first, then):
    gauge = Gauge(next(NAMES), kind=kind)
    assert gauge.cell().value == first and type(gauge.cell().value) is kind
    gauge.cell().set(then)
    reader = Reader(gauge.name)
    assert reader.read() == then
    with pytest.raises(TypeError, match="This gauge holds"):
        gauge.cell().set(1.5)
    if kind is int:
        gauge.cell().set(np.int64(4))
        assert (reader.delta(), reader.delta()) == (7, 0)
    else:
        with pytest.raises(TypeError, match="no delta"):
            reader.delta()


def test_a_sampler_keeps_moments_and_boundary_values_go_up():
    sampler = Sampler(next(NAMES), Sampler.exponential_limits(0.5, 4, 3))
    for sample in (-1, 0.5, 2, 7.5, 8):
        sampler.cell().add(sample)
    assert sampler.cell().value == ((0.5, 2, 8), (1, 1, 2, 1), 5, 17, 125.5, -1, 8)
    reader = Reader(sampler.name)
    sampler.cell().add(3)
    assert reader.read()[1:5] == reader.delta()[1:5] == ((0, 0, 1, 0), 1, 3, 9)


def test_a_reader_counts_from_its_creation_and_each_cell_has_its_delta():
    counter = Counter(next(NAMES), ["kind"])
    counter.cell("a").increment(5)
    reader = Reader(counter.name)
    counter.cell("a").increment(2)
    counter.cell("b").increment(3)
    assert [reader.delta("a"), reader.delta("a"), reader.delta("b")] == [2, 0, 3]
    assert [reader.read("a"), reader.read("b")] == [2, 3]


def test_refusals():
    counter = Counter(next(NAMES), ["kind"])
    for bad, words in (
        (counter.cell, "has the labels .* but got 0"),
        (lambda: counter.cell("a").increment(-1), "only goes up"),
        (lambda: Gauge(counter.name), "already a metric"),
        (lambda: Reader("/test/unknown"), "no metric"),
        (lambda: Reader(counter.name).read("a", "b"), "has the labels .* but got 2"),
        (lambda: Sampler(next(NAMES), [2, 1]), "must rise"),
    ):
        with pytest.raises(ValueError, match=words):
            bad()


def test_the_library_counts_traces_compilations_and_copies():
    names = ("traces", "compilations", "device_copies", "device_copy_bytes")
    traces, compilations, copies, copied = (Reader(f"/tapelib/{name}") for name in names)
    f, x = tl.function(np.sin, jit_compile=True), tl.constant(np.ones(3))
    for _ in range(2):
        f(x)
    with Context(2):
        way = x.device, x.to_device("CPU:1").device
    assert (traces.read(), compilations.read("llvm")) == (1, 1)
    assert (copies.read(*way), copied.read(*way)) == (1, 24)
