"""The matrix product."""

import math

import numpy as np

from tapelib.core.keys import Key
from tapelib.core.op import Array
from tapelib.core.overrides import UFUNCS
from tapelib.ops.declare import OpFunction, general
from tapelib.ops.rules import Formula, conjugate
from tapelib.ops.shapes import matrix_transpose, reshape
from tapelib.ops.table import call
from tapelib.ops.zero_wins import sum_of_products, times


def adjoint(x: Array) -> Array:
    return conjugate(matrix_transpose(x))


def _column(x: Array) -> Array:
    return reshape(x, (*x.shape, 1))


def _rows(x: Array) -> Array:
    """A stack of matrices as one tall matrix."""
    return x if x.ndim == 2 else reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _left_share(g: Array, y: Array, like: Key) -> Array:
    if y.ndim == 1:
        return times(_column(g), conjugate(y))
    if len(like.shape) > 1:
        return product(g, adjoint(y))
    return product(conjugate(y), g) if y.ndim == 2 else product(conjugate(y), _column(g))[..., 0]


def _right_share(g: Array, x: Array, like: Key) -> Array:
    if len(like.shape) == 1:
        return product(g if g.ndim == 1 else reshape(g, (g.size,)), conjugate(_rows(x)))
    if x.ndim == 1:
        return times(_column(conjugate(x)), g if g.ndim == 1 else g[..., None, :])
    if len(like.shape) == 2:
        # One product over all the rows, not a stack of products that is then added up.
        return product(adjoint(_rows(x)), _rows(g))
    return product(adjoint(x), g)


def _declare(name: str, kernel: Formula) -> OpFunction:
    return general(
        name,
        kernel,
        "x, y",
        vjp=(_left_share, _right_share),
        jvp=(lambda t, y: product(t, y), lambda t, x: product(x, t)),
        samples=lambda draw: [
            call(draw(*left), draw(*right))
            for left in [(3,), (2, 3), (4, 1, 2, 3), (0, 3)]
            for right in [(3,), (3, 2), (2, 3, 4)]
        ],
    )


def _matmul_without_broadcasts(x: Array, y: Array) -> Array:
    # The cotangent of a sum is a broadcast, which BLAS cannot take.
    return (x.copy() if 0 in x.strides else x) @ (y.copy() if 0 in y.strides else y)


UFUNCS[np.matmul] = _declare("matmul", np.matmul)

# The product for rules to use: zero wins in it.
product = _declare("times_matrix", lambda x, y: sum_of_products(_matmul_without_broadcasts, x, y))
