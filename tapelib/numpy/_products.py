"""Products of vectors, matrices and tensors, all by way of `matmul`."""

import math
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.errors import InvalidValueError
from tapelib.numpy._declare import axes_of, composite
from tapelib.ops import shapes
from tapelib.ops.rules import conjugate
from tapelib.ops.table import call


@composite(
    np.tensordot,
    samples=lambda draw: [
        call(draw(2, 3, 2), draw(3, 2, 2)),
        call(draw(2, 3, 4), draw(4, 2), ([0, -1], [1, 0])),
        call(draw(2), draw(3), 0),
    ],
)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    a, b = as_array(a), as_array(b)
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = axes_of(left, a.ndim), axes_of(right, b.ndim)
    summed = [a.shape[axis] for axis in left]
    if summed != [b.shape[axis] for axis in right]:
        raise InvalidValueError(
            f"Shapes {a.shape} and {b.shape} are not aligned along the axes {left} and {right}."
        )
    a = shapes.transpose(a, (*(axis for axis in range(a.ndim) if axis not in left), *left))
    b = shapes.transpose(b, (*right, *(axis for axis in range(b.ndim) if axis not in right)))
    rows, columns = a.shape[: a.ndim - len(left)], b.shape[len(right) :]
    a = shapes.reshape(a, (math.prod(rows), math.prod(summed)))
    b = shapes.reshape(b, (math.prod(summed), math.prod(columns)))
    return shapes.reshape(a @ b, rows + columns)


@composite(
    np.dot,
    samples=lambda draw: [
        call(draw(*left), draw(*right))
        for left in [(), (3,), (2, 2, 3)]
        for right in [(3,), (3, 2), (2, 3, 2)]
    ],
)
def dot(a: Any, b: Any, out: Any = None) -> Array:
    a, b = as_array(a), as_array(b)
    if not (a.ndim and b.ndim):
        return a * b
    return a @ b if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@composite(
    np.inner,
    samples=lambda draw: [
        call(draw(3), draw(3)),
        call(draw(2, 3), draw(2, 2, 3)),
        call(draw(), draw(2)),
    ],
)
def inner(a: Any, b: Any, /) -> Array:
    a, b = as_array(a), as_array(b)
    return dot(a, b) if b.ndim <= 1 or not a.ndim else tensordot(a, b, (-1, -1))


@composite(np.outer, samples=lambda draw: [call(draw(2, 2), draw(3))])
def outer(a: Any, b: Any, out: Any = None) -> Array:
    a, b = as_array(a), as_array(b)
    return shapes.reshape(a, (a.size, 1)) * shapes.reshape(b, (1, b.size))


@composite(np.vdot, samples=lambda draw: [call(draw(2, 2), draw(4))])
def vdot(a: Any, b: Any, /) -> Array:
    a, b = as_array(a), as_array(b)
    return conjugate(shapes.reshape(a, (a.size,))) @ shapes.reshape(b, (b.size,))
