"""Finding the state that a function can reach by the names in its code."""

import collections
import functools
import math
import sys
import threading
import traceback
import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from tapelib.autodiff.user_state.names import names_in
from tapelib.autodiff.user_state.visits import visited
from tapelib.core.operands import NUMERIC, SCALARS
from tapelib.core.tensor import Tensor
from tapelib.core.variable import Variable
from tapelib.following.reachable import CACHE
from tapelib.following.state import places
from tapelib.following.state.places import SavedPlace
from tapelib.plumbing.weak import WeakValues

_LIBRARIES = sys.stdlib_module_names | {"numpy", "scipy", "tapelib"}
_STATELESS = SCALARS | {str, bytes, type(None), np.ufunc, range, slice, object}
_CALLED_UNNAMED = frozenset(
    f"__{name}__"
    for name in ("array", "call", "getattr", "getitem", "iter", "matmul", "mul", "next", "rmatmul")
)
_LONG = 500
_METHODS = (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod)

# Calls that find the same value in a place share one record of it.
_latest: WeakValues[Any, SavedPlace] = WeakValues()


class SearchOptions(NamedTuple):
    """What a search takes in."""

    # State that only the code itself can change: generators, and arrays that nobody else holds.
    own_state: bool = False
    # Lists that the code only appends to.
    logs: bool = False
    # Containers and arrays that it only assigns to, and lists that it adds to at all.
    tallies: bool = True
    # The code of a rule to leave out, if the function does no more than return it.
    rule: types.CodeType | None = None
    # The size of the largest array, and the number of objects, of which the nearest come first.
    most_bytes: float = math.inf
    most_objects: int = 1000
    # The length of the longest container.
    most_items: int = 20_000


