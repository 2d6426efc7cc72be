"""Forward mode with many tangents at once: the tangent rules run under a batcher of their own."""

from typing import Any

from tapelib.autodiff.batching.batcher import Batcher
from tapelib.autodiff.limits.forward import LimitAccumulator
from tapelib.core.chain import EMPTY, Chain, current
from tapelib.core.devices import IN_USE
from tapelib.core.keys import Key, Keys, new_id
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.arrays.fitting import fit_tangent
from tapelib.ops.declaring.batching import padded
from tapelib.ops.declaring.rules import Elementwise
from tapelib.plumbing.contexts import QUIET


class BatchedAccumulator(LimitAccumulator):
    """Its tangents go in and come out with one more axis in front, of length `size`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.use(Batcher(size))

    def use(self, batcher: Batcher) -> None:
        self.batcher = batcher
        self._outer, self._with_batcher = EMPTY, EMPTY.extended([batcher])

    def enter(self) -> None:
        self.batcher.entry_number = new_id()
        super().enter()

    def store(self, key: Key, tangent: Array) -> None:
        if not self.batcher.owns(tangent._value if isinstance(tangent, Tensor) else tangent):
            tangent = tangent if isinstance(tangent, Tensor) else wrap(tangent)
            # Now, while the outer recorders are there to see it. `tangent` only looks up.
            chain = current()
            outside = chain.beyond if chain.interceptor is self.batcher else chain
            assert outside is not None
            tangent = self.batcher.example(outside.run(self.batcher.whole, tangent))
        super().store(key, tangent)

    def watch(self, key: Key, tangent: Tensor) -> None:
        if (earlier := self.tangent(key)) is not None:
            tangent = self.outer_chain().run(earlier.__add__, tangent)
            self.file(key, None)
        super().watch(key, self.batcher.example(tangent))

    def tangent(self, key: Key | None) -> Tensor | None:
        tangent = super().tangent(key)
        # A custom forward rule, which is written for one tangent, gets one.
        if tangent is None or self.batcher in current().handlers:
            return tangent
        return wrap(tangent._value.data, tangent._value.key)

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        if not (outer.handlers or IN_USE) and self._is_plain(op, keys, values, out):
            self._on_raw(op, keys, values, out)
            return
        if outer is not self._outer:
            inside = self.batcher in outer.handlers
            self._outer, self._with_batcher = (
                outer,
                outer.extended([] if inside else [self.batcher]),
            )
        super().record(self._with_batcher, op, keys, values, params, out)

    def _is_plain(self, op: Any, keys: Keys, values: Values, out: Any) -> bool:
        return (
            type(op) is Elementwise
            and not (self.troubles is not None and any(map(self.trouble, keys)))
            and not (op.is_steep and op.singularity and op.singularity(out._value, *values))
        )

    def _on_raw(self, op: Op, keys: Keys, values: Values, out: Tensor) -> None:
        """A short cut for when nobody else is looking: a partial broadcasts over the tangents."""
        shape, tangents, found = out._value.shape, [], False
        for key in keys:
            tangent: Any = self.note_on(key)
            if tangent is not None:
                value = tangent._value if type(tangent) is Tensor else tangent
                tangent, found = padded(value.data, len(shape)), True
            tangents.append(tangent)
        if found:
            key = self.adopt(out)
            result = QUIET.copy().run(op.jvp, tangents, (out._value, *values), key)
            if result.shape[1:] != shape or result.dtype is not key.dtype:
                result = fit_tangent(result, Key((self.batcher.size, *shape), key.dtype))
            self.store(key, self.batcher.example(result))

    def exit(self) -> None:
        super().exit()
        # The chain holds the outer recorders, and they need not live as long as this one.
        self.use(self.batcher)
