"""Arithmetic on shapes in which a length may be None, for unknown."""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from tapelib.errors import InvalidValueError

Lengths = tuple[Any, ...]


def agree(first: int | None, second: int | None) -> bool:
    return first is None or second is None or first == second


def size_of(shape: Sequence[Any]) -> int | None:
    return 0 if 0 in shape else None if None in shape else math.prod(shape)


def plus(length: int | None, extra: int | None) -> int | None:
    return None if length is None or extra is None else length + extra


def shorter(first: int | None, second: int | None) -> int | None:
    if first is None or second is None:
        return 0 if 0 in (first, second) else None
    return min(first, second)


def shrunk(shape: Lengths, longest: int = 1) -> Lengths:
    """Empty axes stay empty, because kernels may refuse them or treat them apart."""
    return tuple([longest if length is None else min(length, longest) for length in shape])


def common(shapes: Iterable[Lengths], what: str) -> Lengths:
    """The one shape that all of these are, as far as any of them knows it."""
    known, *others = dict.fromkeys(shapes)
    for shape in others:
        if len(shape) != len(known) or not all(map(agree, known, shape)):
            raise InvalidValueError(f"{what} must be the same, but are {known} and {shape}.")
        known = tuple([b if a is None else a for a, b in zip(known, shape, strict=True)])
    return known


def broadcast(shapes: Sequence[Lengths]) -> Lengths:
    lengths = []
    for column in zip_longest(*map(reversed, shapes), fillvalue=1):
        # An unknown length beside a 3 is 1 or 3, and the result is 3 either way.
        fixed = set(column) - {1, None}
        if len(fixed) > 1:
            listed = " ".join(map(str, shapes))
            raise InvalidValueError(
                f"operands could not be broadcast together with shapes {listed}"
            )
        lengths.append(fixed.pop() if fixed else None if None in column else 1)
    return tuple(reversed(lengths))


def broadcast_into(shape: Lengths, target: Lengths) -> Lengths:
    """`target`, with the unknown lengths filled in that `shape` can only fit in one way."""
    padded = (1,) * (len(target) - len(shape)) + shape
    if len(shape) > len(target) or not all(
        a == 1 or agree(a, b) for a, b in zip(padded, target, strict=True)
    ):
        raise InvalidValueError(
            f"could not broadcast input array from shape {shape} into shape {target}"
        )
    return tuple([a if b is None and a != 1 else b for a, b in zip(padded, target, strict=True)])


def check_axes(axes: Sequence[int], rank: int) -> None:
    for axis in axes:
        if axis >= rank:
            raise np.exceptions.AxisError(axis, rank)
    if len(set(axes)) < len(axes):
        raise InvalidValueError(f"An axis is repeated in {axes}.")


def without(shape: Lengths, axes: Sequence[int]) -> Lengths:
    check_axes(axes, len(shape))
    return tuple([length for axis, length in enumerate(shape) if axis not in axes])


def with_length(shape: Lengths, axis: int, length: int | None) -> Lengths:
    check_axes([axis], len(shape))
    return (*shape[:axis], None if length is None else int(length), *shape[axis + 1 :])
