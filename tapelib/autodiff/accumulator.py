"""The accumulator: forward mode, which computes each output's tangent as the op runs.

Nothing is written down. There is one dictionary, from the key of each live value to its tangent.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.tape import Tape
from tapelib.core.chain import Chain, Recorder, current
from tapelib.core.dispatch import pack
from tapelib.core.keys import Key, Keys
from tapelib.core.op import Array, Op, Params, Saved, Values
from tapelib.core.operands import is_inexact
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.fitting import fitted

IDLE, BUSY = "idle", "busy"


class Accumulator(Recorder):
    def __init__(self) -> None:
        super().__init__()
        # Its notes are tangents: a Tensor if some other recorder may know it, else a raw array.
        self.tangents = self.notes
        # A stack of IDLE, BUSY while a custom forward rule runs, and the temporary tape while a
        # forward rule is derived from a backward one.
        self.states: list[Tape | str] = [IDLE]

    def watch(self, key: Key, tangent: Tensor) -> None:
        if not is_inexact(key):
            return
        earlier = self.tangent(key)
        if earlier is not None:
            tangent = self.outer_chain().run(np.add, earlier, tangent)
        self.enrol(key)
        self.store(key, tangent if tangent._key is not None else tangent._value)

    def store(self, key: Key, tangent: Array) -> None:
        self.file(key, tangent)

    def outer_chain(self) -> Chain:
        chain = current()
        return next((outer for recorder, outer in chain.recorders if recorder is self), chain)

    def tangent(self, key: Key | None) -> Tensor | None:
        """A value's tangent, as a tensor that the caller is free to write to."""
        tangent = self.note_on(key)
        if isinstance(tangent, Tensor):
            return wrap(tangent._value, tangent._key)
        return None if tangent is None else wrap(tangent)

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        tangents = list(map(self.note_on, keys))
        if all(tangent is None for tangent in tangents):
            return
        # Only the outer recorders see the tangent arithmetic. This one would recurse for ever,
        # and to an inner one it is part of the op, not something that the user computed.
        arguments = (*params, *map(pack, values, keys))
        # A slope that is infinite where the tangent is zero is no cause for a warning.
        with np.errstate(all="ignore"):
            outer.run(self._push_forward, op, keys, tangents, arguments, out)

    def _push_forward(
        self, op: Op, keys: Keys, tangents: list[Array], arguments: tuple[Any, ...], out: Any
    ) -> None:
        """Run the op's forward rule on tensors, so that outer recorders get a higher derivative."""
        tangents = [t if t is None or isinstance(t, Tensor) else wrap(t) for t in tangents]
        if op.several_outputs:
            outs = self.adopt_all(out)
            saved = (tuple(wrap(tensor._value, tensor._key) for tensor in out), *arguments)
        else:
            outs = [self.adopt(out)]
            saved = (wrap(out._value, out._key), *arguments)
        results = self.tangents_of(op, keys, tangents, saved, outs)
        for key, tangent in zip(outs, results, strict=True):
            if isinstance(tangent, Tensor):
                if tangent._key is None:
                    tangent = tangent._value
                elif op.custom or any(tangent is given for given in tangents):
                    # The tangent of x + 1 is that of x. Watching one must not watch the other.
                    tangent = shapes.identity(tangent)
            if tangent is not None:
                self.store(key, tangent)

    def tangents_of(
        self, op: Op, keys: Keys, tangents: Sequence[Array], saved: Saved, outs: list[Key]
    ) -> Sequence[Array | None]:
        """For each output its tangent, or None. `keys` are for `LimitAccumulator`."""
        if not op.several_outputs:
            return fitted([op.jvp(tangents, saved, outs[0])], outs)
        return fitted(self._several_tangents(op, tangents, saved, outs), outs)

    def _several_tangents(
        self, op: Any, tangents: Sequence[Array], saved: Saved, outs: list[Key]
    ) -> Any:
        if not hasattr(op, "jvp_from_backward"):
            return op.jvp(tangents, saved, outs)
        depth = len(self.states)
        try:
            if op.forward is not None:
                self.states.append(BUSY)
                return op.jvp(tangents, saved, outs)
            tape = Tape()
            self.states.append(tape)
            return op.jvp_from_backward(tape, tangents, saved, outs)
        finally:
            del self.states[depth:]
