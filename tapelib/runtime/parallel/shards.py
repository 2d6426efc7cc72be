"""Splitting the data of `data_parallel` by rows, and keeping the shards on their devices."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from tapelib.core.conversions import is_tracked
from tapelib.core.opaque import Opaque
from tapelib.core.operands import NUMERIC, as_array
from tapelib.core.snapshots import same_bits
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.graph.ir.body import type_of
from tapelib.runtime.devices.device import Cpu, CustomDevice
from tapelib.runtime.devices.moves import is_parallel, moved, unpacked
from tapelib.runtime.devices.values import count_copy, finished, home_of, is_sound, mirrors_of
from tapelib.runtime.parallel.collectives import combined_on
from tapelib.runtime.parallel.device import ParallelDevice, own_tensor

Bounds = tuple[int, int]


class _Chunked:
    """A Dask array. Its rows go to their devices without passing through this process."""

    def __init__(self, array: Any) -> None:
        if array.dtype.kind not in NUMERIC:
            raise InvalidTypeError(f"Expected numbers, but got a Dask array of {array.dtype}.")
        if any(map(math.isnan, array.shape)):
            raise InvalidValueError(
                "The shape of this Dask array is unknown. Call its compute_chunk_sizes() first."
            )
        # A write to the array gives it another name.
        self.array, self.name, self.shape = array, array.name, array.shape
        self._shards: dict[tuple[CustomDevice, Bounds], Any] = {}

    def shard(self, bounds: Bounds, device: CustomDevice) -> Tensor:
        if not is_sound(self._shards.get((device, bounds))):
            rows = self.array[slice(*bounds)]
            self._shards[device, bounds] = finished(
                device, device._copy_chunks(rows), type_of(rows)
            )
            count_copy("dask", device.name, rows)
        return wrap(self._shards[device, bounds])


class Splitter:
    def __init__(self, parallel: ParallelDevice) -> None:
        self._devices = parallel._components
        # By position, for the data of the last call that was no Tensor: what its shards hang on.
        self._copies: dict[int, Any] = {}
        self._chunked: dict[int, _Chunked] = {}

    def shards(self, data: Sequence[Any]) -> list[Sequence[Tensor]]:
        """For each array, its shards. A device for which there is no row is left out."""
        if not data:
            raise InvalidValueError("data_parallel needs data to split: call g(params, *data).")
        wholes = list(itertools.starmap(self._steady, enumerate(data)))
        lengths = {self._lengths(whole) for whole in wholes if _is_packed(whole)}
        rows = {*map(sum, lengths), *[_rows(whole) for whole in wholes if not _is_packed(whole)]}
        if len(rows) > 1 or len(lengths) > 1:
            found = sorted(rows) if len(rows) > 1 else sorted(lengths)
            raise InvalidValueError(
                f"The data must all have the same number of rows, but has {found}. Pass what all "
                "the shards share in params, or close over it."
            )
        count = max(1, min(len(self._devices), (total := rows.pop())))
        even = [(total + count - 1 - number) // count for number in range(count)]
        ends = itertools.accumulate(lengths.pop() if lengths else even)
        places = list(zip(itertools.pairwise([0, *ends]), self._devices, strict=False))
        return [
            unpacked(whole, home_of(whole._value))
            if _is_packed(whole)
            else [_shard(whole, *place) for place in places]
            for whole in wholes
        ]

    def _steady(self, position: int, leaf: Any) -> Any:
        """The data, around the same object as last time if it has not changed."""
        if type(leaf).__module__.startswith("dask.array."):
            known = self._chunked.get(position)
            if known is None or not known.name == known.array.name == leaf.name:
                known = self._chunked[position] = _Chunked(leaf)
            return known
        array = as_array(leaf)
        if isinstance(array, Tensor):
            return own_tensor(array)
        copy = self._copies.get(position)
        if copy is None or not same_bits(copy, array):
            copy = self._copies[position] = array.copy(order="K")
        return wrap(copy)

    def _lengths(self, whole: Tensor) -> tuple[int, ...]:
        device: Any = home_of(whole._value)
        if device._components != self._devices:
            raise InvalidValueError("The data is packed for other devices than data_parallel's.")
        return tuple(map(_rows, unpacked(wrap(whole._value), device)))


def _is_packed(whole: Tensor | _Chunked) -> bool:
    return isinstance(whole, Tensor) and is_parallel(home_of(whole._value))


def _rows(whole: Tensor | _Chunked) -> int:
    if not whole.shape:
        raise InvalidValueError(
            "data_parallel cannot split a scalar. Pass it in params, or as a keyword."
        )
    return whole.shape[0]


def _shard(whole: Tensor | _Chunked, bounds: Bounds, device: CustomDevice) -> Tensor:
    if isinstance(whole, _Chunked):
        return whole.shard(bounds, device)
    value, home = whole._value, home_of(whole._value)
    is_batched = isinstance(value, Opaque) and value.owner is not None
    # A CPU's shard costs nothing, and to keep a view of an array would keep that alive.
    keeps = not (is_batched or is_tracked(whole._key) or type(device) is Cpu or device is home)
    mirrors = mirrors_of(value) if keeps else {}
    if not is_sound(mirrors.get((device, bounds))):
        part = combined_on(home, lambda x: x[0][slice(*bounds)], [wrap(value, whole._key)])
        shard = own_tensor(moved(own_tensor(part), device))
        if not keeps:
            return shard
        mirrors[device, bounds] = shard._value
    return wrap(mirrors[device, bounds])
