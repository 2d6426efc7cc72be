"""Functions of a matrix, matrices with a pattern, and what `numpy.linalg` has under other names."""

from typing import Any

import numpy as np
import scipy.linalg

from tapelib.core.op import Array
from tapelib.core.operands import as_array, holds_tensor
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.casting import astype
from tapelib.ops.arrays.indexing import write_part
from tapelib.ops.declaring.declare import constant_valued
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.ops.linalg.matmul import adjoint
from tapelib.ops.results.matrices import signs_of_vectors
from tapelib.scipy._declare import version_of
from tapelib.scipy._linalg import matrix_ops
from tapelib.scipy._linalg.matrix_ops import hermitian, solve_triangle
from tapelib.scipy._linalg.solvers import checked, square


def _matrix_argument(a: Any) -> Array:
    """A lone number counts as a matrix. SciPy's kernel refuses any other wrong shape."""
    a = as_array(a)
    if a.ndim < 2 and a.size == 1:
        return np.atleast_2d(astype(a, np.promote_types(a.dtype, float)))
    return a


@version_of(scipy.linalg, samples=lambda draw: [call(draw(2, 2)), call(draw())])
def expm(A: Any) -> Array:
    return matrix_ops.exponential(_matrix_argument(A))


@version_of(scipy.linalg, samples=lambda draw: [call(draw.positive_definite(3, 3))])
def sqrtm(A: Any, *args: Any, **options: Any) -> Array:
    if args or options:
        unsupported("disp or blocksize")
    return matrix_ops.square_root(_matrix_argument(A))


@version_of(scipy.linalg, samples=lambda draw: [call(draw.positive_definite(3, 3))])
def logm(A: Any, *args: Any, **options: Any) -> Array:
    if args or options:
        unsupported("disp")
    a = _matrix_argument(A)
    result = matrix_ops.logarithm(a)
    # The derivative of a complex result has to be complex too.
    return result if result.dtype.kind == a.dtype.kind else matrix_ops.logarithm(a + 0j)


@version_of(
    scipy.linalg, samples=lambda draw: [call(draw.positive_definite(3, 3) / 16, draw.real() / 2)]
)
def fractional_matrix_power(A: Any, t: Any) -> Array:
    if not holds_tensor(t) and t == int(t):
        return np.linalg.matrix_power(as_array(A), int(t))
    a = as_array(A) * np.float64(1)
    # In place of an eigenvalue of zero, `logm` takes a tiny one.
    is_pole = (np.linalg.slogdet(shapes.stop_gradient(a))[0] == 0) & (t < 0)
    return expm(t * logm(a)) * np.where(is_pole, np.nan, 1)[..., None, None]


@version_of(scipy.linalg, samples=lambda draw: [call(draw(2, 3), draw(), [[1], [2]], draw(2))])
def block_diag(*arrs: Any) -> Array:
    blocks = [np.atleast_2d(as_array(block)) for block in arrs]
    batch = np.broadcast_shapes(*(block.shape[:-2] for block in blocks))
    corners = np.cumsum([(0, 0), *(block.shape[-2:] for block in blocks)], 0).tolist()
    result = np.zeros((*batch, *corners[-1]), np.result_type(*(block.dtype for block in blocks)))
    for block, start, end in zip(blocks, corners, corners[1:], strict=False):
        result = write_part(block, result, None, (..., *map(slice, start, end)), True)
    return result


def _vector(v: Any) -> Array:
    v = np.atleast_1d(as_array(v))
    if v.ndim > 1:
        # SciPy flattens these or takes them as a stack, depending on its version.
        unsupported("an argument of more than one dimension")
    return v


@version_of(scipy.linalg, samples=lambda draw: [call(draw(3)), call(draw(2), draw(4))])
def toeplitz(c: Any, r: Any = None) -> Array:
    c = _vector(c)
    r = conjugate(c) if r is None else _vector(r)
    entries = np.concatenate([r[:0:-1], c])
    return entries[np.subtract.outer(np.arange(len(c)), np.arange(len(r))) + len(r) - 1]


@version_of(scipy.linalg, samples=lambda draw: [call(draw(3))])
def circulant(c: Any) -> Array:
    c = _vector(c)
    return c[np.subtract.outer(np.arange(len(c)), np.arange(len(c)))]


@version_of(scipy.linalg, samples=lambda draw: [call(draw(3)), call(draw(2), draw(4))])
def hankel(c: Any, r: Any = None) -> Array:
    c = _vector(c)
    r = np.zeros(c.shape, c.dtype) if r is None else _vector(r)
    return np.concatenate([c, r[1:]])[np.add.outer(np.arange(len(c)), np.arange(len(r)))]


