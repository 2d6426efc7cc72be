"""What sparse Jacobians and Hessians cost, against a gradient of the same function.

Usage: python benchmarks/sparse.py
"""

import statistics
import time
import tracemalloc
from unittest import mock

import numpy as np
from timing import race

import tapelib as tl
from tapelib.transforms.sparse import derivatives


def tridiagonal(u):
    padded = np.pad(u, 1)
    return padded[:-2] - 2 * u + padded[2:] + np.exp(u)


def five_point(u):
    p = np.pad(u, 1)
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u + np.exp(u)


def arrowhead(x):
    return np.concatenate([np.sum(x**2, keepdims=True), x[0] * np.sin(x[1:])])


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


LINES, GRIDS = [(10_000,), (100_000,)], [(100, 100), (316, 316)]
PROBLEMS = [
    (tridiagonal, tl.sparse_jacobian, LINES),
    (five_point, tl.sparse_jacobian, GRIDS),
    (arrowhead, tl.sparse_jacobian, LINES),
    (rosenbrock, tl.sparse_hessian, LINES),
]


def colours_and_peak(derivative, x):
    """The colours that a first call uses, and the most bytes that it has allocated at one time."""
    with mock.patch.object(derivatives, "colourings", wraps=derivatives.colourings) as spy:
        tracemalloc.start()
        derivative(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return sum(part.passes for part in derivatives.colourings(*spy.call_args.args)), peak


def first_call(derivative, x):
    start = time.perf_counter()
    derivative(x)
    return time.perf_counter() - start


def measure(f, transform, shape):
    x, v = np.random.default_rng(0).uniform(0, 1, (2, *shape))
    derivative, gradient = transform(f), tl.grad(lambda x: np.sum(f(x)))
    product = tl.jvp(f if transform is tl.sparse_jacobian else gradient, (x,), (v,))[1]
    np.testing.assert_allclose(derivative(x) @ v.ravel(), product.ravel(), atol=1e-9)
    first = statistics.median(first_call(transform(f), x) for _ in range(3))
    times = race({"repeat": lambda: derivative(x), "gradient": lambda: gradient(x)}, rounds=5)
    repeat, unit = map(statistics.median, times.values())
    return x.size, *colours_and_peak(transform(f), x), first, repeat, unit


def main():
    print("| Function | n | Colours | Peak MB | First call, s | Repeat call, ms | In gradients |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    growth = []
    for f, transform, shapes in PROBLEMS:
        rows = [measure(f, transform, shape) for shape in shapes]
        for n, colours, peak, first, repeat, unit in rows:
            print(
                f"| {f.__name__} | {n:,} | {colours} | {peak / 1e6:.0f} | {first:.2f} "
                f"| {repeat * 1e3:.1f} | {repeat / unit:.1f} |"
            )
        n, _, _, first, repeat, _ = np.divide(rows[1], rows[0])
        growth.append(f"{f.__name__}, {n:.0f}× the size: first {first:.1f}×, repeat {repeat:.1f}×")
    print("", *growth, sep="\n")


if __name__ == "__main__":
    main()
