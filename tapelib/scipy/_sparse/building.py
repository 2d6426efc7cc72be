"""Constructors, conversions, indexing and joining."""

import bisect
import inspect
from typing import Any

import numpy as np
from scipy import sparse

from tapelib.core.operands import as_array
from tapelib.core.tensor import Tensor
from tapelib.following.calls import run_followed
from tapelib.following.stakes import is_at_stake
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.ops.aliasing.adoption import adopt
from tapelib.scipy._sparse.dense_matrices import as_in
from tapelib.scipy._sparse.entries import (
    CLASSES,
    Labels,
    Triplets,
    assembled,
    become,
    blank,
    data_of,
    holds_entries,
    methods,
    moved,
    summed,
    sums,
    triplets,
    version_for,
    with_data,
)
from tapelib.scipy._values import detached

_LISTS = (sparse.lil_array, sparse.lil_matrix)
_OTHERS = [kind for kind in CLASSES if kind not in _LISTS]


def _in_dtype(matrix: Any, dtype: Any) -> Any:
    return matrix if dtype is None else with_data(matrix, in_dtype(data_of(matrix), dtype))


def _converted(matrix: Any, convert: Any) -> Any:
    """A matrix of triplets is assembled straight into the format that is wanted."""
    if matrix.format != "coo" or matrix.ndim != 2:
        return moved(matrix, convert)
    if (like := convert(blank(matrix))).format != "coo":
        return assembled(triplets(matrix), like)
    return _in_same_order(matrix, convert)


def _in_same_order(matrix: Any, move: Any) -> Any:
    """For a `move` that changes only the pattern. It copies the entries if SciPy does."""
    data = data_of(matrix)
    if (pattern := move(given := with_data(matrix, np.zeros(data.shape, bool)))) is given:
        return matrix
    is_shared = np.may_share_memory(pattern.data, given.data)
    return with_data(pattern, data if is_shared else data.copy())


@version_for(*CLASSES)
def _construct(
    kind: Any, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False, **options: Any
) -> Any:
    if sparse.issparse(arg1):
        result = _converted(arg1, lambda m: kind(m, shape, copy=copy, **options))
        return _in_dtype(_as_class(result, kind), dtype)
    if not isinstance(arg1, tuple) or kind in (sparse.dia_array, sparse.dia_matrix):
        labels = Labels()
        given = (
            (labels.of(arg1[0]), *detached(arg1[1:])) if type(arg1) is tuple else labels.of(arg1)
        )
        return _in_dtype(labels.filled(kind(given, shape, copy=copy, **options)), dtype)
    data, places = as_array(arg1[0]), detached(arg1[1:])
    data = data if dtype is None else in_dtype(data, dtype)
    ones = np.ones(data.shape, bool)
    if len(arg1) == 3 or kind in (sparse.coo_array, sparse.coo_matrix):
        pattern = kind((ones, *places), shape, copy=True, **options)
        return with_data(pattern, data.copy() if copy else data)
    pattern = sparse.coo_array((ones, *places), shape)
    return assembled(Triplets(data, pattern.row, pattern.col), kind(pattern.shape, **options))


def _as_class(matrix: Any, kind: Any) -> Any:
    """It has the format already, but may be an array where a matrix is wanted."""
    result = kind(matrix.shape)
    vars(result).update(vars(matrix))
    return result


@version_for(*methods("asformat tobsr tocoo tocsc tocsr todia tolil"))
def _convert(original: Any, matrix: Any, *args: Any, **options: Any) -> Any:
    empty = blank(matrix)
    if original(empty, *args, **options) is empty:
        return matrix
    return _converted(matrix, lambda m: original(m, *args, **options))


@version_for(*methods("copy"))
def _copy(original: Any, matrix: Any) -> Any:
    data = data_of(matrix)
    return with_data(original(with_data(matrix, np.zeros(data.shape, bool))), data.copy())


@version_for(*methods("transpose", _OTHERS))
def _transpose(original: Any, matrix: Any, axes: Any = None, copy: bool = False) -> Any:
    if matrix.format in ("bsr", "dia"):
        return moved(matrix, lambda m: original(m, axes))
    return _in_same_order(matrix, lambda m: original(m, axes, copy))


@version_for(*methods("diagonal getcol getrow reshape"), *methods("transpose", _LISTS))
@version_for(*methods("__getitem__", _OTHERS), sparse.tril, sparse.triu)
def _move(original: Any, matrix: Any, *args: Any, **options: Any) -> Any:
    if original.__name__ == "reshape" and matrix.format == "coo":
        return _in_same_order(matrix, lambda m: original(m, *args, **options))
    labels = Labels()
    found = original(labels.of(matrix), *detached(args), **options)
    result = labels.filled(found)
    return as_in(matrix, result) if isinstance(found, np.matrix) else result


@version_for(*methods("toarray todense"))
def _dense(original: Any, matrix: Any, order: Any = None, out: Any = None) -> Any:
    if out is not None:
        unsupported("out")
    data, *places = triplets(matrix)
    array = sums(data, tuple(places[-matrix.ndim :]), matrix.shape)
    return as_in(matrix, array) if original.__name__ == "todense" else array


