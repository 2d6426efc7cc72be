"""Recover the conductivity inside a plate from temperatures measured at a few points.

The heat equation is stepped in place with slice assignment, as it would be without tapelib, and
nothing in `temperatures` knows about derivatives. One gradient, by all 400 unknowns, costs a few
simulations.

Usage: python examples/heat_inverse.py [plot.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize

import tapelib as tl

SIZE, STEPS, DT = 20, 160, 0.1


def temperatures(conductivity):
    """Heat the west and north edges, and read a grid of sensors every twenty steps."""
    across = DT * (conductivity[:, 1:] + conductivity[:, :-1]) / 2
    down = DT * (conductivity[1:] + conductivity[:-1]) / 2
    u = np.zeros_like(conductivity)
    readings = []
    for step in range(STEPS):
        u[:, 0] = u[0, :] = 1.0
        u[:, -1] = u[-1, :] = -1.0
        eastward = across * (u[:, :-1] - u[:, 1:])
        southward = down * (u[:-1] - u[1:])
        u[:, 1:-1] += eastward[:, :-1] - eastward[:, 1:]
        u[1:-1] += southward[:-1] - southward[1:]
        if step % 20 == 19:
            readings.append(u[1:-1:2, 1:-1:2].copy())
    return np.stack(readings)


def misfit(log_conductivity, measured):
    field = log_conductivity.reshape(SIZE, SIZE)
    roughness = np.sum(np.diff(field, axis=0) ** 2) + np.sum(np.diff(field, axis=1) ** 2)
    return np.sum((temperatures(np.exp(field)) - measured) ** 2) + 1e-3 * roughness


def true_conductivity():
    y, x = np.mgrid[:SIZE, :SIZE]
    insulator = np.exp(-((x - 6) ** 2 + (y - 7) ** 2) / 12)
    conductor = np.exp(-((x - 14) ** 2 + (y - 12) ** 2) / 12)
    return np.exp(0.6 * conductor - 0.9 * insulator)


def recover(measured):
    result = minimize(
        tl.function(tl.value_and_grad(misfit)),
        np.zeros(SIZE * SIZE),
        args=(measured,),
        jac=True,
        method="L-BFGS-B",
        # Above a conductivity of 2.5 the explicit steps would be unstable.
        bounds=[(-2, 0.9)] * SIZE**2,
        options={"maxiter": 40},
    )
    return np.exp(result.x).reshape(SIZE, SIZE)


def main(path="heat_inverse.png"):
    truth = true_conductivity()
    clean = temperatures(truth)
    found = recover(clean + 1e-3 * np.random.default_rng(0).normal(size=clean.shape))
    left = np.linalg.norm(found - truth) / np.linalg.norm(1 - truth)
    print(f"error left, as a share of a uniform guess's: {left:.2f}")

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    for axes, field, title in zip(
        figure.subplots(1, 2), (truth, found), ("true", "recovered"), strict=True
    ):
        image = axes.imshow(field, vmin=truth.min(), vmax=truth.max())
        axes.set_title(title)
    figure.colorbar(image, label="conductivity")
    figure.savefig(path, dpi=120)
    print(f"plot saved to {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
