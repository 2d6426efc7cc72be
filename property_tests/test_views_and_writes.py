"""Programs of views and writes do what they do in NumPy, and have the derivatives of that."""

import contextlib
import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import tapelib as tl
from property_tests.programs import programs
from tests.numerical import assert_close, directional_derivative, inner, random_like


@given(programs(), st.booleans())
def test_values_and_aliases_are_numpys(program, watched):
    expected = program(program.start.copy("K"))
    x = tl.constant(program.start)
    with tl.GradientTape() if watched else contextlib.nullcontext() as tape:
        if watched:
            tape.watch(x)
        actual = program(x)

    def assert_same_values():
        for got, wanted in zip(actual, expected, strict=True):
            assert got.dtype == wanted.dtype
            assert_close(got, wanted)

    assert_same_values()
    # Whoever aliases an array sees a write to it.
    for mark, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if isinstance(wanted, np.ndarray) and wanted.flags.writeable:
            got[...] = wanted[...] = mark + np.arange(wanted.size).reshape(wanted.shape)
            assert_same_values()


def as_function(program):
    """The program's variables as a function of its input, and directions for both."""
    random = np.random.default_rng(0)
    layout = "F" if program.start.flags.fnc else "C"

    def f(x):
        return program(np.copy(x, layout))

    us = [random_like(y, random) for y in f(program.start)]
    return f, us, random_like(program.start, random), random_like(program.start, random)


def assert_near(actual, expected, scale):
    assert np.all(np.abs(actual - expected) <= 1e-6 * (1 + scale))


@given(programs())
def test_first_derivatives_match_finite_differences(program):
    f, us, v, _ = as_function(program)
    x = program.start
    expected = directional_derivative(f, [x], [v], 1e-5)
    scale = inner(map(np.abs, us), map(np.abs, expected))
    for tangent, wanted in zip(tl.jvp(f, (x,), (v,))[1], expected, strict=True):
        assert_near(tangent, wanted, scale)
    assert_near(inner(tl.vjp(f, x)[1](us), [v]), inner(us, expected), scale)


@given(programs())
def test_explicit_recorders_agree_after_their_blocks(program):
    """Here the input itself is written to, and outdated views are first read outside the block."""
    f, us, v, _ = as_function(program)
    expected = directional_derivative(f, [program.start], [v], 1e-5)
    scale = inner(map(np.abs, us), map(np.abs, expected))
    x = tl.constant(program.start)
    with tl.GradientTape() as tape, tl.ForwardAccumulator(x, v) as acc:
        tape.watch(x)
        outputs = program(x)
    for tangent, wanted in zip(acc.jvp(outputs, "zero"), expected, strict=True):
        assert_near(tangent, wanted, scale)
    assert_near(inner([tape.gradient(outputs, x, us, "zero")], [v]), inner(us, expected), scale)


@given(programs())
def test_second_derivatives_in_every_nesting(program):
    f, us, v, w = as_function(program)

    def loss(x):
        return inner(us, [y + 0.1 * y * y for y in f(x)])

    def forward(g, direction):
        return lambda x: tl.jvp(g, (x,), (direction,))[1]

    def reverse(g, direction):
        return lambda x: np.sum(tl.grad(g)(x) * direction)

    [expected] = directional_derivative(reverse(loss, v), [program.start], [w], 1e-5)
    scale = abs(expected) + abs(reverse(loss, v)(program.start))
    for first, second in itertools.product([forward, reverse], repeat=2):
        assert_near(second(first(loss, v), w)(program.start), expected, scale)
