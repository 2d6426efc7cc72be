"""Running a body on tensors, op by op, so that whoever is recording or batching sees each."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.arguments import zeros_like
from tapelib.autodiff.batching.batcher import Batcher
from tapelib.core.chain import current
from tapelib.core.dispatch import dispatch, unpack
from tapelib.core.op import Array
from tapelib.core.operands import PYTHON_SCALARS, as_tensor
from tapelib.core.tensor import Tensor, wrap
from tapelib.graph.composites.composite import Composite, FlatFunction, Mask, chosen, merged
from tapelib.graph.ir.body import CONSTANT, Body, Node, per_body
from tapelib.graph.ir.liveness import last_uses, with_writes_in_place
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.indexing import read_part
from tapelib.ops.arrays.indices import normalise_index


@per_body
def _steps(body: Body) -> list[tuple[Node, list[int]]]:
    nodes = with_writes_in_place(body)[0].nodes
    return list(zip(nodes, last_uses(nodes, body.outputs), strict=True))


def replay(
    body: Body, arguments: Sequence[Array], announce: Callable[[Node], None] | None = None
) -> list[Tensor]:
    steps, chain = _steps(body), current()
    known: dict[int, Any] = {
        node.outputs[0]: as_tensor(x) for (node, _), x in zip(steps, arguments, strict=False)
    }
    for node, dead in steps[len(arguments) :]:
        op = node.op
        if announce is not None:
            announce(node)
        if op is CONSTANT:
            [value] = node.params
            known[node.outputs[0]] = value if type(value) in PYTHON_SCALARS else wrap(value)
            continue
        operands, params = node.arguments([known[value] for value in node.inputs])
        if params is not node.params:
            params = (params[0], normalise_index(params[1])[0], params[2])
        if isinstance(op, Composite):
            results = op(operands, *params)
        else:
            values, keys = zip(*map(unpack, operands), strict=True)
            results = dispatch(chain, op, keys, values, params)
        known.update(zip(node.outputs, results if op.several_outputs else [results], strict=True))
        for value in dead:
            del known[value]
    # Under keys of their own, as the results of any function that computes them would be.
    results = [as_tensor(known[value]) for value in body.outputs]
    return results if chain.tracer else list(map(shapes.identity, results))


def as_function(body: Body) -> FlatFunction:
    return lambda *arguments: replay(body, arguments)


def as_batched_function(body: Body, given: Mask, made: Mask, size: int) -> FlatFunction:
    """`vmap` over the `given` parameters. Only the results that are `made` get an axis for it."""

    def run(*xs: Array) -> list[Tensor]:
        batcher = Batcher(size)

        def whole(y: Tensor, is_made: bool) -> Tensor:
            if is_made:
                return batcher.whole(y)
            # An op batches all its results or none. Those that were not `made` have equal rows.
            if not batcher.owns(y._value):
                return y
            return read_part(batcher.whole(y), None, 0, False) if size else zeros_like(y)

        examples = merged(xs, given, [batcher.example(as_tensor(x)) for x in chosen(xs, given)])
        # The tags that tell arrays apart wrap round on purpose, and a graph gives no warnings.
        with np.errstate(over="ignore" if np.geterr()["over"] == "warn" else None):
            return list(map(whole, batcher.run(lambda: replay(body, examples)), made))

    return run
