"""Singular points in graphs. A graph takes no limits: it gives a NaN that says so.

Such a point is rare, and a limit would make every graph that has a `sqrt` several times as long.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tapelib.core.devices import placed_in
from tapelib.core.op import Array, Op
from tapelib.core.opaque import contents
from tapelib.graph.backends.numpy_backend import Program
from tapelib.graph.ir.body import CONSTANT, Body, Node, bodies_in, held, per_body
from tapelib.graph.tracing.traced import value_in
from tapelib.ops.elementwise.doubt import InDoubt, is_in_doubt
from tapelib.ops.elementwise.singularities import is_traced


def singular_nodes(*params: Any) -> list[Node]:
    """The nodes of the bodies among these that can meet a singular point."""
    return [node for body in bodies_in(params) for node in _singular_in(body)]


@per_body
def _singular_in(body: Body) -> list[Node]:
    constants = {node.outputs[0]: node.params[0] for node in body.nodes if node.op is CONSTANT}
    found = []
    for node in body.nodes:
        if held(node.params):
            found += singular_nodes(*node.params)
        elif node.op.singularity and not _is_safe(node, constants):
            found.append(node)
    return found


def _is_safe(node: Any, constants: dict[int, Array]) -> bool:
    """True for x / 2 and x**3, and false for x**0.5, by a try with zero for x."""
    if not (node.op.is_steep and len(node.inputs) == 2 and node.inputs[1] in constants):
        return False
    zero = np.float64(0)
    return node.op.singularity(zero, zero, constants[node.inputs[1]]) is None


def may_doubt(body: Body) -> bool:
    """A node that holds an op is a derivative of that, which is not spelt out yet."""
    return any(
        is_in_doubt(param)
        if node.op is CONSTANT
        else isinstance(param, Op) and (node.op.name != "pullback" or singular_nodes(*node.params))
        for node in body.all_nodes()
        for param in node.params
    )


def refuse_doubts(results: Iterable[Array]) -> None:
    for value in map(value_in, results):
        # To look at a value on a device would be to wait for it.
        if not (is_traced(value) or placed_in(value)) and is_in_doubt(contents(value)):
            raise InDoubt


def refusing_doubts(program: Program) -> Program:
    def checked(*arguments: Array) -> Sequence[Array]:
        results = program(*arguments)
        if any(map(is_in_doubt, results)):
            raise InDoubt
        return results

    return checked
