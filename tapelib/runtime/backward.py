"""The backward pass over a tape that has met devices.

Each rule runs where its cotangent is, which is where the op ran. Each device gets a thread for as
long as the pass lasts, so that the walk only hands out the work.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from tapelib.autodiff.limits.entries import Gradients, Seeds
from tapelib.autodiff.tape import Entry, output_ids
from tapelib.core.chain import Chain, Recorder, current
from tapelib.core.devices import THIS_THREAD, Devices, placed_in
from tapelib.core.keys import Key, Keys
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.arrays import shapes
from tapelib.runtime.devices.device import HOST, CustomDevice
from tapelib.runtime.devices.moves import UNPACK, is_parallel, moved, packed, unpacked
from tapelib.runtime.devices.values import home_of, settled
from tapelib.runtime.execution.executor import Executor
from tapelib.runtime.execution.scope import current_scope
from tapelib.runtime.parallel.collectives import combined_on, total_of


class Derivatives(Devices):
    """The runtime's answers about derivatives."""

    def filled(self, number: int, like: Key) -> Array:
        """Only one number is copied to the device."""
        if not hasattr(like, "place") or current().tracer is not None:
            return super().filled(number, like)

        def on(device: CustomDevice, shape: tuple[int, ...]) -> Tensor:
            scalar = wrap(np.full((), number, like.dtype)[()])
            if not shape:
                return moved(scalar, device)
            return combined_on(
                device, lambda x: shapes.copy(shapes.broadcast_to(x[0], shape), "C"), [scalar]
            )

        device, lengths = like.place.device, like.place.shapes
        if lengths is None:
            return on(device, like.shape)
        return packed(list(map(on, device._components, lengths)), device)

    def arrived(self, derivative: Tensor, key: Key | None) -> Tensor:
        device, home = _device_of(key), home_of(derivative._value)
        if is_parallel(home) and not is_parallel(device):
            return combined_on(device, total_of, unpacked(derivative, home))
        return moved(derivative, device)

    def met_by(self, entries: list[Entry], seeds: Seeds, sources: Keys) -> set[CustomDevice]:
        if current().tracer is not None:
            return set()
        keys = [*[key for key, _ in seeds], *sources]
        if entries and output_ids(entries[0])[0] < self.last_op:
            keys += [key for entry in entries for key in entry[2]]
        found = {_device_of(key) for key in keys if hasattr(key, "place")}
        found.update(placed.device for _, seed in seeds if (placed := placed_in(seed._value)))
        return found | {HOST} if found or not current_scope().is_plain else found

    def following(self, walk: Callable[[], Any]) -> Any:
        scope, onlooker = current_scope(), _Onlooker()
        onlooker.recording = True
        inner = scope._replace(device=None, policy="silent", lanes=scope.lanes or {})
        return current().extended([onlooker]).run(inner.run, walk)

    def walking(
        self,
        met: Collection[CustomDevice],
        seeds: Seeds,
        sources: Keys,
        walk: Callable[[Seeds], Gradients],
    ) -> Gradients:
        scope = current_scope()
        lanes = scope.lanes or {}
        # Under an executor, the user has chosen the order. A component has one thread.
        own_lanes = not (lanes or scope.executor or scope.member)
        if own_lanes:
            lanes = {device: _Lane(True) for device in met if _gets_a_lane(device, set(met))}

        def there_and_back() -> Gradients:
            found = walk([(key, self.arrived(seed, key)) for key, seed in seeds])
            pairs = zip(found, sources, strict=True)
            return [g if g is None else self.arrived(g, key) for g, key in pairs]

        with contextlib.ExitStack() as ending:
            if own_lanes:
                for lane in lanes.values():
                    ending.push(lambda _, error, __, lane=lane: lane._finish(error))
            gradients = scope._replace(lanes=lanes).run(self.following, there_and_back)
        for gradient in gradients if own_lanes else ():
            if gradient is not None:
                gradient._value = settled(gradient._value)
        return gradients

    def each_component(self, keys: Sequence[Key]) -> list[Tensor]:
        device: Any = next(filter(is_parallel, map(_device_of, keys)), None)
        return [device.device_ids == n for n in range(len(device._components))] if device else []

    def components_in_turn(self, entries: list[Entry], target: Key, sources: Keys) -> list[Tensor]:
        if not any(is_parallel(_device_of(key)) for key in sources):
            return []
        may_meet = any(entry[0].custom or entry[0] is UNPACK for entry in entries)
        return self.each_component([target]) if may_meet else []


def _device_of(key: Any) -> CustomDevice:
    return key.place.device if hasattr(key, "place") else HOST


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

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        pass
