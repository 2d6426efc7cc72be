"""What a slice selects along one axis, when its bounds or the axis's length are undecided."""

import operator
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.opaque import bounds_of, with_bounds
from tapelib.following.drivers.deciding import is_undecided
from tapelib.following.drivers.steps import strong
from tapelib.following.unsure import raise_if
from tapelib.graph.tracing.integers import constant_difference

_FAR = 1 << 62


class Run(NamedTuple):
    start: Any
    step: int
    length: Any
    # What the length is unless the slice reaches past an end, if that is known.
    usual_length: int | None = None

    def place(self, number: Any) -> Any:
        offset = number if self.step == 1 else number * self.step
        return offset if type(self.start) is int and not self.start else self.start + offset


def _ends(number: Any) -> tuple[int, int]:
    return bounds_of(number) or (-_FAR, _FAR)


def _at_least(number: Any, least: Any) -> Any:
    if _ends(number)[0] >= _ends(least)[1]:
        return number
    if not (is_undecided(number) or is_undecided(least)):
        return least
    ends = max(_ends(number)[0], _ends(least)[0]), max(_ends(number)[1], _ends(least)[1])
    return with_bounds(np.maximum(number, least), ends)


def _at_most(number: Any, most: Any) -> Any:
    if _ends(number)[1] <= _ends(most)[0]:
        return number
    if not (is_undecided(number) or is_undecided(most)):
        return most
    ends = min(_ends(number)[0], _ends(most)[0]), min(_ends(number)[1], _ends(most)[1])
    return with_bounds(np.minimum(number, most), ends)


def _from_start(index: Any, length: Any) -> Any:
    low, high = _ends(index)
    return (
        index
        if low >= 0
        else index + length
        if high < 0
        else np.where(index < 0, index + length, index)[()]
    )


def run_of(part: slice, length: Any) -> Run:
    """As `slice.indices` works it out."""
    step = 1 if part.step is None else operator.index(part.step)
    if not step:
        raise ValueError("slice step cannot be zero")
    low, high = (0, length) if step > 0 else (-1, length - 1)
    given = [None if bound is None else strong(bound) for bound in (part.start, part.stop)]
    start, stop = (
        default if bound is None else _at_most(_at_least(_from_start(bound, length), low), high)
        for bound, default in zip(given, (low, high)[:: 1 if step > 0 else -1], strict=True)
    )
    distance = constant_difference(stop, start)
    if distance is not None:
        return Run(start, step, len(range(0, distance, step)))
    usual = (
        None if given[0] is None or given[1] is None else constant_difference(given[1], given[0])
    )
    count = start - stop if step < 0 else stop if type(start) is int and not start else stop - start
    count = count if abs(step) == 1 else (count + (abs(step) - 1)) // abs(step)
    count = with_bounds(_at_least(count, 0), (0, _ends(length)[1]))
    return Run(start, step, count, None if usual is None else len(range(0, usual, step)))


def checked_place(index: Any, length: Any) -> Any:
    """For an axis of undecided length, which the array behind it would not check."""
    place = _from_start(strong(index), length)
    raise_if((place < 0) | (place >= length), IndexError, "an index is out of bounds")
    return place
