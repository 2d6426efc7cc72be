"""The product of matrices of any size and strides, on the pool's threads.

BLAS would wake threads of its own, which spin long after each call and take the cores from ours.
This function is compiled once in a process, so a product costs a graph only a call.
How the work is shared out has no effect on the order in which anything is added up.
"""

import functools
from typing import Any

from tapelib.native.linalg.matrices import WORTH_SHARING, Matrix, ceil_div, copy_by_squares, smaller
from tapelib.native.linalg.small_products import add_outer_product, nan_lanes, tile_shape
from tapelib.native.llvm.code import Code, Local
from tapelib.native.llvm.machine import MachineCode
from tapelib.native.llvm.module import Module
from tapelib.native.llvm.pool import any_chunk
from tapelib.native.llvm.value import BOOL, I32, I64, POINTER, DType, Value
from tapelib.ops.kernels.threads import thread_count

# A panel is a copy of so many rows of `b`, as wide as a tile. It stays in the nearest caches while
# the rows of `a` pass by, at most `_BAND` of them in one chunk.
_DEPTH, _BAND = 256, 192


def multiply(code: Code, a: Matrix, b: Matrix, out: Matrix, subtract: bool = False) -> Value:
    """`out = a @ b` or `out -= a @ b`, into contiguous rows. Gives whether there is a NaN."""
    library = _compiled(out.dtype, code.module.vector_bytes)
    code.module.kept.append(library)
    numbers = [a.rows, a.columns, b.columns, a.down, a.across, b.down, b.across, out.down, subtract]
    arguments = [a.start, b.start, out.start, *[code.as_value(number) for number in numbers]]
    return code.call(library.address("multiply"), arguments, I32).to(BOOL)


