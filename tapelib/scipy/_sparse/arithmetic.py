"""Sums and products of sparse matrices, and their products with arrays."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from tapelib.core.op import Array
from tapelib.core.operands import as_array, as_operand
from tapelib.errors import InvalidValueError
from tapelib.following.access.attributes import store_attribute
from tapelib.following.calls import by_own_code, run_followed
from tapelib.following.operands import update
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.scipy._sparse.dense_matrices import DenseMatrix, as_in
from tapelib.scipy._sparse.entries import (
    Labels,
    Triplets,
    assembled,
    blank,
    compressed,
    data_of,
    methods,
    moved,
    sums,
    triplets,
    version_for,
    with_data,
)
from tapelib.scipy._sparse.ops import Operator
from tapelib.scipy._values import take


def _is_number(value: Any) -> bool:
    return not sparse.issparse(value) and np.ndim(value) == 0


def _numbers(value: Any) -> Array:
    return as_array(np.asarray(value) if type(value) is np.matrix else value)


def _scaled(matrix: Any, change: Any) -> Any:
    matrix = run_followed(matrix.copy)
    return with_data(matrix, change(data_of(matrix)))


def _side_by_side(a: Any, b: Any, like: Any) -> tuple[Any, Array, Array]:
    """The union of their patterns, and the entries of each there, from one sum of labels."""
    labels = Labels()
    union = (labels.of(a) + 1j * labels.of(b)).asformat(like.format)
    both = data_of(union)
    return union, labels.entries(both.real), labels.entries(both.imag)


@version_for(*methods("__add__ __radd__ __sub__ __rsub__"))
def _sum(original: Any, matrix: Any, other: Any) -> Any:
    def combined(mine: Array, theirs: Array) -> Array:
        name = original.__name__
        return (
            mine + theirs if "add" in name else theirs - mine if "rsub" in name else mine - theirs
        )

    if _is_number(other):
        # SciPy adds only a zero, as `sum` starts with.
        original(blank(matrix), blank(other))
        return _scaled(matrix, lambda data: combined(data, 0))
    if not sparse.issparse(other):
        return as_in(matrix, combined(run_followed(matrix.toarray), _numbers(other)))
    union, mine, theirs = _side_by_side(matrix, other, original(blank(matrix), blank(other)))
    return with_data(union, combined(mine, theirs))


@version_for(*methods("multiply"))
def multiply(original: Any, matrix: Any, other: Any) -> Any:
    if _is_number(other):
        return _scaled(matrix, lambda data: data * as_operand(other))
    if sparse.issparse(other) and other.shape == matrix.shape:
        union, mine, theirs = _side_by_side(matrix, other, blank(matrix).multiply(blank(other)))
        return with_data(union, mine * theirs)
    factors = run_followed(other.toarray) if sparse.issparse(other) else _numbers(other)
    if np.broadcast_shapes(matrix.shape, factors.shape) != matrix.shape:
        unsupported("a sparse operand that is broadcast")
    coo = run_followed(matrix.tocoo)
    return with_data(coo, data_of(coo) * take(np.broadcast_to(factors, coo.shape), coo.coords))


def _sparse_product(a: Any, b: Any) -> Any:
    """Each entry of `a` meets those in one row of `b`."""
    like = blank(a) @ blank(b)
    left, right = triplets(a), compressed(b)
    right = right if right.format == "csr" else moved(right, lambda m: m.tocsr())
    counts = np.diff(right.indptr)[left.columns]
    first = np.repeat(np.arange(len(counts)), counts)
    second = (
        np.arange(len(first)) + (right.indptr[left.columns] - (np.cumsum(counts) - counts))[first]
    )
    terms = left.data[first] * data_of(right)[second]
    return assembled(Triplets(terms, left.rows[first], right.indices[second]), like)


@version_for(*methods("__matmul__ __rmatmul__"))
def _matmul(original: Any, matrix: Any, other: Any) -> Any:
    is_left = "_r" not in original.__name__
    if sparse.issparse(other):
        return _sparse_product(*(matrix, other)[:: 1 if is_left else -1])
    if not isinstance(other, DenseMatrix | list | tuple) and not hasattr(other, "__array__"):
        return NotImplemented
    x, operator = _numbers(other), Operator.of(matrix)
    if not is_left:
        x, operator = x.T, operator.transposed()
    if x.ndim not in (1, 2) or len(x) != operator.pattern.shape[not operator.flipped]:
        raise InvalidValueError(f"matmul: dimension mismatch, {matrix.shape} and {np.shape(other)}")
    result = operator.times(x)
    result = result if matrix.ndim == 2 else result[0]
    result = result if is_left else result.T
    return DenseMatrix(result) if isinstance(other, np.matrix | DenseMatrix) else result


@version_for(*methods("__mul__ __rmul__"))
def _star(original: Any, matrix: Any, other: Any) -> Any:
    if _is_number(other) or isinstance(matrix, sparse.sparray):
        return multiply(None, matrix, other)
    return _matmul(original, matrix, other)


@version_for(*methods("dot"))
def _dot(original: Any, matrix: Any, other: Any) -> Any:
    return (multiply if _is_number(other) else _matmul)(original, matrix, other)


@version_for(*methods("__truediv__"))
def _divide(original: Any, matrix: Any, other: Any) -> Any:
    if sparse.issparse(other):
        unsupported("a sparse divisor")
    return multiply(None, matrix, 1 / (as_operand(other) if _is_number(other) else _numbers(other)))


@version_for(*methods("__imul__ __itruediv__"))
def _scale_in_place(original: Any, matrix: Any, other: Any) -> Any:
    if not _is_number(other) or matrix.format == "lil":
        return NotImplemented
    store_attribute(matrix, "data", update(original.__name__[3:-2], matrix.data, other))
    return matrix


@version_for(*methods("sum"))
def _total(original: Any, matrix: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    if out is not None:
        unsupported("out")
    data, *places = triplets(matrix)
    data = data if dtype is None else in_dtype(data, dtype)
    if not (shape := np.shape(original(blank(matrix), axis))):
        return np.sum(data)
    [axis] = np.ravel(axis)
    return as_in(matrix, sums(data, places[1 - axis % 2], max(shape)).reshape(shape))


@version_for(linalg.matrix_power)
def _power(original: Any, A: Any, power: int) -> Any:
    return by_own_code(original, (A, power), {})()  # type: ignore[misc]
