"""Finding a NaN or an infinity in a value, or in the tangents that travel with it."""

from collections import deque
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapelib.autodiff.accumulator import Accumulator
from tapelib.core.keys import Key, lineage
from tapelib.core.opaque import contents
from tapelib.core.tensor import Tensor

# What a value is made of, and the key that leads to its tangents.
Pair = tuple[Any, Key | None]

# The values that can be looked at here and now. An interceptor's have only a shape and a dtype.
CONCRETE = (np.ndarray, np.generic, int, float, complex)


class Flaw(NamedTuple):
    """The first entry of an array that is not finite."""

    number: Any
    position: tuple[int, ...]
    shape: tuple[int, ...]
    total: int
    # 0 in the array itself, 1 in its tangent, 2 in the tangent of that.
    order: int = 0

    def place(self) -> str:
        if not self.shape:
            return ""
        return f" at {list(self.position)} ({self.total} of {np.prod(self.shape)} entries)"


def flaw_in(value: Any) -> Flaw | None:
    value = contents(value)
    if not isinstance(value, CONCRETE):
        return None
    array: NDArray[Any] = np.asarray(value)
    if array.dtype.kind not in "fc" or (finite := np.isfinite(array)).all():
        return None
    index = tuple(map(int, np.unravel_index(finite.argmin(), array.shape)))
    return Flaw(array[index], index, array.shape, int(array.size - np.count_nonzero(finite)))


def pair_of(array: Any) -> Pair:
    """An array's value and key, without reading a variable or bringing a view up to date."""
    if not isinstance(array, Tensor):
        return array, None
    view = array._view
    if view is not None and view.version != view.storage.version:
        return None, None
    return array._value, array._key


def first_flaw(
    pair: Pair, data_of: Callable[[Any], Any] = contents, ignored: Collection[Any] = ()
) -> Flaw | None:
    """The flaw of lowest order. `data_of` gives the data to look at in place of a value."""
    pending = deque([(*pair, 0)])
    # A tensor can be its own tangent.
    seen = set()
    while pending:
        value, key, order = pending.popleft()
        if flaw := flaw_in(data_of(value)):
            return flaw._replace(order=order)
        for known in lineage(key):
            for watcher in known.watchers if known.id not in seen else ():
                recorder = watcher()
                if isinstance(recorder, Accumulator) and recorder not in ignored:
                    pending.append((*pair_of(recorder.note_on(known)), order + 1))
            seen.add(known.id)
    return None
