"""The little that the rest of tapelib knows of devices. `tapelib.runtime` has all the rest."""

import threading
from contextvars import ContextVar
from typing import Any

from tapelib.core.keys import Key
from tapelib.core.opaque import Opaque
from tapelib.core.overrides import load
from tapelib.plumbing.contexts import context_variable

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"

# Holds the module `tapelib.runtime.hooks` once a device, a context or an executor has been used.
# Until then, each place that would call it pays for one look at an empty list.
RUNTIME: list[Any] = []

# Where and how this thread's ops are to run, or None if it has not said.
SCOPE: ContextVar[Any] = context_variable("tapelib.scope", None)


def runtime() -> Any:
    if not RUNTIME:
        RUNTIME[:] = [load("runtime hooks")]
    return RUNTIME[0]


class Placed(Opaque):
    """A value that is on another device, or is still being computed. It has no owner."""

    __slots__ = ()
    # Has a `device`, and is all that a key keeps of the value.
    place: Any
    # As for a traced value: the order of its axes in memory, or None for C order.
    order: tuple[int, ...] | None

    def is_true(self) -> bool:
        """For one flag, which does not count as a copy: whether it is set, in any component."""
        raise NotImplementedError


def placed_in(value: Any) -> Any:
    """The `Placed` that a value is, or that holds its batch. Otherwise None."""
    while isinstance(value, Opaque):
        if isinstance(value, Placed):
            return value
        value = value.data
    return None


def key_for(value: Any) -> Key:
    """A new key, which remembers the value's device so that its derivative can be sent there."""
    key = Key(value.shape, value.dtype)
    if RUNTIME and (placed := placed_in(value)) is not None:
        key.place = placed.place
    return key


class _Thread(threading.local):
    # Has a method `check`, which raises once the op that this thread is running is cancelled.
    cancellation: Any = None
    # True if it works for one device among several, and must leave the other cores to those.
    is_one_core = False


# Not in the scope, because graphs run in a context of their own.
THIS_THREAD = _Thread()