@functools.cache
def _compiled(dtype: DType, vector_bytes: int) -> MachineCode:
    code = Code(Module(vector_bytes))
    starts = [code.parameter(POINTER) for _ in range(3)]
    rows, depth, columns, *strides, subtract = (code.parameter(I64) for _ in range(9))
    a = Matrix(starts[0], rows, depth, strides[0], strides[1], dtype)
    b = Matrix(starts[1], depth, columns, strides[2], strides[3], dtype)
    out = Matrix(starts[2], rows, columns, strides[4], 1, dtype)
    height, vectors = tile_shape(vector_bytes)
    width = vectors * vector_bytes // dtype.itemsize
    panels = ceil_div(b.columns, width)
    # Each band copies the panels again, so there are no more bands than the threads need.
    wanted = smaller(code, ceil_div(code.constant(2 * thread_count(), I64), panels), a.rows // 24)
    shared = a.rows * a.columns * b.columns * dtype.itemsize >= 8 * WORTH_SHARING
    bands = code.intrinsic("smax", ceil_div(a.rows, _BAND), code.select(shared, wanted, 1))
    band = ceil_div(ceil_div(a.rows, bands), height) * height
    tasks = ceil_div(a.rows, band) * panels

    def write_chunk(code: Code, chunk: Value, *operands: Any) -> Value:
        a, b, out, subtract, band, panels, each = operands
        subtract, found = subtract.to(BOOL), Local(code.constant(False, BOOL))
        with code.loop(chunk * each, (chunk + 1) * each) as task:
            row, column = task // panels * band, task % panels * width
            rows = smaller(code, band, a.rows - row)
            columns = smaller(code, width, b.columns - column)
            parts = a.part(row, 0, rows, a.columns), b.part(0, column, b.rows, columns)
            _write_band(code, *parts, out.part(row, column, rows, columns), subtract, found)
        return found.get()

    each, chunks = code.select(shared, code.constant(1, I64), tasks), code.select(shared, tasks, 1)
    found = any_chunk(code, chunks, write_chunk, a, b, out, subtract, band, panels, each)
    code.finish(found.to(I32), "multiply")
    return MachineCode(code.module)


def _write_band(
    code: Code, a: Matrix, b: Matrix, out: Matrix, subtract: Value, found: Local
) -> None:
    dtype, vector_bytes = out.dtype, code.module.vector_bytes
    lanes, (_, vectors) = vector_bytes // dtype.itemsize, tile_shape(vector_bytes)
    memory = code.stack(f"[{_DEPTH * vectors * vector_bytes} x i8], align 64")
    sign = code.select(subtract, code.constant(-1, dtype), 1)
    with code.loop(0, a.columns, _DEPTH) as first:
        depth = smaller(code, _DEPTH, a.columns - first)
        panel = Matrix(memory, depth, b.columns, vectors * lanes, 1, dtype)
        _write_packing(code, b.part(first, 0, depth, b.columns), panel, lanes)
        left, adding = a.part(0, first, a.rows, depth), subtract | (first > 0)
        whole = b.columns.equals(panel.down)
        with code.when(whole):
            found.set(found.get() | code.outlined(_tiles, left, panel, out, vectors, adding, sign))
        # The last panel goes a vector at a time: each further width of tile takes long to compile.
        with code.loop(0, code.select(whole, 0, b.columns), lanes) as column:
            strip, target = (m.part(0, column, m.rows, b.columns - column) for m in (panel, out))
            found.set(found.get() | code.outlined(_tiles, left, strip, target, 1, adding, sign))


def _inside(code: Code, columns: Value, first: int, lanes: int) -> Value:
    return code.vector(range(first, first + lanes), I32) < columns.to(I32)


def _write_packing(code: Code, b: Matrix, panel: Matrix, lanes: int) -> None:
    """Columns beyond the matrix are zero, since garbage might be slow to multiply."""
    contiguous = b.across.equals(1)
    with code.when(contiguous | (b.columns % lanes).to(BOOL)):
        columns = code.select(contiguous, b.columns, 0)
        masks = {n: _inside(code, columns, n, lanes) for n in range(0, panel.down, lanes)}
        with code.loop(0, b.rows) as row:
            source, target = b.at(row, 0), panel.at(row, 0)
            for n, mask in masks.items():
                vector = code.load(source.at(n, b.dtype), b.dtype, lanes, mask)
                code.store(target.at(n, b.dtype), vector)
    with code.when(~contiguous):
        copy_by_squares(code, b, panel)


def _tiles(a: Matrix, panel: Matrix, out: Matrix, count: int, adding: Value, sign: Value) -> Value:
    """In a function of its own, the inner loop has all the registers to itself."""
    code, dtype = sign.code, a.dtype
    height, _ = tile_shape(code.module.vector_bytes)
    lanes = code.module.vector_bytes // dtype.itemsize
    offsets = range(0, count * lanes, lanes)
    mask = _inside(code, out.columns, 0, lanes) if count == 1 else None
    found, sign = Local(code.constant(False, BOOL)), code.repeated(sign, lanes)
    with code.loop(0, a.rows, height) as first:
        # A tile that would reach beyond the matrix does the last row several times.
        rows = [smaller(code, first + n, a.rows - 1) for n in range(height)]
        starts = [a.at(row, 0) for row in rows]
        sums = [[Local(code.constant(0, dtype, lanes)) for _ in offsets] for _ in rows]
        with code.loop(0, a.columns) as k:
            step, line = k * a.across, panel.part(k, 0, 1, out.columns)
            places = [start.at(step, dtype) for start in starts]
            add_outer_product(code, sums, places, [line.get(0, n, lanes) for n in offsets])
        targets = [
            (cell, start.at(n, dtype))
            for start, cells in zip([out.at(row, 0) for row in rows], sums, strict=True)
            for cell, n in zip(cells, offsets, strict=True)
        ]
        with code.when(adding):
            for cell, place in targets:
                before = code.load(place, dtype, lanes, mask)
                cell.set(code.intrinsic("fmuladd", cell.get(), sign, before))
        for cell, place in targets:
            code.store(place, cell.get(), mask)
        nan = nan_lanes(code, [cell.get() for cell, _ in targets])
        found.set(found.get() | (nan if mask is None else nan & mask).any_lane())
    return found.get()
