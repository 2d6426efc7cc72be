"""The value of a tensor that is on a device or still pending, and its copies on other devices."""

import functools
import math
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tapelib.core.devices import Lease, Placed, placed_in
from tapelib.core.keys import Shape
from tapelib.core.op import Array
from tapelib.core.opaque import HiddenValueError, contents, is_array
from tapelib.errors import InvalidValueError, PlacementError, StateError
from tapelib.graph.tracing.traced import Order, order_of
from tapelib.monitoring import COPIED_BYTES, COPIES
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing.frames import user_line
from tapelib.runtime.devices.device import HOST, Cpu, CustomDevice
from tapelib.runtime.execution.scope import current_scope
from tapelib.runtime.execution.worker import Failure, new_future, result_of


class Place(Lease):
    """A value's device, and the shapes of its components if they differ."""

    __slots__ = ("device", "shapes")

    def __init__(self, device: CustomDevice, shapes: tuple[Shape, ...] | None = None) -> None:
        super().__init__()
        self.device, self.shapes = device, shapes


class ComponentsError(PlacementError, HiddenValueError):
    """Something needed one array, and got a parallel tensor."""


class DeviceValue(Placed):
    """Its `shape`, `dtype` and `scalar` are left unset until wanted, unless they come for free."""

    __slots__ = (
        "__weakref__",
        "_future",
        "_handle",
        "_maybe_scalar",
        "device",
        "executor",
        "mirrors",
        "order",
        "place",
    )

    def __init__(
        self,
        device: CustomDevice,
        handle: Any,
        like: ArrayType | None = None,
        maybe_scalar: bool = True,
        order: Order = None,
        future: Future[Any] | None = None,
    ) -> None:
        """With a `future` for the handles of an op's results, `handle` is this one's position."""
        self.device, self._handle, self._future = device, handle, future
        self._maybe_scalar, self.order, self.place = maybe_scalar, order, Place(device)
        self.owner = self.data = self.key = None  # type: ignore[assignment]
        self.mirrors: dict[Any, Any] = {}
        # The one executor that has ever had it, or else False.
        self.executor: Any = None
        if like is not None:
            self.shape, self.dtype = like
            self.scalar = maybe_scalar and not like.shape

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "dtype", "scalar"):
            raise AttributeError(name)
        shape, dtype = self.device.type_of(self.handle())
        self.dtype, self.scalar = np.dtype(dtype), self._maybe_scalar and shape == ()
        if shape is not None:
            self.shape = tuple(shape)
        elif name == "shape":
            raise ComponentsError(
                "The components of this parallel Tensor differ in their number of axes, so it has "
                "no shape and no derivative. Unpack it first."
            )
        return getattr(self, name)

    def handle(self) -> Any:
        """It waits for a pending value, and raises the error of one that has failed."""
        if self.device._closed:
            raise StateError(f"This Tensor was on {self.device.name}, which has been closed.")
        return self._handle if self._future is None else result_of(self._future)[self._handle]

    @property
    def is_ready(self) -> bool:
        return self._future is None or self._future.done()

    @property
    def has_failed(self) -> bool:
        if self._future is None:
            return self.device._has_failed(self._handle)
        if not self._future.done():
            return False
        outcome = self._future.result()
        return type(outcome) is Failure or self.device._has_failed(outcome[self._handle])

    @property
    def hidden(self) -> bool:  # type: ignore[override]
        return bool(self.device._components)

    @property
    def size(self) -> int:
        return math.prod(self._whole_shape("take the size of"))

    def _whole_shape(self, use: str) -> Shape:
        if self.place.shapes is not None:
            raise ComponentsError(
                f"Cannot {use} a parallel Tensor whose components have the shapes "
                f"{list(self.place.shapes)}. For its length write np.size(x, 0), and for a write "
                f"x = x + y or np.where; or unpack it.\n  {user_line()}"
            )
        return self.shape

    def layout(self) -> NDArray[Any]:
        self._whole_shape("write to")
        return super().layout()

    def reveal(self, use: str) -> Any:
        return self.refuse(use) if self.hidden else handle_of(copy_on(HOST, self, at_once=True))

    def refuse(self, use: str) -> NoReturn:
        raise ComponentsError(
            f"Cannot {use} a parallel Tensor: it has a value for each component of "
            f"{self.device.name}. Take one with device.unpack(t)[0], after "
            f"tapelib.runtime.all_reduce if they are to be combined.\n  {user_line()}"
        )

    def contents(self) -> Any:
        """Those of a parallel value have one more axis, like a batch's."""
        if not self.hidden:
            return self.reveal("read")
        parts = list(map(contents, self.handle()))
        return np.stack(parts) if self.place.shapes is None else parts[0]

    def is_true(self) -> bool:
        if self.hidden:
            return any(x.is_true() if isinstance(x, Placed) else x for x in self.handle())
        return bool(self.device.copy_off(handle_of(self)))

    def escape_error(self) -> Exception:
        return PlacementError(f"A Tensor on {self.device.name} reached code for plain arrays.")

    def __str__(self) -> str:
        if not self.hidden:
            return str(self.reveal("print"))
        return f"<components: {', '.join(map(str, self.handle()))}>"


