"""`pack` and `unpack`, for tensors that have no parallel device yet."""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from tapelib.core.conversions import is_tracked
from tapelib.core.operands import describe
from tapelib.core.tensor import Computed, Tensor, wrap
from tapelib.errors import InvalidValueError
from tapelib.plumbing.weak import WeakValues
from tapelib.runtime.devices.device import CustomDevice
from tapelib.runtime.devices.moves import is_parallel
from tapelib.runtime.devices.names import LOCAL
from tapelib.runtime.devices.values import DeviceValue, handle_of, home_of
from tapelib.runtime.parallel.device import ParallelDevice, own_tensor

# One for each list of devices, so that tensors which were packed alike can meet in an op.
_COMPOSITES: WeakValues[tuple[CustomDevice, ...], ParallelDevice] = WeakValues()


def pack(tensors: Sequence[ArrayLike]) -> Tensor:
    """One tensor for several, which stay where they are. An op on it runs once for each.

    Its device is their common one, or else a composite. A custom device may `pack` in its own way.

    >>> x = tl.runtime.pack([tl.constant(1.0), tl.constant(2.0)])
    >>> [y.item() for y in tl.runtime.unpack(3 * x)]
    [3.0, 6.0]
    """
    if not isinstance(tensors, (list, tuple)) or not tensors:
        raise InvalidValueError(f"pack takes a list of tensors, not {describe(tensors)}.")
    parts = list(map(own_tensor, tensors))
    homes = tuple(home_of(part._value) for part in parts)
    common = homes[0] if len(set(homes)) == 1 else None
    if common and not is_parallel(common) and type(common).pack is not CustomDevice.pack:
        if any(is_tracked(part._key) for part in parts):
            raise InvalidValueError(f"The pack of {common.name} has no derivative.")
        return wrap(DeviceValue(common, common.pack([handle_of(part._value) for part in parts])))
    device = _COMPOSITES.get(homes)
    if device is None:
        device = _COMPOSITES.setdefault(homes, ParallelDevice(homes))
        device.name = common.name if common else f"{LOCAL}COMPOSITE:{device.name.split(':')[-1]}"
    return device.pack(parts)


def unpack(tensor: Computed) -> list[Tensor]:
    """The components of a parallel or packed tensor. It is differentiable.

    >>> tl.runtime.unpack(tl.runtime.pack([np.ones(1), np.zeros(2)]))
    [Tensor([1.], dtype=float64), Tensor([0., 0.], dtype=float64)]
    """
    device = home_of(own_tensor(tensor)._value)
    if not isinstance(device, ParallelDevice):
        raise InvalidValueError(f"This Tensor is on {device.name}, and has no components.")
    return device.unpack(tensor)
