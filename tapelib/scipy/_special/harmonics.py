"""Spherical harmonics and Legendre functions, as powers of a sine times Jacobi polynomials."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from tapelib.core.op import Array
from tapelib.core.operands import as_array, as_operand
from tapelib.following.stakes import is_at_stake, resolved
from tapelib.following.tables import CALLABLE_PREPARERS, Arguments, Keywords, Prepared, version_of
from tapelib.numpy._dispatch.arguments import as_floats, common_dtype, in_dtype
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.numpy._dispatch.declare import holds_tracked
from tapelib.ops.declaring.table import UNIT, Domain, broadcasting, enter
from tapelib.scipy._declare import no_rule, refusal, unwrapped
from tapelib.scipy._special.gamma import gammaln
from tapelib.scipy._special.polynomials import jacobi
from tapelib.scipy._special.ufuncs import DECLARED, ORDERS
from tapelib.scipy._values import double


def _whole(name: str, number: Any) -> Array:
    if holds_tracked(number := as_array(number)):
        raise no_rule(name, "its degree or order")
    message = f"{name} has a derivative rule only for whole degrees and orders."
    complain_if(np.any(number % 1 != 0), ValueError, message)
    return in_dtype(number, int)


def _polynomial_part(n: Array, m: Array, x: Array, up: float, down: float) -> Array:
    """The Jacobi polynomial in Pₙᵐ(x), times (n + m)! ** up * (n - m)! ** down / (2ᵐ n!)."""
    exists, degree = m <= n, np.maximum(n - m, 0)
    size = up * gammaln(degree + 2.0 * m + 1) + down * gammaln(degree + 1.0)
    size = np.exp(size - gammaln(degree + m + 1.0) - m * math.log(2))
    return np.where(exists, size, 0) * jacobi(degree, m, m, x)


def _sign(m: Array) -> Array:
    """That of Condon and Shortley."""
    return np.where((m > 0) & (m % 2 == 1), -1, 1)


def _lpmv(m: Any, v: Any, x: Any) -> Array:
    dtype = common_dtype(*map(as_operand, (m, v, x)), np.float32(0))
    m, n, x = _whole("lpmv", m), _whole("lpmv", v), double(x)
    n, order, square = np.maximum(n, -n - 1), abs(m), (1 - x) * (1 + x)
    # An even power has no pole at the ends.
    sines = square ** (order // 2) * np.sqrt(np.where(order % 2 == 1, square, 1))
    found = _sign(m) * sines * _polynomial_part(n, order, x, m >= 0, m < 0)
    return in_dtype(np.where((-m > n) | ((square < 0) & (m != 0)), np.nan, found)[()], dtype)


def _sph_legendre_p(n: Any, m: Any, theta: Any) -> Array:
    n, m, theta = _whole("sph_harm_y", n), _whole("sph_harm_y", m), as_floats(theta)
    # Not `abs`, which would halve the slope at a pole.
    sine = np.where((sine := np.sin(theta)) < 0, -sine, sine)
    found = sine ** abs(m) * _polynomial_part(n, abs(m), np.cos(theta), 0.5, 0.5)
    return in_dtype(_sign(m) * np.sqrt(abs(2 * n + 1) / (4 * math.pi)) * found, theta.dtype)


def _sph_harm_y(n: Any, m: Any, theta: Any, phi: Any) -> Array:
    size, phi = _sph_legendre_p(n, m, theta), as_floats(phi)
    return size * np.exp(1j * (in_dtype(as_array(m), phi.dtype) * phi))


DECLARED[_LPMV := unwrapped(scipy.special, "lpmv")] = _lpmv
enter("scipy.special.lpmv", _LPMV, broadcasting(ORDERS, Domain(4, 6, integer=True), UNIT), True)

# The last two give their derivatives along a first axis, of which there are none by default.
_VERSIONS: dict[Any, Callable[..., Array]] = {
    scipy.special.sph_harm_y: _sph_harm_y,
    scipy.special.sph_legendre_p: lambda *args: _sph_legendre_p(*args)[None],
    scipy.special.legendre_p: lambda *args: scipy.special.eval_legendre(*args)[None],
}


@version_of(type(scipy.special.sph_harm_y), table=CALLABLE_PREPARERS)
def _prepare(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if function not in _VERSIONS or not is_at_stake(args):
        return None
    if any(kwargs.values()):
        raise refusal("diff_n")
    return functools.partial(_VERSIONS[function], *resolved(args))
