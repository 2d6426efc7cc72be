"""The error function, its scaled forms, and the normal distribution function."""

import math

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.declaring.rules import Reciprocal
from tapelib.ops.declaring.table import POSITIVE, REALS, UNIT, Domain
from tapelib.ops.elementwise.singularities import infinity
from tapelib.scipy._special.exponential import PROBABILITIES
from tapelib.scipy._special.ufuncs import ufunc

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_ROOT_2, _ROOT_2_PI = math.sqrt(2), math.sqrt(2 * math.pi)

erf = ufunc("erf", lambda x: _ERF_SLOPE * np.exp(-x * x))
ufunc("erfc", lambda x: -_ERF_SLOPE * np.exp(-x * x))
ufunc("erfi", lambda x: _ERF_SLOPE * np.exp(x * x))
ufunc("erfinv", lambda out: np.exp(out * out) / _ERF_SLOPE, domain=UNIT, singularity=infinity)
ufunc(
    "erfcinv",
    lambda out: -np.exp(out * out) / _ERF_SLOPE,
    domain=PROBABILITIES,
    singularity=infinity,
)

# From here on, twelve terms of the asymptotic series give every digit.
_FAR, _TERMS = 10, 12


def _scaled_slope(x: Array, out: Array, rate: int, constant: complex, far: Array) -> Array:
    """The slope of a function with f' = rate x f + constant, which falls off like 1 / x.

    Where it is `far` out the two terms cancel, so there the slope is its asymptotic series.
    """
    inverse = 1 / np.where(far, x, _FAR)
    step = inverse * inverse / -rate
    series: Array = 0
    for k in range(_TERMS, 0, -1):
        series = (2 * k - 1) * step * (1 + series)
    return np.where(far, series * -constant, rate * x * out + constant)


erfcx = ufunc(
    "erfcx",
    lambda x, out: _scaled_slope(x, out, 2, -_ERF_SLOPE, (abs(x) > _FAR) & (np.real(x) >= 0)),
    domain=Domain(-1, 12),
)
ufunc(
    "dawsn",
    lambda x, out: _scaled_slope(x, out, -2, 1, abs(np.real(x)) > _FAR + abs(np.imag(x))),
    domain=Domain(-12, 12),
)


def _wofz_slope(x: Array, out: Array) -> Array:
    return _scaled_slope(x, out, -2, 1j * _ERF_SLOPE, (abs(x) > _FAR) & (np.imag(x) >= 0))


wofz = ufunc("wofz", _wofz_slope, domain=Domain(-12, 12))


def _voigt_slope(x: Array, sigma: Array, gamma: Array) -> Array:
    """The profile is the real part of an analytic function of x + i gamma. This is its slope."""
    place = x + 1j * gamma
    width = np.where(sigma == 0, 1, sigma) * _ROOT_2
    blurred = _wofz_slope(place / width, wofz(place / width)) / width**2 * (_ERF_SLOPE / 2)
    return np.where(sigma == 0, -1j / math.pi / np.where(sigma == 0, place, 1) ** 2, blurred)


def _voigt_by_sigma(x: Array, y: Array, z: Array, out: Array) -> Array:
    # To stretch all three arguments divides the profile by that factor.
    return -(out + np.real((x + 1j * z) * _voigt_slope(x, y, z))) / np.where(y == 0, np.nan, y)


ufunc(
    "voigt_profile",
    lambda x, y, z: np.real(_voigt_slope(x, y, z)),
    _voigt_by_sigma,
    lambda x, y, z: -np.imag(_voigt_slope(x, y, z)),
    domain=(REALS, POSITIVE, POSITIVE),
)
ufunc(
    "owens_t",
    lambda x, y: np.exp(-x * x / 2) * erf(x * y / _ROOT_2) / (-2 * _ROOT_2_PI),
    lambda x, y: np.exp(-x * x * (1 + y * y) / 2) / (2 * math.pi * (1 + y * y)),
)


def _log_ndtr_slope(x: Array, log_ndtr: Array) -> Array:
    # Far to the left the density and its integral both underflow, and their logarithms cancel.
    left = np.real(x) < 0
    ratio = (2 / _ROOT_2_PI) / erfcx(np.where(left, x, 0) / -_ROOT_2)
    return np.where(left, ratio, np.exp(-x * x / 2 - log_ndtr) / _ROOT_2_PI)


ndtr = ufunc("ndtr", lambda x: np.exp(-x * x / 2) / _ROOT_2_PI)
log_ndtr = ufunc("log_ndtr", lambda x, out: _log_ndtr_slope(x, out))
ndtri = ufunc(
    "ndtri",
    lambda out: _ROOT_2_PI * np.exp(out * out / 2),
    domain=PROBABILITIES,
    singularity=infinity,
)
ufunc("ndtri_exp", Reciprocal(lambda x, out: _log_ndtr_slope(out, x)), domain=Domain(-3, -0.3))
