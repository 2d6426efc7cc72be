"""Design a one-dimensional potential whose lowest energy levels are the ones we ask for.

The levels are eigenvalues of a finite-difference Hamiltonian. Starting from a harmonic well,
whose levels are evenly spaced, Gauss–Newton steps bend it until they come in close pairs.

Usage: python examples/quantum_well.py [plot.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import least_squares

import tapelib as tl

GRID = np.linspace(-6, 6, 121)
KNOTS = np.linspace(0, 6, 25)
WANTED = np.array([1.0, 1.3, 3.0, 3.3, 4.8])


def potential(bumps):
    """A harmonic well plus a symmetric, piecewise linear correction."""
    return GRID**2 / 2 + np.interp(np.abs(GRID), KNOTS, bumps)


def levels(bumps):
    hopping = 0.5 / (GRID[1] - GRID[0]) ** 2
    hamiltonian = np.diag(potential(bumps) + 2 * hopping)
    inner = np.arange(len(GRID) - 1)
    hamiltonian[inner, inner + 1] = hamiltonian[inner + 1, inner] = -hopping
    return np.linalg.eigvalsh(hamiltonian)[: len(WANTED)]


def residuals(bumps):
    smoothness = 1e-3 * np.diff(bumps, 2)
    return np.concatenate([levels(bumps) - WANTED, smoothness, 1e-4 * bumps])


def main(path="quantum_well.png"):
    bumps = least_squares(residuals, np.zeros(len(KNOTS)), jac=tl.jacobian(residuals)).x
    print("wanted", *(f"{level:.3f}" for level in WANTED))
    print("found ", *(f"{level:.3f}" for level in levels(bumps)))

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(GRID, potential(bumps))
    axes.hlines(levels(bumps), -4, 4, "gray", "dashed", linewidth=0.8)
    axes.set(xlabel="position", ylabel="energy", xlim=(-4, 4), ylim=(None, 8))
    figure.savefig(path, dpi=120)
    print(f"plot saved to {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
