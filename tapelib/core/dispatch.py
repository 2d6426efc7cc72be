"""Running an op: unpack its operands, get the result, and show it to the recorders."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.absent import joined, run_joined
from tapelib.core.chain import ADOPTED, Chain, check_confinement, current
from tapelib.core.devices import IN_USE, devices
from tapelib.core.foreign import ForeignOperand, is_foreign, refusal
from tapelib.core.keys import BORROWED, Key, Keys
from tapelib.core.looks import ONLOOKERS, note_look
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.opaque import is_python_number
from tapelib.core.operands import NUMERIC, PYTHON_SCALARS, SCALARS, as_operand
from tapelib.core.overrides import OPERATIONS
from tapelib.core.tensor import Tensor, wrap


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
    kind = type(operand)
    if kind is Tensor:
        view = operand._view
        if (view is None or view.version == view.storage.version) and not current().tracer:
            return operand._value, operand._key
    elif kind in SCALARS:
        # Unlike a scalar tensor, a NumPy scalar is on no device, and no policy applies to it.
        return operand, BORROWED if IN_USE and kind not in PYTHON_SCALARS else None
    if isinstance(operand, Tensor):
        tensor = operand._read()
        return tensor._value, tensor._key
    if kind is np.ndarray and operand.dtype.kind in NUMERIC:
        if ADOPTED and (tensor := OPERATIONS.behind(operand)) is not operand:
            return unpack(tensor)
        return operand, BORROWED
    if is_foreign(operand):
        raise ForeignOperand(refusal(operand))
    return unpack(as_operand(operand))


def pack(value: Array, key: Key | None) -> Array:
    """The operand that `unpack` took apart, as a rule must get it for others to see its ops."""
    if key is BORROWED or value is None or (key is None and type(value) in SCALARS):
        return value
    return wrap(value, key)


def dispatch(
    chain: Chain,
    op: Op,
    keys: Keys,
    values: Values,
    params: Params,
    monitored: bool = False,
    kernel: Callable[..., Any] | None = None,
) -> Any:
    """A monitor and the runtime each take a turn first, and come back with the last arguments."""
    if chain.monitor is not None and not monitored:
        return chain.monitor.run_op(chain, op, keys, values, params)
    if kernel is None:
        if IN_USE and (placed := devices().dispatch(chain, op, keys, values, params)) is not None:
            return placed
        kernel = op.kernel
    recorded = op.differentiable and any(keys)
    if recorded and check_confinement(keys) and (wider := joined(chain, keys)):
        return run_joined(wider, dispatch, wider, op, keys, values, params, True, kernel)
    if ONLOOKERS and not recorded:
        note_look(keys, values, True)
    out: Any
    if chain.interceptor is not None:
        assert chain.beyond is not None
        out = chain.interceptor.process(chain.beyond, op, keys, values, params)
    elif op.several_outputs:
        out = tuple(map(wrap, kernel(*values, *params)))
    else:
        out = wrap(kernel(*values, *params))
    if recorded:
        # Outer recorders go first. The tangent rule of exp reads the op's output; if an enclosing
        # recorder has not met that output yet, it takes it for a constant and the second
        # derivative comes out zero.
        for recorder, outer in chain.recorders:
            if recorder.recording or chain.forced:
                recorder.record(outer, op, keys, values, params, out)
    return out


def _unary(op: Op, x: Any, params: Params) -> Tensor:
    a, x_key = unpack(x)
    return dispatch(current(), op, (x_key,), (a,), params)


def _binary(op: Op, x: Any, y: Any) -> Tensor:
    (a, x_key), (b, y_key) = unpack(x), unpack(y)
    if (
        type(a) is complex
        and getattr(b, "dtype", None) == np.dtype(float)
        and not is_python_number(b)
    ):
        # A float64 is a Python float too, so Python would do the arithmetic, by its own rules.
        a, x_key = unpack(np.complex128(a))
    return dispatch(current(), op, (x_key, y_key), (a, b), ())


OPERATIONS.unary = _unary
OPERATIONS.binary = _binary


def entry_point(op: Op, operand_count: int) -> Callable[..., Tensor]:
    """The quick way into an op with one output, and one operand or else two and no params.

    Unlike `apply`, it returns a Tensor whatever the operands are.
    """
    if not op.differentiable:
        return (
            (lambda x, *params: _unary(op, x, params))
            if operand_count == 1
            else partial(_binary, op)
        )
    choices = [(True,)] if operand_count == 1 else [(True, False), (False, True), (True, True)]
    op.quick_plans = [
        (plan.steps, plan.keeps_out, *plan.keeps_operand) for plan in map(op.plan, choices)
    ]
    if operand_count == 1:
        return lambda x, *params: current().entrance.unary(op, x, params)
    return lambda x, y: current().entrance.binary(op, x, y)