class Reach:
    """The `places` behind closures, globals, defaults, containers and named attributes.

    Installed packages keep their state to themselves, except for that which the roots belong to.
    """

    def __init__(self, roots: Iterable[Any], options: SearchOptions) -> None:
        self.places: list[SavedPlace] = []
        self.variables: list[Variable] = []
        # The cached properties that have no value yet, each with its instance.
        self.unfilled: list[tuple[Any, str]] = []
        self.attributes = set(_CALLED_UNNAMED)
        self.stored: set[str] = set()
        self.files: set[str] = set()
        self._options, self._own_package = options, ""
        self._used: set[str] = set()
        self._paths: set[tuple[Any, str]] = set()
        self._seen: dict[Any, Any] = {}
        self._pending = collections.deque(roots)
        # The objects with attributes, each with the names that have been looked for in it.
        self._owners: list[tuple[Any, set[str]]] = []
        known = up_to_date = 0
        while self._pending:
            while self._pending:
                item = self._pending.popleft()
                if type(item) not in _STATELESS and id(item) not in self._seen:
                    if len(self._seen) - len(self.places) > options.most_objects:
                        return
                    self._seen[id(item)] = item
                    self._visit(item)
            # The earlier owners need another look only if there are new names.
            owners = self._owners[up_to_date if known == len(self.attributes) else 0 :]
            known, up_to_date = len(self.attributes), len(self._owners)
            for owner, done in owners:
                if names := self.attributes - done:
                    done |= names
                    self._follow_attributes(owner, names)

    def _is_foreign(self, module: Any) -> bool:
        package = package_of(module)
        if package in _LIBRARIES:
            return True
        self._own_package = self._own_package or package
        return package != self._own_package and _is_installed(package)

    def own_names(self) -> set[str]:
        """Those that the code binds, if it uses them for one thing: not `a.mask = b.mask`."""
        counts = collections.Counter(name for _, name in self._paths)
        return {name for name in self.stored if counts[name] == 1}

    def addresses(self) -> set[Any]:
        """Those of its places, and of the keys that the code names, or else all, in each dict."""
        found = {place.address for place in self.places}
        for place in self.places:
            if type(place) is places.DictContents:
                keys = place.value.keys() & self.attributes or place.value
                found.update((places.DictItem, id(place.owner), key) for key in keys)
        return found

    def shares_data_with(self, other: "Reach") -> bool:
        """Whether the two have something in common besides code, through which numbers can pass."""
        common = [item for address, item in self._seen.items() if address in other._seen]
        held = [item.value if isinstance(item, SavedPlace) else item for item in common]
        return any(not (callable(x) or isinstance(x, types.ModuleType)) for x in held)

    def _note(self, kind: type[SavedPlace], owner: Any, name: Any = None) -> Any:
        """Add a place, and return what it holds."""
        key = (kind, id(owner), name)
        if key not in self._seen:
            # A search that takes in logs is for calls that the user did not make.
            place = kind(owner, name) if self._options.logs else _record(kind, owner, name)
            self._seen[key] = place
            self.places.append(place)
        return self._seen[key].value

    def _follow(self, kind: type[SavedPlace], owner: Any, name: Any = None) -> None:
        value = self._note(kind, owner, name)
        is_rule = type(value) is types.FunctionType and value.__code__ is self._options.rule
        if not is_rule or name in self._used:
            self._pending.append(value)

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
            self._note(places.TensorState, item)
        elif isinstance(item, np.ndarray):
            self._follow_array(item)
        elif isinstance(item, (tuple, list, collections.deque, dict)):
            self._follow_container(item)
        elif isinstance(item, _METHODS):
            self._pending += [getattr(item, "__func__", None), getattr(item, "__self__", None)]
        elif isinstance(item, functools.partial):
            self._pending += [item.func, item.args, *item.keywords.values()]
        elif isinstance(item, property):
            self._pending.append(item.fget)
        elif isinstance(item, functools.cached_property):
            self._pending.append(item.func)
        elif isinstance(item, CACHE):
            self._pending.append(item.__wrapped__)
        elif places.is_generator(item):
            if self._options.own_state:
                self._note(places.GeneratorState, item)
        else:
            self._follow_instance(item, package_of(type(item).__module__))

    def _follow_container(self, items: Collection[Any]) -> None:
        kind = places.DictContents if isinstance(items, dict) else places.ListContents
        earlier = _latest.get((kind, id(items), None))
        # One that grows with each call, as a cache does, must not be copied for each.
        grows = earlier is not None and _LONG < len(earlier.value) < len(items)
        if not self._options.logs and (grows or len(items) > self._options.most_items):
            if isinstance(items, dict):
                self._owners.append((items, set()))
        elif isinstance(items, tuple):
            self._follow_all(items)
        else:
            held = self._note(kind, items)
            self._follow_all(held.values() if isinstance(items, dict) else held)

    def _follow_instance(self, item: Any, package: str) -> None:
        if package == "pandas" and hasattr(item, "to_numpy") and hasattr(item, "iloc"):
            if item.size * 8 <= self._options.most_bytes:
                self._note(places.PandasContents, item)
        elif package == "scipy" and ".sparse." in type(item).__module__:
            self._pending.append(getattr(item, "__dict__", None))
        elif type(item).__name__.endswith("Namespace") or not self._is_foreign(package):
            self._owners.append((item, set()))
        elif package == "tapelib":
            self._pending.append(getattr(item, "__dict__", {}).get("__wrapped__"))

    def _follow_array(self, array: Any) -> None:
        if not array.flags.writeable:
            self._pending.append(array.base)
        elif isinstance(array, np.memmap):
            return  # Its file may be of any size, and must never hold anything but the present.
        elif array.dtype == object:
            self._pending += array.ravel().tolist()
        elif array.dtype.kind in NUMERIC and array.nbytes <= self._options.most_bytes:
            self._note(places.ArrayContents, array)

    def _follow_function(self, function: types.FunctionType) -> None:
        if function.__closure__ and not self._options.own_state:
            self._seen.update((id(array), array) for array in _private_arrays(function))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if self._is_foreign(function.__globals__.get("__name__")):
            # Its own state is its own business, but it may hold a function of the user's.
            self._pending += filter(callable, [places.ClosureCell(cell).value for _, cell in cells])
            return
        code, options = function.__code__, self._options
        variables, attributes, stored, used, paths = names_in(
            code, options.logs, options.tallies, options.rule
        )
        self._used |= used
        self._paths |= paths
        self.files.add(code.co_filename)
        self.attributes |= attributes
        self.stored |= stored | attributes if "setattr" in variables else stored
        self._pending += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
        for name, cell in cells:
            if name in variables:
                self._follow(places.ClosureCell, cell, name)
        for name in variables.difference(function.__code__.co_freevars):
            if name in function.__globals__ or name in stored:
                self._follow(places.Binding, function.__globals__, name)

    def _follow_attributes(self, owner: Any, names: set[str]) -> None:
        if isinstance(owner, types.ModuleType) and self._is_foreign(owner.__name__):
            # np.random.normal and random.random are methods of a hidden generator.
            if owner.__name__.endswith("random"):
                found = [getattr(getattr(owner, name, None), "__self__", None) for name in names]
                self._pending += filter(places.is_generator, found)
            elif "random" in names and owner.__name__.endswith("numpy"):
                self._pending.append(owner.random)
            return
        if isinstance(owner, dict):
            for name in filter(owner.__contains__, names):
                self._follow(places.DictItem, owner, name)
            return
        if not isinstance(owner, type) and type(own := getattr(owner, "__dict__", None)) is dict:
            for name in (own.keys() & names) | (names & self.stored):
                self._follow(places.Binding, own, name)
        for kind in (owner if isinstance(owner, type) else type(owner)).__mro__:
            for name in () if self._is_foreign(kind.__module__) else names.intersection(vars(kind)):
                member = vars(kind)[name]
                if isinstance(member, types.MemberDescriptorType) and isinstance(owner, kind):
                    self._follow(places.InstanceSlot, owner, member)
                else:
                    self._follow(places.ClassAttribute, kind, name)
                is_cached = isinstance(member, functools.cached_property)
                if is_cached and isinstance(owner, kind) and name not in vars(owner):
                    self.unfilled.append((owner, name))
                    self.stored.add(name)
                    self._note(places.Binding, vars(owner), name)


def _record(kind: type[SavedPlace], owner: Any, name: Any) -> SavedPlace:
    address = (kind, id(owner), name)
    revisited = visited(address)
    earlier = revisited or _latest.get(address)
    if earlier is not None and earlier.is_unchanged():
        return earlier
    place = kind(owner, name)
    if earlier is not None:
        place.succeed(earlier)
    if revisited:
        # A call that is made again comes no later than the first time.
        place.number = revisited.number
    else:
        _latest[address] = place
    return place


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


def has_company(files: Collection[str]) -> bool:
    """Whether another thread is in the user's code, of which `files` are known to hold some."""
    stacks = sys._current_frames()
    stacks.pop(threading.get_ident(), None)
    return any(
        frame.f_code.co_filename in files or _is_users(frame.f_globals)
        for top in stacks.values()
        for frame, _ in traceback.walk_stack(top)
    )


def _is_users(module: dict[str, Any]) -> bool:
    is_installed = "-packages" in str(module.get("__file__", "-packages"))
    return not is_installed and package_of(module.get("__name__")) not in _LIBRARIES


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


@functools.cache
def _is_installed(package: str) -> bool:
    return "-packages" in str(getattr(sys.modules.get(package), "__path__", ""))
