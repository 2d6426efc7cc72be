"""The backward pass over a tape that has met devices.

Each rule runs where its cotangent is, which is where the op ran. Each device gets a thread for as
long as the pass lasts, so that the walk only hands out the work.
"""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from tapelib.autodiff.tape import Entry
from tapelib.autodiff.walk import Walk
from tapelib.core.chain import Chain, Monitor, Recorder, current
from tapelib.core.devices import THIS_THREAD, placed_in
from tapelib.core.keys import Key, Keys
from tapelib.core.op import Op, Params, Values
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.arrays import shapes
from tapelib.runtime.devices.device import HOST, CustomDevice
from tapelib.runtime.devices.moves import UNPACK, home_of, is_parallel, moved, packed, unpacked
from tapelib.runtime.devices.values import Place, settled
from tapelib.runtime.execution.executor import Executor
from tapelib.runtime.execution.scope import current_scope
from tapelib.runtime.parallel.collectives import combined_on, total_of

_AT_HOME = Place(HOST)


def place_of(key: Any) -> Place:
    return getattr(key, "place", _AT_HOME)


def devices_in(
    entries: list[Entry], seeds: Sequence[tuple[Key, Tensor]], sources: Sequence[Key | None]
) -> set[CustomDevice]:
    """Empty if the pass can do without the runtime."""
    if current().tracer is not None:
        return set()
    keys = [*[key for entry in entries for key in entry[2]], *[key for key, _ in seeds], *sources]
    found = {place_of(key).device for key in keys if hasattr(key, "place")}
    found.update(placed.device for _, seed in seeds if (placed := placed_in(seed._value)))
    return found | {HOST} if found or not current_scope().is_plain else found


def components_in_turn(
    entries: list[Entry], target: Key, sources: Sequence[Key | None]
) -> list[Tensor]:
    """For each component of the target, a parallel flag that is true on it alone.

    Empty if the target is ordinary, or if no component meets another, so that one seed serves all.
    """
    device: Any = place_of(target).device
    if not any(is_parallel(place_of(key).device) for key in sources) or not is_parallel(device):
        return []
    if not any(entry[0].custom or entry[0] is UNPACK for entry in entries):
        return []
    return each_component([target])


def each_component(keys: Sequence[Key]) -> list[Tensor]:
    """The same flags for the first parallel value among these, or none if all are ordinary."""
    device: Any = next(filter(is_parallel, [place_of(key).device for key in keys]), None)
    return [device.device_ids == n for n in range(len(device._components))] if device else []


class _Lane(Executor):
    def _submit(self, work: Callable[[], Any]) -> Future[Any]:
        def on_one_core() -> Any:
            THIS_THREAD.is_one_core = True
            return work()

        return super()._submit(on_one_core)


def _gets_a_lane(device: CustomDevice, devices: set[CustomDevice]) -> bool:
    is_alone = devices <= {device, HOST}
    return not (is_parallel(device) or (is_alone and device._is_slow_to_change_threads))


class _Onlooker(Recorder):
    """Tracks nothing, but makes all rules run on tensors, as any recorder would."""

    def tracks(self, key: Key) -> bool:
        return False

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        pass


def following(walk: Callable[[], Any]) -> Any:
    """Run a backward pass on tensors, with each op where its operands are."""
    scope, onlooker = current_scope(), _Onlooker()
    onlooker.recording = True
    inner = scope._replace(device=None, policy="silent", lanes=scope.lanes or {})
    return current().extended([onlooker]).run(inner.run, walk)


def backward_on(
    devices: set[CustomDevice],
    entries: list[Entry],
    seeds: Sequence[tuple[Key, Tensor]],
    sources: Sequence[Key | None],
    default_zeros: bool,
    monitor: Monitor | None,
) -> list[Tensor | None]:
    scope = current_scope()
    lanes = scope.lanes or {}
    # Under an executor, the user has chosen the order. A component has one thread.
    own_lanes = not (lanes or scope.executor or scope.member)
    if own_lanes:
        lanes = {device: _Lane(True) for device in devices if _gets_a_lane(device, devices)}

    def walk() -> list[Tensor | None]:
        placed = [(key, arrived(seed, key)) for key, seed in seeds]
        if monitor:
            found = monitor.backward(entries, placed, sources, default_zeros)
        else:
            found = Walk(sources, default_zeros, observed=True).gradients(entries, placed)
        return [g if g is None else arrived(g, k) for g, k in zip(found, sources, strict=True)]

    with contextlib.ExitStack() as ending:
        if own_lanes:
            for lane in lanes.values():
                ending.push(lambda _, error, __, lane=lane: lane._finish(error))
        gradients = scope._replace(lanes=lanes).run(following, walk)
    for gradient in gradients if own_lanes else ():
        if gradient is not None:
            gradient._value = settled(gradient._value)
    return gradients


def arrived(derivative: Tensor, key: Key | None) -> Tensor:
    """A cotangent on the device of its value. That of a replicated value is the sum."""
    device, home = place_of(key).device, home_of(derivative._value)
    if is_parallel(home) and not is_parallel(device):
        return combined_on(device, total_of, unpacked(derivative, home))
    return moved(derivative, device)


def filled(number: int, key: Any) -> Tensor:
    """An array like the value with this key, on its device. Only one number is copied there."""
    device, shapes_of_parts = place_of(key)

    def on(device: CustomDevice, shape: tuple[int, ...]) -> Tensor:
        scalar = wrap(np.full((), number, key.dtype)[()])
        if not shape:
            return moved(scalar, device)
        return combined_on(
            device, lambda x: shapes.copy(shapes.broadcast_to(x[0], shape), "C"), [scalar]
        )

    if shapes_of_parts is None:
        return on(device, key.shape)
    return packed(list(map(on, device._components, shapes_of_parts)), device)
