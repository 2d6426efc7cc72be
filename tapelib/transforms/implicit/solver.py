"""Solving J u = b and Jᵀu = b, by the cheapest method that works.

Setting a method up shows that J is regular, and each checks the true residual of what it returns.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.errors import InvalidValueError
from tapelib.plumbing import nest
from tapelib.transforms.implicit.direct import dense, sparse
from tapelib.transforms.implicit.equations import as_vector, from_vector, plain_copy
from tapelib.transforms.implicit.krylov import brief, patient
from tapelib.transforms.implicit.products import Method, Products, load_scipy, singular

# Up to the first size J is always formed, and up to the second if nothing cheaper works.
_SMALL, _MODERATE = 600, 4000
# With more right-hand sides than this, a factorisation is quicker than iterating for each.
_MANY = 16
# The relative residual that the user's own method may leave.
_ROUGH = 1e-4

SetUp = Callable[[Products], Method | None]


class Solver:
    """Sets each method up on first use, and keeps it for all later right-hand sides."""

    def __init__(self, products: Products, linear_solve: Any = None) -> None:
        self.products = products
        self._given = linear_solve and functools.partial(_by_user, linear_solve)
        self.methods: dict[SetUp, Method | None] = {}

    def solve(self, b: Array, transposed: bool) -> Array:
        """The solution for each vector along the last axis of `b`."""
        if not b.size:
            return np.zeros(b.shape)
        sides = b.reshape(-1, b.shape[-1])
        sizes = np.max(abs(sides), axis=1, keepdims=True)
        wanted = (np.isfinite(sizes) & (sizes > 0))[:, 0]
        with np.errstate(all="ignore"):
            # Zero stays zero, and a side that is not finite gives NaN.
            solutions = np.zeros(sides.shape) * sizes
            for set_up in self._order(len(sides)):
                if set_up not in self.methods:
                    self.methods[set_up] = set_up(self.products)
                method = self.methods[set_up]
                found = method and method(sides[wanted] / sizes[wanted], transposed)
                if found is not None:
                    solutions[wanted] = found * sizes[wanted]
                    return solutions.reshape(b.shape)
        raise singular(
            f"is singular or too ill-conditioned: no linear solver converged on its {b.shape[-1]} "
            "unknowns. If it is regular, apply a preconditioner inside the residual"
        )

    def _order(self, count: int) -> list[SetUp]:
        size = self.products.z.size
        if self._given:
            return [self._given]
        if size <= _SMALL or (size <= _MODERATE and not _has_scipy()):
            return [dense]
        direct: list[SetUp] = [sparse, dense] if size <= _MODERATE else [sparse]
        if count > _MANY or any(map(self.methods.get, direct)):
            return [*direct, brief, patient]
        return [brief, *direct, patient]


def _by_user(linear_solve: Any, products: Products) -> Method:
    equations = products.f
    likes = nest.leaves(equations.x)

    def solve_one(side: Array, transposed: bool) -> Array:
        given = nest.rebuild(equations.x, from_vector(side.copy(), likes))
        point = nest.map_leaves(plain_copy, (equations.x, *equations.params))
        found = linear_solve(given, transposed, *point)
        parts = [found] if nest.is_leaf(equations.x) else nest.leaves(found)
        solution = as_vector([np.asarray(plain_copy(part)) for part in parts])
        is_whole = solution.shape == side.shape
        error = np.max(abs(products.times(solution, transposed) - side)) if is_whole else np.inf
        if not error <= _ROUGH:
            raise InvalidValueError(
                f"The `linear_solve` of implicit_root, called with transposed={transposed}, does "
                f"not solve with the Jacobian of the residual: its relative error is {error:.2g}."
            )
        return solution

    return lambda sides, transposed: np.reshape(
        [solve_one(b, transposed) for b in sides], sides.shape
    )


def _has_scipy() -> bool:
    try:
        load_scipy("sparse.linalg")
    except ImportError:
        return False
    return True
