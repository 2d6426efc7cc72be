"""Refusing writes by several components to the same elements of a tensor that they close over.

They run at the same time, so what such a tensor ends up with would be left to chance.
"""

from typing import Any, NamedTuple

import numpy as np

from tapelib.core.opaque import OpenIndex
from tapelib.core.storage import Storage, Window
from tapelib.errors import StateError
from tapelib.plumbing.weak import WeakKeys


class _Writer(NamedTuple):
    number: int
    # Sums by `np.add.at` can be made in any order.
    is_sum: bool


class _Elements:
    """Those that one writer has written. Most storages have no other, so they are found late."""

    def __init__(self) -> None:
        self.places: list[tuple[Window | None, Any]] = []
        self._marks: Any = None

    def marks(self, storage: Storage) -> Any:
        """A buffer that is zero at all the other elements."""
        if self._marks is None:
            self._marks = np.zeros(storage.buffer.shape, storage.buffer.dtype)
        while self.places:
            window, index = self.places.pop()
            _through(window, self._marks)[index] = 1
        return self._marks


def _through(window: Window | None, buffer: Any) -> Any:
    return buffer if window is None else window.onto(buffer)


class SharedWrites:
    def __init__(self) -> None:
        self._written: WeakKeys[Storage, dict[_Writer, _Elements]] = WeakKeys()

    def note(
        self, number: int, storage: Storage, window: Window | None, index: Any, is_sum: bool
    ) -> None:
        """Call it before the write, with the lock on writing."""
        if (writers := self._written.get(storage)) is None:
            writers = self._written[storage] = {}
        if type(index) is OpenIndex:
            index = ...
        for other, elements in writers.items():
            is_rival = other.number != number and not (is_sum and other.is_sum)
            if is_rival and _through(window, elements.marks(storage))[index].any():
                raise StateError(
                    "Two components wrote to the same elements of a tensor that they close over. "
                    "They run at the same time, so one of the writes could be lost. Return the "
                    "value from the function instead: data_parallel adds up the results."
                )
        writers.setdefault(_Writer(number, is_sum), _Elements()).places.append((window, index))
