"""Norms and condition numbers. Every norm has the slope 0 at 0."""

import operator
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import as_floats
from tapelib.numpy._dispatch.declare import axes_of, composite, unsupported
from tapelib.numpy._linalg.systems import require_square
from tapelib.ops.arrays import euclidean, shapes
from tapelib.ops.arrays.casting import astype
from tapelib.ops.arrays.reductions import Axes, sum_over
from tapelib.ops.declaring.table import NONZERO, Draw, Sample, call
from tapelib.ops.linalg import systems
from tapelib.ops.linalg.svd import singular_values

_VECTOR_ORDERS = (None, 2, 1, 0, np.inf, -np.inf, 3, 0.5, -1)
_MATRIX_ORDERS = (None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)


def _extreme(x: Array, axes: Any, ord: float) -> Array:
    """The largest of the non-negative `x` for a positive `ord`, and else the smallest."""
    if ord < 0:
        return np.min(x, axes)
    return np.max(x, axes) if x.size else np.sum(x, axes)


def _vector_norm(x: Array, axes: Axes, ord: Any) -> Array:
    if isinstance(ord, str):
        raise InvalidValueError(f"Invalid norm order {ord!r} for vectors.")
    # An order that is a tensor may have a derivative, which the special cases would hide.
    fixed = not isinstance(ord, Tensor)
    if ord is None or (fixed and ord == 2):
        return euclidean.length(x, axes)
    if ord == 0:
        return sum_over(astype(x != 0, np.finfo(x.dtype).dtype), axes)
    sizes = abs(x)
    if abs(ord) == np.inf:
        return _extreme(sizes, axes, ord)
    if fixed and ord == 1:
        return sum_over(sizes, axes)
    ord = float(ord) if fixed else astype(ord, sizes.dtype)
    return sum_over(sizes**ord, axes) ** (1 / ord)


def _matrix_norm(x: Array, axes: Axes, ord: Any) -> Array:
    if isinstance(ord, Tensor):
        unsupported("a Tensor as the order of a matrix norm")
    if ord in (None, "fro", "f"):
        return euclidean.length(x, tuple(sorted(axes)))
    if ord not in _MATRIX_ORDERS:
        raise InvalidValueError(f"Invalid norm order {ord!r} for matrices.")
    x = shapes.transpose(x, (*(axis for axis in range(x.ndim) if axis not in axes), *axes))
    if ord in ("nuc", 2, -2):
        # `abs` changes no value, but gives a zero the slope 0.
        values = abs(singular_values(x))
        return np.sum(values, -1) if ord == "nuc" else _extreme(values, -1, ord)
    return _extreme(np.sum(abs(x), -2 if abs(ord) == 1 else -1), -1, ord)


def _kept(result: Array, x: Array, axes: Axes, keepdims: Any) -> Array:
    return shapes.reshape(result, shapes.kept_shape(x.shape, axes)) if keepdims else result


def _norm_samples(draw: Draw) -> list[Sample]:
    return [
        call(draw(2, 2, 2)),
        call(draw(2, 3), keepdims=True),
        *(call(draw(2, 3, domain=NONZERO), ord, -1) for ord in _VECTOR_ORDERS if ord != 0),
        *(call(draw(3, 2, 2, domain=NONZERO), ord, (2, 0), True) for ord in _MATRIX_ORDERS),
    ]


@composite(np.linalg.norm, samples=_norm_samples)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    x = as_floats(x)
    axes = axes_of(axis if axis is None or type(axis) is tuple else operator.index(axis), x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        return _kept(_vector_norm(x, axes, ord), x, axes, keepdims)
    if len(axes) != 2:
        raise InvalidValueError(
            f"A norm is taken over one axis or two, not {len(axes)}. To treat several axes as "
            "one vector, use np.linalg.vector_norm."
        )
    return _kept(_matrix_norm(x, axes, ord), x, axes, keepdims)


@composite(
    np.linalg.vector_norm,
    samples=lambda draw: [
        call(draw(2, 3)),
        call(draw(2, 2, 2, domain=NONZERO), axis=(2, 0), keepdims=True, ord=3),
    ],
)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    x = as_floats(x)
    axes = tuple(sorted(axes_of(axis, x.ndim)))
    return _kept(_vector_norm(x, axes, ord), x, axes, keepdims)


@composite(
    np.linalg.matrix_norm,
    samples=lambda draw: [call(draw(2, 2, 3)), call(draw(3, 2), keepdims=True, ord="nuc")],
)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    return norm(x, ord, (-2, -1), keepdims)


@composite(
    np.linalg.cond,
    samples=lambda draw: [
        call(draw(3, 2)),
        *(call(draw.invertible(2, 2, 2), p) for p in (-2, 1, "fro", "nuc", -np.inf)),
    ],
)
def cond(x: Any, p: Any = None) -> Array:
    x = as_floats(x)
    if 0 in x.shape[-2:]:
        raise np.linalg.LinAlgError("cond is not defined on empty arrays")
    with np.errstate(all="ignore"):
        if p is None or p in (2, -2):
            values = singular_values(x)
            size, smallest = np.max(values, -1), np.min(values, -1)
            ratio = smallest / size if p == -2 else size / smallest
        else:
            require_square(x)
            size = matrix_norm(x, ord=p)
            ratio = size * matrix_norm(systems.inverse_or_nan(x), ord=p)
        # A singular matrix gets inf, in a way that leaves it an infinite slope.
        singular = np.isnan(ratio) & ~np.isnan(size)
        return np.where(singular, (size + 1) * np.inf, ratio)[()]
