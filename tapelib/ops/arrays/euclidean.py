"""The Euclidean norm and the standard deviation, which have the slope 0 at 0."""

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.reductions import Axes, add_up, sum_over
from tapelib.ops.declaring.declare import elementwise, general
from tapelib.ops.declaring.rules import Reciprocal
from tapelib.ops.declaring.table import POSITIVE, call
from tapelib.ops.declaring.zero_wins import times
from tapelib.ops.elementwise.arithmetic import per_length
from tapelib.ops.elementwise.ratios import times_ratio
from tapelib.ops.elementwise.singularities import corner, root
from tapelib.ops.results.basic import reduced


def _length(x: Array, axes: Axes) -> Array:
    if len(axes) == x.ndim:
        return np.linalg.norm(x)
    return np.sqrt(sum_over((x * x.conj()).real, axes))


def _vjp(g: Array, x: Array, out: Array, axes: Axes) -> Array:
    g, out = (shapes.reshape(part, shapes.kept_shape(x.shape, axes)) for part in (g, out))
    return times_ratio(x, g, np.where(out == 0, np.inf, out))


def _jvp(t: Array, x: Array, out: Array, axes: Axes) -> Array:
    unit_vectors = per_length(x, shapes.reshape(out, shapes.kept_shape(x.shape, axes)))
    return np.real(add_up(times(t, unit_vectors, True), axes))


length = general(
    "euclidean_length",
    _length,
    "x; axes",
    vjp=_vjp,
    jvp=_jvp,
    kink=lambda out, axes, x: corner(out, x, axes=axes),
    result=reduced,
    samples=lambda draw: [call(draw(2, 3), (0, 1)), call(draw(2, 3, 2), (1,)), call(draw(), ())],
)


root_of_squares = elementwise(
    np.sqrt,
    Reciprocal(lambda out: np.where(out == 0, np.inf, out + out)),
    name="_root_of_squares",
    domain=POSITIVE,
    kink=lambda out, x: root(out, steep=False),
)
