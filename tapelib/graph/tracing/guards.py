"""What a traced function took from around it without a parameter, and whether that has changed.

The journal of the trace knows the places that the function read, and what they held. The tracer
knows the tensors that its ops used, by which somebody may come to want a derivative.
"""

import functools
import gc
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from tapelib.core.conversions import is_tracked
from tapelib.core.keys import Key, new_id
from tapelib.core.opaque import Opaque
from tapelib.core.storage import Storage
from tapelib.core.tensor import Tensor
from tapelib.following.state.contents import Answer, is_same
from tapelib.following.state.places import UNBOUND, Binding, ClassAttribute, ClosureCell, SavedPlace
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
    """Checks that a graph's constants are up to date."""

    def __init__(self, places: list[SavedPlace], tensors: list[_Seen]) -> None:
        self.places, self.tensors = places, tensors
        probes = list(map(_probe, places))
        # Most are a matter of identity, and are checked without running any Python.
        self._probes = [probe for probe in probes if probe]
        self._expected = [p.value for p, probe in zip(places, probes, strict=True) if probe]
        self._checks = [
            p.is_unchanged for p, probe in zip(places, probes, strict=True) if not probe
        ]

    def __bool__(self) -> bool:
        return bool(self.places or self.tensors)

    def hold(self, observed: bool) -> bool:
        try:
            if not all(map(operator.is_, map(operator.call, self._probes), self._expected)):
                now = list(map(operator.call, self._probes))
                if not all(map(is_same, now, self._expected)):
                    return False
                self._expected = now
            if not all(map(operator.call, self._checks)):
                return False
        except Exception:  # Such as for a variable that has been deleted.
            return False
        for reference, value, writes, key in self.tensors:
            tensor = reference()
            # What has been freed cannot change, but its derivative cannot be asked for either.
            if tensor is None:
                if key is not None:
                    return False
                continue
            if (value is not None and tensor._value is not value) or _writes(tensor) != writes:
                return False
            if observed and (tensor._read()._key is not key if key else _is_wanted(tensor)):
                return False
        return True


def _probe(place: SavedPlace) -> Callable[[], Any] | None:
    """A built-in function that gives what the place holds."""
    if type(place) is Binding:
        return functools.partial(place.owner.get, place.name, UNBOUND)
    if type(place) is ClassAttribute:
        return functools.partial(vars(place.owner).get, place.name, UNBOUND)
    if type(place) is ClosureCell and place.value is not UNBOUND:
        return functools.partial(getattr, place.owner, "cell_contents")
    return place.owner if type(place) is Answer else None


def _is_fleeting(array: Any) -> bool:
    """Whether it is a value of one trace or one batch."""
    value = getattr(array, "_value", None)
    return isinstance(value, Opaque) and value.owner is not None


def _is_wanted(tensor: Tensor) -> bool:
    return is_tracked(tensor._key) or (
        tensor._view is not None and is_tracked(tensor._view.storage.buffer._key)
    )


class GuardCollector:
    """Hears of every tensor that a function touches while it is traced."""

    def __init__(self) -> None:
        self.start = new_id()
        # True if the function looks for NaNs, which a graph cannot do for it.
        self.debugged = False
        # True if it has nodes that stand for `np.errstate`.
        self.is_strict = False
        # Whether a loop with a known number of rounds may become a node, and how many rounds have.
        self.may_roll, self.rounds_rolled = True, 0
        self.is_native = False
        # By where they stand, the loops that could not, each with the reason.
        self.unrolled: dict[str, str] = {}
        self._seen: dict[int, weakref.ref[Tensor]] = {}
        # To be called when the function has returned.
        self.at_end: list[Callable[[], None]] = []

    def notice(self, tensor: Tensor) -> None:
        earlier = self._seen.get(id(tensor))
        if not ((earlier and earlier() is tensor) or _is_fleeting(tensor)):
            self._seen[id(tensor)] = weakref.ref(tensor)

    def adopt(self, guards: Guards) -> None:
        """Depend on the tensors that a graph which is called depends on."""
        for seen in guards.tensors:
            if (tensor := seen.tensor()) is not None:
                self.notice(tensor)

    def guards(self, places: list[SavedPlace], captured: list[Tensor]) -> Guards | None:
        """None if a tensor that became a parameter cannot be found again in a later call."""
        while self.at_end:
            self.at_end.pop()()
        lost = {id(tensor._key) for tensor in captured}
        parameters, tensors = frozenset(lost), []
        for reference in self._seen.values():
            if (tensor := reference()) is not None:
                lost.discard(id(tensor._key))
                key = tensor._key if id(tensor._key) in parameters else None
                value = tensor._value if tensor._view is None else None
                tensors.append(_Seen(reference, value, _writes(tensor), key))
        return None if lost or any(map(_is_fleeting, captured)) else Guards(places, tensors)


class TensorWrites:
    """The tensors that a traced function has written to, in case it did not make them itself."""

    def __init__(self) -> None:
        self._before: WeakKeys[Storage, tuple[Tensor, bool]] = WeakKeys()

    def note(self, storage: Storage) -> None:
        if self._before.get(storage) is None:
            self._before[storage] = storage.buffer, storage.in_memory_order
            storage.exclusive = False

    def excuse(self, storage: Storage) -> None:
        """The graph does repeat the writes to this one."""
        self._before[storage] = None

    def undo(self) -> bool:
        """Restore those that have outlived the function, and return whether there were any."""
        if any(before for _, before in self._before.items()):
            # Rare: what the function made is freed by now, unless it raised or a cycle holds it,
            # such as a recursive helper. Only a collection tells that from a write to refuse.
            gc.collect()
        survivors = [pair for pair in self._before.items() if pair[1]]
        for storage, (buffer, in_memory_order) in survivors:
            storage.buffer, storage.in_memory_order = buffer, in_memory_order
            storage.exclusive = False
            storage.version += 1
        self._before = WeakKeys()
        return bool(survivors)
