"""Attributes and items in followed code.

Most objects are accessed as they are. One that has Python code to run for it, a plain array that
may have to be adopted, or one that a journal must hear of, is put into a stand-in first.
"""

import functools
import operator
import types
from typing import Any

import numpy as np

from tapelib.core.chain import ADOPTED, current
from tapelib.core.opaque import if_known, is_hidden, is_python_number
from tapelib.core.operands import NUMERIC, PYTHON_SCALARS, SCALARS, as_array, as_tensor, is_opaque
from tapelib.core.overrides import load
from tapelib.core.tensor import Tensor, wrap
from tapelib.following import seeding
from tapelib.following.calls import MISSING, is_followable, member, prepare
from tapelib.following.operands import ARITHMETIC, special, takes_tensor, unseen, update
from tapelib.following.stakes import is_at_stake, resolved, used
from tapelib.following.state.places import SavedPlace, is_generator
from tapelib.following.unsure import check_twin
from tapelib.numpy._dispatch.namespace import REPLACEMENTS
from tapelib.ops.aliasing.adoption import adopt, adoption_of, behind, can_adopt, root_of
from tapelib.ops.aliasing.rows import has_rows, stacked
from tapelib.ops.aliasing.views import read_only

# The types whose attributes, and whose items, need no help outside a trace.
BARE = SCALARS | {Tensor, types.ModuleType, str, list, dict, tuple}
INDEXED = frozenset({list, tuple, dict, str, Tensor})
_INTEGERS = {int, np.intp}
_BASIC = _INTEGERS | {slice, type(None), type(...)}
_PARTS_OF_ARRAYS = ("flat", "imag", "real")
_ACCESS = ("__getattribute__", "__getattr__", "__setattr__", "__delattr__")


# Attributes


def _runs_python(kind: type, name: str) -> bool:
    found = member(kind, name)
    return (
        kind is super
        or issubclass(kind, type)
        or isinstance(found, property)
        or is_followable(member(type(found), "__get__"))
        or any(is_followable(member(kind, hook)) for hook in _ACCESS)
    )


# A class that gets a property later merely has that run as it is.
_may_run_python: Any = functools.lru_cache(maxsize=4096)(_runs_python)


def owner(value: Any, name: str) -> Any:
    if current().journal is None and not _may_run_python(type(value), name):
        return value
    return value if type(value) is Tensor else _Owner(value)


def changed_owner(value: Any, name: str) -> Any:
    is_watched = type(value) is np.ndarray or (name == "state" and is_generator(value))
    return _Owner(value) if is_watched else owner(value, name)


def _descriptor(instance: Any, name: str) -> tuple[Any, Any]:
    """What the class has under this name, and the instance for which that is asked."""
    if issubclass(type(instance), super) and instance.__self_class__ is not None:
        bases = instance.__self_class__.__mro__
        later = bases[bases.index(instance.__thisclass__) + 1 :]
        return member(type(instance), name, later), instance.__self__
    return member(type(instance), name), instance


def get_attribute(instance: Any, name: str) -> Any:
    try:
        if method := special(instance, "__getattribute__"):
            return prepare(method, (instance, name), {})()
        return stored_attribute(instance, name)
    except AttributeError:
        if (method := member(type(instance), "__getattr__")) is MISSING:
            raise
    return prepare(method, (instance, name), {})()


def stored_attribute(instance: Any, name: str) -> Any:
    """`object.__getattribute__`, or that of the built-in class from which its own derives."""
    found, subject = _descriptor(instance, name)
    if type(found) is property and found.fget is not None and not isinstance(subject, type):
        return prepare(found.fget, (subject,), {})()
    journal = current().journal
    getter = member(type(found), "__get__")
    takes_precedence = hasattr(type(found), "__set__") or name not in _own_dict(instance)
    if type(getter) is types.FunctionType and takes_precedence:
        return prepare(getter, (found, subject, type(subject)), {})()
    if isinstance(instance, types.ModuleType) and found is MISSING and name not in vars(instance):
        return _supplied_by_module(instance, name)
    if journal is not None:
        journal.read_attribute(instance, name, found)
    return _built_in(type(instance), "__getattribute__")(instance, name)


