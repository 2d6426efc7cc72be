"""Bessel functions.

Each slope is a sum of the two neighbouring orders. The shorter forms, such as J0 - J1 / x for the
slope of J1, divide by zero where the functions are smooth.
"""

from typing import Any

import numpy as np
import scipy.special

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.ops.arrays.casting import astype
from tapelib.ops.declaring.declare import OpFunction
from tapelib.ops.declaring.rules import Formula
from tapelib.ops.declaring.table import NONZERO, POSITIVE, REALS, Domain, call
from tapelib.ops.declaring.zero_wins import times
from tapelib.scipy._declare import no_rule, version_of
from tapelib.scipy._special.ufuncs import ORDER, ORDERS, op, ufunc

_REGULAR, _SINGULAR = (ORDERS, REALS), (ORDERS, Domain(1.5, 4))


def _neighbours(function: OpFunction, order: Array, x: Array, below: int, above: int) -> Array:
    # Beside a complex x the order has been made complex too, which SciPy does not take.
    order = np.real(order)
    return below / 2 * function(order - 1, x) + above / 2 * function(order + 1, x)


def _cylinder(name: str, below: int, above: int, domain: Any) -> OpFunction:
    function: OpFunction = ufunc(
        name, ORDER, lambda x, y: _neighbours(function, x, y, below, above), domain=domain
    )
    return function


jv = _cylinder("jv", 1, -1, _REGULAR)
yv = _cylinder("yv", 1, -1, _SINGULAR)
iv = _cylinder("iv", 1, 1, _REGULAR)
kv = _cylinder("kv", -1, -1, _SINGULAR)
_cylinder("hankel1", 1, -1, _SINGULAR)
_cylinder("hankel2", 1, -1, _SINGULAR)
ufunc("yn", ORDER, lambda x, y: _neighbours(yv, np.trunc(x), y, 1, -1), domain=_SINGULAR)
ufunc("kn", ORDER, lambda x, y: _neighbours(kv, np.trunc(x), y, -1, -1), domain=_SINGULAR)


def _scaled_slope(direct: Array, order: Any, x: Array, out: Array, growth: Any) -> Array:
    """The slope of a function from which a factor exp(growth x) has been taken.

    For large x the terms of the `direct` formula cancel, and lose x eps. There the slope is the
    asymptotic series, whose first omitted term is of the size order⁴ / x³.
    """
    far = abs(np.real(x)) > (1 + abs(order)) * np.finfo(x.dtype).eps ** -0.25
    inverse = 1 / np.where(far, x, 1)
    series = inverse * ((4 * order * order - 1) / 8 * inverse * (growth + inverse) - 0.5)
    return np.where(far, out * series, direct)


def _ive_slope(x: Array, y: Array, out: Array) -> Array:
    if y.dtype.kind == "c":
        # The scale factor exp(-|Re z|) has no complex derivative.
        raise no_rule("scipy.special.ive", "a complex argument")
    return _scaled_slope(_neighbours(ive, x, y, 1, 1) - np.sign(y) * out, x, y, out, np.sign(y))


ive: OpFunction = ufunc("ive", ORDER, _ive_slope, domain=(ORDERS, NONZERO), real_only=True)
kve: OpFunction = ufunc(
    "kve",
    ORDER,
    lambda x, y, out: _scaled_slope(_neighbours(kve, x, y, -1, -1) + out, x, y, out, -1),
    domain=_SINGULAR,
)


def _second(function: OpFunction, x: Array) -> Array:
    return function(x.dtype.type(2), x)


def _i1e_slope(x: Array, out: Array) -> Array:
    # `ive` gives up at about 1e9, where `i0e` and `i1e` still work.
    near = abs(x) < 1
    scaled = np.where(near, (i0e(x) + _second(ive, np.where(near, x, 0))) / 2, i0e(x) - out / x)
    return _scaled_slope(scaled - np.sign(x) * out, 1, x, out, np.sign(x))


j0: OpFunction = ufunc("j0", lambda x: -j1(x))
j1: OpFunction = ufunc("j1", lambda x: (j0(x) - _second(jv, x)) / 2)
i0: OpFunction = ufunc("i0", lambda x: i1(x))
i1: OpFunction = ufunc("i1", lambda x: (i0(x) + _second(iv, x)) / 2)
i0e: OpFunction = ufunc(
    "i0e",
    lambda x, out: _scaled_slope(i1e(x) - np.sign(x) * out, 0, x, out, np.sign(x)),
    domain=NONZERO,
)
i1e: OpFunction = ufunc("i1e", _i1e_slope, domain=NONZERO)

# These are infinite at 0 anyway.
y0: OpFunction = ufunc("y0", lambda x: -y1(x), domain=POSITIVE)
y1: OpFunction = ufunc("y1", lambda x, out: y0(x) - out / x, domain=POSITIVE)
k0: OpFunction = ufunc("k0", lambda x: -k1(x), domain=POSITIVE)
k1: OpFunction = ufunc("k1", lambda x, out: -k0(x) - out / x, domain=POSITIVE)
k0e: OpFunction = ufunc(
    "k0e", lambda x, out: _scaled_slope(out - k1e(x), 0, x, out, -1), domain=POSITIVE
)
k1e: OpFunction = ufunc(
    "k1e", lambda x, out: _scaled_slope(out - k0e(x) - out / x, 1, x, out, -1), domain=POSITIVE
)


def _spherical(name: str, below: int, above: int, domain: Any) -> Formula:
    original = getattr(scipy.special, name)

    def slope(x: Array, y: Array) -> Array:
        n = np.trunc(np.real(x))
        lower = times(below * n, function(np.maximum(n - 1, 0), y))
        return (lower + above * (n + 1) * function(n + 1, y)) / (2 * n + 1)

    function = op(f"{name}_of_order", original, ORDER, slope, domain=domain, real_only=False)

    def implementation(n: Any, z: Any, derivative: bool = False) -> Array:
        if not derivative:
            return function(n, z)
        z = as_array(z)
        return astype(slope(as_array(n) + 0.0, z), original(0, np.ones(1, z.dtype), True).dtype)

    implementation.__name__ = name
    return version_of(
        scipy.special,
        samples=lambda draw: [
            call([0, 1, 3], draw(2, 3, domain=domain[1]), derivative)
            for derivative in (False, True)
        ],
    )(implementation)


spherical_jn = _spherical("spherical_jn", 1, -1, _REGULAR)
_spherical("spherical_yn", 1, -1, _SINGULAR)
_spherical("spherical_in", 1, 1, _REGULAR)
_spherical("spherical_kn", -1, -1, _SINGULAR)
