"""What a traced function took from around it without a parameter, and whether that has changed.

A graph holds a copy of each array that the function used. It is right only as long as the arrays
and the objects that held them are the same, and nobody wants a derivative by one of them.
"""

import gc
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapelib.core.conversions import is_tracked
from tapelib.core.keys import Key, new_id
from tapelib.core.opaque import Opaque
from tapelib.core.snapshots import same_bits, snapshot
from tapelib.core.storage import Storage
from tapelib.core.tensor import Tensor
from tapelib.graph.tracing.named_state import Check, Lookup, NamedState
from tapelib.plumbing.weak import WeakKeys


class _Seen(NamedTuple):
    """A tensor as it was when the trace ended."""

    tensor: weakref.ref[Tensor]
    # None if it has a storage, which counts the writes.
    value: Any
    writes: int
    # Its key, if the graph can differentiate by it.
    key: Key | None


def _writes(tensor: Tensor) -> int:
    return 0 if tensor._view is None else tensor._view.storage.writes


class Guards:
    """Checks that a graph's constants are up to date. What has been freed cannot change."""

    def __init__(self) -> None:
        self.arrays: list[tuple[weakref.ref[NDArray[Any]], NDArray[Any]]] = []
        self.tensors: list[_Seen] = []
        self.places: list[Lookup] = []
        self.checks: list[Check] = []

    def __bool__(self) -> bool:
        return bool(self.arrays or self.tensors or self.places or self.checks)

    def hold(self, observed: bool) -> bool:
        for reference, value, writes, key in self.tensors:
            tensor = reference()
            if tensor is None:
                # Its name may now stand for another tensor that is being differentiated.
                if key is not None:
                    return False
                continue
            if (value is not None and tensor._value is not value) or _writes(tensor) != writes:
                return False
            if observed and (tensor._read()._key is not key if key else _is_wanted(tensor)):
                return False
        for array_reference, copy in self.arrays:
            array = array_reference()
            if array is not None and not same_bits(array, copy):
                return False
        if not all(map(operator.call, self.checks)):
            return False
        return not (observed and self._would_lose_a_derivative())

    def _would_lose_a_derivative(self) -> bool:
        """A rebound name is not seen, unless it now holds what is being differentiated."""
        parameters = {id(seen.key) for seen in self.tensors}
        return any(
            type(leaf) is Tensor and id(leaf._key) not in parameters and is_tracked(leaf._key)
            for place in self.places
            for leaf in _some_leaves(place())
        )


def _some_leaves(item: Any, depth: int = 3) -> list[Any]:
    """Not `nest.leaves`: this may be any container of the user's, huge or holding itself."""
    if not (depth and isinstance(item, (tuple, list, dict))):
        return [item]
    parts = itertools.islice(item.values() if isinstance(item, dict) else item, 32)
    return [leaf for part in parts for leaf in _some_leaves(part, depth - 1)]


def _is_fleeting(array: Any) -> bool:
    """Whether it is a value of one trace or one batch."""
    value = getattr(array, "_value", None)
    return isinstance(value, Opaque) and value.owner is not None


def _is_wanted(tensor: Tensor) -> bool:
    return is_tracked(tensor._key) or (
        tensor._view is not None and is_tracked(tensor._view.storage.buffer._key)
    )


class GuardCollector:
    """Hears of every array and tensor that a function touches while it is traced."""

    def __init__(self) -> None:
        self.start = new_id()
        # True if the function looks for NaNs, which a graph cannot do for it.
        self.debugged = False
        self._seen: dict[int, weakref.ref[Any]] = {}
        # For a temporary view, the array whose memory it shows.
        self._owners: list[tuple[weakref.ref[Any], weakref.ref[Any]]] = []
        self._named: list[tuple[NDArray[Any], NDArray[Any]]] = []
        self._places: list[Lookup] = []
        self._checks: list[Check] = []
        self._searches: list[NamedState] = []
        # To be called when the function has returned.
        self.at_end: list[Callable[[], None]] = []

    def expect(self, named: NamedState) -> None:
        """Note what a function names, before it runs."""
        self._named += [(array, snapshot(array)) for array in named.arrays]
        self._places += named.places
        self._searches.append(named)

    def notice(self, array: Any) -> None:
        earlier = self._seen.get(id(array))
        if (earlier and earlier() is array) or _is_fleeting(array):
            return
        self._seen[id(array)] = reference = weakref.ref(array)
        owner = array
        while isinstance(owner, np.ndarray) and isinstance(owner.base, np.ndarray):
            owner = owner.base
        if owner is not array:
            self._owners.append((reference, weakref.ref(owner)))

    def adopt(self, guards: Guards) -> None:
        """Depend on what a graph that is called depends on."""
        self._places += guards.places
        self._checks += guards.checks
        references: list[Any] = [reference for reference, _ in guards.arrays]
        for reference in references + [seen.tensor for seen in guards.tensors]:
            if (array := reference()) is not None:
                self.notice(array)

    def guards(self, captured: list[Tensor]) -> Guards | None:
        """None if a tensor that became a parameter cannot be found again in a later call."""
        while self.at_end:
            self.at_end.pop()()
        guards, lost = Guards(), {id(tensor._key) for tensor in captured}
        parameters = frozenset(lost)
        alive = {
            id(array): array
            for reference in self._seen.values()
            if (array := reference()) is not None
        }
        for view, owner in self._owners:
            if view() is None and (array := owner()) is not None:
                alive[id(array)] = array
        # If the function writes to an array that its ops use, it is traced until that settles. Any
        # other array may be one in which it only keeps count.
        at_start = {id(array): copy for array, copy in reversed(self._named) if id(array) in alive}
        alive |= {id(array): array for array, _ in self._named}
        guards.places = self._places.copy()
        guards.checks = [check for check in self._checks if check()]
        guards.checks += [check for named in self._searches for check in named.checks_after_run()]
        for array in alive.values():
            if not isinstance(array, Tensor):
                copy = at_start[id(array)] if id(array) in at_start else snapshot(array)
                guards.arrays.append((weakref.ref(array), copy))
                continue
            lost.discard(id(array._key))
            key = array._key if id(array._key) in parameters else None
            value = array._value if array._view is None else None
            guards.tensors.append(_Seen(weakref.ref(array), value, _writes(array), key))
        return None if lost or any(map(_is_fleeting, captured)) else guards


class TensorWrites:
    """The tensors that a traced function has written to, in case it did not make them itself."""

    def __init__(self) -> None:
        self._before: WeakKeys[Storage, tuple[Tensor, bool]] = WeakKeys()

    def note(self, storage: Storage) -> None:
        if self._before.get(storage) is None:
            self._before[storage] = storage.buffer, storage.in_memory_order
            storage.exclusive = False

    def undo(self) -> bool:
        """Restore those that have outlived the function, and return whether there were any."""
        if self._before:
            # Rare: what the function made is freed by now, unless it raised or a cycle holds it,
            # such as a recursive helper. Only a collection tells that from a write to refuse.
            gc.collect()
        survivors = self._before.items()
        for storage, (buffer, in_memory_order) in survivors:
            storage.buffer, storage.in_memory_order = buffer, in_memory_order
            storage.exclusive = False
            storage.version += 1
        self._before = WeakKeys()
        return bool(survivors)
