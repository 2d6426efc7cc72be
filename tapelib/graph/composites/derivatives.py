"""The bodies that give a whole function's derivatives, traced from the function's own body.

Tracing a derivative traces the function again. Whatever of that is among the function's results
is then taken from them, so a function that also returns its *residuals* does no work twice.
"""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapelib.autodiff.limits.forward import LimitAccumulator
from tapelib.autodiff.reverse.backward import backward
from tapelib.autodiff.tape import Tape
from tapelib.core.op import Array
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor
from tapelib.graph.composites.composite import Mask, chosen
from tapelib.graph.composites.dependence import sources_of_values
from tapelib.graph.composites.replay import replay
from tapelib.graph.ir.body import CONSTANT, PARAMETER, Body, Node, has_effects, new_value, parameter
from tapelib.graph.ir.control import LoopOp
from tapelib.graph.passes.pruning import without_dead_code
from tapelib.graph.passes.shared_loops import with_shared_loops
from tapelib.graph.tracing.tracer import trace_body
from tapelib.ops.declaring.registry import op_named
from tapelib.ops.results.inference import ArrayType

# Each result of an op costs microseconds, so several small residuals of one type go as a stack.
_FEW, _SMALL = 2, 1024

# Takes the function, its arguments and the seeds. Gives its results, and derivatives or None.
_Mode = Callable[[Any, Sequence[Tensor], Sequence[Tensor]], tuple[list[Tensor], list[Any]]]


class Derivative(NamedTuple):
    # It takes the function's parameters and then the seeds, and gives the derivatives that exist.
    body: Body
    exists: Mask
    # For each of its values that the function has too, the function's number for that.
    twins: dict[int, int]


def reverse(body: Body, wanted: Mask, seeded: Mask, examples: Sequence[Array]) -> Derivative:
    """The cotangents of the `wanted` parameters, from those of the `seeded` results."""

    def mode(f: Any, xs: Sequence[Tensor], gs: Sequence[Tensor]) -> Any:
        tape = Tape()
        keys = [ensure_key(x) if flag else None for x, flag in zip(xs, wanted, strict=True)]
        for key in filter(None, keys):
            tape.watch(key)
        values = tape.around(f, xs)
        targets = map(ensure_key, chosen(values[: len(seeded)], seeded))
        return values, backward(tape.entries(), list(zip(targets, gs, strict=True)), keys)

    return _traced(body, mode, chosen(body.output_types, seeded), examples)


def forward(body: Body, seeded: Mask, wanted: Mask, examples: Sequence[Array]) -> Derivative:
    """The tangents of the `wanted` results, from those of the `seeded` parameters."""

    def mode(f: Any, xs: Sequence[Tensor], ts: Sequence[Tensor]) -> Any:
        accumulator = LimitAccumulator()
        for x, tangent in zip(chosen(xs, seeded), ts, strict=True):
            accumulator.watch(ensure_key(x), tangent)
        values = accumulator.around(f, xs)
        pairs = zip(values, wanted, strict=False)
        return values, [accumulator.tangent(y._key) if flag else None for y, flag in pairs]

    return _traced(body, mode, chosen(body.parameter_types, seeded), examples)


def _traced(body: Body, mode: _Mode, seeds: list[ArrayType], examples: Any) -> Derivative:
    inner = [v for node in body.nodes if node.inputs for v in node.outputs]
    exposed, count = Body(body.nodes, (*body.outputs, *inner)), len(body.parameters)
    exists: list[bool] = []

    def both(*tensors: Tensor) -> list[Tensor]:
        values, found = mode(lambda xs: replay(exposed, xs), tensors[:count], tensors[count:])
        exists.extend(derivative is not None for derivative in found)
        return [*values[len(body.outputs) :], *chosen(found, exists)]

    whole = trace_body(both, [*body.parameter_types, *seeds], examples, every_rule=True)
    if any(isinstance(node.op, LoopOp) for node in body.nodes):
        # Then a loop that repeats one of the function's gives twins too.
        whole = with_shared_loops(without_dead_code(whole))
    computed = {v for node in whole.nodes if node.inputs for v in node.outputs}
    pairs = [pair for pair in zip(whole.outputs, inner, strict=False) if pair[0] in computed]
    twins = dict(reversed(pairs))
    return Derivative(Body(whole.nodes, whole.outputs[len(inner) :]), tuple(exists), twins)


def _still_to_run(derivative: Derivative, is_given: Callable[[Node, int], bool]) -> Iterator[Node]:
    """The nodes that it needs, last first. `is_given` is asked about the twins that those use."""
    body, _, twins = derivative
    needed = set(body.outputs)
    for node in reversed(body.nodes[len(body.parameters) :]):
        missing = [
            v for v in node.outputs if v in needed and not (v in twins and is_given(node, v))
        ]
        # The function's own warnings have been given, but not yet those of a rule.
        if missing or (twins.keys().isdisjoint(node.outputs) and has_effects(node)):
            needed.update(node.inputs)
            yield node


