"""Matrices in the code that is being written: views, copies, and the loop over a stack of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapelib.native.linalg.routine import Routine, StridedType
from tapelib.native.llvm.code import Code, Local
from tapelib.native.llvm.module import Module
from tapelib.native.llvm.pool import any_chunk
from tapelib.native.llvm.value import BOOL, I32, POINTER, DType, Value

# An int, or a Value if it is known only when the code runs.
Number = Any

# Multiplications that take some ten microseconds, from where on a second thread pays.
WORTH_SHARING = 1 << 18


class Matrix(NamedTuple):
    start: Value
    rows: Number
    columns: Number
    # The strides, in elements.
    down: Number
    across: Number
    dtype: DType

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.start, self.columns, self.rows, self.across, self.down, self.dtype)

    def at(self, row: Number, column: Number) -> Value:
        place = self.start
        for index, stride in ((row, self.down), (column, self.across)):
            if not _is(index, 0):
                place = place.at(index if _is(stride, 1) else index * stride, self.dtype)
        return place

    def part(self, row: Number, column: Number, rows: Number, columns: Number) -> "Matrix":
        return self._replace(start=self.at(row, column), rows=rows, columns=columns)

    def get(self, row: Number, column: Number, lanes: int = 1) -> Value:
        return self.start.code.load(self.at(row, column), self.dtype, lanes)

    def set(self, row: Number, column: Number, value: Value | float) -> None:
        code = self.start.code
        value = code.as_value(value, self.dtype)
        code.store(self.at(row, column), value.to(self.dtype))


def _is(number: Number, constant: int) -> bool:
    return isinstance(number, int) and number == constant


def smaller(code: Code, x: Number, y: Number) -> Value:
    return code.intrinsic("smin", code.as_value(x), y)


def ceil_div(length: Number, piece: Number) -> Number:
    """How many it takes to cover `length`."""
    return (length + (piece - 1)) // piece


def lanes_within(code: Code, dtype: DType, length: Number) -> int:
    """The widest vector that fits into a row of this length."""
    widest = code.module.vector_bytes // dtype.itemsize
    return min(widest, 1 << length.bit_length() - 1) if isinstance(length, int) else widest


def by_vectors(code: Code, start: Number, stop: Number, lanes: int) -> Iterator[tuple[Number, int]]:
    """The body of a `for` over this is written for whole vectors, and for the elements left."""
    middle = stop - (stop - start) % lanes if lanes > 1 else stop
    for first, end, step in [(start, middle, lanes), (middle, stop, 1)][: 1 + (lanes > 1)]:
        if isinstance(first, int) and _is(end, first + step):
            yield first, step
        elif not (isinstance(first, int) and _is(end, first)):
            with code.loop(first, end, step) as index:
                yield index, step


def copy(code: Code, source: Matrix, target: Matrix) -> None:
    """The target's rows are contiguous, and it may have another dtype."""
    real = source.dtype.kind == "f"
    if real and not _is(source.across, 1):
        copy_by_squares(code, source, target)
        return
    lanes = lanes_within(code, source.dtype, source.columns) if real else 1
    for row, _ in by_vectors(code, 0, source.rows, 1):
        for column, width in by_vectors(code, 0, source.columns, lanes):
            target.set(row, column, source.get(row, column, width))


def copy_by_squares(code: Code, source: Matrix, target: Matrix) -> None:
    """For any strides. If the source's columns are contiguous, it turns squares in registers."""
    side = min(8, *[lanes_within(code, source.dtype, n) for n in (source.rows, source.columns)])
    rows = columns = code.as_value(0)
    if side > 1 and (isinstance(source.down, Value) or source.down == 1):
        rows, columns = (code.as_value(n - n % side) for n in (source.rows, source.columns))
        rows = code.select(code.as_value(source.down).equals(1), rows, 0)
        with code.loop(0, columns, side) as column, code.loop(0, rows, side) as row:
            square = source._replace(down=1).part(row, column, side, side)
            turned = target.part(row, column, side, side)
            vectors = _transposed(code, [square.get(0, n, side) for n in range(side)])
            for n, vector in enumerate(vectors):
                turned.set(n, 0, vector)
    with (
        code.loop(0, source.rows) as row,
        code.loop(code.select(row < rows, columns, 0), source.columns) as column,
    ):
        target.set(row, column, source.get(row, column))


