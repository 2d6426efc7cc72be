"""Finding the state that a function can reach by the names in its code."""

import collections
import dis
import functools
import itertools
import math
import random
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from tapelib.autodiff import places
from tapelib.autodiff.places import Place
from tapelib.core.operands import NUMERIC, SCALARS
from tapelib.core.tensor import Tensor
from tapelib.core.variable import Variable
from tapelib.weak import WeakValues

_LIBRARIES = sys.stdlib_module_names | {"numpy", "scipy", "tapelib"}
_STATELESS = SCALARS | {str, bytes, type(None), np.ufunc, range, slice, object}
_CALLED_UNNAMED = frozenset(
    f"__{name}__"
    for name in ("array", "call", "getattr", "getitem", "iter", "matmul", "mul", "next", "rmatmul")
)
# A constant that is text may be for getattr.
_NAMING = frozenset({*dis.hasname, *dis.hasconst})
_METHODS = (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod)

# Calls that find the same value in a place share one record of it.
_latest: WeakValues[Any, Place] = WeakValues()


class _Names(NamedTuple):
    variables: frozenset[str]
    attributes: frozenset[str]
    # Those of both kinds that it binds.
    stored: frozenset[str]


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType, with_logs: bool) -> _Names:
    """The names that code uses. A log is a list that it only appends to."""
    variables: set[str] = set()
    attributes: set[str] = set()
    stored: set[str] = set()
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for this, following in itertools.pairwise(instructions):
        if following.opcode in dis.hasname and following.argval == "append" and not with_logs:
            continue
        if this.opname.startswith(("STORE_", "DELETE_")) and "FAST" not in this.opname:
            stored.add(this.argval)
        if this.opname.endswith(("_GLOBAL", "DEREF")):
            variables.add(this.argval)
        elif this.opcode in _NAMING and type(this.argval) is str:
            attributes.add(this.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            found = _names_in(inner, with_logs)
            variables |= found.variables
            attributes |= found.attributes
            stored |= found.stored
    return _Names(frozenset(variables), frozenset(attributes), frozenset(stored))


class Scope(NamedTuple):
    """What a search takes in."""

    # State that only the code itself can change: generators, and arrays that nobody else holds.
    own_state: bool = False
    # Lists that the code only appends to.
    logs: bool = False
    # The size of the largest array, and the number of objects, of which the nearest come first.
    most_bytes: float = math.inf
    most_objects: int = 20_000


class Reach:
    """The `places` behind closures, globals, defaults, containers and named attributes.

    Installed packages keep their state to themselves, except for that which the roots belong to.
    """

    def __init__(self, roots: Iterable[Any], scope: Scope) -> None:
        self.places: list[Place] = []
        self.variables: list[Variable] = []
        self.attributes = set(_CALLED_UNNAMED)
        self.stored: set[str] = set()
        self._scope, self._own_package = scope, ""
        self._seen: dict[Any, Any] = {}
        self._pending = collections.deque(roots)
        # The objects with attributes, each with the names that have been looked for in it.
        self._owners: list[tuple[Any, set[str]]] = []
        while self._pending:
            while self._pending:
                item = self._pending.popleft()
                if type(item) not in _STATELESS and id(item) not in self._seen:
                    if len(self._seen) - len(self.places) > scope.most_objects:
                        return
                    self._seen[id(item)] = item
                    self._visit(item)
            for owner, done in self._owners:
                if names := self.attributes - done:
                    done |= names
                    self._follow_attributes(owner, names)

    def _is_foreign(self, module: Any) -> bool:
        package = _package_of(module)
        if package in _LIBRARIES:
            return True
        self._own_package = self._own_package or package
        return package != self._own_package and _is_installed(package)

    def shares_data_with(self, other: "Reach") -> bool:
        """Whether the two have something in common besides code, through which numbers can pass."""
        common = [item for address, item in self._seen.items() if address in other._seen]
        held = [item.value if isinstance(item, Place) else item for item in common]
        return any(not (callable(x) or isinstance(x, types.ModuleType)) for x in held)

    def _note(self, kind: type[Place], owner: Any, name: Any = None) -> Any:
        """Add a place, and return what it holds."""
        key = (kind, id(owner), name)
        if key not in self._seen:
            place = _latest.get(key)
            if place is None or not place.is_unchanged():
                place = _latest[key] = kind(owner, name)
            self._seen[key] = place
            self.places.append(place)
        return self._seen[key].value

    def _follow(self, kind: type[Place], owner: Any, name: Any = None) -> None:
        self._pending.append(self._note(kind, owner, name))

    def _follow_all(self, items: Collection[Any]) -> None:
        # Looking at the set of types first keeps a long list of numbers at C speed.
        if not _STATELESS.issuperset(map(type, items)):
            self._pending += items

    def _visit(self, item: Any) -> None:
        if isinstance(item, types.FunctionType):
            self._follow_function(item)
        elif isinstance(item, (type, types.ModuleType)):
            self._owners.append((item, set()))
        elif isinstance(item, Variable):
            self.variables.append(item)
        elif type(item) is Tensor:
            self._note(places.Version, item)
        elif isinstance(item, np.ndarray):
            self._follow_array(item)
        elif isinstance(item, (tuple, list, collections.deque)):
            if not isinstance(item, tuple):
                self._note(places.Items, item)
            self._follow_all(item)
        elif isinstance(item, dict):
            self._follow_all(self._note(places.Entries, item).values())
        elif isinstance(item, _METHODS):
            self._pending += [getattr(item, "__func__", None), getattr(item, "__self__", None)]
        elif isinstance(item, functools.partial):
            self._pending += [item.func, item.args, *item.keywords.values()]
        elif isinstance(item, property):
            self._pending.append(item.fget)
        elif _is_generator(item):
            if self._scope.own_state:
                self._note(places.Draws, item)
        else:
            self._follow_instance(item, _package_of(type(item).__module__))

    def _follow_instance(self, item: Any, package: str) -> None:
        if package == "pandas" and hasattr(item, "to_numpy") and hasattr(item, "iloc"):
            if item.size * 8 <= self._scope.most_bytes:
                self._note(places.Frame, item)
        elif package == "scipy" and ".sparse." in type(item).__module__:
            self._pending.append(getattr(item, "__dict__", None))
        elif type(item).__name__.endswith("Namespace") or not self._is_foreign(package):
            self._owners.append((item, set()))
        elif package == "tapelib":
            self._pending.append(getattr(item, "__dict__", {}).get("__wrapped__"))

    def _follow_array(self, array: Any) -> None:
        if not array.flags.writeable:
            self._pending.append(array.base)
        elif array.dtype == object:
            self._pending += array.ravel().tolist()
        elif array.dtype.kind in NUMERIC and array.nbytes <= self._scope.most_bytes:
            self._note(places.Elements, array)

    def _follow_function(self, function: types.FunctionType) -> None:
        if function.__closure__ and not self._scope.own_state:
            self._seen.update((id(array), array) for array in _private_arrays(function))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if self._is_foreign(function.__globals__.get("__name__")):
            # Its own state is its own business, but it may hold a function of the user's.
            self._pending += filter(callable, [places.Cell(cell).value for _, cell in cells])
            return
        variables, attributes, stored = _names_in(function.__code__, self._scope.logs)
        self.attributes |= attributes
        self.stored |= stored | attributes if "setattr" in variables else stored
        self._pending += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
        for name, cell in cells:
            if name in variables:
                self._follow(places.Cell, cell, name)
        for name in variables.difference(function.__code__.co_freevars):
            if name in function.__globals__ or name in stored:
                self._follow(places.Entry, function.__globals__, name)

    def _follow_attributes(self, owner: Any, names: set[str]) -> None:
        if isinstance(owner, types.ModuleType) and self._is_foreign(owner.__name__):
            # np.random.normal and random.random are methods of a hidden generator.
            if owner.__name__.endswith("random"):
                found = [getattr(getattr(owner, name, None), "__self__", None) for name in names]
                self._pending += filter(_is_generator, found)
            elif "random" in names and owner.__name__.endswith("numpy"):
                self._pending.append(owner.random)
            return
        if not isinstance(owner, type) and type(own := getattr(owner, "__dict__", None)) is dict:
            for name in names.intersection(own) | (names & self.stored):
                self._follow(places.Entry, own, name)
        for kind in (owner if isinstance(owner, type) else type(owner)).__mro__:
            for name in () if self._is_foreign(kind.__module__) else names.intersection(vars(kind)):
                member = vars(kind)[name]
                if isinstance(member, types.MemberDescriptorType) and isinstance(owner, kind):
                    self._follow(places.Slot, owner, member)
                else:
                    self._follow(places.ClassAttribute, kind, name)


def _references(function: Any, number: int) -> tuple[int, int]:
    """To one of the cells of a closure, and to the array in it if that owns its memory."""
    cell = function.__closure__[number]
    try:
        is_own_array = type(cell.cell_contents) is np.ndarray and cell.cell_contents.base is None
    except ValueError:
        is_own_array = False
    return sys.getrefcount(cell), sys.getrefcount(cell.cell_contents) if is_own_array else 0


def _closure_over_an_array() -> Any:
    array = np.zeros(1)
    return lambda: array


# Measured, since what the interpreter itself adds to a count depends on its version.
_UNSHARED = _references(_closure_over_an_array(), 0)


def _private_arrays(function: Any) -> list[Any]:
    """Those that only this closure holds, as a rule does what its function saved for it."""
    count = len(function.__closure__ or ())
    numbers = [n for n in range(count) if _references(function, n) == _UNSHARED]
    return [function.__closure__[number].cell_contents for number in numbers]


def _package_of(module: Any) -> str:
    return str(module).partition(".")[0]


@functools.cache
def _is_installed(package: str) -> bool:
    return "-packages" in str(getattr(sys.modules.get(package), "__path__", ""))


def _is_generator(item: Any) -> bool:
    # The test of `sys.modules` spares a program that draws nothing the import of `numpy.random`.
    return type(item) is random.Random or (
        "numpy.random" in sys.modules
        and isinstance(item, (np.random.Generator, np.random.RandomState))
    )
