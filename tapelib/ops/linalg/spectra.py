"""What the rules of the decompositions share: ties, phases and the reduced resolvent.

Vectors are columns. A vector whose value is tied with another has no derivative, and gets NaN
for one. The formulas go column by column and let zero win, so the NaN reaches only the results
that use that vector. For those, `tapelib.ops.linalg.ties` takes over.
"""

import functools
from typing import Any

import numpy as np

from tapelib.core.keys import Shape
from tapelib.core.op import Array
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.reductions import sum_over
from tapelib.ops.declaring.batching import with_params
from tapelib.ops.declaring.declare import OpFunction, constant_valued, general
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.zero_wins import over, times
from tapelib.ops.elementwise.doubt import doubt
from tapelib.ops.elementwise.logic import where
from tapelib.ops.elementwise.singularities import tolerance, unknown_slope
from tapelib.ops.linalg.matmul import adjoint, product
from tapelib.ops.results.matrices import flags_beside_spectrum, gufunc


def resolution(dtype: np.dtype[Any]) -> float:
    """The relative gap below which a difference quotient is mostly rounding error."""
    return max(8 * float(np.finfo(dtype).eps), 2e-13)


def _negligible(values: Array, spectrum: Array) -> Array:
    top = largest(spectrum).reshape(spectrum.shape[:-1] + (1,) * (values.ndim + 1 - spectrum.ndim))
    return abs(values) <= resolution(spectrum.dtype) * top


# Only graph files hold it: which `values` cannot be told from zero, beside their `spectrum`.
constant_valued(_negligible, 2, batch=with_params(lambda batch: ()), result=flags_beside_spectrum)


def differences(w: Array) -> Array:
    """At `[i, j]`, `w[j] - w[i]`."""
    return w[..., None, :] - w[..., :, None]


def rounding(like: Array) -> float:
    return 8 * float(np.finfo(like.dtype).eps)


def largest(w: Array) -> Array:
    return np.max(abs(w), -1, keepdims=True, initial=0)


def crowded(w: Array, nearness: float) -> Array:
    """At `[i, j]`, whether two values are relatively near; on the diagonal, a value and zero."""
    gaps = np.where(np.eye(w.shape[-1], dtype=bool), w[..., None], differences(w))
    return abs(gaps) <= nearness * largest(w)[..., None]


def _scales(a: Array, w: Array, left: Array, right: Array) -> Array:
    top = largest(w)
    is_crowded = np.any(crowded(w, rounding(w) ** 0.5), (-2, -1))[..., None]
    if not np.any(is_crowded):
        return top + np.zeros(w.shape, top.dtype)
    residuals = abs(a @ right - left * w[..., None, :]) / rounding(w)
    own = np.max(np.maximum(abs(a) @ abs(right), residuals), -2, initial=0)
    return np.where(is_crowded, np.maximum(own, abs(w)), top).astype(top.dtype)


# For each value, the size of the numbers whose rounding errors it carries. That is at most about
# the largest value, but LAPACK does far better for the small values of a matrix that falls into
# blocks or is graded. A residual bounds the error, and so shows how well it did.
scales = constant_valued(
    _scales, 4, result=gufunc("(m,n),(k),(m,k),(n,k)->(k)"), name="scales_of_spectrum"
)


def ties(w: Array, scales: Array) -> Array:
    """At `[i, j]`, whether two different entries of the spectrum `w` are equal up to rounding."""
    errors = rounding(w) * (scales[..., None, :] + scales[..., :, None])
    return (abs(differences(w)) <= errors) & ~np.eye(w.shape[-1], dtype=bool)


def divisors(w: Array, tied: Array) -> Array:
    """`w[j] - w[i]`, with NaN at ties and inf on the diagonal, which division then clears."""
    return where(np.eye(w.shape[-1], dtype=bool), np.inf, where(tied, doubt(w), differences(w)))


def column_sums(x: Array) -> Array:
    return sum_over(x, (x.ndim - 2,))


def overlaps(x: Array, y: Array) -> Array:
    """The inner product of each column of `x` with the same column of `y`."""
    return column_sums(times(y, x, True))


def scaled(x: Array, factors: Array) -> Array:
    """Each column of `x` times its factor."""
    return times(x, factors[..., None, :])


def matrix_sums(x: Array) -> Array:
    """The sum of each matrix, in a shape that broadcasts against the stack."""
    return shapes.reshape(sum_over(x, (x.ndim - 2, x.ndim - 1)), (*x.shape[:-2], 1, 1))


