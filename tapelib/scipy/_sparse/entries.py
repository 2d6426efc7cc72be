"""Sparse matrices as a pattern beside a vector of entries.

What only moves entries is left to SciPy, which is given their numbers, or *labels*, in their place.
So a stored entry stays stored while its value is zero, as its derivative need not be.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tapelib.core.chain import current
from tapelib.core.op import Array
from tapelib.core.operands import as_array, holds_tensor
from tapelib.core.overrides import UnsupportedOption
from tapelib.core.tensor import Tensor
from tapelib.following.access.attributes import store_attribute
from tapelib.following.copies import Origin
from tapelib.following.routines import unfollowed
from tapelib.following.stakes import is_at_stake, resolved
from tapelib.following.tables import PREPARERS, Arguments, Keywords, Prepared
from tapelib.scipy._declare import Function, refusal
from tapelib.scipy._values import detached

FORMATS = ("bsr", "coo", "csc", "csr", "dia", "lil")
CLASSES = [getattr(sparse, f"{name}_{kind}") for name in FORMATS for kind in ("array", "matrix")]


def holds_entries(value: Any) -> bool:
    """Whether SciPy could not compute with it, as it is or holds a tensor."""
    if sparse.issparse(value):
        return isinstance(vars(value).get("data"), Tensor) or is_at_stake(vars(value).get("data"))
    if isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
        return any(map(holds_entries, value))
    return is_at_stake(value)


def version_for(*originals: Any, is_needed: Any = None) -> Callable[[Function], Function]:
    """Declare `version(original, *args)`, for the calls in which SciPy would meet a tensor."""

    def declare(version: Function) -> Function:
        def prepare(original: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
            if not (is_needed or holds_entries)((*args, *kwargs.values())):
                return unfollowed(original, args, kwargs, Origin.NUMERICAL)
            if (journal := current().journal) is not None:
                journal.use((args, kwargs))
            return functools.partial(run, original, *resolved(args), **resolved(kwargs))

        def run(original: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return version(original, *args, **kwargs)
            except UnsupportedOption as option:
                raise refusal(f"{original.__name__} with {option}") from None

        PREPARERS.update(dict.fromkeys(originals, prepare))
        return version

    return declare


def methods(names: str, classes: Any = CLASSES) -> list[Any]:
    return [
        getattr(kind, name) for kind in classes for name in names.split() if hasattr(kind, name)
    ]


def data_of(matrix: Any) -> Array:
    if matrix.format == "lil":
        return as_array([x for row in matrix.data for x in row] or np.zeros(0)).astype(matrix.dtype)
    return resolved(matrix.data)


def with_data(matrix: Any, data: Array) -> Any:
    """A matrix with the same index arrays, which may be shared since nobody here writes to them."""
    result = copy.copy(matrix)
    if matrix.format == "lil":
        items, result.dtype = iter(data), data.dtype
        result.rows, result.data = copy.deepcopy(matrix.rows), np.empty(len(matrix.rows), object)
        for number, row in enumerate(matrix.rows):
            result.data[number] = [next(items) for _ in row]
    else:
        result.data = data
    return result


def become(matrix: Any, other: Any) -> None:
    """Change a matrix in place."""
    for name, value in vars(other).items():
        store_attribute(matrix, name, value)


def blank(matrix: Any) -> Any:
    """One of the same kind with no entries, which shows SciPy's checks and the type of a result."""
    if sparse.issparse(matrix):
        return type(matrix)(matrix.shape, dtype=matrix.dtype)
    return np.ones(matrix.shape, matrix.dtype)[()] if isinstance(matrix, Tensor) else matrix


class Labels:
    """Label 0 stands for an entry that is not stored."""

    def __init__(self) -> None:
        self._sources: list[Array] = []
        self._count = 1
        # Each array of labels that SciPy was given, its first label, and the array it stands for.
        self._lent: list[tuple[Any, int, Array]] = []

    def of_array(self, array: Any) -> Any:
        array = as_array(array)
        labels = np.arange(self._count, self._count + array.size, dtype=float).reshape(array.shape)
        self._sources.append(np.ravel(array))
        self._lent.append((labels, self._count, array))
        self._count += array.size
        return labels

    def of(self, value: Any) -> Any:
        """For a matrix, a dense array or a number."""
        if sparse.issparse(value):
            value = summed(value) if value.format != "dok" else value.tocsr()
            labels = self.of_array(data_of(value))
            # SciPy may sort or change its argument.
            return with_data(with_data(value, labels).copy(), labels)
        return value if value is None else self.of_array(value)[()]

    def of_block(self, value: Any) -> Any:
        """The same, but the zeros of a dense constant are not stored."""
        is_plain = not (value is None or sparse.issparse(value) or holds_tensor(value))
        return (
            self.of(sparse.coo_array(np.atleast_2d(value))).toarray()
            if is_plain
            else self.of(value)
        )

    def entries(self, labels: Any) -> Array:
        dtype = np.result_type(*[source.dtype for source in self._sources])
        return np.concatenate([np.zeros(1, dtype), *self._sources])[np.asarray(labels, np.intp)]

    def filled(self, result: Any) -> Any:
        if not sparse.issparse(result):
            return self.entries(result)
        labels = data_of(result)
        # Where SciPy has not copied the entries, a later write must reach both arrays.
        for lent, first, array in self._lent:
            is_shared = np.may_share_memory(labels, lent)
            if is_shared and np.array_equal(labels.ravel(), first + np.arange(lent.size)):
                return with_data(result, array.reshape(labels.shape))
        return with_data(result, self.entries(labels))


