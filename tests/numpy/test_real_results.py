"""Functions that give a real result if the imaginary part is zero must not drop its derivative."""

import numpy as np
import pytest

import tapelib as tl
from tests.support.like_numpy import assert_jacobian, assert_like_numpy
from tests.support.numerical import assert_close, numerical_gradient

HERMITIAN = np.array([[2, 1 - 0.3j], [1 + 0.3j, -1]])

PASSING_THROUGH = {
    "imaginary part": lambda x: np.imag(np.real_if_close(np.exp(2j * x))),
    "rotated": lambda x: np.real((1 + 3j) * np.real_if_close(np.exp(1j * (x + np.pi)))),
    "modulus": lambda x: abs(np.real_if_close(1 + x + 1j * np.sin(x))),
    "only to second order": lambda x: np.angle(np.real_if_close(np.exp(1j * x**2))),
    "one of two conjugate roots": lambda x: np.imag(np.poly(np.stack([1 + 2j + x, 1 - 2j]))[2]),
    "matrix": lambda x: np.imag(np.poly(np.diag([1.0, 3]) + 1j * x * np.ones((2, 2)))[2]),
    "root at zero": lambda x: np.imag(np.roots(np.stack([2, 1j * x]))[0]),
}


def energy(x):
    state = np.exp(1j * x * np.arange(2)) * np.cos(x + np.arange(2))
    return np.real_if_close(np.vdot(state, HERMITIAN @ state))


ALWAYS_REAL = {
    "expectation": energy,
    "at rest": lambda x: np.real_if_close(np.exp(1j * (x + 0.7)) * np.exp(-1j * (x + 0.7))),
    "filter": lambda x: np.real_if_close(
        np.fft.ifft(np.fft.fft(np.exp(x + np.arange(3))) ** 2), 1e4
    )[1],
    "conjugate roots": lambda x: np.poly(np.stack([x + 1j * np.exp(x), x - 1j * np.exp(x)]))[2],
    "matrix": lambda x: np.poly(np.diag([1 + 0j, 3]) + x)[2],
    "inside a wide band": lambda x: np.real_if_close(np.exp(x + 1j * x), 0.5),
}


@pytest.mark.parametrize(
    "f", [*PASSING_THROUGH.values(), *ALWAYS_REAL.values()], ids=[*PASSING_THROUGH, *ALWAYS_REAL]
)
def test_derivatives_are_those_of_the_neighbourhood(f):
    def nearby(x):
        return np.real(f(x))

    assert_jacobian(f, 0, numerical_gradient(nearby, 0), 1e-8)
    assert_close(tl.vmap(tl.grad(f))(np.zeros(2)), [numerical_gradient(nearby, 0)] * 2, 1e-8)
    curvature = numerical_gradient(lambda x: numerical_gradient(nearby, x), 0)
    for inner in ("forward", "reverse"):
        assert_jacobian(tl.jacobian(f, mode=inner), 0, curvature, 1e-6)


@pytest.mark.parametrize("f", ALWAYS_REAL.values(), ids=ALWAYS_REAL)
def test_what_is_always_real_gets_numpys_dtype(f):
    assert_like_numpy(f, 0.0)


@pytest.mark.parametrize(
    "f",
    [
        *ALWAYS_REAL.values(),
        PASSING_THROUGH["rotated"],
        PASSING_THROUGH["one of two conjugate roots"],
    ],
)
def test_a_traced_gradient_is_the_eager_one(f):
    assert_close(tl.function(tl.grad(f))(np.zeros(())), tl.grad(f)(0.0))


def test_a_constant_gets_numpys_dtype():
    assert np.real_if_close(np.exp(1j * tl.constant(0.0))).dtype == float
    assert np.roots(tl.constant([1 + 0j, 0])).dtype == np.roots([1 + 0j, 0]).dtype


def test_a_loop_over_real_states_walks_back_once():
    calls = []
    counted = tl.custom_gradient(lambda x: (x, lambda g: calls.append(None) or g))

    def diffused(x):
        for _ in range(5):
            x = np.real_if_close(np.fft.ifft(np.fft.fft(counted(x)) * [1, 0.5, 0.5]))
        return np.sum(x)

    assert_close(tl.grad(diffused)(np.array([0.1, 0.2, 0.4])), np.ones(3))
    assert len(calls) == 5
