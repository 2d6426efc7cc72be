"""Augmented assignments to an attribute or an item."""

from typing import Any

from tapelib.core.chain import current
from tapelib.core.operands import SCALARS
from tapelib.following.access.attributes import Owner, get_attribute, held, owner, runs_python
from tapelib.following.access.items import container, get_item, set_item
from tapelib.following.operands import ARITHMETIC, special, unseen, update
from tapelib.following.state.places import SavedPlace


class updating(Owner):
    """Stands for `x` in `x.a += y` and `x[i] += y`."""

    __slots__ = ()

    @unseen
    def __getattribute__(self, name: str) -> Any:
        instance = held(self)
        if current().journal is None:
            return _Updated(getattr(owner(instance, name), name))
        is_stored = not runs_python(type(instance), name) or type(instance) is type
        place = current().journal.place_for_attribute(instance, name) if is_stored else None
        return _counter(place) or _Updated(get_attribute(instance, name))

    @unseen
    def __getitem__(self, index: Any) -> Any:
        value = held(self)
        if current().journal is None:
            return _Updated(container(value)[index])
        place = (
            None
            if special(value, "__getitem__")
            else current().journal.place_for_item(value, index)
        )
        return _counter(place) or _Updated(get_item(value, index))

    __setitem__ = unseen(lambda self, index, item: set_item(held(self), index, item))


class _Updated:
    __slots__ = ("place", "value")

    def __init__(self, value: Any, place: SavedPlace | None = None) -> None:
        self.value, self.place = value, place


def _counter(place: SavedPlace | None) -> _Updated | None:
    return _Updated(place.value, place) if place and type(place.value) in SCALARS else None


def update_place(place: SavedPlace | None, name: str, target: Any, value: Any) -> Any:
    if place is not None and (journal := current().journal) is not None:
        journal.advance(place, name, value)
    return update(name, target, value)


def _in_place(name: str) -> Any:
    return unseen(lambda self, other: update_place(self.place, name, self.value, other))


for _name in ARITHMETIC:
    setattr(_Updated, f"__i{_name}__", _in_place(_name))
