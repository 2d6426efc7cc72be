"""Splitting a loop's step into a forward part and a backward part, as a tape would."""

from collections.abc import Sequence

from tapelib.core.op import Array
from tapelib.graph.composites.composite import Mask, pullback_of
from tapelib.graph.composites.replay import as_function
from tapelib.graph.ir.body import PARAMETER, Body, Node
from tapelib.graph.passes.pruning import without_dead_code
from tapelib.graph.tracing.tracer import trace_body


def forward_and_backward(body: Body, wanted: Mask, carried: int, varying: int) -> tuple[Body, Body]:
    """Two bodies that together give the cotangents of the `wanted` parameters.

    The first takes the parameters, and gives the first `carried` results and then whatever the
    second needs: that takes those, the cotangents of all results, and the parameters that do not
    vary from step to step, which are all but the first `varying`.
    """
    count = len(wanted)

    def both(*tensors: Array) -> Sequence[Array]:
        results, pullback = pullback_of(as_function(body), tensors[:count], wanted)
        return [*results[:carried], *pullback(list(tensors[count:]))]

    types = [*body.parameter_types, *body.output_types]
    whole = without_dead_code(trace_body(both, types, every_rule=True))
    parameters, seeds = whole.parameters[:count], whole.parameters[count:]
    changing = {node.outputs[0] for node in parameters[:varying]}
    linear = {node.outputs[0] for node in seeds}
    forward: list[Node] = []
    backward: list[Node] = []
    for node in whole.nodes[len(whole.parameters) :]:
        if not linear.isdisjoint(node.inputs):
            linear.update(node.outputs)
            backward.append(node)
            continue
        forward.append(node)
        if changing.isdisjoint(node.inputs):
            # What is the same in every step is cheaper to compute again than to keep.
            backward.append(node)
        else:
            changing.update(node.outputs)

    gradients = whole.outputs[carried:]
    used = [value for node in backward for value in node.inputs] + list(gradients)
    kept = [value for value in dict.fromkeys(used) if value in changing]
    known = whole.types()
    saved = [Node(PARAMETER, (), (), (v,), (known[v],), f"saved/{n}") for n, v in enumerate(kept)]
    return (
        without_dead_code(Body((*parameters, *forward), (*whole.outputs[:carried], *kept))),
        without_dead_code(Body((*saved, *seeds, *parameters[varying:], *backward), gradients)),
    )
