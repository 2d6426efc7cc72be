"""The backward walk, with a check on each cotangent as it grows.

A flaw is raised when it leaves the call whose rule made it. Until then the blame for it travels
with the cotangent, because a later rule of the same call may still multiply it by zero. For ops
that were recorded outside the scope the calls are unknown, and the blame travels to a source.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

from tapelib.autodiff.tape import Entry, output_ids
from tapelib.autodiff.walk import Walk
from tapelib.core.chain import EMPTY
from tapelib.core.keys import BORROWED, Key, Keys
from tapelib.core.op import OUT, Array
from tapelib.core.tensor import Tensor
from tapelib.debug.calls import MOST_OPERANDS, STRETCH, Noted, Operand, Stretch, UserCall, run_in
from tapelib.debug.flaws import CONCRETE, Flaw, first_flaw, flaw_in, pair_of
from tapelib.errors import NumericsError
from tapelib.numpy._dispatch.names import op_name, tangent_of
from tapelib.ops.arrays.indexing import Patch, read_part
from tapelib.ops.declaring.rules import Elementwise
from tapelib.ops.linalg.matmul import Outer, sum_of_outers


class _Visit(NamedTuple):
    """An entry whose rules are being checked."""

    entry: Entry
    call: UserCall
    stretch: Stretch
    # The cotangents of its outputs.
    received: dict[int, Array]


class CheckedWalk(Walk):
    def __init__(self, sources: Keys, default_zeros: bool, observed: bool, in_scope: bool) -> None:
        super().__init__(sources, default_zeros, observed)
        self.in_scope = in_scope
        # A walk inside a rule is part of that rule, which is checked as a whole.
        self.within = STRETCH.get()
        self.visit: _Visit | None = None
        # By tensor id: the call that made it, the message for a flaw in its cotangent, and the
        # latest visit that left it an `Outer`.
        self.makers: dict[int, UserCall] = {}
        self.blame: dict[int, str] = {}
        self.deferring: dict[int, _Visit | None] = {}
        self.adding_outers = False

    def gradients(
        self, entries: list[Entry], seeds: Iterable[tuple[Key, Tensor]]
    ) -> list[Tensor | None]:
        self.makers = {
            tensor_id: cast(Noted, entry[0]).call
            for entry in entries
            if entry[0].monitor is not None
            for tensor_id in output_ids(entry)
        }
        return run_in(self.within or Stretch(None), super().gradients, entries, seeds)

    def step(self, entry: Entry) -> None:
        op: Any = entry[0]
        call, order = None, 0
        if isinstance(op, Noted):
            op, call, order = op.original, op.call, op.order
            entry = (op, *entry[1:])
        elif self.in_scope:
            call = UserCall(op_name(op), None, isinstance(op, Elementwise))
        if call is None or self.within:
            super().step(entry)
            return
        stretch = Stretch(call, order + 1)
        self.visit = _Visit(entry, call, stretch, {})
        # A function that recompute_grad runs again is the user's code, with lines of its own.
        run_in(None if getattr(op, "replays", False) else stretch, super().step, entry)
        self.visit = None

    def _take(self, tensor_id: int) -> Array | None:
        g = super()._take(tensor_id)
        if self.visit is not None and g is not None:
            self.visit.received[tensor_id] = g
        return g

    def _defer(self, share: Outer, key: Key) -> None:
        self.deferring[key.id] = self.visit
        super()._defer(share, key)

    def _add_outers(self, tensor_id: int) -> None:
        visit, self.visit = self.visit, self.deferring.pop(tensor_id)
        self.adding_outers = True
        super()._add_outers(tensor_id)
        self.visit, self.adding_outers = visit, False

    def add(self, share: Any, key: Key) -> None:
        visit, first = self.visit, key.id not in self.cotangents
        super().add(share, key)
        if visit is None or share is None:
            return
        op, _, keys, _, out_id, _, _ = visit.entry
        # To look at the whole buffer after every write would take quadratic time.
        handed_down = first and op.hands_down is not None and key is keys[op.hands_down]
        if handed_down and out_id not in self.blame and key.id not in self.source_ids:
            return
        flaw = self._flaw_in_total(share, key)
        if flaw is None:
            return
        if key.id not in self.blame:
            self.blame[key.id] = self._blame(visit, share, key, flaw)
        leaves_call = visit.call.line is not None and self.makers.get(key.id) is not visit.call
        if leaves_call or key.id in self.source_ids:
            raise NumericsError(self.blame[key.id])

    def _flaw_in_total(self, share: Any, key: Key) -> Flaw | None:
        if type(share) is Outer:
            return _flaw_in_outer(share)
        total = pair_of(self.cotangents[key.id])
        if type(share) is Patch and isinstance(total[0], CONCRETE):

            def part(whole: Any) -> Any:
                concrete = isinstance(whole, CONCRETE)
                return read_part(whole, share.window, share.index, False) if concrete else None

            if first_flaw(total, part) is None:
                return None
        return first_flaw(total)

    def _blame(self, visit: _Visit, share: Any, key: Key, flaw: Flaw) -> str:
        entry, call, stretch, received = visit
        op, _, keys, saved = entry[:4]
        if call.line is None and not call.operands:
            operands = list(zip(saved[1 + op.param_count :], keys, strict=True))[:MOST_OPERANDS]
            call.operands = [
                Operand(f"input {place}", value, None if like is BORROWED else like)
                for place, (value, like) in enumerate(operands)
                if value is not None or like not in (None, BORROWED)
            ]
        more = []
        # The arrays of some op inside the call would mean nothing to the user.
        own = stretch.order == 1 and op_name(op) == call.name
        if own and saved[OUT] is not None and not op.several_outputs:
            more.append(Operand("result", saved[OUT]))
        for tensor_id, g in received.items():
            if own:
                more.append(Operand("gradient of the result", pair_of(g)[0], g))
            if earlier := first_flaw(pair_of(g)):
                return self.blame.get(tensor_id) or call.report(
                    f"{earlier.number!s} was already in {tangent_of('the gradient', earlier.order)}"
                    f" that {call.name} received in the backward pass.",
                    earlier,
                    more,
                    "It comes from the seed, or from the rule of an op outside check_numerics().",
                )

        if stretch.order > 1:
            what = f"a derivative of order {stretch.order}"
        elif own and len(keys) > 1:
            what = f"the gradient of input {next(i for i, k in enumerate(keys) if k is key)}"
        else:
            what = "the gradient of its input"
        part = share.part if type(share) is Patch else share
        fresh = flaw if type(share) is Outer else first_flaw(pair_of(part))
        # Each Outer passed its own check, so it is their sum that failed.
        if fresh is None or (self.adding_outers and not flaw.order):
            return call.report(
                f"An overflow gave {flaw.number!s} in {tangent_of(what, flaw.order)}{flaw.place()} "
                f"in the backward pass of {call.name}.",
                None,
                more,
                f"Its rule gave finite numbers, but their sum over all uses exceeds {key.dtype}.",
            )
        # An elementwise op's share has the result's shape, which locates the inputs' entries.
        shown = fresh if call.elementwise else flaw
        maker = f"The custom rule of {call.name}" if op.custom else call.name
        return call.report(
            f"{maker} gave {shown.number!s} in {tangent_of(what, shown.order)}{shown.place()}, in "
            "the backward pass.",
            shown,
            more,
        )


def _flaw_in_outer(share: Outer) -> Flaw | None:
    """Checked now, while the op at fault is known. The walk adds it only later."""
    left, right = pair_of(share.left)[0], pair_of(share.right)[0]
    if not (isinstance(left, CONCRETE) and isinstance(right, CONCRETE)):
        return None
    return flaw_in(EMPTY.run(sum_of_outers, [Outer(left, right)]))
