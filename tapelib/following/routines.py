"""Calls of code that is not followed: NumPy's, tapelib's own, and compiled routines.

Each must get the tensors behind adopted arrays. A routine for plain arrays must get real ones in
place of the tensors that carry no derivative.
"""

import builtins
import functools
import sys
import types
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import ADOPTED, current
from tapelib.core.foreign import is_foreign
from tapelib.core.opaque import if_known, is_hidden
from tapelib.core.operands import SCALARS, as_operand, holds_tensor
from tapelib.core.overrides import FUNCTIONS, has_version, load
from tapelib.core.snapshots import same_bits
from tapelib.core.storage import layout_of
from tapelib.core.tensor import Tensor, call_on_tensors
from tapelib.errors import ConversionError
from tapelib.following.copies import Origin, origin_of
from tapelib.following.reachable import reachable
from tapelib.following.seeding import watching
from tapelib.following.stakes import ATOMS, is_at_stake, resolved
from tapelib.following.state.unfollowed import report_call
from tapelib.following.tables import Arguments, Keywords, Prepared
from tapelib.numpy._dispatch.tracked_numbers import TrackedComplex, TrackedFloat
from tapelib.ops.aliasing.adoption import adopt, adoption_of, in_front
from tapelib.ops.aliasing.rows import has_rows, stacked
from tapelib.plumbing import frames, nest

_DISPATCHER = type(np.sum)
_PYTHONS_OWN = {x for x in [*vars(builtins).values(), *vars(types).values()] if type(x) is type}
# The modules of the standard library that read a number or an array as a compiled routine does.
_READING_NUMBERS = {
    "_ctypes",
    "_decimal",
    "_hashlib",
    "_struct",
    "array",
    "ctypes",
    "datetime",
    "decimal",
    "zlib",
}
_SIMPLE = ATOMS | {Tensor, np.ndarray}
_NUMBERS = (TrackedFloat, TrackedComplex)
_JOINING = (np.block, np.column_stack, np.concatenate, np.dstack, np.hstack, np.stack, np.vstack)
# NumPy's functions that write to their first argument, with its name.
WRITERS = {
    np.copyto: "dst",
    np.fill_diagonal: "a",
    np.place: "arr",
    np.put: "a",
    np.put_along_axis: "arr",
    np.putmask: "a",
}


def is_hooked(function: Any) -> bool:
    """Whether tapelib has a version of this function of NumPy's."""
    return type(function) in (types.FunctionType, types.BuiltinFunctionType) and has_version(
        function
    )


def unfollowed(function: Any, args: Arguments, kwargs: Keywords, origin: Origin) -> Prepared:
    if is_hooked(function):
        return numpy_call(function, args, kwargs)
    if origin is Origin.OWN and hasattr(function, "stands_for") and is_at_stake((args, kwargs)):
        args, kwargs = _with_targets_adopted(function.stands_for, args, kwargs)
    if (journal := current().journal) is not None:
        report_call(journal, function, args, kwargs, origin)
    if ADOPTED:
        args, kwargs = resolved(args), resolved(kwargs)
        # Python's own functions, such as `next` and `print`, compute nothing from what they reach.
        is_pythons = origin is Origin.APART and type(function) is not types.FunctionType
        if origin not in (Origin.OWN, Origin.MESSENGER) and not is_pythons:
            refuse_adopted_within(function, (args, kwargs))
    if origin in (Origin.NUMERICAL, Origin.SOLVER):
        args, kwargs = _without_numbers(args), _without_numbers(kwargs)
        if holds_tensor((*args, *kwargs.values())):
            return partial(_on_real_arrays, function, args, kwargs)
    call = partial(function, *args, **kwargs)
    is_watched = current().interceptor is not None and origin is not Origin.OWN
    # The result of a solver owes nothing to the random vector that it may start from.
    is_solver = origin is Origin.SOLVER and type(function) is types.FunctionType
    return watching(function, args, kwargs, call) if is_watched and not is_solver else call


