"""Whole problems under `jit_compile=True` beside `jax.jit`: time and peak memory, in one run.

Usage: python benchmarks/applications.py [--rounds N] [--no-memory] [problem ...]
"""

import argparse
import functools
import multiprocessing
import resource
import statistics
import sys
from types import SimpleNamespace

import numpy as np
from problems import PROBLEMS
from timing import check_equal, race, seconds
from workloads import python_for


def with_tapelib(problem, sizes):
    import scipy.linalg
    import scipy.special

    import tapelib as tl

    def put(array, index, values):
        array[index] = values
        return array

    transforms = ("grad", "value_and_grad", "jvp", "jacobian", "vmap")
    lib = SimpleNamespace(xp=np, loop=python_for, put=put)
    vars(lib).update({name: getattr(tl, name) for name in transforms})
    lib.logsumexp, lib.expm = scipy.special.logsumexp, scipy.linalg.expm
    f, arguments = problem(lib, *sizes)
    return functools.partial(tl.function(f, jit_compile=True), *arguments)


def with_jax(problem, sizes):
    import jax
    import jax.scipy.linalg

    jax.config.update("jax_enable_x64", True)

    def loop(step, state, count, rows=None):
        return jax.lax.scan(lambda state, row: (step(state, row), None), state, rows, count)[0]

    transforms = ("grad", "value_and_grad", "jvp", "jacobian", "vmap")
    lib = SimpleNamespace(xp=jax.numpy, loop=loop, put=lambda x, i, values: x.at[i].set(values))
    vars(lib).update({name: getattr(jax, name) for name in transforms})
    lib.logsumexp, lib.expm = jax.scipy.special.logsumexp, jax.scipy.linalg.expm
    f, arguments = problem(lib, *sizes)
    compiled, arrays = jax.jit(f), tuple(map(jax.numpy.asarray, arguments))

    def run():
        results = compiled(*arrays)
        # They are ready together, and waiting for each would cost JAX more.
        (results[0] if isinstance(results, tuple) else results).block_until_ready()
        return results

    return run


def arrays_in(results):
    if isinstance(results, tuple | list):
        return [array for part in results for array in arrays_in(part)]
    return [results]


def _peak_of_process(library, problem, sizes):
    job = library(problem, sizes)
    for _ in range(3):
        job()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (sys.platform == "darwin" or 1024)


def peak_megabytes(library, problem, sizes):
    """Of a process that does nothing else: it imports, compiles, and makes three calls."""
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(_peak_of_process, (library, problem, sizes)) / 1e6


def compare(problems, rounds, with_memory=True):
    """Prints the table, and gives the speed-up for each row."""
    cases = [(problem, sizes) for problem in problems for sizes in PROBLEMS[problem]]
    libraries = (with_tapelib, with_jax)
    peaks = {
        case: [peak_megabytes(library, *case) if with_memory else np.nan for library in libraries]
        for case in cases
    }
    print("\n| Problem | tapelib, µs | jax.jit, µs | speed-up | first call, ms | peak, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    ratios = {}
    for problem, sizes in cases:
        jobs = {library.__name__: library(problem, sizes) for library in libraries}
        first = [1000 * seconds(job) for job in jobs.values()]
        check_equal({name: arrays_in(job()) for name, job in jobs.items()})
        ours, theirs = race(jobs, rounds).values()
        name = f"{problem.__name__} {'×'.join(map(str, sizes))}"
        ratios[name] = np.median(np.divide(theirs, ours))
        print(
            f"| {name} | {1e6 * np.median(ours):,.0f} | {1e6 * np.median(theirs):,.0f} "
            f"| {ratios[name]:.2f}× | {first[0]:.0f} / {first[1]:.0f} "
            f"| {' / '.join(f'{peak:.0f}' for peak in peaks[problem, sizes])} |",
            flush=True,
        )
    print(f"| geometric mean | | | **{statistics.geometric_mean(ratios.values()):.2f}×** | | |")
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the problems to run; all by default")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--no-memory", action="store_true")
    options = parser.parse_args()
    chosen = [p for p in PROBLEMS if p.__name__ in options.names or not options.names]
    compare(chosen, options.rounds, not options.no_memory)


if __name__ == "__main__":
    main()
