"""SciPy's forms of the decompositions that NumPy has too."""

from typing import Any

import numpy as np
import scipy.linalg

from tapelib.core.op import Array
from tapelib.core.overrides import load
from tapelib.numpy._dispatch.arguments import as_floats, in_dtype
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.ops.arrays import shapes
from tapelib.ops.linalg.matmul import adjoint
from tapelib.plumbing import forking
from tapelib.scipy._declare import stock
from tapelib.scipy._linalg import matrices, matrix_ops
from tapelib.scipy._linalg.solvers import checked, square
from tapelib.scipy._values import double, on_values, take


def _phases(vectors: Array, wanted: Array) -> Array:
    """Constant factors that turn each column into that of another routine."""
    overlaps = np.sum(np.conj(shapes.stop_gradient(vectors)) * wanted, -2, keepdims=True)
    return np.where(overlaps == 0, 1, np.sign(overlaps))


@stock(scipy.linalg.svd)
def _svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    a = checked(a, check_finite)
    if not compute_uv:
        return np.linalg.svd(a, compute_uv=False)
    u, s, vh = np.linalg.svd(a, full_matrices)
    if lapack_driver == "gesdd":
        return u, s, vh
    theirs = on_values(lambda a: scipy.linalg.svd(a, full_matrices, lapack_driver=lapack_driver), a)
    return u * _phases(u, theirs[0]), s, vh * _phases(vh.mT, theirs[2].mT).mT


@stock(scipy.linalg.qr)
def _qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> Any:
    a, order = checked(a, check_finite), ()
    if mode not in ("full", "economic", "r") or (pivoting and a.ndim > 2):
        unsupported(f"mode={mode!r} and pivoting={pivoting}")
    if pivoting:
        order = on_values(lambda a: scipy.linalg.qr(a, mode="r", pivoting=True)[1:], a)
        a = take(a, (slice(None), *order))
    q, r = np.linalg.qr(a, "complete" if mode == "full" else "reduced")
    if mode != "r":
        return q, r, *order
    return np.pad(r, [(0, m - n) for m, n in zip(a.shape, r.shape, strict=True)]), *order


@stock(scipy.linalg.lu)
def _lu(
    a: Any,
    permute_l: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    p_indices: bool = False,
) -> Any:
    a = checked(a, check_finite)
    if p_indices or a.shape != a.shape[-1:] * 2:
        unsupported("p_indices, or anything but one square matrix")
    packed, pivots = matrix_ops.lu(a)
    pivots, unit = pivots.astype(np.int32), np.eye(len(a), dtype=packed.dtype)
    lower, upper = np.tril(packed, -1) + unit, np.triu(packed)
    if permute_l:
        return matrix_ops.swap_rows(lower, pivots, True), upper
    return matrix_ops.swap_rows(unit.real, pivots, True), lower, upper


def _in_order_of(values: Array, wanted: Array) -> Array:
    """For each of the `wanted` eigenvalues, the place of one of the `values` that is as near."""
    return forking.import_module("scipy.optimize").linear_sum_assignment(
        abs(wanted[:, None] - values)
    )[1]


@stock(scipy.linalg.eig)
def _eig(
    a: Any,
    b: Any = None,
    left: bool = False,
    right: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    homogeneous_eigvals: bool = False,
) -> Any:
    a, b = square(a, check_finite), None if b is None else square(b, check_finite)
    if homogeneous_eigvals or a.ndim > 2:
        unsupported("homogeneous_eigvals, or a stack")
    wanted, *theirs = on_values(lambda a, b: scipy.linalg.eig(a, b, left), a, b)
    standard = a if b is None else np.linalg.solve(b, a)
    values, vectors = np.linalg.eig(standard) if left or right else (np.linalg.eigvals(standard), a)
    order = on_values(_in_order_of, values, wanted)
    values, vectors = in_dtype(values[order], wanted.dtype), vectors[:, order]
    found = [vectors] * right
    if left:
        duals = adjoint(np.linalg.inv(vectors if b is None else b @ vectors))
        # As LAPACK leaves them: of length one, with the largest entry real.
        largest = np.take_along_axis(duals, np.argmax(abs(duals), 0, keepdims=True), 0)
        found.insert(0, duals * np.conj(largest) / (abs(largest) * np.linalg.norm(duals, axis=0)))
    found = [ours * _phases(ours, other) for ours, other in zip(found, theirs, strict=False)]
    # SciPy's vectors are real if all the values are.
    found = [ours.real if theirs[0].dtype.kind == "f" else ours for ours in found]
    return (values, *found) if found else values


