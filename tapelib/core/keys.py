"""Keys: the identity under which recorders file what they know about a value.

A tensor that somebody tracks holds a key, and so does every tape entry that consumed the tensor.
A value's usage count is therefore the reference count of its key, and Python maintains it. When
it reaches zero, the recorders forget the value, since they know its key by weak references.

A key is not the tensor and does not hold its data. So an entry can keep an input *known* without
keeping it in memory, and can save its own output without keeping itself alive.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Shape = tuple[int, ...]
# Weak references to recorders, so that a tensor that outlives a tape does not keep it.
Watchers = tuple[weakref.ref[Any], ...]

# The number of elements from which elementwise work is worth sharing among threads.
LARGE = 1 << 18

new_id = itertools.count().__next__


class Key:
    __slots__ = ("__weakref__", "dtype", "id", "is_number", "place", "shape", "watchers")
    # Left unset unless the value is on a device; see `tapelib.core.devices`.
    place: Any
    behind: Key | None = None

    def __init__(self, shape: Shape, dtype: np.dtype[Any], watchers: Watchers = ()) -> None:
        # Ids grow with time, so an op's output has a larger id than its inputs.
        self.id = new_id()
        self.shape = shape
        self.dtype = dtype
        self.watchers = watchers
        # See `tapelib.core.numbers`.
        self.is_number = False


class LinkedKey(Key):
    """The key of an interceptor's value, whose data the recorders outside know by another."""

    __slots__ = ("behind",)

    def __init__(self, shape: Shape, dtype: np.dtype[Any], behind: Key) -> None:
        super().__init__(shape, dtype)
        self.behind = behind
        if hasattr(behind, "place"):
            self.place = behind.place


def lineage(key: Key | None) -> Iterator[Key]:
    """All the keys under which somebody may know a value."""
    while key is not None:
        yield key
        key = key.behind


class SiblingKey(Key):
    """The key of one output among several, none of which is forgotten until all can be.

    The rule of `eigh` reads the eigenvectors even if the user kept only the eigenvalues, and an
    enclosing recorder must still know them then, or the second derivative comes out wrong.
    """

    __slots__ = ("behind", "family", "member")

    def __init__(self, family: tuple[Key, ...], position: int) -> None:
        self.family = family
        self.member = member = family[position]
        self.id, self.shape, self.dtype = member.id, member.shape, member.dtype
        self.behind, self.is_number = member.behind, False

    @property
    def watchers(self) -> Watchers:
        return self.member.watchers

    @watchers.setter
    def watchers(self, watchers: Watchers) -> None:
        self.member.watchers = watchers

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.member)


def lasting(key: Key) -> Key:
    """The key, equal to this one, that lives for as long as anybody can use the value."""
    return key.member if type(key) is SiblingKey else key


# Stands in the place of a key for an array that the user still owns and may change.
BORROWED = Key((), np.dtype(bool))

Keys = Sequence[Key | None]
