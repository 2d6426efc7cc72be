"""Dropping the results of loops and branches that nobody uses, with all that only they need."""

from collections.abc import Collection, Sequence

from tapelib.graph.ir.body import PARAMETER, Body, Node, is_fixed, per_body
from tapelib.graph.ir.control import BranchOp, ControlOp, LoopOp


def without_dead_state(body: Body) -> Body:
    if not any(isinstance(node.op, ControlOp) for node in body.nodes):
        return body
    return _giving(body, tuple(range(len(body.outputs))), True)[0]


def only_for(body: Body) -> tuple[Body, set[int]]:
    """The same without the nodes that only have effects, and the parameters that are then used."""
    return _giving(body, tuple(range(len(body.outputs))), False)


@per_body
def _giving(body: Body, places: tuple[int, ...], effects: bool) -> tuple[Body, set[int]]:
    """The body with only these results, and the places of the parameters that it then uses."""
    outputs = tuple([body.outputs[place] for place in places])
    needed, kept = set(outputs), []
    for node in reversed(body.nodes):
        if not needed.isdisjoint(node.outputs) or (
            is_fixed(node) if effects else node.op is PARAMETER
        ):
            used = {place for place, value in enumerate(node.outputs) if value in needed}
            if isinstance(node.op, BranchOp):
                node = _branch(node, used, effects)
            elif isinstance(node.op, LoopOp):
                node = _loop(node, node.op, used, effects)
            needed.update(node.inputs)
            kept.append(node)
    used = {place for place, node in enumerate(body.parameters) if node.outputs[0] in needed}
    return Body(tuple(reversed(kept)), outputs), used


def _taking(body: Body, places: Sequence[int]) -> Body:
    parameters = body.parameters
    return Body((*[parameters[n] for n in places], *body.nodes[len(parameters) :]), body.outputs)


def _reduced(node: Node, operands: Sequence[int], results: Sequence[int], *params: object) -> Node:
    return node._replace(
        inputs=tuple([node.inputs[place] for place in operands]),
        params=params,
        outputs=tuple([node.outputs[place] for place in results]),
        types=tuple([node.types[place] for place in results]),
    )


def _branch(node: Node, used: Collection[int], effects: bool) -> Node:
    results = tuple(sorted(used))
    (first, a), (second, b) = (_giving(body, results, effects) for body in node.params)
    places = sorted(a | b)
    bodies = _taking(first, places), _taking(second, places)
    return _reduced(node, [0, *[1 + place for place in places]], results, *bodies)


def _loop(node: Node, op: LoopOp, used: set[int], effects: bool) -> Node:
    (carried, scanned), params = op.counts(node.params), node.params
    test, taken = _giving(params[0], (0,), effects) if op.is_open else (None, set[int]())
    while True:
        used = used | {place for place in taken if place < carried}
        step, more = _giving(params[op.step_place], tuple(sorted(used)), effects)
        taken = taken | more
        if all(place in used or place >= carried for place in taken):
            break
    state = [place for place in sorted(used) if place < carried]
    places = sorted({*state, *taken})
    if test is not None:
        return _reduced(node, places, state, _taking(test, places), _taking(step, places))
    rows = sum(carried <= place < carried + scanned for place in places)
    return _reduced(
        node, places, sorted(used), _taking(step, places), len(state), rows, *params[3:]
    )
