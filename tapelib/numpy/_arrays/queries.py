"""Ops for the commonest functions that give indices or flags, for use on opaque values.

On ordinary tensors NumPy answers these itself, with plain integers and booleans. One example of a
batch has no plain answer, and without these ops vmap would ask NumPy in a loop.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_operand, is_opaque
from tapelib.core.overrides import FUNCTIONS
from tapelib.numpy._arrays import inspection  # noqa: F401
from tapelib.numpy._dispatch.declare import axes_of
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.batching import Batch, in_a_loop
from tapelib.ops.declaring.declare import OpFunction, constant_valued
from tapelib.ops.results.basic import each_element, places_in_table, queried, same_shape
from tapelib.ops.results.inference import ResultRule
from tapelib.ops.results.params import AXES, AXIS, keywords

_OWN_ARGUMENTS = frozenset({"a", "b", "v", "axis"})


def _declare(function: Any, result: ResultRule, call: Callable[..., Any], **batching: Any) -> None:
    """`call(op, **arguments)` applies the op. Its last param holds the other options."""
    on_values, signature = FUNCTIONS[function], inspect.signature(function)
    names = [{AXIS: "axis", AXES: "axes"}.get(allowed, "options") for allowed in result.params]

    def kernel(*args: Any) -> Any:
        return function(*args[:-1], **dict(args[-1]))

    count = 2 if call is _of_two else 1
    op = constant_valued(function, count, *names, kernel=kernel, result=result, **batching)

    def query(*args: Any, **kwargs: Any) -> Any:
        if any(map(is_opaque, args)):
            arguments = signature.bind(*args, **kwargs).arguments
            options = [value for name, value in arguments.items() if name not in _OWN_ARGUMENTS]
            if all(isinstance(option, (int, float, str, type(None))) for option in options):
                return call(op, **arguments)
        return on_values(*args, **kwargs)

    FUNCTIONS[function] = query


def _over_axes(op: OpFunction, a: Array, axis: Any = None, **options: Any) -> Array:
    return op(a, axes_of(axis, a.ndim), tuple(options.items()))


def _along_one_axis(op: OpFunction, a: Array, axis: Any = None, **options: Any) -> Array:
    if axis is not None and a.ndim:
        return op(a, *axes_of(axis, a.ndim), tuple(options.items()))
    found = op(shapes.reshape(a, (a.size,)), 0, tuple(options.items()))
    return shapes.reshape(found, (1,) * a.ndim) if options.get("keepdims") else found


def _of_two(op: OpFunction, a: Any, b: Any = None, v: Any = None, **options: Any) -> Array:
    return op(as_operand(a), as_operand(b if v is None else v), tuple(options.items()))


def _in_one_table(batch: Batch) -> Array:
    return in_a_loop(batch) if batch.mapped[0] else batch.run(*batch.operands, *batch.params)


_function: Any
for _function in (np.all, np.any, np.count_nonzero):
    _declare(_function, queried(AXES), _over_axes)
for _function in (np.argmax, np.argmin, np.nanargmax, np.nanargmin):
    _declare(_function, queried(AXIS), _along_one_axis)
_SORTING = keywords("kind", "order", "stable", "descending")
_declare(np.argsort, same_shape(AXIS, _SORTING), partial(_along_one_axis, axis=-1))
_declare(np.isclose, each_element(keywords("rtol", "atol", "equal_nan")), _of_two)
_declare(np.searchsorted, places_in_table, _of_two, batch=_in_one_table)
