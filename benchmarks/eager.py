"""Eager value-and-gradient and JVP, beside PyTorch and autograd, in one run.

Usage: python benchmarks/eager.py [--rounds N] [workload ...]
"""

import argparse
import statistics

import autograd
import autograd.numpy
import numpy as np
import torch
from timing import check_equal, race
from workloads import LARGE, SMALL

import tapelib as tl


def gradient_jobs(workload):
    """For each library, a function that returns the value followed by the gradients."""
    ours, arguments = workload(np, tl.constant)
    positions = tuple(range(len(arguments))) if len(arguments) > 1 else 0
    ours = tl.value_and_grad(ours, positions)
    theirs = autograd.value_and_grad(workload(autograd.numpy, lambda x: x)[0], positions)
    torch_function = workload(torch, torch.tensor)[0]
    leaves = [torch.tensor(argument, requires_grad=True) for argument in arguments]

    def flat(value, gradients):
        return (value, *gradients) if positions else (value, gradients)

    def with_torch():
        value = torch_function(*leaves)
        return value.detach(), *torch.autograd.grad(value, leaves)

    return {
        "tapelib": lambda: flat(*ours(*arguments)),
        "PyTorch": with_torch,
        "autograd": lambda: flat(*theirs(*arguments)),
    }


def jvp_jobs(workload):
    ours, arguments = workload(np, tl.constant)
    tangents = tuple(np.cos(argument) for argument in arguments)
    torch_function = workload(torch, torch.tensor)[0]
    torch_inputs = [tuple(map(torch.tensor, arrays)) for arrays in (arguments, tangents)]
    return {
        "tapelib": lambda: tl.jvp(ours, arguments, tangents),
        "PyTorch": lambda: torch.func.jvp(torch_function, *torch_inputs),
    }


def compare(title, workloads, jobs_for, rounds):
    if not workloads:
        return
    rows = {}
    for workload in workloads:
        jobs = jobs_for(workload)
        check_equal({name: job() for name, job in jobs.items()})
        plain, arguments = workload(np, lambda x: x)
        times = race({"NumPy value": lambda f=plain, args=arguments: f(*args), **jobs}, rounds)
        # Ratios within a round, since the speed of a shared machine drifts between rounds.
        ratio = min(
            np.median(np.divide(times[name], times["tapelib"]))
            for name in jobs
            if name != "tapelib"
        )
        rows[workload.__name__] = {name: np.median(found) for name, found in times.items()}, ratio

    print(f"\n| {title} | " + " | ".join(f"{name}, ms" for name in times) + " | speed-up |")
    print("|---" + "|--:" * (len(times) + 1) + "|")
    for name, (times, ratio) in rows.items():
        cells = " | ".join(f"{1000 * seconds:.3g}" for seconds in times.values())
        print(f"| {name} | {cells} | {ratio:.2f}× |")
    mean = statistics.geometric_mean(ratio for _, ratio in rows.values())
    print("| geometric mean" + " |" * len(times) + f" | **{mean:.2f}×** |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the workloads to run; all by default")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    small, large = (
        [workload for workload in group if workload.__name__ in options.names or not options.names]
        for group in (SMALL, LARGE)
    )
    print(f"NumPy {np.__version__}, PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    compare("Value and gradient, small", small, gradient_jobs, options.rounds)
    compare("Value and gradient, large", large, gradient_jobs, options.rounds)
    compare("JVP, small", small, jvp_jobs, options.rounds)


if __name__ == "__main__":
    main()
