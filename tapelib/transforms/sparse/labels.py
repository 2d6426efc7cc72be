"""From a structure to its pattern, by running its ops on labels in place of numbers.

An element's label is its node in the graph. An op that only moves elements moves their labels, and
one that combines elements makes new nodes. What an op does is read from its declaration: its
`reach` if it states one, and otherwise its batching rule. Failing both, every output is taken to
read every operand, which is always safe.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.keys import Key, Shape
from tapelib.core.op import Op
from tapelib.core.storage import Window
from tapelib.ops.arrays.shapes import along, kept_shape
from tapelib.ops.declaring.batching import along_axis, broadcasting_rule, solving, stacking
from tapelib.transforms.sparse.graph import ElementGraph, Numbers, Pattern, check_size
from tapelib.transforms.sparse.structure import Structure, TapedOp

_NOTHING = np.zeros((), np.intp)


def pattern_of(structure: Structure) -> Pattern:
    graph = ElementGraph()
    inputs = [graph.nodes(shape) for shape, _ in structure.inputs]
    outputs = _follow(graph, structure, inputs)
    for labels in outputs:
        graph.link(graph.nodes(labels.shape), labels)
    return graph.pattern(sum(y.size for y in outputs), sum(x.size for x in inputs))


def _follow(graph: ElementGraph, structure: Structure, inputs: list[Numbers]) -> list[Numbers]:
    """The labels of the outputs, given those of the inputs."""
    steps = structure.steps
    values: list[Any] = inputs.copy()
    dtypes = [dtype for _, dtype in structure.inputs]
    last_use = {number: time for time, step in enumerate(steps) for number in step.operands}
    last_use.update((number, len(steps)) for _, number in structure.outputs)
    # The results of writes. Nothing else shares their labels, so the next write can reuse them.
    private: set[int | None] = set()
    for time, step in enumerate(steps):
        given = [None if number is None else values[number] for number in step.operands]
        if step.op.reach in ("write", "add"):
            number = step.operands[1]
            if number not in private or last_use[number] > time:
                given[1] = np.array(_spread(given[1], step.out_shapes[0]), order="C")
            private.add(len(values))
            results = [_write(graph, step, *given)]
        else:
            if step.op.reach == "read":
                window, index, _ = step.params
                seen = _through(window, given[0], dtypes[step.operands[0] or 0])
                results = [np.asarray(seen[index])]
            else:
                results = _rule_for(step.op)(graph, step, given) or _everything(graph, step, given)
            if not private.isdisjoint(step.operands):
                results = [labels.copy() for labels in results]
        values += results
        dtypes += step.out_dtypes
        for number in step.operands:
            if number is not None and last_use[number] == time:
                values[number] = None
    return [_spread(None if n is None else values[n], shape) for shape, n in structure.outputs]


def _spread(labels: Numbers | None, shape: Shape) -> Numbers:
    labels = _NOTHING if labels is None else labels
    return labels if labels.shape == shape else np.broadcast_to(labels, shape)


def _merged(graph: ElementGraph, parts: list[Any]) -> Numbers:
    """Labels for elements that read the same place in each of the `parts`, which broadcast."""
    first, *others = [part for part in parts if part is not None]
    if all(part is first for part in others):
        return first
    same = all(part.shape == first.shape for part in others)
    nodes = graph.nodes(first.shape if same else np.broadcast(first, *others).shape)
    for part in (first, *others):
        graph.link(nodes, part)
    return nodes


def _pooled(graph: ElementGraph, labels: Numbers, axes: Any) -> Numbers:
    """Labels for elements that read all along the `axes`, which are kept with length one."""
    nodes = graph.nodes(kept_shape(labels.shape, tuple(axis % labels.ndim for axis in axes)))
    graph.link(nodes, labels)
    return nodes


def _through(window: Window | None, labels: Any, dtype: np.dtype[Any]) -> Numbers:
    """The labels of what a window shows of a buffer of this dtype.

    The real and imaginary parts of an element have the same label.
    """
    if window is None:
        return labels
    offset, *strides = [
        distance // dtype.itemsize * _NOTHING.itemsize
        for distance in (window.offset, *window.strides)
    ]
    return Window(window.shape, _NOTHING.dtype, offset, tuple(strides)).onto(labels)


def _write(graph: ElementGraph, step: TapedOp, value: Any, buffer: Any) -> Numbers:
    (window, index, _), (dtype,) = step.params, step.out_dtypes
    target = _through(window, buffer, dtype)
    # A copy, since it may be the buffer itself, and in C order as in the op, so that the same write
    # wins where an index repeats.
    value = _NOTHING if value is None else np.array(value, order="C")
    if step.op.reach == "write" and (window is None or window.dtype == dtype):
        target[index] = value
        return buffer
    before = np.array(target[index])
    target[index] = graph.nodes(before.shape)
    # Read back, so that all the additions to one place meet in one node.
    after, added = np.asarray(target[index]), np.empty_like(before)
    added[...] = value
    graph.link(after, before)
    graph.link(after, added)
    return buffer


# A rule gets the labels of each operand, or None for a constant, and returns those of each output.
# It returns None for a call that it cannot serve.
Results = list[Numbers] | None
Rule = Callable[[ElementGraph, TapedOp, list[Any]], Results]


def _everything(graph: ElementGraph, step: TapedOp, given: list[Any]) -> list[Numbers]:
    node = graph.nodes(())
    for labels in given:
        if labels is not None:
            graph.link(node, labels)
    return [_spread(node, shape) for shape in step.out_shapes]


def _elementwise(graph: ElementGraph, step: TapedOp, given: list[Any]) -> Results:
    labels = _merged(graph, given)
    return [_spread(labels, shape) for shape in step.out_shapes]


def _gather(graph: ElementGraph, step: TapedOp, given: list[Any]) -> Results:
    moved = step.op.kernel(*given, *step.params)
    return list(map(np.asarray, moved if step.op.several_outputs else [moved]))


def _scatter(graph: ElementGraph, step: TapedOp, given: list[Any]) -> Results:
    nodes = graph.nodes(step.out_shapes[0])
    for position, labels in enumerate(given):
        if labels is not None and (pull := step.op.pull(position)) is not None:
            places = pull(nodes, (None, *step.params), Key(labels.shape, labels.dtype))
            graph.link(np.asarray(places), labels)
    return [nodes]


def _along_axes(graph: ElementGraph, step: TapedOp, given: list[Any]) -> Results:
    rule: Any = step.op.batch
    axes = step.params[rule.place]
    axes = axes if isinstance(axes, tuple) else (axes,)
    if len(given) > 1 or len(step.out_shapes) > 1:
        return None
    (labels,), (shape,) = given, step.out_shapes
    if len(shape) == labels.ndim:
        return [_spread(_pooled(graph, labels, axes), shape)]
    if len(shape) == labels.ndim - len(axes):
        return [_pooled(graph, labels, axes).reshape(shape)]
    return None


def _scan(graph: ElementGraph, step: TapedOp, given: list[Any]) -> Results:
    rule: Any = step.op.batch
    axis = step.params[rule.place] % given[0].ndim
    nodes = graph.nodes(given[0].shape, chained=True)
    graph.link(nodes, given[0])
    graph.link(nodes[along(axis, slice(1, None))], nodes[along(axis, slice(-1))])
    return [nodes]


def _stacks(graph: ElementGraph, step: TapedOp, given: list[Any]) -> Results:
    rule: Any = step.op.batch
    spare = [
        -1 if shape is None else len(shape) - rank
        for shape, rank in zip(step.shapes, rule.core_ranks, strict=True)
    ]
    if min(spare) < 0:
        return None
    parts = [
        _pooled(graph, labels, range(rank, labels.ndim)).reshape(labels.shape[:rank])
        for labels, rank in zip(given, spare, strict=True)
        if labels is not None
    ]
    stack = _merged(graph, parts)
    return [
        _spread(stack.reshape(stack.shape + (1,) * (len(shape) - max(spare))), shape)
        for shape in step.out_shapes
    ]


def _solve(graph: ElementGraph, step: TapedOp, given: list[Any]) -> Results:
    """Each column of the solution reads the whole matrix, and its own right-hand side."""
    if any(shape is not None and len(shape) < 2 for shape in step.shapes):
        return None
    parts = [
        None if labels is None else _pooled(graph, labels, axes)
        for labels, axes in zip(given, [(-2, -1), (-2,)], strict=True)
    ]
    return _elementwise(graph, step, parts)


def _matmul(graph: ElementGraph, step: TapedOp, given: list[Any]) -> Results:
    (x, y), (left, right) = given, step.shapes
    assert left is not None and right is not None, "the rule for each factor keeps the other"
    rows = None if x is None else _pooled(graph, np.atleast_2d(x), [-1])
    columns = None if y is None else _pooled(graph, y if y.ndim > 1 else y[:, None], [-2])
    missing = (-2,) * (len(left) == 1) + (-1,) * (len(right) == 1)
    return _elementwise(graph, step, [_merged(graph, [rows, columns]).squeeze(missing)])


def _convolution(graph: ElementGraph, step: TapedOp, given: list[Any]) -> Results:
    lengths = [shape[0] for shape in step.shapes if shape is not None]
    nodes, places = graph.nodes(step.out_shapes[0]), np.arange(*step.params)[:, None]
    for labels, other in zip(given, reversed(lengths), strict=True):
        if labels is not None:
            firsts, lasts = np.maximum(places - other + 1, 0), np.minimum(places, len(labels) - 1)
            if (lasts - firsts == len(labels) - 1).all():
                graph.link(nodes, _pooled(graph, labels, [0]))
            else:
                check_size(len(nodes) * min(lengths))
                taps = np.minimum(firsts + np.arange(min(lengths)), lasts)
                graph.link(nodes[:, None], labels[taps])
    return [nodes]


def _custom(graph: ElementGraph, step: TapedOp, given: list[Any]) -> Results:
    """An op's graph is that of its reverse rule, with the edges turned round."""
    if step.rule is None:
        return None
    backward = ElementGraph()
    cotangents = [backward.nodes(shape) for shape in step.out_shapes]
    gradients = _follow(backward, step.rule, cotangents)
    offset = graph.add_reversed(backward)
    for labels, gradient in zip(given, gradients, strict=True):
        if labels is not None and (reached := gradient != 0).any():
            graph.link(gradient[reached] + offset, labels[reached])
    return [np.asarray(labels + offset) for labels in cotangents]


# By an op's `reach`, by its batching rule, or by the class of that.
_RULES: dict[Any, Rule] = {
    "gather": _gather,
    "scatter": _scatter,
    "scan": _scan,
    "matmul": _matmul,
    "convolution": _convolution,
    broadcasting_rule: _elementwise,
    solving: _solve,
    along_axis: _along_axes,
    stacking: _stacks,
}


def _rule_for(op: Op) -> Rule:
    if op.custom:
        return _custom
    kinds = (op.reach or op.batch, *type(op.batch).__mro__)
    return next((_RULES[kind] for kind in kinds if kind in _RULES), _everything)
