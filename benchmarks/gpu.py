"""Value and gradient of the large workloads on GPU:0, eager and traced, beside PyTorch there.

Usage: python benchmarks/gpu.py [--rounds N] [workload ...]
"""

import argparse
import functools
import statistics
import sys

import numpy as np
from timing import check_equal, race
from workloads import LARGE

import tapelib as tl
from tapelib.errors import InvalidValueError


def libraries():
    """CuPy and PyTorch, if both can use a card."""
    try:
        tl.device("GPU:0")
        import cupy
        import torch
    except (ImportError, InvalidValueError) as error:
        sys.exit(f"This benchmark needs a card, and the extras `gpu` and `bench`. {error}")
    if not torch.cuda.is_available():
        sys.exit("CuPy finds a card, but this build of PyTorch does not.")
    return cupy, torch


def on_gpu(array):
    return tl.constant(array).to_device("GPU:0")


def gradient_jobs(workload, torch):
    """For each way, a function that returns the value followed by the gradients, on the card."""
    f, arguments = workload(np, on_gpu)
    eager = tl.value_and_grad(f, tuple(range(len(arguments))))
    placed = list(map(on_gpu, arguments))
    on_cuda = functools.partial(torch.tensor, device="cuda:0")
    torch_function = workload(torch, on_cuda)[0]
    leaves = [on_cuda(argument, requires_grad=True) for argument in arguments]

    def with_tapelib(function):
        with tl.device("GPU:0"):
            value, gradients = function(*placed)
        return value, *gradients

    def with_torch():
        value = torch_function(*leaves)
        return value.detach(), *torch.autograd.grad(value, leaves)

    return {
        "PyTorch": with_torch,
        "eager": functools.partial(with_tapelib, eager),
        "traced": functools.partial(with_tapelib, tl.function(eager)),
    }


def on_host(y):
    return y.numpy() if isinstance(y, tl.Tensor) else y.cpu().numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the workloads to run; all by default")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    workloads = [w for w in LARGE if w.__name__ in options.names or not options.names]
    if not workloads:
        parser.error(f"the workloads are {[workload.__name__ for workload in LARGE]}")
    cupy, torch = libraries()

    def until_done(job):
        job()
        # It waits for all the work on the card, whichever library gave it.
        torch.cuda.synchronize(0)

    print(f"{torch.cuda.get_device_name(0)}, CuPy {cupy.__version__}, PyTorch {torch.__version__}")
    print("\n| Workload | PyTorch, ms | eager, ms | traced, ms | speed-up, eager | traced |")
    print("|---" + "|--:" * 5 + "|")
    speed_ups = []
    for workload in workloads:
        jobs = gradient_jobs(workload, torch)
        check_equal({name: list(map(on_host, job())) for name, job in jobs.items()})
        timed = {name: functools.partial(until_done, job) for name, job in jobs.items()}
        times = race(timed, options.rounds)
        ratios = [np.median(np.divide(times["PyTorch"], times[way])) for way in ("eager", "traced")]
        speed_ups.append(ratios)
        cells = [f"{1000 * np.median(found):.3g}" for found in times.values()]
        print("|", " | ".join([workload.__name__, *cells, *[f"{r:.2f}×" for r in ratios]]), "|")
    means = [statistics.geometric_mean(column) for column in zip(*speed_ups, strict=True)]
    print("| geometric mean | | | |", " | ".join(f"**{mean:.2f}×**" for mean in means), "|")


if __name__ == "__main__":
    main()
