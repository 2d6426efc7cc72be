"""Finding the rounds of a loop that would only add zeros to its sums.

The cotangent that `min` or `max` hands back is zero for all but one entry. Where it is spread over
a further axis, one test spares all the work along that axis.
"""

from collections.abc import Sequence
from typing import Any

from tapelib.native.loop_ir.expressions import Expression, Store, reachable

_ZERO_FROM_ZEROS = frozenset({"add", "subtract", "negative", "convert", "multiply", "isnan"})
_ZERO_FROM_ONE_ZERO = frozenset({"times", "logical_and", "bitwise_and"})


def add_nothing(stores: Sequence[Store], zeros: Sequence[Expression]) -> bool:
    """Whether the stores are all sums, whose terms are zero wherever all of `zeros` are."""
    known: dict[Expression, Any] = dict.fromkeys(zeros, 0)
    for x in reachable([store.value for store in stores]):
        if x not in known:
            known[x] = _value(x, [known[operand] for operand in x.operands])
    return all(store.combine == "add" and known[store.value] == 0 for store in stores)


def _value(x: Expression, operands: list[Any]) -> Any:
    """None if it is not known."""
    if x.op == "constant":
        return x.detail
    if x.op == "select" and operands[0] is not None:
        return operands[1 if operands[0] else 2]
    if x.op in _ZERO_FROM_ONE_ZERO and 0 in operands:
        return 0
    if x.op == "multiply" and None not in operands:
        return float(operands[0]) * float(operands[1]) if 0 in operands else None
    return 0 if x.op in _ZERO_FROM_ZEROS and all(y == 0 for y in operands) else None
