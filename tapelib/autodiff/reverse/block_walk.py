"""Walking back over a run of elementwise ops on large arrays, one block of elements at a time.

The cotangents within the run then exist only as blocks, which stay in the cache, and the threads
share out the blocks. This is an optimisation only: the ordinary walk gives the same result.
"""

from collections.abc import Collection
from typing import Any

from tapelib.autodiff.tape import Entry
from tapelib.core.keys import Key, Shape
from tapelib.core.op import Array
from tapelib.ops.arrays.fitting import fit_dtype
from tapelib.ops.declaring.rules import Elementwise
from tapelib.ops.kernels import blocks


def pop_run(
    entries: list[Entry], cotangents: dict[int, Array], stops: Collection[int]
) -> list[Entry]:
    """Remove the newest entries for as long as they can go by blocks, and return them."""
    run: list[Entry] = []
    shape = entries[-1][5]
    while entries and len(run) < _LONGEST_RUN and _fits(entries[-1], shape, cotangents, stops):
        run.append(entries.pop())
    return run


# A run holds on to its saved arrays until its end, where the ordinary walk frees them one by one.
_LONGEST_RUN = 64


def _fits(entry: Entry, shape: Shape, cotangents: dict[int, Array], stops: Collection[int]) -> bool:
    keys: Any
    op, steps, keys, saved, out_id, out_shape, dtype = entry
    return (
        isinstance(op, Elementwise)
        and out_shape == shape
        and out_id not in stops
        and all(keys[i].shape == shape and keys[i].dtype is dtype for i, _ in steps)
        and all(blocks.can_split(array, shape) for array in (*saved, cotangents.get(out_id)))
    )


def shares_from(run: list[Entry], cotangents: dict[int, Array]) -> list[tuple[Array, Key]]:
    """Take the cotangents of the run's outputs, and return the shares of its inputs."""
    entering = {entry[4]: cotangents.pop(entry[4]) for entry in run if entry[4] in cotangents}
    inputs = {key.id: key for entry in run for key in entry[2] if key is not None}

    def walk(part: slice) -> dict[int, Array]:
        found = {tensor_id: blocks.split(g, part) for tensor_id, g in entering.items()}
        keys: Any
        for _, steps, keys, saved, out_id, _, _ in run:
            g = found.pop(out_id, None)
            if g is None:
                continue
            saved = tuple([blocks.split(array, part) for array in saved])
            for position, pull in steps:
                key = keys[position]
                share = g if pull is None else fit_dtype(pull(g, saved, key), key)
                found[key.id] = found[key.id] + share if key.id in found else share
        return found

    shares = blocks.by_blocks(walk, run[0][5])
    return [(share, inputs[tensor_id]) for tensor_id, share in shares.items()]
