"""Merging loops that go through the same states.

A loop's derivative runs the loop again: to keep what the backward pass reads, to count the steps,
or to carry tangents. One loop can give the results of both.
"""

import collections
import itertools
from collections.abc import Sequence

from tapelib.graph.ir.body import CONSTANT, Body, Node, new_value, parameter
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
        if not is_loop(node):
            return None
        starts = node.inputs[: max(_carried(node), 1)]
        earlier = {loop for value in starts for loop in self._loops[value][-_MOST_CANDIDATES:]}
        loops = map(
            rewriter.producers.__getitem__, sorted(earlier, key=rewriter.places.__getitem__)
        )
        for first in itertools.islice(
            (x for x in loops if _may_match(x, node, rewriter)), _MOST_TRIES
        ):
            if (ahead := rewriter.needed_ahead(first, node.inputs)) is None:
                continue
            if (found := _merged(first, node)) is not None:
                rewriter.widen(first, found[0], ahead)
                return found[1]
        for value in dict.fromkeys(starts):
            self._loops[value] += node.outputs[:1]
        return None


def is_loop(node: Node) -> bool:
    return node.op.name in ("scan", "while_loop")


def with_shared_loops(body: Body) -> Body:
    return Rewriter(body, [CommonSubexpressions(), SharedLoops()]).run()


def _carried(loop: Node) -> int:
    return int(loop.params[1]) if loop.op.name == "scan" else len(loop.outputs)


def _operands(loop: Node) -> list[_Operand]:
    carried = _carried(loop)
    varying = carried + (loop.params[2] if loop.op.name == "scan" else 0)
    return [((n >= carried) + (n >= varying), value) for n, value in enumerate(loop.inputs)]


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
    bodies = [body for body in loop.params if type(body) is Body]
    read = {value for body in bodies for node in body.nodes for value in node.inputs}
    pairs = (zip(body.parameters, loop.inputs, strict=True) for body in bodies)
    return {value for pair in pairs for node, value in pair if node.outputs[0] in read}


def _merged(first: Node, second: Node) -> tuple[Node, list[int]] | None:
    """One loop for both, and its values for the second's results, if one has the other's state."""
    is_scan, count, other = first.op.name == "scan", _carried(first), _carried(second)
    states = count + other
    inits = [*first.inputs[:count], *second.inputs[:other]]
    rest = sorted({x for loop in (first, second) for x in _operands(loop) if x[0]})

    # Two parts of the state are taken to be equal if they start so, until a step shows otherwise.
    leaders = _first_equal(inits)
    while True:
        shared = set(leaders[:count]), set(leaders[count:])
        if not (shared[0] <= shared[1] or shared[1] <= shared[0]):
            return None
        body = _joint(first, second, 0 if is_scan else 1, leaders, rest)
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
    if is_scan:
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
    loops, count = (first, second), _carried(first)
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
    names, outputs = {node.name for node in nodes}, []
    for loop, state in zip(loops, (leaders[:count], leaders[count:]), strict=True):
        body: Body = loop.params[which]
        arguments = [*[given[n] for n in state], *[others[x] for x in _operands(loop) if x[0]]]
        new = {node.outputs[0]: x for node, x in zip(body.parameters, arguments, strict=True)}
        for node in body.nodes[len(arguments) :]:
            name, made = node.name, tuple([new_value() for _ in node.outputs])
            while name in names:
                name += "_1"
            names.add(name)
            inputs = tuple([new[value] for value in node.inputs])
            nodes.append(node._replace(inputs=inputs, outputs=made, name=name))
            new.update(zip(node.outputs, made, strict=True))
        outputs += [new[value] for value in body.outputs]
    return with_shared_loops(Body(tuple(nodes), tuple(outputs)))


def _restricted(body: Body, places: Sequence[int], outputs: Sequence[int]) -> Body:
    parameters = body.parameters
    return Body((*[parameters[n] for n in places], *body.nodes[len(parameters) :]), tuple(outputs))
