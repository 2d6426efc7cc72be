"""The singular value decomposition. `tapelib.ops.linalg.spectra` says what happens at ties.

The right vectors are the eigenvectors of `a.T @ a`, and are differentiated as such. The rules are
written for a matrix that is tall or square; a wide one goes through them as its adjoint.
"""

from collections.abc import Sequence

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.declare import constant_valued, general
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.ops.declaring.zero_wins import over, times
from tapelib.ops.elementwise.doubt import doubt
from tapelib.ops.elementwise.logic import where
from tapelib.ops.elementwise.singularities import Arrays
from tapelib.ops.linalg import spectra
from tapelib.ops.linalg.matmul import adjoint, product
from tapelib.ops.linalg.spectra import overlaps, scaled
from tapelib.ops.linalg.ties import TiedValues, Ties
from tapelib.ops.results.matrices import factors, gufunc
from tapelib.ops.results.params import FLAG


def _largest_or_one(s: Array) -> Array:
    largest = s.max(-1, keepdims=True, initial=0)
    return np.where(largest > 0, largest, 1)


_scale_of = constant_valued(_largest_or_one, 1, result=gufunc("(n)->(1)"))


class _Factors:
    """The factors of a tall or square matrix, scaled so that squares stay within range."""

    def __init__(self, a: Array, u: Array, s: Array, v: Array) -> None:
        rows, self.count = a.shape[-2:]
        self.is_square = rows == self.count
        self.scale = _scale_of(s)
        self.a, self.s, self.v = a / self.scale[..., None], s / self.scale, v
        self.u, self.complement = u[..., : self.count], u[..., self.count :]
        scales = spectra.scales(a, s, self.u, v)
        self.tied = spectra.ties(s, scales)
        self.divisor = where(s <= spectra.rounding(s) * scales, doubt(s), self.s)

    def resolve_right(self, x: Array) -> Array:
        gram = product(adjoint(self.a), self.a)
        return spectra.resolve(x, gram, self.s * self.s, self.v, self.tied)

    def resolve_left(self, x: Array) -> Array:
        """For a square matrix, whose left vectors are determined even for a zero value."""
        gram = product(self.a, adjoint(self.a))
        return spectra.resolve(x, gram, self.s * self.s, self.u, self.tied)

    def over_values(self, x: Array) -> Array:
        return over(x, self.divisor[..., None, :])

    def phase_weights(self) -> Array:
        # The reduction to a real bidiagonal matrix leaves the first row of `v` alone.
        return spectra.row_weights(self.v, 0)


def _unknown(x: Array) -> Array:
    """NaN for each matrix that is not all zero.

    Two or more columns that only complete a basis can turn among themselves, and how they do
    depends on the path that LAPACK takes.
    """
    return spectra.matrix_sums(times(x, np.nan))


def _push(t: Array, f: _Factors) -> tuple[Array, Array, Array]:
    t = t / f.scale[..., None]
    left, right = product(t, f.v), product(adjoint(t), f.u)
    diagonal = overlaps(f.u, left)
    dv = f.resolve_right(product(adjoint(f.a), left) + scaled(right, f.s))
    if f.is_square:
        du = f.resolve_left(product(f.a, right) + scaled(left, f.s))
    else:
        du = f.over_values(left + product(f.a, dv) - scaled(f.u, diagonal))
    if f.v.dtype.kind == "c":
        turn = spectra.turn(dv, f.phase_weights())
        dv = dv + scaled(f.v, turn * 1j)
        du = du + scaled(f.u, (turn + over(np.imag(diagonal), f.divisor)) * 1j)
    if extra := f.complement.shape[-1]:
        if extra == 1:
            d_extra = -product(f.u, product(adjoint(f.over_values(left)), f.complement))
        else:
            d_extra = shapes.broadcast_to(_unknown(t), f.complement.shape)
        du = shapes.concatenate([du, d_extra], du.ndim - 1)
    return du, np.real(diagonal) * f.scale, dv


def _pull(g_u: Array, g_s: Array, g_v: Array, f: _Factors) -> Array:
    g_u, g_extra = g_u[..., : f.count], g_u[..., f.count :]
    g_diagonal = g_s * f.scale
    if f.v.dtype.kind == "c":
        g_left_turn = np.imag(overlaps(f.u, g_u))
        g_turn = g_left_turn + np.imag(overlaps(f.v, g_v))
        g_diagonal = g_diagonal + over(g_left_turn, f.divisor) * 1j
        g_v = g_v + spectra.turn_transposed(g_turn, f.phase_weights(), g_u, g_v)
    if f.is_square:
        resolved = f.resolve_left(g_u)
        g_left, g_right = scaled(resolved, f.s), product(adjoint(f.a), resolved)
    else:
        g_left, g_right = f.over_values(g_u), 0
        g_diagonal = g_diagonal - overlaps(f.u, g_left)
        g_v = g_v + product(adjoint(f.a), g_left)
    if g_extra.shape[-1] == 1:
        g_left = g_left - f.over_values(product(f.complement, product(adjoint(g_extra), f.u)))
    resolved = f.resolve_right(g_v)
    g_left = g_left + product(f.a, resolved) + scaled(f.u, g_diagonal)
    g_right = g_right + scaled(resolved, f.s)
    share = (product(g_left, adjoint(f.v)) + product(f.u, adjoint(g_right))) / f.scale[..., None]
    return share + _unknown(g_extra) if g_extra.shape[-1] > 1 else share


