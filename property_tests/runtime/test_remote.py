"""Values and derivatives on worker processes are the local ones."""

import zlib

import numpy as np
from hypothesis import given

import tapelib as tl
from property_tests.graph.test_tracing import assert_same, with_derivatives
from property_tests.runtime.test_devices import as_tensor, derivatives
from property_tests.support.budget import share
from property_tests.support.op_cases import IS_DEEP, some_cases
from tapelib import runtime
from tapelib.ops.declaring.registry import REGISTRY
from tapelib.ops.declaring.table import TABLE
from tapelib.testing import strategies as ts
from tests.support.cluster import local_cluster
from tests.support.devices import on_host


def some_programs():
    """Drawn beforehand: Dask uses `random`, and Hypothesis would blame a strategy for that."""
    found = []

    @share(0.03, quick=0.02)
    @given(ts.programs(branches=False, max_statements=6))
    def collect(program):
        found.append(program)

    collect()
    return found


def test_ops_programs_and_their_derivatives():
    programs, random = some_programs(), np.random.default_rng(0)
    # A task takes milliseconds, so the quick profile takes a few primitives.
    few = [name for name in TABLE if name in REGISTRY and zlib.crc32(name.encode()) % 32 == 0]
    with local_cluster() as client, runtime.Context():
        first, second = runtime.connect(client)
        for name in TABLE if IS_DEEP else few:
            for case in some_cases(name, "float64")[:1]:
                f = with_derivatives(case, random)
                expected = f(*case.inputs)
                with tl.device(first):
                    assert_same(on_host(f(*map(as_tensor, case.inputs))), expected)

        for number, program in enumerate(programs):
            x, f = program.input, tl.function(program) if number % 2 else program
            expected = program.variables(x.copy("K")), derivatives(program, x)
            with tl.device(first):
                there = as_tensor(x)
            with tl.device(second):
                found = program.variables(np.copy(there)), derivatives(f, there)
            assert_same(on_host(found), expected, 1e-8)
