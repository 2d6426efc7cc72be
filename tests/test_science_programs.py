import numpy as np
import pytest
import scipy

import tapelib as tl
import tapelib.numpy
import tapelib.scipy
from tests.support.numerical import assert_close, directional_derivative, numerical_gradient
from tests.support.science_programs import PROGRAMS


@pytest.mark.parametrize(("program", "x"), PROGRAMS, ids=[f.__name__ for f, _ in PROGRAMS])
def test_with_only_the_imports_changed(program, x):
    """Every expected value comes from the program run on NumPy and SciPy themselves."""

    def original(x):
        return program(np, scipy, x.copy())

    def f(x):
        return program(tapelib.numpy, tapelib.scipy, x)

    v = np.cos(np.arange(len(x)))
    expected = numerical_gradient(original, x, 1e-5)
    value, gradient = tl.value_and_grad(f)(x)
    assert_close(value, original(x))
    assert_close(gradient, expected, 1e-7)
    assert_close(tl.jvp(f, (x,), (v,))[1], expected @ v, 1e-7)

    [curvature] = directional_derivative(
        lambda x: numerical_gradient(original, x, 1e-4), [x], [v], 1e-4
    )
    assert_close(tl.hvp(f)(x, v), curvature, 1e-4)
    assert_close(tl.hessian(f)(x) @ v, curvature, 1e-4)
