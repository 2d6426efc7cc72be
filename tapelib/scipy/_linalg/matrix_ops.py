"""The ops behind `tapelib.scipy.linalg`: solvers that exploit structure, and matrix functions.

All take stacks of matrices, and a right-hand side is always a matrix.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from tapelib.core.op import Array
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import as_floats
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.batching import solving
from tapelib.ops.declaring.declare import OpFunction, general, linear
from tapelib.ops.declaring.rules import Formula, conjugate
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.ops.declaring.zero_wins import times
from tapelib.ops.elementwise.arithmetic import nonzero
from tapelib.ops.linalg.eigen import hermitian_from
from tapelib.ops.linalg.matmul import adjoint, product
from tapelib.ops.linalg.systems import square_samples, zero_columns_win
from tapelib.ops.results.basic import by_values
from tapelib.ops.results.matrices import banded_solution, gufunc, like_first
from tapelib.ops.results.params import FLAG


def _for_stacks(kernel: Formula, count: int) -> Formula:
    """A kernel for `count` single matrices of one dtype, as one for stacks that broadcast.

    Its result has the shape of the last of them.
    """

    def stacked(*args: Any) -> Array:
        dtype = np.result_type(*args[:count], 1.0)
        dtype = np.promote_types(dtype, np.float32)
        arrays, params = [np.asarray(array, dtype) for array in args[:count]], args[count:]
        batch = np.broadcast_shapes(*(array.shape[:-2] for array in arrays))
        if not batch and arrays[-1].size:
            return kernel(*arrays, *params).astype(dtype, copy=False)
        arrays = [np.broadcast_to(array, batch + array.shape[-2:]) for array in arrays]
        result = np.empty(arrays[-1].shape, dtype)
        for index in np.ndindex(batch) if result.size else ():
            result[index] = kernel(*(array[index] for array in arrays), *params)
        return result

    return stacked


def triangle(a: Array, lower: bool, strict: bool = False) -> Array:
    return np.tril(a, -int(strict)) if lower else np.triu(a, int(strict))


def hermitian(a: Array, lower: bool) -> Array:
    return hermitian_from(as_floats(a), "L" if lower else "U")


def _triangular_kernel(a: Array, b: Array, lower: bool, unit: bool, in_rule: bool) -> Array:
    x = scipy.linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit, check_finite=False)
    return zero_columns_win(x, b) if in_rule else x


# Only one triangle of `a` is read, without the diagonal if `unit`. Zero wins if `in_rule`.
solve_triangle: OpFunction = general(
    "scipy.linalg.solve_triangle",
    _for_stacks(_triangular_kernel, 2),
    "a, b; lower, unit, in_rule",
    common=lambda g, a, lower, unit: solve_triangle(adjoint(a), g, not lower, unit, True),
    vjp=(
        lambda shared, out, lower, unit: triangle(product(-shared, adjoint(out)), lower, unit),
        lambda shared: shared,
    ),
    jvp=(
        lambda t, a, out, lower, unit: solve_triangle(
            a, -product(triangle(t, lower, unit), out), lower, unit, True
        ),
        lambda t, a, lower, unit: solve_triangle(a, t, lower, unit, True),
    ),
    result=gufunc("(n,n),(n,k)->(n,k)", FLAG, FLAG, FLAG),
    batch=solving,
    samples=lambda draw: [
        call(draw.invertible(3, 3), draw(3, 2), True, False, False),
        call(draw.invertible(2, 1, 3, 3), draw(2, 3, 1), False, True, True),
    ],
)


def _swap_rows_kernel(x: Array, pivots: Array, undo: bool) -> Array:
    size = x.shape[-2]
    # LAPACK would write outside the array.
    if not np.all((pivots >= 0) & (pivots < size)):
        raise InvalidValueError(f"The pivots must be row numbers, from 0 to {size - 1}.")
    order = np.empty((*pivots.shape[:-1], size, 1), np.intp)
    for index in np.ndindex(pivots.shape[:-1]) if size else ():
        numbers = np.arange(size, dtype=float)[:, None]
        order[index] = scipy.linalg.lapack.dlaswp(numbers, pivots[index], inc=-1 if undo else 1)
    ndim = max(x.ndim, order.ndim)
    x, order = (array[(None,) * (ndim - array.ndim)] for array in (x, order))
    return np.take_along_axis(x, order, -2)


# Exchanges row i with row pivots[i], for each i in turn.
swap_rows: OpFunction = linear(
    "scipy.linalg.swap_rows",
    _swap_rows_kernel,
    "x, pivots; undo",
    transpose=(lambda g, pivots, undo: swap_rows(g, pivots, not undo), None),
    result=like_first("(n,k),(n)->(n,k)", FLAG),
    samples=lambda draw: [call(draw(3, 2), np.array([[2, 2, 2], [1, 2, 2]]), False)],
)


def _lu_kernel(a: Array) -> tuple[Array, Array]:
    packed = np.empty(a.shape, np.promote_types(np.result_type(a, 1.0), np.float32))
    # Floats, because every result of a differentiable op has a tangent.
    pivots = np.empty(a.shape[:-1])
    for index in np.ndindex(a.shape[:-2]):
        packed[index], pivots[index] = scipy.linalg.lu_factor(a[index], check_finite=False)
    return packed, pivots


def _lu_jvp(t: Array, out: Array) -> Array:
    packed, pivots = out
    # With PA = LU, the matrix L^-1 P dA U^-1 is L^-1 dL below the diagonal and dU U^-1 elsewhere.
    left = solve_triangle(packed, swap_rows(t, pivots.astype(np.int32), False), True, True, True)
    both = adjoint(solve_triangle(adjoint(packed), adjoint(left), True, False, True))
    below = np.tril(both, -1)
    change = below + product(np.tril(packed, -1), below) + product(np.triu(both), np.triu(packed))
    return change, np.zeros(pivots.shape)


def _lu_vjp(g: Array, out: Array) -> Array:
    (g, _), (packed, pivots) = g, out
    below = np.tril(g + product(adjoint(np.tril(packed, -1)), g), -1)
    both = below + np.triu(product(g, adjoint(np.triu(packed))))
    right = adjoint(solve_triangle(packed, adjoint(both), False, False, True))
    share = solve_triangle(adjoint(packed), right, False, True, True)
    return swap_rows(share, pivots.astype(np.int32), True)


def pivoting_samples(draw: Draw) -> list[Sample]:
    return [call(draw.invertible(3, 3)[[2, 0, 1]]), call(draw.invertible(2, 2, 2)[:, ::-1])]


lu = general(
    "scipy.linalg.packed_lu",
    _lu_kernel,
    "a",
    vjp=_lu_vjp,
    jvp=_lu_jvp,
    several_outputs=True,
    result=gufunc("(n,n)->(n,n),(n)"),
    samples=pivoting_samples,
)


def rows_of_bands(size: int, below: int, above: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each entry in SciPy's banded storage: its row in the matrix, and whether it has one."""
    rows = np.arange(size) + np.arange(-above, below + 1)[:, None]
    return np.clip(rows, 0, size - 1), (rows >= 0) & (rows < size)


