"""Linear solves by a factorisation of the Jacobian, dense or sparse."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.errors import InvalidValueError
from tapelib.transforms.implicit.products import Method, Products, load_scipy, singular
from tapelib.transforms.jacobian import jacobian
from tapelib.transforms.sparse.derivatives import sparse_jacobian

# J counts as sparse if a typical row has at most this many entries, and as a stencil if the rows
# that were sampled have at most that many diagonals between them.
_ROW, _DIAGONALS = 300, 64

Inverse = Callable[[Array, bool], Array]


def dense(products: Products) -> Method:
    def factorise(matrix: Array) -> Inverse:
        # NumPy has no factorisation to keep. Refinement makes the inverse as accurate as one.
        inverse = np.linalg.inv(matrix)
        return lambda sides, transposed: sides @ (inverse if transposed else inverse.T)

    return _refining(jacobian(products.f)(products.z), factorise, products.f.eps)


def sparse(products: Products) -> Method | None:
    splu = load_scipy("sparse.linalg").splu

    def factorise(matrix: Array) -> Inverse:
        lu = splu(matrix.tocsc())
        return lambda sides, transposed: lu.solve(sides.T, "T" if transposed else "N").T

    matrix = _sparse_matrix(products)
    return None if matrix is None else _refining(matrix, factorise, products.f.eps)


def _sparse_matrix(products: Products) -> Any:
    """J, or None if it has too many entries."""
    size, transposed = products.z.size, products.has_reverse
    offsets = [
        np.flatnonzero(products.times(np.eye(1, size, line)[0], transposed)) - line
        for line in [0, size - 1, *np.random.default_rng(0).integers(size, size=14)]
    ]
    if np.median(list(map(len, offsets))) > _ROW:
        return None
    # The recorded ops show no pattern in a black box, such as a primitive for a sparse matrix. But
    # on a grid, a few rows show all the diagonals.
    diagonals = np.unique(np.concatenate(offsets)) * (1 if transposed else -1)
    if 0 < len(diagonals) <= _DIAGONALS:
        ones = np.ones((len(diagonals), size))
        stencil = load_scipy("sparse").dia_array((ones, diagonals), shape=(size, size))
        matrix = _with_pattern(products, stencil)
        if matrix is not None and _is_whole(matrix, products):
            return matrix
    return _with_pattern(products, None)


def _with_pattern(products: Products, sparsity: Any) -> Any:
    try:
        matrix = sparse_jacobian(products.f, sparsity=sparsity)(products.z)
    except InvalidValueError:
        return None
    matrix.eliminate_zeros()
    return matrix


def _is_whole(matrix: Any, products: Products) -> bool:
    """Whether a guessed pattern has missed nothing, even in a row or column with small units."""
    transposed = products.has_reverse
    _, rows, columns = _balanced(matrix)
    a, units = (matrix.T, rows) if transposed else (matrix, columns)
    vector = units * np.random.default_rng(0).uniform(1, 2, len(units))
    errors = abs(a @ vector - products.times(vector, transposed))
    return bool(np.all(errors <= 1e-13 * (abs(a) @ vector)))


def _refining(matrix: Array, factorise: Callable[[Array], Inverse], eps: float) -> Method:
    if not np.isfinite(abs(matrix).max()):
        raise singular("holds NaN or infinity, and so is as good as singular")
    matrix, rows, columns = _balanced(matrix)
    magnitudes = abs(matrix)
    try:
        inverse = factorise(matrix)
    except (np.linalg.LinAlgError, RuntimeError):
        raise singular("is singular") from None
    if not (condition := _condition(magnitudes, inverse)) < 0.05 / eps:
        raise singular(f"is numerically singular, with a condition number of {condition:.0e}")

    def method(sides: Array, transposed: bool) -> Array | None:
        a, before, after = (matrix.T, columns, rows) if transposed else (matrix, rows, columns)
        left = sides = sides * before
        solutions = np.zeros_like(sides)
        for count in range(5):
            solutions += inverse(left, transposed)
            left = sides - (a @ solutions.T).T
            terms = (magnitudes.T if transposed else magnitudes) @ abs(solutions).T
            if count and np.all(abs(left).max(axis=1) <= 1e-13 * terms.max(axis=0)):
                return solutions * after
        return None

    return method


def _balanced(matrix: Array) -> tuple[Array, Array, Array]:
    """The matrix with rows and columns of about one size, and the factors that make it so.

    Pivoting goes by size, and must not be misled by units. Powers of two round nothing.
    """

    def factors(largest: Array) -> Array:
        largest = largest if isinstance(largest, np.ndarray) else largest.toarray().ravel()
        return np.ldexp(1.0, -(np.frexp(largest)[1] // 2))

    rows, columns = np.ones((2, matrix.shape[0]))
    for _ in range(12):
        magnitudes = abs(matrix)
        down, across = factors(magnitudes.max(axis=1)), factors(magnitudes.max(axis=0))
        if np.all(down == 1) and np.all(across == 1):
            break
        matrix, rows, columns = matrix * down[:, None] * across, rows * down, columns * across
    return matrix, rows, columns


def _condition(magnitudes: Array, inverse: Inverse) -> float:
    """An estimate of the spectral radius of |J⁻¹||J|, the condition number in the best units."""
    vector = np.random.default_rng(0).uniform(0.5, 1, magnitudes.shape[0])
    # If J is nearly singular, these are the signs of the combination of rows that nearly cancels.
    signs = np.copysign(1, inverse(vector[None], True))
    for _ in range(4):
        vector = abs(inverse(signs * (magnitudes @ (vector / vector.max())), False))[0]
    return vector.max()
