"""The backward walk: from the cotangents of the targets to those of the sources.

Entries are visited newest first. An entry is newer than the ones that made its inputs, so by its
turn every consumer of its output has added its share, and it runs exactly once.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.tape import Entry, output_ids
from tapelib.core.conversions import report_cut
from tapelib.core.keys import BORROWED, Key, Keys, SiblingKey
from tapelib.core.op import OUT, Array, Op, Saved
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.fitting import fit_cotangent
from tapelib.ops.arrays.indexing import Patch, add_patch
from tapelib.ops.arrays.precision import LONGEST_SUM, is_long, widened
from tapelib.ops.linalg.matmul import OUTERS_AT_ONCE, Outer, sum_of_outers


class Walk:
    def __init__(
        self, sources: Sequence[Key | None], default_zeros: bool, observed: bool = False
    ) -> None:
        self.sources = sources
        self.source_ids = {key.id for key in sources if key is not None}
        self.default_zeros = default_zeros
        # If somebody is recording, rules must run on tensors, and that somebody gets the next
        # derivative. Otherwise they run on raw arrays, at NumPy's own speed.
        self.observed = observed
        # By tensor id: the sum of the shares so far, and whether only the walk holds that array.
        self.cotangents: dict[int, Array] = {}
        self.owned: set[int] = set()
        self.outers: dict[int, tuple[Key, list[Outer]]] = {}
        self.finished: dict[int, Array] = {}
        # For float16 and float32: how many shares have been added, and the sums that grew long.
        self.share_counts: dict[int, int] = {}
        self.narrow_dtypes: dict[int, np.dtype[Any]] = {}
        # The ids whose cotangents cannot just be popped: sources, widened sums, those with outers.
        self.special = set(self.source_ids)
        # An entry cannot hold its output's key, so its consumers leave it here, when observed.
        self.met: dict[int, Key] = {}

    def gradients(
        self, entries: list[Entry], seeds: Iterable[tuple[Key, Tensor]]
    ) -> list[Tensor | None]:
        # A slope that is infinite where the cotangent is zero is no cause for a warning.
        with np.errstate(all="ignore"):
            return self.from_seeds(entries, seeds)

    def from_seeds(
        self, entries: list[Entry], seeds: Iterable[tuple[Key, Tensor]]
    ) -> list[Tensor | None]:
        for key, seed in seeds:
            self.add(seed if self.observed else seed._value, key)
            self.met[key.id] = key
        self.run(entries)
        return list(map(self._result, self.sources))

    def run(self, entries: list[Entry]) -> None:
        # Popping lets each saved array go as soon as it has served.
        while entries:
            self.step(entries.pop())

    def step(self, entry: Entry) -> None:
        """Pass the cotangent of one op's output on to its inputs."""
        keys: Any
        op, steps, keys, saved, out_id, _, _ = entry
        g = self._take_several(entry) if op.several_outputs else self._take(out_id)
        if g is None:
            return
        if self.observed:
            saved = self._as_tensors(op, keys, saved, output_ids(entry))
        if op.common is not None:
            g = op.common(g, saved, steps) if op.selective else op.common(g, saved)
            if op.custom:
                for position, _ in steps:
                    if g[position] is None:
                        report_cut(keys[position], "a custom rule", op.name)
        if op.hands_down is not None and out_id not in self.owned:
            g = shapes.copy(g, "C")
        for position, pull in steps:
            key = keys[position]
            # A write's rule reuses the buffer, so one serves all the versions of an array.
            if position == op.hands_down and key.id not in self.cotangents:
                self.owned.add(key.id)
            self.add(g if pull is None else pull(g, saved, key), key)

    def add(self, share: Any, key: Key) -> None:
        """Add one share to a tensor's cotangent."""
        if type(share) is Patch:
            if key.dtype in LONGEST_SUM and key.id in self.cotangents:
                # Widening takes a pass over the array, which the patches have to outweigh.
                self.count_share(key.id, at_least=self.cotangents[key.id].size // 1024)
            earlier = self.cotangents.get(key.id)
            self.cotangents[key.id] = add_patch(share, earlier, key.id in self.owned, key)
            self.owned.add(key.id)
        elif type(share) is Outer:
            self._defer(share, key)
        elif share is not None:
            if share.shape != key.shape or share.dtype is not key.dtype:
                share = fit_cotangent(share, key)
            if self.observed and not isinstance(share, Tensor):
                share = wrap(share)
            if key.id in self.cotangents:
                self.accumulate(share, key.id)
            else:
                self.cotangents[key.id] = share

    def accumulate(self, share: Array, tensor_id: int) -> None:
        if share.dtype in LONGEST_SUM:
            self.count_share(tensor_id)
        if self.observed:
            # The sum is new, but not owned: its tangent may be that of one of its terms.
            self.cotangents[tensor_id] = self.cotangents[tensor_id] + share
            self.owned.discard(tensor_id)
        elif tensor_id in self.owned:
            self.cotangents[tensor_id] += share
        else:
            self.cotangents[tensor_id] = self.cotangents[tensor_id] + share
            self.owned.add(tensor_id)

    def count_share(self, tensor_id: int, at_least: int = 0) -> None:
        """Widen a cotangent that is about to get one share too many, until it is complete."""
        count = self.share_counts[tensor_id] = self.share_counts.get(tensor_id, 1) + 1
        total = self.cotangents[tensor_id]
        if count >= at_least and is_long(count, total.dtype):
            self.cotangents[tensor_id], self.narrow_dtypes[tensor_id] = widened(total), total.dtype
            self.special.add(tensor_id)

    def _defer(self, share: Outer, key: Key) -> None:
        if key.id not in self.outers:
            self.outers[key.id] = (key, [])
            self.special.add(key.id)
        waiting = self.outers[key.id][1]
        waiting.append(share)
        if len(waiting) == OUTERS_AT_ONCE:
            self._add_outers(key.id)

    def _add_outers(self, tensor_id: int) -> None:
        key, waiting = self.outers.pop(tensor_id)
        self.add(sum_of_outers(waiting), key)

    def _take(self, tensor_id: int) -> Array | None:
        """A tensor's complete cotangent. That of a source is kept, and so is no longer owned."""
        if tensor_id in self.outers:
            self._add_outers(tensor_id)
        g = self.cotangents.pop(tensor_id, None)
        if tensor_id in self.narrow_dtypes:
            g = shapes.cast(g, self.narrow_dtypes.pop(tensor_id))
        if tensor_id in self.source_ids:
            self.owned.discard(tensor_id)
            return self.finished.setdefault(tensor_id, g)
        return g

    def _take_several(self, entry: Entry) -> tuple[Array, ...] | None:
        op, _, _, _, ids, out_shapes, dtypes = entry
        gs = list(map(self._take, ids))
        if all(g is None for g in gs):
            return None
        if op.selective or (op.custom and not self.default_zeros):
            return tuple(gs)
        return tuple(
            np.zeros(shape, dtype)[()] if g is None else g
            for g, shape, dtype in zip(gs, out_shapes, dtypes, strict=True)
        )

    def _as_tensors(self, op: Op, keys: Keys, saved: Saved, ids: tuple[int, ...]) -> Saved:
        """`saved`, with each array under the key by which the other recorders know it."""
        out_keys = [self.met.pop(tensor_id, None) for tensor_id in ids]
        self.met.update((key.id, key) for key in keys if key is not None)
        if op.several_outputs and saved[OUT] is not None:
            out_keys = siblings(out_keys)
        return keyed(op, keys, saved, out_keys)

    def _result(self, key: Key | None) -> Tensor | None:
        g = None if key is None else self._take(key.id)
        if g is None:
            return None
        # The gradients of x + y are one object. Under one key, watching either would watch both.
        return shapes.identity(g) if isinstance(g, Tensor) else wrap(g)


def siblings(some: Sequence[Key | None]) -> list[Key | None]:
    """The keys of all the outputs of an op, given one or more."""
    family = next(key.family for key in some if isinstance(key, SiblingKey))
    return [SiblingKey(family, position) for position in range(len(family))]


def keyed(op: Op, keys: Keys, saved: Saved, out_keys: Keys) -> Saved:
    """`saved`, with its arrays as tensors that have these keys."""
    items = list(saved)
    if (out := items[OUT]) is not None:
        items[OUT] = tuple(map(wrap, out, out_keys)) if op.several_outputs else wrap(out, *out_keys)
    for place, key in zip(range(1 + op.param_count, len(items)), keys, strict=False):
        value = items[place]
        if value is not None and type(value) not in PYTHON_SCALARS:
            items[place] = wrap(value, None if key is BORROWED else key)
    return tuple(items)


def unkeyed(op: Op, saved: Saved) -> Saved:
    """`saved`, with its arrays as tensors that no recorder knows."""
    outs = len(saved[OUT]) if op.several_outputs and saved[OUT] is not None else 1
    return keyed(op, [None] * len(saved), saved, [None] * outs)
