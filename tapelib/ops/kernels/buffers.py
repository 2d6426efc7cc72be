"""Memory for large results, which one call of a function hands on to the next.

A tape frees all its arrays together, and the C library then gives that memory back to the system.
The next gradient would fault it in afresh, which can take as long as the arithmetic.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tapelib.core.keys import Shape
from tapelib.plumbing.contexts import context_variable, run_with

Result = TypeVar("Result")

# The number of elements from which an array's pages cost more than a look at the buffers.
WORTH_REUSING = 1 << 14
_MOST_BYTES = 1 << 26


class Buffers:
    """They go when the function that holds them does."""

    def __init__(self) -> None:
        # By size, the references to the arrays that have died. Each puts itself there.
        self._dead: dict[int, list[weakref.ref[Any]]] = {}
        # By the id of such a reference, dead or alive: itself and the memory.
        self._memory: dict[int, tuple[weakref.ref[Any], bytearray]] = {}
        self._bytes = 0

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        return run_with(_PRESENT, self, function, *args)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        dead = self._dead.setdefault(size, [])
        try:
            _, memory = self._memory.pop(id(dead.pop()))
        except IndexError:
            if self._bytes + size > _MOST_BYTES:
                return np.empty(shape, dtype)
            memory, self._bytes = bytearray(size), self._bytes + size
        # Its views have it for their base, since a bytearray is no ndarray. So it dies last.
        array: NDArray[Any] = np.ndarray(shape, dtype, memory)
        reference = weakref.ref(array, dead.append)
        self._memory[id(reference)] = reference, memory
        return array


_PRESENT: ContextVar[Buffers | None] = context_variable("tapelib.buffers", None)


def empty(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """As `np.empty`, from the buffers of the function that is running, if it has any."""
    buffers = _PRESENT.get()
    return np.empty(shape, dtype) if buffers is None else buffers.empty(shape, dtype)


def are_worthwhile(shapes: Iterable[Shape]) -> bool:
    return any(math.prod(shape) >= WORTH_REUSING for shape in shapes)
