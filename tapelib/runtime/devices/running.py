"""Running an op on a device that has its operands. No recorder is involved any more."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from tapelib.core.chain import EMPTY
from tapelib.core.devices import THIS_THREAD
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.opaque import Opaque, OpenIndex, gives_scalar
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.errors import InvalidValueError, StateError
from tapelib.graph.ir.body import type_of
from tapelib.graph.tracing.traced import Order, order_of_result
from tapelib.ops.results.inference import infer
from tapelib.plumbing.frames import user_lines
from tapelib.runtime.devices.device import Cpu, CustomDevice, Operation
from tapelib.runtime.devices.values import DeviceValue, finished, handle_of, mirrors_of
from tapelib.runtime.execution.scope import Scope, current_scope
from tapelib.runtime.execution.worker import result_of

# In a backward pass, an op on fewer elements takes less time than handing it to a thread.
_FEW_ELEMENTS = 1 << 14


def opened(op: Op, params: Params) -> tuple[list[Any], Params]:
    """The opaque parts of an index, and the params with their types in their places."""
    if not op.is_indexing or type(params[1]) is not OpenIndex:
        return [], params
    window, index, flag = params
    closed = tuple(type_of(part) if isinstance(part, Opaque) else part for part in index)
    return [part for part in index if isinstance(part, Opaque)], (window, closed, flag)


def run(device: CustomDevice, op: Op, values: Values, params: Params) -> list[Array]:
    scope, (parts, params) = current_scope(), opened(op, params)
    inputs = [*values, *parts]
    if device._closed:
        raise StateError(f"The device {device.name} has been closed.")
    executor = scope.executor_for(device, bool(scope.lanes) and _is_quick(op, inputs))
    if op.hands_down is not None and params[-1] and not _may_overwrite(values[1], executor):
        params = (*params[:-1], False)
    is_direct = executor is None and type(device) is Cpu
    types = None if is_direct else _types(op, values, parts, params)
    lines = () if type(device) is Cpu else user_lines()
    operation = Operation(op, op.name.lstrip("_"), params, types, scope.step_id, lines)
    work = functools.partial(execute, device, operation, inputs)

    maybe_scalar = op.several_outputs or not values or gives_scalar(op, values[0], params)
    order = None
    if types is not None and not (op.several_outputs or parts):
        order = order_of_result(op, values, params, types[0])
    if executor is None:
        return results_of(device, operation, work(), maybe_scalar, order)

    for value in inputs:
        if type(value) is DeviceValue:
            value.executor = value.executor in (None, executor) and executor
        else:
            mirrors_of(value)
    results = pending(device, operation, executor._submit(work), maybe_scalar, order)
    for result in results:
        result.executor = executor
    return results


def results_of(
    device: CustomDevice, operation: Operation, handles: Sequence[Any], *traits: Any
) -> list[Array]:
    pairs = zip(handles, operation.output_types or [None] * len(handles), strict=True)
    return [finished(device, handle, like, *traits) for handle, like in pairs]


def pending(
    device: CustomDevice,
    operation: Operation,
    future: Future[Any],
    maybe_scalar: bool = True,
    order: Order = None,
) -> list[Array]:
    likes: Sequence[Any] | None = operation.output_types
    if likes is None:
        likes = [None] * (len(result_of(future)) if operation._op.several_outputs else 1)
    return [
        DeviceValue(device, n, like, maybe_scalar, order, future) for n, like in enumerate(likes)
    ]


class _Either(NamedTuple):
    """The user may cancel an op, and so may whatever runs it."""

    first: Any
    second: Any

    def check(self) -> None:
        self.first.check()
        self.second.check()


def execute(device: CustomDevice, operation: Operation, inputs: Sequence[Array]) -> Sequence[Any]:
    """Wait for the inputs, and give the handles of the results."""
    scope, before = current_scope(), THIS_THREAD.cancellation
    handles = list(map(handle_of, inputs))
    # Whatever the kernel does with tensors is its own affair, and happens at once, on the host.
    inner = Scope(scope.context, step_id=scope.step_id)
    if type(device) is not Cpu:
        inner = inner._replace(cancellation=scope.cancellation, member=scope.member)
    if scope.cancellation is not None:
        scope.cancellation.check()
        THIS_THREAD.cancellation = _Either(scope.cancellation, before or scope.cancellation)
    try:
        results = EMPTY.run(inner.run, device.execute, operation, handles)
    finally:
        THIS_THREAD.cancellation = before
    types = operation.output_types
    if not isinstance(results, (list, tuple)) or (types and len(results) != len(types)):
        raise InvalidValueError(
            f"{type(device).__name__}.execute must return a list with a handle for each result."
        )
    return results


def _types(op: Op, values: Values, parts: list[Any], params: Params) -> Any:
    """None if they depend on values, or if the op is in error: it says so itself when it runs."""
    if any(part.dtype.kind == "b" for part in parts):
        return (type_of(values[1]),) if op.hands_down else None
    operands = [x if type(x) in PYTHON_SCALARS else type_of(x) for x in values]
    try:
        return infer(op, operands, params)
    except Exception:
        return None


def _is_quick(op: Op, inputs: Sequence[Array]) -> bool:
    return not op.several_outputs and all(
        getattr(x, "is_ready", True) and getattr(x, "size", 1) < _FEW_ELEMENTS for x in inputs
    )


def _may_overwrite(value: Array, executor: Any) -> bool:
    """The array of a write is dead, but ops that read it may still be waiting elsewhere."""
    return (
        type(value) is DeviceValue
        and value.device._writes_in_place
        and value.executor is executor
        and not value.mirrors
    )
