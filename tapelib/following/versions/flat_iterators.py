"""NumPy's iterators over an array's elements, which would read an adopted array's own memory."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.tensor import Tensor
from tapelib.following.iteration import elements, iterated
from tapelib.following.tables import PREPARERS, Arguments, Keywords, Prepared, version_of
from tapelib.following.versions import protocols  # noqa: F401

_next_of_others = PREPARERS[next]


@version_of(next, table=PREPARERS)
def _next(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if args and type(args[0]) is np.flatiter:
        return partial(next, elements(args[0]), *args[1:])
    return _next_of_others(function, args, kwargs)


@version_of(np.ndenumerate, table=PREPARERS)
def _enumerated(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    def pairs(array: Any) -> Iterator[Any]:
        values = elements(array.flat) if type(array) is np.ndarray else array.ravel()
        return zip(np.ndindex(array.shape), values, strict=True)

    is_array = len(args) == 1 and type(args[0]) in (np.ndarray, Tensor)
    return partial(pairs, *args) if is_array else None


@version_of(reversed, table=PREPARERS)
def _reversed(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    is_array = len(args) == 1 and type(args[0]) is np.ndarray and args[0].ndim
    return partial(iter, iterated(args[0][::-1])) if is_array else None
