"""The Python side of a statement that native code cannot do."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core.devices import THIS_THREAD
from tapelib.native.loop_ir.expressions import Buffer
from tapelib.native.loop_ir.statements import PythonCall
from tapelib.native.loop_ir.views import Strided

Arrays = Sequence[NDArray[Any]]


def callback(statement: PythonCall, offsets: dict[Buffer, int]) -> Callable[..., None]:
    """A function of the workspace and the other arrays of a call."""
    function = statement.function
    operands = [_operand(x, offsets) for x in statement.operands]
    results = [_finder(view, offsets) for view in statement.results]

    def run(*arrays: NDArray[Any]) -> None:
        if cancellation := THIS_THREAD.cancellation:
            cancellation.check()
        found = function(*[operand(arrays) for operand in operands])
        for result, array in zip(results, found, strict=True):
            result(arrays)[...] = array

    return run


def _operand(x: Any, offsets: dict[Buffer, int]) -> Callable[[Arrays], Any]:
    if type(x) is not Strided:
        return lambda arrays: x
    find = _finder(x, offsets)
    return find if x.shape else lambda arrays: find(arrays)[()]


def _finder(view: Strided, offsets: dict[Buffer, int]) -> Callable[[Arrays], NDArray[Any]]:
    """Gives a view of the array that owns the memory, so NumPy checks it and keeps that alive."""
    shape, dtype, size = view.shape, view.dtype, view.dtype.itemsize
    constant, position = view.buffer.constant, view.buffer.given or 0
    stack = offsets[view.buffer] if view.buffer.grows else None
    start = (0 if stack else offsets.get(view.buffer, 0)) + size * view.offset.constant
    strides = [size * stride for stride in view.strides]
    terms = [
        (_finder(Strided((), x.dtype, x.detail.buffer, x.detail.offset, ()), offsets), size * times)
        for x, times in view.offset.terms
    ]

    def find(arrays: Arrays) -> NDArray[Any]:
        offset = start
        for term, times in terms:
            offset += int(term(arrays)) * times
        owner: Any = arrays[position] if constant is None else constant
        owner = owner.stacks[stack] if stack else owner
        return np.ndarray(shape, dtype, owner.data, offset, strides)

    def recall(arrays: Arrays) -> NDArray[Any]:
        memory: Any = arrays[0]
        if (found := memory.views.get(view)) is None:
            found = memory.views[view] = find([memory.plain])
        return found

    return find if terms or position or stack else recall
