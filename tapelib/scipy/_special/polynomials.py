"""The orthogonal polynomials, whose slopes are polynomials of one degree less.

A degree stays an integer in the rules: for a float SciPy sums a series, which loses digits.
"""

from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.declaring.declare import OpFunction
from tapelib.ops.declaring.rules import Formula
from tapelib.ops.declaring.table import UNIT
from tapelib.ops.declaring.zero_wins import times
from tapelib.scipy._special.ufuncs import ORDERS, PARAMETER, Fixed, Partial, ufunc


def _family(name: str, parameters: int, slope: Formula) -> OpFunction:
    partials: list[Partial] = [Fixed("its degree"), *[PARAMETER] * parameters, slope]
    domain = [*[ORDERS] * (1 + parameters), UNIT]
    return ufunc(f"eval_{name}", *partials, domain=domain, promote=False, real_only=True)


def _lower(factor: Array, family: OpFunction, degree: Array, *rest: Any) -> Array:
    is_constant = degree == 0
    below = np.where(is_constant, 1, degree) - 1
    return times(np.where(is_constant, 0, factor), family(below, *rest))


def _legendre_slope(x: Array, y: Array) -> Array:
    degree = np.where(x < 0, -1 - x, x)
    return _lower((degree + 1) / 2, jacobi, degree, 1, 1, y)


def _chebyu_slope(x: Array, y: Array) -> Array:
    # The polynomials are odd in the degree about -1.
    degree = abs(x + 1) - (x != -1)
    return _lower(2 * np.sign(x + 1), gegenbauer, degree, 2, y)


jacobi: OpFunction = _family(
    "jacobi", 2, lambda x, y, z, w: _lower((x + y + z + 1) / 2, jacobi, x, y + 1, z + 1, w)
)
gegenbauer: OpFunction = _family(
    "gegenbauer", 1, lambda x, y, z: _lower(2 * y, gegenbauer, x, y + 1, z)
)
genlaguerre: OpFunction = _family(
    "genlaguerre", 1, lambda x, y, z: _lower(-1, genlaguerre, x, y + 1, z)
)
hermite: OpFunction = _family("hermite", 0, lambda x, y: _lower(2 * x, hermite, x, y))
hermitenorm: OpFunction = _family("hermitenorm", 0, lambda x, y: _lower(x, hermitenorm, x, y))
chebyu = _family("chebyu", 0, _chebyu_slope)
_family("chebyt", 0, lambda x, y: _lower(x, chebyu, x, y))
_family("legendre", 0, _legendre_slope)
_family("laguerre", 0, lambda x, y: _lower(-1, genlaguerre, x, 1, y))