def _transposed(code: Code, block: list[Value]) -> list[Value]:
    side, half = len(block), len(block) // 2
    zips = [[start + n // 2 + n % 2 * side for n in range(side)] for start in (0, half)]
    for _ in range(side.bit_length() - 1):
        block = [code.shuffled(z, block[n], block[n + half]) for n in range(half) for z in zips]
    return block


def any_element(code: Code, matrix: Matrix, test: Callable[[Value], Value]) -> Value:
    """For a matrix in C order."""
    size, found = matrix.rows * matrix.columns, Local(code.constant(False, BOOL))
    for index, lanes in by_vectors(code, 0, size, lanes_within(code, matrix.dtype, size)):
        found.set(found.get() | test(matrix.get(0, index, lanes)).any_lane())
    return found.get()


class Scratch:
    """Hands out a routine's scratch memory."""

    def __init__(self, start: Value) -> None:
        self._start, self.used = start, 0

    def matrix(self, rows: int, columns: int, dtype: DType) -> Matrix:
        start = self._start.at(self.used)
        self.used += ceil_div(rows * columns * dtype.itemsize, 64) * 64
        return Matrix(start, rows, columns, columns, 1, dtype)

    def copy_of(self, source: Matrix) -> Matrix:
        target = self.matrix(source.rows, source.columns, source.dtype)
        band = 64 if source.rows * source.columns >= WORTH_SHARING // 4 else source.rows

        def write_band(code: Code, chunk: Value, old: Matrix, new: Matrix) -> Value:
            first = chunk * band
            rows = smaller(code, band, old.rows - first) if band < old.rows else old.rows
            copy(code, old.part(first, 0, rows, old.columns), new.part(first, 0, rows, old.columns))
            return code.constant(False, BOOL)

        any_chunk(self._start.code, ceil_div(source.rows, band), write_band, source, target)
        return target


def for_each_matrix(
    module: Module,
    stacks: Sequence[StridedType],
    write: Callable[..., Value | None],
    work: int,
    description: str,
    shareable: bool = True,
) -> Routine:
    """The routine that does `write(code, scratch, *matrices)` all through stacks that broadcast.

    That gives whether NumPy's kernel is to take over, or returns 1 at once. `work` is for one call.
    """
    code = Code(module)
    matrices = []
    for shape, strides, dtype in stacks:
        # The stride of an axis of length 1 means nothing, so it may as well be the best one.
        down, across = (strides[axis] if shape[axis] > 1 else 1 for axis in (-2, -1))
        matrices.append(Matrix(code.parameter(POINTER), shape[-2], shape[-1], down, across, dtype))
    scratch = Scratch(code.parameter(POINTER))
    failed = write(code, scratch, *matrices)
    single = code.finish(0 if failed is None else failed.to(I32))
    batch = np.broadcast_shapes(*[stack.shape[:-2] for stack in stacks])
    count = math.prod(batch)
    if count == 1:
        return Routine(single, scratch.used, work, description)

    # Small matrices are far from the processor's full speed. A few large ones are each shared out.
    shared = shareable and count * (4 * work + 256) >= WORTH_SHARING
    chunks = min(count, 16) if shared and (count >= 8 or work < WORTH_SHARING) else 1

    def write_chunk(code: Code, chunk: Value, *starts: Value) -> Value:
        status, own_scratch = Local(code.constant(0, I32)), starts[-1].at(chunk * scratch.used)
        with code.loop(chunk * count // chunks, (chunk + 1) * count // chunks) as number:
            places = _places(number, batch, stacks, starts[:-1])
            status.set(status.get() | code.call(single, [*places, own_scratch], I32))
        return status.get().to(BOOL)

    code = Code(module)
    starts = [code.parameter(POINTER) for _ in range(len(stacks) + 1)]
    function = code.finish(any_chunk(code, chunks, write_chunk, *starts).to(I32))
    return Routine(function, chunks * scratch.used, count * work, description)


def _places(
    number: Value, batch: Sequence[int], stacks: Sequence[StridedType], starts: Sequence[Value]
) -> list[Value]:
    places = list(starts)
    for axis in range(-1, -len(batch) - 1, -1):
        index = number % batch[axis] if axis > -len(batch) else number
        number //= batch[axis]
        for n, (shape, strides, dtype) in enumerate(stacks):
            if len(shape) >= 2 - axis and shape[axis - 2] > 1:
                places[n] = places[n].at(index * strides[axis - 2], dtype)
    return places
