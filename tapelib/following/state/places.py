"""The places where Python code keeps state, each with what it held at one moment."""

import copy
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tapelib.core.operands import as_tensor
from tapelib.core.snapshots import same_bits, snapshot
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.aliasing.adoption import Adoption, adoption_of, root_of

# What a name holds that is not bound.
UNBOUND = object()


class SavedPlace:
    """A part of `owner`, which `name` tells from its others, and the `value` that it had."""

    def __init__(self, owner: Any, name: Any = None) -> None:
        self.owner, self.name = owner, name
        self.address = (type(self), id(owner), name)
        self.value = self.read()
        # Successive records of a place are numbered. They share the number of the last to find a
        # change, under the name of what had changed.
        self.number = 0
        self.changes: dict[Any, int] = {}

    def succeed(self, earlier: "SavedPlace") -> None:
        self.number, self.changes = earlier.number + 1, earlier.changes
        parts = earlier.replaced() if isinstance(earlier, DictContents) else [earlier]
        for part in parts:
            self.changes[part.name] = max(self.number, self.changes.get(part.name, 0))

    def is_superseded(self) -> bool:
        """Whether a later call has found another value here."""
        return self.changes.get(self.name, 0) > self.number

    def overlaps(self, other: "SavedPlace") -> bool:
        if type(self) is type(other) is ArrayContents:
            return bool(np.may_share_memory(self.owner, other.owner))
        return self.owner is other.owner and self.name in (None, other.name)

    def read(self) -> Any:
        """What it holds now, in a form that later changes do not reach."""
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError

    @property
    def can_be_put_back(self) -> bool:
        return type(self).write is not SavedPlace.write

    def is_unchanged(self) -> bool:
        return self.read() is self.value

    def put_back(self) -> None:
        self.write(self.value)

    def keep_present(self) -> Callable[[], None]:
        """The function that makes it as it is now."""
        present = self.read()
        return lambda: self.write(present)

    def now(self) -> Self:
        place = copy.copy(self)
        place.value = self.read()
        return place


class ClosureCell(SavedPlace):
    def read(self) -> Any:
        try:
            return self.owner.cell_contents
        except ValueError:
            return UNBOUND

    def write(self, value: Any) -> None:
        if value is not UNBOUND:
            self.owner.cell_contents = value
        elif self.read() is not UNBOUND:
            del self.owner.cell_contents


class Binding(SavedPlace):
    """A global, or an attribute of an instance."""

    def read(self) -> Any:
        return self.owner.get(self.name, UNBOUND)

    def write(self, value: Any) -> None:
        if value is UNBOUND:
            self.owner.pop(self.name, None)
        else:
            self.owner[self.name] = value


class ClassAttribute(SavedPlace):
    def read(self) -> Any:
        return vars(self.owner).get(self.name, UNBOUND)

    def write(self, value: Any) -> None:
        if value is UNBOUND:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)


class InstanceSlot(SavedPlace):
    """Its name is the descriptor, which unlike `setattr` runs no code of the owner's."""

    name: types.MemberDescriptorType

    def read(self) -> Any:
        try:
            return self.name.__get__(self.owner)
        except AttributeError:
            return UNBOUND

    def write(self, value: Any) -> None:
        if value is UNBOUND:
            self.name.__delete__(self.owner)
        else:
            self.name.__set__(self.owner, value)


class ListContents(SavedPlace):
    """All that is in a list or a deque."""

    def read(self) -> Any:
        return list(self.owner)

    def write(self, value: Any) -> None:
        self.owner.clear()
        self.owner.extend(value)

    def is_unchanged(self) -> bool:
        return len(self.owner) == len(self.value) and all(map(operator.is_, self.owner, self.value))


class DictItem(Binding):
    """One key of a dict, which code can write to without naming it."""


