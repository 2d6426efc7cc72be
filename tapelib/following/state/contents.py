"""Records of all that an object holds, which can only say whether that has changed."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.foreign import is_pandas
from tapelib.core.operands import SCALARS
from tapelib.core.snapshots import same_bits
from tapelib.following.reachable import parts_of
from tapelib.following.state.places import ArrayContents, PandasContents, SavedPlace
from tapelib.ops.aliasing.adoption import adoption_of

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


class Length(SavedPlace):
    def read(self) -> Any:
        return len(self.owner)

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
            return [Parts(item) if item.dtype == object else Elements(item)]
        return [Elements(item), Parts(item)]
    try:
        return [Bytes(item)]
    except (TypeError, ValueError, BufferError):
        return [Parts(item)]
