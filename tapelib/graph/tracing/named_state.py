"""Finding what a function names. Python computes `2 * a` or `model.rate` without telling anyone."""

import collections
import dis
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.autodiff.user_state.reach import package_of
from tapelib.core.operands import NUMERIC
from tapelib.core.tensor import Tensor
from tapelib.following.state.places import ClosureCell, PandasContents, is_generator
from tapelib.plumbing.wrappers import Wrapper

# A search of everything that a function can reach might never end. The nearest things come first.
_MOST_OBJECTS = 20_000
_LIBRARIES = sys.stdlib_module_names.union(
    ("matplotlib", "numpy", "pandas", "scipy", "tapelib"), ("_pytest", "hypothesis", "pytest")
)
_OPERATORS = ("add", "sub", "mul", "matmul", "truediv", "pow")
_CALLED_UNNAMED = frozenset(
    f"__{name}__"
    for name in (
        *("array", "call", "contains", "getattr", "getitem", "iter", "len", "wrapped"),
        *_OPERATORS,
        *(f"r{name}" for name in _OPERATORS),
    )
)
# Code that has one of the first names reads attributes by text, and one of the second reads all.
_READ_BY_TEXT = frozenset({"attrgetter", "getattr", "hasattr"})
_READ_ALL = frozenset({"__dict__", "asdict", "astuple", "dir", "fields", "replace", "vars"})
_WRAPPERS = (collections.ChainMap, collections.UserDict, collections.UserList)
_BARE = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, np.ufunc)

# Gives what is now in some place: a closure's cell, a global, an attribute or an item.
Lookup = Callable[[], Any]
# Says whether an object still holds what it did.
Check = Callable[[], bool]


