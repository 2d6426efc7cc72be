"""Chains of writes: the values that are versions of one array, each made from the one before.

A loop or a branch is a link too, if in its bodies a result is a later version of an operand.
"""

from tapelib.graph.ir.body import Body, Node, per_body
from tapelib.graph.ir.control import BranchOp, LoopOp


def links(node: Node) -> dict[int, int]:
    """By the place of a result, that of the operand of which it is a version."""
    op = node.op
    if op.hands_down is not None:
        return {0: 1}
    if isinstance(op, BranchOp):
        pairs = enumerate(zip(*map(origins, node.params), strict=True))
        first = {a: place for place, (a, b) in pairs if a == b is not None}
        return {place: 1 + origin for origin, place in first.items()}
    if isinstance(op, LoopOp):
        found = origins(node.params[op.step_place])[: op.counts(node.params)[0]]
        return {place: place for place, origin in enumerate(found) if origin == place}
    return {0: 0} if "restates" in op.traits and len(node.outputs) == 1 else {}


@per_body
def origins(body: Body) -> list[int | None]:
    """For each result that is an array, the place of the parameter at the start of its chain."""
    parameters = body.parameters
    found = {node.outputs[0]: n for n, node in enumerate(parameters) if node.types[0].shape}
    for node in body.nodes[len(parameters) :]:
        for result, operand in links(node).items():
            if node.inputs[operand] in found:
                found[node.outputs[result]] = found[node.inputs[operand]]
    return [found.get(value) for value in body.outputs]


@per_body
def has_writes(body: Body) -> bool:
    return any(node.op.hands_down is not None for node in body.all_nodes())


def has_open_index(node: Node) -> bool:
    return node.op.is_indexing and len(node.inputs) > (1 if node.op.reach == "read" else 2)
