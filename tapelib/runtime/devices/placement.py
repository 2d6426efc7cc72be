"""Choosing the device for an op, and bringing its operands there."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.custom.custom_op import CustomOp
from tapelib.core.chain import Chain
from tapelib.core.devices import placed_in
from tapelib.core.dispatch import apply, dispatch
from tapelib.core.keys import BORROWED, Key, Keys
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.opaque import Opaque, OpenIndex
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.core.snapshots import snapshot
from tapelib.core.tensor import wrap
from tapelib.errors import PlacementError
from tapelib.ops.arrays.indices import as_index, normalise_index
from tapelib.plumbing.frames import user_line, user_stack_level
from tapelib.runtime.devices.device import HOST, Cpu, CustomDevice, Operation
from tapelib.runtime.devices.moves import MOVES, is_parallel, moved
from tapelib.runtime.devices.running import opened, run
from tapelib.runtime.devices.values import DeviceValue, copy_on, handle_of, home_of
from tapelib.runtime.execution.scope import Scope, current_scope


class PlacementWarning(UserWarning):
    """Under the policy "warn", an input was copied to the device of its op.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     with tl.runtime.Context(cpu_devices=2, placement_policy="warn"):
    ...         y = tl.constant(1.0).to_device("CPU:1") + 1
    >>> caught[0].category is tl.runtime.PlacementWarning
    True
    """


def is_concerned(chain: Chain, op: Op, values: Values, params: Params) -> bool:
    """Whether an op needs the runtime. In a trace none does: a graph runs whole, on one device."""
    if chain.tracer is not None:
        return False
    for value in values:
        if isinstance(value, Opaque) and placed_in(value) is not None:
            return True
    if op in MOVES or not current_scope().is_plain:
        return True
    return OpenIndex in map(type, params) and any(map(placed_in, opened(op, params)[0]))


def place_and_dispatch(chain: Chain, op: Op, keys: Keys, values: Values, params: Params) -> Any:
    stays = "restates" in op.traits and len(values) == 1 and not op.several_outputs
    if isinstance(op, CustomOp) or op in MOVES or stays:
        return _noting_places(dispatch(chain, op, keys, values, params, True, op.kernel))
    scope, parts = current_scope(), opened(op, params)[0]
    inputs = [*values, *parts]
    device = device_for(scope, op, params, inputs)
    if is_parallel(device) and _needs_components(inputs, parts):
        return chain.run(_on_each_component, device, op, keys, values, params)

    # Then the op gets plain arrays, and a tape which saves them needs no runtime to walk back.
    is_ordinary = device is HOST and not (scope.executor or scope.lanes)

    def brought(key: Key | None, value: Array) -> tuple[Key | None, Array]:
        if key is BORROWED:
            return (key, value) if is_ordinary else (None, copy_on(device, snapshot(value)))
        if type(value) not in PYTHON_SCALARS and home_of(value) is not device:
            _obey_policy(scope, op, value, device)
            tensor = chain.run(moved, wrap(value, key if op.differentiable else None), device)
            key, value = tensor._key, tensor._value
        return key, handle_of(value) if is_ordinary else value

    new_keys, new_values = zip(*map(brought, keys, values), strict=True) if values else ((), ())
    if parts:
        index = [brought(None, x)[1] if isinstance(x, Opaque) else x for x in params[1]]
        params = (params[0], as_index(tuple(index)), params[2])
    if op.hands_down is not None and new_values[1] is not values[1]:
        params = (*params[:-1], False)

    def kernel(*args: Any) -> Any:
        results = run(device, op, args[: len(values)], args[len(values) :])
        return results if op.several_outputs else results[0]

    # The rules of accumulators and batchers run inside this, and belong where the op does.
    inner = scope._replace(device=device, policy="silent")
    out = inner.run(dispatch, chain, op, new_keys, new_values, params, True, kernel)
    return _noting_places(out)


def _noting_places(out: Any) -> Any:
    for tensor in out if type(out) is tuple else [out]:
        if tensor._key is not None and (placed := placed_in(tensor._value)) is not None:
            tensor._key.place = placed.place
    return out


def device_for(scope: Scope, op: Op, params: Params, inputs: Sequence[Array]) -> CustomDevice:
    if op.stays_on_host:
        return HOST
    homes = list(dict.fromkeys(map(home_of, inputs)))
    custom = [home for home in homes if type(home) is not Cpu]
    if parallel := list(filter(is_parallel, custom)):
        custom = parallel
    if scope.lanes is not None and scope.device is None:
        return next((home for home in (*custom, *homes) if home is not HOST), HOST)

    pinning = [home for home in custom if type(home).pin is not CustomDevice.pin]
    operation = Operation(op, op.name.lstrip("_"), params)
    pinned = next((home for home in pinning if home.pin(operation)), None)
    device = pinned or scope.device or (custom[0] if custom else HOST)
    involved = list(dict.fromkeys(custom if type(device) is Cpu else [device, *custom]))
    if scope.policy != "silent" or scope.member is None:
        for other in involved[1:]:
            if not (involved[0].is_peer(other) or (is_parallel(device) and not is_parallel(other))):
                raise PlacementError(
                    f"{operation.op_type} involves two custom devices, {involved[0].name} and "
                    f"{other.name}. Move the inputs to one, with to_device.\n  {user_line()}"
                )
    return device


def _obey_policy(scope: Scope, op: Op, value: Array, device: CustomDevice) -> None:
    policy = scope.policy
    if policy == "silent" or is_parallel(device) or is_parallel(home_of(value)):
        return
    if policy == "silent_for_int32" and value.dtype == np.int32:
        return
    finding = (
        f"{op.name.lstrip('_')} runs on {device.name}, but has an input on {home_of(value).name}"
    )
    if policy != "warn":
        raise PlacementError(
            f"{finding}, which the placement policy {policy!r} does not copy. Move it with "
            f"to_device, or run the op there with tl.device.\n  {user_line()}"
        )
    warnings.warn(f"{finding}, which is copied.", PlacementWarning, user_stack_level())


def is_ragged(value: Any) -> bool:
    placed = placed_in(value)
    return placed is not None and placed.place.shapes is not None


def _needs_components(inputs: Sequence[Array], parts: Sequence[Any]) -> bool:
    """Rules need shapes. So an op on ragged values, or one that may give them, is recorded as an op
    on each component, and only `pack` and `unpack` ever see them.
    """
    masks = (type(part) is DeviceValue and part.dtype.kind == "b" for part in parts)
    return any(map(is_ragged, inputs)) or any(masks)


def _on_each_component(device: Any, op: Op, keys: Keys, values: Values, params: Params) -> Any:
    operands = [
        x if key is BORROWED or type(x) in PYTHON_SCALARS else wrap(x, key)
        for x, key in zip(values, keys, strict=True)
    ]
    index: Any = params[1] if op.is_indexing and type(params[1]) is OpenIndex else ()

    def component(operands: list[Array], index: list[Any]) -> Any:
        own = (params[0], normalise_index(tuple(index))[0], params[2]) if index else params
        return apply(op, *operands, *(own if op.hands_down is None else (*own[:-1], False)))

    index = [wrap(part) if isinstance(part, Opaque) else part for part in index]
    return device._call(component, (operands, index), {})
