"""The built-in functions that call a special method, which is followed as under an operator."""

import collections
import operator
import types
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.opaque import NeedsPython, refuse_traced_text
from tapelib.core.tensor import Tensor
from tapelib.following import operands
from tapelib.following.access.attributes import set_attribute, store_attribute, stored_attribute
from tapelib.following.access.items import INDEXED, get_item, is_open_array, set_item
from tapelib.following.calls import construction, prepare
from tapelib.following.copies import Origin, origin_of
from tapelib.following.iteration import iterated
from tapelib.following.operands import special
from tapelib.following.stakes import used
from tapelib.following.tables import (
    METHOD_PREPARERS,
    PREPARERS,
    Arguments,
    Keywords,
    Prepared,
    version_of,
)
from tapelib.following.twins import check_twin
from tapelib.following.versions import draws
from tapelib.plumbing.frames import calling_frame

_SPECIAL = {
    function: f"__{function.__name__}__"
    for function in (abs, bool, complex, divmod, float, format, int, len, next, repr, round, str)
} | {operator.index: "__index__"}


@version_of(*_SPECIAL, table=PREPARERS)
def _by_special_method(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if not args or (type(args[0]) in operands.DIRECT and function is not len):
        return None
    is_regular = not kwargs and len(args) == (2 if function in (divmod, format) else 1)
    if is_regular and (method := special(args[0], _SPECIAL[function])):
        return prepare(method, args, {})
    if function is len and is_regular and is_open_array(args[0]):
        return lambda: args[0].open_length
    if function is len:
        refuse_traced_text(args[0] if type(args[0]) is str else None, or_batched=True)
        if (journal := current().journal) is not None:
            journal.measure(args[0])
        return partial(len, *args, **kwargs)
    return None


def _by_name(implementation: Any, count: int, *names: str) -> Any:
    def preparer(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
        return partial(implementation, *names, *args) if len(args) == count and not kwargs else None

    return preparer


for _name in (*operands.ARITHMETIC, *operands.MIRRORED):
    PREPARERS[getattr(operator, f"__{_name}__")] = _by_name(operands.binary, 2, _name)
for _name in operands.ARITHMETIC:
    PREPARERS[getattr(operator, f"__i{_name}__")] = _by_name(operands.update, 2, _name)
for _name in operands.UNARY:
    PREPARERS[getattr(operator, f"__{_name}__")] = _by_name(operands.unary, 1, _name)
PREPARERS[pow] = PREPARERS[operator.pow]
PREPARERS[operator.mod] = _by_name(operands.remainder, 2)
PREPARERS[operator.getitem] = _by_name(get_item, 2)
PREPARERS[operator.setitem] = _by_name(set_item, 3)
PREPARERS[setattr] = _by_name(set_attribute, 3)
PREPARERS[delattr] = _by_name(set_attribute, 2)

_OF_ANY_OBJECT = {
    "__delattr__": store_attribute,
    "__getattribute__": stored_attribute,
    "__setattr__": store_attribute,
}


@version_of(object, table=METHOD_PREPARERS)
def _of_any_object(method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """Such as `super().__setattr__(name, value)`, and `super().__init__()`, which reads nothing."""
    name, is_slot = getattr(method, "__name__", ""), type(method) is types.MethodWrapperType
    if name == "rvs":
        return draws.sample(method, args, kwargs)
    if is_slot and name in _OF_ANY_OBJECT and not isinstance(method.__self__, (type, Tensor)):
        return partial(_OF_ANY_OBJECT[name], method.__self__, *args)
    if is_slot and name == "__call__" and isinstance(method.__self__, type):
        return construction(method.__self__, args, kwargs)
    is_idle = name == "__new__" or (is_slot and name == "__init__" and not args)
    return partial(method, *args, **kwargs) if is_idle else None


_STORING = (
    *(callable, issubclass, locals, slice, super, types.MethodType, types.SimpleNamespace),
    *(classmethod, partial, property, staticmethod),
)


@version_of(*_STORING, table=PREPARERS)
def _as_given(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    """These look into no argument, so an adopted array stays the ndarray that it is."""
    return partial(function, *args, **kwargs)


@version_of(str, table=METHOD_PREPARERS)
def _of_text(method: Any, args: Arguments, kwargs: Keywords) -> None:
    if method.__name__ in ("count", "endswith", "find", "index", "startswith"):
        refuse_traced_text(method.__self__, or_batched=True)


@version_of(id, table=PREPARERS)
def _id(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    journal = current().journal
    is_stand_in = journal is not None and args and id(args[0]) in journal.root().stand_ins
    if is_stand_in and origin_of(str(calling_frame().f_globals.get("__name__"))) is Origin.ANYBODYS:
        raise NeedsPython("This asks for the id of an argument, which is another in each call.")
    _refuse_rivals(args[:1], "the id")
    return partial(id, *args, **kwargs)


@version_of(np.may_share_memory, np.shares_memory, table=PREPARERS)
def _sharing(function: Any, args: Arguments, kwargs: Keywords) -> None:
    _refuse_rivals(args[:2], "the memory")


def _refuse_rivals(values: Arguments, what: str) -> None:
    views = [x._view for x in values if type(x) is Tensor and x._view]
    is_anybodys = origin_of(str(calling_frame().f_globals.get("__name__"))) is Origin.ANYBODYS
    if is_anybodys and any(x.storage.rivals and x.storage.rivals.homes for x in views):
        raise NeedsPython(f"This asks about {what} of an array that the data may have chosen.")


@version_of(list, dict, set, collections.deque, table=METHOD_PREPARERS)
def _of_a_container(method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    name = method.__name__
    check_twin(method.__self__)
    if type(method) is types.MethodType or name == "sort":
        return None
    is_given_all = len(args) <= 1 and all(type(x) is dict for x in args)
    if name == "update" and type(method.__self__) is dict and is_given_all and current().journal:
        return partial(_update, method.__self__, *args, kwargs)
    if name in ("extend", "__iadd__") and len(args) == 1:
        args = (list(iterated(args[0])),)
    if (journal := current().journal) is not None:
        journal.call_on_container(method.__self__, name, args)
    return partial(method, *args, **kwargs)


def _update(target: dict[Any, Any], *sources: dict[Any, Any]) -> None:
    """Item by item, since a branch or a loop can hold such changes."""
    for source in sources:
        for key in list(iterated(source)):
            set_item(target, key, source[key])


@version_of(dict, table=PREPARERS)
def _dict(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    if (journal := current().journal) is not None and args:
        journal.look_into(args[0])
    return partial(dict, *args, **kwargs)


def searched(value: Any) -> Any:
    """What stands for `value` in `x in value`."""
    is_ready = type(value) in INDEXED and current().journal is None
    return value if is_ready else _Searched(value)


class _Searched:
    def __init__(self, value: Any) -> None:
        self.value = value

    @operands.unseen
    def __contains__(self, item: Any) -> Any:
        if method := special(self.value, "__contains__"):
            return prepare(method, (self.value, item), {})()
        if isinstance(self.value, dict) and (journal := current().journal) is not None:
            journal.read_item(self.value, item)
            return item in self.value
        return item in used(self.value)
