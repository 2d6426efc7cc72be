"""Keeping in a graph the errors that the plain call raises for some data and not for other."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.core.op import Op
from tapelib.core.tensor import Tensor
from tapelib.graph.ir.body import Node
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.ops.declaring.rules import Linear
from tapelib.plumbing.contexts import ERROR_STATE, QUIET

_QUIET = QUIET[ERROR_STATE]


def strict_errors() -> tuple[str, ...]:
    """The floating-point errors for which `np.errstate` asks for more than a warning."""
    state = ERROR_STATE.get(None)
    if state is None or state is _QUIET:
        return ()
    return tuple(kind for kind, mode in np.geterr().items() if mode in ("call", "log", "raise"))


def check_for_float_errors(op: Op, results: Sequence[Tensor], kinds: tuple[str, ...]) -> None:
    """Add nodes that raise if the op may have met one. Only the plain call can say for certain."""
    for result in results:
        if result.dtype.kind in "fc" and "moves" not in op.traits:
            with np.errstate(all="ignore"):
                suspect: Any = ~np.isfinite(result)
                if "under" in kinds and not isinstance(op, Linear) and "additive" not in op.traits:
                    suspect = suspect | (np.abs(result) < np.finfo(result.dtype).tiny)
                complain_if(np.any(suspect), FloatingPointError, f"{op.name} may be out of range")


def run_only_for_errors(nodes: Sequence[Node], outputs: Sequence[int]) -> list[int]:
    """The results that nothing uses, of nodes that may raise. Making them outputs keeps those."""
    needed, found = set(outputs), []
    for node in reversed(nodes):
        if needed.isdisjoint(node.outputs) and not node.op.has_effects:
            is_lookup = node.op.reach == "read" and len(node.inputs) > 1
            if not (node.outputs and (is_lookup or "raises" in node.op.traits)):
                continue
            found.append(node.outputs[0])
        needed.update(node.inputs)
    return found
