"""Walking back over a run of elementwise ops on large arrays, one block of elements at a time.

The cotangents within the run then exist only as blocks, which stay in the cache, and the threads
share out the blocks. This is an optimisation only: the ordinary walk gives the same result.
"""

import math
from collections.abc import Collection
from typing import Any

from tapelib.autodiff.tape import Entry, output_ids, tracked_inputs
from tapelib.core.keys import LARGE, Key, Shape
from tapelib.core.op import Array, Op
from tapelib.ops.arrays.fitting import fit_dtype
from tapelib.ops.declaring.rules import Elementwise
from tapelib.ops.kernels import blocks
from tapelib.ops.kernels.runs import Member, with_runs

# A run holds on to its saved arrays until its end, where the ordinary walk frees them one by one.
_LONGEST_RUN = 64


def by_blocks(entries: list[Entry], sources: Collection[int]) -> list[Entry]:
    """The entries, with one in place of each run. A source's cotangent is wanted whole."""
    members = (
        Member(entry, _inputs(entry), output_ids(entry), _shape(entry, sources), entry[0].custom)
        for entry in entries
    )
    return [
        _joined(run) if _shape(run[0], sources) else run[0]
        for run in with_runs(members, _LONGEST_RUN)
    ]


def _inputs(entry: Entry) -> dict[int, Key]:
    return {key.id: key for key in tracked_inputs(entry).values()}


def _shape(entry: Entry, sources: Collection[int]) -> Shape | None:
    op, _, _, saved, out_id, shape, dtype = entry
    fits = (
        isinstance(op, Elementwise)
        and math.prod(shape) >= LARGE
        and out_id not in sources
        and all(key.shape == shape and key.dtype is dtype for key in _inputs(entry).values())
        and all(blocks.can_split(array, shape) for array in saved)
    )
    return shape if fits else None


def _joined(run: list[Entry]) -> Entry:
    ids, shapes, dtypes = zip(*[entry[4:] for entry in run], strict=True)
    keys = {i: key for entry in run for i, key in _inputs(entry).items() if i not in ids}
    steps = tuple((n, lambda shares, _, key: shares.get(key.id)) for n in range(len(keys)))
    return _RUN, steps, list(keys.values()), tuple(run), ids, shapes, dtypes


def _shares(gs: tuple[Array, ...], run: tuple[Entry, ...], steps: Any) -> dict[int, Array]:
    """From the cotangents of a run's outputs, the shares of its inputs."""
    shape = run[0][5]
    entering = {
        entry[4]: g if blocks.can_split(g, shape) else g.copy("C")
        for entry, g in zip(run, gs, strict=True)
        if g is not None
    }

    def walk(part: slice) -> dict[int, Array]:
        found = {tensor_id: blocks.split(g, part) for tensor_id, g in entering.items()}
        keys: Any
        for _, steps, keys, saved, out_id, _, _ in reversed(run):
            g = found.pop(out_id, None)
            if g is None:
                continue
            saved = tuple([blocks.split(array, part) for array in saved])
            for position, pull in steps:
                key = keys[position]
                share = g if pull is None else fit_dtype(pull(g, saved, key), key)
                found[key.id] = found[key.id] + share if key.id in found else share
        return found

    return blocks.by_blocks(walk, shape)


_RUN = Op("run", _shares)
_RUN.several_outputs, _RUN.selective, _RUN.common = True, True, _shares
