"""The runtime's side of the seam `core.devices.Devices`, which says what each method is for."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tapelib.core.chain import EMPTY, Chain, current
from tapelib.core.devices import Devices, Placed, placed_in
from tapelib.core.keys import Keys, new_id
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.opaque import OpenIndex, is_array
from tapelib.core.operands import as_tensor
from tapelib.core.storage import Storage, Window, view_of
from tapelib.core.tensor import Tensor, call_on_tensors, wrap
from tapelib.following.entry import run_followed
from tapelib.ops.arrays.casting import astype
from tapelib.plumbing import nest
from tapelib.runtime.backward import Derivatives
from tapelib.runtime.context import device_named
from tapelib.runtime.devices.device import HOST, Cpu
from tapelib.runtime.devices.moves import is_parallel, moved
from tapelib.runtime.devices.placement import is_concerned, is_ragged, place_and_dispatch
from tapelib.runtime.devices.values import LENT, copy_on, home_of, or_else
from tapelib.runtime.execution.scope import SCOPE, Changed, current_scope
from tapelib.runtime.parallel.collectives import refusing_collectives
from tapelib.runtime.parallel.device import RAGGED, ParallelDevice, own_tensor, refuse_in_trace


class Runtime(Derivatives):
    def block(self, name: Any) -> Changed:
        return Changed(device=None if name is None else device_named(name))

    def to_device(self, x: Tensor, name: Any) -> Tensor:
        device, tensor = device_named(name), own_tensor(x)
        if current().tracer is not None:
            if is_parallel(device):
                refuse_in_trace("A copy to a parallel device")
            with Changed(device=device):
                return tensor.copy(order="K")
        if home_of(tensor._value) is device:
            return x if type(x) is Tensor else tensor
        return moved(tensor, device)

    def has_scope(self) -> bool:
        return SCOPE.get() is not None

    def device_asked_for(self) -> str | None:
        device = current_scope().device
        return None if device is None else device.name

    def is_in_component(self) -> bool:
        return current_scope().member is not None

    def on_present_device(self, function: Callable[..., Any]) -> Callable[..., Any]:
        device = current_scope().device

        def placed(*args: Any, **kwargs: Any) -> Any:
            with Changed(device=device):
                return run_followed(function, *args, **kwargs)

        return function if device is None else placed

    def guarded_rule(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        return refusing_collectives(rule)

    def dispatch(self, chain: Chain, op: Op, keys: Keys, values: Values, params: Params) -> Any:
        if not is_concerned(chain, op, values, params):
            return None
        out = place_and_dispatch(chain, op, keys, values, params)
        Devices.last_op = new_id()
        return out

    def are_needed(self, arrays: Sequence[Any]) -> bool:
        return not current_scope().is_plain or any(
            isinstance(x, Tensor) and isinstance(x._value, Placed) for x in arrays
        )

    def components_for(self, values: Sequence[Any]) -> "_Components | None":
        homes = map(home_of, values)
        return next((_Components(home) for home in homes if isinstance(home, ParallelDevice)), None)

    def if_ragged(self, arguments: Any) -> "_Components | None":
        if not RAGGED:
            return None
        values = [leaf._value for leaf in nest.leaves(arguments) if isinstance(leaf, Tensor)]
        return self.components_for([placed_in(value) for value in values if is_ragged(value)])

    def created(self, value: Array) -> Array:
        """A parallel device takes it as it is."""
        device = current_scope().device
        if device is None or is_parallel(device) or current().tracer is not None:
            return value
        return copy_on(device, value)

    def first_value(self, value: Array) -> Array:
        """A variable is on the device of the scope, or else where its first value is."""
        if not isinstance(value, Placed):
            value = super().first_value(value)
        elif not value.scalar and value.shape == ():
            value = _on_own_device(value, lambda: wrap(value)[()])
        device = current_scope().device
        return value if device is None or current().tracer else copy_on(device, value)

    def next_value(self, old: Array, combine: Callable[[Any, Any], Any], given: Array) -> Array:
        """If a pending assignment fails or is discarded, the variable has its old value."""
        if not self.are_needed([wrap(old), wrap(given)]):
            return super().next_value(old, combine, given)

        def compute() -> Tensor:
            new = given if isinstance(given, Placed) else as_tensor(given)._value
            result = astype(combine(wrap(old), wrap(new)), old.dtype)
            return result if result.shape else result[()]

        return or_else(_on_own_device(old, compute), old)

    def for_write(self, target: Tensor, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Only a tensor that has to take on the kind of what is written moves: an ordinary one
        becomes parallel, and one on the host, such as new zeros, goes to a custom device.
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

    def note_write(self, storage: Storage, window: Window | None, index: Any, is_sum: bool) -> None:
        if (member := current_scope().member) is not None:
            team, number = member
            team.writes.note(number, storage, window, index, is_sum)

    def is_lent(self, value: Array) -> bool:
        return id(value) in LENT


def _present(operand: Any) -> Array:
    """A variable is not read, which recorders would notice. It never leaves its device."""
    if not isinstance(operand, Tensor):
        return operand
    return operand._value if operand._view is None else operand._read()._value


def _on_own_device(value: Array, compute: Callable[[], Tensor]) -> Array:
    return EMPTY.run(current_scope()._replace(device=home_of(value)).run, compute)._value


class _Components(NamedTuple):
    """Makes the calls that cannot be made on a parallel tensor as a whole."""

    device: ParallelDevice

    def call_elsewhere(self, function: Any, arguments: Any, error: Exception | None) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return call_on_tensors(function, args, kwargs)

        return self.device._call(call, arguments[0], arguments[1], frozen=True)
