"""Layers of code as other people write it: plain Python, SciPy's solvers, and complex numbers."""

import cmath
import math

import numpy as np
from scipy import integrate, interpolate, linalg, optimize, sparse
from scipy.sparse.linalg import spsolve

import tapelib as tl
from property_tests.support.crossing_layers import LAYERS, Layer, around, is_chosen, of_steps


def followed(g):
    """The lines of a tape's block are not followed by themselves."""
    around(g.__name__, tl.follow(g), g)


class Chain:
    def __init__(self, length):
        self.angles = np.zeros(length)

    def bend(self, amounts, stiffness):
        for i, amount in enumerate(amounts):
            self.angles[i] += math.atan(float(amount)) + 0.2 * stiffness * self.angles[i - 1]

    @property
    def heights(self):
        return np.array([math.sin(angle) for angle in self.angles])


@followed
def classes_and_math(x, w):
    chain = Chain(np.size(x))
    chain.bend(np.asarray(x).ravel(), w)
    return chain.heights.reshape(np.shape(x))


@followed
def loops_and_branches(x, w):
    y = np.array(x).ravel()
    for i in range(len(y)):
        if y[i] < -0.47:
            continue
        while y[i] > 0.53:
            y[i] = y[i] - 0.4 - 0.1 * w * w
        y[i] += 0.1 * y[i - 1] if y[i - 1] > 0.03 or w > 5 else 0.1 * w
    return y.reshape(x.shape)


@followed
def complex_numbers(x, w):
    z = np.fft.fft(np.ravel(x) * cmath.exp(1j * w), 4)
    z[1:] *= np.exp(-0.3j * np.abs(z[:-1] + 9)) / (2 + 1j * z[0].real)
    turn = linalg.expm(0.2j * np.array([[w, z[0]], [z[1], 0]]))
    z = np.sqrt(9 + np.fft.ifft((turn @ z.reshape(2, 2)).ravel()))
    return (z.real + z.imag - 3)[: x.size].reshape(x.shape)


@followed
def sparse_system(x, w):
    flat = np.ravel(x)
    bands = [2 + flat**2, 0.3 * w * np.cos(flat[1:])]
    return spsolve(sparse.diags_array(bands, offsets=[0, 1], format="csr"), 2 * flat).reshape(
        x.shape
    )


@followed
def spline(x, w):
    knots = np.linspace(-1, 1, 4)
    return interpolate.CubicSpline(knots, np.sin(knots + w))(np.tanh(x))


def by_solver(name, solved, exact):
    around(name, tl.follow(solved), exact)


def decayed(x, w):
    found = integrate.solve_ivp(
        lambda t, y: -t * w * w * y**3, (0, 1), np.ravel(x), "DOP853", rtol=1e-11, atol=1e-12
    )
    return found.y[:, -1].reshape(x.shape)


def shifted_by_root(x, w):
    return x + optimize.brentq(
        lambda r: np.sinh(r) - 0.3 * w * np.sin(np.sum(x)), -2, 2, xtol=1e-15
    )


def scaled_by_integral(x, w):
    return x * integrate.quad(lambda t: np.cos(t + np.sum(x)), 0, w)[0]


by_solver("ode", decayed, lambda x, w: x / np.sqrt(1 + w * w * x * x))
by_solver("root", shifted_by_root, lambda x, w: x + np.arcsinh(0.3 * w * np.sin(np.sum(x))))
by_solver("integral", scaled_by_integral, lambda x, w: x * (np.sin(w + x.sum()) - np.sin(x.sum())))


# The function inside is called from Python's own statements.


def python_for(f, x, w):
    total = 0.0
    for scale, weight in [(1.0, 0.25), (0.5, 1.0)]:
        x = f(scale * x, w)
        total = total + weight * x
    return total


def python_if(f, x, w):
    if is_chosen(x):
        return f(x, w)
    return w * x


def python_while(f, x, w):
    left = np.where(is_chosen(x), 2, 1)
    while left > 0:
        x, left = f(np.copy(x), w), left - 1
    return x


def in_statement(statement, meaning, calls):
    run = tl.follow(statement)
    LAYERS[statement.__name__] = Layer(lambda f, x, w, world: run(f, x, w), meaning, calls)


in_statement(python_for, of_steps, 2)
in_statement(python_if, LAYERS["cond"].meaning, 1)
in_statement(python_while, LAYERS["while_loop"].meaning, 2)
