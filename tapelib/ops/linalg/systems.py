"""Linear systems, inverses, determinants and the Cholesky factor, for stacks of matrices."""

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.arrays.indexing import write_part
from tapelib.ops.arrays.reductions import sum_over
from tapelib.ops.arrays.shapes import matrix_transpose, reshape
from tapelib.ops.declaring.batching import solving
from tapelib.ops.declaring.declare import OpFunction, general
from tapelib.ops.declaring.rules import Formula, conjugate
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.ops.declaring.zero_wins import has_nan, times
from tapelib.ops.elementwise.singularities import Pole
from tapelib.ops.linalg import triangular
from tapelib.ops.linalg.matmul import adjoint, product
from tapelib.ops.linalg.spectra import lower_part
from tapelib.ops.results.basic import by_values
from tapelib.ops.results.matrices import gufunc


def _declare_solve(name: str, kernel: Formula) -> OpFunction:
    return general(
        name,
        kernel,
        "a, b",
        common=lambda g, a: solve_for_rules(adjoint(a), g),
        vjp=(lambda shared, out: product(-shared, adjoint(out)), lambda shared: shared),
        jvp=(
            lambda t, a, out: solve_for_rules(a, -product(t, out)),
            lambda t, a: solve_for_rules(a, t),
        ),
        result=gufunc("(n,n),(n,k)->(n,k)"),
        traits={"raises"} if name == "solve" else (),
        batch=solving,
        samples=lambda draw: [
            call(draw.invertible(3, 3), draw(3, 2)),
            call(draw.invertible(2, 1, 3, 3), draw(4, 3, 1)),
            call(np.tril(draw.invertible(90, 90)), draw(90, 2)),
        ],
    )


def zero_columns_win(x: Array, b: Array) -> Array:
    """The solution `x` of a system, with zeros where a column of its right side `b` is zero."""
    return np.where(np.any(b, axis=-2, keepdims=True), x, 0) if has_nan(x) else x


# `b` is always a matrix or a stack of them.
solve = _declare_solve("solve", triangular.solve)
solve_for_rules = _declare_solve(
    "times_inverse", lambda a, b: zero_columns_win(triangular.solve(a, b), b)
)


def square_samples(draw: Draw) -> list[Sample]:
    return [call(draw.invertible(3, 3)), call(draw.invertible(2, 2, 2))]


def _declare_inverse(name: str, kernel: Formula) -> OpFunction:
    # Our own kernels are for floats. For integers their dtype would change at a singular matrix.
    uncertain = "" if kernel is np.linalg.inv else "biu"
    return general(
        name,
        kernel,
        "a",
        vjp=lambda g, out: -product(product(adjoint(out), g), adjoint(out)),
        jvp=lambda t, out: -product(product(out, t), out),
        result=by_values(uncertain, gufunc("(n,n)->(n,n)")),
        traits=() if uncertain else {"raises"},
        samples=square_samples,
    )


inverse = _declare_inverse("inverse", np.linalg.inv)
inverse_or_nan = _declare_inverse("inverse_or_nan", triangular.likely_covariance_inverse)
lower_inverse = _declare_inverse("lower_inverse", triangular.lower_inverse)


def _slogdet_vjp(g: Array, a: Array, out: Array) -> Array:
    g_sign, weight = g
    if a.dtype.kind == "c":
        weight = weight + np.imag(conjugate(out[0]) * g_sign) * 1j
    return times(reshape(weight, (*weight.shape, 1, 1)), adjoint(inverse_or_nan(a)))


def _slogdet_jvp(t: Array, a: Array, out: Array) -> Array:
    trace = sum_over(times(t, matrix_transpose(inverse_or_nan(a))), (a.ndim - 2, a.ndim - 1))
    if a.dtype.kind == "c":
        return out[0] * np.imag(trace) * 1j, np.real(trace)
    return np.zeros(trace.shape, trace.dtype), trace


slogdet = general(
    "slogdet",
    lambda a: tuple(np.linalg.slogdet(a)),
    "a",
    vjp=_slogdet_vjp,
    jvp=_slogdet_jvp,
    singularity=lambda out, a: Pole(out[0] == 0, output=1),
    several_outputs=True,
    result=gufunc("(n,n)->(),()"),
    samples=square_samples,
)


def _undo_cholesky(g: Array, factor: Array, inverse: Array | None) -> Array:
    """`inverse` is that of the factor, if it is at hand."""
    size = factor.shape[-1]
    if size <= 2 * triangular.BLOCK:
        inverse = lower_inverse(factor) if inverse is None else inverse
        share = product(adjoint(inverse), product(lower_part(product(adjoint(factor), g)), inverse))
        return lower_part(share + adjoint(share))

    # The same with a quarter of the arithmetic, by undoing the three steps that factorise a
    # matrix by blocks: L11 = chol(A11), L21 = A21 L11^-H and L22 = chol(A22 - L21 L21^H).
    top, bottom = slice(size // 2), slice(size // 2, None)
    l11, l21, l22 = factor[..., top, top], factor[..., bottom, top], factor[..., bottom, bottom]
    inverse11 = lower_inverse(l11) if inverse is None else inverse[..., top, top]
    inverse22 = None if inverse is None else inverse[..., bottom, bottom]
    a22 = _undo_cholesky(g[..., bottom, bottom], l22, inverse22)
    a21 = product(g[..., bottom, top] - product(a22 + adjoint(a22), l21), inverse11)
    a11 = _undo_cholesky(g[..., top, top] - product(adjoint(a21), l21), l11, inverse11)
    share = np.zeros(factor.shape, factor.dtype)
    for block, rows, columns in ((a11, top, top), (a21, bottom, top), (a22, bottom, bottom)):
        share = write_part(block, share, None, (..., rows, columns), True)
    return share


def _cholesky_jvp(t: Array, out: Array) -> Array:
    whitener, half = lower_inverse(out), lower_part(t)
    whitened = product(product(whitener, half + adjoint(half)), adjoint(whitener))
    return product(out, lower_part(whitened))


# NumPy reads only the lower triangle, so only that has a derivative.
cholesky = general(
    "cholesky",
    np.linalg.cholesky,
    "a",
    vjp=lambda g, out: _undo_cholesky(g, out, None),
    jvp=_cholesky_jvp,
    result=gufunc("(n,n)->(n,n)"),
    traits={"raises"},
    samples=lambda draw: [
        call(draw.positive_definite(3, 3)),
        call(draw.positive_definite(2, 2, 2)),
        call(draw.positive_definite(90, 90) / 90),
    ],
)
