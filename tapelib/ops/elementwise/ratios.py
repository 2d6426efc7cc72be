"""A derivative times a ratio, which is in range whenever the result is.

In float32 the slope of `1 / y` at 1e26 underflows, although its product with a cotangent of 1e26 is
an ordinary number. No fixed order of the three factors avoids that for all of them. But if `a / b`
is out of range, then `a` and `1 / b` are both large or both small, and so `d * a` lies between `d`
and the result.
"""

import contextvars
import operator

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import SCALARS
from tapelib.core.tensor import Tensor
from tapelib.ops.declaring.declare import OpFunction, elementwise
from tapelib.ops.declaring.rules import Stepwise
from tapelib.ops.declaring.table import NONZERO, REALS
from tapelib.ops.declaring.zero_wins import has_nan, in_haste, over, times

# NumPy reads the processor's flags after each op anyway, so here the test of the range is free.
_STRICT = contextvars.Context()
_STRICT.run(np.seterr, all="raise")
_ON_HOST = SCALARS | {np.ndarray}


def is_normal(x: Array) -> Array:
    """Where `x` is finite, and large enough to have all its digits."""
    return (abs(x) >= np.finfo(x.dtype).smallest_normal) & np.isfinite(x)


def times_ratio(d: Array, a: Array, b: Array) -> Array:
    """`d * (a / b)`, where zero wins. At least one of `a` and `b` is no Python number."""
    if type(d) is Tensor or type(a) is Tensor or type(b) is Tensor:
        return _recorded(d, a, b)
    if type(a) in _ON_HOST and type(b) in _ON_HOST:
        try:
            ratio = _STRICT.copy().run(operator.truediv, a, b)
        except FloatingPointError:
            pass
        else:
            product = d * ratio
            if in_haste() or not has_nan(product):
                return product
    with np.errstate(all="ignore"):
        ratio = a / b
    fits = is_normal(ratio)
    return over(times(d, np.where(fits, ratio, a)), np.where(fits, np.ones_like(ratio), b))[()]


_recorded: OpFunction = elementwise(
    times_ratio,
    Stepwise(lambda d, y, z: times_ratio(d, y, z)),
    Stepwise(lambda d, x, z: times_ratio(d, x, z)),
    Stepwise(lambda d, z, out: times_ratio(d, -out, z)),
    domain=(REALS, REALS, NONZERO),
    traits={"zero wins"},
)
