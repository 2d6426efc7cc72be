"""Random programs pass the gradient check, and are what their strategy promises."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import tapelib as tl
from property_tests.support.budget import share
from tapelib.testing import check_grads
from tapelib.testing.strategies import programs

SWITCHES = ["writes", "loops", "branches", "complex_values"]
ANY_PROGRAM = st.one_of(
    programs(st.sampled_from([(), (1,), (5,), (2, 3)]), **dict(zip(SWITCHES, on, strict=True)))
    for on in itertools.product([False, True], repeat=4)
)


@share(0.1)
@given(programs())
def test_programs_pass_the_gradient_check(program):
    """Warnings are errors here, so this also holds the programs to being smooth."""
    check_grads(program, (program.input,))


@share(0.7)
@given(programs() | ANY_PROGRAM, st.sampled_from([0, -1, 3, 1e6]))
def test_programs_are_bounded_and_run_at_other_inputs(program, scale):
    at_example = program.variables(program.input)
    assert all(np.all(np.abs(v) <= 4) for v in at_example)
    x = np.array(scale * np.random.default_rng(0).normal(size=program.input.shape))
    assert np.isfinite(program(x))
    assert np.all(np.isfinite(tl.grad(program)(x)))
    elsewhere = program.variables(x)
    assert [(v.shape, v.dtype) for v in elsewhere] == [(v.shape, v.dtype) for v in at_example]
