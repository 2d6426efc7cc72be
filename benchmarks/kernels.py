"""Numerical kernels in plain NumPy, with Python's own loops and branches.

Each takes one array to differentiate by, and perhaps others, and gives a number. `PROBLEMS` has for
each a function from a size to its arguments, and the size that is timed.
"""

import math

import numpy as np


def lu_by_elements(a):
    a, n = a.copy(), len(a)
    for k in range(n):
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            for j in range(k + 1, n):
                a[i, j] -= a[i, k] * a[k, j]
    return np.sum(a * a)


def lu_by_slices(a):
    a, n = a.copy(), len(a)
    for i in range(n):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[:j, j]) / a[j, j]
        for j in range(i, n):
            a[i, j] -= a[i, :i] @ a[:i, j]
    return np.sum(a * a)


def cholesky_by_elements(a):
    n = len(a)
    low = np.zeros((n, n))
    for i in range(n):
        for j in range(i + 1):
            rest = a[i, j]
            for k in range(j):
                rest -= low[i, k] * low[j, k]
            if i == j:
                low[i, j] = math.sqrt(rest)
            else:
                low[i, j] = rest / low[j, j]
    return np.sum(low)


def cholesky_by_slices(a):
    a, n = a.copy(), len(a)
    for i in range(n):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[j, :j])) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))
    return np.sum(a)


def gram_schmidt_by_elements(a):
    q, (m, n) = a.copy(), a.shape
    for k in range(n):
        for j in range(k):
            overlap = 0.0
            for i in range(m):
                overlap += q[i, j] * q[i, k]
            for i in range(m):
                q[i, k] -= overlap * q[i, j]
        square = 0.0
        for i in range(m):
            square += q[i, k] ** 2
        for i in range(m):
            q[i, k] /= math.sqrt(square)
    return np.sum(q * a)


def gram_schmidt_by_slices(a):
    q, n = a.copy(), a.shape[1]
    for k in range(n):
        q[:, k] /= np.sqrt(np.sum(q[:, k] ** 2))
        for j in range(k + 1, n):
            q[:, j] -= np.sum(q[:, k] * q[:, j]) * q[:, k]
    return np.sum(q * a)


def gauss_seidel(source):
    n = len(source)
    u = np.zeros((n, n))
    for _ in range(20):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                u[i, j] = 0.25 * (
                    u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] + source[i, j]
                )
    return np.sum(u * u)


def tridiagonal(bands):
    lower, diagonal, upper, right = bands[0], bands[1].copy(), bands[2], bands[3].copy()
    n = len(diagonal)
    for i in range(1, n):
        factor = lower[i] / diagonal[i - 1]
        diagonal[i] -= factor * upper[i - 1]
        right[i] -= factor * right[i - 1]
    x = np.zeros(n)
    x[-1] = right[-1] / diagonal[-1]
    for i in range(n - 2, -1, -1):
        x[i] = (right[i] - upper[i] * x[i + 1]) / diagonal[i]
    return np.sum(x * x)


def levinson_durbin(r):
    y = np.zeros(len(r))
    y[0] = alpha = -r[0]
    beta = 1.0
    for k in range(1, len(r)):
        beta *= 1 - alpha * alpha
        alpha = -(r[k] + np.sum(r[:k][::-1] * y[:k])) / beta
        y[:k] = y[:k] + alpha * y[:k][::-1]
        y[k] = alpha
    return np.sum(y * y)


def csr_product(values, pointers, columns, x):
    y = np.zeros(len(x))
    for i in range(len(x)):
        start, stop = pointers[i], pointers[i + 1]
        y[i] = np.sum(values[start:stop] * x[columns[start:stop]])
    return np.sum(y * y)


def burgers_by_elements(u):
    u, new = u.copy(), u.copy()
    for _ in range(200):
        for i in range(1, len(u) - 1):
            new[i] = u[i] - 0.1 * u[i] * (u[i] - u[i - 1]) + 0.2 * (u[i + 1] - 2 * u[i] + u[i - 1])
        u, new = new, u
    return np.sum(u * u)


def heat_by_slices(conductivity):
    u = np.zeros(conductivity.shape)
    u[0] = 1.0
    for _ in range(100):
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        u[1:-1, 1:-1] += 0.2 * conductivity[1:-1, 1:-1] * laplacian
    return np.sum(u * u)


