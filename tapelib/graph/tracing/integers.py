"""What is known of traced integers: their bounds, and which are sums of others."""

import operator
from typing import Any

import numpy as np

from tapelib.core.op import Op, Values
from tapelib.core.opaque import bounds_of
from tapelib.graph.ir.body import type_of
from tapelib.graph.tracing.traced import Traced
from tapelib.numpy._dispatch.weak_numbers import DIVISIONS

# In each operand, or else known to be bounded by the second.
_MONOTONIC: dict[str, Any] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
}
_MONOTONIC |= {"floor_divide": operator.floordiv, "maximum": max, "minimum": min, "remainder": None}


def bounds_of_result(op: Op, values: Values) -> tuple[int, int] | None:
    """For arithmetic on integers whose own bounds show that it can neither overflow nor raise."""
    if op.name not in _MONOTONIC or len(values) != 2:
        return None
    first, second = map(bounds_of, values)
    if second is None or (op.name in DIVISIONS and second[0] <= 0):
        return None
    if op.name == "remainder":
        return (0, second[1] - 1) if type_of(values[0]).dtype.kind == "i" else None
    ends = [_MONOTONIC[op.name](x, y) for x in first or () for y in second]
    return (min(ends), max(ends)) if ends and max(map(abs, ends)) < 1 << 63 else None


def _linear(number: Any) -> dict[int | None, int] | None:
    value = getattr(number, "_value", number)
    if isinstance(value, (int, np.integer)):
        return {None: int(value)}
    return (value.linear or {value.id: 1}) if type(value) is Traced else None


def _combined(first: Any, second: Any, sign: int) -> dict[int | None, int]:
    return {term: first.get(term, 0) + sign * second.get(term, 0) for term in {*first, *second}}


def linear_result(op: Op, values: Values) -> dict[int | None, int] | None:
    """An integer as a sum of multiples of others, which shows how long `x[i : i + n]` is."""
    if op.name not in ("add", "multiply", "subtract"):
        return None
    if (first := _linear(values[0])) is None or (second := _linear(values[1])) is None:
        return None
    if op.name == "multiply":
        factor, other = (first, second) if first.keys() == {None} else (second, first)
        return _combined({}, other, factor[None]) if factor.keys() == {None} else None
    return _combined(first, second, 1 if op.name == "add" else -1)


def constant_difference(a: Any, b: Any) -> int | None:
    if (first := _linear(a)) is None or (second := _linear(b)) is None:
        return None
    difference = _combined(first, second, -1)
    constant = difference.pop(None, 0)
    return None if any(difference.values()) else constant
