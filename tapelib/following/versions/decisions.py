"""Python's functions that would have to see a value, for one that is traced or batched."""

import functools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.opaque import bounds_of, is_python_number, with_bounds
from tapelib.core.operands import PYTHON_SCALARS, SCALARS, as_tensor
from tapelib.core.overrides import load
from tapelib.core.tensor import Tensor
from tapelib.following.access import get_item, is_open_array, set_item
from tapelib.following.calls import prepare
from tapelib.following.drivers.deciding import as_python_number, is_undecided, truth
from tapelib.following.iteration import iterated
from tapelib.following.stakes import used
from tapelib.following.tables import (
    METHOD_PREPARERS,
    PREPARERS,
    Arguments,
    Keywords,
    Prepared,
    Preparer,
    version_of,
)
from tapelib.following.unsure import as_chosen, raise_if
from tapelib.following.versions import higher_order
from tapelib.ops.aliasing.rows import has_rows, stacked


def _before(*functions: Any) -> Callable[[Preparer], None]:
    """A preparer that is asked before the one that these functions have."""

    def declare(preparer: Preparer) -> None:
        def both(earlier: Any, function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
            found = (
                current().interceptor and args and not kwargs and preparer(function, args, kwargs)
            )
            return found or (earlier and earlier(function, args, kwargs))

        for function in functions:
            PREPARERS[function] = partial(both, PREPARERS.get(function))

    return declare


def _is_number(value: Any) -> bool:
    return type(value) in SCALARS or (type(value) is Tensor and not value.ndim)


def _is_weak(value: Any) -> bool:
    return type(value) in PYTHON_SCALARS or is_python_number(getattr(value, "_value", None))


def _better(function: Any, best: Any, other: Any) -> Any:
    """As in Python, a tie or a NaN leaves the earlier one."""
    if not (is_undecided(best) or is_undecided(other)):
        return function(best, other)
    found = np.where(other > best if function is max else other < best, other, best)[()]
    if (ours := bounds_of(best)) and (theirs := bounds_of(other)):
        with_bounds(found, (function(ours[0], theirs[0]), function(ours[1], theirs[1])))
    return as_chosen(
        as_python_number(found) if _is_weak(best) and _is_weak(other) else found, (best, other)
    )


def _as_vector(value: Any) -> Any:
    value = (
        stacked(used(value))
        if has_rows(value)
        else used(value)
        if type(value) is np.ndarray
        else value
    )
    return value if is_undecided(value) and value.ndim == 1 and value.size else None


@_before(max, min)
def _extreme(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    def of_vector(x: Any) -> Any:
        if x.dtype.kind == "f":
            ranked = np.where(np.isnan(x), -np.inf if function is max else np.inf, x)
            place = np.argmax(ranked) if function is max else np.argmin(ranked)
            return x[np.where(np.isnan(x[0]), 0, place)[()]]
        return np.max(x) if function is max else np.min(x)

    def of_items(items: Any) -> Any:
        if all(map(_is_number, items)) and any(map(is_undecided, items)):
            return functools.reduce(partial(_better, function), items)
        return higher_order.extreme(function, (items,), {})()

    if len(args) == 1 and is_open_array(args[0]) and args[0].ndim == 1:
        return partial(np.max if function is max else np.min, args[0])
    if len(args) == 1 and (vector := _as_vector(args[0])) is not None:
        return partial(of_vector, vector)
    return lambda: of_items(list(iterated(args[0])) if len(args) == 1 else args)


def _by_key(earlier: Preparer, function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    def best() -> Any:
        items = list(iterated(args[0])) if len(args) == 1 else list(args)
        ranks = [prepare(kwargs["key"], (item,), {})() for item in items]
        if not (all(map(_is_number, items + ranks)) and any(map(is_undecided, ranks))):
            return items[function(range(len(items)), key=ranks.__getitem__)]
        found, top = items[0], ranks[0]
        for item, rank in zip(items[1:], ranks[1:], strict=True):
            is_better = rank > top if function is max else rank < top
            found, top = np.where(is_better, item, found)[()], np.where(is_better, rank, top)[()]
        return as_chosen(found)

    is_ours = current().interceptor and args and kwargs.keys() == {"key"} and kwargs["key"]
    return best if is_ours else earlier(function, args, kwargs)


for _function in (max, min):
    PREPARERS[_function] = partial(_by_key, PREPARERS[_function])


def _columns(rows: Any) -> list[Any]:
    """Those of numbers, or of tuples of them that are all alike. Anything else has none."""
    if all(map(_is_number, rows)):
        return [rows]
    kind, *others = {type(row) for row in rows}
    is_plain = issubclass(kind, tuple) and kind.__lt__ is tuple.__lt__ and not kind.__dictoffset__
    if others or not is_plain or len(set(map(len, rows))) > 1:
        return []
    parts = list(map(_columns, zip(*rows, strict=True)))
    return [column for part in parts for column in part] if all(parts) else []


def _in_order(column: Any, order: Any) -> list[Any]:
    found = list(as_tensor(np.stack(column))[order])
    are_weak = all(map(_is_weak, column))
    return [as_chosen(as_python_number(x) if are_weak else x) for x in found]


def _like(model: Any, numbers: Iterator[Any]) -> Any:
    if not isinstance(model, tuple):
        return next(numbers)
    return tuple.__new__(type(model), [_like(part, numbers) for part in model])


def _sorted(earlier: Any, function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    def run(key: Any = None, reverse: Any = False) -> list[Any]:
        items = list(iterated(args[0]))
        ranks = items if key is None else [prepare(key, (item,), {})() for item in items]
        columns, criteria = _columns(items), _columns(ranks)
        if not (columns and any(is_undecided(x) for column in criteria for x in column)):
            options = {"key": used(ranks).__getitem__, "reverse": reverse}
            return [items[place] for place in earlier(function, (range(len(items)),), options)()]
        # Equal items keep their order in both directions.
        step = -1 if reverse else 1
        order = as_tensor(np.arange(len(items))[::step])
        for criterion in map(as_tensor, map(np.stack, reversed(criteria))):
            raise_if(np.isnan(criterion).any(), ValueError, "NaN has no place in Python's sort.")
            order = order[np.argsort(criterion[order], stable=True)]
        found = [_in_order(column, order[::step]) for column in columns]
        return [_like(items[0], iter(row)) for row in zip(*found, strict=True)]

    is_ours = current().interceptor and len(args) == 1 and kwargs.keys() <= {"key", "reverse"}
    return partial(run, **kwargs) if is_ours else earlier(function, args, kwargs)


def _sort(earlier: Any, method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    def run(items: list[Any]) -> None:
        list.__setitem__(items, slice(None), prepare(sorted, (list.copy(items),), kwargs)())

    if method.__name__ != "sort" or args or not current().interceptor:
        return earlier(method, args, kwargs)
    used(method.__self__)
    return partial(run, method.__self__)


PREPARERS[sorted] = partial(_sorted, PREPARERS[sorted])
METHOD_PREPARERS[list] = partial(_sort, METHOD_PREPARERS[list])


@version_of(Tensor, table=METHOD_PREPARERS)
def _as_python(method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    def to_list(x: Any) -> Any:
        return list(map(to_list, x)) if x.ndim else as_python_number(x.astype(kind)[()])

    x, name = method.__self__, method.__name__
    if name not in ("item", "tolist") or kwargs or not is_undecided(x):
        return None
    kind = type(x.dtype.type(0).item())
    if not np.can_cast(x.dtype, kind):
        return None
    return partial(to_list, x._element(args)) if name == "item" else partial(to_list, x, *args)


@version_of(np.trim_zeros, table=PREPARERS)
def _trim_zeros(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """As in `np.poly1d`. A graph serves the calls in which there is nothing to trim."""

    def untrimmed(x: Any) -> Any:
        try:
            raise_if(x[0] == 0, ValueError, "A graph cannot trim a leading zero.")
        except ValueError:
            return function(x, **kwargs)
        return x[:]

    is_ours = current().interceptor and len(args) == 1 and kwargs == {"trim": "f"}
    vector = _as_vector(args[0]) if is_ours else None
    return None if vector is None else partial(untrimmed, vector)


@_before(np.piecewise)
def _piecewise(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    def by_masks(x: Any, masks: list[Any], pieces: Any, *more: Any) -> Any:
        flat = np.ravel(as_tensor(x))
        masks, result = [np.ravel(mask) for mask in masks], np.zeros_like(flat)
        masks += [~np.any(np.stack(masks), 0)] * (len(pieces) > len(masks))
        for mask, piece in zip(masks, pieces, strict=True):
            value = (
                prepare(piece, (get_item(flat, mask), *more), {})() if callable(piece) else piece
            )
            set_item(result, mask, value)
        return result.reshape(np.shape(x))

    masks = list(args[1]) if len(args) > 2 and type(args[1]) in (list, tuple) else list(args[1:2])
    is_ours = len(args) > 2 and masks and all(is_undecided(m) and m.dtype == bool for m in masks)
    return partial(by_masks, used(args[0]), masks, *args[2:]) if is_ours else None


@_before(all, any)
def _of_all(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    vector = _as_vector(args[0]) if len(args) == 1 else None
    return (
        None
        if vector is None
        else lambda: truth(np.all(vector) if function is all else np.any(vector))
    )


@_before(np.arange)
def _arange(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    is_open = any(map(is_undecided, args)) and len(args) <= 3
    is_open = is_open and all(type(x) is int or getattr(x, "dtype", None) == np.int64 for x in args)
    return partial(load("graph.open_arrays.indexing").arange, *args) if is_open else None


@_before(np.empty, np.ones, np.zeros)
def _filled(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    lengths = args[0] if type(args[0]) in (list, tuple) else args[:1]
    if len(args) > 2 or not any(map(is_undecided, lengths)) or not all(map(bounds_of, lengths)):
        return None
    return partial(load("graph.open_arrays.indexing").filled, function is np.ones, *args)


@_before(np.ix_)
def _grid(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    is_ours = all(is_undecided(x) and x.ndim == 1 and x.dtype.kind in "iu" for x in args)
    return partial(np.meshgrid, *args, sparse=True, indexing="ij") if is_ours else None


@_before(bool)
def _bool(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    return partial(truth, args[0]) if len(args) == 1 and is_undecided(args[0]) else None


_ROUNDINGS = {
    int: np.trunc,
    math.ceil: np.ceil,
    math.floor: np.floor,
    math.trunc: np.trunc,
    round: np.rint,
}


@_before(*_ROUNDINGS)
def _integer(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    def rounded(x: Any) -> Any:
        if x.dtype.kind == "f":
            x = _ROUNDINGS[function](x._as_numpy_would())
            raise_if(np.isnan(x), ValueError, "cannot convert float NaN to integer")
            raise_if(~(np.abs(x) < 2.0**63), OverflowError, "cannot convert this float to an int64")
        return as_python_number(
            np.asarray(x).astype(np.int64)[()]
            if not isinstance(x, Tensor)
            else x.astype(np.int64)[()]
        )

    x = args[0]
    is_ours = len(args) == 1 and is_undecided(x) and not x.ndim and x.dtype.kind in "bif"
    return partial(rounded, x) if is_ours else None