def with_loops_ahead(body: Body, derivative: Derivative) -> tuple[Body, Derivative]:
    """Give the function those of the derivative's loops that need no seeds.

    They repeat its own loops, to keep or count the steps, and can then be merged with those.
    """
    twins, added = dict(derivative.twins), []
    pairs = zip(derivative.body.parameters, body.parameters, strict=False)
    given = {theirs.outputs[0]: ours.outputs[0] for theirs, ours in pairs}
    constants = {node.outputs[0]: node for node in derivative.body.nodes if node.op is CONSTANT}
    for node in without_dead_code(derivative.body).nodes:
        if not isinstance(node.op, LoopOp) or twins.keys() >= set(node.outputs):
            continue
        if all(value in twins or value in given or value in constants for value in node.inputs):
            for value in node.inputs:
                if value in constants and value not in given:
                    given[value] = value
                    added.append(constants[value]._replace(name=f"ahead/{value}"))
            inputs = tuple(given[v] if v in given else twins[v] for v in node.inputs)
            added.append(node._replace(inputs=inputs, name=f"ahead/{new_value()}"))
            twins.update({value: value for value in node.outputs if value not in twins})
    return Body((*body.nodes, *added), body.outputs), derivative._replace(twins=twins)


def with_residuals(body: Body, derivative: Derivative, predicates: Sequence[int]) -> Body:
    """The body with further results: the values that the derivative reads, and the `predicates`."""
    producers = {value: node for node in derivative.body.nodes for value in node.outputs}
    kept: dict[int, None] = {}

    def keep(node: Node, value: int) -> bool:
        worthwhile = not _is_view(node, producers[node.inputs[0]])
        if worthwhile:
            kept[derivative.twins[value]] = None
        return worthwhile

    collections.deque(_still_to_run(derivative, keep), maxlen=0)
    types, sources, results = body.types(), sources_of_values(body, True), set(body.outputs)
    # A stack of values with different sources would connect each to all, in a higher derivative.
    groups = collections.defaultdict(list)
    for value in kept:
        if value not in results:
            groups[types[value], sources[value]].append(value)
    stacks, outputs = [], list(body.outputs)
    for (like, _), values in groups.items():
        if len(values) > _FEW and math.prod(like.shape) <= _SMALL:
            stacks.append(_stacked(values, like))
            values = list(stacks[-1].outputs)
        outputs += values
    if predicates:
        stacks.append(_stacked(predicates, types[predicates[0]]))
        outputs += stacks[-1].outputs
    return Body((*body.nodes, *stacks), tuple(outputs))


def _stacked(values: Sequence[int], row: ArrayType) -> Node:
    like, made = ArrayType((len(values), *row.shape), row.dtype), new_value()
    return Node(op_named("stack"), tuple(values), (0,), (made,), (like,), f"residuals/{made}")


def _is_view(node: Node, source: Node) -> bool:
    """Whether its result costs nothing to make again, and its operand no more to keep."""
    if "view" not in node.op.traits:
        return False
    index = node.params[1] if node.op.is_indexing else ()
    parts = index if type(index) is tuple else [index]
    if any(type(part) in (np.ndarray, ArrayType) for part in parts):
        return False
    [whole] = (t for v, t in zip(source.outputs, source.types, strict=True) if v == node.inputs[0])
    is_large = 4 * math.prod(node.types[0].shape) >= math.prod(whole.shape)
    return is_large or source.op in (PARAMETER, CONSTANT)


def from_results(body: Body, derivative: Derivative) -> tuple[Body, tuple[int, ...]]:
    """The derivative as a body that reuses the function's results, and what that body takes:
    places in the list of the function's results, its parameters and the seeds.
    """
    types, twins = body.types(), derivative.twins
    results = [parameter(like, f"result/{n}") for n, like in enumerate(body.output_types)]
    known = {value: node.outputs[0] for value, node in zip(body.outputs, results, strict=True)}
    rows = []
    for node in body.nodes:
        if node.op.name == "stack" and node.params == (0,) and node.outputs[0] in known:
            for row, value in enumerate(node.inputs):
                if value not in known and types[value].dtype == node.types[0].dtype:
                    known[value] = made = new_value()
                    read = (known[node.outputs[0]],), (None, row, False), (made,), (types[value],)
                    rows.append(Node(op_named("getitem"), *read, f"row/{made}"))

    def renamed(values: Sequence[int]) -> tuple[int, ...]:
        return tuple([known.get(twins.get(value, -1), value) for value in values])

    needed = list(_still_to_run(derivative, lambda _, value: twins[value] in known))
    nodes = [node._replace(inputs=renamed(node.inputs)) for node in reversed(needed)]
    outputs = renamed(derivative.body.outputs)
    used = {*outputs, *(value for node in nodes for value in node.inputs)}
    rows = [node for node in rows if node.outputs[0] in used]
    used.update(node.inputs[0] for node in rows)
    offered = [*results, *derivative.body.parameters]
    places = tuple(place for place, node in enumerate(offered) if node.outputs[0] in used)
    return Body((*[offered[place] for place in places], *rows, *nodes), outputs), places
