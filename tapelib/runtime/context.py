"""`Context`: the devices that exist, and the defaults for running ops on them."""

import contextlib
import operator
import re
from typing import Any, Literal, Self, get_args

from tapelib.errors import InvalidTypeError, InvalidValueError, StateError
from tapelib.plumbing import forking
from tapelib.plumbing.weak import WeakKeys, WeakValues
from tapelib.runtime.devices.device import CustomDevice, cpu
from tapelib.runtime.devices.names import LOCAL, full_name
from tapelib.runtime.devices.values import drop_mirrors_on
from tapelib.runtime.execution.executor import Executor
from tapelib.runtime.execution.scope import AMBIENT, Changed, Scope, Scoped, current_scope
from tapelib.runtime.gpu import gpu

Policy = Literal["explicit", "warn", "silent", "silent_for_int32"]
_POLICIES = list(get_args(Policy))
_registering = forking.new_lock()


def _checked_policy(policy: Any) -> str:
    if type(policy) is int and 0 <= policy < len(_POLICIES):
        return _POLICIES[policy]
    if not (isinstance(policy, str) and policy in _POLICIES):
        raise InvalidValueError(f"The placement policy is one of {_POLICIES}, not {policy!r}.")
    return policy


class Context(Scoped):
    """In its `with` block there are `cpu_devices` CPUs, and ops run by this policy and executor.

    The policy says what happens to an input that is on another device than its op: "explicit"
    refuses it, "warn" and "silent" copy it, and "silent_for_int32" copies only that dtype. Threads
    that have entered no block of their own use the context that was entered last. The end of the
    block waits for its ops, and closes the devices that were registered in it.

    >>> with tl.runtime.Context(cpu_devices=2), tl.device("CPU:1"):
    ...     print((2 * tl.constant(1.0)).device)
    /job:localhost/replica:0/task:0/device:CPU:1
    """

    def __init__(
        self,
        cpu_devices: int = 1,
        placement_policy: Policy | int = "silent",
        asynchronous: bool = False,
    ) -> None:
        if operator.index(cpu_devices) < 1:
            raise InvalidValueError(f"cpu_devices must be at least 1, not {cpu_devices}.")
        self._cpu_count, self._executor = operator.index(cpu_devices), Executor(asynchronous)
        policy = _checked_policy(placement_policy)
        self._scope = self._executor._inside(Scope(self, policy=policy))
        self._executors: WeakKeys[Executor, None] = WeakKeys()
        self._devices: dict[str, CustomDevice] = {}
        self._parallel: WeakKeys[Any, None] = WeakKeys()
        self._outer: Context | None = None

    @staticmethod
    def current() -> "Context":
        """The context that this thread's ops run in."""
        return current_scope().context

    def _inside(self, outside: Scope) -> Scope:
        if self._scope in AMBIENT:
            raise StateError("This context is already entered. Other threads use it as it is.")
        self._outer = outside.context
        return self._scope._replace(cancellation=outside.cancellation)

    def __enter__(self) -> Self:
        super().__enter__()
        # Other threads go on using it if the thread or task that entered it ends.
        self._scope = self._scope.leased()
        AMBIENT.append(self._scope)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        AMBIENT.remove(self._scope)
        self._scope = self._scope._replace(lease=None)
        # Each is done, last first, whatever the others raise.
        with contextlib.ExitStack() as ending:
            for device in self._devices.values():
                ending.callback(close, device)
            for parallel in self._parallel:
                for worker in parallel._workers:
                    ending.callback(worker.finish, error)
            ending.callback(self._executor._finish, error)
            self._devices, self._outer = {}, None

    def _custom_devices(self) -> dict[str, CustomDevice]:
        found = {**(self._outer._custom_devices() if self._outer else {}), **self._devices}
        return {name: device for name, device in found.items() if not device._closed}

    def devices(self) -> list[str]:
        """The full names of the CPUs and of the registered devices."""
        return [*[cpu(number).name for number in range(self._cpu_count)], *self._custom_devices()]

    def wait(self) -> None:
        """Wait for every executor that has run ops here and every device, and raise any error."""
        errors = []
        for waited in (*self._executors, *self._parallel, *self._custom_devices().values()):
            try:
                waited.wait()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def clear_error(self) -> None:
        """`clear_error` for every executor that has run ops here."""
        for executor in self._executors:
            executor.clear_error()


AMBIENT.append(Context()._scope)


def close(device: CustomDevice) -> None:
    if not device._closed:
        try:
            device.close()
        finally:
            device._closed = True
            drop_mirrors_on(device)


def placement_policy(policy: Policy | int) -> contextlib.AbstractContextManager[Any]:
    """A block in which this thread's ops have another policy than the context's.

    >>> with tl.runtime.Context(cpu_devices=2), tl.runtime.placement_policy("explicit"):
    ...     tl.constant(1.0).to_device("CPU:1") + 1
    Traceback (most recent call last):
    tapelib.errors.PlacementError: ...
    """
    return Changed(policy=_checked_policy(policy))


def register_device(device: CustomDevice, name: str) -> str:
    """Add a device to the current context under an unused name, and return that in full.

    >>> with tl.runtime.Context():
    ...     tl.runtime.register_device(tl.runtime.CustomDevice(), "MINE:0")
    '/job:localhost/replica:0/task:0/device:MINE:0'
    """
    if not isinstance(device, CustomDevice):
        raise InvalidTypeError(f"A device must be a CustomDevice, not a {type(device).__name__}.")
    name, context = full_name(name), current_scope().context
    with _registering:
        if name in context._custom_devices() or name.startswith(f"{LOCAL}CPU:"):
            raise InvalidValueError(f"The name {name} is taken.")
        if device.name:
            raise InvalidValueError(f"This device was registered as {device.name}. Create another.")
        device.name, context._devices[name] = name, device
    return name


# Devices that have a name without being registered, for as long as they live.
UNREGISTERED: WeakValues[str, CustomDevice] = WeakValues()


def device_named(name: Any) -> CustomDevice:
    """A device stands for itself."""
    if isinstance(name, CustomDevice):
        if not name.name:
            raise InvalidValueError("This device has no name yet. Call register_device first.")
        return name
    name, context = full_name(name), current_scope().context
    if (device := context._custom_devices().get(name) or UNREGISTERED.get(name)) is not None:
        return device
    advice = ""
    if local := re.fullmatch(rf"{LOCAL}(\w+):(\d+)", name):
        kind, number = local[1], int(local[2])
        if kind == "CPU":
            if number < context._cpu_count:
                return cpu(number)
            advice = f" For more CPUs, enter tapelib.runtime.Context(cpu_devices={number + 1})."
        elif kind == "GPU":
            return gpu(number)
    raise InvalidValueError(f"There is no device {name}. There are: {context.devices()}.{advice}")
