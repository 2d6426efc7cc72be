"""The routines for linear systems, inverses, determinants and the Cholesky factor.

Like NumPy, they compute in float64 whatever the dtype. They leave every result that is not finite
to the op's kernel, so its errors and its treatment of inf and NaN hold as they are.
"""

import math
from collections.abc import Callable, Sequence

from tapelib.core.op import Params
from tapelib.native.linalg import elimination
from tapelib.native.linalg.elimination import ONE_BLOCK, substitute, zeros
from tapelib.native.linalg.fortran import LONGEST
from tapelib.native.linalg.matrices import Matrix, Scratch, any_element, copy, for_each_matrix
from tapelib.native.linalg.routine import ROUTINES, Routine, StridedType, in_c_order
from tapelib.native.llvm.code import Code, Local
from tapelib.native.llvm.module import Module
from tapelib.native.llvm.value import BOOL, F32, F64, I64, Value
from tapelib.ops.results.inference import ArrayType

# Called with the code, the scratch, a matrix for each operand and result, and the op's parameters.
Writer = Callable[..., None]


def routine(description: str, *names: str) -> Callable[[Writer], Writer]:
    """Register a writer for the ops of these names."""

    def register(writer: Writer) -> Writer:
        def write_routine(
            module: Module,
            operands: list[StridedType],
            results: Sequence[ArrayType],
            params: Params,
        ) -> Routine | None:
            floats = (F32, F64)
            if any(x.dtype not in floats and x.dtype.kind not in "iu" for x in operands):
                return None
            # LAPACK counts its workspace, which is several times the matrix, in 32 bits.
            by_lapack = description.startswith("LAPACK")
            too_large = by_lapack and 8 * max(math.prod(x.shape[-2:]) for x in operands) > LONGEST
            if too_large or any(x.dtype not in floats for x in results):
                return None

            def write(code: Code, scratch: Scratch, *matrices: Matrix) -> None:
                writer(code, scratch, *matrices, *params)
                for result in matrices[len(operands) :]:
                    code.fail_if(any_element(code, result, is_not_finite))

            depth = max(len(x.shape) for x in operands) - 2
            stacks = [*operands, *[_as_stack(result, depth) for result in results]]
            lengths = operands[0].shape[-2:]
            work = math.prod(lengths) * max(min(lengths), stacks[-1].shape[-1])
            return for_each_matrix(module, stacks, write, work, description, not by_lapack)

        ROUTINES.update(dict.fromkeys(names, write_routine))
        return writer

    return register


def _as_stack(result: ArrayType, depth: int) -> StridedType:
    """Its first `depth` axes count the matrices. A number or a vector becomes a row."""
    return in_c_order((*result.shape[:depth], *(1, 1, *result.shape[depth:])[-2:]), result.dtype)


def is_not_finite(x: Value) -> Value:
    return ~(abs(x) < math.inf)


def _working_copy(code: Code, scratch: Scratch, source: Matrix) -> Matrix:
    target = zeros(code, scratch, source.rows, source.columns)
    copy(code, source, target)
    return target


def _in_float64(code: Code, scratch: Scratch, a: Matrix) -> Matrix:
    return a if a.dtype == F64 else _working_copy(code, scratch, a)


def _identity(code: Code, scratch: Scratch, size: int) -> Matrix:
    identity = zeros(code, scratch, size, size)
    with code.loop(0, size) as row:
        identity.set(row, row, 1)
    return identity


def _is_lower(code: Code, a: Matrix) -> Value:
    # The inner loop goes the way that the memory does.
    by_rows = abs(a.across) <= abs(a.down)
    line, zero = Local(code.constant(0, I64)), Local(code.constant(True, BOOL))
    with code.forever() as go_on_if:
        n = line.get()
        go_on_if(zero.get() & (n < a.rows))
        with code.loop(*((n + 1, a.rows) if by_rows else (0, n))) as k:
            zero.set(zero.get() & (a.get(n, k) if by_rows else a.get(k, n)).equals(0))
        line.set(n + 1)
    return zero.get()


