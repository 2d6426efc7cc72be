"""Locks, threads and imports that a forked child can go on with.

A child has only the thread that forked, so whatever the others held would stay held for ever.
tapelib's own locks are freed in the child. A fork cannot wait for those, since one may be held for
as long as the user's code runs. It does wait for an import and for a call into LLVM, which are
short and would be left half done.
"""

import contextlib
import functools
import importlib
import logging  # noqa: F401 (Its hook takes a lock that imports need, so it must run after ours.)
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

from tapelib.plumbing.weak import WeakKeys

Owner = TypeVar("Owner")

_locks: WeakKeys[Any, None] = WeakKeys()
_resets: WeakKeys[Any, Callable[[Any], None]] = WeakKeys()

# The locks of other libraries that are taken for the moment of a fork.
HELD_FOR_FORK: list[contextlib.AbstractContextManager[Any]] = []

# The id of the thread for each import under way. None can begin while a fork holds the gate.
_importers: list[int] = []
_gate = threading.RLock()
_taken: dict[int, contextlib.ExitStack] = {}


def new_lock() -> threading.RLock:
    """A reentrant lock. In a child it is free, unless the thread that forked holds it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def reset_in_child(owner: Owner, reset: Callable[[Owner], None]) -> None:
    """For as long as the owner lives, have each child call `reset(owner)`, with the locks free."""
    _resets[owner] = reset


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """A block that imports on first use, when the program may have threads."""
    try:
        with _gate:
            _importers.append(threading.get_ident())
        yield
    finally:
        with contextlib.suppress(ValueError):
            _importers.remove(threading.get_ident())


def import_module(name: str) -> ModuleType:
    with importing():
        return importlib.import_module(name)


def _before() -> None:
    taken = _taken[threading.get_ident()] = contextlib.ExitStack()
    # The gate is open between looks, since one import may be waiting for another that nests.
    while True:
        taken.enter_context(_gate)
        if set(_importers) <= {threading.get_ident()}:
            break
        taken.close()
        time.sleep(0.001)
    for lock in HELD_FOR_FORK:
        taken.enter_context(lock)


def _after() -> None:
    # There is nothing to give back if this module was imported during the fork.
    _taken.pop(threading.get_ident(), contextlib.ExitStack()).close()


def _in_child() -> None:
    _after()
    _taken.clear()
    locks: list[Any] = [_gate, *_locks, *_locks_of_cached_properties()]
    for lock in locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            # Private, but it is how `logging` and `threading` free their own.
            lock._at_fork_reinit()
    for owner, reset in _resets.items():
        reset(owner)


def _locks_of_cached_properties() -> list[Any]:
    """Before Python 3.12, each holds a lock while it computes, for all instances of its class."""
    if sys.version_info >= (3, 12):
        return []
    ours = [module for name, module in sys.modules.items() if name.startswith("tapelib.")]
    classes = {x for module in ours if module for x in vars(module).values() if isinstance(x, type)}
    members = [member for kind in classes for member in vars(kind).values()]
    return [vars(x)["lock"] for x in members if type(x) is functools.cached_property]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
