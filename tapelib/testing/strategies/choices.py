"""`Chooser`: the small choices from which indices and programs are made."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tapelib.core.keys import Shape

Option = TypeVar("Option")


class Chooser:
    """Built on `below(n)`, which gives one of `range(n)`. Zero makes the simplest choice."""

    def __init__(self, below: Callable[[int], int]) -> None:
        self.below = below

    def pick(self, options: Sequence[Option]) -> Option:
        return options[self.below(len(options))]

    def flag(self) -> bool:
        return self.below(2) == 1

    def mask(self, shape: Shape) -> NDArray[Any]:
        size = math.prod(shape)
        packed = np.array([self.below(256) for _ in range(0, size, 8)], np.uint8)
        return np.unpackbits(packed, count=size, bitorder="little").astype(bool).reshape(shape)

    def place(self, length: int) -> int:
        """An index into an axis, counted from either end."""
        number = self.below(2 * length)
        return number if number < length else length - 1 - number

    def places(self, length: int, shape: Shape) -> NDArray[Any]:
        return np.array([self.place(length) for _ in range(math.prod(shape))]).reshape(shape)


def reading(data: bytes) -> Chooser:
    """A chooser that spends a byte on each choice, and makes the simplest when they run out."""
    remaining = iter(data)
    return Chooser(lambda count: next(remaining, 0) % count)
