"""Reductions in registers."""

from typing import Any

import numpy as np

from tapelib.native.llvm.code import Code, Local
from tapelib.native.llvm.value import F32, F64, DType, Value
from tapelib.native.math.elements import ELEMENTS

# NumPy too adds up to this many numbers one after the other, and longer sums more carefully.
_SHORT_SUM = 16


def identity(op: str, dtype: DType) -> Any:
    if op in ("maximum", "minimum"):
        if dtype.kind == "f":
            return -np.inf if op == "maximum" else np.inf
        return np.iinfo(dtype).min if op == "maximum" else np.iinfo(dtype).max
    return int(op in ("multiply", "logical_and"))


class RunningTotal:
    """Combines `count` vectors. A long sum is made in twice the precision of its terms."""

    def __init__(self, code: Code, op: str, dtype: DType, lanes: int, count: int) -> None:
        is_long_sum = op == "add" and count > _SHORT_SUM
        self._code, self._op, self._dtype = code, op, dtype
        self._working = F64 if is_long_sum and dtype == F32 else dtype
        self._total = Local(code.constant(identity(op, dtype), self._working, lanes))
        self._lost = Local(code.constant(0, F64, lanes)) if is_long_sum and dtype == F64 else None

    def add(self, x: Value, mask: Value | None) -> None:
        code, before = self._code, self._total.get()
        x = code.repeated(x, before.lanes)
        x = x if mask is None else code.select(mask, x, identity(self._op, x.dtype))
        after = ELEMENTS[self._op].function(before, x.to(self._working))
        self._total.set(after)
        if self._lost is not None:
            # Knuth's two-sum gives the rounding error exactly. It fills the wait for the next sum.
            added = after - before
            self._lost.set(self._lost.get() + ((before - (after - added)) + (x - added)))

    def result(self) -> Value:
        total = self._total.get()
        if self._lost is not None:
            lost = self._lost.get()
            # After an infinite term it is NaN.
            total = self._code.select((lost - lost).equals(0), total + lost, total)
        while total.lanes > 1:
            total = ELEMENTS[self._op].function(*_halves(total))
        return total.to(self._dtype)


def _halves(x: Value) -> list[Value]:
    if (half := x.lanes // 2) == 1:
        return [x.lane(0), x.lane(1)]
    return [x.code.shuffled(range(start, start + half), x) for start in (0, half)]
