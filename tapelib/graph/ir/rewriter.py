"""One walk over a body, which offers each node to local rewrites and collects what is left.

A rewrite sees a node whose inputs have been rewritten already, so a chain of any length is
simplified by looking one step back.
"""

import functools
import graphlib
import operator
from collections.abc import Callable, Sequence

from tapelib.core.op import Array
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.graph.ir.body import (
    CONSTANT,
    Body,
    Node,
    NodeNames,
    constant,
    held,
    is_fixed,
    only_checks,
)
from tapelib.graph.ir.constants import Constants
from tapelib.ops.results.inference import ArrayType

# None keeps the node. A node takes its place, with the same outputs, and is offered to the
# rewrites in turn: it must be simpler. A list has the values to use in place of its outputs.
Outcome = Node | list[int] | None
Rewrite = Callable[[Node, "Rewriter"], Outcome]

# Constants and arrays of zeros are what has to move. The limit keeps the time linear.
_MOST_MOVED = 32


class Rewriter:
    def __init__(self, body: Body, rewrites: Sequence[Rewrite]) -> None:
        self.constants = Constants()
        self.producers: dict[int, Node] = {}
        self.types: dict[int, ArrayType] = {}
        # Where each value is made. The nodes that were moved to just before a place have it too.
        self.places: dict[int, int] = {}
        self._body, self._rewrites = body, rewrites
        self._nodes: list[Node] = []
        self._moved: dict[int, list[Node]] = {}
        self._replaced: dict[int, int] = {}

    def run(self) -> Body:
        """The new body, or the old one if no rewrite applied."""
        replaced = self._replaced
        for node in self._body.nodes:
            if not replaced.keys().isdisjoint(node.inputs):
                node = Node(node.op, tuple([replaced.get(v, v) for v in node.inputs]), *node[2:])
            self.add(node)
        outputs = tuple(replaced.get(v, v) for v in self._body.outputs)
        nodes = self._nodes
        if self._moved:
            every = (n for place, at in enumerate(nodes) for n in (*self._moved.get(place, ()), at))
            nodes = list({id(node): node for node in every}.values())
        return changed_to(self._body, nodes, outputs)

    def add(self, node: Node) -> None:
        """Rewrite the node, and keep what comes of it."""
        may_merge = "holds steps" in node.op.traits and only_checks(node)
        pending = self._rewrites if may_merge or not is_fixed(node) else ()
        while pending:
            for rewrite in pending:
                if (outcome := rewrite(node, self)) is not None:
                    break
            else:
                break
            if isinstance(outcome, list):
                values = [self._replaced.get(value, value) for value in outcome]
                self._replaced.update(zip(node.outputs, values, strict=True))
                return
            node = outcome
        self.keep(node)

    def keep(self, node: Node) -> None:
        self._note(node, len(self._nodes))
        self._nodes.append(node)

    def _note(self, node: Node, place: int) -> None:
        for value, like in zip(node.outputs, node.types, strict=True):
            self.producers[value], self.types[value], self.places[value] = node, like, place

    def needed_ahead(self, earlier: Node, values: Sequence[int]) -> list[Node] | None:
        """The nodes to move before a kept one so that it can use these values, or None."""
        place, pending = self.places[earlier.outputs[0]], list(values)
        late: dict[int, Node] = {}
        while pending:
            node = self.producers[value := pending.pop()]
            if node is earlier or (self.places[value] > place and id(node) not in late):
                if held(node.params) or is_fixed(node) or len(late) == _MOST_MOVED:
                    return None
                late[id(node)] = node
                pending += node.inputs
        inputs = {key: [id(self.producers[v]) for v in node.inputs] for key, node in late.items()}
        return [
            late[key] for key in graphlib.TopologicalSorter(inputs).static_order() if key in late
        ]

    def widen(self, old: Node, new: Node, ahead: Sequence[Node]) -> None:
        """Let a node that has all the results of a kept one take its place, after those `ahead`."""
        place = self.places[old.outputs[0]]
        self._nodes[place] = new
        self._moved.setdefault(place, []).extend(ahead)
        for node in (*ahead, new):
            self._note(node, place)

    def add_constant(self, array: Array, user: Node) -> int:
        node = constant(array, self.names.fresh(user.name))._replace(device=user.device)
        self.add(node)
        return self._replaced.get(node.outputs[0], node.outputs[0])

    @functools.cached_property
    def names(self) -> NodeNames:
        return NodeNames(self._body.nodes)

    def constant(self, value: int) -> Array | None:
        node = self.producers[value]
        return node.params[0] if node.op is CONSTANT else None

    def is_weak(self, value: int) -> bool:
        """Whether it is a Python number, which takes on the dtype of the other operand."""
        return type(self.constant(value)) in PYTHON_SCALARS

    def fill(self, value: int) -> Array | None:
        """The number that every element is known to be, if there is one."""
        node = self.producers[value]
        if node.op.name in ("spread", "broadcast_to"):
            node = self.producers[node.inputs[0]]
        return self.constants.fill(node.params[0]) if node.op is CONSTANT else None


def changed_to(body: Body, nodes: Sequence[Node], outputs: tuple[int, ...]) -> Body:
    """A body of these nodes. If nothing differs it is `body`, which keeps its cache."""
    same = len(nodes) == len(body.nodes) and all(map(operator.is_, nodes, body.nodes))
    return body if same and outputs == body.outputs else Body(tuple(nodes), outputs)
