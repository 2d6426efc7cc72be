"""The methods `reduce`, `accumulate` and `reduceat` of the binary ufuncs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import INEXACT, as_array, is_opaque
from tapelib.core.overrides import OPS
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.numpy._dispatch.declare import UNSET, axes_of, deliver, on_values
from tapelib.numpy._dispatch.layouts import with_layout_of
from tapelib.numpy._statistics import reductions
from tapelib.numpy._statistics.nan_functions import extreme_of_numbers
from tapelib.numpy._statistics.sorting import gather
from tapelib.ops.arrays import cumulative, shapes
from tapelib.ops.arrays.reductions import Axes, as_rows
from tapelib.ops.declaring.rules import Elementwise

_REDUCTIONS: dict[np.ufunc, Callable[..., Array]] = {
    np.add: reductions.sum,
    np.multiply: reductions.prod,
    np.maximum: reductions.max,
    np.minimum: reductions.min,
    np.fmax: partial(extreme_of_numbers, np.fmax),
    np.fmin: partial(extreme_of_numbers, np.fmin),
}


def has_slopes(ufunc: np.ufunc) -> bool:
    """Whether `ufunc` makes a float of two floats, with a partial derivative in each."""
    return "dd->d" in ufunc.types and isinstance(OPS.get(ufunc), Elementwise)


def reducing(
    name: str, ufunc: np.ufunc, array: Any, /, *indices: Any, out: Any = None, **options: Any
) -> Any:
    """The method of this name. NumPy hands over all but the array and the indices as keywords."""
    a, method = as_array(array), getattr(ufunc, name)
    axis, dtype = options.pop("axis", 0), options.pop("dtype", None)
    # Those two come both ways if the caller named them.
    options.pop("array", None)
    options.pop("indices", None)
    given = np.promote_types(a.dtype, out[0].dtype) if out and has_slopes(ufunc) else a.dtype
    # A trial on one element gives the dtype to compute in, and also raises NumPy's errors.
    loop = method(np.ones((1,) * a.ndim, given), *[[0]] * len(indices), axis, dtype).dtype
    is_an_op = name == "accumulate" and ufunc in cumulative.EXTREMES and is_opaque(a)
    if loop.kind not in INEXACT and not is_an_op:
        return on_values(method, (a, *indices, axis, dtype), {"out": out, **options})
    if not has_slopes(ufunc):
        return NotImplemented
    axes = axes_of(axis if a.ndim else None, a.ndim)
    result = _FOR_FLOATS[name](ufunc, in_dtype(a, loop), *indices, axes, **options)
    return result if out is None else deliver(result, out[0])


def _reduce(
    ufunc: np.ufunc,
    a: Array,
    axes: Axes,
    keepdims: bool = False,
    initial: Any = UNSET,
    where: Any = True,
) -> Array:
    if initial is None or (initial is UNSET and ufunc.identity is None):
        if where is not True or 0 in (a.shape[axis] for axis in axes):
            raise InvalidValueError(
                f"np.{ufunc.__name__}.reduce has no value to start from, which it needs for a "
                "`where` mask or an empty axis. Give `initial`."
            )
        initial = None
    elif initial is UNSET:
        initial = None if ufunc in _REDUCTIONS else ufunc.identity
    if ufunc in _REDUCTIONS:
        return _REDUCTIONS[ufunc](a, axes, keepdims=keepdims, initial=initial, where=where)
    result = _folded(ufunc, a, axes, initial, where)
    result = with_layout_of(ufunc.reduce, ((a, axes), {"initial": 0}), result)
    if keepdims and a.ndim:
        return shapes.reshape(result, shapes.kept_shape(a.shape, axes))
    return result


def _folded(ufunc: np.ufunc, a: Array, axes: Axes, initial: Any, where: Any) -> Array:
    """A reduction as the last of the running results."""
    rows = as_rows(a, axes)
    last = rows.ndim - 1
    if where is not True:
        # Most ufuncs have no neutral element, so the entries left out go to the end instead.
        chosen = as_rows(np.broadcast_to(as_array(where), a.shape), axes)
        rows = gather(np.where(chosen, rows, 1), np.argsort(~chosen, stable=True), last)
    if initial is not None:
        first = np.broadcast_to(in_dtype(as_array(initial), a.dtype), (*rows.shape[:-1], 1))
        rows = shapes.concatenate([first, rows], last)
    running = cumulative.accumulate(ufunc, rows, last)
    if where is not True:
        running = gather(running, np.sum(chosen, -1, keepdims=True), last)
    results = running[shapes.along(last, -1)]
    return shapes.copy(results, "C") if last else results


def _accumulate(ufunc: np.ufunc, a: Array, axes: Axes) -> Array:
    return cumulative.accumulate(ufunc, a, *axes)


def _reduceat(ufunc: np.ufunc, a: Array, indices: Any, axes: Axes) -> Array:
    (axis,) = axes
    # NumPy checks the indices, on data that takes no time to reduce.
    on_values(np.add.reduceat, (np.empty((0, a.shape[axis])), indices, 1), {})
    starts = np.asarray(indices, np.intp)
    lengths = np.maximum(np.diff(starts, append=a.shape[axis]), 1)
    result = _segments(ufunc, a, starts, lengths, axis)
    return with_layout_of(ufunc.reduceat, ((a, [0, 0], axis), {}), result)


def _segments(ufunc: np.ufunc, a: Array, starts: Any, lengths: Any, axis: int) -> Array:
    """Reduce segments together with those of a like length, so padding at most doubles them."""
    if not len(starts):
        return a[shapes.along(axis, starts)]
    _, classes = np.frexp(lengths)
    order = np.argsort(classes, stable=True)
    results = []
    for members in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        ends = lengths[members] - 1
        steps = np.arange(ends.max() + 1)
        inside = steps <= ends[:, None]
        rows = a[shapes.along(axis, starts[members, None] + steps * inside)]
        # Ones cause no overflow or other warning in the running results that nobody reads.
        rows = np.where(inside.reshape(inside.shape + (1,) * (a.ndim - axis - 1)), rows, 1)
        running = cumulative.accumulate(ufunc, rows, axis + 1)
        results.append(running[(*shapes.along(axis, np.arange(len(ends))), ends)])
    return shapes.concatenate(results, axis)[shapes.along(axis, np.argsort(order))]


_FOR_FLOATS: dict[str, Callable[..., Array]] = {
    "reduce": _reduce,
    "accumulate": _accumulate,
    "reduceat": _reduceat,
}
