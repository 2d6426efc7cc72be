"""The Euclidean norm, as one op with the slope 0 at 0."""

import numpy as np

from tapelib.core.op import Array
from tapelib.ops import shapes
from tapelib.ops.batching import along_axis
from tapelib.ops.declare import general
from tapelib.ops.logic import where
from tapelib.ops.reductions import Axes, sum_over
from tapelib.ops.results.basic import reduced
from tapelib.ops.table import call
from tapelib.ops.zero_wins import over, times


def _length(x: Array, axes: Axes) -> Array:
    if len(axes) == x.ndim:
        return np.linalg.norm(x)
    return np.sqrt(sum_over((x * x.conj()).real, axes))


def _per_length(x: Array, length: Array) -> Array:
    return over(x, where(length == 0, np.inf, length))


def _vjp(g: Array, x: Array, out: Array, axes: Axes) -> Array:
    factor = _per_length(g, out)
    return times(x, shapes.reshape(factor, shapes.kept_shape(x.shape, axes)) if g.ndim else factor)


length = general(
    "euclidean_length",
    _length,
    "x; axes",
    vjp=_vjp,
    jvp=lambda t, x, out, axes: _per_length(np.real(sum_over(times(t, x, True), axes)), out),
    result=reduced,
    batch=along_axis(0),
    samples=lambda draw: [call(draw(2, 3), (0, 1)), call(draw(2, 3, 2), (1,)), call(draw(), ())],
)
