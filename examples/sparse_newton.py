"""Solve Bratu's equation on a square by sparse Newton, and differentiate the solution.

    -Δu = λ exp(u) inside, u = 0 on the edge

models a slab that makes more heat the hotter it is. `tl.sparse_jacobian` gives Newton's method its
matrix, and `tl.implicit_root` differentiates the solution without recording the iterations: by λ,
to second order, and by the heating of every cell at once.

Usage: python examples/sparse_newton.py [plot.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.sparse.linalg import spsolve

import tapelib as tl

SIZE, HEATING = 31, 5.0


def residual(u, heating):
    edged = np.pad(u, 1)
    neighbours = edged[2:, 1:-1] + edged[:-2, 1:-1] + edged[1:-1, 2:] + edged[1:-1, :-2]
    return (4 * u - neighbours) * (SIZE + 1) ** 2 - heating * np.exp(u)


# Made once, so that the pattern is found and coloured once.
jacobian = tl.sparse_jacobian(residual)


def newton(heating):
    u = np.zeros((SIZE, SIZE))
    for _ in range(20):
        step = spsolve(jacobian(u, heating), residual(u, heating).ravel())
        u -= step.reshape(u.shape)
        if np.max(abs(step)) < 1e-10:
            break
    return u


temperature = tl.implicit_root(residual, newton)


def at_centre(heating):
    return temperature(heating)[SIZE // 2, SIZE // 2]


def main(path="sparse_newton.png"):
    (centre, slope), (_, curvature) = tl.jvp(tl.value_and_grad(at_centre), (HEATING,), (1.0,))
    print(f"temperature at the centre: {centre:.8f}")
    print(f"its first and second derivative by λ: {slope:.8f}, {curvature:.8f}")
    influence = tl.grad(at_centre)(np.full((SIZE, SIZE), HEATING))
    print(f"its derivatives by the heating of each cell add up to {influence.sum():.8f}")

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    fields = {"temperature": temperature(HEATING), "influence on the centre": influence}
    for axes, (title, field) in zip(figure.subplots(1, 2), fields.items(), strict=True):
        figure.colorbar(axes.imshow(field, extent=(0, 1, 0, 1)))
        axes.set_title(title)
    figure.savefig(path, dpi=120)
    print(f"plot saved to {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
