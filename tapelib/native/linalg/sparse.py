"""The routines for a sparse matrix whose pattern is a param, with a vector or a dense matrix."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tapelib.core.op import Params
from tapelib.native.linalg.matrices import (
    WORTH_SHARING,
    Matrix,
    Scratch,
    any_element,
    by_vectors,
    for_each_matrix,
    lanes_within,
)
from tapelib.native.linalg.routine import ROUTINES, Routine, RoutineWriter, StridedType, in_c_order
from tapelib.native.llvm.code import Code, Local
from tapelib.native.llvm.module import Module
from tapelib.native.llvm.pool import any_chunk
from tapelib.native.llvm.value import BOOL, F32, F64, I64, POINTER, Value
from tapelib.ops.results.inference import ArrayType

_MOST_CHUNKS = 16


def _sparse(name: str) -> Callable[[Callable[..., Value | None]], RoutineWriter]:
    """Register `write(code, pattern, flipped, *matrices)`, which gets a vector as one column."""

    def register(write: Callable[..., Value | None]) -> RoutineWriter:
        def routine(
            module: Module,
            operands: list[StridedType],
            results: Sequence[ArrayType],
            params: Params,
        ) -> Routine | None:
            arrays = [*operands, in_c_order(*results[0])]
            if {x.dtype for x in arrays} not in ({F32}, {F64}):
                return None
            stacks = [StridedType((*x.shape, 1)[:2], (*x.strides, 1)[:2], x.dtype) for x in arrays]
            work = 4 * len(params[0].indices) * stacks[1].shape[1]

            def write_one(code: Code, scratch: Scratch, *matrices: Matrix) -> Value | None:
                return write(code, *params, *matrices)

            return for_each_matrix(module, stacks, write_one, work, "sparse product")

        ROUTINES[name] = routine
        return routine

    return register


def _entry_of(code: Code, array: np.ndarray, place: Value) -> Value:
    array = np.ascontiguousarray(array)
    start = code.constant(code.module.address_of(array), POINTER)
    return code.load(start.at(place, array.dtype), array.dtype).to(I64)


@contextlib.contextmanager
def _entries(code: Code, pattern: Any, row: Value) -> Iterator[tuple[Value, Value]]:
    """The number and the column of each entry in a row."""
    start, stop = (_entry_of(code, pattern.starts, n) for n in (row, row + 1))
    with code.loop(start, stop) as number:
        yield number, _entry_of(code, pattern.indices, number)


def _by_rows(
    code: Code, pattern: Any, width: int, write: Callable[..., None], *rest: Matrix
) -> None:
    """Share out `write(code, row, *rest)`."""
    rows = pattern.shape[0]
    chunks = max(1, min(8 * len(pattern.indices) * width // WORTH_SHARING, _MOST_CHUNKS))

    def write_chunk(code: Code, chunk: Value, *rest: Matrix) -> Value:
        with code.loop(chunk * rows // chunks, (chunk + 1) * rows // chunks) as row:
            write(code, row, *rest)
        return code.constant(False, BOOL)

    any_chunk(code, chunks, write_chunk, *rest)


def _stretches(code: Code, x: Matrix) -> Iterator[tuple[Any, int]]:
    lanes = lanes_within(code, x.dtype, x.columns) if x.across == 1 else 1
    return by_vectors(code, 0, x.columns, lanes)


@_sparse("scipy.sparse.product")
def _product(code: Code, pattern: Any, flipped: bool, data: Matrix, x: Matrix, out: Matrix) -> None:
    def gather(code: Code, row: Value, data: Matrix, x: Matrix, out: Matrix) -> None:
        for start, lanes in _stretches(code, x):
            total = Local(code.constant(0, out.dtype, lanes))
            with _entries(code, pattern, row) as (number, column):
                total.set(total.get() + data.get(number, 0) * x.get(column, start, lanes))
            out.set(row, start, total.get())

    if not flipped:
        _by_rows(code, pattern, x.columns, gather, data, x, out)
        return
    with code.loop(0, out.rows * out.columns) as place:
        out.set(0, place, 0)
    with code.loop(0, pattern.shape[0]) as row, _entries(code, pattern, row) as (number, column):
        for start, lanes in _stretches(code, x):
            term = data.get(number, 0) * x.get(row, start, lanes)
            out.set(column, start, out.get(column, start, lanes) + term)


@_sparse("scipy.sparse.sampled_product")
def _sampled(code: Code, pattern: Any, flipped: bool, u: Matrix, v: Matrix, out: Matrix) -> Value:
    def sample(code: Code, row: Value, u: Matrix, v: Matrix, out: Matrix) -> None:
        with _entries(code, pattern, row) as (number, column):
            total = Local(code.constant(0, out.dtype))
            for k, _ in by_vectors(code, 0, u.columns, 1):
                total.set(total.get() + u.get(row, k) * v.get(column, k))
            out.set(number, 0, total.get())

    _by_rows(code, pattern, u.columns, sample, *((v, u) if flipped else (u, v)), out)
    # Where there is a NaN, a zero may have to win.
    return any_element(code, out, lambda x: x.differs_from(x))
