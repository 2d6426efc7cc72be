"""Relatives of exp and log: the logistic family, entropies, and sums of exponentials."""

import math
from typing import Any

import numpy as np
import scipy.special

from tapelib.core.op import Array
from tapelib.core.operands import as_array, as_operand
from tapelib.numpy._dispatch.arguments import as_floats
from tapelib.numpy._dispatch.declare import axes_of
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.casting import astype
from tapelib.ops.declaring.declare import OpFunction
from tapelib.ops.declaring.rules import Reciprocal
from tapelib.ops.declaring.table import NONZERO, POSITIVE, REALS, Domain, Draw, Sample, call
from tapelib.ops.declaring.zero_wins import over, times
from tapelib.ops.elementwise.singularities import pole
from tapelib.scipy._declare import unwrapped, version_of
from tapelib.scipy._special.ufuncs import derivatives, ufunc

PROBABILITIES = Domain(0.1, 0.9)

expit: OpFunction = ufunc("expit", lambda x, out: out * expit(-x))
ufunc("log_expit", lambda x: expit(-x))
ufunc(
    "logit",
    Reciprocal(lambda x: x * (1 - x)),
    domain=PROBABILITIES,
    singularity=lambda out, x: pole(x * (1 - x)),
)

ufunc("log1p", Reciprocal(lambda x: 1 + x), domain=POSITIVE, singularity=lambda out, x: pole(x + 1))
ufunc("expm1", lambda x: np.exp(x))
ufunc("exp2", lambda out: out * math.log(2))
ufunc("exp10", lambda out: out * math.log(10), domain=Domain(-1, 1))
ufunc("cosm1", lambda x: -np.sin(x))
ufunc(
    "cbrt",
    Reciprocal(lambda out: 3 * out * out),
    domain=NONZERO,
    singularity=lambda out, x: pole(out),
)

# These are 0 at x = 0 whatever y is, so zero wins in their slope in y. That in x is no exception.
xlogy = ufunc(
    "xlogy",
    lambda y: np.log(y),
    lambda x, y: over(x, y),
    domain=(REALS, POSITIVE),
    singularity=lambda out, x, y: None if x is None else pole(y + (x == 0), 1),
)
xlog1py = ufunc(
    "xlog1py",
    lambda y: np.log1p(y),
    lambda x, y: over(x, 1 + y),
    domain=(REALS, POSITIVE),
    singularity=lambda out, x, y: None if x is None else pole(y + 1 + (x == 0), 1),
)
ufunc("entr", lambda x: -1 - np.log(x), domain=POSITIVE)
ufunc("rel_entr", lambda x, y: np.log(x) - np.log(y) + 1, lambda x, y: -over(x, y), domain=POSITIVE)
ufunc("kl_div", lambda x, y: np.log(x) - np.log(y), lambda x, y: 1 - over(x, y), domain=POSITIVE)

_hyp1f1 = unwrapped(scipy.special, "hyp1f1")


def _exprel_kernel(n: Array, x: Array) -> Array:
    """The integral of t^n e^(xt) from 0 to 1."""
    # Beyond these bounds e^x is 0 or inf, and the hypergeometric function may take very long.
    with np.errstate(all="ignore"):
        tail = scipy.special.gamma(n + 1) / (-x) ** (n + 1)
    return np.where(x < -800, tail, _hyp1f1(n + 1, n + 2, np.clip(x, -800, 800)) / (n + 1))


_exprel_derivative = derivatives("exprel", _exprel_kernel, REALS)
ufunc("exprel", lambda x: _exprel_derivative(1, x))


def _boxcox_slope(log: Array, power: Array) -> Array:
    return log * log * _exprel_derivative(1, power * log)


