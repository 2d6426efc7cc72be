"""Reference derivatives by finite differences, and other helpers that the tests share."""

import numpy as np

from tapelib.plumbing import nest


def directional_derivative(f, xs, directions, step=1e-3):
    """The derivative of each result of `f(*xs)` along `directions`, to fourth order in `step`."""

    def at(distance):
        moved = [x + distance * v for x, v in zip(xs, directions, strict=True)]
        return [np.asarray(y) * 1.0 for y in nest.leaves(f(*map(np.asarray, moved)))]

    values = zip(at(-2 * step), at(-step), at(step), at(2 * step), strict=True)
    return [(8 * (c - b) - (d - a)) / (12 * step) for a, b, c, d in values]


def numerical_gradient(f, x, step=1e-3):
    x = np.asarray(x, float)
    units = np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([directional_derivative(f, [x], [v], step)[0] for v in units], x.shape)


def random_like(array, random):
    values = random.normal(size=np.shape(array))
    if np.iscomplexobj(array):
        values = values + 1j * random.normal(size=np.shape(array))
    return np.asarray(values, array.dtype)


def inner(us, vs):
    """The real inner product of two lists of arrays."""
    return sum(np.sum(np.real(np.conj(u) * v)) for u, v in zip(us, vs, strict=True))


def assert_close(actual, expected, tolerance=1e-12):
    """Equal in shape, and in value up to rounding."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
