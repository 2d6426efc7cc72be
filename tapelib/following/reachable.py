"""All that code which is not followed could read, given some objects."""

import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tapelib.core.operands import SCALARS
from tapelib.following.copies import (
    Origin,
    copies_of,
    origin_of,
    origin_of_class,
    stands_in_for_scipys,
)

_HOLD_NOTHING = SCALARS | {str, bytes, type(None), type(...), range, np.ufunc, types.CodeType}
CACHE = type(functools.cache(len))


def names_in(code: types.CodeType) -> set[str]:
    inner = [names_in(part) for part in code.co_consts if isinstance(part, types.CodeType)]
    return set(code.co_names).union(*inner)


def is_anybodys(module: types.ModuleType) -> bool:
    filename = getattr(module, "__dict__", {}).get("__file__")
    is_built_in = (
        filename is None and module.__spec__ is not None and not module.__spec__.has_location
    )
    return (
        origin_of(module.__name__, "<frozen " if is_built_in else filename or "") is Origin.ANYBODYS
    )


def named_by(function: types.FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """The globals that its code names, and the attributes that it names of modules among them."""
    if copies_of(function).origin is not Origin.ANYBODYS:
        return
    names, spaces = names_in(function.__code__), [function.__globals__]
    for space in spaces:
        for name in names if space is spaces[0] else names & space.keys():
            yield space, name
            if isinstance(module := space.get(name), types.ModuleType) and is_anybodys(module):
                spaces += [vars(module)] * all(vars(module) is not known for known in spaces)


def parts_of(item: Any) -> list[Any]:
    """What it holds itself. A module is taken to hold only what some code names."""
    kind = type(item)
    if kind in weakref.ProxyTypes:
        # It passes on the request for any attribute, and a method knows its instance.
        return [getattr(item.__reduce_ex__, "__self__", None)]
    if isinstance(item, weakref.ref):
        return [item()]
    if isinstance(item, types.ModuleType):
        return []
    if isinstance(item, type):
        own = [base for base in item.__mro__ if origin_of_class(base) is Origin.ANYBODYS]
        return [x for base in own for name, x in vars(base).items() if not _is_bookkeeping(name)]
    if kind is types.FunctionType:
        named = [space.get(name) for space, name in named_by(item)]
        return [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, *named]
    if isinstance(item, np.ndarray):
        held = item.ravel().tolist() if kind is np.ndarray and item.dtype == object else []
        return [*held, *getattr(item, "__dict__", {}).values()]
    if kind in (list, tuple, set, frozenset):
        return list(item)
    if kind is dict:
        return [*item, *item.values()]
    if kind is CACHE:
        # What it has stored is only what its function would give.
        return [item.__wrapped__]
    if kind in (types.FrameType, types.TracebackType):
        return []
    if origin_of_class(kind) is Origin.OWN and not stands_in_for_scipys(kind):
        if "_recipe" in getattr(item, "__dict__", ()):
            return list(item._recipe[1])
        if isinstance(item, functools.partial):
            return [item.func, item.args]
        return list(item) if isinstance(item, (list, tuple)) else []
    # Asking for its dictionary makes one, which the collector then reports in place of its values.
    getattr(item, "__dict__", None)
    return gc.get_referents(item)


def _is_bookkeeping(name: Any) -> bool:
    return name in ("__annotations__", "__dataclass_fields__", "__slotnames__", "_abc_impl")


def _is_inert(item: Any) -> bool:
    """Whether it is a part of a library, and can lead to nothing of the user's."""
    if isinstance(item, type):
        return origin_of_class(item) is not Origin.ANYBODYS
    if type(item) is types.FunctionType:
        return not item.__closure__ and copies_of(item).origin is not Origin.ANYBODYS
    if type(item) is types.BuiltinFunctionType:
        return isinstance(item.__self__, types.ModuleType | None)
    is_numpys = isinstance(item, np.dtype) or type(item) is type(np.sum)
    return is_numpys or origin_of_class(type(item)) is Origin.MESSENGER


def reachable(
    *roots: Any,
    is_whole: Callable[[Any], bool] = lambda item: False,
    parts_of: Callable[[Any], list[Any]] = parts_of,
) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        item = pending.pop()
        if type(item) not in _HOLD_NOTHING and id(item) not in seen and not _is_inert(item):
            seen[id(item)] = item
            yield item
            parts = () if is_whole(item) else parts_of(item)
            if not _HOLD_NOTHING.issuperset(map(type, parts)):
                pending += parts
