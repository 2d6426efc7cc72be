"""The matrix product."""

import math

import numpy as np

from tapelib.core.keys import Key
from tapelib.core.op import Array, Traits
from tapelib.ops.arrays.precision import LONGEST_SUM
from tapelib.ops.arrays.reductions import add_up
from tapelib.ops.arrays.shapes import matrix_transpose, reshape, stack
from tapelib.ops.declaring.batching import Batch, in_a_loop
from tapelib.ops.declaring.declare import OpFunction, general, hook_up
from tapelib.ops.declaring.registry import REGISTRY
from tapelib.ops.declaring.rules import Formula, conjugate
from tapelib.ops.declaring.table import call
from tapelib.ops.declaring.zero_wins import has_nan, in_haste, sum_of_products, times
from tapelib.ops.results.matrices import matrix_product


def adjoint(x: Array) -> Array:
    return conjugate(matrix_transpose(x))


def _column(x: Array) -> Array:
    return reshape(x, (*x.shape, 1))


def _rows(x: Array) -> Array:
    """A stack of matrices as one tall matrix."""
    return x if x.ndim == 2 else reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


class Outer:
    """The cotangent `np.outer(left, conj(right))` of a matrix that multiplied a vector.

    A loop that applies one matrix many times yields many of these. The backward walk collects
    them, because one matrix product forms their sum for little more than each alone would cost.
    """

    __slots__ = ("left", "right")

    def __init__(self, left: Array, right: Array) -> None:
        self.left, self.right = left, right


OUTERS_AT_ONCE = 64


def sum_of_outers(outers: list[Outer]) -> Array:
    if len(outers) == 1:
        left, right = outers[0].left, outers[0].right
        return product(_column(left), reshape(conjugate(right), (1, *right.shape)))
    lefts = stack(*[outer.left for outer in outers], 0)
    rights = stack(*[outer.right for outer in outers], 0)
    return product(matrix_transpose(lefts), conjugate(rights))


_BLOCK = 64


def _summed_product(x: Array, y: Array) -> Array:
    """`product` for a share, which may be a sum over very many rows of data.

    For a thin result BLAS adds term after term, so in float32 a long sum goes by blocks.
    """
    if x.dtype not in LONGEST_SUM or None in x.shape + y.shape or x.shape[-1] <= _BLOCK**2:
        return product(x, y)
    left, right = x if x.ndim > 1 else x[None], y if y.ndim > 1 else _column(y)
    if 4 * min(left.shape[-2], right.shape[-1]) > _BLOCK:
        return product(x, y)
    count = x.shape[-1] // _BLOCK
    end = count * _BLOCK
    left_blocks, right_blocks = (
        reshape(rows[..., :end, :], (*rows.shape[:-2], count, _BLOCK, rows.shape[-1]))
        for rows in (matrix_transpose(left), right)
    )
    blocks = product(matrix_transpose(left_blocks), right_blocks)
    total = add_up(blocks, (blocks.ndim - 3,)) + product(left[..., end:], right[..., end:, :])
    return reshape(total, (*total.shape[:-2], *x.shape[-2:-1], *y.shape[1:][-1:]))


def _left_share(g: Array, y: Array, like: Key) -> Array:
    if y.ndim == 1:
        if g.ndim == 1:
            return Outer(g, y)
        return times(_column(g), conjugate(y))
    if len(like.shape) > 1:
        return _summed_product(g, adjoint(y))
    if y.ndim == 2:
        return _summed_product(conjugate(y), g)
    return _summed_product(conjugate(y), _column(g))[..., 0]


def _right_share(g: Array, x: Array, like: Key) -> Array:
    if len(like.shape) == 1:
        if g.ndim != 1:
            g, x = reshape(g, (g.size,)), _rows(x)
        return _summed_product(g, conjugate(x))
    if x.ndim == 1:
        if g.ndim == 1:
            return Outer(conjugate(x), conjugate(g))
        return times(_column(conjugate(x)), g[..., None, :])
    if len(like.shape) == 2:
        # One product over all the rows, not a stack of products that is then added up.
        return _summed_product(adjoint(_rows(x)), _rows(g))
    return _summed_product(adjoint(x), g)


def _products(batch: Batch) -> Array:
    """The batching rule. With one operand shared, it is one large product where it can be."""
    (x, y), (left, right) = batch.operands, map(batch.shape, (0, 1))
    if not (left and right) or left[-1] != right[-min(2, len(right))]:
        return in_a_loop(batch)  # For NumPy's own error.
    if not batch.mapped[1] and len(right) <= 2:
        if len(left) == 1:
            return batch.run(x, y)
        return reshape(batch.run(_rows(x), y), (*x.shape[:-1], *right[1:]))
    if not batch.mapped[0] and len(right) == 1 and len(left) <= 2:
        return batch.run(y, x if len(left) == 1 else matrix_transpose(x))

    # Otherwise both become stacks of matrices.
    shapes = [(1, *left)[-max(2, len(left)) :], (*right, 1)[: max(2, len(right))]]
    rank = max(map(len, shapes))
    matrices = [
        reshape(operand, (batch.size, *[1] * (rank - len(shape)), *shape) if mapped else shape)
        for operand, shape, mapped in zip(batch.operands, shapes, batch.mapped, strict=True)
    ]
    result = batch.run(*matrices)
    return reshape(result, (*result.shape[:-2], *left[-2:-1], *right[1:][-1:]))


def _declare(name: str, kernel: Formula, traits: Traits) -> OpFunction:
    return general(
        name,
        kernel,
        "x, y",
        vjp=(_left_share, _right_share),
        jvp=(lambda t, y: product(t, y), lambda t, x: product(x, t)),
        result=matrix_product,
        batch=_products,
        reach="matmul",
        samples=lambda draw: [
            call(draw(*left), draw(*right))
            for left in [(3,), (2, 3), (4, 1, 2, 3), (0, 3)]
            for right in [(3,), (3, 2), (2, 3, 4)]
        ],
        traits=traits,
    )


def _matmul(x: Array, y: Array) -> Array:
    # With a vector on one side, `dot` makes the same BLAS call in half the time.
    if type(x) is type(y) is np.ndarray and x.ndim * y.ndim in (1, 2):
        return x.dot(y)
    return np.matmul(x, y)


def _matmul_where_zero_wins(x: Array, y: Array) -> Array:
    if x.ndim * y.ndim <= 2 or (x.ndim == y.ndim == 2 and len(y) == 1):
        result = x.dot(y)
    elif min(x.ndim, y.ndim) > 2 and x.shape[-1] == 1 == y.shape[-2]:
        # A stack of outer products, for which matmul has only its slowest loop.
        result = np.einsum("...i,...j->...ij", x[..., 0], y[..., 0, :])
    else:
        # The cotangent of a sum is a broadcast, which matmul would not give to BLAS.
        result = (x.copy() if 0 in x.strides else x) @ (y.copy() if 0 in y.strides else y)
    return result if in_haste() or not has_nan(result) else sum_of_products(np.matmul, x, y)


_declare("matmul", _matmul, traits={"fresh", "passes NaN"})
hook_up(np.matmul, REGISTRY["matmul"])

# The product for rules to use: zero wins in it.
product = _declare("times_matrix", _matmul_where_zero_wins, traits={"fresh", "zero wins"})
