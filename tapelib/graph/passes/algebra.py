"""Rewrites that change no value and no derivative.

That rules out much that looks safe. `x * 0` is NaN for an infinite x, `x + 0.0` loses the sign of
-0.0, and a complex `x * 1` makes a NaN of `inf * 0`.
"""

import functools
from collections.abc import Callable

import numpy as np

from tapelib.core.op import Array
from tapelib.core.overrides import OPS
from tapelib.graph.ir.body import Node
from tapelib.graph.ir.rewriter import Outcome, Rewrite, Rewriter

# By the type of a node, and the type of the producer of one of its inputs or "" for any.
_RULES: dict[str, dict[str, list[Rewrite]]] = {}
_FILLED = "constant spread broadcast_to"
_PRODUCTS, _QUOTIENTS, _SUMS = "multiply times", "divide over", "add subtract"


def algebra(node: Node, rewriter: Rewriter) -> Outcome:
    rules = _RULES.get(node.op.name)
    if rules is None:
        return None
    candidates = rules.get("", [])
    for value in node.inputs:
        if (producer := rewriter.producers[value].op.name) in rules:
            candidates = candidates + rules[producer]
    for rule in candidates:
        if (outcome := rule(node, rewriter)) is not None:
            return outcome
    return None


def _rule(*op_types: str, after: str = "") -> Callable[[Rewrite], Rewrite]:
    """Try a rule on these ops. `after` saves time: one of those must have given an input."""

    def enter(rule: Rewrite) -> Rewrite:
        for op_type in " ".join(op_types).split():
            for producer in after.split() or [""]:
                _RULES.setdefault(op_type, {}).setdefault(producer, []).append(rule)
        return rule

    return enter


def _source(value: int, op_types: str, user: Node, rewriter: Rewriter) -> Node | None:
    """The node that gives `value`, if it is of such a type and on the same device as its user."""
    node = rewriter.producers[value]
    fits = node.op.name in op_types.split() and node.device == user.device
    return node if fits and not rewriter.is_weak(node.inputs[0]) else None


def _just(value: int, node: Node, rewriter: Rewriter) -> Outcome:
    """`value` in place of the node, unless the node changes its type or moves it to a device."""
    if rewriter.types[value] != node.types[0] or rewriter.producers[value].device != node.device:
        return None
    return None if rewriter.is_weak(value) else [value]


def _as(ufunc: np.ufunc, node: Node, *inputs: int) -> Node:
    return Node(OPS[ufunc], inputs, (), *node[3:])


def _negated(value: int, user: Node, rewriter: Rewriter) -> int | None:
    """The x of `-x`, if it has the dtype of its user: -x may wrap round in a narrower one."""
    negative = _source(value, "negative", user, rewriter)
    return negative.inputs[0] if negative and negative.types[0][1] == user.types[0][1] else None


@_rule("_identity positive reshape broadcast_to spread cast truncate real")
def _changes_nothing(node: Node, rewriter: Rewriter) -> Outcome:
    return _just(node.inputs[0], node, rewriter)


@_rule("copy")
def _copy_in_same_order(node: Node, rewriter: Rewriter) -> Outcome:
    """Another order may reach a result, and decides there whether `ravel` gives a view."""
    reorders = node.params != ("K",) and len(node.types[0].shape) > 1
    return None if reorders else _just(node.inputs[0], node, rewriter)


@_rule("conjugate")
def _conjugate_of_real(node: Node, rewriter: Rewriter) -> Outcome:
    return None if node.types[0].dtype.kind == "c" else _just(node.inputs[0], node, rewriter)


@_rule("negative conjugate")
def _undoes_itself(node: Node, rewriter: Rewriter) -> Outcome:
    inner = _source(node.inputs[0], node.op.name, node, rewriter)
    return inner and _just(inner.inputs[0], node, rewriter)


@_rule("reshape broadcast_to")
def _last_shape_counts(node: Node, rewriter: Rewriter) -> Outcome:
    inner = _source(node.inputs[0], node.op.name, node, rewriter)
    return inner and node._replace(inputs=inner.inputs)


@_rule("transpose")
def _transposes(node: Node, rewriter: Rewriter) -> Outcome:
    (axes,) = node.params
    if inner := _source(node.inputs[0], "transpose", node, rewriter):
        composed = tuple(inner.params[0][axis] for axis in axes)
        return node._replace(inputs=inner.inputs, params=(composed,))
    return _just(node.inputs[0], node, rewriter) if axes == tuple(range(len(axes))) else None


@_rule("cast")
def _casts(node: Node, rewriter: Rewriter) -> Outcome:
    inner = _source(node.inputs[0], "cast", node, rewriter)
    if inner is None:
        return None
    # The dtype in the middle must round neither the value going out nor the cotangent coming back.
    middle = inner.types[0].dtype
    ends = rewriter.types[inner.inputs[0]].dtype, node.types[0].dtype
    exact = all(end.kind == middle.kind and end.itemsize <= middle.itemsize for end in ends)
    return node._replace(inputs=inner.inputs) if exact else None


