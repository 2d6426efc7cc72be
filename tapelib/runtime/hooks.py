"""All that the rest of tapelib calls in the runtime, by way of `core.placement.RUNTIME`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib import nest
from tapelib.autodiff.reverse.fast_paths import PLACED_TYPES
from tapelib.core.chain import EMPTY, current
from tapelib.core.devices import Placed, placed_in
from tapelib.core.elsewhere import call_on_tensors
from tapelib.core.op import Array
from tapelib.core.opaque import OpenIndex, is_array
from tapelib.core.operands import as_tensor
from tapelib.core.storage import Storage, Window, view_of
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.arrays.casting import astype
from tapelib.runtime.backward import (
    arrived,
    backward_on,
    components_in_turn,
    devices_in,
    each_component,
    filled,
    following,
)
from tapelib.runtime.context import device_named
from tapelib.runtime.devices.device import HOST, Cpu
from tapelib.runtime.devices.moves import home_of, is_parallel, moved
from tapelib.runtime.devices.placement import is_concerned, is_ragged, place_and_dispatch
from tapelib.runtime.devices.values import LENT, DeviceValue, copy_on, device_of, or_else
from tapelib.runtime.execution.scope import Changed, current_scope
from tapelib.runtime.parallel.collectives import refusing_collectives
from tapelib.runtime.parallel.device import RAGGED, ParallelDevice, own_tensor, refuse_in_trace

__all__ = [
    "LENT",
    "arrived",
    "backward_on",
    "components_in_turn",
    "devices_in",
    "each_component",
    "filled",
    "following",
    "is_concerned",
    "place_and_dispatch",
    "refusing_collectives",
]

PLACED_TYPES.add(DeviceValue)


def scope_for(name: Any) -> Changed:
    return Changed(device=None if name is None else device_named(name))


def on_present_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which also runs on the scope's device when a backward pass calls it again."""
    device = current_scope().device

    def placed(*args: Any, **kwargs: Any) -> Any:
        with Changed(device=device):
            return function(*args, **kwargs)

    return function if device is None else placed


def for_write(target: Tensor, function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call `function` on the device of the array that it writes to, since a tensor does not move.

    Only one that has to take on the kind of what is written does: an ordinary tensor becomes
    parallel, and one on the host, such as new zeros, goes to a custom device.
    """
    scope = current_scope()
    if scope.lanes is not None or current().tracer is not None:
        return function(*args)
    present = _present(target)
    if scope.member is not None and is_array(present) and not is_ragged(present):
        # Without a storage, `total += x` would get past `note_write`.
        view_of(target)
    home = home_of(present)
    parts = [part for arg in args for part in (arg if type(arg) is OpenIndex else [arg])]
    others = [home_of(_present(x)) for x in parts]
    follows = any(map(is_parallel, [scope.device, *others])) or (
        home is HOST and any(type(other) is not Cpu for other in others)
    )
    # A scalar is not written to, but replaced.
    if follows or home is (scope.device or HOST) or not is_array(present):
        return function(*args)
    with Changed(device=home):
        return function(*args)


def note_write(storage: Storage, window: Window | None, index: Any, is_sum: bool) -> None:
    if (member := current_scope().member) is not None:
        team, number = member
        team.writes.note(number, storage, window, index, is_sum)


def _present(operand: Any) -> Array:
    """A variable is not read, which recorders would notice. It never leaves its device."""
    if not isinstance(operand, Tensor):
        return operand
    return operand._value if operand._view is None else operand._read()._value


def to_device(x: Tensor, name: Any) -> Tensor:
    device, tensor = device_named(name), own_tensor(x)
    if current().tracer is not None:
        if is_parallel(device):
            refuse_in_trace("A copy to a parallel device")
        with Changed(device=device):
            return tensor.copy(order="K")
    if home_of(tensor._value) is device:
        return x if type(x) is Tensor else tensor
    return moved(tensor, device)


def created(value: Array) -> Array:
    """A new value, on the device of the scope. A parallel device takes it as it is."""
    device = current_scope().device
    if device is None or is_parallel(device) or current().tracer is not None:
        return value
    return copy_on(device, value)


def is_needed(arrays: list[Any]) -> bool:
    """Whether a call on these has to go through `dispatch`."""
    return not current_scope().is_plain or any(
        isinstance(x, Tensor) and isinstance(x._value, Placed) for x in arrays
    )


def has_components(x: Tensor) -> bool:
    return isinstance(x._value, Placed) and x._value.hidden


# Variables


def first_value(value: Array) -> Array:
    """A variable is on the device of the scope, or else where its first value is."""
    if not isinstance(value, Placed):
        value = np.array(value)[()]
    elif not value.scalar and value.shape == ():
        value = _on_own_device(value, lambda: wrap(value)[()])
    device = current_scope().device
    return value if device is None or current().tracer else copy_on(device, value)


def next_value(old: Array, combine: Callable[[Any, Any], Any], given: Array) -> Array:
    """If a pending assignment fails or is discarded, the variable has its old value."""

    def compute() -> Tensor:
        new = given if isinstance(given, Placed) else as_tensor(given)._value
        result = astype(combine(wrap(old), wrap(new)), old.dtype)
        return result if result.shape else result[()]

    return or_else(_on_own_device(old, compute), old)


def _on_own_device(value: Array, compute: Callable[[], Tensor]) -> Array:
    return EMPTY.run(current_scope()._replace(device=device_of(value)).run, compute)._value


# Calls that cannot be made on a parallel tensor as a whole


class _Components:
    def __init__(self, device: ParallelDevice) -> None:
        self.device = device

    def call_elsewhere(self, function: Any, arguments: Any, error: Exception | None) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return call_on_tensors(function, args, kwargs)

        return self.device._call(call, arguments[0], arguments[1], frozen=True)


def components_for(values: list[Any]) -> _Components | None:
    homes = (home_of(value) for value in values)
    return next((_Components(home) for home in homes if isinstance(home, ParallelDevice)), None)


def if_ragged(arguments: Any) -> _Components | None:
    if not RAGGED:
        return None
    values = [leaf._value for leaf in nest.leaves(arguments) if isinstance(leaf, Tensor)]
    return components_for([placed_in(value) for value in values if is_ragged(value)])
