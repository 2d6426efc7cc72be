"""Values and derivatives on worker processes are the local ones."""

import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tapelib as tl
from property_tests.budget import share
from property_tests.op_cases import IS_DEEP, some_cases
from property_tests.test_devices import as_tensor, derivatives
from property_tests.test_tracing import assert_same, with_derivatives
from tapelib import runtime
from tapelib.ops.registry import REGISTRY
from tapelib.ops.table import TABLE
from tapelib.testing import strategies as ts
from tests.cluster import local_cluster
from tests.devices import on_host


@pytest.fixture(scope="module")
def client():
    with local_cluster() as client:
        yield client


def test_every_op_and_its_rules(client):
    random = np.random.default_rng(0)
    # A task takes milliseconds, so the quick profile takes a few primitives.
    for name in TABLE if IS_DEEP else [n for n in REGISTRY if zlib.crc32(n.encode()) % 16 == 0]:
        for case in some_cases(name, "float64")[:1] if name in TABLE else ():
            f = with_derivatives(case, random)
            expected = f(*case.inputs)
            with runtime.Context(), tl.device(runtime.connect(client)[0]):
                assert_same(on_host(f(*map(as_tensor, case.inputs))), expected)


@share(0.02)
@given(program=ts.programs(branches=False, max_statements=6), is_traced=st.booleans())
def test_programs(client, program, is_traced):
    x = program.input
    expected = program.variables(x.copy("K")), derivatives(program, x)
    f = tl.function(program) if is_traced else program
    with runtime.Context():
        first, second = runtime.connect(client)
        with tl.device(first):
            there = as_tensor(x)
        with tl.device(second):
            found = program.variables(np.copy(there)), derivatives(f, there)
        assert_same(on_host(found), expected, 1e-8)
