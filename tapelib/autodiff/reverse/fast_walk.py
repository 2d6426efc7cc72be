"""The backward walk on raw arrays, with its most common steps written out for speed.

Nothing here is needed to understand tapelib, and a property test holds it to `Walk`'s results.
"""

import math
from typing import Any

from tapelib.autodiff.reverse.block_walk import by_blocks
from tapelib.autodiff.tape import Entry
from tapelib.autodiff.walk import Walk
from tapelib.core.keys import LARGE
from tapelib.ops.arrays.precision import LONGEST_SUM
from tapelib.ops.declaring.zero_wins import IN_HASTE


class FastWalk(Walk):
    def run(self, entries: list[Entry]) -> None:
        cotangents, special, add = self.cotangents, self.special, self.add
        in_haste = IN_HASTE.get()
        real, is_narrow, has_runs = None, False, False
        keys: Any
        while entries:
            op, steps, keys, saved, out_id, shape, dtype = entry = entries.pop()
            if out_id in special or not op.plain:
                self.step(entry)
                continue
            g = cotangents.pop(out_id, None)
            if g is None:
                continue

            if dtype is not real and in_haste and dtype.kind == "f":
                real, is_narrow = dtype, dtype in LONGEST_SUM
            shortcuts: Any = op.shortcuts if dtype is real else None
            for position, pull in steps:
                key = keys[position]
                if shortcuts is None or key.dtype is not dtype or key.shape != shape:
                    add(g if pull is None else pull(g, saved, key), key)
                    # The first large cotangent is that of a sum or a product, and comes by here.
                    if key.shape != shape and not has_runs and math.prod(key.shape) >= LARGE:
                        entries[:], has_runs = by_blocks(entries, self.source_ids), True
                    continue
                if pull is None:
                    share = g
                elif type(shortcut := shortcuts[position]) is int:
                    share = g * saved[shortcut]
                else:
                    share = shortcut(g, saved, key)
                tensor_id = key.id
                if tensor_id not in cotangents:
                    cotangents[tensor_id] = share
                elif is_narrow or len(shape) > 1 or shape > (1024,):
                    self.accumulate(share, tensor_id)
                else:
                    # For so few elements, adding in place would gain nothing.
                    cotangents[tensor_id] = cotangents[tensor_id] + share
