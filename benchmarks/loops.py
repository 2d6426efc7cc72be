"""Value and gradient of `kernels.py`, compiled untouched, beside the value alone.

The value is by the faster of Numba and NumPy. `jax.jit` gets the forms in `kernels_for_jax.py`.

Usage: python benchmarks/loops.py [--rounds N] [--no-jax] [kernel ...]
"""

import argparse
import statistics
import warnings

import numba
import numpy as np
from kernels import PROBLEMS
from timing import check_equal, race, seconds

import tapelib as tl


def check_gradient(f, arguments, gradient):
    """Against a central difference, unless a count of steps changes within it."""
    x, *rest = arguments
    direction = np.random.default_rng(1).normal(size=x.shape) * np.abs(x)
    slope = (f(x + 1e-8 * direction, *rest) - f(x - 1e-8 * direction, *rest)) / 2e-8
    np.testing.assert_allclose(np.sum(gradient * direction), slope, 1e-3, err_msg=f.__name__)


def measure(f, arguments, rounds, for_jax):
    by_numba, ours = numba.njit(f), tl.function(tl.value_and_grad(f), jit_compile=True)
    compiling = seconds(lambda: ours(*arguments))
    value, gradient = ours(*arguments)
    check_equal({"Numba": [by_numba(*arguments)], "tapelib": [value]})
    check_gradient(by_numba, arguments, gradient)
    jobs = {"Numba": lambda: by_numba(*arguments), "tapelib": lambda: ours(*arguments)}
    # Most are a hundred times slower in Python, where one call says enough.
    if seconds(lambda: f(*arguments)) < 3 * seconds(jobs["Numba"]):
        jobs["NumPy"] = lambda: f(*arguments)
    if for_jax is not None:
        jobs["JAX"] = for_jax(*arguments)
        check_equal({"tapelib": [value, gradient], "JAX": jobs["JAX"]()})
    times = race(jobs, rounds)
    alone = min((times[name] for name in ("Numba", "NumPy") if name in times), key=np.median)
    cost = np.median(np.divide(times["tapelib"], alone))
    lead = np.median(np.divide(times["JAX"], times["tapelib"])) if for_jax else np.nan
    return compiling, np.median(alone), np.median(times["tapelib"]), cost, lead


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the kernels to run; all by default")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-jax", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", numba.NumbaPerformanceWarning)
    forms = {} if options.no_jax else __import__("kernels_for_jax").FORMS
    tl.function(np.sin, jit_compile=True)(0.0)  # LLVM's start is no kernel's.
    print("| Kernel | compiling, s | value alone, ms | with gradient, ms | cost | lead over JAX |")
    print("|---|--:|--:|--:|--:|--:|")
    rows = []
    for f, (arguments, size) in PROBLEMS.items():
        if f.__name__ in options.names or not options.names:
            rows.append(measure(f, arguments(size), options.rounds, forms.get(f.__name__)))
            compiling, alone, both, cost, lead = rows[-1]
            cells = f"{compiling:.1f} | {1e3 * alone:.3g} | {1e3 * both:.3g} | {cost:.1f}×"
            print(f"| {f.__name__} | {cells} | {lead:.1f}× |", flush=True)
    cost, lead = (statistics.geometric_mean(row[n] for row in rows) for n in (3, 4))
    print(f"| geometric mean | | | | **{cost:.1f}×** | **{lead:.1f}×** |")


if __name__ == "__main__":
    main()
