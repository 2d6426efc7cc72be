"""The elementwise ops at the end of a function, whose Jacobian is diagonal.

One ordinary walk over them serves all rows, so the batched walk can start where they begin. This
is an optimisation only.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.limits.doubts import points_in
from tapelib.autodiff.reverse.backward import backward
from tapelib.autodiff.tape import Entry, output_ids
from tapelib.core.keys import Key
from tapelib.core.op import Array
from tapelib.core.tensor import wrap
from tapelib.ops.declaring.rules import Elementwise


def without_elementwise_end(
    entries: list[Entry], target: Key, sources: Sequence[Key | None]
) -> tuple[list[Entry], list[tuple[Key, Array]]]:
    """The other entries, and the values that the end starts from, each with its diagonal."""
    # A limit has to see all that follows its point.
    if points_in(entries, False):
        return entries, []
    # A value that something else needs the cotangent of cannot lie within the end.
    needed = {key.id for key in sources if key is not None}
    starts, end, rest, earlier = {target.id: target}, [], [], list(entries)
    keys: Any
    while earlier and not needed.issuperset(starts):
        op, steps, keys, _, out_id, _, _ = entry = earlier.pop()
        inputs = [keys[position] for position, _ in steps]
        if (
            type(op) is Elementwise
            and out_id in starts
            and out_id not in needed
            and all(key.shape == target.shape and key.dtype == target.dtype for key in inputs)
        ):
            del starts[out_id]
            starts.update((key.id, key) for key in inputs)
            end.append(entry)
        else:
            needed.update([key.id for key in inputs], output_ids(entry))
            rest.append(entry)
    ones = wrap(np.ones(target.shape, target.dtype))
    found: Any = backward(end[::-1], [(target, ones)], list(starts.values())) if end else [ones]
    diagonals = [(key, g._value) for key, g in zip(starts.values(), found, strict=True)]
    return earlier + rest[::-1], diagonals


def rows_of_diagonal(diagonal: Array, start: int, stop: int) -> Array:
    rows = np.zeros((stop - start, *diagonal.shape), diagonal.dtype)
    rows.reshape(-1)[start :: diagonal.size + 1][: stop - start] = diagonal.reshape(-1)[start:stop]
    return rows
