"""Replacing each pullback or solver in a body by loops and branches that a back end can run."""

import functools
from collections.abc import Callable

from tapelib.graph.composites.composite import DERIVED
from tapelib.graph.control.pullback import PULLBACK, by_recomputation
from tapelib.graph.control.stack import NEW_STACK, TOP
from tapelib.graph.control.step_sweeps import call_of
from tapelib.graph.control.sweeps import sweeps_of
from tapelib.graph.ir.body import Body, Node, bodies_in, new_value, per_body, with_bodies
from tapelib.graph.ir.builder import Builder
from tapelib.graph.passes.pruning import without_dead_code
from tapelib.graph.tracing.tracer import trace_body


@per_body
def has_pullbacks(body: Body) -> bool:
    inner = (
        part for node in body.nodes if node.op is not DERIVED for part in bodies_in(node.params)
    )
    return any(node.op is PULLBACK for node in body.nodes) or any(map(has_pullbacks, inner))


def without_pullbacks(body: Body, levels: float) -> Body:
    """The outermost so many levels of them compute their states again, and use no stack."""
    if not has_pullbacks(body):
        return body
    body = without_dead_code(body)
    if any(node.op is PULLBACK for node in body.nodes):
        body, levels = (_recomputing(body), levels - 1) if levels else (_swept(body), 0)
    inside: Callable[[Body], Body] = functools.cache(lambda part: without_pullbacks(part, levels))
    nodes = [
        node._replace(params=with_bodies(node.params, inside))
        if node.op.several_outputs and node.op not in (DERIVED, PULLBACK)
        else node
        for node in body.nodes
    ]
    result = Body(tuple(nodes), body.outputs)
    return without_pullbacks(result, levels) if has_pullbacks(result) else result


def for_machine_code(body: Body) -> Body:
    """The same body, if none of its ops has another form for machine code."""
    if not any(node.op.in_machine_code for node in body.all_nodes()):
        return body
    inside, changes = functools.cache(for_machine_code), []

    def replace(builder: Builder, node: Node) -> list[int] | None:
        types, other_form = builder.types_of(node.inputs), node.op.in_machine_code
        if other_form and (function := other_form(types, *node.params)) is not None:
            changes.append(node)
            return builder.inline(trace_body(function, types, every_rule=True), node.inputs)
        if node.op is DERIVED or all(inside(part) is part for part in bodies_in(node.params)):
            return None
        changes.append(node)
        builder.keep(node._replace(params=with_bodies(node.params, inside)))
        return list(node.outputs)

    rebuilt = _rebuilt(body, replace)
    return rebuilt if changes else body


def _rebuilt(body: Body, replace: Callable[[Builder, Node], list[int] | None]) -> Body:
    builder, same = Builder(), dict[int, int]()
    for node in body.nodes:
        node = node._replace(inputs=tuple([same.get(value, value) for value in node.inputs]))
        if (results := replace(builder, node)) is None:
            builder.keep(node)
        else:
            same.update(zip(node.outputs, results, strict=True))
    return builder.body(same.get(value, value) for value in body.outputs)


def _recomputing(body: Body) -> Body:
    def replace(builder: Builder, node: Node) -> list[int] | None:
        if node.op is not PULLBACK:
            return None
        traced = trace_body(
            by_recomputation(node.params), builder.types_of(node.inputs), every_rule=True
        )
        return builder.inline(traced, node.inputs)

    return _rebuilt(body, replace)


def _swept(body: Body) -> Body:
    """The forward sweep takes the place of the loop itself, if the body has that."""
    waiting = {call_of(node): node for node in reversed(body.nodes) if node.op is PULLBACK}
    partners: dict[tuple[int, ...], Node] = {}
    for node in body.nodes:
        if node.op is PULLBACK:
            waiting.pop(call_of(node), None)
        elif (pullback := waiting.pop(call_of(node), None)) is not None:
            partners[node.outputs] = pullback
    started = {}

    def start(builder: Builder, node: Node, pullback: Node) -> None:
        sweeps = sweeps_of(stack := new_value(), node, pullback, ())
        [top] = builder.add(NEW_STACK, (), (stack,), [TOP])
        started[pullback.outputs] = node, sweeps, sweeps.forward(builder, top, node)

    def replace(builder: Builder, node: Node) -> list[int] | None:
        if node.outputs in partners:
            start(builder, node, partners[node.outputs])
            return list(node.outputs)
        if node.op is not PULLBACK:
            return None
        op, params, inputs = call_of(node)
        if node.outputs not in started:
            types = op.result_types(builder.types_of(inputs), params)
            outputs = tuple([new_value() for _ in types])
            start(builder, Node(op, inputs, params, outputs, types, op.name, node.device), node)
        control, sweeps, top = started[node.outputs]
        ends, operands = dict(enumerate(control.outputs)), dict(enumerate(inputs))
        found = sweeps.backward(builder, top, ends, operands, list(node.inputs[len(inputs) :]), {})[
            2
        ]
        return [found[place] for place in sweeps.wanted]

    return _rebuilt(body, replace)
