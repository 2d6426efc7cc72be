"""Kernels that exploit a matrix's structure, which `numpy.linalg` cannot be told about.

NumPy factorises every matrix by LU. These split a triangular one into blocks instead, so that
nearly all the work is in matrix products. They take raw arrays, in stacks like NumPy's.
The arrays of a GPU are not split: there one large call is quicker than many small ones.
"""

import numpy as np

from tapelib.core.op import Array

# Up to this size LAPACK is quicker than the Python around a further split.
BLOCK = 40


def solve(a: Array, b: Array) -> Array:
    """`np.linalg.solve`, by substitution if the matrices are triangular."""
    size = a.shape[-1] if a.ndim > 1 and type(a) is np.ndarray else 0
    if size > 2 * BLOCK and a.shape[-2] == size == b.shape[-2] and (side := side_of(a)):
        return _substituted(a, b, side == "lower")
    return np.linalg.solve(a, b)


def side_of(a: Array) -> str | None:
    """Which triangle holds all that is not zero, if one does."""
    for side, lower in (("lower", a), ("upper", a.mT)):
        # One corner rules out most matrices.
        if not lower[..., 0, -1].any() and not np.any(
            (lower != 0) > np.tri(a.shape[-1], dtype=bool)
        ):
            return side
    return None


def _substituted(a: Array, b: Array, is_lower: bool) -> Array:
    size, order = a.shape[-1], 1 if is_lower else -1
    if size <= BLOCK:
        return np.linalg.solve(a, b)
    first, second = (slice(size // 2), slice(size // 2, None))[::order]
    known = _substituted(a[..., first, first], b[..., first, :], is_lower)
    rest = b[..., second, :] - a[..., second, first] @ known
    return np.concatenate(
        [known, _substituted(a[..., second, second], rest, is_lower)][::order], -2
    )


def inverse_or_nan(a: Array) -> Array:
    """The inverse, or NaN for a singular matrix, which a zero cotangent can then cancel."""
    try:
        return np.linalg.inv(a)
    except np.linalg.LinAlgError:
        if a.ndim == 2:
            return np.full_like(a, np.nan)
        return np.stack([inverse_or_nan(matrix) for matrix in a])


def likely_covariance_inverse(a: Array) -> Array:
    """`inverse_or_nan`, in half the time if `a` is one large positive definite matrix."""
    is_large = a.ndim == 2 and len(a) > 2 * BLOCK and type(a) is np.ndarray
    if is_large and np.array_equal(a, a.T.conj()):
        try:
            whitener = lower_inverse(np.linalg.cholesky(a))
        except np.linalg.LinAlgError:
            return inverse_or_nan(a)
        return whitener.T.conj() @ whitener
    return inverse_or_nan(a)


def lower_inverse(a: Array) -> Array:
    size = a.shape[-1]
    if size <= 8 or type(a) is not np.ndarray:
        # Transposed, the matrix is upper triangular, so LU exchanges no rows and keeps the zeros.
        return inverse_or_nan(a.mT).mT
    # The two diagonal blocks are inverted as one stack, so the calls number log(size), not size.
    half, rest = (size + 1) // 2, size // 2
    blocks = np.zeros((2, *a.shape[:-2], half, half), a.dtype)
    blocks[1, ..., -1, -1] = 1
    blocks[0], blocks[1, ..., :rest, :rest] = a[..., :half, :half], a[..., half:, half:]
    top, padded = lower_inverse(blocks)
    inverse = np.zeros_like(a)
    inverse[..., :half, :half], inverse[..., half:, half:] = top, padded[..., :rest, :rest]
    inverse[..., half:, :half] = -(inverse[..., half:, half:] @ (a[..., half:, :half] @ top))
    return inverse
