"""Which values of a body may depend on which of its parameters.

A set of sources is an integer with one bit for each. There are two questions: what a value is
computed from, which says whether it differs between examples, and what its derivative can reach.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from tapelib.graph.composites.composite import Composite, Mask
from tapelib.graph.ir.body import Body, per_body
from tapelib.graph.ir.control import BranchOp

# For a result of a `cond`: its sources, from the predicate's number and those in either branch.
Join = Callable[[int, int, int], int]


def union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def sources_of_values(body: Body, by_derivative: bool, join: Join | None = None) -> dict[int, int]:
    """For each value, the positions of the parameters that it may depend on."""
    count, found = len(body.parameters), dict[int, int]()
    for place, node in enumerate(body.nodes):
        op, given = node.op, [found[value] for value in node.inputs]
        made: Sequence[int] | None = None
        if place < count:
            made = [1 << place]
        elif by_derivative and not op.differentiable:
            made = [0] * len(node.outputs)
        elif join and isinstance(op, BranchOp):
            branches = [through(branch, given[1:], by_derivative) for branch in node.params]
            made = [join(node.inputs[0], *pair) for pair in zip(*branches, strict=True)]
        elif isinstance(op, Composite):
            made = op.sources(given, node.params, by_derivative)
        if made is None:
            made = [union(given)] * len(node.outputs)
        for value, like, sources in zip(node.outputs, node.types, made, strict=True):
            found[value] = 0 if by_derivative and like.dtype.kind not in "fc" else sources
    return found


@per_body
def sources_of_results(body: Body, by_derivative: bool) -> tuple[int, ...]:
    found = sources_of_values(body, by_derivative)
    return tuple(found[value] for value in body.outputs)


def deciding_predicates(body: Body) -> tuple[int, ...]:
    """Those of its `cond` nodes, if a derivative can exist in one call and not in another."""
    predicates = (*dict.fromkeys(n.inputs[0] for n in body.nodes if isinstance(n.op, BranchOp)),)
    if not predicates:
        return ()
    certain = sources_of_values(body, True, lambda _, a, b: a & b)
    is_settled = tuple(certain[value] for value in body.outputs) == sources_of_results(body, True)
    return () if is_settled else predicates


def sources_on_path(body: Body, predicates: Sequence[int], outcomes: bytes) -> list[int]:
    """What the derivatives of its results reach in a call with these outcomes."""
    taken = dict(zip(predicates, outcomes, strict=True))
    found = sources_of_values(body, True, lambda predicate, a, b: a if taken[predicate] else b)
    return [found[value] for value in body.outputs]


def through(body: Body, given: Sequence[int], by_derivative: bool) -> list[int]:
    """The sources of the results, from those of the parameters."""
    places = [place for place, sources in enumerate(given) if sources]
    return [
        union(given[place] for place in places if parameters >> place & 1)
        for parameters in sources_of_results(body, by_derivative)
    ]


def through_loop(body: Body, given: Sequence[int], carried: int, by_derivative: bool) -> list[int]:
    """The same after any number of steps, if the first `carried` results come back."""
    state, rest = list(given[:carried]), given[carried:]
    while True:
        results = through(body, [*state, *rest], by_derivative)
        later = list(map(operator.or_, state, results))
        if later == state:
            return [*state, *results[carried:]]
        state = later


def as_mask(sources: Iterable[int]) -> Mask:
    return tuple(map(bool, sources))
