"""The backward pass of a loop or a branch, as one node. `sweeps` spells it out for a back end.

Its own derivatives need no rules, since second derivatives are symmetric: they are the backward
pass of a loop that carries tangents.
"""

from collections.abc import Sequence
from typing import Any

from tapelib.autodiff.imaginary_parts import in_isolation
from tapelib.autodiff.limits.enclosure import Enclosure
from tapelib.core.op import Array, Params
from tapelib.core.tensor import Tensor
from tapelib.graph.composites.composite import (
    Composite,
    FlatFunction,
    Mask,
    check_types,
    chosen,
    pullback_of,
    pulled,
    pushed,
)
from tapelib.graph.composites.custom_rules import CUSTOM
from tapelib.graph.ir.body import bodies_in
from tapelib.ops.declaring.batching import Batch
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing.contexts import context_variable
from tapelib.transforms.vmap import vmap

# True while the step of such a pass is traced. The loops and branches in it then share its stack.
WITHIN_SWEEP = context_variable("tapelib.within_sweep", False)


def _function(params: Params) -> FlatFunction:
    op, its_params, _, seeded = params
    return lambda *xs: chosen(op(xs, *its_params), seeded)


def by_recomputation(params: Params) -> FlatFunction:
    """The same results, from ordinary loops and branches that keep a bounded number of states."""
    op, its_params, wanted, seeded = params

    def run(*operands: Array) -> Sequence[Array]:
        xs, gs = list(operands[: len(wanted)]), operands[len(wanted) :]
        return op.recomputing(xs, op.all_cotangents(xs, gs, seeded, its_params), wanted, its_params)

    return run


def _is_symmetric(params: Params) -> bool:
    """A custom rule need not be the derivative of anything."""
    return not any(node.op is CUSTOM for body in bodies_in(params) for node in body.all_nodes())


class _Pullback(Composite):
    """Its params are an op, that op's params, and masks of its wanted operands and seeded results.

    It takes the op's operands and then the seeds.
    """

    is_whole_for_batches = True

    def expand(self, tensors: list[Tensor], *params: Any) -> Sequence[Array]:
        op, its_params, wanted, seeded = params

        def f(*xs: Tensor) -> Sequence[Array]:
            return chosen(in_isolation(op.expand, list(xs), *its_params), seeded)

        return Enclosure().run(pulled, f, tensors[: len(wanted)], tensors[len(wanted) :], wanted)

    def result_types(self, types: list[ArrayType], params: Params) -> tuple[ArrayType, ...]:
        op, its_params, wanted, seeded = params
        xs = types[: len(wanted)]
        check_types(types[len(xs) :], chosen(op.result_types(xs, its_params), seeded), self.name)
        return tuple(chosen(xs, wanted))

    def tangents(self, xs: list[Array], ts: list[Array], given: Mask, params: Params) -> Any:
        if not _is_symmetric(params):
            return pushed(by_recomputation(params), xs, ts, given)[1]
        count, f = len(params[2]), _function(params)
        of_xs, of_gs, moving = given[:count], given[count:], sum(given[:count])

        def with_tangents(*operands: Array) -> list[Array]:
            ys, found = pushed(f, operands, ts[:moving], of_xs) if moving else (f(*operands), [])
            return [*chosen(ys, of_gs), *found]

        seeds = [*ts[moving:], *(xs[count:] if moving else ())]
        return pulled(with_tangents, xs[:count], seeds, params[2])

    def gradients(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        if not _is_symmetric(params):
            return pulled(by_recomputation(params), xs, gs, wanted)
        count, f = len(params[2]), _function(params)

        def tangents(*operands: Array) -> list[Array]:
            return pushed(f, operands, gs, params[2])[1]

        if not any(wanted[:count]):
            return chosen(tangents(*xs[:count]), wanted[count:])
        by_seeds, pullback = pullback_of(tangents, xs[:count], wanted[:count])
        return [*pullback(xs[count:]), *chosen(by_seeds, wanted[count:])]

    def batched(self, batch: Batch) -> Any:
        """Each example has a cotangent of its own, also of an operand that they all share."""
        wanted = batch.params[2]
        axes = [0 if a or b else None for a, b in zip(wanted, batch.mapped, strict=False)]
        xs = [batch.operands[n] if axis is None else batch.full(n) for n, axis in enumerate(axes)]
        gs = [batch.full(n) for n in range(len(wanted), len(batch.operands))]
        return tuple(Enclosure().run(pulled, vmap(_function(batch.params), axes), xs, gs, wanted))


PULLBACK = _Pullback("pullback", 4)
