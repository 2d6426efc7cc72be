"""`tl.function(tl.value_and_grad(f))` beside eager tapelib, and how the cost of tracing grows.

Usage: python benchmarks/tracing.py [--rounds N]
"""

import argparse
import statistics

import numpy as np
from timing import check_equal, race, seconds
from workloads import LARGE, SMALL

import tapelib as tl


def compare(title, workloads, rounds):
    print(
        f"\n| {title} | first call, ms | eager, ms | traced, ms | speed-up |\n|---|--:|--:|--:|--:|"
    )
    ratios = []
    for workload in workloads:
        f, arguments = workload(np, tl.constant)
        eager = tl.value_and_grad(f, tuple(range(len(arguments))))
        functions = {"eager": eager, "traced": tl.function(eager)}
        jobs = {name: lambda g=g, args=arguments: g(*args) for name, g in functions.items()}
        first = seconds(jobs["traced"])
        check_equal({name: (job()[0], *job()[1]) for name, job in jobs.items()})
        times = race(jobs, rounds)
        ratios.append(np.median(np.divide(times["eager"], times["traced"])))
        cells = " | ".join(f"{1000 * np.median(t):.3g}" for t in (first, *times.values()))
        print(f"| {workload.__name__} | {cells} | {ratios[-1]:.2f}× |")
    print(f"| geometric mean | | | | **{statistics.geometric_mean(ratios):.2f}×** |")


def chain(x, steps):
    # A loop over a range would be one node.
    for _ in [None] * steps:
        x = x + 0.01 * np.sin(x) * x
    return x


def growth(rounds=5):
    """The first call: tracing, all the passes, and generating the code."""
    x = np.ones(3)

    def first_call(nodes):
        return seconds(lambda: tl.function(chain)(x, nodes // 4))

    pairs = [(first_call(10_000), first_call(100_000)) for _ in range(rounds)]
    small, large = np.median(pairs, axis=0)
    ratio = np.median([large / small for small, large in pairs])
    print(f"\n10,000 nodes take {small:.2f} s and 100,000 take {large:.2f} s: {ratio:.1f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    compare("Small", SMALL, rounds)
    compare("Large", LARGE, rounds)
    growth()


if __name__ == "__main__":
    main()
