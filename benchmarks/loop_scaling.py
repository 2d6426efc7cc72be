"""What the gradient of a loop that indexes costs beside its value, and how that grows.

Usage: PYTHONPATH=. python benchmarks/loop_scaling.py
"""

import math
import tracemalloc

import numpy as np
from timing import race, seconds

import tapelib as tl
from tests.support.indexing_loops import LOOPS

SIZE = 16_384


def compiled(f):
    return tl.function(f, jit_compile=True)


def peak_bytes(f, x):
    """Of a first call, which has to allocate its workspace and its stack."""
    graph = compiled(f).trace(x)
    graph.report()
    tracemalloc.start()
    graph(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def million_steps(rate):
    x = 0.3
    for i in range(1_000_000):
        x += 1e-6 * math.sin(rate * x + 1e-6 * i)
    return x


def main():
    small, large = (np.random.default_rng(0).uniform(0.1, 1, n) for n in (SIZE, 10 * SIZE))
    print("| Loop | gradient / value | batch of two / one | ten times the size: time | memory |")
    print("|---|--:|--:|--:|--:|")
    for f in LOOPS:
        value, gradient, batched = map(compiled, (f, tl.grad(f), tl.vmap(tl.grad(f))))
        calls = [
            (value, small),
            (gradient, small),
            (batched, np.stack([small] * 2)),
            (gradient, large),
        ]
        times = race({n: lambda g=g, x=x: g(x) for n, (g, x) in enumerate(calls)}, 7)
        ratios = [np.median(np.divide(times[a], times[b])) for a, b in ((1, 0), (2, 1), (3, 1))]
        ratios.append(peak_bytes(tl.grad(f), large) / peak_bytes(tl.grad(f), small))
        print(f"| {f.__name__} | " + " | ".join(f"{ratio:.1f}×" for ratio in ratios) + " |")
    first_call = seconds(lambda: compiled(tl.value_and_grad(million_steps))(0.5))
    print(f"\nA million scalar steps, compiled and run with their gradient: {first_call:.2f} s")


if __name__ == "__main__":
    main()
