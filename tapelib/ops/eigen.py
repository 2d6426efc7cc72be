"""Eigenvalues and eigenvectors. `tapelib.ops.spectra` says what happens at ties."""

import numpy as np

from tapelib.core.op import Array
from tapelib.ops import spectra
from tapelib.ops.batching import stacking
from tapelib.ops.declare import constant_valued, general
from tapelib.ops.linalg import inverse_or_nan
from tapelib.ops.logic import where
from tapelib.ops.matmul import adjoint, product
from tapelib.ops.results.basic import by_values
from tapelib.ops.results.matrices import gufunc, like_first
from tapelib.ops.results.params import TRIANGLE
from tapelib.ops.rules import conjugate
from tapelib.ops.spectra import overlaps, scaled
from tapelib.ops.table import Call, Draw, call
from tapelib.ops.zero_wins import over


def hermitian_from(a: Array, triangle: str) -> Array:
    """The matrix that LAPACK sees when it reads the "L" or the "U" triangle of `a`."""
    half = spectra.lower_part(a if triangle == "L" else adjoint(a), 0.5)
    return half + adjoint(half)


def _into_triangle(g: Array, triangle: str) -> Array:
    """The transpose of `hermitian_from`."""
    half = spectra.lower_part(g + adjoint(g), 0.5)
    return half if triangle == "L" else adjoint(half)


def _hermitian_phase_weights(v: Array, triangle: str) -> Array:
    # The reduction to a real tridiagonal matrix leaves the row that it starts from alone.
    return spectra.phase_weights(v, spectra.row_mask(v, 0 if triangle == "L" else v.shape[-1] - 1))


def _eigh_jvp(t: Array, a: Array, out: Array, triangle: str) -> Array:
    w, v = out
    moved = product(hermitian_from(t, triangle), v)
    dv = spectra.resolve(moved, hermitian_from(a, triangle), w, v, spectra.ties(w))
    if v.dtype.kind == "c":
        dv = dv + scaled(v, spectra.turn(dv, _hermitian_phase_weights(v, triangle)) * 1j)
    return np.real(overlaps(v, moved)), dv


def _eigh_vjp(g: Array, a: Array, out: Array, triangle: str) -> Array:
    (g_w, g_v), (w, v) = g, out
    if v.dtype.kind == "c":
        weights = _hermitian_phase_weights(v, triangle)
        g_v = g_v + spectra.turn_transposed(np.imag(overlaps(v, g_v)), weights)
    tied = spectra.ties(w)
    g_moved = scaled(v, g_w) + spectra.resolve(g_v, hermitian_from(a, triangle), w, v, tied)
    share = spectra.with_unknown_curvature(product(g_moved, adjoint(v)), g_w, np.any(tied, -1))
    return _into_triangle(share, triangle)


def _hermitian_samples(draw: Draw) -> list[Call]:
    return [call(draw(3, 3), "L"), call(draw(2, 3, 3), "U"), call(draw(1, 1), "L")]


eigh = general(
    "eigh",
    lambda a, triangle: tuple(np.linalg.eigh(a, triangle)),
    "a; triangle",
    vjp=_eigh_vjp,
    jvp=_eigh_jvp,
    several_outputs=True,
    result=gufunc("(n,n)->(n),(n,n)", TRIANGLE),
    batch=stacking(2),
    samples=_hermitian_samples,
)


def _eigvalsh_jvp(t: Array, a: Array, triangle: str) -> Array:
    _, v = eigh(a, triangle)
    return np.real(overlaps(v, product(hermitian_from(t, triangle), v)))


def _eigvalsh_vjp(g: Array, a: Array, triangle: str) -> Array:
    w, v = eigh(a, triangle)
    share = product(scaled(v, g), adjoint(v))
    share = spectra.with_unknown_curvature(share, g, np.any(spectra.ties(w), -1))
    return _into_triangle(share, triangle)


eigvalsh = general(
    "eigvalsh",
    np.linalg.eigvalsh,
    "a; triangle",
    vjp=_eigvalsh_vjp,
    jvp=_eigvalsh_jvp,
    result=gufunc("(n,n)->(n)", TRIANGLE),
    batch=stacking(2),
    samples=_hermitian_samples,
)


