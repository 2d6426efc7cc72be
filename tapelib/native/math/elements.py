"""What each elementwise op does to one element, or to a vector of them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from tapelib.native.llvm.value import BOOL, Value
from tapelib.native.math import (
    arithmetic,
    circular,
    complex_functions,
    exponentials,
    libm,
    logarithms,
    powers,
    special,
)
from tapelib.native.math.arithmetic import is_nan, rounding, where


class Element(NamedTuple):
    # Its operands have the dtypes of the loop that NumPy would run, and all the same lanes.
    function: Callable[..., Value]
    # The kinds of that loop's last operand for which it is right.
    kinds: str = "f"
    # Roughly how many instructions it takes.
    cost: int = 1


_ALL, _NUMBERS, _WHOLE = "fiub", "fiu", "iub"

ELEMENTS: dict[str, Element] = {
    "add": Element(arithmetic.add, _ALL),
    "subtract": Element(operator.sub, _NUMBERS),
    "multiply": Element(operator.mul, _ALL),
    "divide": Element(operator.truediv, cost=8),
    "times": Element(arithmetic.times, _ALL, 6),
    "over": Element(arithmetic.over, cost=14),
    "times_ratio": Element(arithmetic.times_ratio, cost=16),
    "negative": Element(operator.neg, _NUMBERS),
    "reciprocal": Element(lambda x: 1 / x, cost=8),
    "square": Element(lambda x: x * x, _NUMBERS),
    "_squared": Element(lambda x: x * x, _NUMBERS),
    "sqrt": Element(arithmetic.sqrt, cost=10),
    "_root_of_squares": Element(arithmetic.sqrt, cost=10),
    "absolute": Element(abs, _ALL),
    "fabs": Element(abs),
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
    "less": Element(operator.lt, _ALL),
    "less_equal": Element(operator.le, _ALL),
    "greater": Element(operator.gt, _ALL),
    "greater_equal": Element(operator.ge, _ALL),
    "equal": Element(Value.equals, _ALL),
    "not_equal": Element(Value.differs_from, _ALL),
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
    # Exponentials and logarithms
    "exp": Element(exponentials.exp, cost=20),
    "exp2": Element(exponentials.exp2, cost=20),
    "expm1": Element(exponentials.expm1, cost=25),
    "sinh": Element(exponentials.sinh, cost=30),
    "cosh": Element(exponentials.cosh, cost=30),
    "tanh": Element(exponentials.tanh, cost=40),
    "_logistic": Element(exponentials.logistic, cost=30),
    "log": Element(logarithms.log, cost=30),
    "log2": Element(logarithms.log2, cost=30),
    "log1p": Element(logarithms.log1p, cost=40),
    "logaddexp": Element(logarithms.logaddexp, cost=50),
    "logaddexp2": Element(logarithms.logaddexp2, cost=50),
    "arcsinh": Element(logarithms.arcsinh, cost=70),
    "arccosh": Element(logarithms.arccosh, cost=60),
    "arctanh": Element(logarithms.arctanh, cost=50),
    "log10": Element(powers.log10, cost=70),
    "power": Element(powers.power, cost=110),
    "float_power": Element(powers.power, cost=110),
    "hypot": Element(powers.hypot, cost=30),
    "cbrt": Element(functools.partial(libm.call, "cbrt"), cost=200),
    "nextafter": Element(functools.partial(libm.call, "nextafter"), cost=100),
    # Circular functions
    "sin": Element(circular.sin, cost=30),
    "cos": Element(circular.cos, cost=30),
    "tan": Element(circular.tan, cost=40),
    "arcsin": Element(circular.arcsin, cost=60),
    "arccos": Element(circular.arccos, cost=60),
    "arctan": Element(circular.arctan, cost=40),
    "arctan2": Element(circular.arctan2, cost=50),
    "_sine_for_slopes": Element(circular.sin, cost=30),
    "_cosine_for_slopes": Element(circular.cos, cost=30),
    # SciPy
    "scipy.special.expit": Element(exponentials.logistic, cost=30),
    "scipy.special.log_expit": Element(logarithms.log_logistic, cost=50),
    "scipy.special.logit": Element(special.logit, cost=90),
    "scipy.special.xlogy": Element(special.weighted(logarithms.log), cost=35),
    "scipy.special.xlog1py": Element(special.weighted(logarithms.log1p), cost=45),
    "scipy.special.entr": Element(special.entr, cost=35),
    "scipy.special.erf": Element(special.erf, cost=90),
    "scipy.special.erfc": Element(special.erfc, cost=80),
    "scipy.special.ndtr": Element(special.ndtr, cost=80),
    "scipy.special.exp2": Element(exponentials.exp2, cost=20),
    "scipy.special.expm1": Element(exponentials.expm1, cost=25),
    "scipy.special.log1p": Element(logarithms.log1p, cost=40),
}

for _name in """
    beta betainc betaln binom boxcox boxcox1p cbrt chdtr chdtrc cosm1 dawsn ellipe ellipk erfcinv
    erfcx erfi erfinv exp1 exp10 expi exprel gamma gammainc gammaincc gammaln gammasgn huber i0 i0e
    i1 i1e iv ive j0 j1 jv k0 k0e k1 k1e kl_div kv kve log_ndtr loggamma ndtri ndtri_exp poch psi
    rel_entr rgamma y0 y1 yv
""".split():  # noqa: SIM905
    ELEMENTS[f"scipy.special.{_name}"] = Element(special.from_scipy(_name), cost=500)

for _name, (_function, _cost) in complex_functions.COMPLEX_FUNCTIONS.items():
    for _part, _suffix in enumerate(["real", "imag"]):
        _one_part = complex_functions.part_of(_function, _part)
        ELEMENTS[f"{_name}.{_suffix}"] = Element(_one_part, cost=_cost // 2)
