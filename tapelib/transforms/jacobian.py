"""`jacobian` and `hessian`."""

import contextlib
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, overload

import numpy as np

from tapelib.autodiff.custom.fingerprints import FingerprintingTape
from tapelib.autodiff.reverse.fast_tape import FastTape
from tapelib.autodiff.reverse.jacobians import (
    in_turn,
    jacobians,
    refuse_to_mix_components,
    rows_of,
    size_of,
    unit_vectors,
)
from tapelib.autodiff.tape import Entry, Tape
from tapelib.core.devices import devices
from tapelib.core.keys import Key
from tapelib.core.op import Array
from tapelib.core.operands import is_inexact
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidValueError, NoRuleError, StateError
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.fitting import fit_dtype
from tapelib.plumbing.nest import Nest
from tapelib.plumbing.reserve import Reserve
from tapelib.plumbing.signatures import Arguments, ByFirst
from tapelib.plumbing.wrappers import wraps
from tapelib.transforms import calling
from tapelib.transforms.calling import ArgNums, Inputs, Selection, like, outputs_from
from tapelib.transforms.columns import push_many
from tapelib.transforms.repeating import Calls
from tapelib.transforms.reverse import record

# What the function returned, the leaves of that, and for each of those a block or None per input.
Blocks = tuple[Nest, list[Tensor], list[list[Tensor | None]]]

Mode = Literal["auto", "forward", "reverse"]


@overload
def jacobian(
    f: ByFirst[Arguments, Any], argnums: Literal[0] = 0, mode: Mode = "auto"
) -> ByFirst[Arguments, Any]: ...
@overload
def jacobian(
    f: Callable[..., Any], argnums: ArgNums, mode: Mode = "auto"
) -> Callable[..., Any]: ...
def jacobian(
    f: Callable[..., Any], argnums: ArgNums = 0, mode: Mode = "auto"
) -> Callable[..., Any]:
    """The function that gives the derivative of each output of `f` by each element of its input.

    The shape is the output's followed by the input's; nests give a nest of nests, the output's
    outermost. Inputs must be real, and a complex output gives ∂Re + i∂Im. The "forward" `mode`
    computes many columns in one pass and "reverse" many rows; "auto" takes the cheaper. Forward
    mode calls `f` again for each chunk of columns, where memory does not allow them all at once.

    >>> tl.jacobian(lambda x: x * x[0])(np.array([1.0, 2.0]))
    array([[2., 0.],
           [2., 1.]])
    """
    if mode not in _MODES:
        raise InvalidValueError(f"mode must be 'auto', 'forward' or 'reverse', not {mode!r}.")
    reserve = Reserve()

    @wraps(f, jacobian, f, argnums, mode)
    def derivative(*args: Any, **kwargs: Any) -> Any:
        reserve.note_call()
        call = Selection(f, argnums, args, kwargs)
        inputs = Inputs(call.primals)
        inputs.refuse_complex()
        return _nested(_MODES[mode](call, inputs), inputs, inputs.plain)

    return derivative


@overload
def hessian(f: ByFirst[Arguments, Any], argnums: Literal[0] = 0) -> ByFirst[Arguments, Any]: ...
@overload
def hessian(f: Callable[..., Any], argnums: ArgNums) -> Callable[..., Any]: ...
def hessian(f: Callable[..., Any], argnums: ArgNums = 0) -> Callable[..., Any]:
    """The function that gives the second derivatives of `f`: the Jacobian of its Jacobian.

    >>> tl.hessian(lambda x: x[0] ** 2 * x[1])(np.array([1.0, 2.0]))
    array([[4., 2.],
           [2., 0.]])
    """
    reserve = Reserve()

    @wraps(f, hessian, f, argnums)
    def second_derivative(*args: Any, **kwargs: Any) -> Any:
        reserve.note_call()
        call = Selection(f, argnums, args, kwargs)
        inputs = Inputs(call.primals)
        inputs.refuse_complex()
        # One tape that records its own backward pass is twice as quick as one inside another.
        tape = FastTape()
        tape.watch(*inputs.keys)

        def first_derivative(primals: Nest) -> Nest:
            returned = calling.settled(call(primals), tape)
            return _nested(_walk_rows(returned, tape, inputs), inputs, plain=False)

        blocks = _walk_rows(inputs.call(first_derivative, tape), tape, inputs)
        return _nested(blocks, inputs, inputs.plain)

    return second_derivative


