"""Checking that nodes from a file are ones that the tracer could have made.

A declared op checks its own params in `infer`. Those of the graph's own ops are checked here.
"""

import inspect
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from tapelib.core.op import Op, Params
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.graph.composites.callbacks import LIBRARY_CALL, Placeholder
from tapelib.graph.composites.composite import DERIVED, Composite
from tapelib.graph.composites.custom_rules import CUSTOM
from tapelib.graph.control.pullback import PULLBACK
from tapelib.graph.control.scan_op import SCAN
from tapelib.graph.files.limits import require
from tapelib.graph.ir.body import CONSTANT, PARAMETER, Body, Node, type_of
from tapelib.graph.ir.control import ControlOp
from tapelib.graph.ir.interface import Interface
from tapelib.ops.results.inference import ArrayType, infer
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest


def check_node(node: Node, inputs: Sequence[Any], functions: Container[Any]) -> None:
    """Each of `inputs` is a type, or the Python number that a constant holds."""
    op, params = node.op, node.params
    require(len(params) == op.param_count, "it has the wrong number of params")
    if op is PARAMETER:
        require(not inputs and len(node.types) == 1, "a parameter has no input and one result")
        return
    if op is CONSTANT:
        [value] = params
        is_array = type(value) in PYTHON_SCALARS or isinstance(value, (np.ndarray, np.generic))
        require(is_array and not inputs, "a constant has no input, and holds an array")
        found: tuple[ArrayType, ...] = (type_of(value),)
    else:
        if op.is_indexing:
            inputs = _without_index(op, inputs, params)
        elif isinstance(op, Composite):
            _check_composite(op, params, len(inputs), functions)
        found = infer(op, inputs, params)
    require(found == node.types, "its types are not those of its results")


def _without_index(op: Op, inputs: Sequence[Any], params: Params) -> Sequence[Any]:
    _, index, flag = params
    require(flag is False, "its flag must be off, or it could write into the caller's array")
    require(type(index) is tuple or not isinstance(index, tuple), "its index is malformed")
    count = 1 if op.reach == "read" else 2
    parts = [part for part in index if type(part) is ArrayType] if type(index) is tuple else []
    require(list(map(type_of, inputs[count:])) == parts, "its inputs do not fit its index")
    return inputs[:count]


def _all_of(kind: type, items: Any) -> bool:
    return type(items) is tuple and all(type(item) is kind for item in items)


def _are_below(stop: int, numbers: Any) -> bool:
    return _all_of(int, numbers) and all(0 <= number < stop for number in numbers)


def _check_composite(op: Any, params: Any, count: int, functions: Container[Any]) -> None:
    """What `result_types` takes for granted about the params, for `count` operands."""
    fits = isinstance(op, Composite) and type(params) is tuple and len(params) == op.param_count
    require(fits, "it is derived from a malformed node")
    if op is DERIVED:
        transform, inner, its_params, mask = params
        fits = type(transform) is str and transform in ("vjp", "jvp", "vmap")
        fits = fits and _all_of(bool, mask) and len(mask) <= count
        require(fits, "its transform or its mask is malformed")
        _check_composite(inner, its_params, len(mask), functions)
    elif op is PULLBACK:
        inner, its_params, wanted, seeded = params
        fits = isinstance(inner, ControlOp) and _all_of(bool, wanted) and _all_of(bool, seeded)
        require(fits and len(wanted) + sum(seeded) == count, "its op or its masks are malformed")
        _check_composite(inner, its_params, len(wanted), functions)
    elif op is CUSTOM:
        name, results, inputs, *rules = params
        fits = type(name) is str and _are_below(count + 1, (results, inputs))
        fits = fits and results + inputs <= count and all(_is_rule(x, count) for x in rules)
    elif op is LIBRARY_CALL:
        function, template, written, types = params
        fits = function in functions and _are_below(count, written) and _all_of(ArrayType, types)
        require(fits and len(written) <= len(types), "its params are malformed")
        _check_call(function, template, count)
    elif op is SCAN:
        fits = type(params[0]) is Body and (params[4] is None or type(params[4]) is int)
    else:
        fits = _all_of(Body, params)
    require(fits, "its params are malformed")


def _is_rule(rule: Any, count: int) -> bool:
    if type(rule) is not tuple or len(rule) != 3:
        return rule is None or type(rule) is str
    body, places, present = rule
    return type(body) is Body and _are_below(count, places) and _all_of(bool, present)


def _check_call(function: Any, template: Nest, count: int) -> None:
    _check_arguments(template, count)
    passes_function = any(callable(x) and not isinstance(x, type) for x in nest.leaves(template))
    require(not passes_function, "it passes a function to a function")
    if hasattr(function, "__wrapped__") and function.__module__.startswith("scipy."):
        # LAPACK overwrites even an array that is marked read-only.
        given = inspect.signature(function).bind(*template[0], **template[1]).arguments
        overwrites = any(value for name, value in given.items() if name.startswith("overwrite"))
        require(not overwrites, "it lets SciPy overwrite an argument")


def _check_arguments(template: Nest, count: int) -> None:
    fits = type(template) is tuple and tuple(map(type, template)) == (tuple, dict)
    require(fits and _all_of(str, tuple(template[1])), "the arguments of a call are malformed")
    _check_holes(template, count)


def _check_holes(template: Nest, count: int) -> None:
    leaves = nest.leaves(template)
    require(not any(isinstance(x, (Body, Op, np.ndarray)) for x in leaves), "a nest is malformed")
    holes = sum(type(x) is Placeholder for x in leaves)
    require(holes == count, "a nest has the wrong number of arrays")


def check_interface(interface: Interface, body: Body) -> None:
    captured, assigned = interface.captured, interface.assigned
    taken, given = body.parameter_types, list(body.output_types)
    _check_arguments(interface.arguments, len(taken) - len(captured))
    _check_holes(interface.results, len(given) - len(assigned))
    for variables, types in ((captured, taken), (assigned, given)):
        require(len(set(map(id, variables))) == len(variables), "a variable is listed twice")
        wanted = types[len(types) - len(variables) :]
        require([type_of(x._value) for x in variables] == wanted, "a variable has the wrong type")
    require(
        set(map(id, interface.unread)) <= set(map(id, assigned)) <= set(map(id, captured)),
        "the lists of variables do not agree",
    )
