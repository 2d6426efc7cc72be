"""What a call in followed code runs.

`prepare` gives a function of no arguments, which the caller's own frame then calls. So `super`,
`locals`, warnings and tracebacks find the stack as it would have been.
"""

import operator
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import ADOPTED, current
from tapelib.core.operands import is_numeric
from tapelib.core.overrides import load_versions_for
from tapelib.core.tensor import Tensor
from tapelib.following import routines
from tapelib.following.copies import KNOWN, Copies, Origin, copies_of, origin_of_class
from tapelib.following.on_values import is_public_in_scipy, or_on_values
from tapelib.following.seeding import may_draw
from tapelib.following.stakes import is_at_stake, resolved
from tapelib.following.tables import (
    CALLABLE_PREPARERS,
    GENERATED_PREPARERS,
    METHOD_PREPARERS,
    PREPARERS,
    VERSIONS,
    Arguments,
    Keywords,
    Prepared,
)
from tapelib.ops.aliasing.adoption import Adoption, refuse_absent
from tapelib.plumbing import nest

MISSING: Any = object()
_FOLLOWABLE = (Origin.ANYBODYS, Origin.NUMERICAL)
_ANYBODYS = Origin.ANYBODYS
_FUNCTION = types.FunctionType


def prepare(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    return _BY_KIND.get(type(function), _object)(function, args, kwargs)


def run_followed(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A followed call for code that is not followed, which gets tensors for adopted arrays."""
    earlier = Adoption.count
    result = _BY_KIND.get(type(function), _object)(function, args, kwargs)()
    if current().journal is not None:
        current().journal.look_into_nest(result)
    if not ADOPTED and Adoption.count == earlier:
        return result
    result = resolved(result)
    for leaf in filter(is_numeric, nest.leaves(result)):
        refuse_absent(leaf)
    return result


def _function(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    copies = KNOWN.get(id(function.__code__)) or Copies(function)
    journal = current().journal
    if copies.origin is not _ANYBODYS:
        return _library_function(function, args, kwargs, copies)
    if (code := copies.code_for(function, _needs_drivers())) is None:
        preparer = GENERATED_PREPARERS.get(function.__code__.co_qualname, routines.without_source)
        return preparer(function, args, kwargs)
    if journal is not None:
        journal.enter(function)
    if len(args) == code.co_argcount and not (kwargs or code.co_kwonlyargcount):
        # With its arguments as defaults it needs no `partial`, which would recurse in C.
        return _FUNCTION(code, function.__globals__, None, args, function.__closure__)
    return _bound(function, code, args, kwargs)


def _needs_drivers() -> bool:
    chain = current()
    return chain.journal is not None or chain.interceptor is not None


def _bound(function: Any, code: types.CodeType, args: Arguments, kwargs: Keywords) -> Prepared:
    copy = _FUNCTION(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return partial(copy, *args, **kwargs)


def _library_function(function: Any, args: Arguments, kwargs: Keywords, copies: Copies) -> Prepared:
    if found := _by_table(function, args, kwargs):
        return found
    is_followed = copies.origin is Origin.NUMERICAL and not routines.is_hooked(function)
    if (
        is_followed
        and (is_at_stake((args, kwargs)) or may_draw(function, args, kwargs))
        and (found := by_own_code(function, args, kwargs))
    ):
        if current().interceptor is not None and is_public_in_scipy(function):
            return partial(or_on_values, found, partial(run_followed, function), args, kwargs)
        return found
    return routines.unfollowed(function, args, kwargs, copies.origin)


def by_own_code(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """A followed call of a library's Python function, whether or not that has a version."""
    journal = current().journal
    if (code := copies_of(function).code_for(function, _needs_drivers())) is None:
        return None
    if journal is not None:
        journal.enter(function)
    return _bound(function, code, args, kwargs)


def _by_table(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    load_versions_for(getattr(function, "__module__", None))
    if (preparer := PREPARERS.get(function)) and (found := preparer(function, args, kwargs)):
        return found
    if function in VERSIONS and is_at_stake((args, kwargs)):
        return routines.unfollowed(VERSIONS[function], args, kwargs, Origin.OWN)
    return None


def _method(method: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    function, instance = method.__func__, method.__self__
    if type(instance) is Tensor and not (kwargs or ADOPTED or _needs_drivers()):
        return partial(method, *args)
    is_anybodys = type(function) is _FUNCTION and copies_of(function).origin is _ANYBODYS
    if not is_anybodys and (found := _by_instance(method, args, kwargs)):
        return found
    return prepare(function, (instance, *args), kwargs)


def _by_instance(method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    load_versions_for(type(method.__self__).__module__)
    for kind in type(method.__self__).__mro__:
        if kind in METHOD_PREPARERS and (found := METHOD_PREPARERS[kind](method, args, kwargs)):
            return found
    return None


def _compiled(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    instance = getattr(function, "__self__", None)
    if instance is None or type(instance) is types.ModuleType:
        return _by_table(function, args, kwargs) or routines.compiled(function, args, kwargs)
    return _by_instance(function, args, kwargs) or routines.compiled(function, args, kwargs)


def _unbound(method: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    """For such as `np.ndarray.dot(a, t)`, where `a` may be a Tensor too."""
    if args and isinstance(args[0], Tensor) and method.__objclass__ in (np.ndarray, float):
        return prepare(getattr(args[0], method.__name__), args[1:], kwargs)
    if args and isinstance(args[0], method.__objclass__):
        if method in VERSIONS and (found := _by_table(method, args, kwargs)):
            return found
        return _compiled(method.__get__(args[0]), args[1:], kwargs)
    return partial(method, *args, **kwargs)


def construction(kind: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    """`type.__call__`."""
    if found := _by_table(kind, args, kwargs):
        return found
    origin = origin_of_class(kind)
    is_followed = origin is _ANYBODYS or (
        origin is Origin.NUMERICAL and (is_at_stake((args, kwargs)) or may_draw(kind, args, kwargs))
    )
    if is_followed and (is_followable(member(kind, "__init__")) or is_followable(kind.__new__)):
        return partial(_construct, kind, args, kwargs)
    return routines.constructor(kind, args, kwargs, origin)


def _construct(kind: Any, args: Arguments, kwargs: Keywords) -> Any:
    create = member(kind, "__new__")
    if create is object.__new__:
        instance = create(kind)
    else:
        instance = prepare(getattr(create, "__func__", create), (kind, *args), kwargs)()
    initialise = member(type(instance), "__init__")
    if isinstance(instance, kind) and initialise is not object.__init__:
        prepare(initialise, (instance, *args), kwargs)()
    return instance


def _object(instance: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    kind = type(instance)
    load_versions_for(kind.__module__)
    for base in kind.__mro__:
        if base in CALLABLE_PREPARERS and (
            found := CALLABLE_PREPARERS[base](instance, args, kwargs)
        ):
            return found
    method = member(kind, "__call__")
    if isinstance(instance, type) and not is_followable(method):
        return construction(instance, args, kwargs)
    if method is MISSING:
        return partial(operator.call, instance)
    if type(method) is _FUNCTION:
        return _function(method, (instance, *args), kwargs)
    if origin_of_class(kind) is Origin.OWN:
        return routines.unfollowed(instance, args, kwargs, Origin.OWN)
    return _compiled(instance, args, kwargs)


def _partial(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    return prepare(function.func, (*function.args, *args), {**function.keywords, **kwargs})


def _dispatcher(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    """One of NumPy's functions that look for a hook among their arguments."""
    if function in PREPARERS or function in VERSIONS:
        return _by_table(function, args, kwargs) or routines.numpy_call(function, args, kwargs)
    return routines.numpy_call(function, args, kwargs)


_BY_KIND: dict[type, Callable[[Any, Arguments, Keywords], Prepared]] = {
    _FUNCTION: _function,
    types.MethodType: _method,
    types.BuiltinFunctionType: _compiled,
    types.MethodWrapperType: _compiled,
    types.MethodDescriptorType: _unbound,
    types.WrapperDescriptorType: _unbound,
    type: construction,
    partial: _partial,
    staticmethod: lambda method, args, kwargs: prepare(method.__func__, args, kwargs),
    np.ufunc: routines.numpy_call,
    type(np.sum): _dispatcher,
}


def member(kind: type, name: str, bases: Any = None) -> Any:
    """What a class has under this name, as it stands there."""
    if (journal := current().journal) is not None:
        journal.read_member(bases or kind.__mro__, name)
    for base in bases or kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def is_followable(function: Any) -> bool:
    return type(function) is _FUNCTION and copies_of(function).origin in _FOLLOWABLE