@_rule("getitem")
def _whole_slice(node: Node, rewriter: Rewriter) -> Outcome:
    window, index, _ = node.params
    parts = index if isinstance(index, tuple) else (index,)
    forwards = all(p is ... or (type(p) is slice and p.step in (None, 1)) for p in parts)
    return _just(node.inputs[0], node, rewriter) if window is None and forwards else None


@_rule("getitem", after="stack")
def _row_of_stack(node: Node, rewriter: Rewriter) -> Outcome:
    window, index, _ = node.params
    stack = _source(node.inputs[0], "stack", node, rewriter)
    if stack is None or stack.params != (0,) or window is not None or type(index) is not int:
        return None
    rows = stack.inputs
    return _just(rows[index], node, rewriter) if -len(rows) <= index < len(rows) else None


@_rule(_SUMS, after="negative")
def _sum_with_negative(node: Node, rewriter: Rewriter) -> Outcome:
    x, y = node.inputs
    adds = node.op.name == "add"
    if (inner := _negated(y, node, rewriter)) is not None:
        return _as(np.subtract if adds else np.add, node, x, inner)
    if adds and (inner := _negated(x, node, rewriter)) is not None:
        return _as(np.subtract, node, y, inner)
    return None


@_rule(_SUMS, _PRODUCTS, _QUOTIENTS, after=_FILLED)
def _neutral_operand(node: Node, rewriter: Rewriter) -> Outcome:
    name, kind = node.op.name, node.types[0].dtype.kind
    for place in (1, 0) if name in ("add", "multiply", "times") else (1,):
        number, other = rewriter.fill(node.inputs[place]), node.inputs[1 - place]
        if number is None or kind == "c":
            continue
        if name in ("add", "subtract"):
            # Only adding -0.0 and subtracting 0.0 leave both zeros as they are.
            neutral = number == 0 and (kind != "f" or np.signbit(number) == (name == "add"))
        else:
            neutral = number == 1
            if kind == "f" and number == -1 and _just(other, node, rewriter):
                return _as(np.negative, node, other)
        if neutral and (outcome := _just(other, node, rewriter)):
            return outcome
    return None


@_rule(_SUMS, _PRODUCTS, _QUOTIENTS, after="spread broadcast_to")
def _needless_broadcast(node: Node, rewriter: Rewriter) -> Outcome:
    """Leave it to the op to repeat an operand, if the other one has the full shape."""
    (shape, dtype), (x, y) = node.types[0], node.inputs
    # NumPy has several loops for complex products, which round differently.
    if not shape or dtype.kind == "c":
        return None
    if rewriter.types[x].shape == shape and (small := _unrepeated(y, node, rewriter)) is not None:
        return node._replace(inputs=(x, small))
    if rewriter.types[y].shape == shape and (small := _unrepeated(x, node, rewriter)) is not None:
        return node._replace(inputs=(small, y))
    return None


def _unrepeated(value: int, user: Node, rewriter: Rewriter) -> int | None:
    repeat = _source(value, "broadcast_to spread", user, rewriter)
    if repeat is None:
        return None
    # Broadcasting adds axes at the front only.
    axes = repeat.params[0] if repeat.op.name == "spread" else ()
    return repeat.inputs[0] if sorted(axes) == list(range(len(axes))) else None


@_rule("times over", after=_FILLED)
def _no_zero_to_win(node: Node, rewriter: Rewriter) -> Outcome:
    """A product gives NaN from a zero only with an inf or NaN, and a quotient also with a zero."""
    dtype = node.types[0].dtype
    for value in node.inputs if dtype.kind == "f" else ():
        number = rewriter.fill(value)
        if number is not None and _is_ordinary(number, dtype):
            return _as(np.multiply if node.op.name == "times" else np.divide, node, *node.inputs)
    return None


def _is_ordinary(number: Array, dtype: np.dtype[np.floating]) -> bool:
    # 1e300 is infinite to a float32.
    smallest, largest = _limits(dtype)
    return smallest <= abs(number.item() if isinstance(number, np.generic) else number) <= largest


@functools.cache
def _limits(dtype: np.dtype[np.floating]) -> tuple[float, float]:
    info = np.finfo(dtype if dtype.itemsize <= 8 else np.float64)
    return float(info.smallest_normal), float(info.max)


@_rule("multiply divide", after="negative")
def _signs_cancel(node: Node, rewriter: Rewriter) -> Outcome:
    """`-x * -y` is `x * y`, and `-x * 2.0` is `x * -2.0`."""
    if node.types[0].dtype.kind != "f":
        return None
    inputs = [_negated(value, node, rewriter) for value in node.inputs]
    if inputs == [None, None]:
        return None
    for place, value in enumerate(node.inputs):
        number = rewriter.constant(value)
        if isinstance(number, (float, np.floating)):
            inputs[place] = rewriter.add_constant(-number, node)
    x, y = inputs
    return None if x is None or y is None else node._replace(inputs=(x, y))
