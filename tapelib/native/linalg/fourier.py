"""The routines for Fourier transforms, which call the inner loops of NumPy's own ufuncs."""

import ctypes
import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.fft import _pocketfft_umath  # type: ignore[attr-defined]

from tapelib.core.op import Params
from tapelib.native.linalg.matrices import WORTH_SHARING, Matrix, Scratch, for_each_matrix
from tapelib.native.linalg.routine import ROUTINES, Routine, StridedType, in_c_order
from tapelib.native.linalg.small_products import blocks
from tapelib.native.llvm.code import Code
from tapelib.native.llvm.module import Module
from tapelib.native.llvm.value import POINTER
from tapelib.ops.results.inference import ArrayType

_MOST_GROUPS = 8
# A signal whose elements are so many bytes apart uses little of each cache line, and few places in
# the cache. A band of such signals is copied together first.
_FAR_APART, _BAND = 1024, 32


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`, which is part of NumPy's ABI."""

    _fields_ = (
        ("header", ctypes.c_byte * object.__basicsize__),
        ("nin_nout_nargs_identity", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        ("data", ctypes.POINTER(ctypes.c_void_p)),
    )


def _inner_loop(ufunc: np.ufunc, types: str) -> tuple[int, int] | None:
    """Its address, and that of the data which it is to be given."""
    fields = _Ufunc.from_address(id(ufunc))
    if types not in ufunc.types or not fields.functions:
        return None
    place = ufunc.types.index(types)
    return fields.functions[place], (fields.data[place] or 0) if fields.data else 0


def _transform(
    name: str,
    module: Module,
    operands: Sequence[StridedType],
    results: Sequence[ArrayType],
    params: Params,
) -> Routine | None:
    (n, axis, norm), [x], out = params, operands, in_c_order(*results[0])
    real = np.finfo(out.dtype).dtype
    ufunc = getattr(_pocketfft_umath, name + ["_n_even", "_n_odd"][n % 2] * (name == "rfft"))
    loop = _inner_loop(ufunc, f"{x.dtype.char}{real.char}->{out.dtype.char}")
    if loop is None or not x.dtype.isnative:
        return None
    divides = norm == ("backward" if name.startswith("i") else "forward")
    divisor = np.sqrt(n, dtype=real) if norm == "ortho" else real.type(n if divides else 1)

    def write(code: Code, scratch: Scratch, x: Matrix, out: Matrix) -> None:
        if x.rows < _BAND or abs(x.across) * x.dtype.itemsize < _FAR_APART:
            call(code, x, out)
            return
        near = [
            scratch.matrix(_BAND, m.columns + 4, m.dtype).part(0, 0, _BAND, m.columns)
            for m in (x, out)
        ]
        for first in blocks(code, x.rows, _BAND):
            _copy_by_columns(code, x.part(first, 0, _BAND, x.columns), near[0])
            call(code, *near)
            _copy_by_columns(code, near[1], out.part(first, 0, _BAND, out.columns))

    def call(code: Code, x: Matrix, out: Matrix) -> None:
        arrays, table = code.stack("[3 x ptr]"), module.address_of
        factor = code.constant(table(np.array(1 / divisor)), POINTER)
        for place, start in enumerate([x.start, factor, out.start]):
            code.store(arrays.at(place, POINTER), start)
        lengths = np.array([x.rows, x.columns, out.columns], np.intp)
        sizes = np.array([x.dtype.itemsize, 0, out.dtype.itemsize])[[0, 1, 2, 0, 2]]
        steps = np.array([x.down, 0, out.down, x.across, out.across] * sizes, np.intp)
        others = [code.constant(x, POINTER) for x in (table(lengths), table(steps), loop[1])]
        code.call(loop[0], [arrays, *others])

    # Little, since threads also have to pass the signals from one's cache to another's.
    work = n * n.bit_length() // 2 + 1
    stacks = _in_groups([_as_rows(x, axis), _as_rows(out, axis)], work)
    return for_each_matrix(module, stacks, write, stacks[0].shape[-2] * work, "NumPy's FFT")


def _copy_by_columns(code: Code, source: Matrix, target: Matrix) -> None:
    with code.loop(0, source.columns) as column:
        for row in range(source.rows):
            target.set(row, column, source.get(row, column))


def _as_rows(x: StridedType, axis: int) -> StridedType:
    """Each row is one signal."""
    order = [*[n for n, length in enumerate(x.shape) if n != axis and length > 1], axis]
    shape, strides = (tuple([numbers[n] for n in order]) for numbers in x[:2])
    return StridedType((1, *shape), (0, *strides), x.dtype)


def _in_groups(stacks: list[StridedType], work: int) -> list[StridedType]:
    """The rows of one matrix share a plan, but only separate matrices go to separate threads."""
    *batch, rows, _ = stacks[0].shape
    wanted = min(_MOST_GROUPS // math.prod(batch), 4 * rows * work // WORTH_SHARING)
    groups = next((count for count in range(wanted, 0, -1) if not rows % count), 1)
    return [
        StridedType(
            (*batch, groups, rows // groups, shape[-1]),
            (*strides[:-2], strides[-2] * (rows // groups), *strides[-2:]),
            dtype,
        )
        for shape, strides, dtype in stacks
    ]


for _name in ("fft", "ifft", "rfft", "irfft"):
    ROUTINES[_name] = functools.partial(_transform, _name)
