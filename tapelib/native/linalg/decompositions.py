"""The routines for `eigh`, `qr` and `svd`. They call LAPACK as NumPy does, and so get its signs."""

from tapelib.native.linalg.factorisations import is_not_finite, routine
from tapelib.native.linalg.fortran import lapack
from tapelib.native.linalg.matrices import Matrix, Scratch, any_element, copy
from tapelib.native.llvm.code import Code
from tapelib.native.llvm.value import F64, Value

# Each workspace is the least that LAPACK's manual allows, and room for its blocks of this width.
_BLOCK = 32


def _by_columns(scratch: Scratch, rows: int, columns: int) -> Matrix:
    return scratch.matrix(columns, rows, F64).transposed


def _for_lapack(code: Code, scratch: Scratch, a: Matrix, room: int = 0) -> Matrix:
    """A copy by columns, with `room` for more of them."""
    target = _by_columns(scratch, a.rows, max(a.columns, room))._replace(columns=a.columns)
    copy(code, a.transposed, target.transposed)
    # LAPACK may never return from a matrix with inf in it.
    code.fail_if(any_element(code, target.transposed, is_not_finite))
    return target


def _workspace(scratch: Scratch, length: int) -> tuple[Value, int]:
    """For float64, or for integers of either width."""
    return scratch.matrix(1, length, F64).start, length


def _eigen(code: Code, scratch: Scratch, a: Matrix, job: str, triangle: str, w: Matrix) -> Matrix:
    size, vectors = a.rows, _for_lapack(code, scratch, a)
    values = scratch.matrix(1, size, F64)
    floats = 1 + (6 + _BLOCK) * size + 2 * size * size * (job == "V")
    work = *_workspace(scratch, floats), *_workspace(scratch, 3 + 5 * size)
    lapack(code, "syevd", F64, job, triangle, size, vectors.start, size, values.start, *work)
    copy(code, values, w)
    return vectors


@routine("LAPACK dsyevd", "eigh")
def _eigh(code: Code, scratch: Scratch, a: Matrix, w: Matrix, v: Matrix, triangle: str) -> None:
    copy(code, _eigen(code, scratch, a, "V", triangle, w), v)


@routine("LAPACK dsyevd", "eigvalsh")
def _eigvalsh(code: Code, scratch: Scratch, a: Matrix, w: Matrix, triangle: str) -> None:
    _eigen(code, scratch, a, "N", triangle, w)


@routine("LAPACK dgeqrf", "qr")
def _qr(code: Code, scratch: Scratch, a: Matrix, q: Matrix, r: Matrix, mode: str) -> None:
    rows, count = a.rows, min(a.rows, a.columns)
    packed, scales = _for_lapack(code, scratch, a, q.columns), scratch.matrix(1, count, F64)
    length = max(a.columns, q.columns) * min(_BLOCK, count)
    rest = packed.start, rows, scales.start, *_workspace(scratch, length)
    lapack(code, "geqrf", F64, rows, a.columns, *rest)
    with code.loop(0, r.rows) as row, code.loop(0, r.columns) as column:
        r.set(row, column, code.select(column < row, 0, packed.get(row, column)))
    lapack(code, "orgqr", F64, rows, q.columns, count, *rest)
    copy(code, packed._replace(columns=q.columns), q)


def _singular(code: Code, scratch: Scratch, a: Matrix, job: str, s: Matrix, *sides: Matrix) -> None:
    rows, columns, matrix = a.rows, a.columns, _for_lapack(code, scratch, a)
    u, vh = [_by_columns(scratch, side.rows, side.columns) for side in sides] or [matrix] * 2
    values = scratch.matrix(1, s.columns, F64)
    short, long = sorted((rows, columns))
    length = (10 + 3 * _BLOCK) * short + 4 * short * short * (job != "N")
    length += long * (_BLOCK if job == "A" else 1)
    work = *_workspace(scratch, length), _workspace(scratch, 8 * short)[0]
    results = values.start, u.start, rows, vh.start, vh.rows
    lapack(code, "gesdd", F64, job, rows, columns, matrix.start, rows, *results, *work)
    for found, out in zip((values, u, vh), (s, *sides), strict=False):
        copy(code, found, out)


@routine("LAPACK dgesdd", "svd")
def _svd(
    code: Code, scratch: Scratch, a: Matrix, u: Matrix, s: Matrix, vh: Matrix, full: bool
) -> None:
    _singular(code, scratch, a, "A" if full else "S", s, u, vh)


@routine("LAPACK dgesdd", "singular_values")
def _singular_values(code: Code, scratch: Scratch, a: Matrix, s: Matrix) -> None:
    _singular(code, scratch, a, "N", s)
