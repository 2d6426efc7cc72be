"""The backward walk: from the cotangents of the targets to those of the sources.

Entries are visited newest first. An entry is newer than the ones that made its inputs, so by its
turn every consumer of its output has added its share, and it runs exactly once.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.tape import Entry, output_ids
from tapelib.core.chain import current
from tapelib.core.keys import BORROWED, Key, Keys, SiblingKey
from tapelib.core.op import OUT, Array, Op, Saved
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops import shapes
from tapelib.ops.fitting import fit_cotangent
from tapelib.ops.indexing import Patch, add_patch


def backward(
    entries: list[Entry],
    seeds: Iterable[tuple[Key, Tensor]],
    sources: Sequence[Key | None],
    default_zeros: bool = True,
) -> list[Tensor | None]:
    """Each source's cotangent, or None if nothing reaches it.

    `entries` is emptied on the way, so that each saved array is freed as soon as it has served.
    """
    walk = _Walk({key.id for key in sources if key is not None}, default_zeros)
    # A slope that is infinite where the cotangent is zero is no cause for a warning.
    with np.errstate(all="ignore"):
        for key, seed in seeds:
            walk.seed(key, seed)
        walk.run(entries)
    return [None if key is None else walk.result(key) for key in sources]


class _Walk:
    def __init__(self, source_ids: set[int], default_zeros: bool) -> None:
        self.source_ids = source_ids
        self.default_zeros = default_zeros
        # If somebody is recording, rules must run on tensors, and that somebody gets the next
        # derivative. Otherwise they run on raw arrays, at NumPy's own speed.
        self.observed = current().observed()
        # By tensor id: the sum of the shares so far, and whether only the walk holds that array.
        self.cotangents: dict[int, Array] = {}
        self.owned: set[int] = set()
        self.finished: dict[int, Array] = {}
        # An entry cannot hold its output's key, so its consumers leave it here, when observed.
        self.met: dict[int, Key] = {}

    def seed(self, key: Key, seed: Tensor) -> None:
        share = seed if self.observed else seed._value
        earlier = self.cotangents.get(key.id)
        self.cotangents[key.id] = share if earlier is None else earlier + share
        self.met[key.id] = key

    def run(self, entries: list[Entry]) -> None:
        cotangents, owned, observed = self.cotangents, self.owned, self.observed
        source_ids = self.source_ids
        keys: Any
        while entries:
            op, steps, keys, saved, out_id, _, _ = entry = entries.pop()
            if op.several_outputs:
                g = self._take_several(entry)
            else:
                g = cotangents.pop(out_id, None)
                if out_id in source_ids:
                    self.finished[out_id] = g
                    owned.discard(out_id)
            if g is None:
                continue
            if observed:
                saved = self._as_tensors(op, keys, saved, output_ids(entry))
            if op.common is not None:
                g = op.common(g, saved)
            elif op.hands_down is not None and out_id not in owned:
                g = shapes.copy(g, "C")

            for position, pull in steps:
                key = keys[position]
                share = g if pull is None else pull(g, saved, key)
                if share is None:
                    continue
                tensor_id = key.id
                earlier = cotangents.get(tensor_id)
                if type(share) is Patch:
                    cotangents[tensor_id] = add_patch(share, earlier, tensor_id in owned, key)
                    owned.add(tensor_id)
                    continue
                if share.shape != key.shape or share.dtype is not key.dtype:
                    share = fit_cotangent(share, key)
                if earlier is None:
                    cotangents[tensor_id] = share
                    if position == op.hands_down:
                        owned.add(tensor_id)
                elif observed:
                    # This sum is new, but its tangent may be that of one of its terms.
                    cotangents[tensor_id] = earlier + share
                    owned.discard(tensor_id)
                elif tensor_id in owned:
                    earlier += share
                else:
                    total = cotangents[tensor_id] = earlier + share
                    if type(total) is np.ndarray:
                        owned.add(tensor_id)

    def _take_several(self, entry: Entry) -> tuple[Array, ...] | None:
        op, _, _, _, ids, out_shapes, dtypes = entry
        gs = [self.cotangents.pop(tensor_id, None) for tensor_id in ids]
        if all(g is None for g in gs):
            return None
        self.finished.update(pair for pair in zip(ids, gs, strict=True) if pair[0] in self.source_ids)
        if op.custom and not self.default_zeros:
            return tuple(gs)
        return tuple(
            np.zeros(shape, dtype)[()] if g is None else g
            for g, shape, dtype in zip(gs, out_shapes, dtypes, strict=True)
        )

    def _as_tensors(self, op: Op, keys: Keys, saved: Saved, ids: tuple[int, ...]) -> Saved:
        """`saved`, with each array under the key by which the other recorders know it."""
        out_keys = [self.met.pop(tensor_id, None) for tensor_id in ids]
        self.met.update((key.id, key) for key in keys if key is not None)
        items = list(saved)
        if items and items[OUT] is not None:
            if op.several_outputs:
                family = next(key.family for key in out_keys if isinstance(key, SiblingKey))
                items[OUT] = tuple(
                    wrap(value, SiblingKey(family, position))
                    for position, value in enumerate(items[OUT])
                )
            else:
                items[OUT] = wrap(items[OUT], out_keys[0])
        for place, key in zip(range(1 + op.param_count, len(items)), keys, strict=False):
            value = items[place]
            if value is not None and type(value) not in PYTHON_SCALARS:
                items[place] = wrap(value, None if key is BORROWED else key)
        return tuple(items)

    def result(self, key: Key) -> Tensor | None:
        g = self.cotangents.get(key.id, self.finished.get(key.id))
        if g is None:
            return None
        # The gradients of x + y are one object. Under one key, watching either would watch both.
        return shapes.identity(g) if isinstance(g, Tensor) else wrap(g)
