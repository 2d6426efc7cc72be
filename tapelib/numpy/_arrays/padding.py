"""`np.pad`. Each axis in turn gets its two borders, so the corners come from the earlier ones."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.core.tensor import new_tensor
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.numpy._dispatch.arguments import in_dtype, ordered_like, plain, stored_as
from tapelib.numpy._dispatch.declare import composite
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.shapes import along
from tapelib.ops.declaring.table import Draw, Sample, call

# border(a, axis, side, width): what goes before `a` (side 0) or after it, up to broadcasting.
Border = Callable[[Array, int, int, int], Array]

_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}

_KEYWORDS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    "reflect": "reflect_type",
    "symmetric": "reflect_type",
    **dict.fromkeys(_STATISTICS, "stat_length"),
    **dict.fromkeys(["edge", "wrap", "empty"]),
}


def _end(a: Array, axis: int, side: int, length: int = 1) -> Array:
    """The `length` slices at one end of an axis."""
    start = max(a.shape[axis] - length, 0) if side else 0
    return a[along(axis, slice(start, start + length))]


def _per_side(values: Array, ndim: int) -> Callable[[int, int], Array]:
    """Looks up, by axis and side, an option given once, as a pair, or as a pair per axis."""
    if not values.ndim:
        return lambda axis, side: values
    table = np.broadcast_to(values, (ndim, 2))
    return lambda axis, side: table[axis, side]


def _constant(values: Any, array: Array) -> Border:
    value = _per_side(stored_as(as_array(values), array.dtype), array.ndim)
    return lambda a, axis, side, width: value(axis, side)


def _ramp(values: Any, array: Array) -> Border:
    values = as_array(values)
    if array.dtype.kind not in "fc":
        stored_as(values, array.dtype)  # Refuses a tracked value, which the ramp would round.
    value = _per_side(values, array.ndim)

    def border(a: Array, axis: int, side: int, width: int) -> Array:
        edge = a[along(axis, -side)]
        ramp = np.linspace(value(axis, side), edge, width, False, dtype=a.dtype, axis=axis)
        return np.flip(ramp, axis) if side else ramp

    return border


def _statistic(function: Any, lengths: Any, array: Array) -> Border:
    table = None if lengths is None else _counts(np.round(plain(lengths)), array.ndim)

    def border(a: Array, axis: int, side: int, width: int) -> Array:
        part = a if table is None else _end(a, axis, side, table[axis][side])
        value = function(part, axis, keepdims=True)
        return in_dtype(np.round(value) if a.dtype.kind in "iu" else value, a.dtype)

    return border


@functools.lru_cache(maxsize=64)
def _sources(mode: Any, length: int, side: int, width: int) -> NDArray[Any]:
    places = np.pad(np.arange(length), (0, width) if side else (width, 0), mode)
    return places[length:].copy() if side else places[:width].copy()


def _copying(mode: str) -> Border:
    return lambda a, axis, side, width: a[along(axis, _sources(mode, a.shape[axis], side, width))]


def _odd_reflection(repeats_edge: bool) -> Border:
    skipped = 0 if repeats_edge else 1

    def border(a: Array, axis: int, side: int, width: int) -> Array:
        if a.shape[axis] == 1:
            return a
        if side:
            return np.flip(border(np.flip(a, axis), axis, 0, width), axis)
        # A border wider than the array reflects what has been reflected before.
        missing = width
        while missing:
            mirrored = np.flip(a[along(axis, slice(skipped, skipped + missing))], axis)
            a = shapes.concatenate([2 * _end(a, axis, 0) - mirrored, a], axis)
            missing -= mirrored.shape[axis]
        return in_dtype(_end(a, axis, 0, width), mirrored.dtype)

    return border


def _border_for(mode: str, options: dict[str, Any], array: Array) -> Border:
    if mode not in _KEYWORDS:
        raise InvalidValueError(f"mode {mode!r} is not supported")
    if unknown := options.keys() - {_KEYWORDS[mode]}:
        raise InvalidValueError(f"unsupported keyword arguments for mode {mode!r}: {unknown}")
    if mode in ("constant", "empty"):
        return _constant(options.get("constant_values", array.dtype.type(0)), array)
    if mode == "linear_ramp":
        return _ramp(options.get("end_values", 0), array)
    if mode in _STATISTICS:
        return _statistic(_STATISTICS[mode], options.get("stat_length"), array)
    if options.get("reflect_type") == "odd":
        return _odd_reflection(mode == "symmetric")
    return _copying(mode)


def _counts(counts: Any, ndim: int) -> list[list[int]]:
    table = np.empty((ndim, 2), int)
    table[...] = counts
    if table.min(initial=0) < 0:
        raise InvalidValueError("index can't contain negative values")
    return table.tolist()


def _widths(pad_width: Any, ndim: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        by_axis, pad_width = pad_width, np.zeros((ndim, 2), int)
        for axis, width in by_axis.items():
            pad_width[axis] = _widths(width, 1)[0]
    pad_width = np.asarray(plain(pad_width))
    if pad_width.dtype.kind != "i":
        raise InvalidTypeError("`pad_width` must be of integral type.")
    return _counts(pad_width, ndim)


def _by_function(array: Array, widths: Any, function: Any, options: dict[str, Any]) -> Array:
    padded: Array = pad(array, widths)
    padded = new_tensor(padded) if isinstance(padded, np.ndarray) else padded
    for axis, pair in enumerate(widths):
        lines = np.moveaxis(padded, axis, -1)
        for index in np.ndindex(lines.shape[:-1]):
            function(lines[(*index, ...)], tuple(pair), axis, options)
    return padded


def _samples(draw: Draw) -> list[Sample]:
    return [
        call(draw(2, 2), ((1, 0), (2, 1)), constant_values=draw(2, 2)),
        call(draw(2, 2), (2, 1), "linear_ramp", end_values=draw(2)),
        call(draw(3, 2), 1, "mean", stat_length=(2, 1)),
        call(draw(3), 1, "maximum"),
        call(draw(3), (5, 1), "reflect", reflect_type="odd"),
        *(call(draw(2, 2), (3, 1), mode) for mode in ("edge", "wrap", "symmetric")),
    ]


@composite(np.pad, samples=_samples)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Array:
    array = as_array(array)
    widths = _widths(pad_width, array.ndim)
    if callable(mode):
        return _by_function(array, widths, mode, kwargs)
    border = _border_for(mode, kwargs, array)
    result = array
    for axis, pair in enumerate(widths):
        if not any(pair):
            continue
        if not array.shape[axis] and mode not in ("constant", "empty"):
            raise InvalidValueError(
                f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'"
            )
        pieces = [result]
        for side, width in enumerate(pair):
            if width:
                piece = border(result, axis, side, width)
                shape = (*result.shape[:axis], width, *result.shape[axis + 1 :])
                piece = piece if piece.shape == shape else shapes.broadcast_to(piece, shape)
                pieces.insert(side * len(pieces), piece)
        result = shapes.concatenate(pieces, axis)
    return ordered_like(shapes.copy(array, "K") if result is array else result, array)
