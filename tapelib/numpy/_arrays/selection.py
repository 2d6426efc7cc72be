"""Choosing among values: `where`, `select`, `clip` and rounding."""

from typing import Any

import numpy as np

from tapelib.core.foreign import is_foreign
from tapelib.core.op import Array
from tapelib.core.operands import INEXACT, as_array, as_operand, as_tensor
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.numpy._dispatch.arguments import common_dtype, in_dtype
from tapelib.numpy._dispatch.declare import UNSET, composite, unsupported
from tapelib.numpy._labelled.labelled import dressed
from tapelib.ops.arrays.casting import astype
from tapelib.ops.declaring.declare import elementwise, general
from tapelib.ops.declaring.table import Domain, call
from tapelib.ops.elementwise import logic
from tapelib.ops.elementwise.singularities import may_hold
from tapelib.ops.results.basic import each_element
from tapelib.ops.results.params import DECIMALS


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
    np.select,
    samples=lambda draw: [
        call([draw.mask(2, 3), draw.mask(3)], [draw(3), draw(2, 1)], draw()),
        call([[True, False]], [draw()]),
    ],
    asks_layout=True,
)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Array:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise InvalidValueError("select needs at least one condition, and one choice for each.")
    choices = [as_operand(choice) for choice in (*choicelist, default)]
    dtype = common_dtype(*choices)
    result = in_dtype(choices.pop(), dtype)
    for condition in reversed(list(map(as_array, condlist))):
        if condition.dtype != bool:
            raise InvalidTypeError(
                f"The conditions of select must be boolean, not {condition.dtype}."
            )
        result = logic.where(condition, in_dtype(choices.pop(), dtype), result)
    return result


def _exceeds(x: Array, y: Array) -> Array:
    return np.where(x == y, x.dtype.type(0.5), x > y)


# For integers, whose bounds may be Python numbers that their dtype cannot hold. In a graph from a
# file it may meet floats too, and then has the slopes of `maximum` followed by `minimum`.
_clip = elementwise(
    np.clip,
    lambda x, y, z: _exceeds(x, y) * _exceeds(z, np.maximum(x, y)),
    lambda x, y, z: _exceeds(y, x) * _exceeds(z, np.maximum(x, y)),
    lambda x, y, z: _exceeds(np.maximum(x, y), z),
    name="_clip_between",
    real_only=True,
)


def _limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Bounds that clip nothing, as Python numbers so that they widen nothing either."""
    return (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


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
    a_min: Any = UNSET,
    a_max: Any = UNSET,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    **options: Any,
) -> Array:
    if options:
        unsupported(", ".join(options))
    if a_min is UNSET and a_max is UNSET:
        a_min, a_max = min, max
    elif a_min is UNSET or a_max is UNSET:
        raise InvalidTypeError("clip needs both a_min and a_max. Pass None for no bound.")
    elif min is not None or max is not None:
        raise InvalidValueError("Give clip either a_min and a_max, or min and max.")
    if is_foreign(a):
        return dressed(a, as_tensor(a)).clip(a_min, a_max)
    if is_foreign(a_min) or is_foreign(a_max):
        a = a if a_min is None else np.maximum(a, a_min)
        return a if a_max is None else np.minimum(a, a_max)
    a = as_array(a)
    if a_min is None and a_max is None:
        return np.positive(a)
    low, high = (None if bound is None else as_operand(bound) for bound in (a_min, a_max))
    dtype = common_dtype(*(x for x in (a, low, high) if x is not None))
    if dtype.kind not in INEXACT:
        lowest, highest = _limits(dtype)
        return _clip(a, lowest if low is None else low, highest if high is None else high)
    # Converting first keeps a narrow `a` from rounding a bound that is a Python number.
    a = in_dtype(a, dtype)
    a = a if low is None else np.maximum(a, low)
    if low is not None and high is not None and may_hold(is_pinned := np.equal(low, high)):
        # Between equal bounds there is no kink: the result is the bound.
        a = logic.where(is_pinned & (a == high), high, a)
    return a if high is None else np.minimum(a, high)


def _flat(derivative: Array, like: Any) -> Array:
    return np.zeros(like.shape, like.dtype)[()]


_round = general(
    "round_to",
    np.round,
    "x; decimals",
    vjp=_flat,
    jvp=_flat,
    result=each_element(DECIMALS),
    samples=lambda draw: [call(draw(3, domain=Domain(1.11, 1.14)), 1)],
    real_only=True,
    traits={"copies", "stairs"},
)


@composite(
    np.round,
    np.around,
    samples=lambda draw: [call(draw(3, domain=Domain(1.1, 1.4)))],
    real_only=True,
    asks_layout=True,
)
def round(a: Any, decimals: int = 0, out: Any = None) -> Array:
    return _round(as_array(a), decimals)
