"""Lists of arrays as one real vector, in which a complex entry takes two places.

Both of tapelib's conventions for complex numbers are the ordinary ones for that vector, so
nothing else in the checker has to know about shapes, nests or complex numbers.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core.op import Array
from tapelib.core.tensor import Tensor

Vector = NDArray[np.float64]


def raw(array: Array) -> Array:
    return array._peek() if isinstance(array, Tensor) else array


def flatten(arrays: Sequence[Array]) -> Vector:
    parts = [np.empty(0)]
    for array in map(raw, arrays):
        wide = complex if array.dtype.kind == "c" else float
        parts.append(np.asarray(array, wide).ravel().view(float))
    return np.concatenate(parts)


class Packing:
    """Where the entries of arrays like `examples` lie in the vector, and what users call them."""

    def __init__(self, examples: Sequence[Array], names: Sequence[str]) -> None:
        self.examples = list(map(raw, examples))
        self.names = list(names)
        self.sizes = [x.size * (1 + (x.dtype.kind == "c")) for x in self.examples]
        self.starts = [0, *itertools.accumulate(self.sizes)]

    def fits(self, arrays: Sequence[Array]) -> bool:
        forms = [[(x.shape, x.dtype.kind) for x in group] for group in (arrays, self.examples)]
        return forms[0] == forms[1]

    def arrays(self, vector: Vector) -> list[Any]:
        """New arrays and scalars with the examples' dtypes and order in memory."""
        arrays = []
        for example, start, size in zip(self.examples, self.starts, self.sizes, strict=False):
            part, array = vector[start : start + size], np.empty_like(example)
            array[...] = (part.view(complex) if array.dtype.kind == "c" else part).reshape(
                array.shape
            )
            arrays.append(array if isinstance(example, np.ndarray) else array[()])
        return arrays

    def precision(self) -> float:
        """The machine epsilon of the least precise array. The vector has no more than double's."""
        return max(float(np.finfo(x.dtype).eps) for x in (np.float64(), *self.examples))

    def owner(self, place: int) -> int:
        return int(np.searchsorted(self.starts, place, "right")) - 1

    def name(self, place: int) -> str:
        """An entry as the user would write it, such as `args[0]['w'][1, 2].imag`."""
        number = self.owner(place)
        example, offset, part = self.examples[number], place - self.starts[number], ""
        if example.dtype.kind == "c":
            offset, part = offset // 2, (".real", ".imag")[offset % 2]
        index = ", ".join(map(str, np.unravel_index(offset, example.shape)))
        return self.names[number] + (f"[{index}]" if index else "") + part
