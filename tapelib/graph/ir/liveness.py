"""Finding out when a value is dead, and when a write may reuse the memory of its array."""

import collections
import math
from collections.abc import Collection, Sequence

from tapelib.graph.ir.body import Body, Node


def last_uses(nodes: Sequence[Node], outputs: Collection[int]) -> list[list[int]]:
    """For each node, the values that nothing needs after it."""
    needed, found = set(outputs), []
    for node in reversed(nodes):
        dead = [v for v in dict.fromkeys((*node.inputs, *node.outputs)) if v not in needed]
        needed.update(dead)
        found.append(dead)
    return found[::-1]


def with_writes_in_place(body: Body, carried: int = 0) -> tuple[Body, list[int]]:
    """The body with the flags of its reads and writes set, by the rule that eager code follows.

    A write takes over the array that an earlier write made, if all that has used it since is small
    reads, which are then copied out. So each costs its slice.

    In a loop, the first `carried` results come back as the first parameters. Those that always
    come from a write can be taken over too, and their positions are returned: the loop has to
    start with copies of them.
    """
    uses: dict[int, list[int]] = collections.defaultdict(list)
    sizes = {}
    for place, node in enumerate(body.nodes):
        for value in node.inputs:
            uses[value].append(place)
        if node.types:
            sizes[node.outputs[0]] = math.prod(node.types[0].shape)
    returned = collections.Counter(body.outputs)
    written = {node.outputs[0] for node in body.nodes if node.op.hands_down is not None}
    nodes = list(body.nodes)

    def is_small_read(node: Node, value: int) -> bool:
        if node.op.reach != "read" or value in node.inputs[1:]:
            return False
        return not node.types[0].shape or 4 * sizes[node.outputs[0]] < sizes[value]

    def only_small_reads(value: int, places: list[int]) -> bool:
        return all(is_small_read(nodes[place], value) for place in places)

    def set_flags(places: list[int]) -> None:
        for place in places:
            nodes[place] = nodes[place]._replace(params=(*nodes[place].params[:2], True))

    owned = []
    for position, result in enumerate(body.outputs[:carried]):
        if result in written and returned[result] == 1 and only_small_reads(result, uses[result]):
            set_flags(uses[result])
            owned.append(position)
    for value in written | {body.nodes[position].outputs[0] for position in owned}:
        if uses[value] and not returned[value]:
            *reads, last = uses[value]
            takes_it = nodes[last].op.hands_down is not None and nodes[last].inputs[1] == value
            if takes_it and only_small_reads(value, reads):
                set_flags(uses[value])
    return Body(tuple(nodes), body.outputs), owned
