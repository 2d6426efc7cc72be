"""Substitution, and the Cholesky and LU factorisations, on float64 copies in scratch memory.

LAPACK's would use BLAS's threads, and its LU takes a hundred times as long when they lack a core.
Each returns 1 from the routine at a pivot that is zero, or that rounding could have made so. Then
it is NumPy that decides whether the matrix is singular.
"""

import contextlib
from collections.abc import Iterator

from tapelib.native.linalg.large_products import multiply
from tapelib.native.linalg.matrices import Matrix, Number, Scratch, ceil_div, smaller
from tapelib.native.llvm.code import Code, Local
from tapelib.native.llvm.value import BOOL, F64, I32, I64, Value

# Up to this size a matrix is one block. A larger one has blocks of `_BLOCK` rows, and nearly all
# its arithmetic is in matrix products.
ONE_BLOCK, _BLOCK = 64, 12
# The columns in a block of LU, which is a whole number of vectors.
_PANEL = 32
# A pivot is noise if it is this much smaller than the terms that it is the sum of.
_NOISE = 2.0**-45


def _lanes(code: Code, columns: int) -> int:
    vector = code.module.vector_bytes // 8
    return min(1 << (columns - 1).bit_length(), vector * (4 if columns > ONE_BLOCK else 1))


def zeros(code: Code, scratch: Scratch, rows: int, columns: int) -> Matrix:
    """Its rows are padded to whole vectors, so that no loop along them has a remainder."""
    lanes = _lanes(code, columns)
    stride = ceil_div(columns, lanes) * lanes
    # Rows that are a power of two apart would compete for the same few places in the cache.
    stride += 8 * (columns > ONE_BLOCK and stride % 16 == 0)
    matrix = scratch.matrix(rows, stride, F64)
    step = min(lanes, 8)
    with code.loop(0, rows * stride, step) as index:
        matrix.set(0, index, code.constant(0, F64, step))
    return matrix._replace(columns=columns)


@contextlib.contextmanager
def _rows_by_blocks(
    code: Code, lower: Matrix, x: Matrix, shape: str = "full"
) -> Iterator[tuple[Value, Number]]:
    """Each row of `x`, and the first row of its block. Earlier blocks are already subtracted.

    This is the recursion by halves, as a loop: after block n, the last 2**k blocks update the next
    2**k, for the largest power that divides n. If the `shape` of `x` is "lower" or "upper", the
    columns that are outside that triangle are left out.
    """
    if x.rows <= ONE_BLOCK:
        with code.loop(0, x.rows) as row:
            yield row, 0
        return
    with code.loop(0, x.rows, _BLOCK) as first:
        end = first + _BLOCK
        with code.loop(first, smaller(code, end, x.rows)) as row:
            yield row, first
        with code.when(end < x.rows):
            number = end // _BLOCK
            depth = (number & -number) * _BLOCK
            rows = smaller(code, depth, x.rows - end)
            left = end if shape == "upper" else 0
            columns = end if shape == "lower" else x.columns - left
            factors = lower.part(end, end - depth, rows, depth)
            solved = x.part(end - depth, left, depth, columns)
            multiply(code, factors, solved, x.part(end, left, rows, columns), subtract=True)


def _eliminate(
    lower: Matrix, x: Matrix, row: Value, first: Number, pivot: Value, shape: str
) -> None:
    """`x[row] = (x[row] - lower[row, first:row] @ x[first:row]) / pivot`."""
    code = row.code
    lanes = _lanes(code, x.columns)
    start = row & -lanes if shape == "upper" else 0
    with code.loop(start, row + 1 if shape == "lower" else x.columns, lanes) as column:
        rest = Local(x.get(row, column, lanes))
        with code.loop(first, row) as k:
            factor, solved = -lower.get(row, k), x.get(k, column, lanes)
            rest.set(code.intrinsic("fmuladd", factor, solved, rest.get()))
        x.set(row, column, rest.get() / pivot)


def substitute(
    code: Code, a: Matrix, x: Matrix, lower: bool, unit: Value | bool, shape: str = "full"
) -> None:
    """Replace `x`, which comes from `zeros`, by the solution with one triangle of `a`."""
    if not lower:
        # Backwards in both directions, an upper triangle is a lower one.
        last = a.rows - 1
        a = a._replace(start=a.at(last, last), down=-a.down, across=-a.across)
        x = x._replace(start=x.at(last, 0), down=-x.down)
    # With the strides as arguments, the solves of one size share a function.
    a = a._replace(down=code.as_value(a.down), across=code.as_value(a.across))
    x = x._replace(down=code.as_value(x.down))
    status = code.outlined(_substitute_downwards, a, x, code.as_value(unit, BOOL), shape)
    code.fail_if(status.differs_from(0))


