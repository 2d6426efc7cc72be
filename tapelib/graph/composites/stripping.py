"""Dropping the nodes that only say how to differentiate."""

import functools
from collections.abc import Callable, Sequence

from tapelib.graph.backends.numpy_backend import hidden_nans
from tapelib.graph.composites.composite import DERIVED
from tapelib.graph.composites.custom_rules import CUSTOM
from tapelib.graph.ir.body import Body, Node, with_bodies
from tapelib.ops.elementwise.doubt import BEYOND_DOUBT


def without_rules(body: Body) -> Body:
    made: dict[Body, Body] = {}

    # A body that several nodes share stays shared, so that they can still be merged.
    def inside(part: Body) -> Body:
        if part not in made:
            made[part] = stripped(part, inside, _needless_checks(part) if part is body else ())
        return made[part]

    return inside(body)


def _needless_checks(body: Body) -> list[Node]:
    """Those of a doubt that would show in the results anyway."""
    checks = [node for node in body.nodes if node.op is BEYOND_DOUBT]
    hidden = hidden_nans(body) if checks else set()
    return [node for node in checks if node.outputs[0] not in hidden]


def stripped(
    body: Body, inside: Callable[[Body], Body] | None = None, needless: Sequence[Node] = ()
) -> Body:
    """`inside` is for the bodies that it holds."""
    same: dict[int, int] = {}
    unchecked = {node.outputs for node in needless}
    nodes, body_types = [], functools.cache(body.types)
    for node in body.nodes:
        inputs = tuple([same.get(value, value) for value in node.inputs]) if same else node.inputs
        is_alias = "restates" in node.op.traits
        is_alias = is_alias or (node.op is BEYOND_DOUBT and node.outputs in unchecked)
        if node.op is CUSTOM or (is_alias and body_types()[node.inputs[0]] == node.types[0]):
            same.update(zip(node.outputs, inputs, strict=False))
            continue
        # A loop that is differentiated as it runs needs them still.
        if inside and node.op.several_outputs and node.op is not DERIVED:
            node = node._replace(params=with_bodies(node.params, inside))
        nodes.append(node if inputs == node.inputs else node._replace(inputs=inputs))
    return Body(tuple(nodes), tuple(same.get(value, value) for value in body.outputs))