def _supplied_by_module(module: types.ModuleType, name: str) -> Any:
    """What its `__getattr__` gives. A lazy import binds the name, which is no change of state."""
    if (journal := current().journal) is not None:
        journal.read_attribute(module, "__getattr__", None)
    try:
        if is_followable(supply := vars(module).get("__getattr__")):
            return prepare(supply, (name,), {})()
        return types.ModuleType.__getattribute__(module, name)
    finally:
        if journal is not None:
            journal.read_attribute(module, name, None)


def _own_dict(instance: Any) -> Any:
    return object.__getattribute__(instance, "__dict__") if type(instance).__dictoffset__ else ()


def _built_in(kind: type, name: str) -> Any:
    methods = (vars(base).get(name) for base in kind.__mro__)
    return next(x for x in methods if x is not None and not is_followable(x))


def set_attribute(instance: Any, name: str, *value: Any) -> None:
    """Without a value, it is deleted."""
    if method := special(instance, "__setattr__" if value else "__delattr__"):
        prepare(method, (instance, name, *value), {})()
    else:
        store_attribute(instance, name, *value)


def store_attribute(instance: Any, name: str, *value: Any) -> None:
    check_twin(instance)
    found = member(type(instance), name)
    if type(found) is property and (method := found.fset if value else found.fdel):
        prepare(method, (instance, *value), {})()
    elif method := special(found, "__set__" if value else "__delete__"):
        prepare(method, (found, instance, *value), {})()
    elif type(instance) is np.ndarray and name in _PARTS_OF_ARRAYS and value:
        setattr(_for_writing(instance, value), name, used(*value))
    else:
        if (journal := current().journal) is not None:
            journal.write_attribute(instance, name, found)
        store = _built_in(type(instance), "__setattr__" if value else "__delattr__")
        if name == "state" and is_generator(instance):
            seeding.reset(instance, functools.partial(store, instance, name, *value))
        else:
            store(instance, name, *value)


def _held(stand_in: Any) -> Any:
    return object.__getattribute__(stand_in, "value")


class _Owner:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        object.__setattr__(self, "value", value)

    __getattribute__ = unseen(lambda self, name: get_attribute(_held(self), name))
    __setattr__ = unseen(lambda self, name, value: set_attribute(_held(self), name, value))
    __delattr__ = unseen(lambda self, name: set_attribute(_held(self), name))


# Items


