"""Linear solves that only ever multiply by the Jacobian."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.transforms.implicit.products import Method, Products, load_scipy

# The relative residual that can be reached where the products are finite differences.
_ROUGH = 1e-5

# iterate(operator, side of length one, relative residual to aim for) gives its best solution.
Iteration = Callable[[Any, Array, float], Array]


def brief(products: Products) -> Method | None:
    """Some 120 cheap steps, which are enough if J is well conditioned."""
    bicgstab = load_scipy("sparse.linalg").bicgstab
    return _checked(products, lambda a, b, aim: bicgstab(a, b, rtol=aim, maxiter=60)[0], 1e-11)


def patient(products: Products) -> Method | None:
    """Up to 10,000 steps of GCROT, which goes on where restarted GMRES stalls."""
    gcrotmk = load_scipy("sparse.linalg").gcrotmk

    def iterate(a: Any, b: Array, aim: float) -> Array:
        solution, left = np.zeros_like(b), 1.0
        for _ in range(25):
            # Each round corrects the last from its true residual, so errors cannot pile up.
            solution += gcrotmk(a, b - a @ solution, rtol=0, atol=aim, maxiter=20, m=20)[0]
            before, left = left, float(np.linalg.norm(b - a @ solution))
            if not aim < left < 0.9 * before:
                break
        return solution

    # A J that needs this is ill-conditioned, and rounding then leaves a larger residual.
    return _checked(products, iterate, 1e-9)


def _checked(products: Products, iterate: Iteration, tolerance: float) -> Method | None:
    operator, size = load_scipy("sparse.linalg").LinearOperator, products.z.size
    random = np.random.default_rng(0)
    rows, columns = _estimated_scales(products, random)

    def solve_one(side: Array, transposed: bool) -> Array | None:
        before, after = (columns, rows) if transposed else (rows, columns)

        def times(vector: Array) -> Array:
            return before * products.times(after * vector.ravel(), transposed)

        norm = np.linalg.norm(side * before)
        unit = side * before / norm
        allowed = tolerance if transposed or products.has_forward else _ROUGH
        solution = iterate(operator((size, size), times, dtype=float), unit, allowed / 10)
        converged = np.linalg.norm(unit - times(solution)) <= allowed
        return solution * norm * after if converged else None

    def method(sides: Array, transposed: bool) -> Array | None:
        solutions = np.empty_like(sides)
        for solution, side in zip(solutions, sides, strict=True):
            if (found := solve_one(side, transposed)) is None:
                return None
            solution[:] = found
        return solutions

    if not np.all(np.isfinite(rows * columns) & (rows * columns > 0)):
        return None
    # A singular system may have a solution for the side that is wanted, but not for a random one.
    probe = random.normal(size=size) / (columns if products.has_reverse else rows)
    return None if solve_one(probe, products.has_reverse) is None else method


def _estimated_scales(products: Products, random: "np.random.Generator") -> list[Array]:
    """Factors for the rows and columns of J that bring their sizes to one, from a few products."""
    size = products.z.size
    scales = [np.ones(size), np.ones(size)]
    for transposed in (False, True) * 3 if products.has_reverse else (False,):
        probes = random.uniform(0.9, 1.1, (8, size)) * random.choice([-1, 1], (8, size))
        images = [products.times(probe * scales[not transposed], transposed) for probe in probes]
        sizes = np.max(np.abs(images), axis=0) * scales[transposed]
        # The estimates are rough, and would scatter the spectrum of a J that is balanced already.
        typical = np.median(sizes)
        balanced = np.all((sizes < 100 * typical) & (sizes > typical / 100))
        scales[transposed] /= typical if balanced else sizes
        if transposed and balanced:
            break
    return scales