def _transposed_bands(bands: Array, below: int, above: int) -> Array:
    columns, used = rows_of_bands(bands.shape[-1], above, below)
    return np.where(used, bands[..., np.arange(below + above, -1, -1)[:, None], columns], 0)


def _banded_product(bands: Array, x: Array, below: int, above: int) -> Array:
    columns, _ = rows_of_bands(bands.shape[-1], above, below)
    return np.sum(times(_transposed_bands(bands, below, above)[..., None], x[..., columns, :]), -3)


def _bands_share(shared: Array, out: Array, below: int, above: int) -> Array:
    """The bands of `-shared @ adjoint(out)`, without the rest of that matrix."""
    rows, used = rows_of_bands(out.shape[-2], below, above)
    products = times(shared[..., rows, :], conjugate(out)[..., None, :, :])
    return np.where(used, -np.sum(products, -1), 0)


def _banded_kernel(bands: Array, b: Array, below: int, above: int, in_rule: bool) -> Array:
    x = scipy.linalg.solve_banded((below, above), bands, b, check_finite=False)
    return zero_columns_win(x, b) if in_rule else x


def banded_matrix(draw: Draw, below: int, above: int, *shape: int) -> Array:
    bands = draw(*shape[:-1], below + above + 1, shape[-1])
    bands[..., above, :] += 9
    return bands


