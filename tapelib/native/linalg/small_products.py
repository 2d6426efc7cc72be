"""Products written for their very shapes: those of small matrices, and those with a vector.

A length that is no multiple of the block's is covered by moving the last block back, to overlap the
one before. So there is one copy of the inner loop, and nothing is read or written out of bounds.
Each function here gives whether the product has a NaN, a test that LLVM drops if it goes unused.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tapelib.native.linalg.matrices import Matrix, Number, Scratch, ceil_div, lanes_within, smaller
from tapelib.native.llvm.code import Code, Local
from tapelib.native.llvm.pool import any_chunk
from tapelib.native.llvm.value import BOOL, Value

# So many independent sums keep the processor busy, though each addition takes several cycles.
_CHAINS = 8
# Elements of a matrix that are worth a chunk, when it multiplies a vector.
_CHUNK = 1 << 15


def tile_shape(vector_bytes: int) -> tuple[int, int]:
    """The rows, and vectors in a row, of the largest block of sums that stays in registers."""
    return 6, 4 if vector_bytes == 64 else 2


def add_outer_product(code: Code, sums: list[list[Local]], a: list[Value], b: list[Value]) -> None:
    """`a` has the places of numbers, and `b` has vectors."""
    for row, place in zip(sums, a, strict=True):
        factor = code.repeated(code.load(place, b[0].dtype), b[0].lanes)
        for cell, vector in zip(row, b, strict=True):
            cell.set(code.intrinsic("fmuladd", factor, vector, cell.get()))


def nan_lanes(code: Code, vectors: Sequence[Value]) -> Value:
    """The lanes in which any of the vectors has a NaN. One instruction tests two of them."""
    flags = [
        code.value(f"fcmp uno {x}, {y.name}", BOOL, x.lanes)
        for x, y in zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
    ]
    for flag in flags[1:]:
        flags[0] |= flag
    return flags[0]


def blocks(code: Code, length: int, block: int) -> Iterator[Number]:
    if length == block:
        yield 0
        return
    with code.loop(0, length, block) as start:
        yield smaller(code, start, length - block) if length % block else start


def by_tiles(code: Code, a: Matrix, b: Matrix, out: Matrix) -> Value:
    """Each row of the result is a sum of multiples of the rows of `b`."""
    lanes = lanes_within(code, b.dtype, b.columns) if b.across == 1 else 1
    most_rows, most_vectors = tile_shape(code.module.vector_bytes)
    height = ceil_div(a.rows, ceil_div(a.rows, most_rows))
    most_vectors *= 4 if height == 1 else 1
    vectors = ceil_div(b.columns, lanes)
    vectors = ceil_div(vectors, ceil_div(vectors, most_vectors))
    width = min(vectors * lanes, b.columns)
    offsets = [min(n * lanes, width - lanes) for n in range(vectors)]
    ways = max(1, min(_CHAINS // (height * vectors), a.columns // 8))
    zero, found = code.constant(0, b.dtype, lanes), Local(code.constant(False, BOOL))

    def write_tile(a: Matrix, b: Matrix, out: Matrix) -> None:
        sums = [[[Local(zero) for _ in offsets] for _ in range(height)] for _ in range(ways)]

        def add_terms(first: Number, count: int) -> None:
            left, right = a.part(0, first, height, count), b.part(first, 0, count, width)
            for k in range(count):
                places = [left.at(row, k) for row in range(height)]
                add_outer_product(code, sums[k], places, [right.get(k, n, lanes) for n in offsets])

        whole = a.columns - a.columns % ways
        with code.loop(0, whole, ways) as k:
            add_terms(k, ways)
        add_terms(whole, a.columns - whole)
        totals = []
        for row, column in np.ndindex(height, vectors):
            first, *others = (way[row][column].get() for way in sums)
            totals.append(sum(others, first))
            out.set(row, offsets[column], totals[-1])
        found.set(found.get() | nan_lanes(code, totals).any_lane())

    for column in blocks(code, b.columns, width):
        for row in blocks(code, a.rows, height):
            write_tile(
                a.part(row, 0, height, a.columns),
                b.part(0, column, b.rows, width),
                out.part(row, column, height, width),
            )
    return found.get()


def _by_dots(code: Code, x: Matrix, b: Matrix, out: Matrix) -> Value:
    """For a contiguous row `x` and a matrix with contiguous columns."""
    depth = x.columns
    lanes = lanes_within(code, b.dtype, depth)
    count = min(lanes_within(code, b.dtype, b.columns), lanes, _CHAINS)
    while count * lanes < _CHAINS // 2 * lanes_within(code, b.dtype, depth) and depth >= 8 * lanes:
        lanes *= 2
    whole, found = depth - depth % lanes, Local(code.constant(False, BOOL))
    for first in blocks(code, b.columns, count):
        sums = [Local(code.constant(0, b.dtype, lanes)) for _ in range(count)]
        with code.loop(0, whole, lanes) as k:
            for cell, total in zip(sums, _with_terms(sums, x, b, k, first), strict=True):
                cell.set(total)
        totals = [cell.get() for cell in sums]
        if whole < depth:
            fresh = code.vector([n >= lanes - depth % lanes for n in range(lanes)], BOOL)
            ends = _with_terms(sums, x, b, depth - lanes, first)
            totals = [code.select(fresh, *pair) for pair in zip(ends, totals, strict=True)]
        dots = _sum_of_each(code, totals)
        out.set(0, first, dots)
        found.set(found.get() | nan_lanes(code, [dots]).any_lane())
    return found.get()


def _with_terms(sums: list[Local], x: Matrix, b: Matrix, k: Number, first: Number) -> list[Value]:
    code, lanes = x.start.code, sums[0].like.lanes
    factors, block = x.get(0, k, lanes), b.part(k, first, lanes, len(sums))
    return [
        code.intrinsic("fmuladd", factors, block.get(0, n, lanes), cell.get())
        for n, cell in enumerate(sums)
    ]


def _sum_of_each(code: Code, vectors: list[Value]) -> Value:
    """A vector with the sum of each of these, whose number is a power of two."""
    count, run = len(vectors), vectors[0].lanes
    # Each vector holds runs of lanes that are still to be added up, and each round halves them.
    while run > 1:
        if count == 1 and run == 2:
            return vectors[0].lane(0) + vectors[0].lane(1)
        pairs = [vectors[n : n + 2] for n in range(0, len(vectors), 2)]
        lanes = range(len(pairs[0]) * vectors[0].lanes)
        low, high = ([n for n in lanes if 2 * (n % run) // run == half] for half in (0, 1))
        vectors = [code.shuffled(low, *pair) + code.shuffled(high, *pair) for pair in pairs]
        run //= 2
    return vectors[0]


def row_times_matrix(code: Code, scratch: Scratch, x: Matrix, b: Matrix, out: Matrix) -> Value:
    dots = b.down == 1 and b.rows > 1 and (b.across != 1 or b.columns == 1)
    if dots and x.across != 1:
        x = scratch.copy_of(x)
    write = _by_dots if dots else by_tiles
    chunks = min(b.rows * b.columns // _CHUNK, 32)
    if chunks < 2:
        return write(code, x, b, out)
    # A chunk is a stretch of the matrix's memory, if that leaves it long enough.
    if b.columns >= 256 if dots else b.rows < 256:
        return _in_pieces(code, write, x, b, out, b.columns, chunks)
    chunks = min(chunks, b.rows // 64)
    partial = scratch.matrix(ceil_div(b.rows, _piece(b.rows, chunks)), b.columns, b.dtype)
    _in_pieces(code, write, x, b, partial, b.rows, chunks)
    ones = Matrix(code.stack("double"), 1, partial.rows, 0, 0, b.dtype)
    ones.set(0, 0, 1)
    return by_tiles(code, ones, partial, out)


def _piece(length: int, chunks: int) -> int:
    """A length that leaves no remainder is best, since a shorter piece needs code of its own."""
    even = [count for count in range(chunks, chunks // 2, -1) if not length % count]
    return ceil_div(length, next((count for count in even if not count % 2), chunks))


def _in_pieces(
    code: Code,
    write: Callable[[Code, Matrix, Matrix, Matrix], Value],
    x: Matrix,
    b: Matrix,
    out: Matrix,
    length: int,
    chunks: int,
) -> Value:
    """Share out the columns of `b`, or its rows if `out` has a row for each piece's product."""
    piece = _piece(length, chunks)

    def write_piece(
        code: Code, chunk: Value, size: int, x: Matrix, b: Matrix, out: Matrix
    ) -> Value:
        first = chunk * piece
        if out.rows == 1:
            return write(code, x, b.part(0, first, b.rows, size), out.part(0, first, 1, size))
        rows = b.part(first, 0, size, b.columns)
        return write(code, x.part(0, first, 1, size), rows, out.part(chunk, 0, 1, b.columns))

    def write_chunk(code: Code, chunk: Value, *matrices: Matrix) -> Value:
        found = Local(code.constant(False, BOOL))
        with code.when(chunk < length // piece):
            found.set(write_piece(code, chunk, piece, *matrices))
        if length % piece:
            with code.when(chunk.equals(length // piece)):
                found.set(write_piece(code, chunk, length % piece, *matrices))
        return found.get()

    return any_chunk(code, ceil_div(length, piece), write_chunk, x, b, out)