def _largest_real_entries(v: Array) -> Array:
    # Two entries may be equally large, and then the pivot is the one that LAPACK made real.
    score = abs(v.real) - abs(v.imag)
    best = score == score.max(-2, keepdims=True, initial=-np.inf)
    return best & (np.cumsum(best, -2) == 1)


_pivots = constant_valued(
    _largest_real_entries, 1, batch=stacking(2), result=gufunc("(m,n)->(m,n)")
)


def _left_vectors(v: Array) -> Array:
    """The inverse of `v`, or NaN if the matrix is defective, so that `v` is no basis."""
    inverse = inverse_or_nan(v)
    bounded = np.all(abs(inverse) < np.finfo(v.dtype).eps ** (-2 / 3), (-2, -1), keepdims=True)
    return where(bounded, inverse, np.nan)


def _eig_jvp(t: Array, a: Array, out: Array) -> Array:
    w, v = out
    coupling = product(_left_vectors(v), product(t, v))
    tied = spectra.ties(w)
    dv = product(v, over(coupling, spectra.divisors(w, tied)))
    # The vectors keep their unit length, and their largest entry stays real.
    rescaling = -np.real(overlaps(v, dv))
    if v.dtype.kind == "c":
        rescaling = rescaling + spectra.turn(dv, spectra.phase_weights(v, _pivots(v))) * 1j
    dw = spectra.column_sums(where(np.eye(w.shape[-1], dtype=bool), coupling, 0))
    # In a second derivative the shares of `v` and of its inverse cancel at a tie, NaN and all.
    unknown = spectra.unknown_dependence(a, (*w.shape, 1))[..., 0]
    return dw + where(np.any(tied, -1), unknown, 0), dv + scaled(v, rescaling)


def _eig_vjp(g: Array, out: Array) -> Array:
    (g_w, g_v), (w, v) = g, out
    g_rescaling = overlaps(v, g_v)
    g_v = g_v - scaled(v, np.real(g_rescaling))
    if v.dtype.kind == "c":
        weights = spectra.phase_weights(v, _pivots(v))
        g_v = g_v + spectra.turn_transposed(np.imag(g_rescaling), weights)
    tied = spectra.ties(w)
    g_coupling = over(product(adjoint(v), g_v), conjugate(spectra.divisors(w, tied)))
    g_coupling = where(np.eye(w.shape[-1], dtype=bool), g_w[..., None, :], g_coupling)
    share = product(adjoint(_left_vectors(v)), product(g_coupling, adjoint(v)))
    return spectra.with_unknown_curvature(share, g_w, np.any(tied, -1))


def general_samples(draw: Draw) -> list[Call]:
    """Real spectra and complex ones, with well separated values."""
    stretch = np.diag([1, 5, 9]).astype(draw.dtype)
    rotation = np.array([[0, -9, 0], [4, 0, 0], [0, 0, 6]], draw.dtype)
    return [call(draw(3, 3) / 4 + stretch), call(draw(2, 3, 3) / 4 + rotation)]


eig = general(
    "eig",
    lambda a: tuple(np.linalg.eig(a)),
    "a",
    vjp=_eig_vjp,
    jvp=_eig_jvp,
    several_outputs=True,
    result=by_values("biuf", gufunc("(n,n)->(n),(n,n)")),
    batch=stacking(2),
    samples=general_samples,
)


def _checked_cotangent(g: Array, degenerate: Array) -> Array:
    used = np.any(g != 0, -2)
    spoilt = degenerate & (used | ~np.any(used))
    return where(spoilt[..., None, :], np.nan, g)


# The vectors of `eig` on their way to the caller. In `v * f(w) @ inv(v)` the shares of `v` and of
# its inverse can cancel exactly at a tie, and that zero would win over the infinite slope. So tied
# vectors pass for unused only if their cotangent is zero and that of some other vector is not.
checked_vectors = general(
    "checked_vectors",
    lambda v, degenerate: v,
    "v, degenerate",
    vjp=(_checked_cotangent, None),
    jvp=(lambda t: t, None),
    result=like_first("(m,n),(n)->(m,n)"),
    batch=stacking(2, 1),
    samples=lambda draw: [call(draw(2, 2), np.zeros(2, bool))],
)