def moved(matrix: Any, move: Callable[[Any], Any]) -> Any:
    """`move(matrix)`, for a function that only moves entries."""
    if not holds_entries(matrix):
        return move(matrix)
    labels = Labels()
    return labels.filled(move(labels.of(matrix)))


class Triplets(NamedTuple):
    data: Array
    rows: Any
    columns: Any


def triplets(matrix: Any) -> Triplets:
    """Places may repeat. A vector counts as one row."""
    if matrix.format in ("csr", "csc"):
        coo = with_data(matrix, np.empty(len(matrix.indices), bool)).tocoo(copy=False)
        return Triplets(data_of(matrix), coo.row, coo.col)
    coo = matrix if matrix.format == "coo" else moved(matrix, lambda m: m.tocoo())
    if coo.ndim > 2:
        raise UnsupportedOption("more than two axes")
    return Triplets(data_of(coo), coo.row, coo.col)


def sums(terms: Array, places: Any, shape: Any) -> Array:
    """An array with each term added at its place."""
    total = np.zeros(shape, terms.dtype, like=terms)
    np.add.at(total, places, terms)
    return total


def assembled(parts: Triplets, like: Any) -> Any:
    """A matrix of the class and shape of `like`, in which the entries at one place are added up."""
    if like.ndim != 2:
        raise UnsupportedOption("a sparse array that is no matrix")
    by_columns, count = like.format == "csc", len(parts.data)
    major, minor = (parts.columns, parts.rows) if by_columns else parts[1:]
    shape = like.shape[:: -1 if by_columns else 1]
    # Two of SciPy's own sorts, with no repeats to add up: by counting, and within each row.
    order = sparse.csr_array((minor, (major, np.arange(count))), (shape[0], count))
    order = sparse.csr_array((order.indices, order.data, order.indptr), shape)
    order.sort_indices()
    is_first = np.ones(count + 1, bool)
    is_first[1:count] = order.indices[1:] != order.indices[:-1]
    is_first[order.indptr] = True
    numbers, slots = np.cumsum(is_first) - 1, np.empty(count, np.intp)
    slots[order.data] = numbers[:-1]
    arrays = np.empty(numbers[-1], bool), order.indices[is_first[:-1]], numbers[order.indptr]
    family = "array" if isinstance(like, sparse.sparray) else "matrix"
    kind = getattr(sparse, f"{'csc' if by_columns else 'csr'}_{family}")
    pattern = kind((arrays[0], arrays[1], arrays[2].astype(arrays[1].dtype)), like.shape)
    pattern.has_canonical_format = True
    result = with_data(pattern, sums(parts.data, slots, numbers[-1]))
    return result if result.format == like.format else moved(result, type(like))


def summed(matrix: Any) -> Any:
    """The same matrix, with each place stored at most once."""
    if matrix.format in ("dia", "lil"):
        return matrix
    pattern = with_data(matrix, np.zeros(matrix.data.shape, bool))
    if pattern.has_canonical_format or matrix.format == "bsr":
        return matrix
    if matrix.ndim == 1 and len(np.unique(triplets(matrix).columns)) == len(matrix.data):
        return matrix
    return assembled(triplets(matrix), matrix)


def compressed(matrix: Any) -> Any:
    """In the format CSR or CSC."""
    if matrix.format in ("csr", "csc"):
        return matrix
    if matrix.format == "coo" and holds_entries(matrix):
        return assembled(triplets(matrix), sparse.csr_array(matrix.shape))
    return moved(matrix, lambda m: m.tocsr())


def plain(matrix: Any) -> Any:
    """With the values of its entries."""
    return with_data(matrix, detached(data_of(matrix))).copy()
