"""Jacobians from a tape: one backward walk for each element of the target."""

import math
from collections.abc import Sequence

import numpy as np

from tapelib.autodiff.backward import backward
from tapelib.autodiff.tape import Entry
from tapelib.core.keys import Key, Shape
from tapelib.core.op import Array
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops import shapes


def jacobians(
    entries: list[Entry], target: Key, sources: Sequence[Key | None], batch_axes: int = 0
) -> list[Tensor | None]:
    """The derivative of `target` by each source, or None where there is no connection.

    Each walk serves all positions along the first `batch_axes` axes at once, which is right only
    if those positions are independent.
    """
    batch, shape = target.shape[:batch_axes], target.shape[batch_axes:]
    size = math.prod(shape)

    def walk(element: int, unit: complex) -> list[Tensor | None]:
        seed = np.zeros((*batch, size), target.dtype)
        seed[..., element : element + 1] = unit
        return backward(list(entries), [(target, wrap(seed.reshape(target.shape)))], sources)

    def row(element: int) -> list[Tensor | None]:
        parts = walk(element, 1)
        if target.dtype.kind != "c":
            return parts
        # For a real source, the seed 1 finds the derivative of the real part only.
        return [
            real if real is None or real.dtype.kind == "c" else real + 1j * imag  # type: ignore[operator]
            for real, imag in zip(parts, walk(element, 1j), strict=True)
        ]

    # An empty target still gets one walk, to learn which sources it is connected to.
    rows = [row(element) for element in range(size or 1)]
    return [_assemble(parts, batch, shape) for parts in zip(*rows, strict=True)]


def _assemble(rows: Sequence[Tensor | None], batch: Shape, shape: Shape) -> Tensor | None:
    example = next((row for row in rows if row is not None), None)
    if example is None:
        return None
    full_shape = (*batch, *shape, *example.shape[len(batch) :])
    if 0 in shape:
        return wrap(np.zeros(full_shape, example.dtype))
    filled: list[Array] = [zeros_like(example) if row is None else row for row in rows]
    if not shape:
        return filled[0]
    return shapes.reshape(shapes.stack(*filled, len(batch)), full_shape)


def zeros_like(like: Tensor | Key) -> Tensor:
    return wrap(np.zeros(like.shape, like.dtype)[()])