@version_for(*methods("sum_duplicates sort_indices"))
def _tidy(original: Any, matrix: Any) -> None:
    if (tidy := summed(matrix)) is not matrix:
        become(matrix, tidy)


@version_for(*methods("eliminate_zeros prune"))
def _keep_zeros(original: Any, matrix: Any) -> None:
    """An entry that is zero here may not be nearby."""


def _change(matrix: Any, change: Any) -> None:
    """Do `change(matrix, labels)`, which stores some values."""
    labels = Labels()
    before = (changed := labels.of(matrix)).data
    change(changed, labels)
    result = _in_dtype(labels.filled(changed), matrix.dtype)
    if changed.data is before and matrix.format != "lil" and summed(matrix) is matrix:
        # SciPy has written in place, which a transpose that shares the entries will see.
        adopt(matrix.data)[...] = result.data
    else:
        become(matrix, result)


@version_for(*methods("__setitem__", _OTHERS))
def _set(original: Any, matrix: Any, index: Any, value: Any) -> None:
    _change(matrix, lambda m, labels: original(m, detached(index), labels.of(value)))


@version_for(*methods("setdiag"))
def _set_diagonal(original: Any, matrix: Any, values: Any, k: int = 0) -> None:
    _change(matrix, lambda m, labels: original(m, labels.of(values), k))


# A matrix of lists holds tensors in those. An access must cost no more than the rows it is for.


def _is_one_place(index: Any) -> bool:
    return type(index) is tuple and all(isinstance(i, int | np.integer) for i in index)


def _rows_hold_entries(args: Any) -> bool:
    matrix, index, *value = args
    rows = index[0] if type(index) is tuple else index
    is_simple = isinstance(rows, int | np.integer | slice)
    return holds_entries(value) or is_at_stake(matrix.data[rows] if is_simple else matrix.data)


@version_for(*methods("__getitem__", _LISTS), is_needed=_rows_hold_entries)
def _get_from_lists(original: Any, matrix: Any, index: Any) -> Any:
    if not _is_one_place(index):
        return _move(original, matrix, index)
    row, column = matrix.rows[index[0]], range(matrix.shape[1])[index[1]]
    return matrix.data[index[0]][row.index(column)] if column in row else matrix.dtype.type(0)


@version_for(*methods("__setitem__", _LISTS), is_needed=_rows_hold_entries)
def _set_in_lists(original: Any, matrix: Any, index: Any, value: Any) -> None:
    index = detached(index)
    if sparse.issparse(value):
        value = run_followed(value.toarray)
    # The places that SciPy would write to are those that NumPy reads.
    grids = np.indices(matrix.shape, sparse=True) if not _is_one_place(index) else ()
    rows, columns = [np.broadcast_to(grid, matrix.shape)[index] for grid in grids] or index
    value = in_dtype(as_array(value), matrix.dtype)
    value = value.reshape(np.shape(rows)) if value.size == np.size(rows) else value
    entries = np.ravel(np.broadcast_to(value, np.shape(rows))) if np.ndim(rows) else [value.copy()]
    for i, j, entry in zip(np.ravel(rows), np.ravel(columns), entries, strict=True):
        column, stored = range(matrix.shape[1])[j], matrix.rows[i]
        place = bisect.bisect_left(stored, column)
        span = slice(place, place + (stored[place : place + 1] == [column]))
        is_kept = isinstance(entry, Tensor) or bool(entry)
        stored[span], matrix.data[i][span] = [column] * is_kept, [entry] * is_kept


@version_for(sparse.diags, sparse.diags_array, sparse.spdiags)
def _of_diagonals(original: Any, diagonals: Any, *args: Any, **options: Any) -> Any:
    labels, bound = Labels(), inspect.signature(original).bind(diagonals, *args, **options)
    dtype = bound.arguments.pop("dtype", None)
    is_ragged = isinstance(diagonals, list | tuple) and any(map(np.ndim, diagonals))
    given = list(map(labels.of, diagonals)) if is_ragged else labels.of(diagonals)
    return _in_dtype(labels.filled(original(given, *bound.args[1:], **bound.kwargs)), dtype)


@version_for(sparse.block_array, sparse.block_diag, sparse.bmat, sparse.hstack, sparse.vstack)
def _join(original: Any, blocks: Any, format: Any = None, dtype: Any = None) -> Any:
    labels = Labels()
    if original in (sparse.block_array, sparse.bmat):
        given = [list(map(labels.of_block, row)) for row in blocks]
    else:
        given = list(map(labels.of_block, blocks))
    return _in_dtype(labels.filled(original(given, format=format)), dtype)


def as_sparse(value: Any) -> Any:
    if sparse.issparse(value):
        return value
    return run_followed(sparse.coo_array, np.atleast_2d(as_array(value)))


@version_for(sparse.kron)
def _kron(original: Any, A: Any, B: Any, format: Any = None) -> Any:
    like = original(blank(A), blank(B), format=format)
    (a, b), (height, width) = (triplets(as_sparse(m)) for m in (A, B)), as_sparse(B).shape
    rows, columns = (
        np.add.outer(outer.astype(np.intp) * size, inner).ravel()
        for outer, inner, size in ((a.rows, b.rows, height), (a.columns, b.columns, width))
    )
    return assembled(Triplets(np.outer(a.data, b.data).ravel(), rows, columns), like)
