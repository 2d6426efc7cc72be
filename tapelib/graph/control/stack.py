"""The stack on which a loop leaves what its backward pass needs.

These ops come into a body only when it is prepared for a back end, so nobody differentiates,
batches or saves them. The first param of each tells one stack from another. To a graph the top is
an integer, which puts the ops in order. Here it is a tuple of the earlier top, a size and a frame.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.core.op import Op
from tapelib.graph.ir.builder import Builder
from tapelib.ops.results.inference import ArrayType

TOP = ArrayType((), np.dtype(np.int64))

# In bytes, for each stack.
BUDGET = 1 << 30
# What Python's objects take besides their numbers.
_OVERHEAD = 48


class OverBudget(Exception):
    """The program must run again, in a form that computes the states of its loops anew."""


def size_of(like: ArrayType) -> int:
    return math.prod(like.shape) * like.dtype.itemsize


def _push(top: Any, *rest: Any) -> Sequence[Any]:
    *frame, _, size = rest
    if (size := top[1] + size + _OVERHEAD * (1 + len(frame))) > BUDGET:
        raise OverBudget
    # Copies, since an array may go on to be written in place.
    return [(top, size, *[x.copy() if type(x) is np.ndarray else x for x in frame])]


NEW_STACK = Op("new_stack", lambda name: [(None, 0)], param_count=1)
# Its second param is the size of the frame.
PUSH = Op("push", _push, param_count=2)
POP = Op("pop", lambda top, name: [top[0], *top[2:]], param_count=1)
NEW_STACK.several_outputs = PUSH.several_outputs = POP.several_outputs = True
PUSH.traits = {"fresh"}


def pushed(builder: Builder, top: int, frame: Sequence[int], stack: int) -> int:
    size = sum(map(size_of, builder.types_of(frame)))
    return builder.add(PUSH, [top, *frame], (stack, size), [TOP])[0] if frame else top


def popped(
    builder: Builder, top: int, types: Sequence[ArrayType], stack: int
) -> tuple[int, list[int]]:
    top, *frame = builder.add(POP, [top], (stack,), [TOP, *types]) if types else [top]
    return top, frame
