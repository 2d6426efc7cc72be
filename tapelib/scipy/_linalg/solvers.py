"""Factorisations and linear systems. Only the entries that SciPy reads have a derivative.

The `overwrite_` keywords permit SciPy to reuse an argument's memory, which is never done here.
"""

import functools
from typing import Any

import numpy as np
import scipy.linalg

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.core.storage import layout_of
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.checks import keep
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.casting import astype
from tapelib.ops.declaring.declare import constant_valued
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.ops.linalg import systems
from tapelib.ops.linalg.matmul import adjoint
from tapelib.ops.results.basic import same_type
from tapelib.ops.results.params import FLAG
from tapelib.scipy._declare import version_of
from tapelib.scipy._linalg import matrix_ops
from tapelib.scipy._linalg.matrix_ops import solve_triangle, swap_rows, triangle


def _require_finite(x: Array) -> Array:
    if not np.isfinite(x).all():
        raise InvalidValueError("array must not contain infs or NaNs")
    return x


_check_finite = constant_valued(
    _require_finite, 1, result=same_type(), name="scipy.linalg.require_finite", has_effects=True
)


def checked(x: Any, check_finite: bool) -> Array:
    x = as_array(x)
    if check_finite:
        _check_finite(x)
    return x


def square(a: Any, check_finite: bool) -> Array:
    a = np.atleast_2d(checked(a, check_finite))
    if a.shape[-1] != a.shape[-2]:
        raise InvalidValueError(f"Expected a square matrix, but got shape {a.shape}.")
    return a


def _right_side(b: Any, a: Array, check_finite: bool) -> tuple[Array, bool]:
    """`b` as a matrix for the system `a`, and whether it was a vector."""
    b = np.atleast_1d(checked(b, check_finite))
    columns = shapes.reshape(b, (*b.shape, 1)) if b.ndim == 1 else b
    if columns.shape[-2] != a.shape[-1]:
        raise InvalidValueError(f"The shapes {a.shape} and {b.shape} do not form a linear system.")
    return columns, b.ndim == 1


def _solution(x: Array, is_vector: bool) -> Array:
    return shapes.reshape(x, x.shape[:-1]) if is_vector else x


def _transposed(a: Array, trans: Any) -> tuple[Array, bool]:
    """`a` as LAPACK's `trans` code has it, and whether its triangles have changed places."""
    if trans in (0, "N"):
        return a, False
    if trans not in (1, "T", 2, "C"):
        raise InvalidValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}.")
    return shapes.matrix_transpose(a) if trans in (1, "T") else adjoint(a), True


@version_of(
    scipy.linalg,
    samples=lambda draw: [
        call(draw.invertible(3, 3), draw(3)),
        call(draw.invertible(3, 3), draw(3, 2), "T", True, True),
        call(draw.invertible(3, 3), draw(3), 2),
    ],
)
def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    a, flipped = _transposed(square(a, check_finite), trans)
    b, is_vector = _right_side(b, a, check_finite)
    x = solve_triangle(a, b, bool(lower) != flipped, bool(unit_diagonal), False)
    return _solution(x, is_vector)


def _definite_samples(draw: Draw) -> list[Sample]:
    return [call(draw.positive_definite(3, 3), lower) for lower in (False, True)]


@version_of(scipy.linalg, samples=_definite_samples)
def cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Array:
    return np.linalg.cholesky(square(a, check_finite), upper=not lower)


@functools.cache
def _keeps_other_triangle(in_place: bool) -> bool:
    """Whether cho_factor leaves it as it was or gives zeros, which depends on SciPy's version."""
    factor, _ = scipy.linalg.cho_factor(np.eye(2) + 1, overwrite_a=in_place)
    return bool(factor[1, 0])


@version_of(scipy.linalg, samples=_definite_samples)
def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, Any]:
    a = square(a, check_finite)
    factor = np.linalg.cholesky(a, upper=not lower)
    in_place = overwrite_a and a.ndim == 2 and a.dtype.char in "fdFD" and layout_of(a).flags.forc
    if _keeps_other_triangle(bool(in_place)):
        factor = factor + triangle(a, not lower, strict=True)
    return factor, np.full(a.shape[:-2], lower) if a.ndim > 2 else lower


def _solve_by_factor(factor: Array, b: Array, lower: bool) -> Array:
    first, second = (factor, adjoint(factor)) if lower else (adjoint(factor), factor)
    return solve_triangle(second, solve_triangle(first, b, True, False, False), False, False, False)


@version_of(
    scipy.linalg,
    samples=lambda draw: [
        call((draw.invertible(3, 3), True), draw(3)),
        call((draw.invertible(3, 3), False), draw(3, 2)),
    ],
)
def cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    factor, lower = c_and_lower
    factor = square(factor, check_finite)
    b, is_vector = _right_side(b, factor, check_finite)
    # For a stack, SciPy's cho_factor repeats the flag for each matrix.
    return _solution(_solve_by_factor(factor, b, bool(np.all(lower))), is_vector)


@version_of(scipy.linalg, samples=lambda draw: matrix_ops.pivoting_samples(draw)[:1])
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, Array]:
    a = checked(a, check_finite)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        unsupported("a matrix that is not square")
    packed, pivots = matrix_ops.lu(a)
    return packed, astype(pivots, np.int32)


