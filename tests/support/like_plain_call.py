"""Holding a function under each transform to its plain call, and to finite differences of that."""

import numpy as np

import tapelib as tl
from tests.support.numerical import assert_close, directional_derivative


def check_eagerly(f, x):
    x = np.array(x, float)
    direction = np.random.default_rng(0).uniform(0.5, 1, x.shape)
    expected, [slope] = f(x.copy()), directional_derivative(f, [x], [direction], 1e-4)
    value, tangent = tl.jvp(f, (x,), (direction,))
    assert_close(value, expected)
    assert_close(tangent, slope, 1e-7)
    weights = np.random.default_rng(1).normal(size=np.shape(expected)) * np.ones_like(slope)
    for cotangent in [weights, 1j * weights] if np.iscomplexobj(slope) else [weights]:
        [gradient] = tl.vjp(f, x)[1](cotangent)
        assert_close(np.sum(gradient * direction), np.vdot(cotangent, slope).real, 1e-7)


def check_hidden(f, x):
    """Under vmap and tl.function, where a second point shows that nothing was taken as fixed."""
    points = np.array([x, np.multiply(x, 1.01)], float)
    expected = [f(point.copy()) for point in points]
    assert_close(tl.vmap(f)(points), expected)
    traced = tl.function(f)
    assert_close([traced(point.copy()) for point in points], expected)

    def total(x):
        y = f(x)
        return np.sum(np.real(y) + 2 * np.imag(y))

    direction = np.random.default_rng(0).uniform(0.5, 1, points[1].shape)
    [slope] = directional_derivative(total, [points[1]], [direction], 1e-4)
    for gradient in (tl.function(tl.grad(total)), tl.grad(tl.function(total))):
        gradient(points[0])
        assert_close(np.sum(gradient(points[1]) * direction), slope, 1e-7)
    assert_close(np.sum(tl.vmap(tl.grad(total))(points)[1] * direction), slope, 1e-7)
