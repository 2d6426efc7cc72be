"""Merging loops that go through the same states, and branches that write to the same array.

A loop's derivative runs the loop again: to keep what the backward pass reads, to count the steps,
or to carry tangents. One loop can give the results of both.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from tapelib.graph.ir.body import CONSTANT, Body, Node, NodeNames, bodies_in, inlined, parameter
from tapelib.graph.ir.builder import Builder
from tapelib.graph.ir.chains import has_writes, links
from tapelib.graph.ir.control import BranchOp, LoopOp
from tapelib.graph.ir.rewriter import Outcome, Rewriter
from tapelib.graph.passes.pruning import CommonSubexpressions

# How many earlier loops with an operand in common are looked at, and how many of those are compared
# step by step, so that the time stays linear.
_MOST_CANDIDATES, _MOST_TRIES = 64, 8

# An operand's kind (0 for the state, 1 for what is stepped along, 2 for the rest) and its value.
_Operand = tuple[int, int]


class SharedLoops:
    """It follows `CommonSubexpressions`, and like it remembers the nodes that it lets pass."""

    def __init__(self) -> None:
        # By an operand, a result of each loop that starts from it.
        self._loops: dict[int, list[int]] = collections.defaultdict(list)

    def __call__(self, node: Node, rewriter: Rewriter) -> Outcome:
        if not isinstance(node.op, LoopOp):
            return None
        starts = node.inputs[: max(node.op.counts(node.params)[0], 1)]
        earlier = {loop for value in starts for loop in self._loops[value][-_MOST_CANDIDATES:]}
        loops = map(
            rewriter.producers.__getitem__, sorted(earlier, key=rewriter.places.__getitem__)
        )
        likely = (loop for loop in loops if _may_match(loop, node, rewriter))
        for first in itertools.islice(likely, _MOST_TRIES):
            if (ahead := rewriter.needed_ahead(first, node.inputs)) is None:
                continue
            if (found := _merged(node.op, first, node)) is not None:
                rewriter.widen(first, found[0], ahead)
                return found[1]
        for value in dict.fromkeys(starts):
            self._loops[value] += node.outputs[:1]
        return None


class SharedBranches:
    """A branch joins an earlier one on the same predicate, if that writes to an array it takes.

    That of the tangents would otherwise need a copy of the array as it was.
    """

    def __init__(self) -> None:
        # By a predicate and an array that is written to, a result of the branch.
        self._writers: dict[tuple[int, int], int] = {}

    def __call__(self, node: Node, rewriter: Rewriter) -> Outcome:
        if not isinstance(node.op, BranchOp):
            return None
        predicate, *operands = node.inputs
        for writer in filter(None, (self._writers.get((predicate, x)) for x in operands)):
            first = rewriter.producers[writer]
            if (
                first.device == node.device
                and (ahead := rewriter.needed_ahead(first, node.inputs)) is not None
            ):
                both, results = _both_branches(first, node, rewriter)
                rewriter.widen(first, both, ahead)
                return results
        if any(map(has_writes, node.params)):
            for result, operand in links(node).items():
                self._writers[predicate, node.inputs[operand]] = node.outputs[result]
        return None


def _both_branches(first: Node, second: Node, rewriter: Rewriter) -> tuple[Node, list[int]]:
    """One branch for both, and its values for the second's results."""
    operands, bodies = list(dict.fromkeys([*first.inputs[1:], *second.inputs[1:]])), []
    for ours, theirs in zip(first.params, second.params, strict=True):
        builder = Builder()
        given = dict(
            zip(
                operands, builder.parameters(map(rewriter.types.__getitem__, operands)), strict=True
            )
        )
        # The later one reads each version of the array in its turn, before that is overwritten.
        results = builder.inline(theirs, [given[x] for x in second.inputs[1:]])
        results = builder.inline(ours, [given[x] for x in first.inputs[1:]]) + results
        bodies.append(with_shared_loops(builder.body(results)))
    outputs, types, count = (
        first.outputs + second.outputs,
        first.types + second.types,
        len(first.types),
    )
    same = _first_equal(list(zip(*[body.outputs for body in bodies], strict=True)))
    kept = [place for place, earliest in enumerate(same) if place < count or place == earliest]
    both = first._replace(
        inputs=(first.inputs[0], *operands),
        params=tuple(Body(x.nodes, tuple(x.outputs[place] for place in kept)) for x in bodies),
        outputs=tuple(outputs[place] for place in kept),
        types=tuple(types[place] for place in kept),
    )
    return both, [outputs[place] for place in same[count:]]


def with_shared_loops(body: Body) -> Body:
    return Rewriter(body, [CommonSubexpressions(), SharedLoops(), SharedBranches()]).run()


def _operands(loop: Any) -> list[_Operand]:
    parts = loop.op.split(loop.inputs, loop.params)
    return [(kind, value) for kind, part in enumerate(parts) for value in part]


