"""The QR decomposition, as LAPACK computes it: by reflections, with a real diagonal in R."""

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.declare import constant_valued, general
from tapelib.ops.declaring.table import call
from tapelib.ops.elementwise.logic import where
from tapelib.ops.linalg import spectra
from tapelib.ops.linalg.matmul import adjoint, product
from tapelib.ops.linalg.systems import inverse_or_nan
from tapelib.ops.results.matrices import factors, gufunc
from tapelib.ops.results.params import one_of


def _dependent_columns(r: Array) -> Array:
    """Flags, as a row, for the first column that depends on earlier ones and all that follow."""
    lengths = abs(r).max(-2, initial=0)
    dependent = abs(r.diagonal(0, -2, -1)) <= spectra.resolution(r.dtype) * lengths
    return np.logical_or.accumulate(dependent, -1)[..., None, :]


_dependent = constant_valued(_dependent_columns, 1, result=gufunc("(n,n)->(1,n)"))


def _leading_inverse(r: Array) -> Array:
    """The inverse of the square part of `r`, with NaN in the columns where Q is arbitrary."""
    square = r[..., : r.shape[-2]]
    dependent = _dependent(square)
    identity = np.eye(r.shape[-2], dtype=r.dtype)
    return where(dependent, np.nan, inverse_or_nan(where(dependent, identity, square)))


def _lower_part(x: Array) -> Array:
    # Only a complex Q has a diagonal in its rate of rotation.
    return spectra.lower_part(x, 0.5 if x.dtype.kind == "c" else 0)


def _reflections(q: Array) -> tuple[Array, Array]:
    """The two matrices from which the columns that complete a tall `q` follow.

    The whole of Q is the identity plus a matrix whose rank is the number k of reflections, so its
    first k columns decide the rest: `Q[:, k:] = I[:, k:] + (q - I[:, :k]) @ mixing`, where
    `mixing = inv(q[:k] - I).H @ q[k:].H`. That inverse is missing if LAPACK skipped a reflection
    because a column needed none, and there Q jumps.
    """
    rows, count = q.shape[-2:]
    shifted = q - np.eye(rows, count, dtype=q.dtype)
    inverse = adjoint(inverse_or_nan(shifted[..., :count, :]))
    bounded = np.all(abs(inverse) < np.finfo(q.dtype).eps ** -0.5, (-2, -1), keepdims=True)
    inverse = where(bounded, inverse, np.nan)
    return product(shifted, inverse), product(inverse, adjoint(q[..., count:, :]))


def _qr_jvp(t: Array, out: Array) -> Array:
    rows, columns = t.shape[-2:]
    count = min(rows, columns)
    q, r = out[0][..., :count], out[1][..., :count, :]
    moved = product(t[..., :count], _leading_inverse(r))
    within = product(adjoint(q), moved)
    rotation = _lower_part(within)
    rotation = rotation - adjoint(rotation)
    dq, dr = product(q, rotation), np.triu(product(adjoint(q), t) - product(rotation, r))
    if rows > count:
        dq = dq + moved - product(q, within)
    if out[0].shape[-1] == count:
        return dq, dr
    lift, mixing = _reflections(q)
    d_mixed = adjoint(dq[..., count:, :]) - product(adjoint(dq[..., :count, :]), mixing)
    d_extra = product(dq, mixing) + product(lift, d_mixed)
    zeros = np.zeros((*t.shape[:-2], rows - count, columns), dr.dtype)
    dq = shapes.concatenate([dq, d_extra], t.ndim - 1)
    return dq, shapes.concatenate([dr, zeros], t.ndim - 2)


def _qr_vjp(g: Array, out: Array) -> Array:
    rows, columns = out[0].shape[-2], out[1].shape[-1]
    count = min(rows, columns)
    q, r = out[0][..., :count], out[1][..., :count, :]
    g_q, g_r = g[0][..., :count], np.triu(g[1][..., :count, :])
    if out[0].shape[-1] > count:
        lift, mixing = _reflections(q)
        g_extra = g[0][..., count:]
        g_mixed = product(adjoint(g_extra), lift)
        through_mixing = shapes.concatenate([-product(mixing, g_mixed), g_mixed], q.ndim - 2)
        g_q = g_q + product(g_extra, adjoint(mixing)) + through_mixing
    g_within = product(adjoint(q), g_q)
    g_rotation = g_within - product(g_r, adjoint(r))
    g_moved = product(q, _lower_part(g_rotation - adjoint(g_rotation)))
    if rows > count:
        g_moved = g_moved + g_q - product(q, g_within)
    share = product(g_moved, adjoint(_leading_inverse(r)))
    if columns > count:
        zeros = np.zeros((*share.shape[:-1], columns - count), share.dtype)
        share = shapes.concatenate([share, zeros], share.ndim - 1)
    return share + product(q, g_r)


qr = general(
    "qr",
    lambda a, mode: tuple(np.linalg.qr(a, mode)),
    "a; mode",
    vjp=_qr_vjp,
    jvp=_qr_jvp,
    several_outputs=True,
    result=factors(
        one_of("reduced", "complete"),
        {"reduced": "(m,n)->(m,min),(min,n)", "complete": "(m,n)->(m,m),(m,n)"},
    ),
    samples=lambda draw: [
        call(draw.invertible(3, 3), "reduced"),
        call(draw(2, 4, 2), "reduced"),
        call(draw(2, 4), "complete"),
        call(draw(2, 5, 2), "complete"),
    ],
)