@version_of(scipy.linalg, samples=lambda draw: [call(draw(3, 3))])
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    a = square(a, check_finite)
    # SciPy returns double precision, in which a determinant is less likely to overflow.
    return np.linalg.det(astype(a, np.promote_types(a.dtype, float)))


def _scale_for_squares(a: Array) -> Array:
    """A constant to divide `a` by, so that all its squares that count are in range.

    It is as close to 1 as will do, since the derivatives are multiplied and divided by it too.
    """
    limits = np.finfo(a.dtype)
    least = np.sqrt(limits.smallest_normal) / limits.eps
    largest = np.max(abs(shapes.stop_gradient(a)))
    largest = np.where((largest > 0) & (largest < np.inf), largest, 1)
    return largest / np.clip(largest, least, 1 / least)


@version_of(scipy.linalg, samples=lambda draw: [call(draw(2, 3)), call(draw(2, 3), axis=0)])
def norm(
    a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True
) -> Array:
    a = checked(a, check_finite)
    is_euclidean = not isinstance(ord, Tensor) and ord in (None, 2)
    is_vector = a.ndim == 1 and a.size and a.dtype.char in "fdFD"
    # For these alone SciPy asks BLAS, whose squares neither overflow nor vanish.
    if is_euclidean and is_vector and axis is None and not keepdims:
        scale = _scale_for_squares(a)
        return np.linalg.norm(a / scale) * scale
    return np.linalg.norm(a, ord, axis, keepdims)


def _signs_kernel(vectors: Array, a: Array, b: Array, options: tuple[Any, ...]) -> Array:
    _, wanted = scipy.linalg.eigh(a, b if b.ndim else None, check_finite=False, **dict(options))
    overlaps = np.sum(wanted.conj() * vectors, -2, keepdims=True).real
    return np.where(overlaps < 0, -1, 1).astype(overlaps.dtype)


# NumPy and SciPy call different LAPACK routines, which choose the signs of eigenvectors apart.
_signs_of_scipy = constant_valued(
    _signs_kernel, 3, "options", name="scipy.linalg.eigenvector_signs", result=signs_of_vectors
)


def _standard_form(a: Array, b: Array, lower: bool) -> tuple[Array, Array]:
    """The matrix with the eigenvalues of A v = w B v, and the lower Cholesky factor of B."""
    factor = np.linalg.cholesky(b if lower else adjoint(b))
    left = solve_triangle(factor, hermitian(a, lower), True, False, False)
    return solve_triangle(factor, adjoint(left), True, False, False), factor


def _eigen_samples(draw: Draw) -> list[Sample]:
    spread = np.diag([0, 5, 10]).astype(draw.dtype)
    return [
        call(draw(3, 3) + spread),
        call(
            draw(3, 3) + spread, draw.positive_definite(3, 3), lower=False, subset_by_index=(0, 1)
        ),
    ]


@version_of(scipy.linalg, samples=_eigen_samples, real_only=True)
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Any:
    if type != 1 or subset_by_value is not None:
        unsupported("type=2, type=3 or subset_by_value")
    a = square(a, check_finite)
    b = None if b is None else square(b, check_finite)
    subset = None if subset_by_index is None else tuple(map(int, subset_by_index))
    if subset and not 0 <= subset[0] <= subset[1] < a.shape[-1]:
        raise InvalidValueError(f"subset_by_index={subset} does not fit the shape {a.shape}.")
    chosen = slice(subset[0], subset[1] + 1) if subset else slice(None)
    standard, factor = (a, None) if b is None else _standard_form(a, b, lower)
    part: Any = "L" if lower else "U"
    if eigvals_only:
        return np.linalg.eigvalsh(standard, part)[..., chosen]
    values, vectors = np.linalg.eigh(standard, part)
    vectors = vectors[..., chosen]
    if factor is not None:
        vectors = solve_triangle(adjoint(factor), vectors, False, False, False)
    options = (("lower", lower), ("subset_by_index", subset), ("driver", driver))
    signs = _signs_of_scipy(vectors, a, np.False_ if b is None else b, options)
    return values[..., chosen], vectors * signs


@version_of(scipy.linalg, samples=_eigen_samples)
def eigvalsh(a: Any, b: Any = None, **options: Any) -> Array:
    return eigh(a, b, eigvals_only=True, **options)


@version_of(scipy.linalg, samples=lambda draw: [call(draw(3, 2))])
def svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return np.linalg.svd(checked(a, check_finite), compute_uv=False)
