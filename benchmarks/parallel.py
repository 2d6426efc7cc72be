"""`data_parallel` on two CPU devices against one, on a large elementwise likelihood.

Usage: python benchmarks/parallel.py [--rounds N] [--rows N]
"""

import argparse
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from timing import check_equal, race

import tapelib as tl
from tapelib import runtime


def mixture(params, x):
    """The negative log-likelihood of a normal and a Cauchy distribution, mixed."""
    centre, log_width, weight = params
    z = (x - centre) * np.exp(-log_width)
    density = weight * np.exp(-0.5 * z**2) / 2.5066 + (1 - weight) / (np.pi * (1 + z**2))
    return np.sum(log_width - np.log(density))


def report(title, times):
    cells = " | ".join(f"{1000 * np.median(found):.0f}" for found in times.values())
    print(f"| {title} | {cells} | {np.median(np.divide(times['one'], times['two'])):.2f}× |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--rows", type=int, default=4_000_000)
    options = parser.parse_args()
    params, x = np.array([0.1, 0.2, 0.7]), np.random.default_rng(0).normal(size=options.rows)
    print("| f | without devices, ms | one device, ms | two devices, ms | two against one |")
    print("|---|--:|--:|--:|--:|")
    with runtime.Context(cpu_devices=2):
        data = tl.constant(x)
        for title, f in (("as written", mixture), ("tl.function", tl.function(mixture))):
            forms = {
                "none": f,
                "one": runtime.data_parallel(f, ["CPU:0"]),
                "two": runtime.data_parallel(f, ["CPU:0", "CPU:1"]),
            }
            jobs = {n: lambda g=g: tl.value_and_grad(g)(params, data) for n, g in forms.items()}
            check_equal({name: job() for name, job in jobs.items()})
            report(title, race(jobs, options.rounds))

    # How much a second core gives on this machine at all.
    with ThreadPoolExecutor(2) as pool:
        value = functools.partial(mixture, params)
        jobs = {
            "none": lambda: value(x),
            "one": lambda: sum(pool.map(value, [x])),
            "two": lambda: sum(pool.map(value, np.array_split(x, 2))),
        }
        report("the value in plain NumPy, on threads", race(jobs, options.rounds))


if __name__ == "__main__":
    main()