def container(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray and current().interceptor is None:
        return _Container(value) if ADOPTED and adoption_of(value) else value
    is_ready = kind in INDEXED and current().journal is None
    return value if is_ready and current().interceptor is None else _Container(value)


def changed_container(value: Any) -> Any:
    if current().journal is not None or current().interceptor is not None:
        return _Container(value)
    return _Target(value) if type(value) is np.ndarray else container(value)


def get_item(value: Any, index: Any) -> Any:
    for original, replacement in REPLACEMENTS if type(value) is not np.ndarray else ():
        if value is original:
            index = used(index)
            return (replacement if is_at_stake(index) else original)[index]
    if type(value) is _Row:
        return value[index]
    if method := special(value, "__getitem__"):
        return prepare(method, (value, index), {})()
    index = used(index)
    if (journal := current().journal) is not None:
        journal.read_item(value, index)
    if current().interceptor is not None and _is_numbers(value):
        if _leaves_length_open(index):
            return load("graph.open_arrays.indexing").read(value, index)
        index = tuple(map(_known_mask, index)) if type(index) is tuple else _known_mask(index)
    if isinstance(value, dict) and (method := special(value, "__missing__")) and index not in value:
        return prepare(method, (value, index), {})()
    if (
        type(value) in (list, tuple)
        and _is_open_place(index)
        and (table := table_of(value)) is not None
    ):
        item = table[index]
        return (
            wrap(item._value.as_python_number(), item._key) if all(map(_is_weak, value)) else item
        )
    if type(value) is np.ndarray and _gives_view(value, index):
        return value[index]
    if isinstance(value, (np.ndarray, np.flatiter)):
        value = resolved(value)
        parts = index if type(index) is tuple else (index,)
        if type(value) is np.ndarray and value.dtype.kind in NUMERIC and any(map(is_opaque, parts)):
            value = for_open_index(value, parts)
    return value[index]


def _is_numbers(value: Any) -> bool:
    return type(value) is Tensor or (type(value) is np.ndarray and value.dtype.kind in NUMERIC)


def is_open_array(value: Any) -> bool:
    """Whether its length is another in each call or example."""
    return hasattr(type(value), "open_length")


def _leaves_length_open(index: Any) -> bool:
    first, *others = parts = (index if type(index) is tuple else (index,)) or [None]
    if type(first) is Tensor and first.dtype == bool and _is_undecided(first):
        return all(
            x is ... or type(x) is int or (type(x) is slice and not is_at_stake(x)) for x in others
        )
    return any(
        _is_open_place(x.start) or _is_open_place(x.stop) if type(x) is slice else is_open_array(x)
        for x in parts
    )


def _is_undecided(tensor: Tensor) -> bool:
    return is_hidden(value := tensor._read()._value) and value.owner is not None


def _is_open_place(index: Any) -> bool:
    """Whether it is one integer, which is another in each call or example."""
    return (
        type(index) is Tensor
        and not index.ndim
        and index.dtype.kind in "iu"
        and _is_undecided(index)
    )


def _is_weak(number: Any) -> bool:
    return type(number) in PYTHON_SCALARS or is_python_number(getattr(number, "_value", None))


def table_of(items: Any) -> Tensor | None:
    """A list of numbers of one kind, as an array."""
    if not items or not all(
        type(x) in SCALARS or (type(x) is Tensor and not x.ndim) for x in items
    ):
        return None
    if len({getattr(x, "dtype", None) or np.asarray(x).dtype for x in items}) > 1:
        return None
    table = stacked(items) if has_rows(items) else as_array(items)
    return as_tensor(table) if table.dtype.kind in NUMERIC else None


def for_open_index(array: Any, parts: tuple[Any, ...]) -> Any:
    """A row is a view. That of an array which the function has not made itself takes no writes."""
    if len(parts) >= array.ndim and not any(
        type(part) in (slice, type(...), type(None)) for part in parts
    ):
        return as_tensor(array)
    journal = current().journal
    is_own = journal is not None and not any(
        x.is_outside(y) for x in [journal.root()] for y in (array, root_of(array))
    )
    return adopt(array) if is_own and can_adopt(array) else read_only(as_tensor(array))


class _Row:
    """`array[place]`, of which only a part is wanted. That part costs less than the row."""

    def __init__(self, array: Any, place: tuple[Any, ...]) -> None:
        self.array, self.place = array, place

    def _whole(self, index: Any) -> tuple[Any, Any]:
        parts = index if type(index) is tuple else (index,)
        if all(type(part) in _BASIC or _is_open_place(part) for part in parts):
            return self.array, (*self.place, *parts)
        return get_item(self.array, self.place), index

    def __getitem__(self, index: Any) -> Any:
        return get_item(*self._whole(index))

    def __setitem__(self, index: Any, item: Any) -> None:
        set_item(*self._whole(index), item)


class rows:
    """Stands for `a` in `a[i][j]`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @unseen
    def __getitem__(self, index: Any) -> Any:
        value, parts = self.value, index if type(index) is tuple else (index,)
        is_array = type(value) in (np.ndarray, Tensor) and len(parts) < value.ndim
        if (
            is_array
            and any(map(_is_open_place, parts))
            and all(type(x) in _INTEGERS or _is_open_place(x) for x in parts)
        ):
            return _Row(value, parts)
        return container(value)[index]


def _gives_view(array: Any, index: Any) -> bool:
    """A view of an adopted array stays a plain one, which may outlast the adoption."""
    parts = index if type(index) is tuple else (index,)
    if not _BASIC.issuperset(map(type, parts)) or is_at_stake(index):
        return False
    return len(parts) < array.ndim or not _INTEGERS.issuperset(map(type, parts))


def _known_mask(part: Any) -> Any:
    """The length of what a mask selects has to be known, as it can be for one that was drawn."""
    is_mask = type(part) is Tensor and part.dtype.kind == "b" and is_hidden(part._value)
    return wrap(if_known(part._read()._value)) if is_mask else part


def set_item(value: Any, index: Any, *item: Any) -> None:
    """Without an item, the one that is there is deleted."""
    check_twin(value)
    if (
        item
        and current().interceptor is not None
        and _is_numbers(value)
        and _is_open_write(index := used(index), *item)
    ):
        load("graph.open_arrays.indexing").write(value, index, *item)
    elif type(value) is np.ndarray and item and value.dtype != object:
        _for_writing(value, (item, index))[used(index)] = used(*item)
    elif type(value) is _Row and item:
        value[index] = item[0]
    elif type(value) is np.flatiter and item:
        _for_writing(value.base, item).flat[used(index)] = used(*item)
    elif method := special(value, "__setitem__" if item else "__delitem__"):
        prepare(method, (value, index, *item), {})()
    else:
        if (journal := current().journal) is not None:
            if not item:
                # It raises unless there is one.
                journal.read_item(value, index)
            journal.write_item(value, index, is_deletion=not item)
        if isinstance(value, (list, dict)):
            item = (list(used(*item)),) if type(index) is slice and item else item
        else:
            item = used(item)
        (operator.setitem if item else operator.delitem)(value, used(index), *item)


def _is_open_write(index: Any, item: Any) -> bool:
    # One number can go to all that a mask selects without more ado.
    is_mask = (
        type(first := index[0] if type(index) is tuple and index else index) is Tensor
        and first.dtype == bool
    )
    return is_open_array(item) or (
        _leaves_length_open(index) and not (is_mask and np.size(item) == 1)
    )


def _for_writing(array: Any, written: Any) -> Any:
    if (tensor := behind(array) if ADOPTED else array) is array and takes_tensor(array, written):
        return adopt(array)
    return tensor


class _Container:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    __getitem__ = unseen(lambda self, index: get_item(self.value, index))
    __setitem__ = unseen(lambda self, index, item: set_item(self.value, index, item))
    __delitem__ = unseen(lambda self, index: set_item(self.value, index))


class _Target(_Container):
    """A plain array outside a trace, with the commonest write made quick."""

    __slots__ = ()

    def __setitem__(self, index: Any, item: Any) -> None:
        try:
            if type(item) in SCALARS and type(index) is int and not ADOPTED:
                self.value[index] = item
            else:
                _set_item(self.value, index, item)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise


_set_item = unseen(set_item)


# Augmented assignments to either


class updating(_Owner):
    """Stands for `x` in `x.a += y` and `x[i] += y`."""

    __slots__ = ()

    @unseen
    def __getattribute__(self, name: str) -> Any:
        instance = _held(self)
        if current().journal is None:
            return _Updated(getattr(owner(instance, name), name))
        is_stored = not _runs_python(type(instance), name) or type(instance) is type
        place = current().journal.place_for_attribute(instance, name) if is_stored else None
        return _counter(place) or _Updated(get_attribute(instance, name))

    @unseen
    def __getitem__(self, index: Any) -> Any:
        value = _held(self)
        if current().journal is None:
            return _Updated(container(value)[index])
        place = (
            None
            if special(value, "__getitem__")
            else current().journal.place_for_item(value, index)
        )
        return _counter(place) or _Updated(get_item(value, index))

    __setitem__ = unseen(lambda self, index, item: set_item(_held(self), index, item))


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
