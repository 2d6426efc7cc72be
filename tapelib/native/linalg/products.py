"""The routines for matrix products, and which kernel each shape gets."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tapelib.core.op import Params
from tapelib.native.linalg import fortran
from tapelib.native.linalg.large_products import multiply
from tapelib.native.linalg.matrices import Matrix, Scratch, any_element, for_each_matrix
from tapelib.native.linalg.routine import ROUTINES, Routine, StridedType, in_c_order
from tapelib.native.linalg.small_products import by_tiles, row_times_matrix
from tapelib.native.llvm.code import Code
from tapelib.native.llvm.module import Module
from tapelib.native.llvm.value import Value
from tapelib.ops.results.inference import ArrayType

# In multiplications. Up to the first, copying panels costs more than it saves. From the second
# on, BLAS gains more by its blocking for all the caches than its threads can cost.
_SMALL, _HUGE = 1 << 17, 1 << 31


def _product(
    zero_wins: bool,
    module: Module,
    operands: Sequence[StridedType],
    results: Sequence[ArrayType],
    params: Params,
) -> Routine | None:
    (a, b), dtype = _as_matrices(*operands), results[0].dtype
    if dtype not in fortran.PREFIXES or not a.dtype == b.dtype == dtype:
        return None
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    work, with_vector = rows * depth * columns, 1 in (rows, columns)
    by_blas = dtype.kind == "c" or (work >= _HUGE and min(rows, depth, columns) >= 64)
    if by_blas and max(rows, depth, columns) > fortran.LONGEST:
        return None
    if by_blas:
        kernel, description = _by_blas, f"BLAS {fortran.PREFIXES[dtype]}gemm"
    elif with_vector:
        kernel, description = _with_vector, "matrix by vector"
    elif work <= _SMALL:
        kernel, description = _small, "small product"
    else:
        kernel, description = _large, "blocked product"

    def write(code: Code, scratch: Scratch, a: Matrix, b: Matrix, out: Matrix) -> Value | None:
        nan = kernel(code, scratch, a, b, out)
        return nan if zero_wins else None

    out = in_c_order((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns), dtype)
    return for_each_matrix(module, [a, b, out], write, work, description, shareable=not by_blas)


def _as_matrices(a: StridedType, b: StridedType) -> tuple[StridedType, StridedType]:
    if len(a.shape) == 1:
        a = StridedType((1, *a.shape), (0, *a.strides), a.dtype)
    if len(b.shape) == 1:
        b = StridedType((*b.shape, 1), (*b.strides, 0), b.dtype)
    # A stack by a single matrix is one tall product, if its rows are evenly spaced.
    while len(a.shape) > 2 and math.prod(b.shape[:-2]) == 1:
        (count, rows, depth), (step, down, across) = a.shape[-3:], a.strides[-3:]
        if rows > 1 and count > 1 and step != rows * down:
            break
        strides = (*a.strides[:-3], down if rows > 1 else step, across)
        a = StridedType((*a.shape[:-3], count * rows, depth), strides, a.dtype)
    return a, b


def _with_vector(code: Code, scratch: Scratch, a: Matrix, b: Matrix, out: Matrix) -> Value:
    if a.rows > 1:
        a, b, out = b.transposed, a.transposed, out.transposed
    return row_times_matrix(code, scratch, a, b, out)


def _small(code: Code, scratch: Scratch, a: Matrix, b: Matrix, out: Matrix) -> Value:
    worth_copying = b.across != 1 and min(a.rows, b.columns) >= 4
    return by_tiles(code, a, scratch.copy_of(b) if worth_copying else b, out)


def _large(code: Code, scratch: Scratch, a: Matrix, b: Matrix, out: Matrix) -> Value:
    # Each panel reads all of `a`, which the caches cannot keep if its columns are pages apart.
    scattered = abs(a.across) * a.dtype.itemsize >= 2048 and b.columns >= 128
    return multiply(code, scratch.copy_of(a) if scattered else a, b, out)


def _by_blas(code: Code, scratch: Scratch, a: Matrix, b: Matrix, out: Matrix) -> Value:
    # Fortran sees every matrix transposed, so it is asked for b.T @ a.T.
    right, left = _for_blas(scratch, b), _for_blas(scratch, a)
    shapes = right[0], left[0], out.columns, out.rows, a.columns
    factors = 1.0, *right[1:], *left[1:]
    fortran.call(code, "gemm", out.dtype, *shapes, *factors, 0.0, out.start, out.columns)
    real = np.finfo(out.dtype).dtype
    parts = out.columns * out.dtype.itemsize // real.itemsize
    numbers = Matrix(out.start, out.rows, parts, parts, 1, real)
    return any_element(code, numbers, lambda x: x.differs_from(x))


def _for_blas(scratch: Scratch, matrix: Matrix) -> tuple[str, Value, int]:
    for form, view in (("N", matrix), ("T", matrix.transposed)):
        stride = view.down if view.rows > 1 else view.columns
        if view.across == 1 and view.columns <= stride <= fortran.LONGEST:
            return form, view.start, stride
    return "N", scratch.copy_of(matrix).start, matrix.columns


ROUTINES["matmul"] = functools.partial(_product, False)
ROUTINES["times_matrix"] = functools.partial(_product, True)
