"""Diagonals and triangles."""

import operator
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import flattened
from tapelib.numpy._dispatch.declare import as_in_numpy, axes_of, composite
from tapelib.ops.aliasing.views import view
from tapelib.ops.arrays.indexing import Patch, write_part
from tapelib.ops.declaring.batching import stacking
from tapelib.ops.declaring.declare import linear
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.ops.elementwise import logic
from tapelib.ops.results.rearranging import on_diagonal


def _diagonal_index(length: int, offset: int) -> tuple[Any, ...]:
    steps = np.arange(length)
    return (..., steps + max(-offset, 0), steps + max(offset, 0))


# The diagonal of the last two axes.
_diagonal = linear(
    "diagonal",
    lambda x, offset: x.diagonal(offset, -2, -1),
    "x; offset",
    transpose=lambda g, offset: Patch(g, None, _diagonal_index(g.shape[-1], offset)),
    result=on_diagonal,
    batch=stacking(2),
    reach="gather",
    samples=lambda draw: [call(draw(2, 3, 4), 1), call(draw(5, 2), -1)],
    traits={"moves", "view", "reorders"},
)


def _samples(draw: Draw) -> list[Sample]:
    return [call(draw(5, 2)), call(draw(3, 2, 4), 1, -1, 0), call(draw(2, 2), 3)]


@composite(np.diagonal, samples=_samples)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    a = as_array(a)
    if a.ndim < 2:
        raise InvalidValueError("A diagonal needs an array of at least two dimensions.")
    axes = axes_of((axis1, axis2), a.ndim)
    if axes != (a.ndim - 2, a.ndim - 1):
        a = np.moveaxis(a, axes, (-2, -1))
    return view(a, _diagonal, operator.index(offset))


@composite(np.trace, samples=_samples)
def trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Array:
    return np.sum(diagonal(a, offset, axis1, axis2), -1, dtype)


as_in_numpy(np.linalg.diagonal, samples=lambda draw: [call(draw(2, 2, 3), offset=1)])
as_in_numpy(np.linalg.trace, samples=lambda draw: [call(draw(2, 3, 2), offset=-1, dtype=complex)])


@composite(np.diag, samples=lambda draw: [call(draw(3)), call(draw(2), -1), call(draw(3, 4), 1)])
def diag(v: Any, k: int = 0) -> Array:
    v = as_array(v)
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise InvalidValueError("Input must be 1- or 2-d.")
    k = operator.index(k)
    size = len(v) + abs(k)
    return write_part(v, np.zeros((size, size), v.dtype), None, _diagonal_index(len(v), k), True)


@composite(np.diagflat, samples=lambda draw: [call(draw(2, 2)), call(draw(), -1)])
def diagflat(v: Any, k: int = 0) -> Array:
    return diag(flattened(as_array(v)), k)


def _up_to(m: Array, k: int) -> Array:
    """The mask of diagonal `k` and those below it. A vector counts as the rows of a square."""
    return np.tri(m.shape[-2:][0], m.shape[-1], k, bool)


def _triangle_samples(draw: Draw) -> list[Sample]:
    return [call(draw(3, 3)), call(draw(2, 3, 4), 1), call(draw(3), -1)]


@composite(np.tril, samples=_triangle_samples)
def tril(m: Any, k: int = 0) -> Array:
    m = as_array(m)
    return logic.where(_up_to(m, k), m, False)


@composite(np.triu, samples=_triangle_samples)
def triu(m: Any, k: int = 0) -> Array:
    m = as_array(m)
    return logic.where(_up_to(m, k - 1), False, m)
