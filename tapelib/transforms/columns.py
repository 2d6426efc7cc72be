"""Forward mode for many directions at once, in as many calls of the function as memory allows."""

import math
from collections.abc import Callable
from typing import Any
from weakref import ref

from tapelib.autodiff.batching.batcher import Batcher
from tapelib.autodiff.custom.fingerprints import Fingerprinting
from tapelib.autodiff.forward.batched_accumulator import BatchedAccumulator
from tapelib.autodiff.reverse.jacobians import CHUNK_ELEMENTS, joined_chunks
from tapelib.core.chain import Chain
from tapelib.core.keys import Key, Keys
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.arrays.indexing import read_part
from tapelib.transforms.repeating import Calls

# directions(start, stop) gives those tangents, stacked, for each input that has any.
Directions = Callable[[int, int], list[tuple[Key, Array]]]


class _Narrowing(Fingerprinting, BatchedAccumulator):
    """Gives up its last tangents when they would take too much memory.

    How large the function's arrays are is only known as it runs.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size)
        # The elements that have a tangent, and those that have died since they were last counted.
        self.live = 0

    def store(self, key: Key, tangent: Array) -> None:
        super().store(key, tangent)
        self.live += math.prod(key.shape)

    def tracks(self, key: Key) -> bool:
        # Also what has no tangent in this chunk, so that each call goes the same way.
        return ref(key) in self.prints or super().tracks(key)

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        size = self.batcher.size
        # A rule's temporaries are about as large as the tangent that it gives.
        made = sum(y.size for y in out) + op.working_size if op.several_outputs else out.size
        may_be_full = size > 1 and size * (self.live + 3 * made) > CHUNK_ELEMENTS
        if may_be_full and any(key and self.tracks(key) for key in keys):
            self.live = sum(math.prod(tangent.shape) for tangent in list(self.tangents.values()))
            # With room to spare, so that the next count is some way off.
            needed = self.live + self.live // 8 + 3 * made
            if size * needed > CHUNK_ELEMENTS:
                outer.run(self._narrow, max(1, min(size // 2, CHUNK_ELEMENTS // needed)))
        super().record(outer, op, keys, values, params, out)

    def _narrow(self, size: int) -> None:
        wide = self.batcher
        self.use(Batcher(size))

        def narrowed(tangent: Array) -> Array:
            value = tangent._value if isinstance(tangent, Tensor) else tangent
            if not wide.owns(value):
                return tangent
            first = read_part(wrap(value.data, value.key), None, slice(size), True)
            return self.batcher.example(first, value.scalar)

        for reference, tangent in self.tangents.copy().items():
            if (key := reference()) is not None:
                self.file(key, narrowed(tangent))
        self.change_jets(narrowed)


def push_many(calls: Calls, count: int, directions: Directions) -> list[Tensor | None]:
    """The tangents of each output in `count` directions, stacked."""
    chunks, lengths, done = [], [], 0
    elements = sum(math.prod(key.shape) for key in calls.inputs.keys)
    size = max(1, CHUNK_ELEMENTS // max(1, 4 * elements))

    def watching() -> _Narrowing:
        accumulator = _Narrowing(min(size, count - done))
        for key, tangents in directions(done, done + accumulator.batcher.size):
            accumulator.watch(key, wrap(tangents))
        return accumulator

    while done < count:
        accumulator, outputs = calls.under(watching)
        size = accumulator.batcher.size
        chunks.append([accumulator.final_tangent(output._key) for output in outputs])
        lengths.append(size)
        done += size
    return [joined_chunks(parts, lengths) for parts in zip(*chunks, strict=True)]
