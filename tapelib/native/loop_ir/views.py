"""What the lowering knows of each value of a graph: how to get at its element at any index."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tapelib.core.keys import Shape
from tapelib.core.op import Array
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.graph.ir.body import type_of
from tapelib.graph.ir.constants import Constants, stored
from tapelib.native.linalg.routine import c_strides
from tapelib.native.llvm.value import BOOL, DType, is_computable
from tapelib.native.loop_ir import expressions
from tapelib.native.loop_ir.expressions import (
    ZERO,
    Affine,
    Buffer,
    Expression,
    Guards,
    Index,
    Store,
)


@dataclasses.dataclass(eq=False)
class LazyView:
    shape: Shape
    dtype: DType

    # All that it reads.
    buffers = frozenset[Buffer]()
    # How large the expression for an element is.
    cost = 1
    # For a Python number, the name of its type: `float` itself would equal its dtype.
    weak_type = ""
    # How many elements in memory it is made from.
    footprint = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def element(self, index: Index, guards: Guards = ()) -> Expression:
        """The index has to be in bounds wherever the guards hold."""
        raise NotImplementedError

    def broadcast_element(self, index: Index, guards: Guards = ()) -> Expression:
        return self.element(self.own_index(index), guards)

    def own_index(self, index: Index) -> Index:
        """For an index into a broadcast of this."""
        padded = (*[ZERO] * len(self.shape), *index)
        pairs = zip(padded[len(index) :], self.shape, strict=True)
        return tuple([part if length > 1 else ZERO for part, length in pairs])


@dataclasses.dataclass(eq=False)
class Filled(LazyView):
    """The same number everywhere. A Python number takes on the dtype of what it meets."""

    number: Array

    def __post_init__(self) -> None:
        if type(self.number) in PYTHON_SCALARS:
            self.weak_type = type(self.number).__name__

    def element(self, index: Index, guards: Guards = ()) -> Expression:
        if is_computable(self.dtype):
            return expressions.constant(self.number, self.dtype)
        buffer = Buffer(self.dtype.itemsize, np.array([self.number], self.dtype))
        return expressions.load(self.dtype, buffer, ZERO)


@dataclasses.dataclass(eq=False)
class Strided(LazyView):
    """Part of a buffer. The offset may depend on integers in memory, such as a loop's counter."""

    buffer: Buffer
    offset: Affine
    strides: tuple[int, ...]

    @functools.cached_property
    def buffers(self) -> frozenset[Buffer]:  # type: ignore[override]
        return frozenset([self.buffer, *[term.detail.buffer for term, _ in self.offset.terms]])

    @property
    def footprint(self) -> int:  # type: ignore[override]
        return math.prod([n for n, stride in zip(self.shape, self.strides, strict=True) if stride])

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
        strides = zip(self.shape, self.strides, other.strides, strict=True)
        return all(length == 1 or ours == theirs for length, ours, theirs in strides)

    def offset_of(self, index: Index) -> Affine:
        offset = self.offset
        for part, stride in zip(index, self.strides, strict=True):
            offset += part * stride
        return offset

    def element(self, index: Index, guards: Guards = ()) -> Expression:
        return expressions.load(self.dtype, self.buffer, self.offset_of(index), guards)

    def store(self, index: Index, value: Expression, combine: str | None = None) -> Store:
        return Store(self.buffer, self.offset_of(index), value, combine)


@dataclasses.dataclass(eq=False)
class Composed(LazyView):
    """Other views, put together wherever an element is wanted: a roll, a padding or a gather."""

    formula: Callable[[Index, Guards], Expression]
    sources: dataclasses.InitVar[Sequence[LazyView]]

    def __post_init__(self, sources: Sequence[LazyView]) -> None:
        self.buffers = frozenset().union(*[source.buffers for source in sources])
        self.cost = 1 + sum(source.cost for source in dict.fromkeys(sources))
        self.footprint = sum(source.footprint for source in dict.fromkeys(sources))

    def element(self, index: Index, guards: Guards = ()) -> Expression:
        return self.formula(index, guards)


def in_new_buffer(shape: Shape, dtype: DType, given: int | None = None) -> Strided:
    buffer = Buffer(math.prod(shape) * dtype.itemsize, given=given)
    return Strided(shape, dtype, buffer, ZERO, c_strides(shape) if shape else ())


def reindexed(
    x: LazyView, shape: Shape, source_index: Callable[[Index], Index], *scalars: LazyView
) -> LazyView:
    """The view whose element at an index is that of `x` at an affine function of the index.

    That function may also use the values of the `scalars`.
    """
    if type(x) is Filled:
        return Filled(shape, x.dtype, x.dtype.type(x.number))
    if type(x) is not Strided:
        return Composed(shape, x.dtype, lambda i, g: x.element(source_index(i), g), [x, *scalars])
    axes = expressions.AXES[: len(shape)]
    offset = x.offset_of(source_index(tuple(map(expressions.as_index, axes))))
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


def complex_part(x: LazyView, imaginary: bool) -> LazyView:
    """Of a complex array, which is never `Composed`."""
    dtype = np.finfo(x.dtype).dtype
    if type(x) is Filled:
        return Filled(x.shape, dtype, dtype.type(x.number.imag if imaginary else x.number.real))
    assert type(x) is Strided
    strides = tuple([2 * stride for stride in x.strides])
    return Strided(x.shape, dtype, x.buffer, x.offset * 2 + int(imaginary), strides)


def replaced(index: Index, axis: int, part: Affine) -> Index:
    return (*index[:axis], part, *index[axis + 1 :])


def converted(x: LazyView, dtype: DType) -> LazyView:
    if type(x) is Filled:
        with np.errstate(all="ignore"):
            return Filled(x.shape, dtype, np.asarray(x.number).astype(dtype)[()])
    if x.dtype == dtype:
        return x
    return Composed(x.shape, dtype, lambda i, g: expressions.convert(x.element(i, g), dtype), [x])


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
    if not conditions:
        return inside(guards)
    result, otherwise = inside(guards + conditions), outside()
    for condition in conditions:
        holds = Expression("holds", BOOL, detail=condition)
        result = expressions.apply("select", holds, result, otherwise)
    return result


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
    return Composed(shape, first.dtype, element, [first, second])


def row(x: LazyView, number: Affine, *scalars: LazyView) -> LazyView:
    return reindexed(x, x.shape[1:], lambda index: (number, *index), *scalars)


def sliced(x: LazyView, axis: int, start: int, stop: int) -> LazyView:
    shape = (*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
    return reindexed(x, shape, lambda index: replaced(index, axis, index[axis] + start))
