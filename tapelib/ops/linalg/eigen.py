"""Eigenvalues and eigenvectors. `tapelib.ops.linalg.spectra` says what happens at ties."""

from collections.abc import Sequence

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.declaring.declare import constant_valued, general
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.ops.declaring.zero_wins import over
from tapelib.ops.elementwise.logic import where
from tapelib.ops.linalg import spectra
from tapelib.ops.linalg.matmul import adjoint, product
from tapelib.ops.linalg.spectra import overlaps, scaled
from tapelib.ops.linalg.systems import inverse_or_nan
from tapelib.ops.linalg.ties import TiedValues, Ties
from tapelib.ops.results.basic import by_values
from tapelib.ops.results.matrices import gufunc, like_first
from tapelib.ops.results.params import TRIANGLE


def hermitian_from(a: Array, triangle: str) -> Array:
    """The matrix that LAPACK sees when it reads the "L" or the "U" triangle of `a`."""
    half = spectra.lower_part(a if triangle == "L" else adjoint(a))
    return half + adjoint(half)


def _into_triangle(g: Array, triangle: str) -> Array:
    """The transpose of `hermitian_from`."""
    half = spectra.lower_part(g + adjoint(g))
    return half if triangle == "L" else adjoint(half)


def _ties(a: Array, w: Array, v: Array) -> Array:
    return spectra.ties(w, spectra.scales(a, w, v, v))


def _hermitian_phase_weights(v: Array, triangle: str) -> Array:
    # The reduction to a real tridiagonal matrix leaves the row that it starts from alone.
    return spectra.row_weights(v, 0 if triangle == "L" else v.shape[-1] - 1)


def _eigh_jvp(t: Array, a: Array, out: Array, triangle: str) -> Array:
    (w, v), h = out, hermitian_from(a, triangle)
    moved = product(hermitian_from(t, triangle), v)
    dv = spectra.resolve(moved, h, w, v, _ties(h, w, v))
    if v.dtype.kind == "c":
        dv = dv + scaled(v, spectra.turn(dv, _hermitian_phase_weights(v, triangle)) * 1j)
    return np.real(overlaps(v, moved)), dv


def _eigh_vjp(g: Array, a: Array, out: Array, triangle: str) -> Array:
    (g_w, g_v), (w, v) = g, out
    if v.dtype.kind == "c":
        weights = _hermitian_phase_weights(v, triangle)
        g_v = g_v + spectra.turn_transposed(np.imag(overlaps(v, g_v)), weights, g_v)
    h = hermitian_from(a, triangle)
    g_moved = scaled(v, g_w) + spectra.resolve(g_v, h, w, v, _ties(h, w, v))
    return _into_triangle(product(g_moved, adjoint(v)), triangle)


class _HermitianTies(Ties):
    def __init__(self, out: Array, triangle: str, a: Array) -> None:
        super().__init__(out, a)
        self.triangle = triangle

    def matrix(self) -> Array:
        return hermitian_from(self.a, self.triangle)

    def phase_weights(self) -> Array:
        return _hermitian_phase_weights(self.vectors[0], self.triangle)

    def numerators(self, t: Array) -> list[Array]:
        [v] = self.vectors
        return [product(adjoint(v), product(hermitian_from(t, self.triangle), v))]

    def rotations(self, quotients: Sequence[Array]) -> list[Array]:
        return [product(self.vectors[0], (quotients[0] - adjoint(quotients[0])) / 2)]


def _hermitian_samples(draw: Draw) -> list[Sample]:
    return [call(draw(3, 3), "L"), call(draw(2, 3, 3), "U"), call(draw(1, 1), "L")]


eigh = general(
    "eigh",
    lambda a, triangle: tuple(np.linalg.eigh(a, triangle)),
    "a; triangle",
    vjp=_eigh_vjp,
    jvp=_eigh_jvp,
    several_outputs=True,
    result=gufunc("(n,n)->(n),(n,n)", TRIANGLE),
    samples=_hermitian_samples,
    singularity=_HermitianTies,
)


