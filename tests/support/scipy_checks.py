"""Helpers that the tests of `tapelib.scipy` and of the Array API share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import tapelib as tl
from tests.support.numerical import assert_close, numerical_gradient


def slopes(f, x, order=1):
    """A derivative of an elementwise `f`, on which the two modes have to agree."""
    x = np.asarray(x, float)
    forward = reverse = f
    for _ in range(order):
        reverse = tl.grad(lambda x, f=reverse: np.sum(f(x)))
        forward = _along_ones(forward)
    result = reverse(x)
    np.testing.assert_allclose(forward(x), result, rtol=1e-9, atol=1e-300)
    return result


def _along_ones(f):
    return lambda x: tl.jvp(f, (x,), (np.ones(x.shape),))[1]


def assert_gradient(f, x, expected=None, tolerance=1e-8):
    """Both modes give `expected`, or else what finite differences do."""
    x = np.asarray(x, float)
    expected = numerical_gradient(f, x, 1e-4) if expected is None else expected
    for mode in ("forward", "reverse"):
        assert_close(tl.jacobian(f, mode=mode)(x), expected, tolerance)


def run_python(source, **environment):
    """Run `source` in a fresh interpreter, for what depends on imports and their order."""
    inherited = {name: value for name, value in os.environ.items() if name != "SCIPY_ARRAY_API"}
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        cwd=Path(__file__).parents[2],
        env=inherited | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
