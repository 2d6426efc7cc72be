"""Topology optimisation: where should a bracket have material, if it may fill 40% of its box?

It is clamped on the left and loaded at the lower right. The model is an ordinary finite element
program on SciPy's sparse matrices, and tapelib differentiates its filter, assembly and solve.

Usage: python examples/stiffest_bracket.py [plot.png]
"""

import itertools
import sys

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage, sparse
from scipy.optimize import brentq
from scipy.sparse.linalg import spsolve

import tapelib as tl

SHAPE, SHARE, POISSON = (32, 64), 0.4, 0.3


def element_stiffness():
    """Of a bilinear unit square in plane stress, by Gauss's rule."""
    law = np.array([[1, POISSON, 0], [POISSON, 1, 0], [0, 0, (1 - POISSON) / 2]])
    total = np.zeros((8, 8))
    for x, y in itertools.product(0.5 + np.array([-1, 1]) / np.sqrt(12), repeat=2):
        by_x, by_y = np.kron([1 - y, y], [-1, 1]), np.kron([-1, 1], [1 - x, x])
        strains = np.zeros((3, 8))
        strains[0, ::2], strains[1, 1::2] = by_x, by_y
        strains[2, ::2], strains[2, 1::2] = by_y, by_x
        total += strains.T @ law @ strains / (4 * (1 - POISSON**2))
    return total


STIFFNESS = element_stiffness()
# By row and column of a node: the numbers of its two displacements.
UNKNOWNS = np.arange(2 * (SHAPE[0] + 1) * (SHAPE[1] + 1)).reshape(SHAPE[0] + 1, -1, 2)
CORNERS = [UNKNOWNS[:-1, :-1], UNKNOWNS[:-1, 1:], UNKNOWNS[1:, :-1], UNKNOWNS[1:, 1:]]
OF_ELEMENTS = np.concatenate(CORNERS, axis=2).reshape(-1, 8)
ROWS, COLUMNS = np.repeat(OF_ELEMENTS, 8, axis=1).ravel(), np.tile(OF_ELEMENTS, 8).ravel()
FREE = UNKNOWNS[:, 1:].ravel()
LOAD = np.where(UNKNOWNS[0, -1, 1] == FREE, -1.0, 0.0)


def density(design):
    """Blurring rules out features as fine as the mesh."""
    return ndimage.gaussian_filter(design, 0.8)


def compliance(design):
    """The work of the load. The cube makes half-dense material a bad bargain."""
    moduli = 1e-6 + density(design).ravel() ** 3
    matrix = sparse.coo_array((np.outer(moduli, STIFFNESS).ravel(), (ROWS, COLUMNS))).tocsc()
    return LOAD @ spsolve(matrix[FREE][:, FREE], LOAD)


def improved(design, gradient):
    """Material moves to where it gains most, at the price that keeps its amount."""

    def at(log_price):
        wanted = design * np.sqrt(np.maximum(-gradient, 0) / np.exp(log_price))
        return np.clip(wanted, np.maximum(design - 0.2, 1e-3), np.minimum(design + 0.2, 1))

    return at(brentq(lambda log_price: at(log_price).mean() - SHARE, -40, 40))


def main(path="stiffest_bracket.png", rounds=60):
    design = np.full(SHAPE, SHARE)
    before = compliance(design)
    for _ in range(rounds):
        design = improved(design, tl.grad(compliance)(design))
    print(f"compliance from {before:.1f} to {compliance(design):.1f}")
    print(f"share of material {design.mean():.4f}")

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.imshow(density(design), cmap="gray_r", origin="lower")
    axes.set(xticks=[], yticks=[], xlabel="clamped on the left, loaded at the lower right")
    figure.savefig(path, dpi=120)
    print(f"plot saved to {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
