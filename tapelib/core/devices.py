"""The seam between the devices, which are in `tapelib.runtime`, and everything else.

The runtime matters only while a `Lease` lives. Each block that says where or how to run holds one,
and so does each value or key that is on a device. At all other times `devices()` gives the answers
for one host, and a hot path pays one look at the empty `IN_USE`.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

import numpy as np

from tapelib.core.keys import Key, Keys
from tapelib.core.opaque import Opaque
from tapelib.core.overrides import load
from tapelib.plumbing.weak import remover

if TYPE_CHECKING:
    from tapelib.core.chain import Chain
    from tapelib.core.op import Array, Op, Params, Values
    from tapelib.core.storage import Storage, Window
    from tapelib.core.tensor import Tensor

    Seeds = Sequence[tuple[Key, Tensor]]
    Gradients = list[Tensor | None]
    Walker = Callable[[Seeds], Gradients]

Result = TypeVar("Result")

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"

IN_USE: dict[weakref.ref[Lease], None] = {}
_expire = remover(IN_USE)


class Lease:
    __slots__ = ("__weakref__",)

    def __init__(self) -> None:
        IN_USE[weakref.ref(self, _expire)] = None


class Placed(Opaque):
    """A value that is on another device, or is still being computed. It has no owner."""

    __slots__ = ()
    # Has a `device`, and is all that a key keeps of the value.
    place: Any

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
    if IN_USE and (placed := placed_in(value)) is not None:
        key.place = placed.place
    return key


class Elsewhere(Protocol):
    def call_elsewhere(self, function: Any, arguments: Any, error: Exception | None) -> Any: ...


class Devices:
    """All that tapelib asks of its devices, with the answers for when there is only the host."""

    # A key's id from the time of the latest op that the runtime took part in, in any thread.
    last_op: ClassVar[int] = -1

    # What the user asks for, of `runtime()`

    def block(self, name: Any) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def to_device(self, x: Tensor, name: Any) -> Tensor:
        raise NotImplementedError

    # The blocks that this thread is in

    def has_scope(self) -> bool:
        return False

    def device_asked_for(self) -> str | None:
        return None

    def is_in_component(self) -> bool:
        """Whether this thread works for a parallel device, on behalf of whoever started it."""
        return False

    def on_present_device(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which runs on this block's device also when a backward pass calls it."""
        return function

    def guarded_rule(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """A user's rule, which raises where it would wait for other components in vain."""
        return rule

    # Ops and calls

    def dispatch(self, chain: Chain, op: Op, keys: Keys, values: Values, params: Params) -> Any:
        """The op's result, or None if it can run as it would without devices."""
        return None

    def are_needed(self, arrays: Sequence[Any]) -> bool:
        """Whether a call on these has to go through `dispatch`."""
        return False

    def components_for(self, values: Sequence[Any]) -> Elsewhere | None:
        """Who makes a call on each component, if one of the values is parallel."""
        return None

    def if_ragged(self, arguments: Any) -> Elsewhere | None:
        """The same, if the components of a tensor in this nest differ in length."""
        return None

    # New values, and writes

    def created(self, value: Array) -> Array:
        """A new value, on the device that is asked for."""
        return value

    def first_value(self, value: Array) -> Array:
        """That of a variable, which stays on its first device for good."""
        return np.array(value)[()]

    def next_value(self, old: Array, combine: Callable[[Any, Any], Any], given: Array) -> Array:
        return np.array(combine(old, given), old.dtype)[()]

    def for_write(self, target: Tensor, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Call `function` on the device of the tensor that it writes to, which does not move."""
        return function(*args)

    def note_write(self, storage: Storage, window: Window | None, index: Any, is_sum: bool) -> None:
        """Raise if another component has written to the same elements."""

    def is_lent(self, value: Array) -> bool:
        """Whether a device holds this array or a copy, so that its memory must not be reused."""
        return False

    # Derivatives

    def filled(self, number: int, like: Key) -> Array:
        """Zeros or ones like the value with this key, on its device."""
        return (np.ones if number else np.zeros)(like.shape, like.dtype)[()]

    def arrived(self, derivative: Tensor, key: Key | None) -> Tensor:
        """A cotangent on the device of its value. That of a replicated value is the sum."""
        return derivative

    def met_by(self, entries: list[Any], seeds: Seeds, sources: Keys) -> Collection[Any]:
        """The devices of a backward pass. None at all, if it can do without the runtime."""
        return ()

    def following(self, walk: Callable[[], Result]) -> Result:
        """Run a backward pass with each op where its operands are."""
        return walk()

    def walking(self, met: Collection[Any], seeds: Seeds, sources: Keys, walk: Walker) -> Gradients:
        """The same, with a thread for each device, and with seeds and results where they belong."""
        return walk(seeds)

    def each_component(self, keys: Sequence[Key]) -> list[Tensor]:
        """For each component of the first parallel value, a flag that is true on it alone."""
        return []

    def components_in_turn(self, entries: list[Any], target: Key, sources: Keys) -> list[Tensor]:
        """Those of the target, if its components meet, so that one seed cannot serve them all."""
        return []


_HOST_ALONE = Devices()


@functools.cache
def runtime() -> Devices:
    return load("runtime.hooks").Runtime()


def devices() -> Devices:
    return runtime() if IN_USE else _HOST_ALONE


class Cancellation(Protocol):
    def check(self) -> None:
        """Raise if the op that this thread is running has been cancelled."""


class _Thread(threading.local):
    cancellation: Cancellation | None = None
    # True if it works for one device among several, and must leave the other cores to those.
    is_one_core = False


# Not in a context variable, because graphs run in a context of their own.
THIS_THREAD = _Thread()
