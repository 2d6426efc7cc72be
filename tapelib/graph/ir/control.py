"""What passes and analyses may know of the ops for branches and loops, which `control` declares."""

from collections.abc import Sequence
from typing import Any

from tapelib.core.op import Array, Op, Params
from tapelib.graph.ir.body import Body


class ControlOp(Op):
    def run_in_place(self, donated: Sequence[int], values: Sequence[Array], *params: Any) -> Any:
        """The kernel, which may write to the operands in these places."""
        raise NotImplementedError


class BranchOp(ControlOp):
    """Its params are two bodies, and its operands the predicate and the parameters of both."""


class LoopOp(ControlOp):
    """Its operands are the state, the arrays that it steps along, and what all steps share."""

    # The place of its step among the params. That gives the next state, and a row of each result.
    step_place: int
    # True if a condition ends it, which is its first param. Otherwise the length is known.
    is_open: bool

    def counts(self, params: Params) -> tuple[int, int]:
        """How many operands are of the first two kinds."""
        raise NotImplementedError

    def split(self, operands: Sequence[Any], params: Params) -> tuple[list[Any], ...]:
        carried, scanned = self.counts(params)
        stop = carried + scanned
        return list(operands[:carried]), list(operands[carried:stop]), list(operands[stop:])


def has_open_loop(body: Body) -> bool:
    return any(isinstance(node.op, LoopOp) and node.op.is_open for node in body.all_nodes())
