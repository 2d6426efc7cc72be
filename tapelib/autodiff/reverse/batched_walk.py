"""The backward walk under a lone batcher, with its elementwise steps done on raw arrays.

Nothing here is needed to understand tapelib. A partial derivative broadcasts over the axis of the
examples by itself, so these steps need neither tensors nor batching rules.
"""

from typing import Any

from tapelib.autodiff.batching.batcher import Batched, Batcher
from tapelib.autodiff.tape import Entry
from tapelib.autodiff.walk import Walk, unkeyed
from tapelib.core.chain import current
from tapelib.core.keys import Key, Keys
from tapelib.core.op import Array, Op, Saved
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.arrays.fitting import fit_cotangent
from tapelib.ops.arrays.precision import LONGEST_SUM
from tapelib.ops.declaring.batching import padded
from tapelib.ops.declaring.rules import Elementwise, conjugate
from tapelib.ops.linalg.matmul import product


class BatchedWalk(Walk):
    def run(self, entries: list[Entry]) -> None:
        batcher = current().interceptor
        assert isinstance(batcher, Batcher)
        cotangents, special = self.cotangents, self.special
        keys: Any
        saved: Any
        while entries:
            op, steps, keys, saved, out_id, shape, _ = entry = entries.pop()
            g = None if type(op) is not Elementwise or out_id in special else cotangents.get(out_id)
            if g is None or not batcher.owns(g._value):
                self.step(entry)
                continue
            g = cotangents.pop(out_id)._value.data
            if Batched in map(type, saved):
                saved = [padded(x.data, len(shape)) if batcher.owns(x) else x for x in saved]
            for position, pull in steps:
                key = keys[position]
                share = g if pull is None else pull(g, saved, key)
                if key.shape != shape or share.dtype is not key.dtype:
                    ones = (1,) * (len(shape) - len(key.shape))
                    share = fit_cotangent(share, Key((batcher.size, *ones, *key.shape), key.dtype))
                    share = share.reshape(batcher.size, *key.shape)
                if key.id in cotangents:
                    self.accumulate(batcher.example(share), key.id)
                    continue
                cotangents[key.id] = batcher.example(share)
                if pull is not None and share.flags.c_contiguous:
                    self.owned.add(key.id)

    def accumulate(self, share: Array, tensor_id: int) -> None:
        total, part = self.cotangents[tensor_id]._value, share._value
        if not type(total) is type(part) is Batched or total.owner is not part.owner:
            super().accumulate(share, tensor_id)
            return
        if part.dtype in LONGEST_SUM:
            self.count_share(tensor_id)
            total = self.cotangents[tensor_id]._value
        if tensor_id in self.owned:
            total.data += part.data
        else:
            self.cotangents[tensor_id] = total.owner.example(total.data + part.data)
            self.owned.add(tensor_id)

    def _as_tensors(self, op: Op, keys: Keys, saved: Saved, ids: tuple[int, ...]) -> Saved:
        """Nobody is recording, so they need no keys."""
        return unkeyed(op, saved)

    def _add_outers(self, tensor_id: int) -> None:
        key, waiting = self.outers[tensor_id]
        left, right = (getattr(x, "_value", x) for x in (waiting[0].left, waiting[0].right))
        if len(waiting) > 1 or not (type(left) is type(right) is Batched):
            super()._add_outers(tensor_id)
        else:
            # As for each layer of a network whose gradient is wanted for each example.
            del self.outers[tensor_id]
            outers = product(left.data[:, :, None], conjugate(right.data)[:, None, :])
            self.add(left.owner.example(outers), key)

    def _result(self, key: Key | None) -> Tensor | None:
        g = None if key is None else self._take(key.id)
        return None if g is None else wrap(g._value)
