"""`numpy.linalg` on CuPy arrays."""

import functools
from collections.abc import Callable
from typing import Any

import cupy
import cupyx
import numpy as np

from tapelib.runtime.gpu.memory import Declined, Raw, on_card, promoted


def _as_numpy_does(function: Callable[..., Any], matrices: int = 1) -> Callable[..., Any]:
    """In double precision whatever the dtype, and with an error where CuPy would carry on."""

    def call(*args: Any, **options: Any) -> Any:
        dtype = promoted(*args[:matrices])
        dtype = dtype if dtype.kind in "fc" else np.dtype(float)
        wide = [on_card(x, np.promote_types(dtype, float)) for x in args[:matrices]]
        # cuSOLVER does not say what comes of a NaN.
        if not all(x.size for x in wide) or not cupy.isfinite(wide[0]).all():
            raise Declined
        with cupyx.errstate(linalg="raise"):
            found = function(*wide, *args[matrices:], **options)

        def narrowed(y: Raw) -> Raw:
            return on_card(y, dtype if y.dtype.kind == "c" else np.finfo(dtype).dtype)

        return tuple(map(narrowed, found)) if isinstance(found, tuple) else narrowed(found)

    return call


def stacked_alike(a: Raw, b: Raw) -> list[Raw]:
    """CuPy's solvers do not broadcast."""
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return [cupy.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b)]


def _solve(a: Raw, b: Raw) -> Raw:
    return cupy.linalg.solve(*stacked_alike(a, b))


def _to_positive(row: Raw) -> Raw:
    """The factors that make these entries, one of each vector, real and positive.

    The rules for complex vectors assume that this row is real, as LAPACK leaves it. cuSOLVER has no
    such convention, and uses another algorithm for a stack than for one matrix.
    """
    return cupy.where(row == 0, 1, cupy.sign(row).conj())


def _eigh(a: Raw, triangle: str) -> tuple[Raw, Raw]:
    w, v = cupy.linalg.eigh(a, triangle)
    return w, v * _to_positive(v[..., 0 if triangle == "L" else -1, None, :])


def _svd(a: Raw, full_matrices: bool = True) -> tuple[Raw, Raw, Raw]:
    u, s, vh = cupy.linalg.svd(a, full_matrices)
    count, is_wide = s.shape[-1], a.shape[-2] < a.shape[-1]
    factors = _to_positive(u[..., 0, :] if is_wide else vh[..., 0].conj())
    u[..., :count] *= factors[..., None, :]
    vh[..., :count, :] *= factors.conj()[..., None]
    return u, s, vh


LINALG = {
    np.linalg.cholesky: _as_numpy_does(cupy.linalg.cholesky),
    np.linalg.det: _as_numpy_does(cupy.linalg.det),
    np.linalg.eigh: _as_numpy_does(_eigh),
    np.linalg.eigvalsh: _as_numpy_does(cupy.linalg.eigvalsh),
    np.linalg.inv: _as_numpy_does(cupy.linalg.inv),
    np.linalg.qr: _as_numpy_does(cupy.linalg.qr),
    np.linalg.slogdet: _as_numpy_does(cupy.linalg.slogdet),
    np.linalg.solve: _as_numpy_does(_solve, matrices=2),
    np.linalg.svd: _as_numpy_does(_svd),
    np.linalg.svdvals: _as_numpy_does(functools.partial(cupy.linalg.svd, compute_uv=False)),
}
