"""Questions about a value's type, which a tensor answers as the plain value would."""

import sys
import types
import typing
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.operands import SCALARS
from tapelib.core.tensor import Tensor
from tapelib.following.access.attributes import get_attribute, owner
from tapelib.following.access.items import is_open_array
from tapelib.following.calls import MISSING
from tapelib.following.tables import PREPARERS, Arguments, Keywords, Prepared, version_of
from tapelib.following.unsure import answer_for
from tapelib.numpy._dispatch.tracked_numbers import TrackedComplex, TrackedFloat

_AN_ARRAY = np.empty(0)
_PLAIN_EXAMPLES = (_AN_ARRAY, *(kind(0) for kind in SCALARS))


def _alternatives(kinds: Any) -> list[Any]:
    if isinstance(kinds, types.UnionType) or typing.get_origin(kinds) is typing.Union:
        kinds = typing.get_args(kinds)
    return [x for kind in kinds for x in _alternatives(kind)] if type(kinds) is tuple else [kinds]


def matches(value: Any, *kinds: Any) -> bool:
    """`isinstance`. A tensor is a Tensor too."""
    if not isinstance(value, Tensor):
        return isinstance(_AN_ARRAY if is_open_array(value) else value, kinds)
    own = [k for k in _alternatives(kinds) if isinstance(k, type) and issubclass(k, Tensor)]
    return isinstance(value, tuple(own)) or answer_for(value, lambda x: isinstance(x, kinds))


class _PatternClass(type):
    stands_for: type

    def __instancecheck__(cls, value: Any) -> bool:
        return matches(value, cls.stands_for)


def pattern_class(kind: Any) -> Any:
    """What takes the place of a class in a pattern. In `float(x)`, that captures the subject."""
    if not isinstance(kind, type) or not any(isinstance(x, kind) for x in _PLAIN_EXAMPLES):
        return kind
    bases = (int,) if issubclass(kind, (float, int)) else ()
    return _PatternClass(kind.__name__, bases, {"stands_for": kind})


@version_of(isinstance, table=PREPARERS)
def _isinstance(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    _note_class_read(*args[:1])
    is_ours = (
        len(args) == 2 and not kwargs and (isinstance(args[0], Tensor) or is_open_array(args[0]))
    )
    return partial(matches if is_ours else isinstance, *args, **kwargs)


def _note_class_read(value: Any = None) -> None:
    if (journal := current().journal) is not None:
        journal.open(value)


def _plain_type(value: Any, frame: Any) -> Any:
    _note_class_read(value)
    while frame.f_back and str(frame.f_globals.get("__package__")).startswith("tapelib.following"):
        frame = frame.f_back
    # Code that names tapelib's classes means to tell them apart.
    if {"Tensor", "Variable"}.isdisjoint(frame.f_code.co_names):
        if isinstance(value, Tensor):
            return answer_for(value, type)
        if type(value) in (TrackedFloat, TrackedComplex):
            return type(value._plain)
    return None


def class_of(value: Any) -> Any:
    return _plain_type(value, sys._getframe(1)) or value.__class__


@version_of(type, table=PREPARERS)
def _type(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    if len(args) == 1 and (kind := _plain_type(args[0], sys._getframe(1))):
        return lambda: kind
    return partial(type, *args, **kwargs)


def _has(value: Any, name: str) -> bool:
    if not isinstance(value, Tensor):
        return _get(value, name, MISSING) is not MISSING
    is_numpys = hasattr(np.ndarray, name) or hasattr(float, name)
    return (not is_numpys or answer_for(value, lambda x: hasattr(x, name))) and hasattr(value, name)


def _get(value: Any, name: str, *default: Any) -> Any:
    if default and isinstance(value, Tensor) and not _has(value, name):
        return default[0]
    try:
        return (
            get_attribute(value, name) if owner(value, name) is not value else getattr(value, name)
        )
    except AttributeError:
        if default:
            return default[0]
        raise


@version_of(hasattr, getattr, table=PREPARERS)
def _attribute(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if kwargs or len(args) not in (2, 2 + (function is getattr)) or not isinstance(args[1], str):
        return None
    return partial(_has if function is hasattr else _get, *args)


@version_of(np.isscalar, table=PREPARERS)
def _isscalar(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    if len(args) == 1 and not kwargs:
        return partial(answer_for, args[0], function)
    return partial(function, *args, **kwargs)


@version_of(np.iscomplexobj, np.isrealobj, table=PREPARERS)
def _of_dtype(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    is_ours = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
    return partial(answer_for, args[0], function) if is_ours else None
