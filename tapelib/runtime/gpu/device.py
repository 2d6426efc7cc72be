"""The device: it tries each op on the card, and takes what is declined through the host."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from tapelib.core.op import Array
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.graph.calling.graph_op import GraphOp
from tapelib.graph.calling.preparation import for_values
from tapelib.graph.ir.body import Node
from tapelib.ops.declaring.registry import REGISTRY
from tapelib.plumbing.contexts import QUIET
from tapelib.plumbing.weak import WeakKeys
from tapelib.runtime.devices.device import HOST, CustomDevice, Operation
from tapelib.runtime.devices.names import LOCAL
from tapelib.runtime.devices.values import count_copy
from tapelib.runtime.gpu.array import CardArray, unwrapped
from tapelib.runtime.gpu.graphs import CardProgram
from tapelib.runtime.gpu.kernels import KERNELS
from tapelib.runtime.gpu.memory import Declined, is_supported, on_card

# How a kernel or CuPy says that it will not do something. If that is the caller's mistake, NumPy
# says so in its own words. A card that is full or broken raises none of these.
_REFUSALS = (AttributeError, IndexError, NotImplementedError, OverflowError, TypeError, ValueError)


class Gpu(CustomDevice):
    """Its handles are `CardArray`s."""

    _writes_in_place = _is_slow_to_change_threads = True

    def __init__(self, number: int) -> None:
        self.name, self.number = f"{LOCAL}GPU:{number}", number
        self._programs: WeakKeys[GraphOp, CardProgram] = WeakKeys()

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Each thread has its own current card and stream. One stream keeps all ops in order."""
        with cupy.cuda.Device(self.number), cupy.cuda.Stream.null:
            yield

    def copy_on(self, array: NDArray[Any]) -> CardArray:
        if not is_supported(array.dtype):
            raise InvalidTypeError(
                f"A GPU has no {array.dtype.type.__name__}. Convert the array to double precision, "
                "or compute this on the CPU."
            )
        with self._current():
            return CardArray(on_card(array))

    def copy_off(self, handle: CardArray) -> NDArray[Any]:
        with self._current():
            return handle.raw.get(order="A")

    def type_of(self, handle: CardArray) -> tuple[Any, np.dtype[Any]]:
        return handle.shape, handle.dtype

    def is_peer(self, other: CustomDevice) -> bool:
        return type(other) is Gpu

    def copy_from(self, peer: Any, handle: CardArray) -> CardArray:
        # The two cards do not wait for each other: this one must not read too early, nor the other
        # reuse the memory too early.
        with peer._current():
            source = handle.raw if handle.flags.c_contiguous else handle.raw.copy()
            cupy.cuda.Stream.null.synchronize()
        with self._current():
            arrived = source.copy()
            cupy.cuda.Stream.null.synchronize()
        return CardArray(arrived)

    def execute(self, operation: Operation, inputs: Sequence[Any]) -> Sequence[Any]:
        op = operation._op
        with self._current():
            if type(op) is GraphOp:
                return QUIET.copy().run(self._call, op, inputs)
            return self.run(operation, inputs)

    def _call(self, op: GraphOp, inputs: Sequence[Array]) -> list[CardArray]:
        if (program := self._programs.get(op)) is None:
            program = self._programs[op] = CardProgram(self, for_values(op.body, op.kernel.flags))
        return program.with_own_results(inputs)

    def run(self, operation: Operation, inputs: Sequence[Array]) -> list[CardArray]:
        with contextlib.suppress(*_REFUSALS):
            return _on_the_card(operation, inputs)
        arrays = [self._downloaded(x) if type(x) is CardArray else x for x in inputs]
        return [self.uploaded(np.asarray(y)) for y in operation(*arrays)]

    def uploaded(self, array: NDArray[Any]) -> CardArray:
        handle = self.copy_on(array)
        count_copy(HOST.name, self.name, array)
        return handle

    def _downloaded(self, handle: CardArray) -> Array:
        array = self.copy_off(handle)
        count_copy(self.name, HOST.name, array)
        return array[()]


def _on_the_card(operation: Operation, inputs: Sequence[Array]) -> list[CardArray]:
    op, types = operation._op, operation.output_types
    # An op that is not declared runs the user's code, which expects NumPy's arrays. One without
    # types is in error, or looks at values to choose them; of those, CuPy can select by a mask.
    if op.name not in REGISTRY or (types is None and op.name != "getitem"):
        raise Declined
    operands, params = Node(op, (), operation.attributes, (), (), "").arguments(inputs)
    found = KERNELS.get(op.name, op.kernel)(*operands, *params)
    results = found if op.several_outputs else [found]
    dtypes = [like.dtype for like in types] if types else [None] * len(results)
    return list(map(CardArray, map(on_card, map(unwrapped, results), dtypes)))


_CARDS: dict[int, Gpu] = {}


def card(number: int) -> Gpu:
    if number not in _CARDS:
        try:
            count, reason = cupy.cuda.runtime.getDeviceCount(), ""
        except RuntimeError as error:
            count, reason = 0, f" ({error})"
        if number >= count:
            raise InvalidValueError(
                f"There is no device GPU:{number}: CuPy finds {count} card(s){reason}. Check that "
                "nvidia-smi lists it, and that CUDA_VISIBLE_DEVICES does not hide it."
            )
        _CARDS.setdefault(number, Gpu(number))
    return _CARDS[number]
