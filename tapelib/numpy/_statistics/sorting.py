"""Sorting and partitioning. Each entry takes its derivative along to its new place."""

import math
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.numpy._dispatch.arguments import flattened, in_dtype, with_axis
from tapelib.numpy._dispatch.declare import composite, on_values
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.table import call


def gather(a: Array, places: Array, axis: int) -> Array:
    """`np.take_along_axis` for places that are in range and not negative.

    It uses one flat index, for which the backward pass adds up many times faster than for a tuple.
    """
    outer, inner = math.prod(a.shape[:axis]), math.prod(a.shape[axis + 1 :])
    firsts = np.arange(outer)[:, None] * (a.shape[axis] * inner) + np.arange(inner)
    return flattened(a)[places * inner + firsts.reshape(shapes.kept_shape(a.shape, (axis,)))]


@composite(
    np.sort,
    samples=lambda draw: [
        call(draw(2, 3)),
        call(draw(3, 2), 0, stable=True),
        call(draw(2, 2), None),
        call(draw(2, 0)),
    ],
    asks_layout=True,
)
def sort(a: Any, axis: Any = -1, *args: Any, **options: Any) -> Array:
    a, axis = with_axis(a, axis)
    return gather(a, np.argsort(a, axis, *args, **options), axis)


@composite(np.sort_complex, samples=lambda draw: [call(draw(4))])
def sort_complex(a: Any) -> Array:
    a = as_array(a)
    return in_dtype(sort(a), np.sort_complex(np.empty(0, a.dtype)).dtype)


def _sources_of_partition(a: Array, kth: Any, axis: int, *args: Any, **options: Any) -> Array:
    # np.argpartition is free to arrange the two sides in another way than np.partition, and does.
    targets = np.argsort(np.partition(a, kth, axis, *args, **options), axis)
    sources = np.empty_like(targets)
    np.put_along_axis(sources, targets, np.argsort(a, axis), axis)
    return sources


@composite(
    np.partition,
    samples=lambda draw: [call(draw(2, 5), 2), call(draw(3, 2), [1, -1], None)],
    asks_layout=True,
)
def partition(a: Any, kth: Any, axis: Any = -1, *args: Any, **options: Any) -> Array:
    a, axis = with_axis(a, axis)
    return gather(a, on_values(_sources_of_partition, (a, kth, axis, *args), options), axis)


if hasattr(np, "top_k"):

    @composite(
        np.top_k,
        samples=lambda draw: [
            call(draw(2, 4), 2),
            call(draw(3, 2), 2, axis=0, mode="smallest"),
            call(draw(2, 2), 3, axis=None, sorted=False),
        ],
    )
    def top_k(a: Any, k: Any, /, *, axis: Any = -1, **options: Any) -> tuple[Array, Array]:
        a, axis = with_axis(a, axis)
        _, places = on_values(np.top_k, (a, k), {"axis": axis, **options})
        return gather(a, places, axis), places