def _may_match(first: Node, second: Node, rewriter: Rewriter) -> bool:
    """A quick test. Loops that each take something the other does not are seldom the same."""
    if (first.op, first.params[3:], first.device) != (second.op, second.params[3:], second.device):
        return False
    a, b = (
        {value for value in loop.inputs if rewriter.producers[value].op is not CONSTANT}
        for loop in (first, second)
    )
    used = _used(first)
    return a & used <= b or b <= a


def _used(loop: Node) -> set[int]:
    bodies = bodies_in(loop.params)
    read = {value for body in bodies for node in body.nodes for value in node.inputs}
    pairs = (zip(body.parameters, loop.inputs, strict=True) for body in bodies)
    return {value for pair in pairs for node, value in pair if node.outputs[0] in read}


def _merged(op: LoopOp, first: Node, second: Node) -> tuple[Node, list[int]] | None:
    """One loop for both, and its values for the second's results, if one has the other's state."""
    (count, _), (other, _) = op.counts(first.params), op.counts(second.params)
    states = count + other
    inits = [*first.inputs[:count], *second.inputs[:other]]
    rest = sorted({x for loop in (first, second) for x in _operands(loop) if x[0]})

    # Two parts of the state are taken to be equal if they start so, until a step shows otherwise.
    leaders = _first_equal(inits)
    while True:
        shared = set(leaders[:count]), set(leaders[count:])
        if not (shared[0] <= shared[1] or shared[1] <= shared[0]):
            return None
        body = _joint(first, second, op.step_place, leaders, rest)
        split = len(first.outputs)
        after = [*body.outputs[:count], *body.outputs[split:][:other]]
        refined = _first_equal(list(zip(leaders, after, strict=True)))
        if refined == leaders:
            break
        leaders = refined

    kept = [n for n in range(states) if n < count or leaders[n] == n]
    places = [*kept, *range(states, states + len(rest))]
    # Each result of the new loop, as a place among those of the first and then the second.
    results = [n if n < count else split + n - count for n in kept]
    ys = [*range(count, split), *range(split + other, len(body.outputs))]
    same = [ys[n] for n in _first_equal([body.outputs[n] for n in ys])]
    results += [n for n, earliest in zip(ys, same, strict=True) if n < split or n == earliest]
    step = _restricted(body, places, [body.outputs[n] for n in results])
    if not op.is_open:
        params = (step, len(kept), sum(kind == 1 for kind, _ in rest), *first.params[3:])
    else:
        test = _joint(first, second, 0, leaders, rest)
        if len(set(test.outputs)) > 1:
            return None
        params = (_restricted(test, places, test.outputs[:1]), step)

    outputs, types = (*first.outputs, *second.outputs), (*first.types, *second.types)
    loop = first._replace(
        inputs=(*[inits[n] for n in kept], *[value for _, value in rest]),
        params=params,
        outputs=tuple(outputs[n] for n in results),
        types=tuple(types[n] for n in results),
    )
    state = [loop.outputs[kept.index(leader)] for leader in leaders[count:]]
    return loop, [*state, *[outputs[n] for n in same[split - count :]]]


def _first_equal(items: Sequence[object]) -> list[int]:
    seen: dict[object, int] = {}
    return [seen.setdefault(item, place) for place, item in enumerate(items)]


def _joint(first: Node, second: Node, which: int, leaders: list[int], rest: list[_Operand]) -> Body:
    """A body of each loop side by side, with what they have in common computed once.

    It takes both states, of which it reads only the `leaders`, and then the `rest`.
    """
    loops, count = (first, second), sum(not kind for kind, _ in _operands(first))
    types = {
        operand: like
        for loop in loops
        for operand, like in zip(_operands(loop), loop.params[which].parameter_types, strict=True)
    }
    taken = [*[x for loop in loops for x in _operands(loop) if not x[0]], *rest]
    nodes = [
        parameter(types[x], f"{('state', 'x', 'shared')[x[0]]}/{n}") for n, x in enumerate(taken)
    ]
    given = [node.outputs[0] for node in nodes]
    others = dict(zip(rest, given[len(leaders) :], strict=True))
    names, outputs = NodeNames(nodes), list[int]()
    # The second goes first, as in `_both_branches`.
    for loop, state in ((second, leaders[count:]), (first, leaders[:count])):
        arguments = [*[given[n] for n in state], *[others[x] for x in _operands(loop) if x[0]]]
        copies, results = inlined(loop.params[which], arguments, names)
        nodes += copies
        outputs = results + outputs
    return with_shared_loops(Body(tuple(nodes), tuple(outputs)))


def _restricted(body: Body, places: Sequence[int], outputs: Sequence[int]) -> Body:
    parameters = body.parameters
    return Body((*[parameters[n] for n in places], *body.nodes[len(parameters) :]), tuple(outputs))
