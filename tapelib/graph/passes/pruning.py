"""Dropping dead code, merging common subexpressions and folding constants."""

import contextlib
import contextvars
import math
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.graph.ir.body import CONSTANT, Body, Node, held, type_of
from tapelib.graph.ir.constants import stored
from tapelib.graph.ir.rewriter import Outcome, Rewriter, changed_to, is_fixed
from tapelib.plumbing import forking

# A folded result may have this many elements, or as many as its operands together.
_SMALL = 4096
# A rewriter holds all that it has folded, where a run would free each array after its last use.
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
        # A loop over constants may never end, and may be in a branch that is never taken.
        if not node.inputs or held(node.params):
            return None
        inputs = [rewriter.constant(value) for value in node.inputs]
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


_FOLDING = contextvars.ContextVar("tapelib.folding", default=False)
_filtering = forking.new_lock()


class _MatchesWhileFolding(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _FOLDING.get()


class _AnyWarningOfAFold(Warning, metaclass=_MatchesWhileFolding):
    """A filter's category. `catch_warnings` would turn other threads' warnings into errors too."""


def _quiet_results(node: Node, inputs: Sequence[Array]) -> Sequence[Array] | None:
    """The node's results, or None if it raises or warns, which is then left to happen in a run."""
    operands, params = node.arguments(inputs)
    _FOLDING.set(True)
    with _filtering, np.errstate(all="raise"):
        warnings.simplefilter("error", _AnyWarningOfAFold)
        try:
            results = node.op.kernel(*operands, *params)
        except Exception:
            return None
        finally:
            filters: Any = warnings.filters
            with contextlib.suppress(ValueError):
                filters.remove(("error", None, _AnyWarningOfAFold, None, 0))
    return results if node.op.several_outputs else [results]
