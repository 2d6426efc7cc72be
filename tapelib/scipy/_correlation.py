"""The op behind every finite filter, and the ways to extend an array beyond its edges."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.core.keys import Shape
from tapelib.core.op import Array
from tapelib.errors import InvalidValueError
from tapelib.ops.declaring.batching import Batch, in_a_loop
from tapelib.ops.declaring.declare import OpFunction, general
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.table import call
from tapelib.ops.results.inference import Types, Use, taking
from tapelib.scipy._values import take, wants_elementary_ops

# Up to this many weights, a filter is worth writing as one op for each.
_FEW = 64


def _window(corner: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + n) for start, n in zip(corner, shape, strict=True))


def _overlaps(whole: Any, part: Any) -> Shape:
    return tuple(n - m + 1 for n, m in zip(whole, part, strict=True))


def _weighted_sum(x: Array, weights: Array) -> Array:
    shape = _overlaps(x.shape, weights.shape)
    terms = (weights[corner] * x[_window(corner, shape)] for corner in np.ndindex(weights.shape))
    total = next(terms)
    for term in terms:
        total = total + term
    return total


def _kernel(x: Array, weights: Array) -> Array:
    shape = _overlaps(x.shape, weights.shape)
    if x.ndim == 1:
        return np.convolve(x, weights[::-1], "valid")
    if weights.size <= math.prod(shape):
        return _weighted_sum(x, weights)
    axes = [*range(x.ndim)]
    sums = [
        np.einsum(x[_window(at, weights.shape)], axes, weights, axes, [])
        for at in np.ndindex(shape)
    ]
    return np.reshape(sums, shape)


@taking()
def _result(use: Use) -> Types:
    whole, part = use.shapes
    lengths = [
        None if n is None or m is None else n - m + 1 for n, m in zip(whole, part, strict=False)
    ]
    if len(whole) != len(part) or 0 in part or any(n is not None and n < 1 for n in lengths):
        raise InvalidValueError(f"Weights of shape {part} do not fit into the shape {whole}.")
    return use.typed(tuple(lengths), tiny=[(1,), (1,)])


def _batched(batch: Batch) -> Array:
    x, weights = batch.operands
    return in_a_loop(batch) if batch.mapped[1] else batch.run(x, weights[None])


def _spread(g: Array, weights: Array) -> Array:
    margins = [(n - 1, n - 1) for n in weights.shape]
    return _correlation(np.pad(g, margins), conjugate(np.flip(weights)))


_correlation: OpFunction = general(
    "scipy.signal.correlation",
    _kernel,
    "x, weights",
    vjp=(_spread, lambda g, x: _correlation(conjugate(x), g)),
    jvp=(lambda t, weights: _correlation(t, weights), lambda t, x: _correlation(x, t)),
    result=_result,
    batch=_batched,
    samples=lambda draw: [call(draw(4), draw(2)), call(draw(3, 4), draw(2, 3))],
)


def correlation(x: Array, weights: Array) -> Array:
    """Σₖ weights[k] x[i + k] wherever they overlap completely. Both have the same rank."""
    is_short = weights.size <= _FEW and wants_elementary_ops()
    return _weighted_sum(x, weights) if is_short else _correlation(x, weights)


def folded(places: Array, size: int, mode: str) -> Array:
    """The indices that stand for these, some of which lie outside an axis of this size."""
    if mode == "wrap":
        return places % size
    if mode not in ("mirror", "reflect") or size == 1:
        return np.clip(places, 0, size - 1)
    # In a mirror, the sample at the edge has no image.
    period = 2 * size - 2 * (mode == "mirror")
    places = places % period
    return np.where(places < size, places, period - places - (mode == "reflect"))


def extended(x: Array, margins: Sequence[tuple[int, int]], mode: str, constant: Any) -> Array:
    for axis, (before, after) in enumerate(margins):
        if not (before or after):
            continue
        size, lead = x.shape[axis], (slice(None),) * axis
        ends = [np.arange(-before, 0), np.arange(size, size + after)]
        parts = [take(x, (*lead, folded(places, size, mode))) for places in ends]
        if mode == "constant":
            parts = [np.zeros(part.shape, x.dtype) + constant for part in parts]
        x = np.concatenate([parts[0], x, parts[1]], axis)
    return x
