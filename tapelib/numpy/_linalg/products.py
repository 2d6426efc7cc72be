"""Products of vectors, matrices and tensors. Those that sum go by way of `matmul`."""

import functools
import math
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import in_order
from tapelib.numpy._dispatch.declare import as_in_numpy, axes_of, composite
from tapelib.numpy._dispatch.layouts import with_layout_of
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.table import call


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
        if len(left) < 2 or len(right) < 3  # NumPy has deprecated the rest.
    ],
)
def dot(a: Any, b: Any, out: Any = None) -> Array:
    a, b = as_array(a), as_array(b)
    if not (a.ndim and b.ndim):
        return with_layout_of(np.dot, ((a, b), {}), a * b)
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


as_in_numpy(np.linalg.tensordot, samples=lambda draw: [call(draw(2, 3), draw(3, 2), axes=1)])
as_in_numpy(np.linalg.matmul, samples=lambda draw: [call(draw(2, 2, 3), draw(3))])


@composite(np.linalg.outer, samples=lambda draw: [call(draw(2), draw(3))])
def _linalg_outer(x1: Any, x2: Any, /) -> Array:
    x1, x2 = as_array(x1), as_array(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise InvalidValueError(
            f"np.linalg.outer takes vectors, not shapes {x1.shape} and {x2.shape}. Use np.outer."
        )
    return outer(x1, x2)


@functools.lru_cache(maxsize=256)
def _cheapest_splits(sizes: tuple[int, ...]) -> dict[tuple[int, int], int]:
    """For each run `start:stop` of a chain of matrices, where its last product should be.

    Matrix `i` has the shape `sizes[i : i + 2]`.
    """
    count = len(sizes) - 1
    costs = {(start, start + 1): 0 for start in range(count)}
    splits = {}
    for length in range(2, count + 1):
        for start in range(count - length + 1):
            stop = start + length
            costs[start, stop], splits[start, stop] = min(
                (costs[start, at] + costs[at, stop] + sizes[start] * sizes[at] * sizes[stop], at)
                for at in range(start + 1, stop)
            )
    return splits


@composite(
    np.linalg.multi_dot,
    samples=lambda draw: [
        call([draw(2, 3), draw(3)]),
        call([draw(2), draw(2, 3), draw(3)]),
        call([draw(3, 1), draw(1, 3), draw(3, 2), draw(2, 2)]),
    ],
)
def multi_dot(arrays: Any, *, out: Any = None) -> Array:
    chain = list(map(as_array, arrays))
    if len(chain) < 2:
        raise InvalidValueError("Expecting at least two arrays.")
    if len(chain) == 2:
        return dot(*chain)
    first, *middle, last = chain
    if {first.ndim, last.ndim} - {1, 2} or any(matrix.ndim != 2 for matrix in middle):
        raise np.linalg.LinAlgError("multi_dot takes matrices, and vectors only at the two ends.")
    inner_sizes = (array.shape[0] for array in chain[1:])
    splits = _cheapest_splits(
        (math.prod(first.shape[:-1]), *inner_sizes, math.prod(last.shape[1:]))
    )

    def multiply(start: int, stop: int) -> Array:
        if stop == start + 1:
            return chain[start]
        return multiply(start, splits[start, stop]) @ multiply(splits[start, stop], stop)

    return multiply(0, len(chain))


@composite(
    np.kron,
    samples=lambda draw: [
        call(draw(2, 3), draw(2, 2)),
        call(draw(2), draw(2, 1, 3)),
        call(draw(), draw(2)),
    ],
)
def kron(a: Any, b: Any) -> Array:
    a, b = as_array(a), as_array(b)
    if not (a.ndim and b.ndim):
        return a * b
    ndim = max(a.ndim, b.ndim)
    blocks, within = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    a = shapes.reshape(a, tuple(length for count in blocks for length in (count, 1)))
    b = shapes.reshape(b, tuple(length for count in within for length in (1, count)))
    return shapes.reshape(a * b, tuple(m * n for m, n in zip(blocks, within, strict=True)))


def _in_three_dimensions(x: Array) -> Array:
    if x.shape[-1] == 3:
        return x
    return shapes.concatenate([x, np.zeros((*x.shape[:-1], 1), x.dtype)], x.ndim - 1)


@composite(
    np.cross,
    samples=lambda draw: [
        call(draw(3), draw(2, 3)),
        call(draw(3, 2), draw(2, 3), 0, 1, 0),
        call(draw(3, 2), draw(3, 1), axis=0),
    ],
)
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None
) -> Array:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = as_array(a), as_array(b)
    if not (a.ndim and b.ndim):
        raise InvalidValueError("A cross product needs arrays of vectors, not scalars.")
    a, b = (x if at == -1 else np.moveaxis(x, at, -1) for x, at in ((a, axisa), (b, axisb)))
    lengths = a.shape[-1], b.shape[-1]
    if lengths != (3, 3):
        # Vectors in the plane get whatever warning or error this version of NumPy has for them.
        np.cross(np.zeros(lengths[0]), np.zeros(lengths[1]))
    if lengths == (2, 2):
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    a, b = _in_three_dimensions(a), _in_three_dimensions(b)
    result = np.roll(a * np.roll(b, -1, -1) - np.roll(a, -1, -1) * b, -1, -1)
    if not in_order(result, "C"):
        result = shapes.copy(result, "C")
    return result if axisc == -1 else np.moveaxis(result, -1, axisc)


@composite(np.linalg.cross, samples=lambda draw: [call(draw(3, 2), draw(3, 2), axis=0)])
def _linalg_cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    x1, x2 = as_array(x1), as_array(x2)
    if x1.shape[axis] != 3 or x2.shape[axis] != 3:
        raise InvalidValueError(
            f"np.linalg.cross takes vectors of length 3, not {x1.shape[axis]} and {x2.shape[axis]}."
        )
    return cross(x1, x2, axis=axis)
