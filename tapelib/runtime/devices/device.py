"""What a device is: something that holds arrays behind handles, and runs operations on them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core.op import Op, Params
from tapelib.core.operands import as_operand
from tapelib.graph.ir.body import Node
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing.frames import Line
from tapelib.runtime.devices.names import LOCAL


@dataclasses.dataclass(frozen=True)
class Operation:
    """One op, as a device gets it. Call it on NumPy arrays to get the list of its results.

    `op_type` is a name such as "multiply", or "call" for a whole traced function.
    `attributes` are its arguments that are no arrays, such as an axis. `output_types` has a `shape`
    and a `dtype` for each result, or is None if only running it can tell. `step_id` is that of
    `ParallelDevice.start_execute`, and `issued_at` the lines of your code that led to it.

    >>> class Logging(tl.runtime.CustomDevice):
    ...     def execute(self, operation, inputs):
    ...         print(operation.op_type, operation.attributes)
    ...         return operation(*inputs)
    >>> with tl.runtime.Context(), tl.device(tl.runtime.register_device(Logging(), "LOG:0")):
    ...     y = np.roll(tl.constant([1.0, 2.0]), 1, 0)
    roll (1, 0)
    """

    _op: Op = dataclasses.field(repr=False)
    op_type: str
    attributes: Params
    output_types: tuple[ArrayType, ...] | None = None
    step_id: Any = None
    issued_at: Sequence[Line] = dataclasses.field(default=(), repr=False)

    def __call__(self, *arrays: Any) -> list[Any]:
        # The arrays of an index come last among the inputs, as they do in a graph.
        operands, params = Node(self._op, (), self.attributes, (), (), "").arguments(arrays)
        found = self._op.kernel(*operands, *params)
        return list(found) if self._op.several_outputs else [found]


class CustomDevice:
    """The base of a new kind of device. Override what differs, then `register_device`.

    A handle is whatever the device likes; tapelib only hands it back. By default it is the array.
    Numbers among the inputs of an operation come as they are. A device must not write to its
    inputs, and may be called from several threads. `name` is its full name, once it is registered.

    >>> class Counting(tl.runtime.CustomDevice):
    ...     ops = 0
    ...     def execute(self, operation, inputs):
    ...         self.ops += 1
    ...         return operation(*inputs)
    >>> counting = Counting()
    >>> with tl.runtime.Context(), tl.device(tl.runtime.register_device(counting, "COUNT:0")):
    ...     y = np.exp(tl.constant(1.0)) + 1
    >>> counting.ops
    2
    """

    name: str = ""
    # Only a parallel device has any.
    _components: "tuple[CustomDevice, ...]" = ()

    def copy_on(self, array: NDArray[Any]) -> Any:
        """A handle for this array or NumPy scalar, which the device may keep."""
        return array

    def copy_off(self, handle: Any) -> NDArray[Any]:
        """The array behind a handle. Nobody will write to it."""
        return handle

    def execute(self, operation: Operation, inputs: Sequence[Any]) -> Sequence[Any]:
        """A handle for each result of the operation."""
        return operation(*inputs)

    def close(self) -> None:
        """Called once, at the end of the context in which the device was registered."""

    # The rest is seldom needed.

    def type_of(self, handle: Any) -> tuple[Any, np.dtype[Any]]:
        """The shape and dtype. Asked only when they are wanted, and the op's rule cannot tell."""
        array = self.copy_off(handle)
        return array.shape, array.dtype

    def pin(self, operation: Operation) -> bool:
        """True to run here an op that has an input here, whichever device was asked for."""
        return False

    def pack(self, handles: Sequence[Any]) -> Any:
        """One handle for several, for `runtime.pack`. By default, ops run once for each."""
        return NotImplemented

    def is_peer(self, other: "CustomDevice") -> bool:
        """True if ops here may take inputs from that custom device, by way of `copy_from`."""
        return False

    def copy_from(self, peer: "CustomDevice", handle: Any) -> Any:
        """A handle here for one of a peer's."""
        return self.copy_on(np.array(peer.copy_off(handle), order="K"))

    def wait(self) -> None:
        """For a device that works in the background: wait until it has done what it was given."""

    # What only tapelib's own devices change.

    _closed = False
    # Whether an op may overwrite an array that tapelib knows to be dead.
    _writes_in_place = False
    # Whether each thread that it is called from has much to set up, as a GPU's libraries do.
    _is_slow_to_change_threads = False

    def _has_failed(self, handle: Any) -> bool:
        """For a device that works in the background, as are the next."""
        return False

    def _or_else(self, handle: Any, fallback: Any) -> Any:
        """A handle that becomes the fallback if it fails."""
        return handle

    def _copy_chunks(self, array: Any) -> Any:
        """`copy_on` for a Dask array."""
        return self.copy_on(np.array(as_operand(array.compute()), array.dtype))


class Cpu(CustomDevice):
    """A share of this machine. All have one memory, and values never change, so a copy is free."""

    _writes_in_place = True

    def __init__(self, number: int) -> None:
        self.name, self.number = f"{LOCAL}CPU:{number}", number


cpu = functools.cache(Cpu)
# Its finished values are plain arrays: those of every tensor that has never met the runtime.
HOST: CustomDevice = cpu(0)
