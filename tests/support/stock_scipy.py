"""Tables of short programs on stock SciPy, each held to its plain call and to finite differences.

A program takes the vector `X`, and returns an array or a nest of them.
"""

import linecache

import numpy as np
import pytest
import scipy

import tapelib as tl
from tapelib.plumbing import nest

X = np.array([0.93, 0.41, 1.27, 0.68, 1.52, 0.35, 1.11, 0.79, 0.57, 1.38, 0.24, 1.04])
# So that no sum of them falls on a knot or a pixel.
X += np.sin(np.arange(12) ** 2 + 1) / 300


def table(*programs):
    """Runs a test for each. Its name is the line of its program."""

    def name(f):
        line = linecache.getline(f.__code__.co_filename, f.__code__.co_firstlineno)
        return line.strip().removeprefix("lambda x: ")[:70] if "<" in f.__name__ else f.__name__

    return pytest.mark.parametrize("program", programs, ids=name)


def as_vector(program):
    def flat(x):
        parts = [np.ravel(leaf) * 1.0 for leaf in nest.leaves(program(x))]
        return np.concatenate([y for part in parts for y in (part.real, part.imag)])

    return flat


def _slope(f, direction, step):
    a, b, c, d = (f(X + k * step * direction) for k in (-2, -1, 1, 2))
    return (8 * (c - b) - (d - a)) / (12 * step)


def _assert_near(actual, expected, tolerance, what):
    scale = max(np.max(np.abs(expected)), 1e-2)
    np.testing.assert_allclose(actual, expected, 0, tolerance * scale, err_msg=what)


def check(program, tolerance=1e-7, step=1e-4, order=2, same=1e-11):
    """The value is the `same` as SciPy's, and both modes agree with differences."""
    f, random = as_vector(program), np.random.default_rng(0)
    plain = f(X.copy())
    u, v, w = random.normal(size=plain.shape), *random.normal(size=(2, len(X)))
    slope = _slope(f, v, step)
    assert np.any(slope), "the program does not depend on its argument"

    value, tangent = tl.jvp(f, (X,), (v,))
    _assert_near(value, plain, same, "value")
    _assert_near(tangent, slope, tolerance, "forward mode")
    value, pullback = tl.vjp(f, X)
    _assert_near(value, plain, same, "value")
    _assert_near(pullback(u)[0] @ v, u @ slope, 10 * tolerance, "reverse mode")
    if order > 1:
        gradient = tl.grad(lambda x: u @ f(x))
        bend = _slope(gradient, w, step)
        _assert_near(tl.jvp(gradient, (X,), (w,))[1], bend, 30 * tolerance, "forward over reverse")
        twice = tl.grad(lambda x: gradient(x) @ w)(X)
        _assert_near(twice, bend, 30 * tolerance, "reverse over reverse")


def check_transforms(program, tolerance=1e-9):
    """A graph and a batch give what the eager gradient does, also where they were not traced."""
    names = set(program.__code__.co_names)
    is_by_value = names & {"multinomial", "lfilter_zi"} or names >= {"filtfilt", "poles"}
    if is_by_value and np.lib.NumpyVersion(scipy.__version__) < "1.18.0":
        pytest.skip("older SciPy chooses a shape by the values there, which no graph can hold")
    f = as_vector(program)
    u = np.random.default_rng(0).normal(size=f(X.copy()).shape)
    eager, points = tl.value_and_grad(lambda x: u @ f(x)), np.stack([X, X * 1.02 + 0.01])
    expected = [np.append(*eager(x)) for x in points]
    graph = tl.function(eager).trace(X)
    _assert_near([np.append(*graph(x)) for x in points], expected, tolerance, "traced")
    _assert_near(np.column_stack(tl.vmap(eager)(points)), expected, tolerance, "under vmap")
