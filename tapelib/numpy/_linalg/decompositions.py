"""The decompositions of `numpy.linalg`, the pseudoinverse and least squares."""

from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array, as_operand
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import as_floats, in_dtype
from tapelib.numpy._dispatch.declare import UNSET, as_in_numpy, composite, unsupported
from tapelib.numpy._dispatch.layouts import with_layout_of
from tapelib.numpy._linalg.systems import require_square
from tapelib.numpy._statistics.reductions import squared_modulus
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.ops.linalg import eigen, pseudoinverse, spectra
from tapelib.ops.linalg import qr as qr_ops
from tapelib.ops.linalg import svd as svd_ops
from tapelib.ops.linalg.matmul import adjoint

# NumPy does not export its named tuples.
_EigResult: Any = type(np.linalg.eig([[1]]))
_EighResult: Any = type(np.linalg.eigh([[1]]))
_QRResult: Any = type(np.linalg.qr([[1]]))
_SVDResult: Any = type(np.linalg.svd([[1]]))


@composite(np.linalg.eig, samples=eigen.general_samples)
def eig(a: Any) -> Any:
    return _EigResult(*eigen.eig(as_array(a)))


@composite(np.linalg.eigvals, samples=eigen.general_samples)
def eigvals(a: Any) -> Array:
    # The values are in no fixed order, so their vectors have to come from the same computation.
    return eigen.eig(as_array(a))[0]


def _triangle_samples(draw: Draw) -> list[Sample]:
    return [call(draw(2, 2)), call(draw(3, 3), UPLO="u")]


@composite(np.linalg.eigh, samples=_triangle_samples)
def eigh(a: Any, UPLO: str = "L") -> Any:
    return _EighResult(*eigen.eigh(as_array(a), UPLO.upper()))


@composite(np.linalg.eigvalsh, samples=_triangle_samples)
def eigvalsh(a: Any, UPLO: str = "L") -> Array:
    return eigen.eigvalsh(as_array(a), UPLO.upper())


@composite(
    np.linalg.qr,
    samples=lambda draw: [call(draw(3, 2), mode) for mode in ("reduced", "complete", "r")],
)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        unsupported(f"mode={mode!r}")
    q, r = qr_ops.qr(as_array(a), "reduced" if mode == "r" else mode)
    return r if mode == "r" else _QRResult(q, r)


@composite(
    np.linalg.svd,
    samples=lambda draw: [
        call(draw(2, 2)),
        call(draw(4, 2), full_matrices=False),
        call(draw(2, 4), compute_uv=False),
        call(draw(2, 3, 3), hermitian=True),
        call(draw(3, 3), compute_uv=False, hermitian=True),
    ],
)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    a = as_array(a)
    if hermitian:
        arguments: Any = (a, full_matrices, compute_uv, True), {}
        return with_layout_of(np.linalg.svd, arguments, _hermitian_svd(a, compute_uv), True)
    if compute_uv:
        return _SVDResult(*svd_ops.svd(a, bool(full_matrices)))
    return svd_ops.singular_values(a)


def _hermitian_svd(a: Array, compute_uv: bool) -> Any:
    w, v = eigen.eigh(a, "L") if compute_uv else (eigen.eigvalsh(a, "L"), None)
    stack = np.indices(w.shape, sparse=True)[:-1]
    order = (*stack, np.argsort(abs(w))[..., ::-1])
    # Unlike `abs`, this keeps the slope at a zero, where the product of the factors needs it.
    signs = np.copysign(1, shapes.stop_gradient(w))
    s = (w * signs)[order]
    if v is None:
        return s
    u = shapes.matrix_transpose(shapes.matrix_transpose(v)[order])
    return _SVDResult(u, s, adjoint(u * signs[order][..., None, :]))


as_in_numpy(np.linalg.svdvals, samples=lambda draw: [call(draw(2, 3, 2))])


def _truncates(rcond: Array, dtype: np.dtype[Any]) -> bool:
    """Whether this cutoff can drop singular values that are more than rounding errors."""
    return bool(np.any(rcond > spectra.resolution(dtype)))


def _with_a_small_value(draw: Draw, rows: int) -> Array:
    """A matrix with three columns, whose last singular value is about a quarter of the others."""
    return draw(rows, 3) / 8 + (np.eye(rows, 3) * [4, 4, 1]).astype(draw.dtype)


@composite(
    np.linalg.pinv,
    samples=lambda draw: [
        call(draw(2, 3, 2)),
        call(draw.invertible(3, 3), hermitian=True, rtol=None),
        call(_with_a_small_value(draw, 4).T, 0.5),
        call(np.stack([_with_a_small_value(draw, 3)] * 2), rtol=[0.01, 0.5]),
    ],
)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = UNSET) -> Array:
    a = as_floats(a)
    if rcond is not None and rtol is not UNSET:
        raise InvalidValueError("`rtol` and `rcond` can't be both set.")
    if rcond is None:
        rcond = 1e-15 if rtol is UNSET else rtol
    if rcond is None:
        rcond = max(a.shape[-2:]) * np.finfo(a.dtype).eps
    # The result is constant in the cutoff, between its jumps.
    rcond = shapes.stop_gradient(as_array(rcond))
    if hermitian:
        require_square(a)
        a = eigen.hermitian_from(a, "L")
    rank = min(a.shape[-2:], default=0)
    return pseudoinverse.pseudoinverse(a, rcond, rank, _truncates(rcond, a.dtype))


@composite(
    np.linalg.lstsq,
    samples=lambda draw: [
        call(draw(4, 2), draw(4)),
        call(draw(2, 3), draw(2, 2), rcond=-1),
        call(draw.real(4, 2), draw(4, 2)),
        call(_with_a_small_value(draw, 4), draw(4), 0.5),
    ],
)
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Array, Array, Any, Array]:
    a, b = as_floats(a), as_floats(b)
    columns = shapes.reshape(b, (*b.shape, 1)) if b.ndim == 1 else b
    rcond = None if rcond is None else float(shapes.stop_gradient(as_operand(rcond)))
    truncating = rcond is not None and _truncates(rcond, a.dtype)
    x, rank = pseudoinverse.least_squares(a, columns, rcond, truncating)
    rank, real = np.int32(int(rank)), np.finfo(x.dtype).dtype
    if rank == a.shape[1] < a.shape[0]:
        residuals = np.sum(squared_modulus(columns - a @ x), 0)
    else:
        residuals = np.empty(0, real)
    s = svd_ops.singular_values(in_dtype(a, np.promote_types(a.dtype, real)))
    return shapes.reshape(x, x.shape[:1]) if b.ndim == 1 else x, residuals, rank, s
