"""For an accumulator that is alone in the chain, what `reverse.fast_tape` is for a tape."""

from typing import Any
from weakref import ref

from tapelib.autodiff.limits.forward import LimitAccumulator
from tapelib.core.chain import current
from tapelib.core.devices import IN_USE
from tapelib.core.dispatch import dispatch, unpack
from tapelib.core.keys import BORROWED, Key, Keys, SiblingKey, Watchers, lasting, new_id
from tapelib.core.op import Op, Params, Saved, Values
from tapelib.core.opaque import Opaque, OpenIndex
from tapelib.core.tensor import Tensor
from tapelib.ops.arrays.fitting import fit_tangent
from tapelib.ops.declaring.rules import Linear
from tapelib.plumbing.contexts import QUIET

_new = object.__new__
_GENERAL = object()
_AS_THEY_ARE = (None, None)


class _Dual(Key):
    """A key that holds its own tangent, which is quicker than a note under a weak reference.

    That tangent may outlive its accumulator, so it must be no larger than the objects around it.
    """

    __slots__ = ("owner", "tangent")
    owner: Watchers
    tangent: Any


_MOST_BYTES_OF_A_DUAL = 512


class FastAccumulator(LimitAccumulator):
    """With no recorder outside it, nobody sees the tangent arithmetic, and raw arrays will do."""

    def __init__(self, has_duals: bool = False) -> None:
        super().__init__()
        self._most_bytes_of_a_dual = _MOST_BYTES_OF_A_DUAL if has_duals else -1

    def note_on(self, key: Key | None) -> Any:
        if type(key) is SiblingKey:
            key = key.member
        if type(key) is _Dual and key.owner is self.alone:
            return key.tangent
        return None if key is None else self.tangents.get(ref(key))

    def tracks(self, key: Key) -> bool:
        return self.note_on(key) is not None

    def file(self, key: Key, note: Any) -> None:
        if type(key := lasting(key)) is _Dual and key.owner is self.alone:
            key.owner, key.tangent = (), None
        super().file(key, note)

    def unary(self, op: Any, x: Any, params: Params) -> Tensor:
        a, x_key = (x._value, x._key) if type(x) is Tensor and x._view is None else unpack(x)
        tangent = x_key and self._raw_tangent(x_key)
        if tangent is None or tangent is _GENERAL or (IN_USE and _is_placed(a, tangent, *params)):
            return dispatch(current(), op, (x_key,), (a,), params)
        value = op.small_kernel(a, *params)
        if op.is_steep and op.singularity(value, *params, a) is not None:
            return self._slowly(op, (x_key,), (a,), params, value)
        if type(op) is Linear:
            tangent = QUIET.copy().run(op.small_kernel, tangent, *params)
            return self._output(_AS_THEY_ARE, tangent, None, (value,))
        pushes = op.pushes[0], None
        return QUIET.copy().run(self._output, pushes, tangent, None, (value, *params, a))

    def binary(self, op: Any, x: Any, y: Any) -> Tensor:
        a: Any
        b: Any
        if type(x) is complex or type(op) is Linear:
            return super().binary(op, x, y)
        if type(x) is float:
            a, x_key, x_term = x, None, None
        else:
            a, x_key = (x._value, x._key) if type(x) is Tensor and x._view is None else unpack(x)
            x_term = x_key and self._raw_tangent(x_key)
        if type(y) is float:
            b, y_key, y_term = y, None, None
        else:
            b, y_key = (y._value, y._key) if type(y) is Tensor and y._view is None else unpack(y)
            y_term = y_key and self._raw_tangent(y_key)
        is_general = x_term is _GENERAL or y_term is _GENERAL or (x_term is None and y_term is None)
        if is_general or (IN_USE and _is_placed(a, b, x_term, y_term)):
            return dispatch(current(), op, (x_key, y_key), (a, b), ())
        value = op.small_kernel(a, b)
        if op.is_steep and op.singularity(value, a, b) is not None:
            return self._slowly(op, (x_key, y_key), (a, b), (), value)
        return QUIET.copy().run(self._output, op.pushes, x_term, y_term, (value, a, b))

    def _slowly(self, op: Op, keys: Keys, values: Values, params: Params, result: Any) -> Tensor:
        return dispatch(current(), op, keys, values, params, kernel=lambda *_: result)

    def _raw_tangent(self, key: Key) -> Any:
        if key.watchers is not self.alone or not self.recording:
            return None if key is BORROWED else _GENERAL
        if type(key) is _Dual and key.owner is self.alone:
            return key.tangent
        tangent = self.tangents.get(ref(key))
        return _GENERAL if type(tangent) is Tensor else tangent

    def _output(self, pushes: Any, x_term: Any, y_term: Any, saved: Saved) -> Tensor:
        """The op's result, with the sum of the pushed terms for its tangent."""
        out = _new(Tensor)
        value = out._value = saved[0]
        out._view = None
        is_small = value.nbytes <= self._most_bytes_of_a_dual
        key: Any = _new(_Dual if is_small else Key)
        out._key = key
        key.watchers = self.alone
        key.is_number = False
        key.id = new_id()
        key.shape = shape = value.shape
        key.dtype = dtype = value.dtype
        push_x, push_y = pushes
        tangent = x_term if x_term is None or push_x is None else push_x(x_term, saved, key)
        if y_term is not None:
            if push_y is not None:
                y_term = push_y(y_term, saved, key)
            tangent = y_term if tangent is None else tangent + y_term
        if tangent.shape != shape or tangent.dtype is not dtype:
            tangent = fit_tangent(tangent, key)
        if is_small:
            key.owner, key.tangent = self.alone, tangent
        else:
            self.tangents[ref(key, self.drop_note)] = tangent
        return out


def _is_placed(*arguments: Any) -> bool:
    return any(isinstance(x, (Opaque, OpenIndex)) for x in arguments)
