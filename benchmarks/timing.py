"""Timing several implementations of one job against each other."""

import gc
import time

import numpy as np


def check_equal(results):
    """Raise unless all implementations gave the same arrays."""
    (_, reference), *others = results.items()
    for name, result in others:
        for got, wanted in zip(result, reference, strict=True):
            got, wanted = np.asarray(got), np.asarray(wanted)
            tolerance = np.finfo(wanted.dtype).eps ** 0.5 * np.max(np.abs(wanted))
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance, err_msg=name)


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def race(jobs, rounds, duration=0.05):
    """For each job, the time of one call in each round. Within a round the jobs take turns."""
    # The collector stays on, but no library pays for searching all that the others have imported.
    gc.collect()
    gc.freeze()
    times = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            # Each library's idle threads spin for a while, and would slow the next one down.
            time.sleep(0.15)
            job()
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < duration:
                job()
                calls += 1
            times[name].append(elapsed / calls)
    return times
