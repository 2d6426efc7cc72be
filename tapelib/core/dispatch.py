"""Running an op: unpack its operands, get the result, and show it to the recorders."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.core.chain import Chain, check_confinement, current
from tapelib.core.keys import BORROWED, Key, Keys
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.operands import NUMERIC, SCALARS, as_operand
from tapelib.core.tensor import Tensor, wrap

_new = object.__new__


def apply(op: Op, *args: Any) -> Any:
    """Run `op` on its operands and params. With no Tensor among them, that is just the kernel."""
    count = len(args) - op.param_count
    operands = args[:count]
    for operand in operands:
        if isinstance(operand, Tensor):
            values, keys = zip(*map(unpack, operands), strict=True)
            return dispatch(current(), op, keys, values, args[count:])
    return op.kernel(*args)


def unpack(operand: Any) -> tuple[Array, Key | None]:
    """An operand's present value, and its key if it has one."""
    if isinstance(operand, Tensor):
        tensor = operand._read()
        return tensor._value, tensor._key
    kind = type(operand)
    if kind in SCALARS:
        return operand, None
    if kind is np.ndarray and operand.dtype.kind in NUMERIC:
        return operand, BORROWED
    return unpack(as_operand(operand))


def pack(value: Array, key: Key | None) -> Array:
    """The operand that `unpack` took apart, as a rule must get it for others to see its ops."""
    if key is BORROWED or value is None or (key is None and type(value) in SCALARS):
        return value
    return wrap(value, key)


def dispatch(chain: Chain, op: Op, keys: Keys, values: Values, params: Params) -> Any:
    if op.differentiable:
        check_confinement(keys)
    out: Any
    if chain.interceptor is not None:
        assert chain.beyond is not None
        out = chain.interceptor.process(chain.beyond, op, keys, values, params)
    elif op.several_outputs:
        out = tuple(map(wrap, op.kernel(*values, *params)))
    else:
        out = wrap(op.kernel(*values, *params))
    if op.differentiable:
        # Outer recorders go first. The tangent rule of exp reads the op's output; if an enclosing
        # recorder has not met that output yet, it takes it for a constant and the second
        # derivative comes out zero.
        for recorder, outer in chain.recorders:
            if recorder.recording or chain.forced:
                recorder.record(outer, op, keys, values, params, out)
    return out


def fast_path(op: Op, operand_count: int) -> Callable[..., Any]:
    """`apply` and `dispatch`, written out for one operand or for two without params.

    These run for nearly every op of a program, and loops over the operands would double their
    cost. Unlike `apply`, they return a Tensor whatever the operands are.
    """
    kernel = op.kernel
    differentiable = op.differentiable

    def unary(x: Any, *params: Any) -> Any:
        if type(x) is Tensor and x._view is None:
            a, x_key = x._value, x._key
        else:
            a, x_key = unpack(x)
        chain = current()
        if chain.interceptor is not None:
            return dispatch(chain, op, (x_key,), (a,), params)
        out = _new(Tensor)
        out._value = kernel(a, *params)
        out._key = out._view = None
        if x_key is not None and differentiable:
            keys: Sequence[Key | None] = (x_key,)
            if x_key.watchers is not chain.watchers:
                check_confinement(keys)
            for recorder, outer in chain.recorders:
                if recorder.recording or chain.forced:
                    recorder.record(outer, op, keys, (a,), params, out)
        return out

    def binary(x: Any, y: Any) -> Any:
        if type(x) is Tensor and x._view is None:
            a, x_key = x._value, x._key
        elif type(x) is float:
            a, x_key = x, None
        else:
            a, x_key = unpack(x)
        if type(y) is Tensor and y._view is None:
            b, y_key = y._value, y._key
        elif type(y) is float:
            b, y_key = y, None
        else:
            b, y_key = unpack(y)
        chain = current()
        if chain.interceptor is not None:
            return dispatch(chain, op, (x_key, y_key), (a, b), ())
        out = _new(Tensor)
        out._value = kernel(a, b)
        out._key = out._view = None
        if (x_key is not None or y_key is not None) and differentiable:
            keys = (x_key, y_key)
            watchers = chain.watchers
            if (x_key is not None and x_key.watchers is not watchers) or (
                y_key is not None and y_key.watchers is not watchers
            ):
                check_confinement(keys)
            for recorder, outer in chain.recorders:
                if recorder.recording or chain.forced:
                    recorder.record(outer, op, keys, (a, b), (), out)
        return out

    return unary if operand_count == 1 else binary
