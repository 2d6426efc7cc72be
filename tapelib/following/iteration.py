"""Iterating in followed code."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from tapelib.core.chain import ADOPTED, current
from tapelib.core.tensor import Tensor
from tapelib.following.calls import MISSING, member, prepare
from tapelib.following.operands import special
from tapelib.following.stakes import used
from tapelib.ops.aliasing.adoption import behind

READY = frozenset({range, tuple, str, Tensor})
_CONTAINERS = frozenset({list, dict, set, zip, enumerate, map})


def iterated(value: Any) -> Any:
    """What gives the same items as `value`, with all of that followed."""
    kind, journal = type(value), current().journal
    if kind in READY or (kind in _CONTAINERS and journal is None):
        return value
    if kind is np.ndarray and value.ndim == 1 and value.dtype.kind in "fc":
        # The loop itself may write tracked values into it.
        return map(functools.partial(_element, value), range(len(value)))
    if method := special(value, "__iter__"):
        value = prepare(method, (value,), {})()
    elif member(kind, "__iter__") is MISSING and (method := special(value, "__getitem__")):
        return _by_index(method, value)
    if method := special(value, "__next__"):
        return _by_steps(method, value)
    if journal is not None:
        journal.look_into(value)
    return elements(value) if kind is np.flatiter else value


def _element(array: Any, index: int) -> Any:
    return (behind(array) if ADOPTED else array)[index]


def _by_index(method: Any, value: Any) -> Iterator[Any]:
    index = 0
    while True:
        try:
            item = prepare(method, (value, index), {})()
        except IndexError:
            return
        yield item
        index += 1


def _by_steps(method: Any, value: Any) -> Iterator[Any]:
    return iter(lambda: prepare(method, (value,), {})(), MISSING)


def unpacked(value: Any, shape: tuple[Any, ...]) -> Any:
    """For an assignment to nested targets, with a tuple like them as the `shape`."""
    if not any(shape):
        return value if type(value) is tuple else iterated(value)
    inner = [functools.partial(unpacked, shape=part) if part else unchanged for part in shape]
    # One more, so that Python can tell if there are too many.
    return map(operator.call, [*inner, unchanged], iterated(value))


def unchanged(value: Any) -> Any:
    return value


def each_unpacked(items: Any, shape: tuple[Any, ...]) -> Iterator[Any]:
    return map(functools.partial(unpacked, shape=shape), items)


def elements(iterator: Any) -> Iterator[Any]:
    """What is left in `a.flat`, each read when its turn comes."""
    for _ in iterator:
        yield used(iterator.base).flat[iterator.index - 1]