ufunc(
    "boxcox",
    lambda x, y: x ** (y - 1),
    lambda x, y, out: np.where(x == 0, out * out, _boxcox_slope(np.log(x), y)),
    domain=(POSITIVE, REALS),
)
ufunc(
    "boxcox1p",
    lambda x, y: (1 + x) ** (y - 1),
    lambda x, y, out: np.where(x == -1, out * out, _boxcox_slope(np.log1p(x), y)),
    domain=(POSITIVE, REALS),
)
ufunc(
    "huber",
    lambda x, y: np.maximum(abs(y) - x, 0),
    lambda x, y: np.clip(y, -x, x),
    domain=(POSITIVE, REALS),
)
ufunc(
    "pseudo_huber",
    lambda x, y, out: (out / x) ** 2 / np.hypot(x, y),
    lambda x, y: y * (x / np.hypot(x, y)),
    domain=(POSITIVE, REALS),
)


def _shift(x: Array, axes: tuple[int, ...]) -> Array:
    """What to subtract from `x` so that exp cannot overflow.

    The results do not depend on it, so it is held constant, and ties in the maximum do no harm.
    """
    if not x.size:
        return np.zeros(shapes.kept_shape(x.shape, axes), np.finfo(x.dtype).dtype)
    largest = np.max(np.real(shapes.stop_gradient(x)), axes, keepdims=True)
    return np.where(np.isfinite(largest), largest, 0)


def _log_of_sum(shifted: Array, axes: tuple[int, ...]) -> Array:
    """log(sum(exp(shifted))), where the largest term is 1. Terms below its last digit count too."""
    ones = (shifted == 0).astype(shifted.dtype)
    rest = np.sum(np.exp(shifted) - ones, axes, keepdims=True)
    return np.log1p(rest + (np.sum(ones, axes, keepdims=True) - 1))


def _axis_samples(draw: Draw) -> list[Sample]:
    return [call(draw(4)), call(draw(2, 3), axis=1), call(draw(2, 3, 2), (0, 2))]


@version_of(
    scipy.special,
    samples=lambda draw: [
        *_axis_samples(draw),
        call(draw()),
        call(draw(2, 3), 0, draw(3, domain=POSITIVE), True),
        call(draw(3), -1, draw(2, 3), return_sign=True),
    ],
)
def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    a = as_array(a)
    if b is not None:
        b = as_operand(b)
        dtype = np.result_type(a, b, 1.0)
        a, b = np.broadcast_arrays(astype(a, dtype), astype(as_array(b), dtype))
    a = np.atleast_1d(as_floats(a))
    axes = axes_of(axis, a.ndim)
    shift = _shift(a if b is None else np.where(b == 0, -np.inf, a), axes)
    with np.errstate(all="ignore"):
        if b is None and not return_sign and a.dtype.kind == "f":
            results = [_log_of_sum(a - shift, axes) + shift]
        else:
            terms = np.exp(a - shift)
            total = np.sum(terms if b is None else times(b, terms), axes, keepdims=True)
            results = [np.log(abs(total) if return_sign else total) + shift]
            results += [np.sign(total)] if return_sign else []
    if not keepdims:
        results = [np.squeeze(result, axes)[()] for result in results]
    return tuple(results) if return_sign else results[0]


@version_of(scipy.special, samples=_axis_samples)
def softmax(x: Any, axis: Any = None) -> Array:
    x = as_floats(x)
    axes = axes_of(axis, x.ndim)
    terms = np.exp(x - _shift(x, axes))
    return terms / np.sum(terms, axes, keepdims=True)


@version_of(scipy.special, samples=_axis_samples, real_only=True)
def log_softmax(x: Any, axis: Any = None) -> Array:
    x = as_floats(x)
    axes = axes_of(axis, x.ndim)
    shifted = x - _shift(x, axes)
    with np.errstate(divide="ignore"):
        return shifted - _log_of_sum(shifted, axes)


@version_of(scipy.special, samples=lambda draw: [call(draw(2, 3))], real_only=True)
def softplus(x: Any, **kwargs: Any) -> Array:
    return np.logaddexp(0, as_operand(x), **kwargs)


ufunc("sindg", lambda x: np.pi / 180 * np.cos(np.deg2rad(x)))
ufunc("cosdg", lambda x: -np.pi / 180 * np.sin(np.deg2rad(x)))
