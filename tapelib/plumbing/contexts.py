"""Context variables that a new thread does not inherit, and that an interrupt cannot leave set."""

import sys
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np

Value = TypeVar("Value")
Result = TypeVar("Result")


def run_with(
    variable: ContextVar[Value], value: Value, function: Callable[..., Result], *args: Any
) -> Result:
    """Call `function` while `variable` has this value."""
    # A signal's handler can run as soon as `set` returns, before its token could be stored.
    before = variable.get()
    try:
        variable.set(value)
        return function(*args)
    finally:
        variable.set(before)


def context_variable(name: str, default: Value) -> ContextVar[Value]:
    """A `ContextVar` that has its default in a new thread, on every build of Python.

    Free-threaded Python starts a thread with a copy of its creator's context. A pool's thread that
    happened to start inside `vmap` or a trace would stay inside it for good. A context that is
    handed over on purpose, with `copy_context().run`, keeps its values.
    """
    variable = ContextVar(name, default=default)
    if not getattr(sys.flags, "thread_inherit_context", False):
        return variable
    _DEFAULTS[variable] = default

    def get() -> Value:
        if _LAST_USER.get() is not _THREAD.token:
            _drop_if_inherited()
        return variable.get()

    return cast(ContextVar[Value], SimpleNamespace(get=get, set=variable.set, reset=variable.reset))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.token = object()


_THREAD = _Thread()
_DEFAULTS: dict[ContextVar[Any], Any] = {}
# The token of the thread that last read one of those variables in this context.
_LAST_USER: ContextVar[object] = ContextVar("tapelib.last_user", default=None)


def _drop_if_inherited() -> None:
    # Python does not say which context is running. It is the one in which a change shows.
    first = getattr(threading.current_thread(), "_context", None) or {}
    before = first.get(_LAST_USER)
    _LAST_USER.set(_THREAD.token)
    if first.get(_LAST_USER) is not before:
        for variable, default in _DEFAULTS.items():
            variable.set(default)


# A context with none of those variables set, and no floating-point warnings. Entering a copy of
# it costs a tenth of what np.errstate does.
QUIET = Context()
QUIET.run(np.seterr, all="ignore")
# The variable in which NumPy keeps that setting. It is unset unless somebody has made one.
[ERROR_STATE] = QUIET
