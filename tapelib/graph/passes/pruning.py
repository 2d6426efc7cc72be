"""Dropping dead code, merging common subexpressions and folding constants."""

import contextvars
import math
from collections.abc import Hashable, Sequence

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.graph.ir.body import CONSTANT, Body, Node, is_fixed, type_of
from tapelib.graph.ir.constants import stored
from tapelib.graph.ir.rewriter import Outcome, Rewriter, changed_to
from tapelib.ops.declaring.registry import REGISTRY

# A folded result may have this many elements, or as many as its operands together.
_SMALL = 4096
# The body holds all that was folded, where a run would free each array after its last use.
_MOST_BYTES_FOLDED = 1 << 28


def without_dead_code(body: Body) -> Body:
    needed = set(body.outputs)
    kept = []
    for node in reversed(body.nodes):
        if not needed.isdisjoint(node.outputs) or is_fixed(node):
            needed.update(node.inputs)
            kept.append(node)
    return changed_to(body, kept[::-1], body.outputs)


class CommonSubexpressions:
    """Late among the rewrites: a node that it lets pass must stay, or be replaced by values."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Node] = {}

    def __call__(self, node: Node, rewriter: Rewriter) -> Outcome:
        params = node.params and tuple(map(rewriter.constants.key, node.params))
        first = self._seen.setdefault((node.op, node.inputs, params, node.device), node)
        return None if first is node else list(first.outputs)


class ConstantFolding:
    def __init__(self) -> None:
        self._bytes_left = _MOST_BYTES_FOLDED

    def __call__(self, node: Node, rewriter: Rewriter) -> Outcome:
        for value in node.inputs:
            if rewriter.producers[value].op is not CONSTANT:
                return None
        inputs = [rewriter.constant(value) for value in node.inputs]
        if not _may_fold(node, inputs):
            return None
        given = sum(stored(x).size for x in inputs if type(x) is np.ndarray)
        size = sum(math.prod(like.shape) for like in node.types)
        cost = sum(math.prod(like.shape) * like.dtype.itemsize for like in node.types)
        if size > max(_SMALL, given) or cost > self._bytes_left:
            return None
        # A context of its own has none of the caller's settings, such as `IN_HASTE`.
        results = contextvars.Context().run(_quiet_results, node, inputs)
        if results is None or tuple(map(type_of, results)) != node.types:
            return None
        if not PYTHON_SCALARS.isdisjoint(map(type, results)):
            return None
        self._bytes_left -= cost
        if len(results) == 1:
            return node._replace(op=CONSTANT, inputs=(), params=tuple(results))
        return [rewriter.add_constant(result, node) for result in results]


def _may_fold(node: Node, inputs: Sequence[Array]) -> bool:
    """False if running it now could take for ever, or give a warning that belongs to each call.

    NumPy's own arithmetic warns through `np.errstate`, but for a cast that drops imaginary parts.
    """
    # Loops and calls of library functions are not declared ops. A loop over constants may never
    # end, and may be in a branch that is never taken.
    if REGISTRY.get(node.op.name) is not node.op or node.op.name.startswith("scipy."):
        return False
    return not any(map(np.iscomplexobj, inputs)) or node.types[0].dtype.kind == "c"


def _quiet_results(node: Node, inputs: Sequence[Array]) -> Sequence[Array] | None:
    """The node's results, or None if it raises or would warn, which is left to happen in a run."""
    operands, params = node.arguments(inputs)
    try:
        with np.errstate(all="raise"):
            results = node.op.kernel(*operands, *params)
    except Exception:
        return None
    return results if node.op.several_outputs else [results]
