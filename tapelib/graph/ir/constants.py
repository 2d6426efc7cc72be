"""Comparing constants and params bit for bit, without reading a large array again and again."""

import struct
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core.op import Array

_SAMPLE = 64
# An array is compared in full with at most this many others, which keeps the time linear.
_RIVALS = 4
_EXACT = frozenset({int, str, type(None), type(Ellipsis)})
_bits_of_float = struct.Struct("d").pack


def stored(array: NDArray[Any]) -> NDArray[Any]:
    """The array without the repeats of a broadcast."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def _sample(array: NDArray[Any]) -> bytes:
    return array.flat[:: array.size // _SAMPLE + 1].tobytes()


class Constants:
    """What has been found out about arrays. It holds on to them, so that their ids stay theirs."""

    def __init__(self) -> None:
        self._keys: dict[int, tuple[NDArray[Any], Hashable]] = {}
        self._fills: dict[int, tuple[NDArray[Any], Array | None]] = {}
        self._lookalikes: dict[Hashable, list[NDArray[Any]]] = {}

    def key(self, param: Any) -> Hashable:
        """Equal only for params that no op can tell apart, unlike 0.0 and -0.0, or 1 and True."""
        kind: Any = type(param)
        if kind in _EXACT:
            return param
        if kind is float:
            return kind, _bits_of_float(param)
        if isinstance(param, tuple):
            return (kind, *map(self.key, param))
        if kind is slice:
            return (kind, *map(self.key, (param.start, param.stop, param.step)))
        if kind in (bool, complex) or isinstance(param, np.generic):
            return kind, np.asarray(param).tobytes()
        if isinstance(param, np.dtype):
            return kind, param
        if kind is not np.ndarray:
            return kind, id(param)
        if id(param) not in self._keys:
            self._keys[id(param)] = param, self._array_key(param)
        return self._keys[id(param)][1]

    def _array_key(self, array: NDArray[Any]) -> Hashable:
        core = stored(array)
        looks = (np.ndarray, array.dtype, array.shape, core.shape, _sample(core))
        if core.size < _SAMPLE:
            return looks
        rivals = self._lookalikes.setdefault(looks, [])
        for rival in rivals[-_RIVALS:]:
            if stored(rival).tobytes() == core.tobytes():
                return np.ndarray, id(rival)
        rivals.append(array)
        return np.ndarray, id(array)

    def fill(self, array: Array) -> Array | None:
        """The number in every element, or None if they differ. A Python number stays one."""
        if type(array) is not np.ndarray:
            return array
        if id(array) not in self._fills:
            self._fills[id(array)] = array, _fill(stored(array)) if array.size else None
        return self._fills[id(array)][1]


def _fill(array: NDArray[Any]) -> Array | None:
    first = array.flat[0]
    bits, sample = first.tobytes(), _sample(array)
    alike = sample == bits * (len(sample) // len(bits)) and array.tobytes() == bits * array.size
    return first if alike else None