@routine("Cholesky factorisation", "cholesky")
def _cholesky(code: Code, scratch: Scratch, a: Matrix, out: Matrix) -> None:
    upper = _working_copy(code, scratch, a.transposed)
    elimination.cholesky(code, a, upper)
    copy(code, upper.transposed, out)
    with code.loop(0, a.rows) as row, code.loop(row + 1, a.rows) as column:
        out.set(row, column, 0)


def _solve_in_place(code: Code, scratch: Scratch, a: Matrix, x: Matrix) -> None:
    factors = _working_copy(code, scratch, a.transposed).transposed
    pivots = scratch.matrix(1, a.rows, I64)
    lower = upper = code.constant(False, BOOL)
    if a.rows > ONE_BLOCK:
        # A Cholesky factor is often given to `solve`, for want of a triangular solver in NumPy.
        lower = _is_lower(code, factors)
        upper = ~lower & _is_lower(code, factors.transposed)
    with code.when(~(lower | upper)):
        elimination.lu(code, factors, pivots)
        with code.loop(0, a.rows) as row:
            elimination.swap_rows(code, x, row, pivots.get(0, row))
    with code.when(~upper):
        substitute(code, factors, x, lower=True, unit=~lower)
    with code.when(~lower):
        substitute(code, factors, x, lower=False, unit=False)


@routine("LU or triangular solve", "solve", "times_inverse")
def _solve(code: Code, scratch: Scratch, a: Matrix, b: Matrix, out: Matrix) -> None:
    x = _working_copy(code, scratch, b)
    _solve_in_place(code, scratch, a, x)
    copy(code, x, out)


@routine("LU inverse", "inverse", "inverse_or_nan")
def _inverse(code: Code, scratch: Scratch, a: Matrix, out: Matrix) -> None:
    x = _identity(code, scratch, a.rows)
    _solve_in_place(code, scratch, a, x)
    copy(code, x, out)


@routine("triangular inverse", "lower_inverse")
def _lower_inverse(code: Code, scratch: Scratch, a: Matrix, out: Matrix) -> None:
    code.fail_if(~_is_lower(code, a))
    x = _identity(code, scratch, a.rows)
    substitute(code, _in_float64(code, scratch, a), x, lower=True, unit=False, shape="lower")
    copy(code, x, out)


@routine("triangular solve", "scipy.linalg.solve_triangle")
def _solve_triangle(
    code: Code, scratch: Scratch, a: Matrix, b: Matrix, out: Matrix, *flags: bool
) -> None:
    lower, unit, _ = flags
    x = _working_copy(code, scratch, b)
    substitute(code, _in_float64(code, scratch, a), x, lower, unit)
    copy(code, x, out)


def _sign_and_logarithm(code: Code, scratch: Scratch, a: Matrix) -> tuple[Value, Value]:
    factors = _working_copy(code, scratch, a.transposed).transposed
    pivots = scratch.matrix(1, a.rows, I64)
    elimination.lu(code, factors, pivots)
    sign, total = Local(code.constant(1, F64)), Local(code.constant(0, F64))
    with code.loop(0, a.rows) as row:
        pivot = factors.get(row, row)
        flips = (pivot < 0) ^ pivots.get(0, row).differs_from(row)
        sign.set(code.select(flips, -sign.get(), sign.get()))
        total.set(total.get() + code.intrinsic("log", abs(pivot)))
    return sign.get(), total.get()


@routine("LU determinant", "slogdet")
def _slogdet(code: Code, scratch: Scratch, a: Matrix, *outs: Matrix) -> None:
    for out, value in zip(outs, _sign_and_logarithm(code, scratch, a), strict=True):
        out.set(0, 0, value)


@routine("LU determinant", "det")
def _det(code: Code, scratch: Scratch, a: Matrix, out: Matrix) -> None:
    # As in NumPy, so that no partial product overflows.
    sign, logarithm = _sign_and_logarithm(code, scratch, a)
    out.set(0, 0, sign * code.intrinsic("exp", logarithm))
