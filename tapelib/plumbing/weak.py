"""Weak containers that run no Python code when one of their items dies.

Python runs a signal's handler in whatever code comes next, and ignores an exception that is raised
in a finalizer or a weak reference's callback. Those of the module `weakref` are written in Python,
so they can swallow Ctrl-C. The callbacks here are methods of built-in containers.
"""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Name = TypeVar("Name")


def remover(table: dict[Any, Any]) -> Callable[[Any], Any]:
    """The callback with which a weak reference takes itself out of the table, as a key."""
    if sys.version_info >= (3, 14):
        # Without the GIL, a reference can outlast its removal by another thread.
        return functools.partial(table.pop, functools.Placeholder, None)
    return table.pop


class Emptier:
    """Empties such a table when its owner lets go of this. The keys' callbacks would keep it alive.

    It holds on to the values until the references are gone. Otherwise an object that only a value
    held would die first, and its callback would look for a key that is no longer there.
    """

    # Each has a finalizer of its own, made of built-in parts.
    __slots__ = ("__del__",)
    __del__: Callable[[], object]

    def __init__(self, table: dict[Any, Any]) -> None:
        values = map(list, [table.values()])
        self.__del__ = functools.partial(list, itertools.chain(values, iter(table.clear, None)))


class WeakKeys(Generic[Name, Item]):
    """A mapping, or with `add` a set, whose items last as long as their keys."""

    def __init__(self) -> None:
        self._table: dict[weakref.ref[Name], Any] = {}
        self._remove, self._emptier = remover(self._table), Emptier(self._table)

    def __setitem__(self, key: Name, item: Item | None) -> None:
        self._table[weakref.ref(key, self._remove)] = item

    def add(self, key: Name) -> None:
        self[key] = None

    def get(self, key: Name) -> Item | None:
        return self._table.get(weakref.ref(key))

    def items(self) -> list[tuple[Name, Item]]:
        pairs = [(reference(), item) for reference, item in self._table.copy().items()]
        return [(key, item) for key, item in pairs if key is not None]

    def __iter__(self) -> Iterator[Name]:
        return iter([key for key, _ in self.items()])

    def __len__(self) -> int:
        return len(self._table)


class WeakValues(Generic[Name, Item]):
    """A mapping whose items last as long as somebody else holds their values."""

    def __init__(self) -> None:
        self._table: dict[Name, weakref.ref[Item]] = {}

    def __setitem__(self, key: Name, item: Item) -> None:
        self._table[key] = self._reference(key, item)

    def setdefault(self, key: Name, item: Item) -> Item:
        """The same for all the threads that come at once."""
        return self._table.setdefault(key, self._reference(key, item))() or item

    def _reference(self, key: Name, item: Item) -> weakref.ref[Item]:
        # The callback is given the reference, which serves as the default of `pop`.
        return weakref.ref(item, functools.partial(self._table.pop, key))

    def get(self, key: Name) -> Item | None:
        reference = self._table.get(key)
        return None if reference is None else reference()


class WeakIdentities(Generic[Name, Item]):
    """As `WeakKeys`, for keys that must be told apart although they are equal, as code can be."""

    def __init__(self) -> None:
        self._table: dict[int, tuple[weakref.ref[Name], Any]] = {}

    def __setitem__(self, key: Name, item: Item | None) -> None:
        self._table[id(key)] = weakref.ref(key, functools.partial(self._table.pop, id(key))), item

    def add(self, key: Name) -> None:
        self[key] = None

    def get(self, key: Name) -> Item | None:
        return self._table.get(id(key), (None, None))[1]

    def __contains__(self, key: Name) -> bool:
        return id(key) in self._table