def lower_part(x: Array, diagonal_share: float = 0.5) -> Array:
    """What lies below the diagonal of `x`, and a share of the diagonal."""
    make = _small_lower_mask if x.shape[-1] <= 256 else _lower_mask
    return times(x, make(x.shape[-1], x.dtype, diagonal_share))


def _lower_mask(size: int, dtype: np.dtype[Any], diagonal_share: float) -> Array:
    mask = np.tri(size, dtype=np.finfo(dtype).dtype)
    np.fill_diagonal(mask, diagonal_share)
    return mask


_small_lower_mask = functools.lru_cache(maxsize=8)(_lower_mask)


def phase_weights(vectors: Array, pivots: Array) -> Array:
    """The weights with which a tangent's imaginary part is the turn of each column's pivot.

    LAPACK fixes the phase of a complex vector by making one entry, the pivot, real. If that entry
    is zero the phase jumps, and like any jump gets the slope 0.
    """
    usable = pivots & (abs(vectors) >= np.finfo(vectors.dtype).smallest_normal)
    return where(usable, 1 / where(usable, vectors, 1), 0)


def has_small_pivot(weights: Array) -> Array:
    """The columns whose phase may turn so fast as to drown the uses that do not depend on it."""
    return np.any(abs(weights) > np.finfo(weights.dtype).eps ** (-1 / 3), -2)


def is_rounding_error(g_turn: Array, *gs: Array) -> Array:
    """Where the cotangent of a column's turn shows that its phase is not used."""
    sizes = [np.max(abs(g), (-2, -1), initial=0) for g in gs]
    return abs(g_turn) <= tolerance(g_turn) * np.expand_dims(sum(sizes), -1)


def row_weights(vectors: Array, row: int) -> Array:
    """`phase_weights` for pivots that are all in this row."""
    return phase_weights(vectors, (np.arange(vectors.shape[-2]) == row)[:, None])


def turn(tangent: Array, weights: Array) -> Array:
    """The rate at which each column must turn, on top of `tangent`, to keep its pivot real."""
    return -np.imag(column_sums(times(tangent, weights)))


def turn_transposed(g_turn: Array, weights: Array, *gs: Array) -> Array:
    """`gs` are the cotangents of the vectors, from which `g_turn` was computed."""
    is_unused = has_small_pivot(weights) & is_rounding_error(g_turn, *gs)
    return scaled(conjugate(weights), where(is_unused, 0, g_turn) * -1j)


def unknown_dependence(x: Array, shape: Shape) -> Array:
    """Zeros of this shape, whose derivative by each entry of their matrix in `x` is NaN.

    A matrix with a NaN in it gives NaN in place of the zeros.
    """
    # Once before the sum and once after the broadcast, so that in neither mode can terms cancel.
    return unknown_slope(shapes.broadcast_to(matrix_sums(unknown_slope(x)), shape))


def _resolve(x: Array, h: Array, w: Array, v: Array, tied: Array) -> Array:
    return product(v, over(product(adjoint(v), x), divisors(w, tied)))


def _resolve_vectors_vjp(shared: tuple[Array, Array], x: Array, v: Array, out: Array) -> Array:
    g, resolved = shared
    return -scaled(resolved, overlaps(x, v)) - scaled(out, overlaps(g, v))


def _resolve_vectors_jvp(
    t: Array, x: Array, h: Array, w: Array, v: Array, tied: Array, out: Array
) -> Array:
    return -resolve(scaled(t, overlaps(v, x)), h, w, v, tied) - scaled(v, overlaps(t, out))


# For a Hermitian `h` with eigenvalues `w` and vectors `v`: column j of the result is orthogonal to
# v[:, j], and solves (w[j] - h) y = x[:, j] in the other directions. The kernel expands in all the
# vectors, but the rules differentiate that equation, which has only vector j in it. So a simple
# eigenvalue's vector has derivatives of every order, however degenerate the others are.
resolve: OpFunction = general(
    "resolve",
    _resolve,
    "x, h, w, v, tied",
    common=lambda g, h, w, v, tied: (g, resolve(g, h, w, v, tied)),
    vjp=(
        lambda shared: shared[1],
        lambda shared, out: product(shared[1], adjoint(out)),
        lambda shared, out: -overlaps(shared[1], out),
        _resolve_vectors_vjp,
        None,
    ),
    jvp=(
        lambda t, h, w, v, tied: resolve(t, h, w, v, tied),
        lambda t, h, w, v, tied, out: resolve(product(t, out), h, w, v, tied),
        lambda t, h, w, v, tied, out: resolve(scaled(out, -t), h, w, v, tied),
        _resolve_vectors_jvp,
        None,
    ),
    result=gufunc("(n,k),(n,n),(k),(n,k),(k,k)->(n,k)"),
    samples=None,
)