@stock(scipy.linalg.pinv)
def _pinv(
    a: Any, *, atol: Any = None, rtol: Any = None, return_rank: bool = False, check_finite: Any = 1
) -> Any:
    a = as_floats(checked(a, check_finite))
    rtol = max(a.shape[-2:]) * np.finfo(a.dtype).eps if rtol is None else rtol
    if atol or return_rank:
        values = np.linalg.svd(shapes.stop_gradient(a), compute_uv=False)
        rtol = rtol + atol / values[..., 0] if atol else rtol
    inverse = np.linalg.pinv(a, rtol)
    if not return_rank:
        return inverse
    return inverse, np.sum((rtol * values[..., 0])[..., None] < values, -1)


@stock(scipy.linalg.pinvh)
def _pinvh(
    a: Any, atol: Any = None, rtol: Any = None, lower: bool = True, *rest: Any, **options: Any
) -> Any:
    a = as_floats(a)
    half = np.tril(a, -1) if lower else np.triu(a, 1)
    whole = half + half.conj().mT + np.eye(a.shape[-1], dtype=a.dtype) * a.real
    options |= dict(zip(("return_rank", "check_finite"), rest, strict=False))
    return _pinv(whole, atol=atol, rtol=rtol, **options)


@stock(scipy.linalg.lstsq)
def _lstsq(
    a: Any,
    b: Any,
    cond: Any = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: Any = None,
) -> Any:
    a, b = as_floats(checked(a, check_finite)), as_floats(checked(b, check_finite))
    if a.ndim > 2 or b.ndim > 2:
        unsupported("a stack of matrices")
    x = np.linalg.pinv(a, np.finfo(a.dtype).eps if cond is None else cond) @ b
    # Which residues there are depends on the rank, the driver and SciPy's version.
    residues, rank = on_values(
        lambda a, b: scipy.linalg.lstsq(a, b, cond, lapack_driver=lapack_driver)[1:3], a, b
    )
    if np.size(residues):
        errors = b - a @ x
        residues = np.where(np.isnan(residues), np.nan, np.sum((errors * np.conj(errors)).real, 0))[
            ()
        ]
    return x, residues, rank, None if lapack_driver == "gelsy" else np.linalg.svdvals(a)


@stock(scipy.linalg.solve_toeplitz)
def _solve_toeplitz(c_or_cr: Any, b: Any, check_finite: bool = True) -> Array:
    column, row = c_or_cr if isinstance(c_or_cr, tuple) else (c_or_cr, None)
    return np.linalg.solve(double(matrices.toeplitz(column, row)), checked(b, check_finite))


@stock(scipy.linalg.eigh_tridiagonal)
def _eigh_tridiagonal(d: Any, e: Any, eigvals_only: bool = False, *args: Any, **kwargs: Any) -> Any:
    d, e, size = double(d), double(e), len(d)
    values, vectors = on_values(
        lambda d, e: scipy.linalg.eigh_tridiagonal(d, e, False, *args, **kwargs), d, e
    )
    if len(values) == size and not eigvals_only:
        values, ours = np.linalg.eigh(np.diag(d) + np.diag(e, -1))
        return values, ours * _phases(ours, vectors)
    spectra = load("scipy._sparse.spectra")
    values, vectors = spectra.eigenpairs(values, vectors, spectra.tridiagonal(d, e), None)
    return values if eigvals_only else (values, vectors)
