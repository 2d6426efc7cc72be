"""Putting a body together node by node, for a pass that rearranges more than it rewrites."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tapelib.core.op import Op, Params
from tapelib.graph.ir.body import CONSTANT, PARAMETER, Body, Node, NodeNames, new_value, type_of
from tapelib.ops.declaring.registry import op_named
from tapelib.ops.results.inference import ArrayType, infer


class Builder:
    def __init__(self) -> None:
        self.types: dict[int, ArrayType] = {}
        self._parameters: list[Node] = []
        self.nodes: list[Node] = []
        self._names = NodeNames()

    def keep(self, node: Node) -> tuple[int, ...]:
        self.types.update(zip(node.outputs, node.types, strict=True))
        node = node._replace(name=self._names.fresh(node.name))
        (self._parameters if node.op is PARAMETER else self.nodes).append(node)
        return node.outputs

    def add(
        self, op: Op, inputs: Iterable[int], params: Params, types: Iterable[ArrayType]
    ) -> tuple[int, ...]:
        types = tuple(types)
        return self.keep(
            Node(op, tuple(inputs), params, tuple([new_value() for _ in types]), types, op.name)
        )

    def parameters(self, types: Iterable[ArrayType]) -> list[int]:
        return [self.add(PARAMETER, (), (), [like])[0] for like in types]

    def constant(self, value: Any) -> int:
        return self.add(CONSTANT, (), (value,), [type_of(value)])[0]

    def zeros(self, like: ArrayType) -> int:
        return self.constant(np.broadcast_to(like.dtype.type(0), like.shape)[()])

    def apply(self, name: str, *inputs: int, params: Params = ()) -> int:
        """A declared op. The parts of an open index come last."""
        op = op_named(name)
        operands = inputs[: 1 if op.reach == "read" else 2] if op.is_indexing else inputs
        return self.add(op, inputs, params, infer(op, self.types_of(operands), params))[0]

    def types_of(self, values: Iterable[int]) -> list[ArrayType]:
        return [self.types[value] for value in values]

    def inline(self, body: Body, arguments: Sequence[int]) -> list[int]:
        given = {node.outputs[0]: x for node, x in zip(body.parameters, arguments, strict=True)}
        return self.splice(body.nodes[len(given) :], given, body.outputs)

    def splice(
        self, nodes: Iterable[Node], given: dict[int, int], results: Iterable[int]
    ) -> list[int]:
        """Add copies of the nodes. `given` has a value from here for each that they do not make."""
        for node in nodes:
            inputs, made = tuple([given[v] for v in node.inputs]), [new_value() for _ in node.types]
            self.keep(node._replace(inputs=inputs, outputs=tuple(made)))
            given.update(zip(node.outputs, made, strict=True))
        return [given[value] for value in results]

    def body(self, outputs: Iterable[int]) -> Body:
        return Body((*self._parameters, *self.nodes), tuple(outputs))
