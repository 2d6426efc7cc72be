import types

import numpy as np
import pytest

import tapelib as tl
import tapelib.numpy
import tapelib.scipy
from tests.support.numerical import assert_close, directional_derivative, numerical_gradient
from tests.support.science_programs import PROGRAMS

each_program = pytest.mark.parametrize(("f", "x"), PROGRAMS, ids=[f.__name__ for f, _ in PROGRAMS])


@each_program
def test_with_stock_imports(f, x):
    """Every expected value comes from the program run on plain arrays."""

    def original(x):
        return f(x.copy())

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


@each_program
def test_with_the_drop_ins_in_code_that_is_not_followed(f, x):
    changed = types.FunctionType(f.__code__, {"np": tapelib.numpy, "scipy": tapelib.scipy})
    source = tl.constant(x)
    with tl.GradientTape() as tape:
        tape.watch(source)
        y = changed(source)
    assert_close(tape.gradient(y, source), numerical_gradient(lambda x: f(x.copy()), x, 1e-5), 1e-7)