def _substitute_downwards(lower: Matrix, x: Matrix, unit: Value, shape: str) -> Value:
    code = unit.code
    with _rows_by_blocks(code, lower, x, shape) as (row, first):
        pivot = code.select(unit, 1, lower.get(row, row))
        code.fail_if(pivot.equals(0))
        _eliminate(lower, x, row, first, pivot, shape)
    return code.constant(0, I32)


def cholesky(code: Code, a: Matrix, upper: Matrix) -> None:
    """`upper` starts as a copy of `a.T`. Its upper triangle ends as the transposed factor."""
    with _rows_by_blocks(code, upper.transposed, upper, "upper") as (row, first):
        square = Local(upper.get(row, row))
        with code.loop(first, row) as k:
            above = upper.get(k, row)
            square.set(code.intrinsic("fmuladd", -above, above, square.get()))
        code.fail_if(~(square.get() > abs(a.get(row, row).to(F64)) * _NOISE))
        pivot = code.intrinsic("sqrt", square.get())
        _eliminate(upper.transposed, upper, row, first, pivot, "upper")
        upper.set(row, row, pivot)


def lu(code: Code, a: Matrix, pivots: Matrix) -> None:
    """With partial pivoting, in place. `a` is the transpose of a matrix from `zeros`."""
    size = a.rows
    if size <= ONE_BLOCK:
        _factorise_columns(code, a, pivots, 0, size)
    else:
        with code.loop(0, size, _PANEL) as first:
            end = smaller(code, first + _PANEL, size)
            _factorise_columns(code, a, pivots, first, end)
            with code.when(end < size):
                with code.loop(first, end) as k:
                    _subtract_row(code, a, k, end, (end, size))
                rest = size - end
                left, top = a.part(end, first, rest, _PANEL), a.part(first, end, _PANEL, rest)
                corner = a.part(end, end, rest, rest)
                multiply(code, top.transposed, left.transposed, corner.transposed, subtract=True)
    with code.loop(0, size) as row:
        terms = Local(code.constant(0, F64))
        with code.loop(0, row) as k:
            terms.set(terms.get() + abs(a.get(row, k) * a.get(k, row)))
        code.fail_if(~(abs(a.get(row, row)) > terms.get() * _NOISE))


def _factorise_columns(code: Code, a: Matrix, pivots: Matrix, first: Number, end: Number) -> None:
    with code.loop(first, end) as k:
        best, largest = Local(k), Local(code.constant(0, F64))
        with code.loop(k, a.rows) as row:
            magnitude = abs(a.get(row, k))
            larger = magnitude > largest.get()
            best.set(code.select(larger, row, best.get()))
            largest.set(code.select(larger, magnitude, largest.get()))
        pivots.set(0, k, best.get())
        swap_rows(code, a, k, best.get())
        _subtract_row(code, a, k, a.rows, (k + 1, end), pivot=a.get(k, k))


def _subtract_row(
    code: Code,
    a: Matrix,
    k: Value,
    bottom: Number,
    columns: tuple[Number, Number],
    pivot: Value | None = None,
) -> None:
    """From the rows below `k`. Their factors are in column `k`, once that is divided by `pivot`."""
    lanes = _lanes(code, a.rows)
    with code.loop((k + 1) & -lanes, bottom, lanes) as top:
        below = (code.vector(range(lanes), I64) + top if lanes > 1 else top) > k
        factors = a.get(top, k, lanes)
        if pivot is not None:
            factors = code.select(below, factors / pivot, factors)
            a.set(top, k, factors)
        with code.loop(*columns) as column:
            old = a.get(top, column, lanes)
            new = code.intrinsic("fmuladd", -factors, a.get(k, column), old)
            a.set(top, column, code.select(below, new, old))


def swap_rows(code: Code, matrix: Matrix, one: Value, other: Value) -> None:
    lanes = _lanes(code, matrix.columns) if matrix.across == 1 else 1
    with code.when(one.differs_from(other)), code.loop(0, matrix.columns, lanes) as column:
        first, second = matrix.get(one, column, lanes), matrix.get(other, column, lanes)
        matrix.set(one, column, second)
        matrix.set(other, column, first)