def without_source(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    return unfollowed(function, _with_tensors(args), _with_tensors(kwargs), Origin.ANYBODYS)


def compiled(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    instance = getattr(function, "__self__", None)
    if type(instance) is np.ufunc:
        return numpy_call(function, args, kwargs)
    name = getattr(function, "__module__", None) or type(instance).__module__
    package = name.partition(".")[0]
    # An extension's class that names no module, such as SciPy's SuperLU, passes for a built-in.
    is_extension = name == "builtins" and _PYTHONS_OWN.isdisjoint(type(instance).__mro__[:-1])
    is_standard = package in sys.stdlib_module_names and package not in _READING_NUMBERS
    is_number = isinstance(instance, (float, complex))
    if instance is not None and is_standard and not (is_extension or is_number):
        origin = Origin.MESSENGER if origin_of(name) is Origin.MESSENGER else Origin.APART
        return unfollowed(function, args, kwargs, origin)
    origin = origin_of(name)
    if origin not in (Origin.OWN, Origin.APART, Origin.MESSENGER):
        origin = Origin.SOLVER
    return unfollowed(function, args, kwargs, origin)


def constructor(kind: type, args: Arguments, kwargs: Keywords, origin: Origin) -> Prepared:
    """For a class with no Python code of its own to follow."""
    if origin is Origin.ANYBODYS and (issubclass(kind, (tuple, list, dict, BaseException))):
        if (journal := current().journal) is not None:
            report_call(journal, kind, args, kwargs, Origin.OWN)
        return partial(kind, *args, **kwargs)
    if origin in (Origin.ANYBODYS, Origin.SOLVER) or kind.__module__ in _READING_NUMBERS:
        args, kwargs = _with_tensors(args), _with_tensors(kwargs)
    return unfollowed(kind, args, kwargs, origin)


def _with_tensors(arguments: Any) -> Any:
    """Compiled code would read a number from `.item()` unnoticed, while a Tensor can refuse."""
    if type(arguments) in _NUMBERS:
        return arguments._inner() if is_at_stake(arguments) else arguments
    if type(arguments) not in (tuple, list, dict) or not is_at_stake(arguments):
        return arguments
    children = nest.named_children(arguments)
    found = {name: _with_tensors(child) for name, child in children.items()}
    is_same = all(found[name] is child for name, child in children.items())
    return arguments if is_same else nest.with_children(arguments, found)


def _without_numbers(arguments: Any) -> Any:
    """`_with_tensors`, also for what the callbacks among them return, such as an integrand."""
    children = nest.named_children(arguments)
    if _SIMPLE.issuperset(map(type, children.values())):
        return arguments
    found = {
        name: _returning_tensors(x) if _is_callback_with_numbers(x) else _with_tensors(x)
        for name, x in children.items()
    }
    return nest.with_children(arguments, found)


def _is_callback_with_numbers(value: Any) -> bool:
    if not callable(value) or isinstance(value, type) or not current().handlers:
        return False
    return any(type(item) in _NUMBERS and is_at_stake(item) for item in reachable(value))


def _returning_tensors(callback: Any) -> Any:
    # Followed, or `math` would read those numbers.
    @functools.wraps(callback, updated=())
    def followed(*args: Any, **kwargs: Any) -> Any:
        return _with_tensors(load("following.calls").run_followed(callback, *args, **kwargs))

    return followed


def reaches_adopted(*roots: Any) -> bool:
    return bool(ADOPTED) and any(
        isinstance(x, np.ndarray) and adoption_of(x) for x in reachable(*roots)
    )


def refuse_adopted_within(function: Any, arguments: Any) -> None:
    """An object that holds such an array cannot be given the tensor in its place."""
    if reaches_adopted(function, arguments):
        name = getattr(function, "__qualname__", type(function).__name__)
        why = frames.UNFOLLOWED.get(getattr(function, "__code__", function)) or "is not followed"
        raise ConversionError(
            f"{name} {why}, and can reach a plain array that holds tracked values, whose "
            f"derivative it would lose. Pass it that array as an argument.\n  {frames.user_line()}"
        )


def _on_real_arrays(function: Any, args: Arguments, kwargs: Keywords) -> Any:
    lent: dict[int, tuple[Tensor, Any, Any]] = {}

    def real(x: Any) -> Any:
        if type(x) in (tuple, list) and holds_tensor(x):
            return type(x)(map(real, x))
        if type(x) is Tensor and x._key is None and is_hidden(x._value):
            return x if is_hidden(known := if_known(x._read()._value)) else known.copy()
        if type(x) is not Tensor or x._is_followed():
            return x
        if id(x) not in lent:
            value = x._peek()
            copy = value if type(value) in SCALARS else np.empty_like(layout_of(x))
            if copy is not value:
                copy[...] = value
            lent[id(x)] = x, copy, value
        return lent[id(x)][1]

    result = function(*map(real, args), **{name: real(x) for name, x in kwargs.items()})
    for tensor, copy, value in lent.values():
        if copy is not value and not same_bits(copy, value):
            tensor[...] = copy
            result = tensor if result is copy else result
    return result


def numpy_call(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    """A ufunc, a method of one, or a function that tapelib has a version of."""
    if (journal := current().journal) is not None:
        report_call(journal, function, args, kwargs, Origin.NUMERICAL)
    if not ADOPTED:
        return _on_tensors(function, args, kwargs)
    prepared = _on_tensors(function, given := resolved(args), resolved(kwargs))
    return prepared if given is args else partial(with_plain_views, prepared)


def with_plain_views(prepared: Prepared) -> Any:
    """A view of an adopted array is a plain one, which may outlast the adoption."""
    result = prepared()
    return (
        type(result)(map(in_front, result)) if type(result) in (list, tuple) else in_front(result)
    )


def _on_tensors(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    if not is_at_stake((args, kwargs)):
        return partial(function, *args, **kwargs)
    if args and has_rows(args[0]) and (whole := stacked(args[0])) is not None:
        if (joined := _joined(function, whole, *args[1:], **kwargs)) is not None:
            return lambda: joined
        args = args if function in _JOINING else (whole, *args[1:])
    args, kwargs = _with_targets_adopted(function, args, kwargs)
    if isinstance(getattr(function, "__self__", function), np.ufunc):
        # The second input of `at` and `reduceat` is an index, in which a tuple is no list.
        index = 1 if function.__name__ in ("at", "reduceat") else None
        args = tuple(x if n == index else _as_one_tensor(x) for n, x in enumerate(args))
        return partial(function, *args, **kwargs)
    leaves = nest.wrapped_leaves((args, kwargs))
    has_own_way = any(is_foreign(x) or isinstance(x, nest.Wrapper) for x in leaves)
    if not has_version(function) or (
        type(function) is _DISPATCHER and has_own_way and _finds_hook(args)
    ):
        return partial(function, *args, **kwargs)
    kwargs.pop("like", None)
    args = tuple(x.tolist() if _is_object_array(x) and is_at_stake(x) else x for x in args)
    return partial(call_on_tensors, function, _with_tensors(args), _with_tensors(kwargs))


def _joined(function: Any, whole: Any, *args: Any, **kwargs: Any) -> Any:
    """A call on the rows of an array, if that only rearranges the array."""
    if kwargs.keys() - {"axis"} or len(args) > 1:
        return None
    axis = args[0] if args else kwargs.get("axis", 0)
    if function is np.stack:
        return np.moveaxis(whole, 0, axis).copy()
    if function is np.column_stack and whole.ndim == 2:
        return whole.T.copy()
    if (
        function is np.vstack
        or (function is np.hstack and whole.ndim <= 2)
        or (function is np.concatenate and axis == 0 and whole.ndim > 1)
    ):
        rest = (
            whole.shape[2:]
            if function is not np.vstack or whole.ndim > 2
            else whole.shape[1:] or (1,)
        )
        return whole.reshape(-1, *rest) if whole.size else None
    return None


def _finds_hook(args: Arguments) -> bool:
    """Whether NumPy's own search would find one, as it does at the top and in a list to join."""
    leaves = nest.wrapped_leaves(args)
    return any(map(is_foreign, leaves)) or any(isinstance(x, nest.Wrapper) for x in args)


def _is_object_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype == object


def _as_one_tensor(value: Any) -> Any:
    is_nested = isinstance(value, (list, tuple)) or _is_object_array(value)
    return as_operand(value) if is_nested and is_at_stake(value) else value


def position_of_out(function: Any) -> int:
    return getattr(FUNCTIONS.get(function), "position_of_out", sys.maxsize)


def _with_targets_adopted(function: Any, args: Arguments, kwargs: Keywords) -> Any:
    if type(function) is np.ufunc:
        targets = range(function.nin, len(args))
    elif function.__name__ == "at" or function in WRITERS:
        targets = range(1)
    else:
        targets = range(len(args))[position_of_out(function) :][:1]
    names = ("out", WRITERS.get(function))
    args = tuple(nest.map_leaves(adopt, x) if n in targets else x for n, x in enumerate(args))
    kwargs = {name: nest.map_leaves(adopt, x) if name in names else x for name, x in kwargs.items()}
    # The inputs may be views of the same array.
    return resolved(args), resolved(kwargs)
