"""`numpy.linalg`."""

from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.numpy._declare import composite, unsupported
from tapelib.numpy._reductions import squared_modulus
from tapelib.ops import linalg, shapes
from tapelib.ops.matmul import adjoint
from tapelib.ops.table import call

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
        return linalg.solve(a, b)
    columns = linalg.solve(a, shapes.reshape(b, (*b.shape, 1)))
    return shapes.reshape(columns, columns.shape[:-1])


@composite(np.linalg.inv, samples=lambda draw: [call(draw.invertible(2, 3, 3))])
def inv(a: Any) -> Array:
    return linalg.inverse(as_array(a))


@composite(np.linalg.slogdet, samples=lambda draw: [call(draw.invertible(2, 3, 3))])
def slogdet(a: Any) -> Any:
    return _SlogdetResult(*linalg.slogdet(as_array(a)))


@composite(
    np.linalg.cholesky,
    samples=lambda draw: [
        call(draw.positive_definite(3, 3), upper=upper) for upper in (False, True)
    ],
)
def cholesky(a: Any, /, *, upper: bool = False) -> Array:
    a = as_array(a)
    return adjoint(linalg.cholesky(adjoint(a))) if upper else linalg.cholesky(a)


@composite(np.linalg.norm, samples=lambda draw: [call(draw(2, 3)), call(draw(2, 3), axis=1)])
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    if ord is not None:
        unsupported(f"ord={ord!r}")
    return np.sqrt(np.sum(squared_modulus(as_array(x)), axis, keepdims=keepdims))