@version_of(
    scipy.linalg,
    samples=lambda draw: [
        call((draw.invertible(3, 3), np.array([2, 2, 2])), draw(3), trans) for trans in range(3)
    ],
)
def lu_solve(
    lu_and_piv: Any, b: Any, trans: Any = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    packed, flipped = _transposed(square(lu_and_piv[0], False), trans)
    pivots = as_array(lu_and_piv[1])
    if pivots.shape[-1:] != packed.shape[-1:] or np.any(
        (pivots < 0) | (pivots >= pivots.shape[-1])
    ):
        raise InvalidValueError("The pivots do not fit the matrix. Pass what lu_factor returned.")
    x, is_vector = _right_side(b, packed, check_finite)
    x = x if flipped else swap_rows(x, pivots, False)
    x = solve_triangle(packed, x, True, not flipped, False)
    x = solve_triangle(packed, x, False, flipped, False)
    return _solution(swap_rows(x, pivots, True) if flipped else x, is_vector)


@version_of(
    scipy.linalg,
    samples=lambda draw: [
        call((1, 1), matrix_ops.banded_matrix(draw, 1, 1, 4), draw(4)),
        call((0, 2), matrix_ops.banded_matrix(draw, 0, 2, 4), draw(4, 2)),
    ],
)
def solve_banded(
    l_and_u: Any,
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    below, above = map(int, l_and_u)
    bands = checked(ab, check_finite)
    if bands.ndim < 2 or bands.shape[-2] != below + above + 1:
        raise InvalidValueError(
            f"With {below} bands below the diagonal and {above} above, `ab` needs "
            f"{below + above + 1} rows, but its shape is {bands.shape}."
        )
    b, is_vector = _right_side(b, bands, check_finite)
    return _solution(matrix_ops.solve_bands(bands, b, below, above, False), is_vector)


@version_of(
    scipy.linalg,
    samples=lambda draw: [call(draw(2, 4) / 4 + [[0], [3]], draw(4))],
    real_only=True,
)
def solveh_banded(
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> Array:
    half = checked(ab, check_finite)
    if half.ndim != 2:
        unsupported("a stack of matrices")
    keep(_banded_factor(half, bool(lower)))
    width, sign = len(half) - 1, 1 if lower else -1
    diagonal, *given = half[::sign]
    mirrored = [np.roll(conjugate(band), sign * n) for n, band in enumerate(given, 1)]
    bands = np.stack([*mirrored[::-1], diagonal.real, *given][::sign])
    return solve_banded((width, width), bands, b, check_finite=check_finite)


# It is run only for its error, if the matrix is not positive definite.
_banded_factor = constant_valued(
    lambda half, lower: scipy.linalg.cholesky_banded(half, lower=lower).astype(half.dtype),
    1,
    "lower",
    name="scipy.linalg.banded_factor",
    result=same_type(FLAG)._replace(core_ranks=None),
    traits={"raises"},
)


def _solve_assuming(a: Array, b: Array, structure: str | None, lower: bool, flip: bool) -> Array:
    if flip:
        a, lower = shapes.matrix_transpose(a), not lower
    match structure:
        case None | "gen" | "general" | "banded":
            return systems.solve(a, b)
        case "pos" | "positive definite":
            return _solve_by_factor(np.linalg.cholesky(a, upper=not lower), b, lower)
        case "sym" | "symmetric":
            mirrored = shapes.matrix_transpose(triangle(a, lower, strict=True))
            return systems.solve(triangle(a, lower) + mirrored, b)
        case "her" | "hermitian":
            return systems.solve(matrix_ops.hermitian(a, lower), b)
        case "lower triangular" | "upper triangular":
            return solve_triangle(a, b, (structure == "lower triangular") != flip, False, False)
        case "diagonal" | "tridiagonal":
            size, width = a.shape[-1], int(structure == "tridiagonal")
            rows, _ = matrix_ops.rows_of_bands(size, width, width)
            return matrix_ops.solve_bands(a[..., rows, np.arange(size)], b, width, width, False)
    raise InvalidValueError(f"{structure} is not a recognized matrix structure.")


@version_of(
    scipy.linalg,
    samples=lambda draw: [
        call(draw.invertible(3, 3), draw(3)),
        call(draw.invertible(3, 3), draw(3, 2), assume_a="sym"),
        call(draw.positive_definite(3, 3), draw(3), lower=True, assume_a="her"),
        call(draw.positive_definite(3, 3), draw(3), assume_a="pos"),
    ],
)
def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Array:
    a = square(a, check_finite)
    b, is_vector = _right_side(b, a, check_finite)
    if transposed and "c" in (a.dtype.kind, b.dtype.kind):
        unsupported("transposed=True for a complex system")
    return _solution(_solve_assuming(a, b, assume_a, bool(lower), bool(transposed)), is_vector)


@version_of(scipy.linalg, samples=lambda draw: [call(draw.invertible(3, 3))])
def inv(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> Array:
    a = square(a, check_finite)
    if assume_a is None:
        return systems.inverse(a)
    return _solve_assuming(a, np.eye(a.shape[-1], dtype=a.dtype), assume_a, bool(lower), False)


@version_of(
    scipy.linalg,
    samples=lambda draw: [call(draw.invertible(3, 3), draw.invertible(2, 2), draw(3, 2))],
)
def solve_sylvester(a: Any, b: Any, q: Any) -> Array:
    return matrix_ops.sylvester(square(a, True), square(b, True), checked(q, True))


@version_of(scipy.linalg, samples=lambda draw: [call(draw.invertible(3, 3), draw(3, 3))])
def solve_continuous_lyapunov(a: Any, q: Any) -> Array:
    a = square(a, True)
    return matrix_ops.sylvester(a, adjoint(a), square(q, True))