def flow_to_convergence(force):
    """The speed of a fluid in a duct, whose viscosity falls with the speed."""
    u, change = np.zeros(force.shape), 1.0
    while change > 1e-4:
        old = u.copy()
        neighbours = old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]
        u[1:-1, 1:-1] = 0.25 * neighbours + 1e-3 * force[1:-1, 1:-1] * (1 + 0.1 * old[1:-1, 1:-1])
        change = np.sum(np.abs(u - old)) / np.sum(np.abs(u))
    return np.sum(u * u)


def bodies_with_masks(start):
    x, y, u, v = start[0].copy(), start[1].copy(), start[2].copy(), start[3].copy()
    for _ in range(20):
        dx, dy = x.reshape(1, -1) - x.reshape(-1, 1), y.reshape(1, -1) - y.reshape(-1, 1)
        pull = (dx**2 + dy**2).ravel()
        apart = pull > 0
        pull[apart] = (pull[apart] + 0.01) ** -1.5
        u += 1e-4 * np.sum(dx * pull.reshape(dx.shape), axis=1)
        v += 1e-4 * np.sum(dy * pull.reshape(dx.shape), axis=1)
        x += 1e-2 * u
        y += 1e-2 * v
    return np.sum(u * u + v * v)


def adaptive_integrator(parameters, end):
    """Van der Pol's oscillator by Heun's method, with Euler's for an estimate of the error."""
    mu, x, v = parameters[0], parameters[1], parameters[2]
    t, h = 0.0, 1e-3
    while t < end:
        h = min(h, end - t)
        a = mu * (1 - x * x) * v - x
        x1, v1 = x + h * v, v + h * a
        a1 = mu * (1 - x1 * x1) * v1 - x1
        error = 0.5 * h * max(abs(v1 - v), abs(a1 - a))
        if error < 1e-6:
            t, x, v = t + h, x + 0.5 * h * (v + v1), v + 0.5 * h * (a + a1)
        h *= 0.7 if error > 8e-7 else 1.1
    return x * x + v * v


def time_warping(a, b):
    n = len(a)
    cost = np.full((n + 1, n + 1), 1e30)
    cost[0, 0] = 0.0
    for i in range(1, n + 1):
        for j in range(1, n + 1):
            best = min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
            cost[i, j] = (a[i - 1] - b[j - 1]) ** 2 + best
    return cost[n, n]


def pair_energy_with_cutoff(x):
    energy = 0.0
    for i in range(len(x)):
        for j in range(i):
            square = (x[i, 0] - x[j, 0]) ** 2 + (x[i, 1] - x[j, 1]) ** 2 + (x[i, 2] - x[j, 2]) ** 2
            if square > 4.0:
                continue
            energy += math.exp(-square) / (1 + square)
    return energy


def _random(*shape):
    return np.random.default_rng(0).uniform(0.5, 1.5, shape)


def _definite(n):
    return (_random(n, n) @ _random(n, n).T / n + np.eye(n),)


def _sparse(n):
    random = np.random.default_rng(0)
    pointers = np.r_[0, np.cumsum(random.integers(5, 30, n))]
    return _random(pointers[-1]), pointers, random.integers(n, size=pointers[-1]), _random(n)


PROBLEMS = {
    lu_by_elements: (_definite, 150),
    lu_by_slices: (_definite, 150),
    cholesky_by_elements: (_definite, 200),
    cholesky_by_slices: (_definite, 200),
    gram_schmidt_by_elements: (lambda n: (_random(n + 20, n),), 100),
    gram_schmidt_by_slices: (lambda n: (_random(n + 20, n),), 100),
    gauss_seidel: (lambda n: (_random(n, n),), 150),
    tridiagonal: (lambda n: (_random(4, n) + np.c_[[0, 4, 0, 0]],), 100_000),
    levinson_durbin: (lambda n: (0.5 / np.arange(1, n + 1) ** 1.5,), 1500),
    csr_product: (_sparse, 20_000),
    burgers_by_elements: (lambda n: (_random(n),), 2000),
    heat_by_slices: (lambda n: (_random(n, n) - 0.4,), 120),
    flow_to_convergence: (lambda n: (_random(n, n),), 40),
    bodies_with_masks: (lambda n: (_random(4, n),), 150),
    adaptive_integrator: (lambda end: (np.array([1.5, 2.0, 0.0]), float(end)), 100),
    time_warping: (lambda n: (_random(n), np.sin(np.arange(n))), 600),
    pair_energy_with_cutoff: (lambda n: (6 * _random(n, 3),), 1000),
}
