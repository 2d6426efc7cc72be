"""The recorders under which a checkpointed scan runs its steps.

Each is usually alone in its chain, and takes short cuts as `FastTape` does: every step
runs several times, so an op must cost less here than it does on a tape.
"""

from typing import Any

from tapelib.autodiff.custom.fingerprints import FingerprintingTape
from tapelib.autodiff.custom.recompute import FirstRun, Replaying
from tapelib.autodiff.tape import WATCHED, Entry
from tapelib.core.chain import Chain, Recorder, current
from tapelib.core.devices import IN_USE
from tapelib.core.dispatch import dispatch, unpack
from tapelib.core.keys import BORROWED, Key, Keys
from tapelib.core.op import Op, Params, Values
from tapelib.core.tensor import Tensor, wrap

_new = object.__new__


class FirstPass(FirstRun):
    """Finds the loop's inputs."""

    short_cuts = False

    def unary(self, op: Op, x: Any, params: Params) -> Tensor:
        a, key = (x._value, x._key) if type(x) is Tensor and x._view is None else unpack(x)
        is_known = key and (key.watchers is self.alone or key.id in self.inputs)
        if is_known and self.short_cuts and not IN_USE:
            out = self._tracked(op.small_kernel(a, *params))
            self.set_print(out._key, self.print_of_op(op, (key,), (a,), params, out._key))
            return out
        return dispatch(current(), op, (key,), (a,), params)

    def binary(self, op: Op, x: Any, y: Any) -> Tensor:
        if type(x) is complex or not self.short_cuts or IN_USE:
            return super().binary(op, x, y)
        a, x_key = (x._value, x._key) if type(x) is Tensor and x._view is None else unpack(x)
        b, y_key = (y._value, y._key) if type(y) is Tensor and y._view is None else unpack(y)
        tracked = False
        for key in (x_key, y_key):
            if key is not None and key is not BORROWED:
                if key.watchers is not self.alone and key.id not in self.inputs:
                    return dispatch(current(), op, (x_key, y_key), (a, b), ())
                tracked = True
        if not tracked:
            return wrap(op.small_kernel(a, b))
        out = self._tracked(op.small_kernel(a, b))
        self.set_print(out._key, hash((op.name, self.print_of(a, x_key), self.print_of(b, y_key))))
        return out

    def _tracked(self, value: Any) -> Any:
        out = _new(Tensor)
        out._value, out._view = value, None
        key = out._key = Key(value.shape, value.dtype, self.alone)
        self.file(key, True)
        return out


class Advance(Replaying):
    """For the steps that only lead from one state to another. It never records."""

    short_cuts = False

    def unary(self, op: Op, x: Any, params: Params) -> Tensor:
        if IN_USE:
            return super().unary(op, x, params)
        out = _new(Tensor)
        a = x._value if type(x) is Tensor and x._view is None else unpack(x)[0]
        out._value = op.kernel(a, *params) if params else op.kernel(a)
        out._key = out._view = None
        return out

    def binary(self, op: Op, x: Any, y: Any) -> Tensor:
        if type(x) is complex or not self.short_cuts or IN_USE:
            return super().binary(op, x, y)
        if type(x) is not float:
            x = x._value if type(x) is Tensor and x._view is None else unpack(x)[0]
        if type(y) is not float:
            y = y._value if type(y) is Tensor and y._view is None else unpack(y)[0]
        out = _new(Tensor)
        out._value = op.small_kernel(x, y)
        out._key = out._view = None
        return out


class StepTape(Replaying, FingerprintingTape):
    """Records one step after another, and is emptied after each."""

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        for key in keys:
            self.refuse_escaped(key)
        super().record(outer, op, keys, values, params, out)

    def take_step(self, inputs: list[Key]) -> list[Entry]:
        """The entries so far. Only the loop's inputs stay tracked, and keep their short cuts."""
        entries = self.entries()
        Recorder.clear(self)
        for key in inputs:
            self.file(key, WATCHED)
        return entries
