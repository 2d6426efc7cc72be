"""The pseudoinverse and least squares, differentiated with the rank held fixed.

Both keep the singular values above `rcond` times the largest, and at most `rank` of them. The
rules need no singular vectors, so equal singular values do them no harm. `truncating` says that
the values dropped may be more than rounding errors, which takes one more term.
"""

from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.arrays.shapes import stop_gradient
from tapelib.ops.declaring.declare import OpFunction, general
from tapelib.ops.declaring.table import call
from tapelib.ops.elementwise.arithmetic import nonzero
from tapelib.ops.linalg.matmul import adjoint, product
from tapelib.ops.results.matrices import gufunc
from tapelib.ops.results.params import FLAG, REAL, optional


def _decompose(a: Array, rcond: Array, rank: Array) -> tuple[Array, Array, Array, Array]:
    """The singular value decomposition, and the reciprocals of the values that are kept."""
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    kept = (s > np.asarray(rcond)[..., None] * s[..., :1]) & (np.arange(s.shape[-1]) < rank)
    return u, s, vh, np.divide(1, s, out=np.zeros_like(s), where=kept)


def _pseudoinverse(a: Array, rcond: Array, rank: Array, truncating: bool) -> Array:
    u, _, vh, reciprocals = _decompose(a, rcond, rank)
    return adjoint(vh) @ (reciprocals[..., None] * adjoint(u))


def _chain(x: Array, y: Array, z: Array) -> Array:
    """`x @ y @ z` for a `y` that is shaped like the others' transpose, by way of the small side."""
    if x.shape[-2] <= x.shape[-1]:
        return product(product(x, y), z)
    return product(x, product(y, z))


def _exchange(x: Array, y: Array, z: Array) -> Array:
    return _chain(x, adjoint(y), z) + _chain(z, adjoint(y), x)


def _solve_exchange(t: Array, kept: Array, dropped: Array, *spectrum: Array) -> Array:
    u, s, vh, reciprocals = _decompose(*spectrum)
    ratios = reciprocals[..., :, None] * np.where(reciprocals == 0, s, 0)[..., None, :]
    ratios = ratios + ratios.mT
    within = product(adjoint(u), product(t, adjoint(vh)))
    extra = (ratios * within + adjoint(within)) * (ratios / (1 - ratios * ratios))
    return t + product(u, product(extra, vh))


# Solves `x = t + _exchange(kept, x, dropped)`, where `kept` is the adjoint of the pseudoinverse of
# `a` and `dropped` the part of `a` that it leaves out. Where it matters to the pseudoinverse, `x`
# is the tangent of `a - dropped` for the tangent `t` of `a`. The map is its own transpose.
_with_exchange: OpFunction = general(
    "solve_exchange",
    _solve_exchange,
    "t, kept, dropped, a, rcond, rank",
    common=lambda g, kept, dropped, a, rcond, rank: _with_exchange(
        g, kept, dropped, a, rcond, rank
    ),
    vjp=(
        lambda shared: shared,
        lambda shared, dropped, out: _exchange(shared, dropped, out),
        lambda shared, kept, out: _exchange(shared, kept, out),
        *[None] * 3,
    ),
    jvp=(
        lambda t, kept, dropped, a, rcond, rank: _with_exchange(t, kept, dropped, a, rcond, rank),
        lambda t, kept, dropped, a, rcond, rank, out: _with_exchange(
            _exchange(t, out, dropped), kept, dropped, a, rcond, rank
        ),
        lambda t, kept, dropped, a, rcond, rank, out: _with_exchange(
            _exchange(t, out, kept), kept, dropped, a, rcond, rank
        ),
        *[None] * 3,
    ),
    result=gufunc("(m,n),(m,n),(m,n),(m,n),(),()->(m,n)"),
    batch=None,
    samples=None,
)


def _truncated(t: Array, a: Array, inverse: Array, rcond: Array, rank: Array) -> Array:
    dropped = a - _chain(a, inverse, a)
    return _with_exchange(t, adjoint(inverse), dropped, stop_gradient(a), rcond, rank)


def _at_fixed_rank(t: Array, a: Array, inverse: Array) -> Array:
    """The tangent of the pseudoinverse, by the formula of Golub and Pereyra."""
    # The formula squares the inverse, so it is applied in units in which that is about 1.
    unit = nonzero(np.max(abs(stop_gradient(inverse)), (-2, -1), keepdims=True, initial=0))
    t, a, inverse = t * unit, a * unit, inverse / unit
    flipped = adjoint(t)
    off_range = flipped - _chain(flipped, a, inverse)
    off_domain = flipped - _chain(inverse, a, flipped)
    return unit * (
        _chain(inverse, adjoint(inverse), off_range)
        + _chain(off_domain, adjoint(inverse), inverse)
        - _chain(inverse, t, inverse)
    )


def _push(t: Array, a: Array, out: Array, rcond: Array, rank: Array, truncating: bool) -> Array:
    return _at_fixed_rank(_truncated(t, a, out, rcond, rank) if truncating else t, a, out)


def _pull(g: Array, a: Array, out: Array, rcond: Array, rank: Array, truncating: bool) -> Array:
    # The formula's transpose is the same formula for the adjoint of the matrix.
    share = _at_fixed_rank(g, adjoint(a), adjoint(out))
    return _truncated(share, a, out, rcond, rank) if truncating else share


pseudoinverse = general(
    "pseudoinverse",
    _pseudoinverse,
    "a, rcond, rank; truncating",
    vjp=(_pull, None, None),
    jvp=(_push, None, None),
    result=gufunc("(m,n),(),()->(n,m)", FLAG),
    batch=None,
    samples=lambda draw: [
        call(draw(2, 4, 2), 1e-15, 2, False),
        call(draw(2, 3), 1e-15, 2, False),
        call(draw(4, 3), 0.0, 2, True),
    ],
)


def _least_squares(a: Array, b: Array, rcond: float | None, truncating: bool) -> Any:
    solution, _, rank, _ = np.linalg.lstsq(a, b, rcond)
    return solution, rank


def _inverse_used(a: Array, out: Array, truncating: bool) -> Array:
    # By rank and not by cutoff: a second decomposition may round a value to the other side of it.
    return pseudoinverse(a, 0.0, out[1], truncating)


def _matrix_vjp(shared: Any, a: Array, b: Array, out: Array, truncating: bool) -> Array:
    g, inverse = shared
    return _pull(product(g, adjoint(b)), a, inverse, 0.0, out[1], truncating)


def _matrix_jvp(t: Array, a: Array, b: Array, out: Array, truncating: bool) -> Any:
    inverse = _inverse_used(a, out, truncating)
    return product(_push(t, a, inverse, 0.0, out[1], truncating), b), 0


# Gives the solution for a matrix `b`, and the rank of `a`.
least_squares = general(
    "least_squares",
    _least_squares,
    "a, b; rcond, truncating",
    common=lambda g, a, out, truncating: (g[0], _inverse_used(a, out, truncating)),
    vjp=(_matrix_vjp, lambda shared: product(adjoint(shared[1]), shared[0])),
    jvp=(
        _matrix_jvp,
        lambda t, a, out, truncating: (product(_inverse_used(a, out, truncating), t), 0),
    ),
    several_outputs=True,
    result=gufunc("(m,n),(m,k)->(n,k),()", optional(REAL), FLAG, stacks=False),
    samples=lambda draw: [
        call(draw(4, 2), draw(4, 3), None, False),
        call(draw(2, 4), draw(2, 1), None, False),
    ],
)
