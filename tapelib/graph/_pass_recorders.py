"""The recorders under which a checkpointed scan runs its steps.

Each is usually alone in its chain, and takes short cuts as those of `fast_paths` do: every step
runs several times, so an op must cost less here than it does on a tape.
"""

from typing import Any

from tapelib.autodiff.fast_paths import FastTape
from tapelib.autodiff.recompute import FirstRun, Replaying
from tapelib.core.chain import Chain, current
from tapelib.core.dispatch import dispatch, unpack
from tapelib.core.keys import BORROWED, Key, Keys
from tapelib.core.op import Op, Params, Values
from tapelib.core.tensor import Tensor, wrap


class FirstPass(FirstRun):
    """Finds the loop's inputs. Its short cuts leave Python numbers out of the digest."""

    thorough = True

    def unary(self, op: Op, x: Any, params: Params) -> Tensor:
        a, key = unpack(x)
        if self.thorough or key is None or not self._has_met(key):
            return dispatch(current(), op, (key,), (a,), params)
        return self._tracked(op.kernel(a, *params))

    def binary(self, op: Op, x: Any, y: Any) -> Tensor:
        if self.thorough or type(x) is complex:
            return super().binary(op, x, y)
        (a, x_key), (b, y_key) = unpack(x), unpack(y)
        tracked = False
        for key in (x_key, y_key):
            if key is not None and key is not BORROWED:
                if not self._has_met(key):
                    return dispatch(current(), op, (x_key, y_key), (a, b), ())
                tracked = True
        return self._tracked(op.kernel(a, b)) if tracked else wrap(op.kernel(a, b))

    def _has_met(self, key: Key) -> bool:
        return key.watchers is self.alone or key.id in self.inputs

    def _tracked(self, value: Any) -> Tensor:
        key = Key(value.shape, value.dtype, self.alone)
        self.accounted_for.add(key.id)
        return wrap(value, key)


class Advance(Replaying):
    """For the steps that only lead from one state to another. It never records."""

    def unary(self, op: Op, x: Any, params: Params) -> Tensor:
        return wrap(op.kernel(unpack(x)[0], *params))

    def binary(self, op: Op, x: Any, y: Any) -> Tensor:
        if type(x) is complex:
            return super().binary(op, x, y)
        a = x if type(x) is float else unpack(x)[0]
        b = y._value if type(y) is Tensor and y._view is None else unpack(y)[0]
        return wrap(op.kernel(a, b))


class StepTape(Replaying, FastTape):
    """Records one step after another, and is emptied after each."""

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        for key in keys:
            self.refuse_escaped(key)
        super().record(outer, op, keys, values, params, out)

    def forget(self, tensor_id: int) -> None:
        self.tensor_tape.pop(tensor_id, None)
