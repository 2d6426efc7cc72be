"""An index, in a form that cannot change after the op that used it."""

import operator
from typing import Any

import numpy as np

from tapelib.core.opaque import Opaque, OpenIndex
from tapelib.core.operands import as_operand, holds_tensor
from tapelib.core.snapshots import snapshot

BASIC = frozenset({int, slice, type(None), type(Ellipsis)})


def normalise_index(index: Any) -> tuple[Any, bool]:
    """`index` in a form that cannot change later, and whether it is basic, giving a view."""
    if type(index) in BASIC:
        return index, True
    parts = tuple(map(_normalise_part, index if isinstance(index, tuple) else (index,)))
    return (parts, True) if BASIC.issuperset(map(type, parts)) else (as_index(parts), False)


def as_index(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    return OpenIndex(parts) if any(isinstance(part, Opaque) for part in parts) else parts


def refuse_open_mask(index: Any) -> None:
    for part in index if type(index) is OpenIndex else ():
        if isinstance(part, Opaque) and part.owner is not None and part.dtype.kind == "b":
            part.refuse("select with")


def _normalise_part(part: Any) -> Any:
    if type(part) in BASIC or isinstance(part, Opaque):
        return part
    if holds_tensor(part):
        part = as_operand(part)._read()._value
        if isinstance(part, Opaque):
            return part
    elif isinstance(part, np.ndarray):
        part = snapshot(np.asarray(part))
    if isinstance(part, np.ndarray):
        return np.asarray(part, order="C")
    if hasattr(part, "__index__") and not isinstance(part, (bool, np.bool)):
        return operator.index(part)
    if isinstance(part, str):
        raise IndexError(f"A Tensor has no column {part!r}. To keep a frame's, pass dict(frame).")
    array = np.array(part)
    # An empty list becomes a float array, which NumPy would not take as an index.
    return array if array.size else array.astype(np.intp)
