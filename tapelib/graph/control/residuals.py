"""How the backward pass of a step comes by each value of the forward pass that it reads.

An array that the loop writes to is never kept. Each write leaves on the stack what it overwrote,
and is undone in its turn, so the backward pass finds the array as the step did and can read it
again. What is cheap is computed again too. The rest goes on the stack.
"""

from collections.abc import Collection, Mapping

from tapelib.graph.control.stack import size_of
from tapelib.graph.ir.body import CONSTANT, PARAMETER, Body, Node, has_effects, new_value
from tapelib.graph.ir.builder import Builder
from tapelib.graph.ir.chains import links

_CHEAP = frozenset(
    """
    absolute add bitwise_and bitwise_or cast clip conjugate equal greater greater_equal invert less
    less_equal logical_and logical_not logical_or maximum minimum multiply negative not_equal select
    subtract times truncate _squared
    """.split()  # noqa: SIM905
)
# No value is computed again through more ops than this in a row.
_DEEPEST = 8


class Residuals:
    """`given` are the parameters that the backward pass may have for nothing. `ends` has, by a
    parameter, the result that the backward pass may have, and may take back to that parameter.
    """

    def __init__(self, body: Body, given: Collection[int], ends: Mapping[int, int]) -> None:
        self.types, self._given = body.types(), given
        self.producers = {value: node for node in body.nodes for value in node.outputs}
        self.times = {value: time for time, node in enumerate(body.nodes) for value in node.outputs}
        # For each version of such an array: its parameter, and the time of the next write.
        self.versions: dict[int, tuple[int, float]] = {}
        for start, end in ends.items():
            self._find_chain(start, end)
        self.begin()

    def begin(self) -> None:
        """Forget what was asked for."""
        # The backward pass so far, the parameters that it turns out to need, and the versions that
        # the backward pass of a loop or a branch has given.
        self.builder = Builder()
        self.builder.types.update(self.types)
        self.restored: dict[int, int] = {}
        self.needed: set[int] = set()
        # By a value that goes on the stack, its number when it comes off again.
        self.pushed: dict[int, int] = {}
        self._known: dict[int, int] = {}

    def _find_chain(self, start: int, value: int) -> None:
        found, until = {}, float("inf")
        while (earlier := self._earlier(value)) is not None:
            found[value], until, value = (start, until), self.times[value], earlier
        if value == start and start not in self._given:
            self.versions |= {**found, start: (start, until)}

    def _earlier(self, value: int) -> int | None:
        node = self.producers[value]
        operand = links(node).get(node.outputs.index(value))
        return None if operand is None or "restates" in node.op.traits else node.inputs[operand]

    def _is_present(self, value: int, time: float) -> bool:
        return value in self.versions and self.times[value] <= time < self.versions[value][1]

    def fetched(self, value: int, time: float) -> int:
        """Its number in the backward pass, which has undone all writes after this time."""
        if self._is_present(value, time) or value in self._given:
            self.needed.add(self.versions[value][0] if value in self.versions else value)
            return self.restored.get(value, value)
        if value not in self._known:
            node = self.producers[value]
            if value in self._to_push(value, time, _DEEPEST, {}):
                self._known[value] = self.pushed[value] = new_value()
                self.builder.types[self._known[value]] = self.types[value]
            else:
                inputs = tuple([self.fetched(x, time) for x in node.inputs])
                [self._known[value]] = self.builder.keep(
                    node._replace(inputs=inputs, outputs=(new_value(),))
                )
        return self._known[value]

    def _to_push(self, value: int, time: float, depth: int, seen: dict[int, set[int]]) -> set[int]:
        """The least that would have to go on the stack for its sake."""
        node = self.producers[value]
        if value in self._known or value in self._given or node.op is CONSTANT:
            return set()
        if self._is_present(value, time):
            return set()
        if value not in seen:
            seen[value] = {value}
            if depth and _is_cheap(node):
                parts = [self._to_push(x, time, depth - 1, seen) for x in node.inputs]
                inner = set().union(*parts)
                if sum(size_of(self.types[x]) for x in inner) <= size_of(self.types[value]):
                    seen[value] = inner
        return seen[value]


def _is_cheap(node: Node) -> bool:
    op = node.op
    if op is PARAMETER or op.several_outputs or op.hands_down is not None or has_effects(node):
        return False
    return op.name in _CHEAP or "moves" in op.traits or "view" in op.traits
