"""The gradient of a long simulation with checkpoints, beside the plain tape of a Python loop.

python benchmarks/checkpoints.py [steps] [checkpoints]
"""

import statistics
import sys
import tracemalloc

import numpy as np
from timing import check_equal, race

import tapelib as tl


def jobs(size, steps, checkpoints):
    def simulate(x, rate, run):
        return np.sum(run(lambda x, _: (x + 0.001 * np.sin(rate * x), None), x) ** 2)

    def python_loop(step, x):
        for _ in range(steps):
            x, _ = step(x, None)
        return x

    def scan(step, x):
        return tl.scan(step, x, length=steps, checkpoints=checkpoints)[0]

    gradient, x = tl.grad(simulate, (0, 1)), np.linspace(0.1, 1, size)
    return {
        "tape": lambda: gradient(x, 0.3, python_loop),
        "checkpoints": lambda: gradient(x, 0.3, scan),
    }


def result_and_peak(job):
    tracemalloc.start()
    try:
        return job(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def main(steps=10_000, checkpoints=30):
    print(f"{steps} steps, {checkpoints} checkpoints, relative to the plain tape")
    for size in (10, 1000):
        pair = jobs(size, steps, checkpoints)
        times = race(pair, rounds=3)
        runs = {name: result_and_peak(job) for name, job in pair.items()}
        check_equal({name: result for name, (result, _) in runs.items()})
        time = statistics.median(np.divide(times["checkpoints"], times["tape"]))
        memory = runs["checkpoints"][1] / runs["tape"][1]
        print(f"{size:>6} elements: {memory:.2%} of the memory, {time:.2f} times the time")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
