"""What each elementwise op does to one element, or to a vector of them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from tapelib.native import arithmetic, libm
from tapelib.native.arithmetic import comparison, is_nan, rounding, where
from tapelib.native.value import BOOL, Value


class Element(NamedTuple):
    # Its operands have the dtypes of the loop that NumPy would run, and all the same lanes.
    function: Callable[..., Value]
    # The kinds of that loop's last operand for which it is right.
    kinds: str = "f"
    # Roughly how many instructions it takes.
    cost: int = 1


def _from_c(name: str) -> Element:
    return Element(functools.partial(libm.call, name), cost=200)


_ALL, _NUMBERS, _WHOLE = "fiub", "fiu", "iub"

ELEMENTS: dict[str, Element] = {
    "add": Element(arithmetic.add, _ALL),
    "subtract": Element(operator.sub, _NUMBERS),
    "multiply": Element(operator.mul, _ALL),
    "divide": Element(operator.truediv, cost=8),
    "times": Element(arithmetic.times, _ALL, 6),
    "over": Element(arithmetic.over, cost=14),
    "negative": Element(operator.neg, _NUMBERS),
    "reciprocal": Element(lambda x: 1 / x, cost=8),
    "square": Element(lambda x: x * x, _NUMBERS),
    "_squared": Element(lambda x: x * x, _NUMBERS),
    "sqrt": Element(lambda x: x.code.intrinsic("sqrt", x), cost=10),
    "absolute": Element(arithmetic.absolute, _ALL),
    "fabs": Element(arithmetic.absolute),
    "copysign": Element(arithmetic.copysign),
    "sign": Element(arithmetic.sign, _NUMBERS, 4),
    "heaviside": Element(arithmetic.heaviside, cost=6),
    "deg2rad": Element(lambda x: x * (math.pi / 180)),
    "radians": Element(lambda x: x * (math.pi / 180)),
    "rad2deg": Element(lambda x: x * (180 / math.pi)),
    "degrees": Element(lambda x: x * (180 / math.pi)),
    # Rounding
    "floor": Element(rounding("floor"), _ALL),
    "ceil": Element(rounding("ceil"), _ALL),
    "trunc": Element(rounding("trunc"), _ALL),
    "rint": Element(rounding("rint")),
    "_whole_part": Element(rounding("trunc")),
    "_fractional_part": Element(arithmetic.fractional_part, cost=6),
    "floor_divide": Element(arithmetic.floor_divide, _NUMBERS, 200),
    "remainder": Element(arithmetic.remainder, _NUMBERS, 200),
    "fmod": Element(arithmetic.fmod, _NUMBERS, 200),
    # Choosing
    "select": Element(where, _ALL),
    "maximum": Element(arithmetic.maximum, _ALL, 3),
    "minimum": Element(arithmetic.minimum, _ALL, 3),
    "fmax": Element(lambda x, y: where(is_nan(y), x, arithmetic.larger(x, y)), _ALL, 3),
    "fmin": Element(lambda x, y: where(is_nan(y), x, arithmetic.smaller(x, y)), _ALL, 3),
    "_share_of_maximum": Element(arithmetic.share_of_maximum, cost=6),
    # Not for integers, whose bounds may be Python numbers that their dtype cannot hold.
    "_clip_between": Element(
        lambda x, low, high: arithmetic.minimum(high, arithmetic.maximum(low, x)), cost=6
    ),
    # Logic
    "less": Element(comparison(operator.lt), _ALL),
    "less_equal": Element(comparison(operator.le), _ALL),
    "greater": Element(comparison(operator.gt), _ALL),
    "greater_equal": Element(comparison(operator.ge), _ALL),
    "equal": Element(comparison(Value.equals), _ALL),
    "not_equal": Element(comparison(Value.differs_from), _ALL),
    "isnan": Element(is_nan, _ALL),
    "isinf": Element(arithmetic.is_infinite, _ALL),
    "isfinite": Element(arithmetic.is_finite, _ALL),
    "signbit": Element(lambda x: arithmetic.bits(x) < 0),
    "logical_and": Element(lambda x, y: x.to(BOOL) & y.to(BOOL), _ALL),
    "logical_or": Element(lambda x, y: x.to(BOOL) | y.to(BOOL), _ALL),
    "logical_xor": Element(lambda x, y: x.to(BOOL) ^ y.to(BOOL), _ALL),
    "logical_not": Element(lambda x: x.equals(0), _ALL),
    "bitwise_and": Element(operator.and_, _WHOLE),
    "bitwise_or": Element(operator.or_, _WHOLE),
    "bitwise_xor": Element(operator.xor, _WHOLE),
    "invert": Element(operator.invert, _WHOLE),
    "left_shift": Element(arithmetic.left_shift, "iu", 3),
    "right_shift": Element(arithmetic.right_shift, "iu", 3),
    # Transcendental
    **{
        name: _from_c(name)
        for name in "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh cbrt hypot nextafter".split()
    },
    **{f"arc{name}": _from_c(f"a{name}") for name in "sin cos tan tan2 sinh cosh tanh".split()},
    "power": _from_c("pow"),
    "float_power": _from_c("pow"),
    "_sine_for_slopes": _from_c("sin"),
    "_cosine_for_slopes": _from_c("cos"),
    "_logistic": Element(lambda x: 1 / (1 + libm.call("exp", -x)), cost=200),
}