def _svd_jvp(t: Array, a: Array, out: Array) -> Array:
    u, s, vh = out
    if a.shape[-2] >= a.shape[-1]:
        du, ds, dv = _push(t, _Factors(a, u, s, adjoint(vh)))
    else:
        dv, ds, du = _push(adjoint(t), _Factors(adjoint(a), adjoint(vh), s, u))
    return du, ds, adjoint(dv)


def _svd_vjp(g: Array, a: Array, out: Array) -> Array:
    (g_u, g_s, g_vh), (u, s, vh) = g, out
    if a.shape[-2] >= a.shape[-1]:
        return _pull(g_u, g_s, adjoint(g_vh), _Factors(a, u, s, adjoint(vh)))
    return adjoint(_pull(adjoint(g_vh), g_s, g_u, _Factors(adjoint(a), adjoint(vh), s, u)))


class _Ties(Ties):
    """The blocks are for the differences of the values, their sums, and the values themselves."""

    values_at = 1

    def __init__(self, out: Array, full: bool, a: Array) -> None:
        rows, columns = a.shape[-2:]
        self.count, self.is_wide, self.is_square = out[1].shape[-1], rows < columns, rows == columns
        super().__init__(out, a)

    def matrix(self) -> Array:
        return adjoint(self.a) if self.is_wide else self.a

    def vectors_in(self, outputs: Arrays) -> list[Array]:
        u, vh = outputs[0], outputs[2]
        u = u if np.ndim(u) == 0 else u[..., : self.count]
        v = vh if np.ndim(vh) == 0 else adjoint(vh[..., : self.count, :])
        return [u, v] if self.is_wide else [v, u]

    def with_vectors(self, vectors: Sequence[Array], outputs: Arrays) -> Arrays:
        u, v = vectors if self.is_wide else vectors[::-1]
        old_u, ds, old_vh = outputs
        u = shapes.concatenate([u, old_u[..., self.count :]], u.ndim - 1)
        return u, ds, shapes.concatenate([adjoint(v), old_vh[..., self.count :, :]], v.ndim - 2)

    def phase_weights(self) -> Array:
        return spectra.row_weights(self.vectors[0], 0)

    def gaps(self, w: Array) -> list[Array]:
        gaps = [spectra.differences(w), w[..., None, :] + w[..., :, None], w[..., None, :]]
        return gaps[: 3 - self.is_square]

    def divides(self) -> list[Array]:
        # A real pair of vectors has no phase between them.
        sums = ~self.eye | self.is_complex
        return [~self.eye, sums, np.True_][: 3 - self.is_square]

    def numerators(self, t: Array) -> list[Array]:
        v, u = self.vectors
        moved = product(adjoint(t) if self.is_wide else t, v)
        inside = product(adjoint(u), moved)
        parts = [(inside + adjoint(inside)) / 2, (inside - adjoint(inside)) / 2]
        return parts if self.is_square else [*parts, moved - product(u, inside)]

    def rotations(self, quotients: Sequence[Array]) -> list[Array]:
        v, u = self.vectors
        together, apart = ((turn - adjoint(turn)) / 2 for turn in quotients[:2])
        du = product(u, together + apart)
        if not self.is_square:
            outside = shapes.broadcast_to(quotients[2], u.shape)
            du = du + outside - product(u, product(adjoint(u), outside))
        return [product(v, together - apart), du]


def samples(draw: Draw) -> list[Sample]:
    found = [call(draw(3, 3), True), call(draw(2, 4, 2), False), call(draw(2, 3), False)]
    # LAPACK has no convention for the phase of a complex vector that completes a basis.
    completed = [call(draw(3, 2), True), call(draw(2, 2, 3), True)]
    return found if draw.dtype.kind == "c" else found + completed


svd = general(
    "svd",
    lambda a, full: tuple(np.linalg.svd(a, full)),
    "a; full",
    vjp=_svd_vjp,
    jvp=_svd_jvp,
    several_outputs=True,
    result=factors(FLAG, {False: "(m,n)->(m,min),(min),(min,n)", True: "(m,n)->(m,m),(min),(n,n)"}),
    samples=samples,
    singularity=_Ties,
)


def _values_jvp(t: Array, a: Array) -> Array:
    u, _, vh = svd(a, False)
    return np.real(overlaps(u, product(t, adjoint(vh))))


def _values_vjp(g: Array, a: Array, out: Array) -> Array:
    # `out` is named for the tape to keep, since it shows the ties.
    u, _, vh = svd(a, False)
    return product(scaled(u, g), vh)


singular_values = general(
    "singular_values",
    np.linalg.svdvals,
    "a",
    vjp=_values_vjp,
    jvp=_values_jvp,
    result=gufunc("(m,n)->(min)"),
    samples=lambda draw: [call(draw(3, 3)), call(draw(2, 2, 4))],
    singularity=lambda out, a: TiedValues(out, a, lambda a: _Ties(svd(a, False), False, a)),
)
