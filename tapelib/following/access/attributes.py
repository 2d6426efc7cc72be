"""Reading, setting and deleting attributes."""

import functools
import types
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.operands import SCALARS
from tapelib.core.tensor import Tensor
from tapelib.following import seeding
from tapelib.following.access.items import for_writing
from tapelib.following.calls import MISSING, is_followable, member, prepare
from tapelib.following.operands import special, unseen
from tapelib.following.stakes import used
from tapelib.following.state.places import is_generator
from tapelib.following.twins import check_twin

# The types whose attributes need no help outside a trace.
BARE = SCALARS | {Tensor, types.ModuleType, str, list, dict, tuple}
_PARTS_OF_ARRAYS = ("flat", "imag", "real")
_ACCESS = ("__getattribute__", "__getattr__", "__setattr__", "__delattr__")


def runs_python(kind: type, name: str) -> bool:
    found = member(kind, name)
    return (
        kind is super
        or issubclass(kind, type)
        or isinstance(found, property)
        or is_followable(member(type(found), "__get__"))
        or any(is_followable(member(kind, hook)) for hook in _ACCESS)
    )


# A class that gets a property later merely has that run as it is.
_may_run_python: Any = functools.lru_cache(maxsize=4096)(runs_python)


def owner(value: Any, name: str) -> Any:
    if current().journal is None and not _may_run_python(type(value), name):
        return value
    return value if type(value) is Tensor else Owner(value)


def changed_owner(value: Any, name: str) -> Any:
    is_watched = type(value) is np.ndarray or (name == "state" and is_generator(value))
    return Owner(value) if is_watched else owner(value, name)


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
        setattr(for_writing(instance, value), name, used(*value))
    else:
        if (journal := current().journal) is not None:
            journal.write_attribute(instance, name, found)
        store = _built_in(type(instance), "__setattr__" if value else "__delattr__")
        if name == "state" and is_generator(instance):
            seeding.reset(instance, functools.partial(store, instance, name, *value))
        else:
            store(instance, name, *value)


def held(stand_in: Any) -> Any:
    return object.__getattribute__(stand_in, "value")


class Owner:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        object.__setattr__(self, "value", value)

    __getattribute__ = unseen(lambda self, name: get_attribute(held(self), name))
    __setattr__ = unseen(lambda self, name, value: set_attribute(held(self), name, value))
    __delattr__ = unseen(lambda self, name: set_attribute(held(self), name))