class DictContents(SavedPlace):
    """All that is in a dict."""

    def read(self) -> Any:
        return dict(self.owner)

    def write(self, value: Any) -> None:
        self.owner.clear()
        for key, item in value.items():
            self.owner[key] = item

    def replaced(self) -> list[SavedPlace]:
        """A place for each key that has lost its value."""
        found: list[SavedPlace] = []
        for key, value in self.value.items():
            if self.owner.get(key, UNBOUND) is not value:
                found.append(item := DictItem(self.owner, key))
                item.value, item.number, item.changes = value, self.number, self.changes
        return found

    def is_unchanged(self) -> bool:
        now, then = self.owner, self.value
        return now.keys() == then.keys() and all(
            map(operator.is_, map(now.get, then), then.values())
        )


class ArrayContents(SavedPlace):
    """The contents of an ndarray. For one that is adopted they are a Tensor, of all its memory."""

    def read(self) -> Any:
        adoption = adoption_of(self.owner)
        return as_tensor(adoption.tensor) if adoption else snapshot(np.asarray(self.owner))

    def write(self, value: Any) -> None:
        if adoption := adoption_of(self.owner):
            adoption.suspend()
        if type(value) is Tensor:
            Adoption(root_of(self.owner), wrap(value._value, value._key))
        else:
            np.asarray(self.owner)[...] = value

    def is_unchanged(self) -> bool:
        if (adoption := adoption_of(self.owner)) or type(self.value) is Tensor:
            return adoption is not None and adoption.tensor._read()._value is getattr(
                self.value, "_value", None
            )
        # One that has been reshaped in place cannot take its old elements.
        return self.owner.shape != self.value.shape or same_bits(np.asarray(self.owner), self.value)

    def keep_present(self) -> Callable[[], None]:
        if (present := adoption_of(self.owner)) is None:
            return super().keep_present()

        def bring_back() -> None:
            if adoption := adoption_of(self.owner):
                adoption.suspend()
            present.begin()

        return bring_back


class TensorState(SavedPlace):
    """The value and key of a Tensor, which a write replaces."""

    owner: Tensor

    def read(self) -> Any:
        present = self.owner._read()
        # While it is put back it aliases nothing, so that its views keep their values.
        return present._value, present._key, None

    def write(self, value: Any) -> None:
        self.owner._value, self.owner._key, self.owner._view = value

    def is_unchanged(self) -> bool:
        return self.owner._read()._value is self.value[0]

    def keep_present(self) -> Callable[[], None]:
        present = self.owner._value, self.owner._key, self.owner._view
        return lambda: self.write(present)


class PandasContents(SavedPlace):
    """A pandas object, which keeps its arrays where only pandas knows."""

    def read(self) -> Any:
        return self.owner.copy()

    def is_unchanged(self) -> bool:
        return bool(self.owner.equals(self.value))

    def write(self, value: Any) -> None:
        vars(self.owner).update(vars(value.copy()))

    def keep_present(self) -> Callable[[], None]:
        present = vars(self.owner).copy()
        return lambda: vars(self.owner).update(present)


class GeneratorState(SavedPlace):
    """The state of a `Generator`, its `BitGenerator`, a `RandomState` or a `random.Random`."""

    def read(self) -> Any:
        bits = getattr(self.owner, "bit_generator", self.owner)
        return pickle.dumps(bits.state if hasattr(bits, "state") else self.owner.__getstate__())

    def write(self, value: Any) -> None:
        if hasattr(bits := getattr(self.owner, "bit_generator", self.owner), "state"):
            bits.state = pickle.loads(value)
        else:
            self.owner.__setstate__(pickle.loads(value))

    def is_unchanged(self) -> bool:
        return self.read() == self.value


def is_generator(item: Any) -> bool:
    # The test of `sys.modules` spares a program that draws nothing the import of `numpy.random`.
    return type(item) is random.Random or (
        "numpy.random" in sys.modules
        and isinstance(item, (np.random.BitGenerator, np.random.Generator, np.random.RandomState))
    )
