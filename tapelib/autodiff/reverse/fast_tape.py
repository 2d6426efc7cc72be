"""Dispatch and recording in one piece, for a tape that is alone in the chain.

Nothing here is needed to understand tapelib. For an op with one operand or two, these methods do
what `dispatch` and `Tape.record` do, but without loops and helper calls, which take
longer than NumPy does for a small array. A property test holds them to the same results.

A key whose watchers are `self.alone` is tracked by this tape and by nobody else, and its
value is not large. For any other key, the op goes the general way. So it does for an opaque value
or index, which with no interceptor in the chain is one on a device.
"""

from typing import Any
from weakref import ref

import numpy as np

from tapelib.autodiff.tape import Tape
from tapelib.core.chain import current
from tapelib.core.devices import IN_USE
from tapelib.core.dispatch import dispatch, unpack
from tapelib.core.keys import BORROWED, Key, new_id
from tapelib.core.op import Op, Params
from tapelib.core.opaque import Opaque, OpenIndex
from tapelib.core.snapshots import snapshot
from tapelib.core.tensor import Tensor

_new = object.__new__


class _BlankKey(Key):
    """Calling this class is the quickest way to get a key whose fields are yet to be set."""

    __slots__ = ()
    __init__ = object.__init__


class FastTape(Tape):
    keeps_factors = True

    def unary(self, op: Op, x: Any, params: Params) -> Tensor:
        if type(x) is Tensor and x._view is None:
            a, x_key = x._value, x._key
        else:
            a, x_key = unpack(x)
        if (
            x_key is None
            or x_key.watchers is not self.alone
            or not self.recording
            or (IN_USE and (isinstance(a, Opaque) or OpenIndex in map(type, params)))
        ):
            return dispatch(current(), op, (x_key,), (a,), params)

        steps, keeps_out, keeps_x = op.quick_plans[0]
        out = _new(Tensor)
        if params:
            value = out._value = op.small_kernel(a, *params)
            saved = (value if keeps_out else None, *params, a if keeps_x else None)
        else:
            value = out._value = op.small_kernel(a)
            saved = (value if keeps_out else None, a if keeps_x else None)
        out._view = None
        key = out._key = _BlankKey()
        key.watchers = self.alone
        key.is_number = False
        key.id = op_id = new_id()
        key.shape = shape = value.shape
        key.dtype = dtype = value.dtype
        self.notes[ref(key, self.drop_note)] = (op, steps, (x_key,), saved, op_id, shape, dtype)
        return out

    def binary(self, op: Op, x: Any, y: Any) -> Tensor:
        a: Any
        b: Any
        kernel = op.small_kernel
        if type(x) is float:
            a, x_key = x, None
        elif type(x) is Tensor and x._view is None:
            a, x_key = x._value, x._key
        elif type(x) is complex:
            return super().binary(op, x, y)
        else:
            a, x_key = unpack(x)
            # A small view such as x[:, None] may be about to be broadcast to any size.
            if type(a) is np.ndarray and a.ndim > 1:
                kernel = op.kernel
        if type(y) is Tensor and y._view is None:
            b, y_key = y._value, y._key
        elif type(y) is float:
            b, y_key = y, None
        else:
            b, y_key = unpack(y)

        alone = self.alone
        if y_key is None or y_key is BORROWED:
            choice = 0 if x_key is not None and x_key.watchers is alone else None
        elif y_key.watchers is not alone:
            choice = None
        elif x_key is None or x_key is BORROWED:
            choice = 1
        else:
            choice = 2 if x_key.watchers is alone else None
        if (
            choice is None
            or not self.recording
            or (IN_USE and (isinstance(a, Opaque) or isinstance(b, Opaque)))
        ):
            return dispatch(current(), op, (x_key, y_key), (a, b), ())

        out = _new(Tensor)
        value = out._value = kernel(a, b)
        out._view = None
        key = out._key = _BlankKey()
        key.watchers = alone
        key.is_number = False
        key.id = op_id = new_id()
        key.shape = shape = value.shape
        key.dtype = dtype = value.dtype
        steps, keeps_out, keeps_x, keeps_y = op.quick_plans[choice]
        if keeps_x or keeps_y or keeps_out:
            saved = (
                value if keeps_out else None,
                (snapshot(a) if x_key is BORROWED else a) if keeps_x else None,
                (snapshot(b) if y_key is BORROWED else b) if keeps_y else None,
            )
        else:
            saved = (None, None, None)
        keys = (x_key, y_key)
        self.notes[ref(key, self.drop_note)] = (op, steps, keys, saved, op_id, shape, dtype)
        return out
