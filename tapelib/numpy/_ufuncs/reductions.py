"""The methods `reduce`, `accumulate` and `reduceat` of the binary ufuncs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import INEXACT, as_array
from tapelib.core.overrides import OPS
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.numpy._dispatch.declare import UNSET, axes_of, deliver, on_values, qualified_name
from tapelib.numpy._dispatch.layouts import with_layout_of
from tapelib.numpy._statistics import reductions
from tapelib.numpy._statistics.nan_functions import extreme_of_numbers
from tapelib.numpy._statistics.reductions import as_rows
from tapelib.numpy._statistics.sorting import gather
from tapelib.ops.arrays import cumulative, shapes
from tapelib.ops.declaring.rules import Elementwise
from tapelib.ops.declaring.table import Call, Domain, Draw, call, enter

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


def _loop_dtype(method: Any, a: Array, out: Any, *args: Any, **options: Any) -> np.dtype[Any]:
    """The dtype that `method` computes in. Trying it on one element also raises NumPy's errors."""
    dtype = a.dtype
    if out is not None and has_slopes(method.__self__):
        dtype = np.promote_types(dtype, out[0].dtype)
    return method(np.ones((1,) * a.ndim, dtype), *args, **options).dtype


def _delivered(result: Array, out: Any) -> Array:
    return result if out is None else deliver(result, out[0])


def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = UNSET,
    where: Any = True,
) -> Array:
    a = as_array(array)
    loop = _loop_dtype(ufunc.reduce, a, out, axis, dtype)
    if loop.kind not in INEXACT:
        options = {"out": out, "keepdims": keepdims, "where": where}
        if initial is not UNSET:
            options["initial"] = initial
        return on_values(ufunc.reduce, (a, axis, dtype), options)
    if not has_slopes(ufunc):
        return NotImplemented
    a, axes = in_dtype(a, loop), axes_of(axis if a.ndim else None, a.ndim)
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
        result = _REDUCTIONS[ufunc](a, axes, keepdims=keepdims, initial=initial, where=where)
    else:
        result = _folded(ufunc, a, axes, initial, where)
        result = with_layout_of(ufunc.reduce, ((a, axes), {"initial": 0}), result)
        if keepdims and a.ndim:
            result = shapes.reshape(result, shapes.kept_shape(a.shape, axes))
    return _delivered(result, out)


def _folded(ufunc: np.ufunc, a: Array, axes: tuple[int, ...], initial: Any, where: Any) -> Array:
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


def accumulate(
    ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Array:
    a = as_array(array)
    loop = _loop_dtype(ufunc.accumulate, a, out, axis, dtype)
    if loop.kind not in INEXACT:
        return on_values(ufunc.accumulate, (a, axis, dtype), {"out": out})
    if not has_slopes(ufunc):
        return NotImplemented
    return _delivered(cumulative.accumulate(ufunc, in_dtype(a, loop), *axes_of(axis, a.ndim)), out)


def reduceat(
    ufunc: np.ufunc, array: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Array:
    a = as_array(array)
    loop = _loop_dtype(ufunc.reduceat, a, out, [0], axis, dtype)
    if loop.kind not in INEXACT:
        return on_values(ufunc.reduceat, (a, indices, axis, dtype), {"out": out})
    if not has_slopes(ufunc):
        return NotImplemented
    (axis,) = axes_of(axis, a.ndim)
    # NumPy checks the indices, on data that takes no time to reduce.
    on_values(np.add.reduceat, (np.empty((0, a.shape[axis])), indices, 1), {})
    starts = np.asarray(indices, np.intp)
    lengths = np.maximum(np.diff(starts, append=a.shape[axis]), 1)
    result = _segments(ufunc, in_dtype(a, loop), starts, lengths, axis)
    return _delivered(with_layout_of(ufunc.reduceat, ((a, [0, 0], axis), {}), result), out)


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


_MODERATE = Domain(0.6, 1.4)


def _reduce_samples(draw: Draw) -> list[Call]:
    return [
        call(draw(3, 2, domain=_MODERATE)),
        call(draw(2, 3, domain=_MODERATE), 1, keepdims=True, initial=0.9, where=draw.mask(2, 3)),
    ]


def _accumulate_samples(draw: Draw) -> list[Call]:
    return [call(draw(2, 3, domain=_MODERATE), -1)]


def _reduceat_samples(draw: Draw) -> list[Call]:
    return [call(draw(6, 2, domain=_MODERATE), [0, 3, 1, 5])]


_ufunc: np.ufunc
for _ufunc in (np.add, np.multiply, np.divide, np.fmax, np.minimum, np.logaddexp, np.hypot):
    for _method, _samples in (
        (_ufunc.reduce, _reduce_samples),
        (_ufunc.accumulate, _accumulate_samples),
        (_ufunc.reduceat, _reduceat_samples),
    ):
        enter(qualified_name(_method), _method, _samples, "DD->D" not in _ufunc.types)
