"""`jacobian` and `hessian`."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.autodiff.jacobians import jacobians
from tapelib.autodiff.repeatability import same_results
from tapelib.autodiff.tape import Tape
from tapelib.core.keys import Key
from tapelib.core.op import Array
from tapelib.core.operands import is_inexact
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidTypeError, InvalidValueError, NoRuleError, StateError
from tapelib.nest import Nest
from tapelib.ops import shapes
from tapelib.ops.casting import astype
from tapelib.transforms.calling import ArgNums, Inputs, Selection, export, like, outputs_from
from tapelib.transforms.forward import push_forward
from tapelib.transforms.reverse import record

# What the function returned, the leaves of that, and for each of those a block or None per input.
Blocks = tuple[Nest, list[Tensor], list[list[Tensor | None]]]


def jacobian(f: Callable[..., Any], argnums: ArgNums = 0, mode: str = "auto") -> Callable[..., Any]:
    """The function that gives the derivative of each output of `f` by each element of its input.

    The shape is the output's followed by the input's; nests give a nest of nests, the output's
    outermost. Inputs must be real, and a complex output gives ∂Re + i∂Im. The "forward" `mode`
    runs `f` once per input element, "reverse" walks a tape once per output element, and "auto"
    takes whichever are fewer.

    >>> tl.jacobian(lambda x: x * x[0])(np.array([1.0, 2.0]))
    array([[2., 0.],
           [2., 1.]])
    """
    if mode not in _MODES:
        raise InvalidValueError(f"mode must be 'auto', 'forward' or 'reverse', not {mode!r}.")

    @functools.wraps(f, updated=())
    def derivative(*args: Any, **kwargs: Any) -> Any:
        call = Selection(f, argnums, args, kwargs)
        inputs = Inputs(call.primals)
        if any(key.dtype.kind == "c" for key in inputs.keys):
            raise InvalidTypeError(
                "A Jacobian or Hessian needs real inputs: by a complex one, a function has two "
                "derivatives. Pass the real and imaginary parts separately, or use tl.jvp."
            )
        returned, outputs, blocks = _MODES[mode](call, inputs)
        rows = [
            [
                export(_finish(block, output, x), inputs.plain)
                for block, x in zip(row, inputs.keys, strict=True)
            ]
            for row, output in zip(blocks, outputs, strict=True)
        ]
        return like(returned, [like(call.primals, row) for row in rows])

    return derivative


def hessian(f: Callable[..., Any], argnums: ArgNums = 0) -> Callable[..., Any]:
    """The function that gives the second derivatives of `f`: the Jacobian of its Jacobian.

    >>> tl.hessian(lambda x: x[0] ** 2 * x[1])(np.array([1.0, 2.0]))
    array([[4., 2.],
           [2., 0.]])
    """
    return jacobian(jacobian(f, argnums, "reverse"), argnums, "reverse")


def _finish(block: Tensor | None, output: Tensor, x: Key) -> Array:
    dtype = np.result_type(x.dtype, 1j) if output.dtype.kind == "c" else x.dtype
    if block is None:
        return wrap(np.zeros(output.shape + x.shape, dtype)[()])
    return block if block.dtype == dtype else astype(block, dtype)


def _reverse(call: Selection, inputs: Inputs) -> Blocks:
    return _walk_rows(*record(call, inputs), inputs)


def _walk_rows(returned: Nest, tape: Tape, inputs: Inputs) -> Blocks:
    outputs, entries = outputs_from(returned), tape.entries()
    return returned, outputs, [jacobians(entries, ensure_key(y), inputs.keys) for y in outputs]


def _forward(call: Selection, inputs: Inputs) -> Blocks:
    first: Any = None
    columns: list[list[list[Tensor]]] = [[] for _ in inputs.keys]
    for position, x in enumerate(inputs.keys):
        for element in range(math.prod(x.shape)):
            unit = np.zeros(x.shape, x.dtype)
            unit.flat[element] = 1
            tangents = [wrap(unit[()]) if other is x else None for other in inputs.keys]
            returned, outputs, results = push_forward(call, inputs, tangents)
            first = first or (returned, outputs)
            _check_same(outputs, first[1])
            columns[position].append(results)
    if first is None:
        return _reverse(call, inputs)

    def block(number: int, output: Tensor, x: Key, results: list[list[Tensor]]) -> Array:
        if not (results and is_inexact(output)):
            return None
        stacked = shapes.stack(*[result[number] for result in results], output.ndim)
        return shapes.reshape(stacked, output.shape + x.shape)

    returned, outputs = first
    blocks = [
        [block(number, output, *pair) for pair in zip(inputs.keys, columns, strict=True)]
        for number, output in enumerate(outputs)
    ]
    return returned, outputs, blocks


def _check_same(outputs: list[Tensor], originals: list[Tensor]) -> None:
    if not same_results([y._value for y in outputs], [y._value for y in originals]):
        raise StateError(
            "The function gave different results for the same input, so the columns of its "
            "Jacobian would belong to different functions. Use mode='reverse', which calls it once."
        )


def _auto(call: Selection, inputs: Inputs) -> Blocks:
    # The size of the output is only known once the function has run.
    returned, tape = record(call, inputs)
    outputs = outputs_from(returned)
    # Later calls of the function may write to what this one returned.
    returned = like(returned, outputs)
    if sum(value.size for value in inputs.values) < sum(output.size for output in outputs):
        with contextlib.suppress(NoRuleError, StateError):
            return _forward(call, inputs)
        return _walk_rows(returned, tape, inputs)
    try:
        return _walk_rows(returned, tape, inputs)
    except NoRuleError:
        return _forward(call, inputs)


_MODES = {"auto": _auto, "forward": _forward, "reverse": _reverse}
