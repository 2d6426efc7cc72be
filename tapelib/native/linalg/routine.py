"""Ops that are no fused loop, but a function of their own: matrix products and factorisations."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tapelib.core.keys import Shape
from tapelib.core.op import Params
from tapelib.native.llvm.module import Module
from tapelib.native.llvm.value import DType
from tapelib.ops.results.inference import ArrayType


class StridedType(NamedTuple):
    """How an operand lies in memory. Its strides count elements, and may be zero or negative."""

    shape: Shape
    strides: tuple[int, ...]
    dtype: DType


def c_strides(shape: Shape) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def in_c_order(shape: Shape, dtype: DType) -> StridedType:
    return StridedType(shape, c_strides(shape), dtype)


class Routine(NamedTuple):
    """A function of pointers: to the operands, to the results in C order, and to scratch memory.

    It leaves its operands alone, and returns an int32. That is 0, or else the op's NumPy kernel is
    to run instead, which raises the error or deals with the NaN that the routine has met.
    """

    function: str
    scratch_bytes: int
    # Roughly how many numbers it adds or multiplies.
    work: int
    # For the report, such as "BLAS dgemm".
    description: str


# Gives None for what it cannot do. No operand or result is empty.
RoutineWriter = Callable[[Module, list[StridedType], Sequence[ArrayType], Params], Routine | None]

# By the name of the op.
ROUTINES: dict[str, RoutineWriter] = {}
