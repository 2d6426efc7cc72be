"""The batching rules of reading and writing by index.

The index gets a new first part, for the examples. What takes care is the place of that axis in
the result: NumPy puts the axes of index arrays where the arrays stood if they are adjacent, and
first if they are not.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.op import Array
from tapelib.core.opaque import Opaque
from tapelib.core.storage import Window
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.indices import as_index, normalise_index
from tapelib.ops.declaring.batching import Batch, padded


class Mapped(NamedTuple):
    """A part of an index that differs between the examples, which are its first axis."""

    data: Array


class _Place(NamedTuple):
    window: Window | None
    index: Any
    # The axes of what that index selects, in the order of the examples and then one example's.
    axes: tuple[int, ...]


def _is_mask(part: Any) -> bool:
    return isinstance(part, (np.ndarray, Opaque)) and part.dtype.kind == "b"


def _rank(part: Any) -> int:
    """How many axes an advanced part asks for in the result."""
    if type(part) is Mapped:
        return len(part.data.shape) - 1
    return 1 if _is_mask(part) else len(getattr(part, "shape", ()))


def _place(batch: Batch, position: int, batched: bool) -> _Place:
    """Where the part lies in the operand at `position`, which has all examples if `batched`."""
    window, index, _ = batch.params
    rank = len(batch.shape(position) if window is None else window.shape)
    if window is not None and batched:
        extent = math.prod(batch.shape(position)) * batch.operands[position].dtype.itemsize
        shape, strides = (batch.size, *window.shape), (extent, *window.strides)
        window = Window(shape, window.dtype, window.offset if batch.size else 0, strides)

    parts = index if isinstance(index, tuple) else (index,)
    if rank and (type(index) is slice or type(index) is int):
        return _Place(window, (slice(None), index), tuple(range(rank + (type(index) is slice))))
    basic = [part is None or part is ... or type(part) is slice for part in parts]
    advanced = [place for place, flag in enumerate(basic) if not flag]
    used = [0 if p is None or p is ... else p.ndim if _is_mask(p) else 1 for p in parts]
    if sum(used) > rank:
        raise IndexError(
            f"too many indices for array: array is {rank}-dimensional, but {sum(used)} were indexed"
        )
    block = max([_rank(parts[place]) for place in advanced], default=0)
    total = 1 + block + rank - sum(used[p] for p in advanced) + sum(p is None for p in parts)
    adjacent = not advanced or advanced[-1] - advanced[0] < len(advanced)
    leading = parts[: advanced[0]] if advanced and adjacent else ()
    before = sum(rank - sum(used) if part is ... else 1 for part in leading)

    if not any(type(part) is Mapped for part in parts):
        first = 0 if adjacent else block
        axes = (first, *range(first), *range(first + 1, total))
        return _Place(window, as_index((slice(None), *parts)), axes)

    parts = tuple(padded(p.data, block) if type(p) is Mapped else p for p in parts)
    if batched:
        # Now the arrays start at the first axis, so theirs come first in any case.
        parts = (np.arange(batch.size).reshape(-1, *[1] * block), *parts)
        moved = range(1 + block, 1 + block + before)
        axes = (0, *moved, *range(1, 1 + block), *range(moved.stop, total))
    else:
        axes = (before, *range(before), *range(before + 1, total))
    return _Place(window, normalise_index(parts)[0], axes)


def _in_order(axes: tuple[int, ...]) -> bool:
    return axes == tuple(range(len(axes)))


def reading(batch: Batch) -> Array:
    window, index, axes = _place(batch, 0, batch.mapped[0])
    # One element is a copy in NumPy, but one element of each example would be a view.
    part = batch.run(batch.operands[0], window, index, batch.params[2] or len(axes) == 1)
    return part if _in_order(axes) else shapes.transpose(part, axes)


def writing(batch: Batch) -> Array:
    window, index, axes = _place(batch, 1, True)
    value, shape = batch.operands[0], batch.shape(0)
    if batch.mapped[0] or shape:
        # NumPy drops the value's leading axes of length one, and adds such axes, as needed.
        spare = max(len(shape) + 1 - len(axes), 0)
        if math.prod(shape[:spare]) != 1:
            raise ValueError(f"could not broadcast input array from shape {shape} into the part")
        padding = [1] * (len(axes) - 1 - len(shape))
        examples = batch.size if batch.mapped[0] else 1
        if value.shape != (wanted := (examples, *padding, *shape[spare:])):
            value = shapes.reshape(value, wanted)
        if not _in_order(axes):
            value = shapes.transpose(value, shapes.inverse_permutation(axes))
    return batch.run(value, batch.full(1), window, index, batch.params[2] and batch.mapped[1])
