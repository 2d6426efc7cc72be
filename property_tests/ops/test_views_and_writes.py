"""Programs of views and writes do what they do in NumPy, and have the derivatives of that."""

import contextlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import tapelib as tl
from property_tests.support.budget import share
from tapelib.testing.strategies import programs
from tests.support.numerical import assert_close, directional_derivative, inner, random_like

# Without control flow, more of the statements are views and writes.
PROGRAMS = programs(loops=False, branches=False) | programs()


@share(1.3)
@given(PROGRAMS, st.booleans())
def test_values_and_aliases_are_numpys(program, watched):
    expected = program.variables(program.input)
    x = tl.constant(program.input)
    with tl.GradientTape() if watched else contextlib.nullcontext() as tape:
        if watched:
            tape.watch(x)
        actual = program.variables(x)

    assert [(v.shape, v.dtype) for v in actual] == [(v.shape, v.dtype) for v in expected]

    def assert_same_values():
        got = np.concatenate([v.numpy() for v in actual], axis=None)
        assert_close(got, np.concatenate(expected, axis=None))

    assert_same_values()
    # Whoever aliases an array sees a write to it.
    for mark, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if isinstance(wanted, np.ndarray) and wanted.flags.writeable:
            got[...] = wanted[...] = mark + np.arange(wanted.size).reshape(wanted.shape)
            assert_same_values()


def as_function(program):
    """The program's variables as a function of its input, and a direction for each."""
    random = np.random.default_rng(0)
    layout = "F" if program.input.flags.fnc else "C"

    def f(x):
        return program.variables(np.copy(x, layout))

    us = [random_like(y, random) for y in f(program.input)]
    return f, us, random_like(program.input, random)


def assert_near(actual, expected, scale):
    assert np.all(np.abs(actual - expected) <= 1e-6 * (1 + scale))


@share(0.7)
@given(PROGRAMS)
def test_first_derivatives_match_finite_differences(program):
    f, us, v = as_function(program)
    x = program.input
    expected = directional_derivative(f, [x], [v], 1e-5)
    scale = inner(map(np.abs, us), map(np.abs, expected))
    for tangent, wanted in zip(tl.jvp(f, (x,), (v,))[1], expected, strict=True):
        assert_near(tangent, wanted, scale)
    assert_near(inner(tl.vjp(f, x)[1](us), [v]), inner(us, expected), scale)


@share(0.7)
@given(PROGRAMS)
def test_explicit_recorders_agree_after_their_blocks(program):
    """Here the input itself is written to, and outdated views are first read outside the block."""
    f, us, v = as_function(program)
    expected = directional_derivative(f, [program.input], [v], 1e-5)
    scale = inner(map(np.abs, us), map(np.abs, expected))
    x = tl.constant(program.input)
    with tl.GradientTape() as tape, tl.ForwardAccumulator(x, v) as acc:
        tape.watch(x)
        outputs = program.variables(x)
    for tangent, wanted in zip(acc.jvp(outputs, "zero"), expected, strict=True):
        assert_near(tangent, wanted, scale)
    assert_near(inner([tape.gradient(outputs, x, us, "zero")], [v]), inner(us, expected), scale)
