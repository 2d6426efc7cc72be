"""The place that an attribute or an item is kept in."""

import collections
import operator
import threading
import types
from typing import Any

from tapelib.core.operands import SCALARS
from tapelib.following.stakes import is_at_stake
from tapelib.following.state.places import (
    UNBOUND,
    Binding,
    ClassAttribute,
    InstanceSlot,
    SavedPlace,
)


class ListItem(SavedPlace):
    def read(self) -> Any:
        try:
            return self.owner[self.name]
        except IndexError:
            return UNBOUND

    def write(self, value: Any) -> None:
        self.owner[self.name] = value


class MappingItem(Binding):
    """Its owner may be of a subclass of dict, whose own methods must not run."""

    def read(self) -> Any:
        return dict.get(self.owner, self.name, UNBOUND)


class ThreadAttribute(SavedPlace):
    """That of a `threading.local`, which has a dictionary for each thread."""

    def read(self) -> Any:
        return vars(self.owner).get(self.name, UNBOUND)

    def write(self, value: Any) -> None:
        Binding(vars(self.owner), self.name).write(value)


def own_dict(instance: Any) -> dict[str, Any] | None:
    has_one = type(instance).__dictoffset__ and not isinstance(instance, (type, threading.local))
    return object.__getattribute__(instance, "__dict__") if has_one else None


def attribute_place(instance: Any, name: str) -> SavedPlace | None:
    """Where a write would put it, unless a descriptor or a class of the interpreter's decides."""
    found = next((vars(base)[name] for base in type(instance).__mro__ if name in vars(base)), None)
    if isinstance(found, types.MemberDescriptorType):
        return InstanceSlot(instance, found)
    if hasattr(type(found), "__set__"):
        return None
    if isinstance(instance, type):
        return ClassAttribute(instance, name)
    if isinstance(instance, threading.local):
        return ThreadAttribute(instance, name)
    return None if (stored := own_dict(instance)) is None else entry_place(stored, name)


def entry_place(mapping: Any, key: Any) -> SavedPlace:
    return (Binding if type(mapping) is dict else MappingItem)(mapping, key)


def item_place(container: Any, index: Any) -> SavedPlace | None:
    if isinstance(container, dict):
        # The hash of a traced key is gone once the trace has ended.
        has_hash = type(index).__hash__ is not None and not is_at_stake(index)
        return entry_place(container, index) if has_hash else None
    is_sequence = type(container) in (list, collections.deque)
    if is_sequence and type(index) in SCALARS and hasattr(index, "__index__"):
        position = int(operator.index(index)) + (len(container) if index < 0 else 0)
        return ListItem(container, position) if position >= 0 else None
    return None
