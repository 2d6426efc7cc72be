"""Python's functions that would have to see a value, for one that is traced or batched."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.opaque import bounds_of
from tapelib.core.operands import as_tensor
from tapelib.core.overrides import load
from tapelib.core.tensor import Tensor
from tapelib.following.access.items import get_item, set_item
from tapelib.following.calls import prepare
from tapelib.following.drivers.deciding import as_python_number, is_undecided, truth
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
from tapelib.following.unsure import raise_if

# Theirs are the preparers that those in here are put before.
from tapelib.following.versions import higher_order, protocols  # noqa: F401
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


def as_vector(value: Any) -> Any:
    value = (
        stacked(used(value))
        if has_rows(value)
        else used(value)
        if type(value) is np.ndarray
        else value
    )
    return value if is_undecided(value) and value.ndim == 1 and value.size else None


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
    vector = as_vector(args[0]) if is_ours else None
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
    vector = as_vector(args[0]) if len(args) == 1 else None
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
