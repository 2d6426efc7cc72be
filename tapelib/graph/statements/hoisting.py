"""Computing before a loop what is the same in all its rounds.

That is done before anybody differentiates the loop. A view such as `a.T` is then an operand, to
whose cotangent a round adds only what it read.
"""

from collections.abc import Sequence

from tapelib.core.tensor import Tensor
from tapelib.graph.composites.replay import replay
from tapelib.graph.ir.body import CONSTANT, PARAMETER, Body, Node, has_effects, parameter, type_of
from tapelib.graph.ir.chains import has_open_index
from tapelib.graph.passes.pruning import without_dead_code


def with_invariants_outside(
    body: Body, shared: Sequence[Tensor], more: Sequence[Tensor]
) -> tuple[Body, list[Tensor]]:
    """The new step and what its rounds share, which are its last parameters and end in `more`."""
    parameters = body.parameters
    carried, own = (
        parameters[: len(parameters) - len(shared)],
        parameters[len(parameters) - len(shared) :],
    )
    constants = [node for node in body.nodes if node.op is CONSTANT]
    given = {node.outputs[0] for node in own}
    fixed, before, rest = given | {node.outputs[0] for node in constants}, [], list[Node]()
    for node in without_dead_code(body).nodes[len(parameters) :]:
        if node.inputs and fixed.issuperset(node.inputs) and _is_safe(node):
            fixed.update(node.outputs)
            before.append(node)
        else:
            rest.append(node)
    used = {*body.outputs, *(value for node in rest for value in node.inputs)}
    made = [node for node in before if node.outputs[0] in used]
    results = replay(Body((*own, *constants, *before), tuple(x.outputs[0] for x in made)), shared)
    kept = [(node, x) for node, x in zip(own, shared, strict=True) if node.outputs[0] in used]
    kept += [
        (Node(PARAMETER, (), (), x.outputs, x.types, x.name), y)
        for x, y in zip(made, results, strict=True)
    ]
    kept += [(parameter(type_of(x), f"bound/{n}"), x) for n, x in enumerate(more)]
    return Body((*carried, *[node for node, _ in kept], *rest), body.outputs), [x for _, x in kept]


def _is_safe(node: Node) -> bool:
    """A loop may have no rounds, so this must not be able to raise."""
    op = node.op
    return not (
        op.several_outputs or has_effects(node) or has_open_index(node) or "raises" in op.traits
    )
