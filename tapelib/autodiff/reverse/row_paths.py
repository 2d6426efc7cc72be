"""Whether the ops on a tape keep the rows of an array apart, judged by their declarations.

A value keeps them apart if each of its elements depends on one row alone. Counting its elements in
C order, the row then changes after every so many: its *run*. For the array itself the run is the
size of a row, and a reshape leaves it as it is.
"""

import math
from typing import Any

from tapelib.autodiff.tape import Entry, listed, output_ids, tracked_inputs
from tapelib.core.keys import Key, Shape
from tapelib.ops.declaring.batching import along_axis, broadcasting_rule, solving, stacking

# In place of a run: an op has mixed the rows, or its declaration does not say whether it does.
MIXED, UNKNOWN = -1, 0


def keeps_rows_apart(entries: list[Entry], target: Key, source: Key) -> bool | None:
    """Whether row i of the target depends on row i of the source alone. None if that is unknown."""
    rows = source.shape[0]
    runs = {source.id: math.prod(source.shape[1:])}
    for entry in entries:
        inputs = tracked_inputs(entry).items()
        given = [(i, key, runs[key.id]) for i, key in inputs if key.id in runs]
        for out_id, shape in zip(output_ids(entry), listed(entry[0], entry[5]), strict=True):
            found = {_run_after(entry, i, key.shape, run, shape, rows) for i, key, run in given}
            if found:
                runs[out_id] = min(found) if len(found) == 1 else min(*found, UNKNOWN)
    run = runs.get(target.id)
    return None if run == UNKNOWN else run in (None, math.prod(target.shape[1:]))


def _run_after(entry: Entry, position: int, shape: Shape, run: int, out: Shape, rows: int) -> int:
    if run <= UNKNOWN or (entry[0].name == "reshape" and not entry[0].custom):
        return run
    for axis, length in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        if stride and run % stride == 0 and stride * length % (run * rows) == 0:
            place = _axis_after(entry, position, shape, axis, out)
            if place is None:
                break
            if place == MIXED:
                return MIXED
            if place < len(out) and out[place] == length:
                return run // stride * math.prod(out[place + 1 :])
    return UNKNOWN


def _axis_after(entry: Entry, position: int, shape: Shape, axis: int, out: Shape) -> int | None:
    """The axis of the output that this axis of an operand becomes, if its elements keep apart."""
    op, rank = entry[0], len(shape)
    rule: Any = op.batch
    params = entry[3][1 : 1 + op.param_count]
    aligned = axis + len(out) - rank
    if op.custom:
        return None
    if op.reach in ("read", "write", "add"):
        window, index, _ = params
        # A write's operands are the value and the array.
        is_value = op.reach != "read" and position == 0
        return None if window or axis else _indexed(index, shape, out, is_value)
    if rule is broadcasting_rule or op.name == "broadcast_to":
        return aligned
    if op.name == "transpose":
        return [place % rank for place in params[0]].index(axis)
    if op.reach == "matmul":
        return _multiplied(entry, position, rank, axis, len(out))
    if isinstance(rule, along_axis):
        given = params[rule.place]
        axes = [place % rank for place in (given if type(given) is tuple else (given,))]
        if len(out) > rank:
            return axis + (axis >= given % len(out)) if op.name == "stack" else None
        if axis in axes:
            # Moving elements along the axis may leave some in their rows.
            return MIXED if op.reach in (None, "scan") else None
        if op.reach in ("gather", "scatter") and len(out) < rank:
            return None
        return axis - sum(place < axis for place in axes) * (len(out) < rank)
    if rule is solving or isinstance(rule, stacking):
        cores = rule.core_ranks if isinstance(rule, stacking) else (2, 2)
        spare = rank - cores[position]
        if axis >= spare or len(cores) == 1:
            return axis if axis < spare else None
        return aligned if rule is solving and len(out) >= rank > 2 else None
    return None


def _multiplied(entry: Entry, position: int, rank: int, axis: int, out_rank: int) -> int | None:
    # The rule for each factor keeps the other.
    other = entry[3][-1 - position]
    if other is None:
        return None
    if axis == (rank - 1 if position == 0 else max(rank - 2, 0)):
        return MIXED
    return axis if len(other.shape) == 1 else axis + out_rank - rank


def _indexed(index: Any, shape: Shape, out: Shape, is_value: bool) -> int | None:
    """For the first axis, and only if the index takes it whole."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
        # Arrays that stand side by side leave their axes in that place; others put them first.
        places = [i for i, p in enumerate(parts) if type(p) is int or hasattr(p, "dtype")]
        is_kept = places[-1] - places[0] < len(places) and type(parts[0]) is slice
        return 0 if is_kept and parts[0] == slice(None) and not is_value else None
    rank, numbers = len(out if is_value else shape), sum(type(part) is int for part in parts)
    taken = numbers + sum(type(part) is slice for part in parts)
    if parts and parts[0] != slice(None) and not (parts[0] is ... and taken < rank):
        return None
    # A value that is written is broadcast to the part, from the last axis on.
    return None if is_value and len(shape) != rank - numbers + parts.count(None) else 0
