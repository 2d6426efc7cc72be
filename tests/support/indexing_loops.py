"""Loops whose steps touch one element of a large array. Each takes about `len(x)` steps."""

import math

import numpy as np

import tapelib as tl


def read_in_a_scan(x):
    return tl.scan(lambda total, i: (total + np.sin(x[i]), None), 0.0, np.arange(len(x)))[0]


def write_in_a_while_loop(x):
    def step(state):
        i, y = state
        y[i] += 0.5 * np.sin(y[i - 1])
        return i + 1, y

    return np.sum(tl.while_loop(lambda state: state[0] < len(x), step, (1, x))[1])


def triangular_nest(x):
    n = math.isqrt(len(x))

    def row(a, i):
        def step(state):
            j, a = state
            a[i, j] -= 0.01 * np.sin(a[j, j] * a[i, j - 1])
            return j + 1, a

        return tl.while_loop(lambda state: state[0] < i, step, (1, a))[1], None

    return np.sum(tl.scan(row, x[: n * n].reshape(n, n), np.arange(n))[0])


def write_under_a_cond(x):
    def step(y, i):
        def change(y):
            y[i] = np.sin(y[i] * y[i - 1])
            return y

        return tl.cond(y[i] > 0.3, change, lambda y: y, y), None

    return np.sum(tl.scan(step, x, np.arange(1, len(x)))[0])


def in_plain_python(x):
    y = x.copy()
    for i in range(1, len(x)):
        if y[i] > 0.3:
            y[i] = np.sqrt(y[i]) / (1 + y[i - 1] ** 2)
            y[i - 1] += np.sum(y[max(i - 3, 0) : i]) * x[i] / 9
    return np.sum(y)


LOOPS = [
    read_in_a_scan,
    write_in_a_while_loop,
    triangular_nest,
    write_under_a_cond,
    in_plain_python,
]