solve_bands: OpFunction = general(
    "scipy.linalg.solve_bands",
    _for_stacks(_banded_kernel, 2),
    "bands, b; below, above, in_rule",
    common=lambda g, bands, below, above: solve_bands(
        conjugate(_transposed_bands(bands, below, above)), g, above, below, True
    ),
    vjp=(_bands_share, lambda shared: shared),
    jvp=(
        lambda t, bands, out, below, above: solve_bands(
            bands, -_banded_product(t, out, below, above), below, above, True
        ),
        lambda t, bands, below, above: solve_bands(bands, t, below, above, True),
    ),
    result=banded_solution,
    batch=solving,
    samples=lambda draw: [
        call(banded_matrix(draw, 2, 1, 5), draw(5, 2), 2, 1, False),
        call(banded_matrix(draw, 1, 1, 2, 3), draw(3, 1), 1, 1, True),
    ],
)


def _linear_in_last(kernel: Callable[..., Array]) -> Formula:
    """A kernel that is linear in its last matrix, as one that takes inf and NaN. Zero wins."""

    def guarded(*matrices: Array) -> Array:
        if all(np.isfinite(matrix).all() for matrix in matrices):
            return kernel(*matrices)
        return np.full_like(matrices[-1], np.nan if matrices[-1].any() else 0)

    return guarded


# The X with AX + XB = Q.
sylvester: OpFunction = general(
    "scipy.linalg.sylvester",
    _for_stacks(_linear_in_last(scipy.linalg.solve_sylvester), 3),
    "a, b, q",
    common=lambda g, a, b: sylvester(adjoint(a), adjoint(b), g),
    vjp=(
        lambda shared, out: product(-shared, adjoint(out)),
        lambda shared, out: product(adjoint(out), -shared),
        lambda shared: shared,
    ),
    jvp=(
        lambda t, a, b, out: sylvester(a, b, -product(t, out)),
        lambda t, a, b, out: sylvester(a, b, -product(out, t)),
        lambda t, a, b: sylvester(a, b, t),
    ),
    result=gufunc("(m,m),(n,n),(m,n)->(m,n)"),
    samples=lambda draw: [call(draw.invertible(2, 3, 3), draw.invertible(2, 2), draw(3, 2))],
)

# From X X = A. Unlike a rule through eigenvectors, this holds for repeated eigenvalues too.
square_root = general(
    "scipy.linalg.square_root",
    scipy.linalg.sqrtm,
    "a",
    vjp=lambda g, out: sylvester(adjoint(out), adjoint(out), g),
    jvp=lambda t, out: sylvester(out, out, t),
    result=by_values("biuf", gufunc("(n,n)->(n,n)")),
    batch=None,
    samples=lambda draw: square_samples(draw)[:1],
)


def _block_triangle(diagonal: Array, corner: Array) -> Array:
    """[[diagonal, corner], [0, diagonal]]. A function of it has the derivative in the corner."""
    last = diagonal.ndim - 1
    zeros = np.zeros(corner.shape, corner.dtype)
    rows = [shapes.concatenate(row, last) for row in ([diagonal, corner], [zeros, diagonal])]
    return shapes.concatenate(rows, last - 1)


