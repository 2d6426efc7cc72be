"""Fit the Lotka–Volterra model to twenty years of hare and lynx pelts.

    hare' = (α − β·lynx)·hare        lynx' = (δ·hare − γ)·lynx

The simulation is SciPy's `solve_ivp`. tapelib supplies the gradient for the optimiser, and the
Hessian for the standard errors.

Usage: python examples/predator_prey.py [plot.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp
from scipy.optimize import minimize

import tapelib as tl

# Pelts traded by the Hudson's Bay Company, in thousands.
YEARS = np.arange(1900, 1921)
HARE = [30.0, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22.0, 25.4, 27.1,
        40.3, 57.0, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7]  # fmt: skip
LYNX = [4.0, 6.1, 9.8, 35.2, 59.4, 41.7, 19.0, 13.0, 8.3, 9.1, 7.4,
        8.0, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6]  # fmt: skip
PELTS = np.column_stack([HARE, LYNX])

NAMES = ["alpha", "beta", "gamma", "delta", "hare in 1900", "lynx in 1900"]
FIRST_GUESS = np.array([0.5, 0.025, 0.8, 0.025, 30.0, 4.0])


def rate(t, state, alpha, beta, gamma, delta):
    hare, lynx = state
    return [(alpha - beta * lynx) * hare, (delta * hare - gamma) * lynx]


def simulate(parameters, times):
    span, start, args = (YEARS[0], YEARS[-1]), parameters[4:], tuple(parameters[:4])
    return solve_ivp(rate, span, start, "DOP853", times, args=args, rtol=1e-10, atol=1e-10).y.T


def sum_of_squares(parameters):
    return np.sum((np.log(simulate(parameters, YEARS)) - np.log(PELTS)) ** 2)


def fit():
    """The estimates, their standard errors, and the sum of squares."""
    # Searching over logarithms keeps every parameter positive, and all of them on one scale.
    objective = tl.value_and_grad(lambda logs: sum_of_squares(np.exp(logs)))
    result = minimize(objective, np.log(FIRST_GUESS), jac=True, method="L-BFGS-B", tol=1e-10)
    estimates = np.exp(result.x)

    variance = result.fun / (PELTS.size - len(estimates))
    covariance = 2 * variance * np.linalg.inv(tl.hessian(sum_of_squares)(estimates))
    return estimates, np.sqrt(np.diag(covariance)), result.fun


def plot(estimates, path):
    times = np.linspace(YEARS[0], YEARS[-1], 200)
    curves = simulate(estimates, times)
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, counts, curve in zip(["hare", "lynx"], PELTS.T, curves.T, strict=True):
        [line] = axes.plot(times, curve, label=f"{name}, fitted")
        axes.plot(YEARS, counts, "o", color=line.get_color(), label=f"{name}, counted")
    axes.set(xlabel="year", ylabel="pelts (thousands)", xticks=YEARS[::5], ylim=(0, 95))
    axes.legend(ncols=4, loc="upper center")
    figure.savefig(path, dpi=120)


def main(path="predator_prey.png"):
    estimates, errors, misfit = fit()
    for name, estimate, error in zip(NAMES, estimates, errors, strict=True):
        print(f"{name:<13}{estimate:>#8.3g} ± {error:#.2g}")
    print(f"sum of squares {misfit:.3f}")
    plot(estimates, path)
    print(f"plot saved to {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
