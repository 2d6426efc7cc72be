"""The routines that put short rows in order, and find places in a sorted table."""

from collections.abc import Sequence

from tapelib.core.op import Params
from tapelib.native.linalg.matrices import Matrix, Scratch, ceil_div, for_each_matrix
from tapelib.native.linalg.routine import ROUTINES, Routine, StridedType, c_strides, in_c_order
from tapelib.native.llvm.code import Code, Local
from tapelib.native.llvm.module import Module
from tapelib.native.llvm.value import BOOL, I64, Value, is_computable
from tapelib.ops.results.inference import ArrayType

# Counting takes quadratic time. From here on NumPy's sort is quicker, the call of Python included.
_LONGEST_COUNTED = 192


def _argsort(
    module: Module, operands: list[StridedType], results: Sequence[ArrayType], params: Params
) -> Routine | None:
    [x], axis, options = operands, params[0], dict(params[1])
    is_stable = options.pop("kind", None) in ("stable", "mergesort") or options.get("stable")
    options.pop("stable", None)
    if not is_computable(x.dtype) or any(options.values()) or x.shape[axis] > _LONGEST_COUNTED:
        return None

    def write(code: Code, scratch: Scratch, row: Matrix, out: Matrix) -> Value:
        """Gives whether there is a NaN, or a tie that NumPy's unstable sort has to settle."""
        lanes, length = module.vector_bytes // 8, row.columns
        padded = ceil_div(length, lanes) * lanes
        keys, ranks = scratch.matrix(1, padded, row.dtype), scratch.matrix(1, padded, I64)
        with code.loop(0, padded) as n:
            keys.set(0, n, row.get(0, code.intrinsic("smin", n, length - 1)))
        with code.loop(0, padded, lanes) as first:
            own, places = keys.get(0, first, lanes), code.vector(range(lanes), I64) + first
            rank = Local(code.constant(0, I64, lanes))
            with code.loop(0, length) as n:
                other = keys.get(0, n)
                is_after = (own > other) | own.equals(other) & (places > n)
                rank.set(rank.get() + is_after.to(I64))
            ranks.set(0, first, rank.get())
        failed = Local(code.constant(False, BOOL))
        with code.loop(0, length) as n:
            failed.set(failed.get() | keys.get(0, n).differs_from(keys.get(0, n)))
            out.set(0, ranks.get(0, n), n)
        if not is_stable:
            code.fail_if(failed.get())
            with code.loop(1, length) as n:
                tied = keys.get(0, out.get(0, n)).equals(keys.get(0, out.get(0, n - 1)))
                failed.set(failed.get() | tied)
        return failed.get()

    stacks = [_with_rows_along(axis, each) for each in (x, in_c_order(*results[0]))]
    return for_each_matrix(module, stacks, write, x.shape[axis] ** 2, "sort by counting")


def _with_rows_along(axis: int, x: StridedType) -> StridedType:
    shape, strides = ((*n[:axis], *n[axis + 1 :], 1, n[axis]) for n in (x.shape, x.strides))
    return StridedType(shape, strides, x.dtype)


def _searchsorted(
    module: Module, operands: list[StridedType], results: Sequence[ArrayType], params: Params
) -> Routine | None:
    (table, keys), side = operands, dict(params[0]).get("side", "left")
    if table.dtype != keys.dtype or not is_computable(keys.dtype) or side not in ("left", "right"):
        return None

    def is_before(x: Value, y: Value) -> Value:
        return (x < y) | y.differs_from(y) & x.equals(x)

    def write(code: Code, scratch: Scratch, table: Matrix, keys: Matrix, out: Matrix) -> None:
        with code.loop(0, keys.columns) as n:
            key, low, length = keys.get(0, n), code.constant(0, I64), table.columns + 1
            # The answer is one of `length` places from `low` on. No step has a branch to guess.
            while half := length // 2:
                entry = table.get(0, low + (half - 1))
                is_beyond = is_before(entry, key) if side == "left" else ~is_before(key, entry)
                low, length = code.select(is_beyond, low + half, low), length - half
            out.set(0, n, low)

    shape, strides = keys.shape or (1,), keys.strides or (1,)
    rows = [StridedType(shape, strides, keys.dtype), StridedType(shape, c_strides(shape), I64)]
    stacks = [_with_rows_along(len(x.shape) - 1, x) for x in (table, *rows)]
    return for_each_matrix(module, stacks, write, 64 * shape[-1], "binary search")


ROUTINES["argsort"], ROUTINES["searchsorted"] = _argsort, _searchsorted
