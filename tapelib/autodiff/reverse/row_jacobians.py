"""`batch_jacobian`: the derivative of each row of a target by that row of a source.

If no row depends on another, one seed can serve them all. Otherwise each needs its own.
"""

import itertools
import math
from typing import Any

import numpy as np

from tapelib.autodiff.reverse.jacobians import batched_backward, jacobians, rows_at_once
from tapelib.autodiff.reverse.row_paths import keeps_rows_apart
from tapelib.autodiff.tape import Entry
from tapelib.core.chain import Tracing, current
from tapelib.core.keys import Key
from tapelib.core.opaque import Opaque, is_hidden, revealed
from tapelib.core.operands import as_tensor
from tapelib.core.tensor import Tensor, wrap


def row_jacobians(entries: list[Entry], target: Key, source: Key | None) -> Tensor | None:
    def blocks(apart: bool) -> Tensor | None:
        return jacobians(entries, [target], [source], "together" if apart else "in turn")[0][0]

    if source is None or not all((*target.shape, *source.shape)) or source.shape[0] < 2:
        return blocks(True)
    if (apart := keeps_rows_apart(entries, target, source)) is not None:
        return blocks(apart)
    # A trial cannot see a term that is zero for now, though its derivative is not. The rules of a
    # whole function, though, are too common to give each of its rows a seed for that.
    if current().active_recorders() and not any(e[0].custom or e[0].selective for e in entries):
        return blocks(False)
    leaks = _leaks(entries, target, source)
    if leaks is None:
        return blocks(True)
    if current().tracer is not None:
        return Tracing.cond(leaks, lambda: blocks(False), lambda: blocks(True))
    value = as_tensor(leaks)._value
    while isinstance(value, Opaque) and value.owner is not None:
        value = value.data
    return blocks(not (is_hidden(value) or np.any(revealed(value))))


def _leaks(entries: list[Entry], target: Key, source: Key) -> Any:
    """Whether a seed in some rows reaches another row, or None if nothing reaches the source.

    Each row is seeded in half of the trials, and no two in the same half. So for any two rows there
    is a trial that seeds the first and not the second, and a dozen trials serve a thousand rows.
    """
    rows = source.shape[0]
    count = next(n for n in itertools.count(2) if math.comb(n, n // 2) >= rows)
    halves = list(itertools.islice(itertools.combinations(range(count), count // 2), rows))
    seeded = np.zeros((count, rows), bool)
    seeded[np.transpose(halves), np.arange(rows)] = True

    random = np.random.default_rng(0)
    weights: Any = random.uniform(1, 2, target.shape)
    if target.dtype.kind == "c":
        weights = weights + 1j * random.uniform(1, 2, target.shape)
    found, step = None, rows_at_once(entries, [target], [source])
    for trials in np.split(seeded, range(step, count, step)):
        seeds = (_spread(trials, target) * weights).astype(target.dtype)
        (reached,) = batched_backward(entries, [(target, wrap(seeds))], [source])
        if reached is not None:
            leaks = np.any((reached != 0) & ~_spread(trials, source))
            found = leaks if found is None else found | leaks
    return found


def _spread(flags: Any, like: Key) -> Any:
    return flags.reshape(*flags.shape, *[1] * (len(like.shape) - 1))
