"""Finding what a function names. Python computes `2 * a` or `model.rate` without telling anyone."""

import collections
import contextlib
import functools
import itertools
import operator
import random
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core.operands import NUMERIC
from tapelib.core.tensor import Tensor

# A search of everything that a function can reach might never end. The nearest things come first.
_MOST_OBJECTS = 20_000
_LIBRARIES = sys.stdlib_module_names.union(
    ("matplotlib", "numpy", "pandas", "scipy", "tapelib"), ("_pytest", "hypothesis", "pytest")
)
_CALLED_UNNAMED = frozenset({"__call__", "__getitem__", "__iter__", "__wrapped__"})
# Code that has one of these names may read attributes that it does not spell out.
_READ_ANY_ATTRIBUTE = frozenset(
    {"__dict__", "asdict", "astuple", "attrgetter", "getattr", "replace", "vars"}
)
_BARE = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, np.ufunc)

# Gives what is now in some place: a closure's cell, a global, an attribute or an item.
Place = Callable[[], Any]
# Says whether an object still holds what it did.
Check = Callable[[], bool]


class Named:
    """What closures, defaults and globals hold, and the attributes that any of the code names."""

    def __init__(self, *roots: Any, most_objects: int = _MOST_OBJECTS) -> None:
        self._most_objects = most_objects
        self.arrays: list[NDArray[Any]] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        # Those that hold an array, a tensor or a container.
        self.places: list[Place] = []
        # For the attributes, the containers and the pandas objects.
        self.checks: list[Check] = []
        self.names = set(_CALLED_UNNAMED)
        self._reads_any_attribute = False
        self._seen: dict[int, Any] = {}
        self._pending = collections.deque(roots)
        # The objects with attributes, each with the names that have been found in it.
        owners: list[tuple[Any, set[str]]] = []
        while self._pending:
            while self._pending:
                self._visit(self._pending.popleft(), owners)
            for owner, done in owners:
                self._follow_attributes(owner, done)
        self._seen.clear()

    def _visit(self, item: Any, owners: list[tuple[Any, set[str]]]) -> None:
        if isinstance(item, _BARE) or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, np.ndarray):
            self.arrays += [item] * (item.dtype.kind in NUMERIC)
        elif isinstance(item, Tensor):
            self.tensors.append(item)
        elif type(item) is random.Random or _is_numpy_generator(item):
            self.generators.append(item)
        elif len(self._seen) - len(self.arrays) - len(self.tensors) > self._most_objects:
            return
        elif isinstance(item, types.FunctionType):
            self._follow_function(item)
        elif isinstance(item, (tuple, list, collections.deque)):
            self._pending += item
            self.checks += [] if isinstance(item, tuple) else [_same_items(item)]
        elif isinstance(item, dict):
            self._pending += item.values()
            self.checks += [_same_items(item), _same_items(item.values())]
        elif type(item).__module__.startswith("pandas") and hasattr(type(item), "equals"):
            self.checks.append(functools.partial(item.equals, item.copy()))
        elif isinstance(item, (types.MethodType, staticmethod, classmethod)):
            self._pending += [item.__func__, getattr(item, "__self__", None)]
        elif isinstance(item, (property, functools.cached_property, functools.partial)):
            self._pending += [
                getattr(item, part, None) for part in ("fget", "func", "args", "keywords")
            ]
        elif not (isinstance(item, (type, types.ModuleType)) and _is_library(item)):
            owners.append((item, set()))

    def _unspelt(self, owner: Any) -> set[str]:
        """The attributes of an instance that may be read although the user's code lacks them."""
        kind = type(owner)
        is_own = kind.__name__.endswith("Namespace") or not _is_installed(kind.__module__)
        is_instance = not isinstance(owner, type)
        if kind.__module__.startswith("scipy.sparse.") or (
            self._reads_any_attribute and is_own and is_instance
        ):
            return {*getattr(owner, "__dict__", ()), *getattr(kind, "__dataclass_fields__", ())}
        return set()

    def _follow(self, place: Place) -> None:
        item = place()
        self._pending.append(item)
        if isinstance(item, (np.ndarray, Tensor, tuple, list, dict)):
            self.places.append(place)

    def _follow_function(self, function: types.FunctionType) -> None:
        self._pending += [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            self._follow(functools.partial(_contents, cell))
        if str(function.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES:
            names = set(_names_in(function.__code__))
            if names & _READ_ANY_ATTRIBUTE and not _is_installed(
                function.__globals__.get("__name__")
            ):
                self._reads_any_attribute = True
            for name in names:
                self.names.add(name)
                self._follow(functools.partial(function.__globals__.get, name))

    def _follow_attributes(self, owner: Any, done: set[str]) -> None:
        classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        spaces: list[Any] = [vars(kind) for kind in classes if not _is_library(kind)]
        spaces.append(getattr(owner, "__dict__", {}))
        unspelt = self._unspelt(owner)
        attributes = {name for space in spaces for name in space} - done
        found = {name for name in attributes if name in self.names or name in unspelt}
        done |= found
        # Also where it is not: an instance may come to override an attribute of its class.
        for name, space in itertools.product(found, spaces):
            in_slot = isinstance(space.get(name), types.MemberDescriptorType)
            place = (
                functools.partial(getattr, owner, name, None)
                if in_slot
                else functools.partial(space.get, name)
            )
            self._follow(place)
            self.checks.append(_same_object(place))


def _same_object(place: Place) -> Check:
    before = place()
    return lambda: place() is before


def _same_items(items: Collection[Any]) -> Check:
    before = list(items)
    return lambda: len(items) == len(before) and all(map(operator.is_, items, before))


def _is_numpy_generator(item: Any) -> bool:
    # The first test spares a program that draws nothing the import of `numpy.random`.
    return "numpy.random" in sys.modules and isinstance(
        item, (np.random.Generator, np.random.RandomState)
    )


def _is_library(item: Any) -> bool:
    name = item.__name__ if isinstance(item, types.ModuleType) else item.__module__
    return str(name).partition(".")[0] in _LIBRARIES


def _is_installed(module: Any) -> bool:
    """Other people's code uses `getattr` all over, and their objects lead to thousands more."""
    path = str(getattr(sys.modules.get(module), "__file__", ""))
    return str(module).partition(".")[0] in _LIBRARIES or "-packages" in path


def _contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # The cell is still empty.
        return cell.cell_contents
    return None


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for part in code.co_consts:
        if isinstance(part, types.CodeType):
            yield from _names_in(part)