class NamedState:
    """What closures, defaults and globals hold, and the attributes that any of the code names."""

    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self.arrays: list[NDArray[Any]] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        # Those that hold an array, a tensor or a container.
        self.places: list[Lookup] = []
        # For the attributes, the containers and the pandas objects, each by what it looks at.
        self._checks: dict[Any, Check] = {}
        # Those of the checks that are for an attribute which is None.
        self._unset: set[Any] = set()
        self.names = set(_CALLED_UNNAMED)
        # The names in the user's own code, and the text in that and in what it reaches.
        self._own_names: set[str] = set()
        self._texts: set[str] = set()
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

    def checks_after_run(self) -> list[Check]:
        """What the function has changed itself is a side effect, such as a count of its calls, and
        is not checked. But what it has only now created, such as a layer's weights, is.
        """
        held = [check for check in self._checks.values() if check()]
        if len(held) < len(self._checks):
            now = NamedState(*self._roots)._checks
            held += [now[key] for key in now if key not in self._checks or key in self._unset]
        return held

    def _visit(self, item: Any, owners: list[tuple[Any, set[str]]]) -> None:
        if type(item) is str and item:
            self._texts.add(item)
        if isinstance(item, _BARE) or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, np.ndarray):
            self.arrays += [item] * (item.dtype.kind in NUMERIC)
        elif isinstance(item, Tensor):
            self.tensors.append(item)
        elif is_generator(item):
            self.generators.append(item)
        elif len(self._seen) - len(self.arrays) - len(self.tensors) > _MOST_OBJECTS:
            return
        elif isinstance(item, types.FunctionType):
            self._follow_function(item)
        elif isinstance(item, (tuple, list, collections.deque)):
            self._pending += item
            if not isinstance(item, tuple):
                self._checks[id(item)] = _same_items(item)
        elif isinstance(item, dict):
            self._pending += item.values()
            self._texts.update(key for key in item if type(key) is str and key)
            self._checks[id(item)] = _same_items(item)
            self._checks[id(item), "values"] = _same_items(item.values())
        elif isinstance(item, set):
            self._checks[id(item)] = functools.partial(operator.eq, item, item.copy())
        elif type(item).__module__.startswith("pandas") and hasattr(type(item), "equals"):
            self._checks[id(item)] = PandasContents(item).is_unchanged
        elif isinstance(item, operator.attrgetter):
            self._own_names.add("attrgetter")
            self._pending += ".".join(item.__reduce__()[1]).split(".")
        elif isinstance(item, (types.MethodType, staticmethod, classmethod)):
            self._pending += [item.__func__, getattr(item, "__self__", None)]
        elif isinstance(item, Wrapper):
            self._pending.append(item.func)
        elif isinstance(item, (property, functools.cached_property, functools.partial)):
            self._pending += [
                getattr(item, part, None) for part in ("fget", "func", "args", "keywords")
            ]
        elif not (isinstance(item, (type, types.ModuleType)) and _is_library(item)):
            owners.append((item, set()))

    def _unspelt(self, owner: Any, attributes: set[str]) -> set[str]:
        """Those attributes of an instance that may be read although the user's code lacks them."""
        stored = {*getattr(owner, "__dict__", ()), *getattr(type(owner), "__slots__", ())}
        if type(owner).__module__.startswith("scipy.sparse.") or isinstance(owner, _WRAPPERS):
            return stored
        if self._own_names.isdisjoint(_READ_ALL | _READ_BY_TEXT) or not _is_own_instance(owner):
            return set()
        if self._own_names & _READ_ALL:
            return stored
        # A part of the name is enough, for getattr(self, f"layer{number}").
        texts = tuple(self._texts)
        return {name for name in attributes if name.startswith(texts) or name.endswith(texts)}

    def _follow(self, place: Lookup) -> None:
        item = place()
        self._pending.append(item)
        if isinstance(item, (np.ndarray, Tensor, tuple, list, dict)):
            self.places.append(place)

    def _follow_function(self, function: types.FunctionType) -> None:
        self._pending += [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            self._follow(ClosureCell(cell).read)
        if package_of(function.__globals__.get("__name__")) not in _LIBRARIES:
            codes = list(_parts_of(function.__code__))
            names = {name for code in codes for name in code.co_names}
            self.names |= names
            for name in names:
                self._follow(functools.partial(function.__globals__.get, name))
            if not _is_installed(function.__globals__.get("__name__")):
                self._own_names |= names
                self._pending += [
                    x for code in codes for x in code.co_consts if type(x) in (str, tuple)
                ]
                if any(dis.opmap["MATCH_CLASS"] in code.co_code[::2] for code in codes):
                    self._own_names |= _READ_ALL

    def _follow_attributes(self, owner: Any, done: set[str]) -> None:
        classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        spaces: list[Any] = [vars(kind) for kind in classes if not _is_library(kind)]
        spaces.append(stored := getattr(owner, "__dict__", {}))
        if self._own_names & (_READ_ALL | _READ_BY_TEXT) and _is_own_instance(owner):
            # The code may ask whether an attribute is there.
            self._checks[id(owner), len(stored)] = _same_length(stored)
        attributes = {name for space in spaces for name in space if type(name) is str} - done
        found = attributes & self.names | attributes & self._unspelt(owner, attributes)
        done |= found
        # Also where it is not: an instance may come to override an attribute of its class.
        for name, (depth, space) in itertools.product(found, enumerate(spaces)):
            in_slot = isinstance(space.get(name), types.MemberDescriptorType)
            place = (
                functools.partial(getattr, owner, name, None)
                if in_slot
                else functools.partial(space.get, name)
            )
            self._follow(place)
            self._checks[key := (id(owner), name, depth)] = _same_object(place)
            if place() is None:
                self._unset.add(key)


def _same_object(place: Lookup) -> Check:
    before = place()
    return lambda: place() is before


def _same_length(items: Collection[Any]) -> Check:
    before = len(items)
    return lambda: len(items) == before


def _same_items(items: Collection[Any]) -> Check:
    before = list(items)
    return lambda: len(items) == len(before) and all(map(operator.is_, items, before))


def _is_library(item: Any) -> bool:
    name = item.__name__ if isinstance(item, types.ModuleType) else item.__module__
    return package_of(name) in _LIBRARIES


def _is_installed(module: Any) -> bool:
    """Other people's code uses `getattr` all over, and their objects lead to thousands more."""
    path = str(getattr(sys.modules.get(module), "__file__", ""))
    return package_of(module) in _LIBRARIES or "-packages" in path


def _is_own_instance(item: Any) -> bool:
    return type(item).__name__.endswith("Namespace") or not (
        isinstance(item, type) or _is_installed(type(item).__module__)
    )


def _parts_of(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for part in code.co_consts:
        if isinstance(part, types.CodeType):
            yield from _parts_of(part)
