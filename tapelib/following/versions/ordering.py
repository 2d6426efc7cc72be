"""`max`, `min` and the sorts, which compare numbers that may be traced or batched."""

import functools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.opaque import bounds_of, with_bounds
from tapelib.core.operands import SCALARS, as_tensor
from tapelib.core.tensor import Tensor
from tapelib.following.access.items import is_open_array, is_weak
from tapelib.following.calls import prepare
from tapelib.following.drivers.deciding import as_python_number, is_undecided
from tapelib.following.iteration import iterated, unchanged
from tapelib.following.operands import DIRECT, operand, special
from tapelib.following.stakes import used
from tapelib.following.tables import (
    METHOD_PREPARERS,
    PREPARERS,
    Arguments,
    Keywords,
    Prepared,
    version_of,
)
from tapelib.following.unsure import as_chosen, one_of_each_type, raise_if
from tapelib.following.versions import protocols  # noqa: F401
from tapelib.following.versions.decisions import as_vector
from tapelib.following.versions.higher_order import followed, looked_into


def _by_python(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    """Python's own comparisons, with the key and the operators followed."""
    key = partial(_comparable, followed(kwargs.get("key")) or unchanged)
    return partial(function, *args, **kwargs | {"key": key})


def _comparable(key: Any, item: Any) -> Any:
    value = key(item)
    is_pythons = type(value) in DIRECT or not (special(value, "__lt__") or special(value, "__gt__"))
    return value if is_pythons else operand(value, 1)


def _is_number(value: Any) -> bool:
    return type(value) in SCALARS or (type(value) is Tensor and not value.ndim)


# max and min


@version_of(max, min, table=PREPARERS)
def _extreme(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    if current().interceptor and args:
        if not kwargs:
            return _best(function, args)
        if kwargs.keys() == {"key"} and kwargs["key"]:
            return partial(_best_by_key, function, args, kwargs["key"])
    given = (looked_into(args[0]),) if len(args) == 1 else used(args)
    return _by_python(function, given, kwargs)


def _best(function: Any, args: Arguments) -> Prepared:
    def of_vector(x: Any) -> Any:
        if x.dtype.kind == "f":
            ranked = np.where(np.isnan(x), -np.inf if function is max else np.inf, x)
            place = np.argmax(ranked) if function is max else np.argmin(ranked)
            return x[np.where(np.isnan(x[0]), 0, place)[()]]
        return np.max(x) if function is max else np.min(x)

    def of_items(items: Any) -> Any:
        if all(map(_is_number, items)) and any(map(is_undecided, items)):
            return functools.reduce(partial(_better, function), items)
        return _by_python(function, (looked_into(items),), {})()

    if len(args) == 1 and is_open_array(args[0]) and args[0].ndim == 1:
        return partial(np.max if function is max else np.min, args[0])
    if len(args) == 1 and (vector := as_vector(args[0])) is not None:
        return partial(of_vector, vector)
    return lambda: of_items(list(iterated(args[0])) if len(args) == 1 else args)


def _better(function: Any, best: Any, other: Any) -> Any:
    """As in Python, a tie or a NaN leaves the earlier one."""
    if not (is_undecided(best) or is_undecided(other)):
        return function(best, other)
    found = np.where(other > best if function is max else other < best, other, best)[()]
    if (ours := bounds_of(best)) and (theirs := bounds_of(other)):
        with_bounds(found, (function(ours[0], theirs[0]), function(ours[1], theirs[1])))
    return as_chosen(
        as_python_number(found) if is_weak(best) and is_weak(other) else found, (best, other)
    )


def _best_by_key(function: Any, args: Arguments, key: Any) -> Any:
    items = list(iterated(args[0])) if len(args) == 1 else list(args)
    ranks = [prepare(key, (item,), {})() for item in items]
    if not (all(map(_is_number, items + ranks)) and any(map(is_undecided, ranks))):
        return items[function(range(len(items)), key=ranks.__getitem__)]
    found, top = items[0], ranks[0]
    for item, rank in zip(items[1:], ranks[1:], strict=True):
        is_better = rank > top if function is max else rank < top
        found, top = np.where(is_better, item, found)[()], np.where(is_better, rank, top)[()]
    return as_chosen(found, items)


# Sorts


@version_of(sorted, table=PREPARERS)
def _sorted(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    if current().interceptor and len(args) == 1 and kwargs.keys() <= {"key", "reverse"}:
        return partial(_in_order, *args, **kwargs)
    return _by_python(function, tuple(map(looked_into, args)), kwargs)


_of_a_list = METHOD_PREPARERS[list]


@version_of(list, table=METHOD_PREPARERS)
def _sort(method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    def in_place(items: list[Any]) -> None:
        list.__setitem__(items, slice(None), prepare(sorted, (list.copy(items),), kwargs)())

    if method.__name__ != "sort":
        return _of_a_list(method, args, kwargs)
    used(method.__self__)
    if current().interceptor and not args:
        return partial(in_place, method.__self__)
    return _by_python(method, args, kwargs)


def _in_order(iterable: Any, key: Any = None, reverse: Any = False) -> list[Any]:
    items = list(iterated(iterable))
    ranks = items if key is None else [prepare(key, (item,), {})() for item in items]
    columns, criteria = _columns(items), _columns(ranks)
    if not (columns and any(is_undecided(x) for column in criteria for x in column)):
        options = {"key": used(ranks).__getitem__, "reverse": reverse}
        return [items[place] for place in _by_python(sorted, (range(len(items)),), options)()]
    # Equal items keep their order in both directions.
    step = -1 if reverse else 1
    order = as_tensor(np.arange(len(items))[::step])
    for criterion in map(as_tensor, map(np.stack, reversed(criteria))):
        raise_if(np.isnan(criterion).any(), ValueError, "NaN has no place in Python's sort.")
        order = order[np.argsort(criterion[order], stable=True)]
    found = [_reordered(column, order[::step]) for column in columns]
    return [_like(items[0], iter(row)) for row in zip(*found, strict=True)]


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


def _reordered(column: Any, order: Any) -> list[Any]:
    found = list(as_tensor(np.stack(column))[order])
    are_weak, types = all(map(is_weak, column)), one_of_each_type(column)
    return [as_chosen(as_python_number(x) if are_weak else x, types) for x in found]


def _like(model: Any, numbers: Iterator[Any]) -> Any:
    if not isinstance(model, tuple):
        return next(numbers)
    return tuple.__new__(type(model), [_like(part, numbers) for part in model])
