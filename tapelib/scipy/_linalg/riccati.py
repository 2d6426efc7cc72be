"""The algebraic Riccati equations. Linearised, each is a Lyapunov equation for the closed loop."""

from typing import Any

import numpy as np
import scipy.linalg

from tapelib.core.op import Array
from tapelib.numpy._dispatch.arguments import as_floats
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.ops.linalg.matmul import adjoint
from tapelib.scipy._declare import stock
from tapelib.scipy._linalg.matrix_ops import sylvester
from tapelib.scipy._values import on_values
from tapelib.transforms.implicit.solutions import solution


def _stein(f: Array, right: Array) -> Array:
    """The X with Fᴴ X F − X = `right`, by Cayley's transform. F is stable, so F + 1 is regular."""
    unit = np.eye(len(f))
    inverse = np.linalg.inv(f + unit)
    turned = (f - unit) @ inverse
    return sylvester(adjoint(turned), turned, 2 * adjoint(inverse) @ right @ inverse)


def _lyapunov(f: Array, right: Array) -> Array:
    return sylvester(adjoint(f), f, right)


def _declare(original: Any, is_discrete: bool) -> None:
    def closed_loop(x: Array, a: Array, b: Array, r: Array, e: Array, s: Array) -> Any:
        """A − B K, and the part of the equation that holds the gain K."""
        coupling = adjoint(a if is_discrete else e) @ x @ b + s
        weight = (r + adjoint(r)) / 2 + (adjoint(b) @ x @ b if is_discrete else 0)
        gain = np.linalg.solve(weight, adjoint(coupling))
        return a - b @ gain, coupling @ gain

    def residual(x: Array, q: Array, a: Array, b: Array, r: Array, e: Array, s: Array) -> Array:
        left, right = adjoint(a) @ x, adjoint(e) @ x
        drift = left @ a - right @ e if is_discrete else left @ e + right @ a
        return drift - closed_loop(x, a, b, r, e, s)[1] + (q + adjoint(q)) / 2

    def inverse(side: Array, transposed: bool, x: Array, q: Array, *rest: Array) -> Array:
        undone = np.linalg.inv(rest[3])
        f, solve = closed_loop(x, *rest)[0] @ undone, _stein if is_discrete else _lyapunov
        if transposed:
            return undone @ solve(adjoint(f), (side + adjoint(side)) / 2) @ adjoint(undone)
        return solve(f, adjoint(undone) @ side @ undone)

    @stock(original)
    def version(
        a: Any, b: Any, q: Any, r: Any, e: Any = None, s: Any = None, balanced: bool = True
    ) -> Array:
        a, b, q, r, e, s = (
            m if m is None else np.atleast_2d(as_floats(m)) for m in (a, b, q, r, e, s)
        )
        if a.ndim > 2:
            unsupported("a stack of matrices")
        x = on_values(original, a, b, q, r, e, s, balanced)
        params = q, a, b, r, np.eye(len(a)) if e is None else e, 0 * b if s is None else s
        return solution(original.__name__, x, params, residual, inverse)


_declare(scipy.linalg.solve_continuous_are, is_discrete=False)
_declare(scipy.linalg.solve_discrete_are, is_discrete=True)
