"""What the lowering knows of each value of a graph: how to get at its element at any index."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.core.keys import Shape
from tapelib.core.op import Array
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.graph.ir.body import type_of
from tapelib.graph.ir.constants import Constants, stored
from tapelib.native.linalg.routine import c_strides
from tapelib.native.llvm.value import DType, is_computable
from tapelib.native.loop_ir.expressions import (
    AXES,
    ZERO,
    Access,
    Affine,
    Buffer,
    Expression,
    Guards,
    Index,
    as_index,
    choose,
    constant,
    convert,
)


@dataclasses.dataclass(eq=False, slots=True)
class LazyView:
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def buffers(self) -> frozenset[Buffer]:
        """All that it reads."""
        return frozenset()

    @property
    def cost(self) -> int:
        """How large the expression for an element is."""
        return 1

    @property
    def is_weak(self) -> bool:
        return False

    def element(self, index: Index, guards: Guards = ()) -> Expression:
        """The index has to be in bounds wherever the guards hold."""
        raise NotImplementedError

    def broadcast_element(self, index: Index, guards: Guards = ()) -> Expression:
        return self.element(self.own_index(index), guards)

    def own_index(self, index: Index) -> Index:
        """For an index into a broadcast of this."""
        if not self.shape:
            return ()
        pairs = zip(
            (*[ZERO] * len(self.shape), *index)[-len(self.shape) :], self.shape, strict=True
        )
        return tuple([part if length > 1 else ZERO for part, length in pairs])


@dataclasses.dataclass(eq=False, slots=True)
class Filled(LazyView):
    """The same number everywhere. A Python number takes on the dtype of what it meets."""

    number: Array

    @property
    def is_weak(self) -> bool:
        return type(self.number) in PYTHON_SCALARS

    def element(self, index: Index, guards: Guards = ()) -> Expression:
        if is_computable(self.dtype):
            return constant(self.number, self.dtype)
        buffer = Buffer(self.dtype.itemsize, np.array([self.number], self.dtype))
        return Expression("load", self.dtype, (), Access(buffer, ZERO))


@dataclasses.dataclass(eq=False, slots=True)
class Strided(LazyView):
    """Part of a buffer. The offset may depend on integers in memory, such as a loop's counter."""

    buffer: Buffer
    offset: Affine
    strides: tuple[int, ...]

    @property
    def buffers(self) -> frozenset[Buffer]:
        return frozenset([self.buffer, *[term.detail.buffer for term, _ in self.offset.terms]])

    @property
    def is_contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, c_strides(self.shape), strict=True)
        return all(length == 1 or stride == wanted for length, stride, wanted in pairs)

    @property
    def is_whole(self) -> bool:
        fills = self.size * self.dtype.itemsize == self.buffer.size
        return fills and self.offset == ZERO and self.is_contiguous

    def is_same(self, other: LazyView) -> bool:
        if type(other) is not Strided or (other.buffer, other.offset) != (self.buffer, self.offset):
            return False
        return all(
            n == 1 or a == b
            for n, a, b in zip(self.shape, self.strides, other.strides, strict=True)
        )

    def offset_of(self, index: Index) -> Affine:
        offset = self.offset
        for part, stride in zip(index, self.strides, strict=True):
            offset += part * stride
        return offset

    def element(self, index: Index, guards: Guards = ()) -> Expression:
        return Expression(
            "load", self.dtype, (), Access(self.buffer, self.offset_of(index), guards)
        )


class Computed(LazyView):
    """Other views, put together wherever an element is wanted: a roll, a padding or a gather."""

    __slots__ = ("_buffers", "_cost", "_element")

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        element: Callable[[Index, Guards], Expression],
        sources: Sequence[LazyView],
    ) -> None:
        super().__init__(shape, dtype)
        self._element = element
        self._buffers = frozenset().union(*[source.buffers for source in sources])
        self._cost = 1 + sum(source.cost for source in sources)

    @property
    def buffers(self) -> frozenset[Buffer]:
        return self._buffers

    @property
    def cost(self) -> int:
        return self._cost

    def element(self, index: Index, guards: Guards = ()) -> Expression:
        return self._element(index, guards)


def in_new_buffer(shape: Shape, dtype: DType, **home: Any) -> Strided:
    """All of a new buffer."""
    buffer = Buffer(math.prod(shape) * dtype.itemsize, **home)
    return Strided(shape, dtype, buffer, ZERO, c_strides(shape) if shape else ())


def mapped(
    x: LazyView,
    shape: Shape,
    source_index: Callable[[Index], Index],
    scalars: Sequence[LazyView] = (),
) -> LazyView:
    """The view whose element at an index is that of `x` at an affine function of the index.

    That function may also use the values of the `scalars`.
    """
    if type(x) is Filled:
        return Filled(shape, x.dtype, x.dtype.type(x.number))
    if type(x) is not Strided:
        return Computed(shape, x.dtype, lambda i, g: x.element(source_index(i), g), [x, *scalars])
    axes = AXES[: len(shape)]
    offset = x.offset_of(source_index(tuple(map(as_index, axes))))
    start = Affine(offset.constant, tuple([pair for pair in offset.terms if pair[0].op != "axis"]))
    return Strided(shape, x.dtype, x.buffer, start, tuple(map(offset.step, axes)))


def of_constant(array: Array) -> LazyView:
    shape, dtype = type_of(array)
    number = Constants().fill(array) if 0 not in shape else dtype.type(0)
    if number is not None:
        return Filled(shape, dtype, number)
    core = stored(array)
    core = core if core.flags.f_contiguous else np.ascontiguousarray(core)
    strides = [s // dtype.itemsize * (n > 1) for s, n in zip(core.strides, core.shape, strict=True)]
    return Strided(shape, dtype, Buffer(core.nbytes, core.ravel("K")), ZERO, tuple(strides))


def replaced(index: Index, axis: int, part: Affine) -> Index:
    return (*index[:axis], part, *index[axis + 1 :])


def converted(x: LazyView, dtype: DType) -> LazyView:
    if type(x) is Filled:
        with np.errstate(all="ignore"):
            return Filled(x.shape, dtype, np.asarray(x.number).astype(dtype)[()])
    if x.dtype == dtype:
        return x
    return Computed(x.shape, dtype, lambda i, g: convert(x.element(i, g), dtype), [x])


def guarded(
    conditions: Guards,
    guards: Guards,
    inside: Callable[[Guards], Expression],
    outside: Callable[[], Expression],
) -> Expression:
    """`inside` where all the conditions hold, which it may rely on, and `outside` elsewhere."""
    if any(not condition.terms and condition.constant < 0 for condition in conditions):
        return outside()
    conditions = tuple([condition for condition in conditions if condition.terms])
    return (
        choose(conditions, inside(guards + conditions), outside()) if conditions else inside(guards)
    )


def concatenated(first: LazyView, second: LazyView, axis: int) -> LazyView:
    length = first.shape[axis]

    def element(index: Index, guards: Guards) -> Expression:
        beyond = index[axis] + -length
        before = beyond * -1 + -1
        return guarded(
            (before,),
            guards,
            lambda known: first.element(index, known),
            lambda: second.element(replaced(index, axis, beyond), (*guards, beyond)),
        )

    shape = (*first.shape[:axis], length + second.shape[axis], *first.shape[axis + 1 :])
    return Computed(shape, first.dtype, element, [first, second])


def along(x: LazyView, axis: int, start: int, stop: int) -> LazyView:
    shape = (*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
    return mapped(x, shape, lambda index: replaced(index, axis, index[axis] + start))
