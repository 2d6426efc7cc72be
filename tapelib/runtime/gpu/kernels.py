"""The few ops that have another kernel on the card. Most of those on the host handle raw memory."""

import importlib
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from tapelib.core.keys import Shape
from tapelib.core.op import Array
from tapelib.core.storage import Window
from tapelib.ops.arrays.shapes import kept_shape
from tapelib.ops.declaring.registry import REGISTRY
from tapelib.ops.declaring.zero_wins import has_nan, over
from tapelib.ops.linalg.matmul import adjoint
from tapelib.ops.linalg.spectra import divisors
from tapelib.runtime.gpu.array import CardArray, unwrapped
from tapelib.runtime.gpu.indexing import add_at, checked, places, write
from tapelib.runtime.gpu.linalg import stacked_alike
from tapelib.runtime.gpu.memory import Declined, Raw, on_card, promoted, strided


def _in_c_order(x: Raw) -> Raw:
    return x if x.flags.c_contiguous else x.copy()


def _through(window: Window | None, x: Raw) -> Raw:
    return x if window is None else strided(_in_c_order(x), *window)


def _read_part(x: CardArray, window: Window | None, index: Any, copy: bool) -> CardArray:
    part = CardArray(_through(window, x.raw))[index]
    # One element is a scalar in NumPy, but in CuPy a view, which a later write would change.
    return part.copy() if copy or not part.ndim else part


def _write_part(value: Array, x: CardArray, window: Window | None, index: Any, donate: bool) -> Any:
    result = _in_c_order(x.raw) if donate else x.raw.copy()
    write(_through(window, result), unwrapped(index), unwrapped(value))
    return CardArray(result)


def _add_part(value: Array, x: CardArray, window: Window | None, index: Any, donate: bool) -> Any:
    result = _in_c_order(x.raw) if donate else x.raw.copy()
    target, index = _through(window, result), unwrapped(index)
    if window is not None and window.may_overlap():
        # Only by an array of places do additions to one element all count.
        size = window.dtype.itemsize
        target = strided(result, (result.nbytes // size,), window.dtype, 0, (size,))
        steps = [stride // size for stride in window.strides]
        index = places(window.shape, steps, checked(index, window.shape)) + window.offset // size
    add_at(target, index, unwrapped(value))
    return CardArray(result)


def _spread(x: CardArray, axes: tuple[int, ...], shape: Shape) -> Array:
    return np.broadcast_to(x.reshape(kept_shape(shape, axes)) if x.ndim else x, shape)


def _mean_of_runs(x: CardArray, opens_run: CardArray) -> CardArray:
    """CuPy's reduceat subtracts running totals, in which a large entry drowns the later ones."""
    runs = opens_run.raw.ravel().cumsum() - 1
    totals, lengths = cupy.zeros(x.size, x.dtype), cupy.zeros(x.size, np.intp)
    add_at(totals, runs, x.raw.ravel())
    add_at(lengths, runs, 1)
    return CardArray((totals[runs] / lengths[runs]).reshape(x.shape))


def _resolve(x: Array, h: Array, w: Array, v: Array, tied: Array) -> Array:
    product = REGISTRY["times_matrix"].kernel
    return product(v, over(product(adjoint(v), x), divisors(w, tied)))


def _solve_triangle(a: CardArray, b: CardArray, lower: bool, unit: bool, in_rule: bool) -> Array:
    # cuBLAS would divide by a zero on the diagonal, where SciPy raises.
    if not (a.size and b.size and (unit or a.diagonal(0, -2, -1).all())):
        raise Declined
    dtype = np.promote_types(promoted(a, b, 1.0), np.float32)
    solve = importlib.import_module("cupyx.scipy.linalg").solve_triangular
    matrices = stacked_alike(on_card(a.raw, dtype), on_card(b.raw, dtype))
    x = CardArray(solve(*matrices, lower=lower, unit_diagonal=unit))
    return np.where(b.any(-2, keepdims=True), x, 0) if in_rule and has_nan(x) else x


KERNELS: dict[str, Callable[..., Any]] = {
    "_cosine_for_slopes": np.cos,
    "_sine_for_slopes": np.sin,
    "additem": _add_part,
    "copy": lambda x, order: x.copy(),
    "getitem": _read_part,
    "mean_of_runs": _mean_of_runs,
    "resolve": _resolve,
    "roll": np.roll,
    "scipy.linalg.solve_triangle": _solve_triangle,
    "setitem": _write_part,
    "spread": _spread,
    "stack": lambda *args: np.stack(args[:-1], args[-1]),
    "sum_over": np.add.reduce,
    "unstack": lambda x: tuple(x.copy() if x.ndim == 1 else x),
}
