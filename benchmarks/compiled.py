"""`jit_compile=True` beside `jax.jit`, and the cost of a gradient in every library, in one run.

Usage: python benchmarks/compiled.py [--rounds N] [--chart FILE] [workload ...]
"""

import argparse
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from eager import gradient_jobs
from timing import check_equal, race, seconds
from workloads import LARGE, LOOPED, SMALL

import tapelib as tl

jax.config.update("jax_enable_x64", True)
OURS, THEIRS, FLOOR = "tapelib, compiled", "jax.jit", "NumPy value"


def in_form(workload, xp, data, scan):
    def loop(step, state, count, rows=None):
        return scan(lambda state, row: (step(state, row), None), state, rows, count)[0]

    return workload(xp, data, loop) if workload in LOOPED else workload(xp, data)


def compiled_jobs(workload):
    """New functions, which have not been called yet. Each gives the value and the gradients."""
    f, arguments = in_form(workload, np, tl.constant, tl.scan)
    positions = tuple(range(len(arguments)))
    ours = tl.function(tl.value_and_grad(f, positions), jit_compile=True)
    f, _ = in_form(workload, jnp, jnp.asarray, jax.lax.scan)
    theirs, arrays = jax.jit(jax.value_and_grad(f, positions)), tuple(map(jnp.asarray, arguments))

    def with_tapelib():
        value, gradients = ours(*arguments)
        return value, *gradients

    def with_jax():
        value, gradients = theirs(*arrays)
        # The results of one call are ready together, and waiting for each would cost JAX more.
        return value.block_until_ready(), *gradients

    return {OURS: with_tapelib, THEIRS: with_jax}


def first_calls(workload, rounds=3):
    times = [list(map(seconds, compiled_jobs(workload).values())) for _ in range(rounds)]
    return np.median(times, axis=0)


def compare(title, workloads, rounds):
    """Prints the two compilers side by side, and gives every library's cost for each workload."""
    print(f"\n| {title} | tapelib, µs | jax.jit, µs | speed-up | first call, ms | JAX's, ms |")
    print("|---|--:|--:|--:|--:|--:|")
    costs, ratios, starts = {}, [], []
    for workload in workloads:
        first = first_calls(workload)
        jobs = {**compiled_jobs(workload), **gradient_jobs(workload)}
        check_equal({name: job() for name, job in jobs.items()})
        plain, arguments = workload(np, lambda x: x)
        times = race({FLOOR: lambda f=plain, args=arguments: f(*args), **jobs}, rounds)
        ratios.append(np.median(np.divide(times[THEIRS], times[OURS])))
        starts.append(first[1] / first[0])
        costs[workload.__name__] = {n: np.median(np.divide(times[n], times[FLOOR])) for n in jobs}
        ours, theirs = (1e6 * np.median(times[name]) for name in (OURS, THEIRS))
        print(
            f"| {workload.__name__} | {ours:,.0f} | {theirs:,.0f} | {ratios[-1]:.2f}× "
            f"| {1000 * first[0]:.0f} | {1000 * first[1]:.0f} |"
        )
    mean, start = map(statistics.geometric_mean, (ratios, starts))
    print(f"| geometric mean | | | **{mean:.2f}×** | {start:.2f}× as fast | |")
    return costs


def tabulate(costs):
    names = list(next(iter(costs.values())))
    print("\n| Gradient, in NumPy values | " + " | ".join(names) + " |")
    print("|---" + "|--:" * len(names) + "|")
    for workload, row in costs.items():
        print(f"| {workload} | " + " | ".join(f"{row[name]:.3g}" for name in names) + " |")


def draw(costs, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    styles = {
        OURS: ("o", "#0072b2"),
        THEIRS: ("s", "#d55e00"),
        "tapelib": ("D", "#56b4e9"),
        "PyTorch": ("^", "#e69f00"),
        "autograd": ("x", "#555555"),
    }
    for name, (marker, colour) in styles.items():
        label = "tapelib, eager" if name == "tapelib" else name
        axes.plot([row[name] for row in costs.values()], list(costs), marker, c=colour, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Time for value and gradient ÷ NumPy's time for the value alone")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(styles), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tapelib"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the workloads to run; all by default")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--chart", help="an SVG file to write")
    options = parser.parse_args()
    small, large = (
        [workload for workload in group if workload.__name__ in options.names or not options.names]
        for group in (SMALL, LARGE)
    )
    print(f"NumPy {np.__version__}, JAX {jax.__version__}")
    # Loading either compiler is no part of a first call.
    tl.function(np.sin, jit_compile=True)(np.ones(3))
    jax.jit(jnp.sin)(np.ones(3))
    costs = {}
    for title, group in (("Small", small), ("Large", large)):
        costs |= compare(title, group, options.rounds) if group else {}
    tabulate(costs)
    if options.chart:
        draw(costs, options.chart)


if __name__ == "__main__":
    main()
