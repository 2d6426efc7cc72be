"""Solving J u = b and Jᵀu = b, by the cheapest method that works.

Setting a method up shows that J is regular, and each checks the true residual of what it returns.
"""

from collections.abc import Callable

import numpy as np

from tapelib.core.op import Array
from tapelib.transforms.implicit.direct import dense, sparse
from tapelib.transforms.implicit.krylov import brief, patient
from tapelib.transforms.implicit.products import Method, Products, load_scipy, singular

# Up to the first size J is always formed, and up to the second if nothing cheaper works.
_SMALL, _MODERATE = 600, 4000
# With more right-hand sides than this, a factorisation is quicker than iterating for each.
_MANY = 16

SetUp = Callable[[Products], Method | None]


class Solver:
    """Sets each method up on first use, and keeps it for all later right-hand sides."""

    def __init__(self, products: Products) -> None:
        self.products = products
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
        if size <= _SMALL or (size <= _MODERATE and not _has_scipy()):
            return [dense]
        direct: list[SetUp] = [sparse, dense] if size <= _MODERATE else [sparse]
        if count > _MANY or any(map(self.methods.get, direct)):
            return [*direct, brief, patient]
        return [brief, *direct, patient]


def _has_scipy() -> bool:
    try:
        load_scipy("sparse.linalg")
    except ImportError:
        return False
    return True
