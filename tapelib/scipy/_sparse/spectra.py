"""Some eigenpairs of a large Hermitian matrix, or of a pair of them, and singular values."""

import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from tapelib.core.op import Array
from tapelib.following.calls import run_followed
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.zero_wins import times
from tapelib.scipy._sparse import ops
from tapelib.scipy._sparse.building import as_sparse
from tapelib.scipy._sparse.entries import (
    Triplets,
    assembled,
    compressed,
    data_of,
    triplets,
    version_for,
    with_data,
)
from tapelib.scipy._sparse.ops import Factors, Operator
from tapelib.scipy._values import on_values
from tapelib.transforms.implicit.solutions import solution


def tridiagonal(d: Array, e: Array) -> Any:
    return run_followed(sparse.diags_array, [e, d, e], offsets=[-1, 0, 1])


def eigenpairs(values: Array, vectors: Array, a: Any, m: Any) -> tuple[Array, Array]:
    """Those that a routine has found, with derivatives. The vectors have length one in `m`."""
    size, count = vectors.shape
    matrices = compressed(a), compressed(sparse.eye_array(size) if m is None else m)
    operators = list(map(Operator.of, matrices))

    def images(v: Array, *entries: Array) -> list[Array]:
        return [A._replace(data=data).times(v) for A, data in zip(operators, entries, strict=True)]

    def residual(pairs: Array, *entries: Array) -> Array:
        v, w = pairs[:-1], pairs[-1]
        av, mv = images(v, *entries)
        return np.concatenate([av - mv * w, -(np.sum(conjugate(v) * mv, 0, keepdims=True) - 1) / 2])

    def inverse(sides: Array, transposed: bool, pairs: Array, *entries: Array) -> Array:
        """For each pair, the Jacobian is A − λM with a border of −Mv, and is Hermitian."""
        first, second = (triplets(with_data(*pair)) for pair in zip(matrices, entries, strict=True))
        edge, inner, found = np.full(size, size), np.arange(size), []
        rows = np.concatenate([first.rows, second.rows, inner, edge])
        columns = np.concatenate([first.columns, second.columns, edge, inner])
        borders = -images(pairs[:-1], *entries)[1]
        for n in range(count):
            parts = first.data, -pairs[-1, n] * second.data, borders[:, n], conjugate(borders[:, n])
            like = sparse.csr_array((size + 1, size + 1))
            system = Operator.of(assembled(Triplets(np.concatenate(parts), rows, columns), like))
            found.append(
                ops.solve(system.data, sides[:, n], Factors(system.pattern, {}, True), False)
            )
        # A vector of a repeated eigenvalue is any of many, and has no derivative.
        w = shapes.stop_gradient(pairs[-1].real)
        is_tied = np.sum(abs(w - w[:, None]) <= 1e-9 * np.max(abs(w)), 0) > 1
        return times(np.stack(found, 1), np.where(is_tied, np.nan, 1))

    def quotient(w: Array, v: Array, *entries: Array) -> Array:
        av, mv = images(v, *entries)
        return np.sum(conjugate(v) * (av - mv * w), 0).real

    entries, pairs = [A.data for A in operators], np.concatenate([vectors, values[None]])
    vectors = solution("eigenvectors", pairs, entries, residual, inverse)[:-1]
    # These need no solve, and have a derivative also where the vectors have none.
    return solution(
        "eigenvalues", values, [vectors, *entries], quotient, lambda b, *_: -b, 1
    ), vectors


@version_for(linalg.eigsh)
def _eigsh(original: Any, A: Any, k: int = 6, M: Any = None, *args: Any, **options: Any) -> Any:
    if any(isinstance(matrix, linalg.LinearOperator) for matrix in (A, M)) or len(args) > 6:
        unsupported("a LinearOperator, or return_eigenvectors by position")
    if options.get("mode") == "buckling":
        unsupported("mode='buckling'")
    matrices = [matrix if matrix is None else compressed(as_sparse(matrix)) for matrix in (A, M)]
    has_vectors = options.pop("return_eigenvectors", True)

    def run(entries: list[Any], args: Any, options: Any) -> Any:
        a, m = (
            x if x is None else with_data(x, data).copy()
            for x, data in zip(matrices, entries, strict=True)
        )
        values, vectors = original(a, k, m, *args, **options)
        if has_vectors:
            return values, vectors
        # Without the vectors, SciPy has the values in another order.
        alone = original(a, k, m, *args, return_eigenvectors=False, **options)
        return alone, vectors[:, np.argsort(values)[np.argsort(np.argsort(alone))]]

    entries = [matrix if matrix is None else data_of(matrix) for matrix in matrices]
    values, vectors = eigenpairs(*on_values(run, entries, args, options), *matrices)
    return (values, vectors) if has_vectors else values


@version_for(linalg.svds)
def _svds(original: Any, A: Any, k: int = 6, *args: Any, **options: Any) -> Any:
    """They are eigenvalues of [[0, A], [Aᴴ, 0]], whose vectors hold the left and the right one."""
    has_vectors = options.pop("return_singular_vectors", True)
    if isinstance(A, linalg.LinearOperator) or len(args) > 5 or type(has_vectors) is not bool:
        unsupported("a LinearOperator, or return_singular_vectors by position or as text")
    a = compressed(as_sparse(A))
    layout = with_data(a, np.zeros(a.data.shape, a.dtype))

    def run(data: Array, args: Any, options: Any) -> Any:
        u, s, vh = original(with_data(layout, data).copy(), k, *args, **options)
        return s, np.concatenate([u, vh.conj().T]) / np.sqrt(s.dtype.type(2))

    data, rows, columns = triplets(a)
    height, size = a.shape[0], sum(a.shape)
    parts = (data, conjugate(data)), (rows, columns + height), (columns + height, rows)
    both = assembled(Triplets(*map(np.concatenate, parts)), sparse.csr_array((size, size)))
    s, vectors = on_values(run, data_of(a), args, options)
    s, vectors = eigenpairs(s, vectors, both, None)
    vectors = vectors * math.sqrt(2)
    return (vectors[:height], s, conjugate(vectors[height:]).T) if has_vectors else s
