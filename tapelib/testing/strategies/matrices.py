"""Matrices built from their singular values, so that no draw has to be rejected."""

import math
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

from tapelib.core.keys import Shape
from tapelib.core.tensor import Tensor, constant
from tapelib.errors import InvalidValueError
from tapelib.testing.strategies.arguments import DTypes, Shapes, as_dtype, as_shape, strategy_of
from tapelib.testing.strategies.arrays import arrays

_REAL, _COMPLEX = np.dtype(float), np.dtype(complex)


def well_conditioned_matrices(
    shape: Shapes | None = None, dtype: DTypes = np.float64, max_condition: float = 10.0
) -> st.SearchStrategy[Tensor]:
    """Matrices of full rank whose condition number is at most `max_condition`.

    `shape` is `n` for a square matrix, `(..., m, n)`, or a strategy for either; by default n is
    1 to 4. The singular values stay apart, so that singular vectors have derivatives too.

    >>> from hypothesis import find
    >>> from tapelib.testing.strategies import well_conditioned_matrices
    >>> find(well_conditioned_matrices(2), lambda a: True)
    Tensor([[1., 0.],
            [0., 2.]], dtype=float64)
    """
    return _strategy(shape, dtype, max_condition, hermitian=False)


def positive_definite_matrices(
    shape: Shapes | None = None, dtype: DTypes = np.float64, max_condition: float = 10.0
) -> st.SearchStrategy[Tensor]:
    """`well_conditioned_matrices` that are exactly symmetric, or Hermitian, and positive definite.

    >>> from hypothesis import find
    >>> from tapelib.testing.strategies import positive_definite_matrices
    >>> np.linalg.eigvalsh(find(positive_definite_matrices(3), lambda a: True))
    Tensor([1., 2., 3.], dtype=float64)
    """
    return _strategy(shape, dtype, max_condition, hermitian=True)


def _strategy(shape: Any, dtype: Any, max_condition: float, hermitian: bool) -> Any:
    def as_matrix_shape(given: Any) -> Shape:
        sides = as_shape(given if np.iterable(given) else (given, given))
        if len(sides) < 2 or (hermitian and sides[-1] != sides[-2]):
            wanted = "(..., n, n)" if hermitian else "(..., m, n)"
            raise InvalidValueError(f"The shape of these matrices is n or {wanted}, not {given}.")
        return sides

    if not max_condition > 1:
        raise InvalidValueError(f"max_condition must be greater than 1, not {max_condition}.")
    shapes = strategy_of(as_matrix_shape, st.integers(1, 4) if shape is None else shape)
    return _matrices(shapes, strategy_of(as_dtype, dtype), max_condition, hermitian)


@st.composite
def _matrices(
    draw: st.DrawFn, shapes: Any, dtypes: Any, max_condition: float, hermitian: bool
) -> Tensor:
    shape, dtype = draw(shapes), draw(dtypes)
    if not math.prod(shape):
        return constant(np.zeros(shape, dtype))
    *batch, rows, columns = shape
    rank = min(rows, columns)
    # Rounding to `dtype` moves the least singular value by about eps times the greatest.
    spread = 0.9 * (min(max_condition, 0.02 / float(np.finfo(dtype).eps)) - 1)
    widest = spread / max(rank - 1, 1)
    gaps = draw(arrays((*batch, rank - 1), _REAL, ((min(widest / 4, 1), widest),)))
    values = np.cumsum(np.concatenate([np.ones((*batch, 1)), gaps], -1), -1)
    values *= draw(st.floats(0.25, 2))

    left = _orthonormal(draw, (*batch, rows, rank), dtype)
    right = left if hermitian else _orthonormal(draw, (*batch, columns, rank), dtype)
    matrix = (left * values[..., None, :]) @ right.conj().mT
    if hermitian:
        matrix = (matrix + matrix.conj().mT) / 2
    # Adding zero turns -0.0 into 0.0, which reads better in a report.
    return constant(matrix + 0.0, dtype)


def _orthonormal(draw: st.DrawFn, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Orthonormal columns, which shrink to those of the identity."""
    offsets = draw(arrays(shape, _COMPLEX if dtype.kind == "c" else _REAL, ((-3, 3),)))
    q, r = np.linalg.qr(np.eye(shape[-2], shape[-1]) + offsets)
    # With LAPACK's choice of signs, nearly every determinant would have the same one.
    return q * np.where(np.diagonal(r, 0, -2, -1).real < 0, -1, 1)[..., None, :]
