"""What the import costs, and how memory and time grow with the length of a program.

Usage: python benchmarks/scaling.py
"""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc

import numpy as np

import tapelib as tl


def chain(x, ops):
    """Scalar ops, of which three in four save an array for the backward pass."""
    y = x
    for _ in range(ops // 4):
        y = np.sin(y) * x * 0.5 + y
    return y


def recurrence(x):
    y = np.zeros_like(x)
    for i in range(1, len(x)):
        y[i] = np.sin(x[i] * y[i - 1] + 1.0)
    return np.sum(y)


def traced(job):
    """The bytes that `job` leaves allocated, and the most that it had at any time."""
    gc.disable()
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


IMPORTS = """
from time import perf_counter as now
start = now(); import numpy; middle = now(); import tapelib
print(middle - start, now() - middle)
"""


def import_seconds():
    """For NumPy and then tapelib, from bytecode, as pip leaves a package that it installs."""
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", IMPORTS]
        _, *runs = [subprocess.check_output(command, env=settings).split() for _ in range(22)]
    return np.median(np.array(runs, float), axis=0)


def main():
    theirs, ours = import_seconds()
    print(f"import: {1000 * ours:.0f} ms after NumPy's {1000 * theirs:.0f} ms")
    ops = 1_000_000
    left, peak = traced(lambda: tl.grad(chain)(0.5, ops))
    print(f"reverse, {ops:,} ops: {peak / ops:.0f} bytes an op at the peak, {left:,} bytes left")
    for ops in (10_000, 1_000_000):
        _, peak = traced(lambda ops=ops: tl.jvp(lambda x: chain(x, ops), (0.5,), (1.0,)))
        print(f"forward, {ops:,} ops: {peak:,} bytes at the peak")

    gradient = tl.grad(recurrence)
    ratios = [
        seconds(lambda: gradient(np.ones(100_000)))
        / (seconds(lambda: [gradient(np.ones(10_000)) for _ in range(10)]) / 10)
        for _ in range(3)
    ]
    print(f"y[i] = f(x[i], y[i-1]), n = 100,000 over n = 10,000: {statistics.median(ratios):.1f}×")


if __name__ == "__main__":
    main()
