"""The hypergeometric functions by their argument, and Lambert's W."""

from typing import Any

import numpy as np
import scipy.special

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.ops.declaring.declare import OpFunction
from tapelib.ops.declaring.rules import Reciprocal
from tapelib.ops.declaring.table import POSITIVE, UNIT, Domain, call
from tapelib.ops.declaring.zero_wins import over, times
from tapelib.scipy._declare import version_of
from tapelib.scipy._special.ufuncs import ORDERS, PARAMETER, Fixed, op, ufunc


def _series(name: str, parameters: int, slope: Any, domain: Domain = UNIT) -> OpFunction:
    # SciPy takes no complex parameters, so they are not promoted.
    domains = [*[ORDERS] * parameters, domain]
    return ufunc(name, *[PARAMETER] * parameters, slope, domain=domains, promote=False)


def _confluent_slope(x: Array, y: Array, z: Array) -> Array:
    # A series that ends after its first term is 1, which SciPy misses where y is a pole.
    return times(over(x, y), hyp1f1(x + 1, np.where(x == -1, 1, y + 1), z))


hyp0f1: OpFunction = _series("hyp0f1", 1, lambda x, y: hyp0f1(x + 1, y) / x)
hyp1f1 = _series("hyp1f1", 2, _confluent_slope)
hyp2f1: OpFunction = _series(
    "hyp2f1",
    3,
    lambda x, y, z, w: times(over(x * y, z), hyp2f1(x + 1, y + 1, z + 1, w)),
    Domain(-0.5, 0.5),
)
hyperu: OpFunction = _series(
    "hyperu", 2, lambda x, y, z: times(-x, hyperu(x + 1, y + 1, z)), Domain(1, 3)
)

_on_branch = op(
    "lambertw_on_branch",
    lambda z, k: scipy.special.lambertw(z, k),
    Reciprocal(lambda x, out: x + np.exp(out)),
    Fixed("its branch"),
    domain=(POSITIVE, ORDERS),
    promote=False,
    real_only=False,
)


@version_of(scipy.special, samples=lambda draw: [call(draw(3, domain=POSITIVE))])
def lambertw(z: Any, k: Any = 0, tol: float = 1e-8) -> Array:
    """Halley's method triples the digits in a step, so the default `tol` already gives them all."""
    return _on_branch(in_dtype(as_array(z), complex), k)
