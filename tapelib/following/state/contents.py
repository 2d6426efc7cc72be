"""Records of all that an object holds, most of which can only say whether that has changed."""

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.foreign import is_pandas
from tapelib.core.operands import SCALARS
from tapelib.core.snapshots import same_bits
from tapelib.following.reachable import parts_of
from tapelib.following.state.locating import item_place
from tapelib.following.state.places import ArrayContents, PandasContents, SavedPlace
from tapelib.ops.aliasing.adoption import adoption_of

CONTAINERS = (list, dict, set, collections.deque)
_BY_VALUE = SCALARS | {str, bytes, range}


def is_same(now: Any, before: Any) -> bool:
    """Whether no code could tell the two apart, but by `is`."""
    if now is before:
        return True
    if type(now) is not type(before):
        return False
    if type(now) is tuple:
        return len(now) == len(before) and all(map(is_same, now, before))
    # Unlike ==, the text tells 0.0 from -0.0 and takes NaN for itself.
    return type(now) in _BY_VALUE and (
        repr(now) == repr(before) if type(now) is not int else now == before
    )


class Parts(SavedPlace):
    """The objects that an object holds itself, in their order."""

    def read(self) -> Any:
        return parts_of(self.owner)

    def is_unchanged(self) -> bool:
        now, before = self.read(), self.value
        return len(now) == len(before) and (
            all(map(operator.is_, now, before)) or all(map(is_same, now, before))
        )


class Members(Parts):
    """Those of a container or an array of objects, which can be put back."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        self._copy = owner.copy()

    def write(self, value: Any) -> None:
        if type(self.owner) is np.ndarray:
            self.owner[...] = self._copy
        else:
            self.owner.clear()
            (getattr(self.owner, "extend", None) or self.owner.update)(self._copy)

    def had(self, item: SavedPlace) -> bool:
        """Whether a later record of one of its places has found the same there."""
        before = item_place(self._copy, item.name)
        return before is not None and is_same(item.value, before.value)

    def replaced(self) -> list[SavedPlace] | None:
        """The places that hold other items now, or None if more than that has changed."""
        now, before = self.owner, self._copy
        if isinstance(now, (set, np.ndarray)) or len(now) != len(before):
            return None
        if isinstance(now, dict) and not all(map(operator.is_, now, before)):
            return None
        indices = list(now) if isinstance(now, dict) else range(len(now))
        places = [item_place(now, i) for i in indices if not is_same(now[i], before[i])]
        return [place for place in places if place] if all(places) else None


class Length(SavedPlace):
    def read(self) -> Any:
        return len(self.owner)

    def write(self, value: Any) -> None:
        """It takes back what was appended."""
        for _ in range(len(self.owner) - value):
            self.owner.pop()

    def is_unchanged(self) -> bool:
        return len(self.owner) == self.value


class Elements(ArrayContents):
    """Those of an array of any dtype but objects."""

    def is_unchanged(self) -> bool:
        if adoption_of(array := np.asarray(self.owner)):
            return False
        if array.dtype.hasobject:
            return array.shape == self.value.shape and array.tolist() == self.value.tolist()
        return same_bits(array, self.value)


class Bytes(SavedPlace):
    """Those of a `bytearray`, an `array.array` or any other buffer."""

    def read(self) -> Any:
        return bytes(memoryview(self.owner))

    def is_unchanged(self) -> bool:
        return self.read() == self.value


class Answer(SavedPlace):
    """What its owner, a function of no arguments, returns."""

    owner: Callable[[], Any]

    def read(self) -> Any:
        return self.owner()

    def is_unchanged(self) -> bool:
        return is_same(self.read(), self.value)


def records_of(item: Any) -> list[SavedPlace]:
    if is_pandas(item):
        return [PandasContents(item)]
    if isinstance(item, np.ndarray):
        if type(item) is np.ndarray:
            return [Members(item) if item.dtype == object else Elements(item)]
        return [Elements(item), Parts(item)]
    if isinstance(item, CONTAINERS) and type(item).__module__ in ("builtins", "collections"):
        return [Members(item)]
    if type(item).__name__ == "SeedSequence":
        return [Answer(functools.partial(getattr, item, "n_children_spawned", None))]
    try:
        return [Bytes(item)]
    except (TypeError, ValueError, BufferError):
        return [Parts(item)]
