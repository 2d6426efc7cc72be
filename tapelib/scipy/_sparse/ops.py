"""The ops of a sparse matrix, whose entries are an operand and whose pattern is a param.

A `Pattern` holds the index arrays of a matrix by rows, and an op may be for its transpose. A
matrix by columns is such a transpose. Each op's rules are made of the three.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from tapelib.core.op import Array
from tapelib.core.operands import as_tensor
from tapelib.core.snapshots import same_bits, snapshot
from tapelib.ops.declaring.batching import Batch, in_a_loop
from tapelib.ops.declaring.declare import OpFunction, general
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.zero_wins import times
from tapelib.ops.results.inference import Allowed, ArrayType, Types, Use, taking
from tapelib.scipy._sparse.entries import compressed, data_of, sums
from tapelib.scipy._values import seeks_sparsity, take


class Pattern:
    """It is never changed, and is compared by identity."""

    def __init__(self, matrix: Any) -> None:
        self.indices, self.starts = snapshot(matrix.indices), snapshot(matrix.indptr)
        self.shape = matrix.shape[:: -1 if matrix.format == "csc" else 1]

    def matrix(self, data: Array) -> Any:
        return sparse.csr_array((data, self.indices, self.starts), self.shape)

    def places(self, flipped: bool) -> tuple[Array, Array]:
        rows = np.repeat(np.arange(self.shape[0]), np.diff(self.starts))
        return (self.indices, rows) if flipped else (rows, self.indices)


class Operator(NamedTuple):
    data: Array
    pattern: Pattern
    flipped: bool

    @staticmethod
    def of(matrix: Any) -> "Operator":
        matrix = compressed(matrix if matrix.ndim == 2 else matrix.reshape(1, -1))
        return Operator(data_of(matrix), Pattern(matrix), matrix.format == "csc")

    def transposed(self) -> "Operator":
        return self._replace(flipped=not self.flipped)

    def times(self, x: Array) -> Array:
        """For a vector or a matrix."""
        if not seeks_sparsity():
            return _product(self.data, x, self.pattern, self.flipped)
        rows, columns = self.pattern.places(self.flipped)
        terms = self.data.reshape(-1, *[1] * (x.ndim - 1)) * take(as_tensor(x), columns)
        return sums(terms, rows, (self.pattern.shape[self.flipped], *x.shape[1:]))


def _product_kernel(data: Array, x: Array, pattern: Pattern, flipped: bool) -> Array:
    matrix = pattern.matrix(data)
    # SciPy widens float16.
    return ((matrix.T if flipped else matrix) @ x).astype(np.result_type(data, x), copy=False)


def _sampled_kernel(u: Array, v: Array, pattern: Pattern, flipped: bool) -> Array:
    rows, columns = pattern.places(flipped)
    total = np.zeros(len(rows), np.result_type(u, v))
    for left, right in zip(np.atleast_2d(u.T), np.atleast_2d(v.T), strict=True):
        total += times(left[rows], right[columns])
    return total


def _typed(use: Use, shape: Any) -> Types:
    return (ArrayType(shape, np.result_type(*[like.dtype for like in use.types])),)


def _of_columns(batch: Batch) -> Array:
    """The examples become further columns of the last operand."""
    if any(batch.mapped[:-1]):
        return in_a_loop(batch)
    columns = np.moveaxis(batch.operands[-1], 0, -1)
    found = batch.run(*batch.operands[:-1], columns.reshape(len(columns), -1), *batch.params)
    return np.moveaxis(found.reshape(-1, *columns.shape[1:]), -1, 0)


_PARAMS = Allowed("a pattern", Pattern.__instancecheck__), Allowed("a flag", bool.__instancecheck__)

_product: OpFunction = general(
    "scipy.sparse.product",
    _product_kernel,
    "data, x; pattern, flipped",
    vjp=(
        lambda g, x, pattern, flipped: _sampled(g, conjugate(x), pattern, flipped),
        lambda g, data, pattern, flipped: _product(conjugate(data), g, pattern, not flipped),
    ),
    jvp=(
        lambda t, x, pattern, flipped: _product(t, x, pattern, flipped),
        lambda t, data, pattern, flipped: _product(data, t, pattern, flipped),
    ),
    result=taking(*_PARAMS)(
        lambda use: _typed(use, (use.params[0].shape[use.params[1]], *use.shapes[1][1:]))
    ),
    batch=_of_columns,
    samples=None,
)
# The entries of u vᵀ at the places of the pattern.
_sampled: OpFunction = general(
    "scipy.sparse.sampled_product",
    _sampled_kernel,
    "u, v; pattern, flipped",
    vjp=(
        lambda g, v, pattern, flipped: _product(g, conjugate(v), pattern, flipped),
        lambda g, u, pattern, flipped: _product(g, conjugate(u), pattern, not flipped),
    ),
    jvp=(
        lambda t, v, pattern, flipped: _sampled(t, v, pattern, flipped),
        lambda t, u, pattern, flipped: _sampled(u, t, pattern, flipped),
    ),
    result=taking(*_PARAMS)(lambda use: _typed(use, use.params[0].indices.shape)),
    samples=None,
)


class Factors:
    """The LU factors for one pattern and the last entries that it had, which all solves share.

    They are those of the pattern's transpose, since SuperLU takes a matrix by columns.
    """

    def __init__(self, pattern: Pattern, options: dict[str, Any], may_be_singular: bool) -> None:
        self.pattern, self.options, self.may_be_singular = pattern, options, may_be_singular
        self._last: tuple[Any, Any] = np.zeros(()), None

    def is_like(self, other: "Factors", data: Array) -> bool:
        """Whether it holds what the other would for these entries."""
        pairs = [(self._last[0], data), (self.pattern.indices, other.pattern.indices)]
        pairs.append((self.pattern.starts, other.pattern.starts))
        is_alike = (self.options, self.may_be_singular) == (other.options, other.may_be_singular)
        return is_alike and all(same_bits(*pair) for pair in pairs)

    def of(self, data: Array) -> Any:
        """None for a singular matrix."""
        entries, factors = self._last
        if not same_bits(entries, data):
            try:
                factors = linalg.splu(self.pattern.matrix(data.copy()).T.copy(), **self.options)
            except RuntimeError:
                if not self.may_be_singular:
                    raise
                factors = None
            self._last = data.copy(), factors
        return factors


def _solve_kernel(data: Array, b: Array, factors: Factors, flipped: bool) -> Array:
    if (found := factors.of(data)) is None:
        return np.where(np.any(b, 0), np.nan, 0) * np.ones(b.shape, np.result_type(data, b))
    return _substituted(b, found, not flipped).astype(np.result_type(data, b), copy=False)


def _dtype_of(lu: Any) -> np.dtype[Any]:
    return lu.solve(np.zeros((lu.shape[0], 0), bool)).dtype


def _substituted(b: Array, lu: Any, flipped: bool) -> Array:
    solve, dtype = functools.partial(lu.solve, trans="T" if flipped else "N"), _dtype_of(lu)
    if np.iscomplexobj(b) and dtype.kind != "c":
        return solve(b.real.astype(dtype)) + 1j * solve(b.imag.astype(dtype))
    return solve(b.astype(dtype))


solve: OpFunction = general(
    "scipy.sparse.solve",
    _solve_kernel,
    "data, b; factors, flipped",
    common=lambda g, data, factors, flipped: conjugate(
        solve(data, conjugate(g), factors, not flipped)
    ),
    vjp=(
        lambda shared, out, factors, flipped: _sampled(
            -shared, conjugate(out), factors.pattern, flipped
        ),
        lambda shared: shared,
    ),
    jvp=(
        lambda t, data, out, factors, flipped: solve(
            data, -_product(t, out, factors.pattern, flipped), factors, flipped
        ),
        lambda t, data, factors, flipped: solve(data, t, factors, flipped),
    ),
    result=taking(Allowed("factors", Factors.__instancecheck__), _PARAMS[1])(
        lambda use: _typed(use, use.shapes[1])
    ),
    batch=_of_columns,
    traits={"raises"},
    samples=None,
)

# By the factors of a constant matrix, which SciPy has made.
constant_solve: OpFunction = general(
    "scipy.sparse.constant_solve",
    lambda b, lu, flipped: _substituted(b, lu, flipped).astype(np.result_type(b, _dtype_of(lu))),
    "b; lu, flipped",
    vjp=lambda g, lu, flipped: conjugate(constant_solve(conjugate(g), lu, not flipped)),
    jvp=lambda t, lu, flipped: constant_solve(t, lu, flipped),
    result=taking(Allowed("factors", linalg.SuperLU.__instancecheck__), _PARAMS[1])(
        lambda use: (
            ArrayType(use.shapes[0], np.result_type(use.types[0].dtype, _dtype_of(use.params[0]))),
        )
    ),
    batch=_of_columns,
    samples=None,
)
