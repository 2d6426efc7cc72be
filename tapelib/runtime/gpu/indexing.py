"""Indexing CuPy arrays by NumPy's rules.

CuPy wraps an index that is out of bounds, and lets any of the writes to one element win.
"""

import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from tapelib.core.keys import Shape
from tapelib.runtime.gpu.memory import Declined, Raw, is_array, on_card

Index = tuple[Any, ...]


def checked(index: Any, shape: Shape) -> Index:
    """The same index, with its arrays on the card and in bounds, and integers for its masks."""
    parts = [
        np.asarray(part) if isinstance(part, (list, range, bool, np.bool)) else part
        for part in (index if isinstance(index, tuple) else (index,))
    ]
    counts = list(map(_axes_used, parts))
    result, axis = [], 0
    for part, count in zip(parts, counts, strict=True):
        if not is_array(part):
            result.append(part)
        elif part.dtype.kind == "b" and part.shape == shape[axis : axis + count]:
            result += map(on_card, part.nonzero() if part.ndim else [part])
        elif part.dtype.kind in "iu" and _is_within(part := part.astype(np.intp), shape[axis]):
            result.append(on_card(part))
        else:
            raise Declined
        axis += len(shape) - sum(counts) if part is ... else count
    return tuple(result)


def _axes_used(part: Any) -> int:
    if is_array(part) and part.dtype.kind == "b":
        return part.ndim
    return 0 if part is None or part is ... else 1


def _is_within(places: Raw, length: int) -> bool:
    return not ((places < -length) | (places >= length)).any()


def places(shape: Shape, steps: Sequence[int], index: Index) -> Raw:
    """For each element that a checked index selects, the sum of its coordinates times `steps`."""
    total = cupy.broadcast_to(cupy.zeros((), np.intp), shape)[index]
    for axis, (length, step) in enumerate(zip(shape, steps, strict=True)):
        line = (cupy.arange(length) * step).reshape(length, *[1] * (len(shape) - axis - 1))
        total = total + cupy.broadcast_to(line, shape)[index]
    return total


def write(target: Raw, index: Any, value: Raw) -> None:
    parts, value = checked(index, target.shape), on_card(value, target.dtype)
    if any(is_array(part) and part.size > 1 for part in parts):
        steps = [math.prod(target.shape[axis + 1 :]) for axis in range(target.ndim)]
        value = _last_of_each(value, places(target.shape, steps, parts))
    target[parts] = value


def _last_of_each(value: Raw, where: Raw) -> Raw:
    """What goes to one place becomes the last of it, and then it does not matter which wins."""
    if value.size == 1 or not where.size:
        return value
    flat, values = where.ravel(), cupy.empty(where.shape, value.dtype)
    values[...] = value
    order = flat.argsort(kind="stable")
    last = order[cupy.searchsorted(flat[order], flat, "right") - 1]
    return values.ravel()[last].reshape(where.shape)


def add_at(target: Raw, index: Any, value: Raw) -> None:
    parts, value = checked(index, target.shape), on_card(value, target.dtype)
    if target.dtype.kind == "c":
        # The card has no atomic addition of complex numbers.
        cupy.add.at(target.real, parts, value.real)
        cupy.add.at(target.imag, parts, value.imag)
    else:
        cupy.add.at(target, parts, value)
