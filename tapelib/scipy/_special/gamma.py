"""The gamma and beta functions, and their relatives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.declare import deliver, unsupported
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.casting import astype
from tapelib.ops.declaring.declare import OpFunction
from tapelib.ops.declaring.table import POSITIVE, Domain, call
from tapelib.ops.elementwise.singularities import pole
from tapelib.scipy._declare import unwrapped, version_of
from tapelib.scipy._special.ufuncs import DECLARED, ORDERS, Fixed, op, ufunc

_psi, _zeta = unwrapped(scipy.special, "psi"), unwrapped(scipy.special, "zeta")
_BERNOULLI = scipy.special.bernoulli(16)


def _hurwitz_kernel(s: Array, q: Array) -> Array:
    """ζ(s, q). SciPy has none for complex q, which the slope of a complex digamma needs."""
    if not np.iscomplexobj(q):
        return _zeta(s, q)
    dtype = np.result_type(s, q)
    s, q = np.asarray(s, complex), np.asarray(q, complex)
    # Add terms until the Euler–Maclaurin formula for the rest has converged.
    missing = 15 + np.abs(s) - q.real
    count = math.ceil(np.max(missing, initial=0, where=np.isfinite(missing)))
    total = sum((q + k) ** -s for k in range(count))
    q = q + count
    total = total + q ** (1 - s) / (s - 1) + q**-s / 2
    term = s * q ** (-s - 1) / 2
    for k in range(2, len(_BERNOULLI), 2):
        total = total + _BERNOULLI[k] * term
        term = term * (s + k - 1) * (s + k) / ((k + 1) * (k + 2) * q * q)
    return total.astype(dtype)[()]


hurwitz: OpFunction = op(
    "hurwitz_zeta",
    _hurwitz_kernel,
    Fixed("its exponent"),
    lambda x, y: -x * hurwitz(x + 1, y),
    domain=(Domain(2, 4, integer=True), POSITIVE),
    real_only=False,
)
# `scipy.special.zeta(x, q)` hands its arguments to this ufunc as they are.
DECLARED[scipy.special._ufuncs._zeta] = hurwitz


def trigamma(x: Array) -> Array:
    return hurwitz(x.dtype.type(2), x)


digamma = ufunc("psi", trigamma, domain=POSITIVE)
gamma = ufunc(
    "gamma", lambda x, out: out * digamma(x), domain=POSITIVE, singularity=lambda out, x: pole(x)
)
gammaln = ufunc(
    "gammaln", lambda x: digamma(x), domain=POSITIVE, singularity=lambda out, x: pole(x)
)
ufunc("loggamma", lambda x: digamma(x), domain=POSITIVE, singularity=lambda out, x: pole(x))
ufunc("gammasgn", 0, domain=POSITIVE)


def _digamma_step_kernel(x: Array, step: Array) -> Array:
    """ψ(x + step) - ψ(x), by an expansion where a large x or a small step makes the two agree."""
    dtype = np.result_type(x, step, 1.0)
    x, step = x * np.float64(1), step * np.float64(1)
    end = x + step
    # The midpoint rule is off by (step / x)², and the difference by eps / (step / x).
    is_short = abs(step) < np.finfo(float).eps ** (1 / 3) * x
    with np.errstate(all="ignore"):
        gap = step / x / end
        far = np.log1p(step / x) + gap * (0.5 + (1 / x + 1 / end) / 12)
        middle = np.where(is_short, x + step / 2, 1)
        short = step / middle / middle + step * _zeta(2, middle + 1)
    near = np.where(is_short, short, _psi(end) - _psi(x))
    return np.where((x > 1e3) & (end > 1e3), far, near).astype(dtype)[()]


def _trigamma_step(x: Array, y: Array) -> Array:
    """For a short step the difference loses its digits, and the midpoint rule has them."""
    is_short = abs(y) < np.finfo(x.dtype).eps ** (1 / 3) * x
    short = -2 * y * hurwitz(x.dtype.type(3), np.where(is_short, x + y / 2, 1))
    return np.where(is_short, short, trigamma(x + y) - trigamma(x))


digamma_step = op(
    "digamma_step",
    _digamma_step_kernel,
    _trigamma_step,
    lambda x, y: trigamma(x + y),
    domain=POSITIVE,
)
betaln = ufunc(
    "betaln", lambda x, y: -digamma_step(x, y), lambda x, y: -digamma_step(y, x), domain=POSITIVE
)
beta = ufunc(
    "beta",
    lambda x, y, out: -out * digamma_step(x, y),
    lambda x, y, out: -out * digamma_step(y, x),
    domain=POSITIVE,
)


def _near_pole(x: Array) -> Array:
    x = np.real(x)
    return (x < 0.5) & (abs(x - np.rint(x)) < 0.01)


def _times_digamma(out: Array, x: Array, cofactor: Callable[[Array], Array]) -> Array:
    """`out * ψ(x)`, where `out` is a multiple of 1 / Γ(x), so that this is 0 × inf at a pole.

    By the reflection formula `out` is `cofactor(1 - x) * sin(πx) / π`, whose factors are smooth.
    """
    near = _near_pole(x)
    mirrored = np.where(near, 1 - x, 1)
    reflected = out * digamma(mirrored) - cofactor(mirrored) * np.cos(math.pi * x)
    return np.where(near, reflected, out * digamma(x))


ufunc("rgamma", lambda x, out: -_times_digamma(out, x, gamma))


def _poch_slope(x: Array, y: Array, out: Array) -> Array:
    end = x + y
    one_pole = out * digamma(end) - _times_digamma(out, x, lambda r: gamma(end) * gamma(r))
    # With a whole number of factors this is a polynomial, and the poles of both ends cancel.
    two_poles = (end <= 0) & (end == np.rint(end)) & (y == np.rint(y))
    polynomial = -out * digamma_step(np.where(two_poles, 1 - end, 1), np.where(two_poles, y, 0))
    regular = np.where(_near_pole(x), one_pole, out * digamma_step(x, y))
    return np.where(two_poles, polynomial, regular)


poch = ufunc("poch", _poch_slope, lambda x, y, out: out * digamma(x + y), domain=POSITIVE)


def _binom_term(n: Array, x: Array, out: Array) -> Array:
    """`out * ψ(x)`, for either Γ(x) in the denominator of a binomial coefficient of `n`."""
    return _times_digamma(out, x, lambda mirrored: beta(n + 1, mirrored))


def _binom_slope(x: Array, y: Array, out: Array) -> Array:
    rest = x - y + 1
    at_pole = out * digamma(x + 1) - _binom_term(x, rest, out)
    return np.where(_near_pole(rest), at_pole, out * digamma_step(rest, y))


binom = ufunc(
    "binom",
    _binom_slope,
    lambda x, y, out: _binom_term(x, x - y + 1, out) - _binom_term(x, y + 1, out),
    domain=POSITIVE,
)


_polygamma: OpFunction = op(
    "polygamma_of_order",
    unwrapped(scipy.special, "polygamma"),
    Fixed("its order"),
    lambda x, y: _polygamma(x + 1, y),
    domain=(ORDERS, POSITIVE),
)


@version_of(
    scipy.special,
    samples=lambda draw: [call([0, 1, 3], draw(2, 3, domain=POSITIVE)), call(1, draw() + 3)],
    real_only=True,
)
def polygamma(n: Any, x: Any) -> Array:
    return _polygamma(n, x)


@version_of(scipy.special, samples=lambda draw: [call(2.5, draw(3) + 3)], real_only=True)
def zeta(x: Any, q: Any = None, out: Any = None) -> Array:
    if q is None:
        unsupported("q=None")
    result = hurwitz(x, q)
    return result if out is None else deliver(result, out)


@version_of(scipy.special, samples=lambda draw: [call(draw(2, 2) + 4, 3)], real_only=True)
def multigammaln(a: Any, d: Any) -> Array:
    a = as_array(a)
    if np.ndim(d) or d != int(d):
        raise InvalidValueError(f"The dimension d must be a positive integer, not {d}.")
    d = int(d)
    if np.any(a <= (d - 1) / 2):
        raise InvalidValueError(f"multigammaln needs a > (d - 1) / 2 = {(d - 1) / 2}.")
    halves = np.arange(d, dtype=np.result_type(a.dtype, 1.0)) / 2
    terms = gammaln(shapes.reshape(a, (*a.shape, 1)) - halves)
    return np.sum(terms, -1) + np.float64(d * (d - 1) / 4 * math.log(math.pi))


@version_of(scipy.special, samples=lambda draw: [call(draw(5))], real_only=True)
def factorial(n: Any, exact: bool = False, extend: str = "zero") -> Array:
    n = as_array(n)
    if exact or extend not in ("zero", "complex") or (n.dtype.kind == "c" and extend == "zero"):
        unsupported(f"exact={exact}, extend={extend!r} and dtype {n.dtype}")
    n = astype(n, np.promote_types(n.dtype, float))
    return gamma(n + 1) if extend == "complex" else np.where(n < 0, 0, gamma(n + 1))[()]


@version_of(
    scipy.special,
    samples=lambda draw: [
        call(draw(6) + 2, draw(6) + 1),
        call(draw(3) + 3, draw(3) + 3, repetition=True),
    ],
    real_only=True,
)
def comb(N: Any, k: Any, *, exact: bool = False, repetition: bool = False) -> Array:
    if exact:
        unsupported("exact=True")
    N, k = as_array(N), as_array(k)
    if repetition:
        count = binom(N + k - 1, k)
        # Choosing nothing from nothing is the one case that the formula leaves undefined.
        return np.where((k == 0) & (N == 0), 1, count)[()]
    return np.where((k <= N) & (N >= 0) & (k >= 0), binom(N, k), 0)[()]
