"""Where and when an op runs changes neither its value nor its derivatives."""

import contextlib
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tapelib as tl
from property_tests.graph.test_tracing import assert_same, elsewhere, with_derivatives
from property_tests.support.budget import share
from property_tests.support.op_cases import IS_DEEP, has_turn, some_cases
from tapelib import runtime
from tapelib.ops.declaring.table import TABLE
from tapelib.testing import strategies as ts
from tests.support.devices import Boxes, on_host

WAYS = ["another CPU", "asynchronous", "custom", "custom and asynchronous"]


@contextlib.contextmanager
def running(way, policy="explicit"):
    """By default no copy is allowed, so whatever tapelib makes must be on the device too."""
    with runtime.Context(2, policy, asynchronous="asynchronous" in way):
        name = {"another CPU": "CPU:1", "asynchronous": "CPU:0"}.get(way)
        with tl.device(name or runtime.register_device(Boxes(), "BOX:0")):
            yield


def turns(name):
    turn = zlib.crc32(name.encode())
    return [*WAYS, "parallel"] if IS_DEEP else [*WAYS, "parallel"][turn % 15 :][:1]


@pytest.mark.parametrize(
    ("name", "way"), [(name, way) for name in TABLE if has_turn(name, 2) for way in turns(name)]
)
def test_every_op_and_its_rules(name, way):
    random = np.random.default_rng(0)
    for case in some_cases(name, "float64")[: None if IS_DEEP else 2]:
        f, xs = with_derivatives(case, random), case.inputs
        if way != "parallel":
            expected = f(*xs)
            with running(way):
                assert_same(on_host(f(*map(as_tensor, xs))), expected)
        elif xs:
            others = [np.asarray(0.97 * x) for x in xs]
            with runtime.Context(2):
                both = runtime.ParallelDevice(["CPU:0", "CPU:1"])
                found = both.unpack(f(*both.pack([list(xs), others])))
                assert_same(on_host(found), [f(*xs), f(*others)])


def as_tensor(x):
    return tl.constant(x) if np.ndim(x) or np.isscalar(x) else np.copy(tl.constant(x))


def derivatives(program, x):
    return tl.value_and_grad(program)(x), tl.jvp(program, (x,), (x,))[1], tl.hvp(program)(x, x)


@share(0.1)
@given(ts.programs(), st.sampled_from(WAYS))
def test_programs_on_any_device_and_executor(program, way):
    x = program.input
    expected = program.variables(x.copy("K")), derivatives(program, x)
    with running(way):
        found = program.variables(as_tensor(x)), derivatives(program, as_tensor(x))
        assert_same(on_host(found), expected, 1e-8)


@share(0.1)
@given(ts.programs(), st.sampled_from(WAYS))
def test_programs_on_a_tensor_from_outside_the_block(program, way):
    x = program.input
    outside = as_tensor(x)
    expected = program.variables(x.copy("K"))
    with running(way, "silent"):
        assert_same(on_host(program.variables(outside)), expected, 1e-8)


@share(0.04, quick=0.03)
@given(ts.programs(branches=False), st.booleans())
def test_programs_on_a_parallel_device(program, asynchronous):
    xs = [program.input, np.asarray(elsewhere(program.input))]
    with runtime.Context(2):
        both = runtime.ParallelDevice(["CPU:0", "CPU:1"], asynchronous)
        x = both.pack(xs)
        found = both.unpack((program.variables(np.copy(x)), derivatives(program, x)))
        expected = [(program.variables(x.copy("K")), derivatives(program, x)) for x in xs]
        assert_same(on_host(found), expected, 1e-8)

        def total(w):
            return sum(both.unpack(program(w * x)))

        assert_same(
            derivatives(total, 0.9),
            derivatives(lambda w: sum(program(w * x) for x in xs), 0.9),
            1e-8,
        )


@share(0.02)
@given(ts.programs(max_statements=6), st.integers(1, 5), st.integers(1, 3))
def test_data_parallel_is_the_sum(program, rows, count):
    scales = np.linspace(0.5, 1, rows)

    def f(x, scales):
        return sum(program(scale * x) for scale in scales)

    with runtime.Context(3):
        g = runtime.data_parallel(f, [f"CPU:{number}" for number in range(count)])
        for by_one, start in (
            (lambda h: lambda x: h(x, scales), program.input),
            (lambda h: lambda scales: h(program.input, scales), scales),
        ):
            assert_same(derivatives(by_one(g), start), derivatives(by_one(f), start), 1e-8)
