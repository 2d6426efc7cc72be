"""Systems, inverses, determinants and powers from `numpy.linalg`."""

import math
import operator
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.core.tensor import new_tensor
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.numpy._dispatch.declare import axes_of, composite
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.table import call
from tapelib.ops.linalg import determinant, factors, systems
from tapelib.ops.linalg.matmul import adjoint

_SlogdetResult: Any = type(np.linalg.slogdet(np.ones((1, 1))))


@composite(
    np.linalg.solve,
    samples=lambda draw: [
        call(draw.invertible(3, 3), draw(3)),
        call(draw.invertible(2, 2, 2), draw(2)),
        call(draw.invertible(3, 3), draw(2, 3, 2)),
    ],
)
def solve(a: Any, b: Any) -> Array:
    a, b = as_array(a), as_array(b)
    if b.ndim != 1:
        return factors.solve(a, b)
    columns = factors.solve(a, shapes.reshape(b, (*b.shape, 1)))
    return shapes.reshape(columns, columns.shape[:-1])


@composite(np.linalg.inv, samples=lambda draw: [call(draw.invertible(2, 3, 3))])
def inv(a: Any) -> Array:
    return systems.inverse(as_array(a))


@composite(np.linalg.slogdet, samples=lambda draw: [call(draw.invertible(2, 3, 3))])
def slogdet(a: Any) -> Any:
    return _SlogdetResult(*systems.slogdet(as_array(a)))


@composite(
    np.linalg.cholesky,
    samples=lambda draw: [
        call(draw.positive_definite(3, 3), upper=upper) for upper in (False, True)
    ],
)
def cholesky(a: Any, /, *, upper: bool = False) -> Array:
    a = as_array(a)
    return np.copy(adjoint(systems.cholesky(adjoint(a))), "C") if upper else systems.cholesky(a)


@composite(np.linalg.det, samples=lambda draw: [call(draw(3, 3)), call(draw(2, 2, 2))])
def det(a: Any) -> Array:
    return determinant.det(as_array(a))


def require_square(a: Array) -> None:
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise np.linalg.LinAlgError(
            f"The last two axes must be square, but the shape is {a.shape}."
        )


@composite(
    np.linalg.matrix_power,
    samples=lambda draw: [call(draw.invertible(2, 2, 2) / 3, n) for n in (0, 1, 2, 5, -3)],
    asks_layout=True,
)
def matrix_power(a: Any, n: Any) -> Array:
    a = as_array(a)
    require_square(a)
    try:
        n = operator.index(n)
    except TypeError:
        raise InvalidTypeError(f"The exponent must be an integer, not {n!r}.") from None
    if n == 0:
        return new_tensor(np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype), a.shape).copy())
    result = base = a if n > 0 else systems.inverse(a)
    for digit in f"{abs(n):b}"[1:]:
        result = result @ result
        if digit == "1":
            result = result @ base
    return result


@composite(
    np.linalg.tensorsolve,
    samples=lambda draw: [
        call(draw.invertible(4, 4).reshape(2, 2, 4), draw(2, 2)),
        call(draw.invertible(4, 4).reshape(2, 2, 4), draw(4), axes=(0, 1)),
    ],
)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Array:
    a, b = as_array(a), as_array(b)
    if axes is not None:
        axes = axes_of(axes, a.ndim)
        a = shapes.transpose(a, (*(axis for axis in range(a.ndim) if axis not in axes), *axes))
    shape = a.shape[b.ndim - a.ndim :]
    size = math.prod(shape)
    if a.size != size * size:
        raise np.linalg.LinAlgError(
            f"A tensor of shape {a.shape} is not square for a right-hand side of shape {b.shape}."
        )
    solution = systems.solve(shapes.reshape(a, (size, size)), shapes.reshape(b, (b.size, 1)))
    return shapes.reshape(solution, shape)


@composite(
    np.linalg.tensorinv,
    samples=lambda draw: [
        call(draw.invertible(4, 4).reshape(2, 2, 4)),
        call(draw.invertible(4, 4).reshape(4, 2, 2), ind=1),
    ],
)
def tensorinv(a: Any, ind: int = 2) -> Array:
    a = as_array(a)
    if ind <= 0:
        raise InvalidValueError(f"ind must be positive, not {ind}.")
    inverse = systems.inverse(shapes.reshape(a, (math.prod(a.shape[ind:]), -1)))
    return shapes.reshape(inverse, a.shape[ind:] + a.shape[:ind])
