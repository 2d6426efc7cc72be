"""The determinant, with derivatives of every order at matrices of every rank.

It is a polynomial, so they all exist, although the usual formula `det(a) * inv(a).T` does not.
"""

import contextlib
import itertools

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.precision import widened
from tapelib.ops.arrays.reductions import sum_over
from tapelib.ops.declaring.batching import stacking
from tapelib.ops.declaring.declare import OpFunction, general
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.table import call
from tapelib.ops.declaring.zero_wins import times
from tapelib.ops.results.matrices import cofactor_matrices, gufunc


def _cofactors(a: Array, directions: Array) -> Array:
    if not directions.shape[-3]:
        # However ill-conditioned `a` is, this is accurate: both factors come from the same LU,
        # so its errors cancel. It fails only at a zero pivot, or by leaving the range of floats.
        with contextlib.suppress(np.linalg.LinAlgError):
            determinant = np.linalg.det(a)
            result = determinant[..., None, None] * np.linalg.inv(a).mT
            if np.all(abs(determinant) >= np.finfo(a.dtype).tiny) and np.isfinite(result).all():
                return result
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(np.where(finite, a, 0))
    rotated = u.mT.conj()[..., None, :, :] @ directions @ vh.mT.conj()[..., None, :, :]
    result = u.conj() @ _cofactors_of_diagonal(s, rotated) @ vh.conj()
    orientation = np.sign(np.linalg.det(u @ vh))[..., None, None]
    return times(np.where(finite, result * orientation, np.nan), _all_nonzero(directions))


def _all_nonzero(directions: Array) -> Array:
    return directions.any((-2, -1)).all(-1)[..., None, None]


def _cofactors_of_diagonal(s: Array, directions: Array) -> Array:
    """Leibniz's formula, in which each derivative takes one row away from `diag(s)`."""
    count, size = directions.shape[-3:-1]
    rows = range(count + 1)
    weights = _products_without(s, count + 1)
    result = np.zeros((*s.shape, size), directions.dtype, like=s)
    for columns in itertools.permutations(rows):
        sign = (-1) ** sum(left > right for left, right in itertools.combinations(columns, 2))
        factors: list[Array] = [weights, [..., *rows]]
        for row in rows[1:]:
            factors += [directions[..., row - 1, :, :], [..., row, columns[row]]]
        output: Array = [..., 0, columns[0]] if columns[0] else [..., 0]
        place = ... if columns[0] else (..., range(size), range(size))
        result[place] += sign * np.einsum(*factors, output)
    return result


def _products_without(s: Array, count: int) -> Array:
    """At `[..., i, j]`, the product of `s` without those `count` entries, or 0 if two coincide."""
    size = s.shape[-1]
    places = np.indices((size,) * count, sparse=True)
    rest = s.reshape(*s.shape[:-1], *[1] * (count - 1), size)
    for place in places[:-1]:
        rest = np.where(place == places[-1], 1, rest)
    products = np.ones_like(rest)
    products[..., 1:] = np.cumprod(rest[..., :-1], -1)
    products[..., :-1] *= np.cumprod(rest[..., :0:-1], -1)[..., ::-1]
    for first, second in itertools.combinations(places, 2):
        products = np.where(first == second, 0, products)
    return products


def _along_one_more(a: Array, directions: Array, extra: Array) -> Array:
    return cofactors(a, shapes.concatenate([directions, extra[..., None, :, :]], a.ndim - 2))


def _along_another(a: Array, directions: Array, number: int, other: Array) -> Array:
    kept = [index for index in range(directions.shape[-3]) if index != number]
    return _along_one_more(a, directions[..., np.array(kept, int), :, :], other)


def _directions_vjp(g: Array, a: Array, directions: Array) -> Array:
    count = directions.shape[-3]
    shares = [_along_another(a, directions, number, conjugate(g)) for number in range(count)]
    return conjugate(shapes.stack(*shares, a.ndim - 2))


def _directions_jvp(t: Array, a: Array, directions: Array) -> Array:
    count = directions.shape[-3]
    return sum(_along_another(a, directions, n, t[..., n, :, :]) for n in range(count))


# The matrix of cofactors of `a`, differentiated once along each of `directions[..., k, :, :]`.
# Derivatives of the determinant are symmetric in their directions, so a cotangent is one more.
cofactors: OpFunction = general(
    "cofactors",
    _cofactors,
    "a, directions",
    vjp=(
        lambda g, a, directions: conjugate(_along_one_more(a, directions, conjugate(g))),
        _directions_vjp,
    ),
    jvp=(lambda t, a, directions: _along_one_more(a, directions, t), _directions_jvp),
    result=cofactor_matrices,
    batch=stacking(2, 3),
    samples=lambda draw: [call(draw(2, 3, 3), draw(2, 1, 3, 3)), call(draw(4, 4), draw(2, 4, 4))],
)


def _slopes(a: Array) -> Array:
    """NumPy too computes in double precision, where a cofactor has room to meet the derivative."""
    a = widened(a)
    return cofactors(a, np.empty((*a.shape[:-2], 0, *a.shape[-2:]), a.dtype))


det = general(
    "det",
    np.linalg.det,
    "a",
    vjp=lambda g, a: times(shapes.reshape(g, (*g.shape, 1, 1)), conjugate(_slopes(a))),
    jvp=lambda t, a: sum_over(times(t, _slopes(a)), (a.ndim - 2, a.ndim - 1)),
    result=gufunc("(n,n)->()"),
    samples=lambda draw: [call(draw(2, 3, 3)), call(draw(1, 1)), call(draw(3, 1) * draw(1, 3))],
)
