"""Choosing among values: `where`, `clip` and rounding."""

from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array, as_operand
from tapelib.errors import InvalidValueError
from tapelib.numpy._declare import UNSET, composite, unsupported
from tapelib.ops import logic, shapes
from tapelib.ops.casting import astype
from tapelib.ops.declare import general
from tapelib.ops.table import Domain, call


@composite(
    np.where,
    samples=lambda draw: [
        call(draw.mask(2, 3), draw(3), draw(2, 1)),
        call([1, 0, 2], draw(3), 0),
    ],
)
def where(condition: Any, x: Any = UNSET, y: Any = UNSET, /) -> Any:
    condition = as_array(condition)
    if x is UNSET and y is UNSET:
        return np.nonzero(condition)
    if x is UNSET or y is UNSET:
        raise InvalidValueError("either both or neither of x and y should be given")
    if condition.dtype != bool:
        condition = astype(condition, bool)
    return logic.where(condition, as_operand(x), as_operand(y))


@composite(
    np.clip,
    samples=lambda draw: [
        call(draw(2, 3), -1, 1),
        call(draw(2, 3), draw(3), None),
        call(draw(5), draw(5), draw(5)),
    ],
    real_only=True,
)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    **options: Any,
) -> Array:
    if options:
        unsupported(", ".join(options))
    result = a = as_array(a)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    # Unlike maximum and minimum, this gives `a` the whole slope where it equals a bound.
    if low is not None:
        low = as_operand(low)
        result = logic.where((result < low) | (low != low), low, result)
    if high is not None:
        high = as_operand(high)
        result = logic.where((result > high) | (high != high), high, result)
    if result is a:
        return shapes.copy(a, "K")
    return result if result.ndim else result[()]


def _flat(derivative: Array, like: Any) -> Array:
    return np.zeros(like.shape, like.dtype)[()]


_round = general(
    "round_to",
    np.round,
    "x; decimals",
    vjp=_flat,
    jvp=_flat,
    samples=lambda draw: [call(draw(3, domain=Domain(1.11, 1.14)), 1)],
    real_only=True,
)


@composite(
    np.round,
    np.around,
    samples=lambda draw: [call(draw(3, domain=Domain(1.1, 1.4)))],
    real_only=True,
)
def round(a: Any, decimals: int = 0, out: Any = None) -> Array:
    return _round(as_array(a), decimals)
