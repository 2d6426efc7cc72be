"""The implicit function theorem, for a solution whose linearised equations can be solved directly.

If F(x, p) = 0, then J dx = -(∂F/∂p) dp with J = ∂F/∂x.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.custom.custom_op import CustomOp
from tapelib.core.op import OUT, Array, Saved
from tapelib.core.operands import as_tensor, is_inexact
from tapelib.transforms.forward import jvp
from tapelib.transforms.reverse import vjp

# inverse(b, transposed, x, *params) applies J⁻¹, or its adjoint, in differentiable steps.
Inverse = Callable[..., Array]


def change_of(f: Callable[..., Any], point: Sequence[Array], tangents: Sequence[Any]) -> Any:
    """The tangent of `f(*point)`. An argument whose own tangent is None is not differentiated."""
    moving = {place: t for place, t in enumerate(tangents) if t is not None}
    return jvp(_of_some(f, point), ({place: point[place] for place in moving},), (moving,))[1]


def shares_of(f: Callable[..., Any], point: Sequence[Array], g: Any, wanted: Any) -> list[Any]:
    """The cotangents of the `wanted` arguments of `f`, and None for the others."""
    moving = {place: x for place, x in enumerate(point) if wanted[place]}
    [found] = vjp(_of_some(f, point), moving)[1](g)
    return [found.get(place) for place in range(len(point))]


def _of_some(f: Callable[..., Any], point: Sequence[Array]) -> Callable[[dict[int, Array]], Any]:
    return lambda moved: f(*[moved.get(place, value) for place, value in enumerate(point)])


def solution(
    name: str,
    x: Array,
    params: Sequence[Array],
    residual: Callable[..., Array],
    inverse: Inverse,
    stationary: int = 0,
) -> Array:
    """`x`, which solves `residual(x, *params) = 0`, with the derivatives that follow from that.

    So many of the first params are `stationary`: at any solution the residual has no slope in them.
    """
    params = list(map(as_tensor, params))
    wanted = [n >= stationary and is_inexact(p) and p._is_followed() for n, p in enumerate(params)]

    def backward(op: CustomOp, gradients: list[Any], saved: Saved) -> list[Any]:
        [x], point = saved[OUT], saved[1:]
        seed = -inverse(gradients[0], True, x, *point)
        return shares_of(lambda *p: residual(x, *p), point, seed, wanted)

    def forward(op: CustomOp, tangents: list[Any], saved: Saved) -> list[Any]:
        [x], point = saved[OUT], saved[1:]
        moves = [t if flag else None for t, flag in zip(tangents, wanted, strict=True)]
        if all(move is None for move in moves):
            return [np.zeros(x.shape, x.dtype)]
        return [-inverse(change_of(lambda *p: residual(x, *p), point, moves), False, x, *point)]

    if not any(wanted):
        return x
    return CustomOp(name, backward, forward, reads_values=True).record([x], params)[0]
