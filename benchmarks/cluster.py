"""`data_parallel` on single-threaded Dask workers: the gain from a second one, and a step's cost.

Usage: python benchmarks/cluster.py [--rounds N] [--rows N]
"""

import argparse
import time

import numpy as np
from distributed import Client
from parallel import mixture
from timing import check_equal, race

import tapelib as tl
from tapelib import runtime

PARAMS, STEPS = np.array([0.1, 0.2, 0.7]), 50


def step_on(devices, f, data):
    step = tl.value_and_grad(runtime.data_parallel(f, devices))
    return lambda: step(PARAMS, data)


def gain(devices, options):
    data = tl.constant(np.random.default_rng(0).normal(size=options.rows))
    print("| f | one worker, ms | two workers, ms | two against one |\n|---|--:|--:|--:|")
    for title, f in (("as written", mixture), ("tl.function", tl.function(mixture))):
        jobs = {count: step_on(devices[:count], f, data) for count in (1, 2)}
        check_equal({"local": tl.value_and_grad(mixture)(PARAMS, data), 1: jobs[1](), 2: jobs[2]()})
        one, two = race(jobs, options.rounds).values()
        cells = f"{1000 * np.median(one):.0f} | {1000 * np.median(two):.0f}"
        print(f"| {title} | {cells} | {np.median(np.divide(one, two)):.2f}× |")


def overhead(devices):
    """With next to no data. This process holds both the client and the scheduler."""
    print("\n| Workers | tasks per worker | a step, ms | CPU time of client and scheduler, ms |")
    print("|--:|--:|--:|--:|")
    f, data = tl.function(mixture), tl.constant(np.linspace(-1, 1, 64))
    for count in (1, 2, 4):
        step = step_on(devices[:count], f, data)
        step()
        tasks, began, used = (
            runtime.Reader("/tapelib/remote_tasks"),
            time.time(),
            time.process_time(),
        )
        for _ in range(STEPS):
            step()
        wall, cpu = (1000 * t / STEPS for t in (time.time() - began, time.process_time() - used))
        each = sum(map(tasks.read, devices)) / STEPS / count
        print(f"| {count} | {each:g} | {wall:.0f} | {cpu:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--rows", type=int, default=20_000_000)
    options = parser.parse_args()
    place = {"host": "127.0.0.1", "dashboard_address": None}
    with Client(n_workers=2, threads_per_worker=1, memory_limit=0, **place) as client:
        gain(runtime.connect(client), options)
    with Client(n_workers=4, threads_per_worker=1, **place) as client:
        overhead(runtime.connect(client))


if __name__ == "__main__":
    main()