def home_of(value: Array) -> CustomDevice:
    """The device of a tensor's value, which may be one example of a batch."""
    placed = placed_in(value)
    return HOST if placed is None else placed.device


def handle_of(value: Array) -> Any:
    return value.handle() if type(value) is DeviceValue else value


def settled(value: Array) -> Array:
    """A plain array, if the value is one that has been computed on the host."""
    is_done = type(value) is DeviceValue and value.device is HOST and value.is_ready
    return value.handle() if is_done else value


def finished(device: CustomDevice, handle: Any, *traits: Any) -> Array:
    """The value for a handle. A CPU's speaks for itself, and needs no `traits`."""
    if device is HOST:
        return handle
    return DeviceValue(device, handle, *(_traits(handle) if type(device) is Cpu else traits))


def _traits(value: Array) -> tuple[ArrayType, bool, Order]:
    return ArrayType(value.shape, value.dtype), not is_array(value), order_of(value)


# Mirrors

# By id, for the plain arrays that devices have been given or are yet to read. To be in here is
# also what stops a write from reusing an array's memory.
LENT: dict[int, tuple[dict[Any, Any], weakref.ref[Any]]] = {}


def mirrors_of(value: Array) -> dict[Any, Any]:
    if type(value) is DeviceValue:
        return value.mirrors
    if type(value) is not np.ndarray:
        return {}
    reference = weakref.ref(value, functools.partial(LENT.pop, id(value)))
    return LENT.setdefault(id(value), ({}, reference))[0]


def drop_mirrors_on(device: CustomDevice) -> None:
    """A plain array would keep them, and with them the runtime in use, for as long as it lives."""
    for mirrors, _ in LENT.copy().values():
        for place, mirror in mirrors.copy().items():
            if home_of(mirror) is device:
                mirrors.pop(place, None)


def is_sound(mirror: Array | None) -> bool:
    return mirror is not None and not (type(mirror) is DeviceValue and mirror.has_failed)


def count_copy(source: str, destination: str, like: Any) -> None:
    COPIES.cell(source, destination).increment()
    COPIED_BYTES.cell(source, destination).increment(math.prod(like.shape) * like.dtype.itemsize)


def copy_on(device: CustomDevice, value: Array, at_once: bool = False) -> Array:
    """The value on `device`: itself, a mirror that was made before, or a new one."""
    source = home_of(value)
    if source is device:
        return value
    if device._closed:
        raise StateError(f"The device {device.name} has been closed.")
    if type(value) is DeviceValue and value.hidden:
        value.refuse(f"copy to {device.name}")
    mirrors, is_free = mirrors_of(value), type(source) is Cpu and type(device) is Cpu
    if is_sound(mirror := mirrors.get(device)):
        return mirror

    is_quick = type(source) is Cpu and (type(value) is not DeviceValue or value.is_ready)
    executor = None if at_once else current_scope().executor_for(device, is_quick)
    if type(value) is DeviceValue:
        value.executor = False
    if device._components:
        mirror = device._grouped([copy_on(part, value) for part in device._components])  # type: ignore[attr-defined]
    elif executor is None:
        mirror = finished(device, _copied(device, value)[0], *_traits(value))
    else:
        future = executor._submit(functools.partial(_copied, device, value))
        mirror = DeviceValue(device, 0, *_traits(value), future)
    # A mirror that shares the memory of a plain array would keep that alive, and so itself.
    if not (is_free or device._components):
        mirrors[device] = mirror
    return mirror


def _copied(device: CustomDevice, value: Array) -> list[Any]:
    source, handle = home_of(value), handle_of(value)
    if type(source) is not Cpu and type(device) is not Cpu and device.is_peer(source):
        handle = device.copy_from(source, handle)
    else:
        array = np.asarray(source.copy_off(handle))
        if type(source) is not Cpu and (array.shape, array.dtype) != (value.shape, value.dtype):
            raise InvalidValueError(
                f"{source.name} should hold an array of shape {value.shape} and dtype "
                f"{value.dtype}, but gave one of shape {array.shape} and dtype {array.dtype}."
            )
        array = array if type(device) is Cpu else array.copy(order="K")
        handle = device.copy_on(array if is_array(value) else array[()])
    count_copy(source.name, device.name, value)
    return [handle]


def or_else(value: Array, fallback: Array) -> Array:
    """A pending value that becomes the fallback if it fails."""
    if type(value) is not DeviceValue:
        return value
    if value._future is None:
        if type(fallback) is DeviceValue and fallback._future is None and not value.hidden:
            value._handle = value.device._or_else(value._handle, fallback._handle)
        return value
    future, position = new_future(), value._handle

    def take(first: Future[Any], position: int, otherwise: Callable[[], None] | None) -> None:
        if type(outcome := first.result()) is not Failure:
            future.set_result([outcome[position]])
        elif otherwise is None:
            future.set_result(outcome)
        else:
            otherwise()

    def fall_back() -> None:
        if type(fallback) is DeviceValue and fallback._future is not None:
            fallback._future.add_done_callback(lambda old: take(old, fallback._handle, None))
        else:
            future.set_result([handle_of(fallback)])

    value._future.add_done_callback(lambda new: take(new, position, fall_back))
    return DeviceValue(value.device, 0, *_traits(value), future)
