"""Bringing a rule's result to the shape and dtype of the array that it is a derivative of.

Both modes do this once, after the rule, so no rule has to think about broadcasting or dtypes.
"""

from collections.abc import Sequence

from tapelib.core.keys import Key
from tapelib.core.op import Array
from tapelib.ops.arrays import reductions, shapes
from tapelib.ops.elementwise import arithmetic


def fit_cotangent(g: Array, like: Key) -> Array:
    """Add up the shares of all the places that the operand was broadcast to."""
    if g.shape != like.shape:
        extra = len(g.shape) - len(like.shape)
        axes = [
            axis
            for axis, length in enumerate(g.shape)
            if axis < extra or length != like.shape[axis - extra]
        ]
        g = reductions.add_up(g, tuple(axes))
        if g.shape != like.shape:
            g = shapes.reshape(g, like.shape)
    return fit_dtype(g, like)


def fit_tangent(t: Array, like: Key) -> Array:
    t = fit_dtype(t, like)
    if t.shape == like.shape:
        return t
    return shapes.broadcast_to(shapes.before_repeating(t, like.shape), like.shape)


def fit_dtype(derivative: Array, like: Key) -> Array:
    if derivative.dtype.kind == "c" and like.dtype.kind != "c":
        derivative = arithmetic.real(derivative)
    return derivative if derivative.dtype == like.dtype else shapes.cast(derivative, like.dtype)


def fitted(tangents: Sequence[Array | None], likes: Sequence[Key]) -> list[Array | None]:
    """`fit_tangent` for each output of an op. An integer one gets None."""
    return [
        None if t is None or like.dtype.kind not in "fc" else fit_tangent(t, like)
        for t, like in zip(tangents, likes, strict=True)
    ]