def _eigvalsh_jvp(t: Array, a: Array, triangle: str) -> Array:
    _, v = eigh(a, triangle)
    return np.real(overlaps(v, product(hermitian_from(t, triangle), v)))


def _eigvalsh_vjp(g: Array, a: Array, out: Array, triangle: str) -> Array:
    # `out` is named for the tape to keep, since it shows the ties.
    _, v = eigh(a, triangle)
    return _into_triangle(product(scaled(v, g), adjoint(v)), triangle)


eigvalsh = general(
    "eigvalsh",
    np.linalg.eigvalsh,
    "a; triangle",
    vjp=_eigvalsh_vjp,
    jvp=_eigvalsh_jvp,
    result=gufunc("(n,n)->(n)", TRIANGLE),
    samples=_hermitian_samples,
    singularity=lambda out, triangle, a: TiedValues(
        out, a, lambda a: _HermitianTies(eigh(a, triangle), triangle, a)
    ),
)


def _largest_real_entries(v: Array) -> Array:
    # Two entries may be equally large, and then the pivot is the one that LAPACK made real.
    score = abs(v.real) - abs(v.imag)
    best = score == score.max(-2, keepdims=True, initial=-np.inf)
    return best & (np.cumsum(best, -2) == 1)


_pivots = constant_valued(_largest_real_entries, 1, result=gufunc("(m,n)->(m,n)"))


def _left_vectors(v: Array) -> Array:
    """The inverse of `v`, or NaN if the matrix is defective, so that `v` is no basis."""
    inverse = inverse_or_nan(v)
    bounded = np.all(abs(inverse) < np.finfo(v.dtype).eps ** (-2 / 3), (-2, -1), keepdims=True)
    return where(bounded, inverse, np.nan)


def _normalised(v: Array, dv: Array) -> Array:
    """The tangent with which the vectors keep their unit length."""
    return dv - scaled(v, np.real(overlaps(v, dv)))


def _eig_jvp(t: Array, a: Array, out: Array) -> Array:
    w, v = out
    coupling = product(_left_vectors(v), product(t, v))
    tied = _ties(a, w, v)
    dv = _normalised(v, product(v, over(coupling, spectra.divisors(w, tied))))
    if v.dtype.kind == "c":
        dv = dv + scaled(v, spectra.turn(dv, spectra.phase_weights(v, _pivots(v))) * 1j)
    dw = spectra.column_sums(where(np.eye(w.shape[-1], dtype=bool), coupling, 0))
    return dw, dv


def _eig_vjp(g: Array, a: Array, out: Array) -> Array:
    (g_w, g_v), (w, v) = g, out
    if v.dtype.kind == "c":
        weights = spectra.phase_weights(v, _pivots(v))
        g_v = g_v + spectra.turn_transposed(np.imag(overlaps(v, g_v)), weights, g_v)
    divisors = conjugate(spectra.divisors(w, _ties(a, w, v)))
    g_coupling = over(product(adjoint(v), _normalised(v, g_v)), divisors)
    g_coupling = where(np.eye(w.shape[-1], dtype=bool), g_w[..., None, :], g_coupling)
    return product(adjoint(_left_vectors(v)), product(g_coupling, adjoint(v)))


class _GeneralTies(Ties):
    def phase_weights(self) -> Array:
        return spectra.phase_weights(self.vectors[0], _pivots(self.vectors[0]))

    def numerators(self, t: Array) -> list[Array]:
        [v] = self.vectors
        return [product(_left_vectors(v), product(t, v))]

    def rotations(self, quotients: Sequence[Array]) -> list[Array]:
        [v] = self.vectors
        return [_normalised(v, product(v, quotients[0]))]


def general_samples(draw: Draw) -> list[Sample]:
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
    samples=general_samples,
    singularity=_GeneralTies,
)


# The identity. Graph files of format version 1 hold it after each `eig`.
general(
    "checked_vectors",
    lambda v, degenerate: v,
    "v, degenerate",
    vjp=(lambda g: g, None),
    jvp=(lambda t: t, None),
    result=like_first("(m,n),(n)->(m,n)"),
    samples=lambda draw: [call(draw(2, 2), np.zeros(2, bool))],
)
