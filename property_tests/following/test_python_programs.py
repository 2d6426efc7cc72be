"""A program has the same values, effects and errors when it is plain, followed or traced."""

import warnings

import numpy as np
from hypothesis import assume, event, given, note
from hypothesis import strategies as st

import tapelib as tl
from property_tests.support.budget import share
from property_tests.support.python_programs import MEDDLING, Program, programs
from tapelib.errors import ConversionError
from tapelib.graph import RetracingWarning
from tests.support.state import assert_same, listed

# The third makes an op raise, in the programs that have that op.
POINTS = np.array([[0.3, -0.4, 0.9], [0.7, 0.2, -0.6], [0.5, -1.3, 0.1], [-0.2, 0.8, 0.4]] * 2)
DIRECTION = np.array([0.6, -0.3, 0.8])

# Mostly nothing happens between the calls, so that graphs are used again.
meddlings = st.lists(st.just("pass") | st.sampled_from(MEDDLING), min_size=2, max_size=len(POINTS))


def outcome(f, x):
    try:
        return f(x.copy())
    except (KeyError, ZeroDivisionError, np.linalg.LinAlgError) as error:
        return type(error).__name__


def run(program, meddling, wrap):
    """Before each call but the first, the caller does one more of these things."""
    module = program.imported()
    f = wrap(module.main)
    with warnings.catch_warnings(action="ignore", category=RetracingWarning):
        for x, statement in zip(POINTS, meddling, strict=False):
            yield outcome(f, x), module.state()
            exec(statement, vars(module))


def history(program, meddling, wrap=lambda f: f, **options):
    return [listed(call, **options) for call in run(program, meddling, wrap)]


def value_of(x):
    """What a function has computed from a tracked value, and has stored, is still a tensor."""
    x = x.numpy() if isinstance(x, tl.Tensor) else x
    return x[()] if isinstance(x, np.ndarray) and not x.ndim else x


def plainly(program, meddling):
    return [(result, listed(state)) for result, state in run(program, meddling, lambda f: f)]


def by_differences(program, meddling, call, step=1e-6, is_second=False):
    values = []
    for offset in (step, 0, -step):
        module = program.imported()
        for x, statement in zip(POINTS[:call], meddling, strict=False):
            outcome(module.main, x)
            exec(statement, vars(module))
        value = outcome(module.main, POINTS[call] + offset * DIRECTION)
        values.append(np.nan if isinstance(value, str) else value)
    return (
        np.dot(values, [1, -2, 1]) / step**2 if is_second else (values[0] - values[2]) / (2 * step)
    )


@share(1, quick=0.4)
@given(programs(), meddlings, st.sampled_from([tl.follow, tl.function, tl.function]))
def test_the_same_values_effects_and_errors(text, meddling, wrap):
    note(text)
    program = Program(text)
    for found, wanted in zip(
        history(program, meddling, wrap), history(program, meddling), strict=True
    ):
        assert_same(found, wanted)


def reverse(f):
    def value_and_slope(x):
        value, gradient = tl.value_and_grad(f)(x)
        return value, gradient @ DIRECTION

    return value_and_slope


def forward(f):
    return lambda x: tl.jvp(f, [x], [DIRECTION])


@share(1, quick=0.4)
@given(programs(), meddlings, st.sampled_from([reverse, forward]), st.booleans())
def test_also_under_a_derivative_which_is_right(text, meddling, mode, is_traced):
    note(text)
    program = Program(text)
    wanted = history(program, meddling)
    wrap = (lambda f: tl.function(mode(f))) if is_traced else mode
    slopes = {}
    for call, (result, state) in enumerate(run(program, meddling, wrap)):
        if not isinstance(result, str):
            result, slopes[call] = result
        assert_same(listed((result, state), plain=value_of), wanted[call])
    for call, slope in slopes.items():
        np.testing.assert_allclose(slope, by_differences(program, meddling, call), 1e-5, 1e-6)


def curvature(f):
    def value_and_curvature(x):
        (value, _), (_, second) = forward(reverse(f))(x)
        return value, second

    return value_and_curvature


@share(0.5, quick=0.25)
@given(
    programs(has_paths=True),
    st.sampled_from([reverse, forward, curvature]),
    st.sampled_from(["numpy", "llvm"]),
)
def test_also_on_other_paths_than_the_traced_one(text, mode, back_end):
    note(text)
    program, meddling = Program(text), ["pass"] * 4
    try:
        found = [
            (result, listed(state, plain=value_of))
            for result, state in run(
                program, meddling, lambda f: tl.function(mode(f), back_end=back_end)
            )
        ]
    except ConversionError as error:
        assert "<program" in str(error)
        event("refused")
        return
    for call, ((result, state), (plain, plain_state)) in enumerate(
        zip(found, plainly(program, meddling), strict=True)
    ):
        if isinstance(result, str) or isinstance(plain, str):
            assert result == plain
        else:
            is_second = mode is curvature
            coarse, fine = (
                by_differences(program, meddling, call, step, is_second) for step in (2e-4, 1e-4)
            )
            # Else it is at a jump, or is too steep for anything to be compared.
            assume(abs(coarse - fine) < 1e-5 * (1 + abs(fine)) and abs(fine) < 1e4)
            np.testing.assert_allclose(result, [plain, fine], 1e-4, 1e-4)
        assert_same(state, plain_state)
