"""What a traced function took from around it without a parameter, and whether that has changed.

A graph holds a copy of each array that the function used. It is right only as long as the arrays
are the same, and as long as nobody wants a derivative by one of them.
"""

import contextlib
import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapelib.core.conversions import is_tracked
from tapelib.core.keys import Key, new_id
from tapelib.core.opaque import Opaque
from tapelib.core.snapshots import same_bits, snapshot
from tapelib.core.storage import Storage
from tapelib.core.tensor import Tensor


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

    def __bool__(self) -> bool:
        return bool(self.arrays or self.tensors)

    def hold(self, observed: bool) -> bool:
        for reference, value, writes, key in self.tensors:
            tensor = reference()
            if tensor is None:
                # Its name may now stand for another tensor that is being differentiated.
                if key is not None:
                    return False
                continue
            changed = (value is not None and tensor._value is not value) or _writes(
                tensor
            ) != writes
            if changed or (
                observed and (tensor._read()._key is not key if key else _is_wanted(tensor))
            ):
                return False
        for array_reference, copy in self.arrays:
            array = array_reference()
            if array is not None and not same_bits(array, copy):
                return False
        return True


def _is_wanted(tensor: Tensor) -> bool:
    return is_tracked(tensor._key) or (
        tensor._view is not None and is_tracked(tensor._view.storage.buffer._key)
    )


class Surroundings:
    """Hears of every array and tensor that a function touches while it is traced."""

    def __init__(self) -> None:
        self.start = new_id()
        # True if the function looks for NaNs, which a graph cannot do for it.
        self.debugged = False
        self._seen: dict[int, weakref.ref[Any]] = {}
        # For a temporary view, the array whose memory it shows.
        self._owners: list[tuple[weakref.ref[Any], weakref.ref[Any]]] = []

    def notice(self, array: Any) -> None:
        earlier = self._seen.get(id(array))
        if (earlier and earlier() is array) or isinstance(getattr(array, "_value", 0), Opaque):
            return
        self._seen[id(array)] = reference = weakref.ref(array)
        owner = array
        while isinstance(owner, np.ndarray) and isinstance(owner.base, np.ndarray):
            owner = owner.base
        if owner is not array:
            self._owners.append((reference, weakref.ref(owner)))

    def notice_named(self, *roots: Any) -> None:
        """Notice the arrays that functions name. NumPy computes `2 * a` without telling anyone."""
        for array in _named_arrays(roots):
            self.notice(array)

    def adopt(self, guards: Guards) -> None:
        """Depend on what a graph that is called depends on."""
        references: list[Any] = [reference for reference, _ in guards.arrays]
        for reference in references + [seen.tensor for seen in guards.tensors]:
            if (array := reference()) is not None:
                self.notice(array)

    def guards(self, captured: list[Tensor]) -> Guards | None:
        """None if a tensor that became a parameter cannot be found again in a later call."""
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
        for array in alive.values():
            if not isinstance(array, Tensor):
                guards.arrays.append((weakref.ref(array), snapshot(array)))
                continue
            lost.discard(id(array._key))
            key = array._key if id(array._key) in parameters else None
            value = array._value if array._view is None else None
            guards.tensors.append(_Seen(weakref.ref(array), value, _writes(array), key))
        return None if lost or any(isinstance(t._value, Opaque) for t in captured) else guards


class Writes:
    """The tensors that a traced function has written to, in case it did not make them itself."""

    def __init__(self) -> None:
        self._before: weakref.WeakKeyDictionary[Storage, tuple[Tensor, bool]] = (
            weakref.WeakKeyDictionary()
        )

    def note(self, storage: Storage) -> None:
        if storage not in self._before:
            self._before[storage] = storage.buffer, storage.in_memory_order
            storage.exclusive = False

    def undo(self) -> bool:
        """Restore those that have outlived the function, and return whether there were any."""
        if self._before:
            gc.collect()
        survivors = list(self._before.items())
        for storage, (buffer, in_memory_order) in survivors:
            storage.buffer, storage.in_memory_order = buffer, in_memory_order
            storage.exclusive = False
            storage.version += 1
        self._before.clear()
        return bool(survivors)


# A search of everything that a function can reach would never end.
_MOST_OBJECTS = 2000
_LIBRARIES = ("tapelib.", "numpy.", "scipy.")


def _named_arrays(roots: tuple[Any, ...]) -> Iterator[NDArray[Any]]:
    """The arrays in functions' closures, defaults and globals, and in attributes that they name."""
    pending, seen, names = list(roots), set[int](), set[str]()
    owners: list[Any] = []
    while (pending or _attributes(owners, names, seen, pending)) and len(seen) < _MOST_OBJECTS:
        item = pending.pop()
        if id(item) in seen or not _may_hold_arrays(item):
            continue
        seen.add(id(item))
        if isinstance(item, np.ndarray):
            if item.dtype.kind in "biufc":
                yield item
        elif isinstance(item, types.FunctionType):
            pending += _reached_by(item, names)
        elif isinstance(item, types.MethodType):
            pending += [item.__func__, item.__self__]
        elif isinstance(item, functools.partial):
            pending += [item.func, item.args, item.keywords]
        elif isinstance(item, (tuple, list, dict)):
            parts = list(item.values() if isinstance(item, dict) else item)[:_MOST_OBJECTS]
            pending += [part for part in parts if not isinstance(part, (int, float, str))]
        else:
            owners.append(item)


def _may_hold_arrays(item: Any) -> bool:
    if isinstance(item, (Tensor, type, types.ModuleType)):
        return False
    return isinstance(item, (np.ndarray, tuple, list, dict, types.MethodType)) or hasattr(
        item, "__dict__"
    )


def _reached_by(function: Callable[..., Any], names: set[str]) -> list[Any]:
    reached = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is still empty.
            reached.append(cell.cell_contents)
    if not f"{function.__globals__.get('__name__')}.".startswith(_LIBRARIES):
        codes = [function.__code__]
        for code in codes:
            codes += [part for part in code.co_consts if isinstance(part, types.CodeType)]
            names.update(code.co_names)
            reached += [function.__globals__.get(name) for name in code.co_names]
    return reached


def _attributes(owners: list[Any], names: set[str], seen: set[int], pending: list[Any]) -> bool:
    """Add the attributes and methods that any of the functions names. False if none is new."""
    for owner in owners:
        for space in (getattr(owner, "__dict__", {}), *map(vars, type(owner).__mro__[:-1])):
            for name in (names | {"__call__", "__wrapped__"}) & space.keys():
                item = space[name]
                if id(item) not in seen and _may_hold_arrays(item):
                    pending.append(item)
    return bool(pending)