def _nested(found: Blocks, inputs: Inputs, plain: bool) -> Nest:
    """The blocks in a nest like the result, of nests like the arguments."""
    returned, outputs, blocks = found
    results = [
        _finish(block, output, x)
        for row, output in zip(blocks, outputs, strict=True)
        for block, x in zip(row, inputs.keys, strict=True)
    ]
    exported = iter(calling.export_gradients(results, plain))
    return like(returned, [like(inputs.mirrored(inputs.keys), exported) for _ in outputs])


def _finish(block: Tensor | None, output: Tensor, x: Key) -> Array:
    dtype = np.result_type(x.dtype, 1j) if output.dtype.kind == "c" else x.dtype
    if block is None:
        return wrap(np.zeros(output.shape + x.shape, dtype)[()])
    return fit_dtype(block, Key((), dtype))


def _reverse(call: Selection, inputs: Inputs) -> Blocks:
    return _rows(*record(call, inputs), inputs)


def _rows(returned: Nest, tape: Tape, inputs: Inputs) -> Blocks:
    refuse_to_mix_components(outputs_from(returned), map(wrap, inputs.values), "reverse")
    return _walk_rows(returned, tape, inputs)


def _walk_rows(returned: Nest, tape: Tape, inputs: Inputs) -> Blocks:
    outputs = outputs_from(returned)
    targets = [ensure_key(y) for y in outputs if is_inexact(y)]
    rows = iter(jacobians(tape.entries(), targets, inputs.keys))
    blocks: Any = [next(rows) if is_inexact(y) else [None] * len(inputs.keys) for y in outputs]
    return returned, outputs, blocks


def _forward(call: Selection, inputs: Inputs) -> Blocks:
    return _columns(Calls(call, inputs))


def _columns(calls: Calls) -> Blocks:
    inputs = calls.inputs
    sizes = [size_of(x.shape) for x in inputs.keys]
    if not sum(sizes):
        return _reverse(calls.f, inputs)
    directions = partial(unit_vectors, inputs.keys)

    def on(is_mine: Tensor, start: int, stop: int) -> list[tuple[Key, Array]]:
        return [
            (key, (is_mine * part)._value if devices().each_component([key]) else part)
            for key, part in directions(start, stop)
        ]

    if components := devices().each_component(inputs.keys):
        tables = in_turn(components, lambda mine: push_many(calls, sum(sizes), partial(on, mine)))
    else:
        tables = push_many(calls, sum(sizes), directions)
    returned, outputs = calls.returned, calls.outputs
    reached = [y for y, table in zip(outputs, tables, strict=True) if table is not None]
    refuse_to_mix_components(map(wrap, inputs.values), reached, "forward")

    def block(table: Tensor | None, x: Key, first: int) -> Tensor | None:
        if table is None:
            return None
        columns = rows_of(table, first, math.prod(x.shape))
        moved = shapes.transpose(columns, (*range(1, table.ndim), 0))
        shape = table.shape[1:] + x.shape
        return shapes.reshape(moved, shape) if shape else moved[0]

    firsts = list(itertools.accumulate([0, *sizes]))
    blocks = [
        [block(table, *pair) for pair in zip(inputs.keys, firsts, strict=False)] for table in tables
    ]
    return returned, outputs, blocks


def _auto(call: Selection, inputs: Inputs) -> Blocks:
    # The size of the output is only known once the function has run.
    calls = Calls(call, inputs)
    tape = calls.on_tape(FingerprintingTape())
    returned, outputs = calls.returned, calls.outputs
    more_rows = sum(y.size for y in outputs) - sum(value.size for value in inputs.values)
    if more_rows > 0 and _outweigh_another_call(more_rows, tape.entries()):
        with contextlib.suppress(NoRuleError, StateError):
            return _columns(calls)
        return _rows(returned, tape, inputs)
    try:
        return _rows(returned, tape, inputs)
    except NoRuleError:
        return _columns(calls)


# Running an op again in forward mode takes about as long as a rule takes for this many elements.
_ELEMENTS_PER_OP = 10_000


def _outweigh_another_call(rows: int, entries: list[Entry]) -> bool:
    # What a user's rule costs is unknown, and it may have to run once for each row.
    if any(entry[0].several_outputs for entry in entries):
        return True
    return rows * sum(math.prod(entry[5]) for entry in entries) > _ELEMENTS_PER_OP * len(entries)


_MODES = {"auto": _auto, "forward": _forward, "reverse": _reverse}
