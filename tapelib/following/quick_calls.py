"""`call`, written out for the commonest calls outside a trace.

Nothing here is needed to understand following. The general way takes as long as several small ops.
"""

import types
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import ADOPTED, current
from tapelib.core.operands import SCALARS
from tapelib.core.overrides import UFUNCS
from tapelib.core.tensor import Tensor
from tapelib.following.calls import prepare
from tapelib.following.copies import KNOWN
from tapelib.following.routines import WRITERS, position_of_out
from tapelib.following.tables import PREPARERS, VERSIONS, Arguments, Keywords, Prepared

_FUNCTION, _METHOD, _BUILT_IN = types.FunctionType, types.MethodType, types.BuiltinFunctionType
_UFUNC, _DISPATCHER, _ARRAY = np.ufunc, type(np.sum), np.ndarray
_HOOK = Tensor.__array_function__
_ATOMS = SCALARS | {str, type(None), type, range}
_NUMBERS = SCALARS | {Tensor, type(None)}
_CONVERTERS = SCALARS | {range, str}
_JOINING = {np.column_stack, np.concatenate, np.hstack, np.stack, np.vstack}
_BY_OPERATORS = {abs, max, min}
_SIZED = {list, tuple, dict, np.ndarray, Tensor}
_NO_KEYWORDS: Keywords = {}


def call_by_position(function: Any, args: Arguments) -> Prepared:
    kind = type(function)
    if kind is _FUNCTION:
        copies = KNOWN.get(id(function.__code__))
        if copies is not None and copies.quick_count == len(args) and current().interceptor is None:
            return _FUNCTION(copies.eager, function.__globals__, None, args, function.__closure__)
    elif args and type(args[0]) is Tensor and current().journal is None:
        # Without NumPy's search for a hook, which would find just the tensor's.
        if kind is _UFUNC:
            if len(args) == 1 == function.nin and function in UFUNCS and not current().interceptor:
                return partial(UFUNCS[function], args[0])
        elif kind is _DISPATCHER and function not in VERSIONS and function not in PREPARERS:
            is_short = len(args) == 1 or (len(args) == 2 and type(args[1]) is int)
            if is_short or _NUMBERS.issuperset(map(type, args)):
                return partial(_HOOK, args[0], function, (), args, {})
    if kind is _METHOD and type(function.__func__) is _FUNCTION:
        copies = KNOWN.get(id(function.__func__.__code__))
        if copies is not None and copies.eager is not None:
            return call_by_position(function.__func__, (function.__self__, *args))
    if _needs_no_help(function, kind, args, _NO_KEYWORDS):
        return partial(function, *args)
    return prepare(function, args, {})


def call(function: Any, /, *args: Any, **kwargs: Any) -> Prepared:
    if _needs_no_help(function, type(function), args, kwargs):
        return partial(function, *args, **kwargs)
    return prepare(function, args, kwargs)


def _needs_no_help(function: Any, kind: type, args: Arguments, kwargs: Keywords) -> bool:
    chain = current()
    if chain.journal is not None or (
        kwargs and ("out" in kwargs or not _are_plain(kwargs.values()))
    ):
        return False
    if kind is _BUILT_IN:
        owner = function.__self__
        if type(owner) is types.ModuleType:
            if function is len:
                return len(args) == 1 and type(args[0]) in _SIZED
            if chain.interceptor is not None and function.__module__ not in ("builtins", "math"):
                return False  # It may seed a generator.
            return (
                function is not iter
                and function is not np.empty
                and _are_plain(args, function in _BY_OPERATORS and chain.interceptor is None)
            )
        if type(owner) in (list, dict, str) and chain.interceptor is None:
            return function.__name__ == "append" or _are_plain(args)
        return type(owner) is _ARRAY and _are_plain((owner, *args))
    if kind is type:
        return function in _CONVERTERS and _ATOMS.issuperset(map(type, args))
    if kind is _METHOD:
        is_ours = type(function.__self__) is Tensor and chain.interceptor is None
        return is_ours and _are_plain(args, or_tensors=True)
    if kind is _UFUNC:
        return len(args) == function.nin and _are_plain(args, or_tensors=True)
    if kind is not _DISPATCHER or not args or function in VERSIONS or function in PREPARERS:
        return False
    if function in _JOINING and type(args[0]) in (list, tuple):
        return len(args) <= 2 and _are_plain((*args[0], *args[1:]), or_tensors=True)
    # NumPy looks for a hook in only some of the arguments.
    is_led = type(args[0]) is Tensor or function is np.dot or function is np.where
    return (
        _are_plain(args, is_led)
        and function not in WRITERS
        and len(args) <= position_of_out(function)
    )


def _are_plain(values: Any, or_tensors: bool = False) -> bool:
    for value in values:
        kind = type(value)
        if kind is _ARRAY:
            if ADOPTED or value.dtype.hasobject:
                return False
        elif kind is tuple:
            if not _ATOMS.issuperset(map(type, value)):
                return False
        elif not (kind in _ATOMS or (or_tensors and kind is Tensor)):
            return False
    return True
