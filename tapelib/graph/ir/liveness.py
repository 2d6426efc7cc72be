"""Finding out when a value is dead, and when a write may reuse the memory of its array."""

import collections
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tapelib.graph.ir.body import Body, Node, has_effects, per_body
from tapelib.graph.ir.chains import has_writes, origins
from tapelib.graph.ir.control import BranchOp, LoopOp
from tapelib.ops.declaring.rules import Elementwise

# Pairs of the place of an operand or a parameter, and that of a result.
Chains = tuple[tuple[int, int], ...]


def last_uses(nodes: Sequence[Node], outputs: Collection[int]) -> list[list[int]]:
    """For each node, the values that nothing needs after it."""
    needed, found = set(outputs), []
    for node in reversed(nodes):
        dead = [v for v in dict.fromkeys((*node.inputs, *node.outputs)) if v not in needed]
        needed.update(dead)
        found.append(dead)
    return found[::-1]


class InPlace(NamedTuple):
    body: Body
    # The parameters that it may write to. Whoever runs it has to own those.
    owned: list[int]
    # By the results of a loop or a branch, the operands that it may write to.
    donated: dict[tuple[int, ...], list[int]]
    # The results of writes, and of loops and branches that write, which are new arrays.
    written: set[int]


@per_body
def with_writes_in_place(body: Body, carried: int | Chains = 0, nested: bool = False) -> InPlace:
    """The body with the flags of its reads and writes set, by the rule that eager code follows.

    A write takes over the array that an earlier write made, if all that has used it since is small
    reads, which are then copied out. So each costs its slice. With `nested`, the loops and branches
    that write take part in that, and an op that makes a new array may read any amount.

    In a loop, the first `carried` results come back as the first parameters. Those that always
    come from a write can be taken over too. For a branch, `carried` pairs parameters with results.
    """
    uses: dict[int, list[int]] = collections.defaultdict(list)
    sizes = {v: math.prod(like.shape) for v, like in body.types().items()}
    for place, node in enumerate(body.nodes):
        for value in node.inputs:
            uses[value].append(place)
    returned, nodes = collections.Counter(body.outputs), list(body.nodes)
    taken = [_taken_by(node, nested) for node in nodes]
    written = {n.outputs[r] for n, pairs in zip(nodes, taken, strict=True) for _, r in pairs}
    donated: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)

    def is_small_read(node: Node, value: int) -> bool:
        if node.op.reach != "read" or value in node.inputs[1:]:
            return False
        return not node.types[0].shape or 4 * sizes[node.outputs[0]] < sizes[value]

    def leave_no_alias(value: int, places: list[int]) -> bool:
        """If they can, the reads among these uses are made to copy."""
        reads = [place for place in places if is_small_read(nodes[place], value)]
        others = [nodes[place] for place in set(places).difference(reads)]
        if others and not (nested and all(value not in _kept_by(node) for node in others)):
            return False
        for place in reads:
            set_flag(place)
        return True

    def set_flag(place: int) -> None:
        nodes[place] = nodes[place]._replace(params=(*nodes[place].params[:2], True))

    owned = []
    is_branch = isinstance(carried, tuple)
    for position, place in carried if isinstance(carried, tuple) else enumerate(range(carried)):
        result = body.outputs[place]
        is_own = result in written or (is_branch and result == nodes[position].outputs[0])
        if is_own and returned[result] == 1 and leave_no_alias(result, uses[result]):
            owned.append(position)
    for value in written | {body.nodes[position].outputs[0] for position in owned}:
        if uses[value] and not returned[value]:
            *reads, last = uses[value]
            positions = [p for p, _ in taken[last] if nodes[last].inputs[p] == value]
            if positions and (last not in reads) and leave_no_alias(value, reads):
                if nodes[last].op.hands_down is None:
                    donated[nodes[last].outputs] += positions
                else:
                    set_flag(last)
    return InPlace(Body(tuple(nodes), body.outputs), owned, donated, written)


def _taken_by(node: Node, nested: bool) -> Chains:
    """The operands that it writes to if it may, each with the result that then has its memory."""
    if node.op.hands_down is not None:
        return ((1, 0),)
    if nested and isinstance(node.op, BranchOp):
        return tuple((1 + place, result) for place, result in owned_by_branches(*node.params))
    if nested and isinstance(op := node.op, LoopOp):
        step = with_writes_in_place(node.params[op.step_place], op.counts(node.params)[0], True)
        return tuple((place, place) for place in step.owned)
    return ()


@per_body
def owned_by_branches(first: Body, second: Body) -> Chains:
    """The parameters that both may write to in place, each with its result."""
    if not (has_writes(first) or has_writes(second)):
        return ()
    pairs = enumerate(zip(origins(first), origins(second), strict=True))
    chains = tuple({a: result for result, (a, b) in pairs if a is not None and a == b}.items())
    while True:
        owned = [with_writes_in_place(body, chains, True).owned for body in (first, second)]
        if (kept := tuple(x for x in chains if x[0] in owned[0] and x[0] in owned[1])) == chains:
            return chains
        chains = kept


def is_fresh(node: Node) -> bool:
    """Whether the node's result is sure to be a new array."""
    op = node.op
    return "fresh" in op.traits or (isinstance(op, Elementwise) and "view" not in op.traits)


def _kept_by(node: Node) -> Collection[int]:
    """The operands whose memory a result of the node may show."""
    if is_fresh(node) or (node.op.reach == "read" and not node.types[0].shape):
        return ()
    if isinstance(node.op, BranchOp):
        return [node.inputs[1 + place] for body in node.params for place in _escaping(body)]
    if isinstance(op := node.op, LoopOp):
        places = {*range(op.counts(node.params)[0]), *_escaping(node.params[op.step_place])}
        return [node.inputs[place] for place in places]
    return node.inputs


@per_body
def _escaping(body: Body) -> list[int]:
    """The parameters whose memory a result may show."""
    shown = set(body.outputs)
    for node in reversed(body.nodes):
        if has_effects(node) or not shown.isdisjoint(node.outputs):
            shown.update(_kept_by(node))
    return [place for place, node in enumerate(body.parameters) if node.outputs[0] in shown]
