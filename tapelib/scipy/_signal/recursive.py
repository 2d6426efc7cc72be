"""Filters with feedback. Their output is y = (b / a) x, for polynomials in the delay."""

import inspect
import sys
from typing import Any

import numpy as np
from scipy import signal

from tapelib.core.keys import Key
from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.errors import InvalidValueError
from tapelib.following.calls import by_own_code
from tapelib.following.stakes import is_at_stake, resolved
from tapelib.following.tables import PREPARERS, Arguments, Keywords, Prepared
from tapelib.numpy._dispatch.arguments import as_floats, in_dtype
from tapelib.ops.declaring.batching import Batch, in_a_loop
from tapelib.ops.declaring.declare import OpFunction, general
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.table import call
from tapelib.ops.results.inference import Types, Use, taking
from tapelib.scipy._correlation import correlation
from tapelib.scipy._declare import stock
from tapelib.scipy._values import require


def _padded(x: Array, before: int, after: int) -> Array:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)])


def _backward(b: Array, a: Array, g: Array) -> Array:
    """The adjoint of a filter runs against time."""
    return _filtered(conjugate(b), conjugate(a), g[..., ::-1])[..., ::-1]


def _by_coefficients(g: Array, a: Array, series: Array, like: Key) -> Array:
    shares = _backward(np.ones(1, a.dtype), a, g)
    return np.ravel(correlation(_padded(conjugate(series), like.shape[0] - 1, 0), shares))[::-1]


@taking()
def _result(use: Use) -> Types:
    if [len(shape) for shape in use.shapes[:2]] != [1, 1] or not use.shapes[2]:
        raise InvalidValueError(f"A filter takes two vectors and an array, not {use.shapes}.")
    return use.typed(use.shapes[2], tiny=[(1,), (2,), (1,)])


def _batched(batch: Batch) -> Array:
    return in_a_loop(batch) if any(batch.mapped[:2]) else batch.run(*batch.operands)


# Along the last axis, from rest.
_filtered: OpFunction = general(
    "scipy.signal.recursive_filter",
    signal.lfilter,
    "b, a, x",
    vjp=(
        lambda g, a, x, like: _by_coefficients(g, a, x, like),
        lambda g, a, out, like: -_by_coefficients(g, a, out, like),
        lambda g, b, a: _backward(b, a, g),
    ),
    jvp=(
        lambda t, a, x: _filtered(t, a, x),
        lambda t, a, out: -_filtered(t, a, out),
        lambda t, b, a: _filtered(b, a, t),
    ),
    result=_result,
    batch=_batched,
    samples=lambda draw: [call(draw(2), draw.invertible(3, 3)[0], draw(2, 4))],
)


def _overhang(coefficients: Array, series: Array, delays: int) -> Array:
    """The part of their convolution that lies beyond the end of the series."""
    last = _padded(series[..., -delays:], max(delays - series.shape[-1], 0), delays)
    weights = _padded(coefficients, 0, delays + 1 - len(coefficients))[::-1]
    return correlation(last, weights.reshape(*[1] * (series.ndim - 1), -1))


@stock(signal.lfilter)
def lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    b, a, x = (np.atleast_1d(as_array(part)) for part in (b, a, x))
    dtype = np.result_type(b.dtype, a.dtype, x.dtype, 1.0)
    b, a, x = (in_dtype(part, dtype) for part in (b, a, np.moveaxis(x, axis, -1)))
    y = _filtered(b, a, x)
    if zi is None:
        return np.moveaxis(y, -1, axis)
    delays, length = max(len(a), len(b)) - 1, x.shape[-1]
    state = as_floats(zi)
    if state.ndim != x.ndim or state.shape[axis] != delays:
        raise InvalidValueError(f"zi must have {x.ndim} axes, and length {delays} along `axis`.")
    # The state acts as the first samples of an input that only the feedback sees.
    state = _padded(np.moveaxis(state, axis, -1), 0, length)
    y = y + _filtered(a[:1], a, state[..., :length])
    final = state[..., length:]
    if delays:
        final = final + (_overhang(b, x, delays) - _overhang(a, y, delays)) / a[0]
    return np.moveaxis(y, -1, axis), np.moveaxis(final, -1, axis)


@stock(signal.sosfilt)
def sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    sections = np.atleast_2d(as_array(sos))
    if sections.shape[1:] != (6,):
        raise InvalidValueError("sos array must be shape (n_sections, 6)")
    require(sections[:, 3] == 1, "sos[:, 3] should be all ones")
    finals = []
    for number, section in enumerate(sections):
        b, a = section[:3], np.concatenate([np.ones(1, section.dtype), section[4:]])
        if zi is None:
            x = lfilter(b, a, x, axis)
        else:
            x, final = lfilter(b, a, x, axis, as_array(zi)[number])
            finals.append(final)
    return x if zi is None else (x, np.stack(finals))


def _normalising(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """These skip the division by a[0] where that is 1, and would lose the slope by it there."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    if not is_at_stake(a := resolved(given["a"])):
        return None
    a, b = np.atleast_1d(as_array(a)), as_array(resolved(given["b"]))
    return by_own_code(function, (), given | {"b": b / a[0], "a": a / a[0]})


PREPARERS.update(dict.fromkeys([signal.lfilter_zi, signal.lfiltic], _normalising))

# In SciPy 1.16 `lfilter_zi` calls the copy of `solve` in array_api_compat, whose home varies.
for _name, _module in list(sys.modules.items()):
    if _name.endswith("array_api_compat.numpy.linalg") and _module.solve is not np.linalg.solve:
        stock(_module.solve)(np.linalg.solve)
