"""Exponential, trigonometric and elliptic integrals, and the Airy functions."""

import math

import numpy as np
import scipy.special

from tapelib.core.op import Array
from tapelib.ops.declaring.declare import OpFunction
from tapelib.ops.declaring.table import POSITIVE, Domain
from tapelib.scipy._special.bessel import spherical_jn
from tapelib.scipy._special.ufuncs import ORDER, ORDERS, derivatives, ufunc, ufunc_of_several

ufunc("exp1", lambda x: -np.exp(-x) / x, domain=POSITIVE)
ufunc("expi", lambda x: np.exp(x) / x, domain=POSITIVE)


def _expn_slope(x: Array, y: Array, out: Array) -> Array:
    return np.where(x < 1, -out * (1 + 1 / y), -expn(np.maximum(x - 1, 0), y))


expn = ufunc("expn", ORDER, _expn_slope, domain=(ORDERS, POSITIVE))

# The spherical Bessel function of order 0 is sin(x) / x, and smooth at 0.
ufunc_of_several("sici", lambda x, out: (spherical_jn(0, x), np.cos(x) / x), POSITIVE)
ufunc_of_several(
    "fresnel", lambda x, out: (np.sin(math.pi / 2 * x * x), np.cos(math.pi / 2 * x * x))
)
ufunc_of_several("airy", lambda x, out: (out[1], x * out[0], out[3], x * out[2]))

_PARAMETERS = Domain(-2, 0.7)


def _elliptic_derivative(name: str, a: float) -> OpFunction:
    """For the complete elliptic integral that is π/2 times the hypergeometric F(a, ½; 1; m)."""

    def kernel(n: Array, m: Array) -> Array:
        special = scipy.special
        factor = math.pi / 2 * special.poch(a, n) * special.poch(0.5, n) / special.poch(1, n)
        return np.where(m > 1, np.nan, factor * special.hyp2f1(a + n, 0.5 + n, 1 + n, m))

    return derivatives(name, kernel, _PARAMETERS)


_ellipk_derivative = _elliptic_derivative("ellipk", 0.5)
_ellipe_derivative = _elliptic_derivative("ellipe", -0.5)


def _ellipk_slope(x: Array, out: Array) -> Array:
    # The closed form is 0 / 0 at 0, and the hypergeometric function gives up far to the left.
    far = x < -1
    m = np.where(far, x, -1)
    closed = (ellipe(m) / (1 - m) - out) / m / 2
    return np.where(far, closed, _ellipk_derivative(1, np.where(far, 0, x)))


ufunc("ellipk", _ellipk_slope, domain=_PARAMETERS)
ellipe = ufunc("ellipe", lambda x: _ellipe_derivative(1, x), domain=_PARAMETERS)