def _largest(a: Array) -> Array:
    return nonzero(np.max(abs(shapes.stop_gradient(a)), (-2, -1), keepdims=True, initial=0))


def _matrix_function(name: str, kernel: Formula, frechet: Formula, **options: Any) -> OpFunction:
    """`frechet(a, direction)` is its derivative at `a` along a matrix of the same shape."""

    def curvature(a: Array, first: Array, second: Array) -> Array:
        size, zeros = a.shape[-1], np.zeros(second.shape, second.dtype)
        # A corner that dwarfs the diagonal would drown its digits.
        unit = _largest(first) / _largest(a)
        blocks = _block_triangle(a, first / unit), _block_triangle(second, zeros)
        return slope(*blocks)[..., :size, size:] * unit

    def pulled(g: Array, a: Array) -> Array:
        # On a branch cut, the function of the conjugate is not the conjugate of the function.
        return conjugate(slope(shapes.matrix_transpose(a), conjugate(g)))

    slope: OpFunction = general(
        f"scipy.linalg.{name}_slope",
        _for_stacks(_linear_in_last(frechet), 2),
        "a, direction",
        vjp=(
            lambda g, a, direction: conjugate(
                curvature(
                    shapes.matrix_transpose(a), shapes.matrix_transpose(direction), conjugate(g)
                )
            ),
            pulled,
        ),
        jvp=(lambda t, a, direction: curvature(a, direction, t), lambda t, a: slope(a, t)),
        result=gufunc("(n,n),(n,n)->(n,n)"),
        samples=lambda draw: [call(draw.invertible(2, 2, 2) / 2, draw(2, 2, 2))],
    )
    return general(
        f"scipy.linalg.{name}",
        kernel,
        "a",
        vjp=pulled,
        jvp=lambda t, a: slope(a, t),
        samples=lambda draw: [call(draw.invertible(3, 3) / 4), call(draw.invertible(2, 2, 2) / 4)],
        **options,
    )


def _expm_slope(a: Array, direction: Array) -> Array:
    return scipy.linalg.expm_frechet(a, direction, compute_expm=False, check_finite=False)


def _logm_slope(a: Array, direction: Array) -> Array:
    """Roots bring the matrix near the identity, where a short quadrature gives every digit."""
    dtype, unit = np.result_type(a, direction, 1.0), np.eye(len(a))
    if not (np.isfinite(a).all() and np.isfinite(direction).all() and np.linalg.slogdet(a)[0]):
        return np.full(a.shape, np.nan, dtype)
    triangle, basis = scipy.linalg.schur(a.astype(complex))
    change = basis.conj().T @ direction @ basis
    while np.linalg.norm(triangle - unit, 1) > 0.25:
        triangle = scipy.linalg.sqrtm(triangle)
        change = 2 * scipy.linalg.solve_sylvester(triangle, triangle, change)
    nodes, weights = np.polynomial.legendre.leggauss(8)
    inverses = np.linalg.inv(unit + np.multiply.outer((nodes + 1) / 2, triangle - unit))
    slope = basis @ np.tensordot(weights / 2, inverses @ change @ inverses, 1) @ basis.conj().T
    return (slope if dtype.kind == "c" else slope.real).astype(dtype)


def _logm(a: Array) -> Array:
    """In single precision SciPy warns of its accuracy, and its dtype depends on its version."""
    result = scipy.linalg.logm(a * np.float64(1))
    return result.astype(np.result_type(a, 1j if result.dtype.kind == "c" else 1.0))


exponential = _matrix_function(
    "exponential", scipy.linalg.expm, _expm_slope, result=gufunc("(n,n)->(n,n)")
)
logarithm = _matrix_function(
    "logarithm",
    _logm,
    _logm_slope,
    result=by_values("biuf", gufunc("(n,n)->(n,n)")),
    batch=None,
)
