"""The rows of an array as the items of a list, at no cost in ops until one is used by itself.

A rolled loop leaves such rows in the lists that it appends to. Stacking them again is a slice.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.core.operands import SCALARS, as_array
from tapelib.core.storage import View, view_of
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.aliasing.views import unread


class Row(View):
    __slots__ = ("number", "weak")
    number: int
    weak: bool


def rows_of(array: Tensor, weak: bool) -> list[Tensor]:
    """With `weak`, they stand for Python's numbers."""
    place, rows = view_of(array), []
    for number in range(len(array)):
        row = Row(place.storage, place.template[number, ...], -1)
        row.number, row.weak, row.is_element = number, weak, array.ndim == 1
        rows.append(tensor := wrap(place.template[number]))
        tensor._view = row
    return rows


def _run_of(pair: tuple[int, Any]) -> Any:
    """The same for neighbours in a list that are neighbours in an array."""
    position, item = pair
    row = item._view if type(item) is Tensor else None
    return (row.storage, position - row.number) if type(row) is Row else None


def has_rows(items: Any) -> bool:
    return type(items) in (list, tuple) and any(
        type(x) is Tensor and type(x._view) is Row for x in items
    )


def stacked(items: Sequence[Any]) -> Any:
    """None unless they are numbers or arrays of one shape."""
    if not all(type(x) in SCALARS or type(x) in (Tensor, np.ndarray) for x in items):
        return None
    if len({getattr(x, "shape", ()) for x in items}) > 1:
        return None
    parts = []
    for run, pairs in itertools.groupby(enumerate(items), _run_of):
        group = [item for _, item in pairs]
        if run is None:
            parts.append(as_array(group))
        else:
            first = group[0]._view.number
            parts.append(unread(run[0], run[0].origin[first : first + len(group)]))
    return np.concatenate(parts)
