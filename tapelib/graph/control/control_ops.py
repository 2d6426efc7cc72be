"""The ops that hold the bodies of `cond` and `while_loop`.

Their derivatives and batched forms are again branches and loops, whose bodies are traced from the
original's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.arguments import zeros_like
from tapelib.core.devices import THIS_THREAD
from tapelib.core.op import Array, Params
from tapelib.core.operands import as_tensor
from tapelib.core.tensor import Tensor
from tapelib.graph.backends.numpy_backend import compiled
from tapelib.graph.composites.composite import (
    Composite,
    FlatFunction,
    Mask,
    calls_back,
    check_types,
    chosen,
    mapped,
    merged,
    or_zeros,
    pulled,
    pushed,
    types_of,
)
from tapelib.graph.composites.dependence import as_mask, through, through_loop
from tapelib.graph.composites.replay import replay
from tapelib.graph.control.eager_control import chosen_examples
from tapelib.graph.control.reversal import ZERO, Reversal, row_at, slots_for
from tapelib.graph.ir.body import Body
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.precision import is_long, widened
from tapelib.ops.declaring.batching import Batch, padded
from tapelib.ops.elementwise.logic import where
from tapelib.ops.results.inference import ArrayType
from tapelib.transforms.vmap import vmap

_FLAG = ArrayType((), np.dtype(bool))


def as_function(body: Body) -> FlatFunction:
    return lambda *arguments: replay(body, arguments)


def _axes(mapped: Sequence[bool]) -> list[int | None]:
    return [0 if flag else None for flag in mapped]


def owning(state: Sequence[Array], owned: list[int]) -> list[Array]:
    """The state, with copies of the arrays that the body writes to in place."""
    return [np.array(x, order="C") if place in owned else x for place, x in enumerate(state)]


class Control(Composite):
    # The public function, which runs eagerly or makes a node, as the chain requires.
    front: Callable[..., Any]
    # What `front` calls.
    node = Composite.__call__

    def __call__(self, operands: Sequence[Array], *params: Any) -> Sequence[Tensor]:
        if not chosen_examples():
            return self.node(operands, *params)
        # Its loops have to be traced again, to end at once for the examples that are not chosen.
        return list(map(as_tensor, self.expand(list(map(as_tensor, operands)), *params)))


class _Cond(Control):
    """Its operands are the predicate and the parameters of both bodies."""

    def run(self, values: Sequence[Array], *bodies: Any) -> Sequence[Array]:
        return compiled(bodies[0 if values[0] else 1])[0](*values[1:])

    def _choose(self, pred: Array, bodies: Params, use: Callable[[FlatFunction], Any]) -> Any:
        return self.front(
            pred, *[lambda body=body: list(use(as_function(body))) for body in bodies]
        )

    def expand(self, tensors: list[Tensor], *bodies: Any) -> Sequence[Array]:
        return self.front(tensors[0], *map(as_function, bodies), *tensors[1:])

    def result_types(self, operands: Sequence[Any], params: Params) -> tuple[ArrayType, ...]:
        for body in params:
            check_types(types_of(operands), [_FLAG, *body.parameter_types], self.name)
            check_types(body.output_types, params[0].output_types, self.name)
        return params[0].output_types

    def gradients(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        return self._choose(xs[0], params, lambda f: pulled(f, xs[1:], gs, wanted[1:]))

    def tangents(self, xs: list[Array], ts: list[Array], given: Mask, params: Params) -> Any:
        return self._choose(xs[0], params, lambda f: pushed(f, xs[1:], ts, given[1:])[1])

    def batched(self, batch: Batch) -> Any:
        (pred, *xs), axes = batch.operands, _axes(batch.mapped)
        if not batch.mapped[0]:
            return tuple(self._choose(pred, batch.params, lambda f: vmap(f, axes[1:])(*xs)))
        if not any(n.op is WHILE for body in batch.params for n in body.all_nodes()):
            return tuple(vmap(lambda *row: self.expand(list(row), *batch.params), axes)(pred, *xs))
        given, types = tuple(batch.mapped[1:]), batch.params[0].output_types

        def branch(body: Body, taken: Array) -> list[Array]:
            def run(*operands: Array) -> list[Tensor]:
                return mapped(as_function(body), operands, given, (True,) * len(types), batch.size)

            return _only_for(taken, run, xs, given, types)

        pairs = zip(*map(branch, batch.params, (pred, ~pred)), strict=True)
        return tuple(_select(pred, *pair) for pair in pairs)

    def sources(self, given: list[int], params: Params, by_derivative: bool) -> list[int]:
        found = [through(body, given[1:], by_derivative) for body in params]
        return [given[0] | a | b for a, b in zip(*found, strict=True)]


class _While(Control):
    """Its operands are the state and then what all steps share. Both bodies take all of them."""

    def run(self, values: Sequence[Array], *bodies: Any) -> Sequence[Array]:
        carried = len(bodies[1].outputs)
        (goes_on, _), (advance, owned) = compiled(bodies[0]), compiled(bodies[1], carried)
        state: Sequence[Array] = owning(values[:carried], owned)
        shared, cancellation = values[carried:], THIS_THREAD.cancellation
        while goes_on(*state, *shared)[0]:
            if cancellation:
                cancellation.check()
            state = advance(*state, *shared)
        return state

    def expand(self, tensors: list[Tensor], *bodies: Any) -> Sequence[Array]:
        condition, body = bodies
        shared = tensors[len(body.outputs) :]
        return self.front(
            lambda state: replay(condition, [*state, *shared])[0],
            lambda state: tuple(replay(body, [*state, *shared])),
            tuple(tensors[: len(body.outputs)]),
        )

    def result_types(self, operands: Sequence[Any], params: Params) -> tuple[ArrayType, ...]:
        (condition, body), types = params, types_of(operands)
        for part in params:
            check_types(types, part.parameter_types, self.name)
        state = types[: len(body.outputs)]
        check_types([*condition.output_types, *body.output_types], [_FLAG, *state], self.name)
        return tuple(state)

    def sources(self, given: list[int], params: Params, by_derivative: bool) -> list[int]:
        condition, body = params
        carried = len(body.outputs)
        state = through_loop(body, given, carried, by_derivative)
        [steps] = through(condition, [*state, *given[carried:]], by_derivative)
        return [sources | steps for sources in state]

    def tangents(self, xs: list[Array], ts: list[Array], given: Mask, params: Params) -> Any:
        (goes_on, advance), carried = map(as_function, params), len(params[1].outputs)
        moving = as_mask(self.sources(list(given), params, True))
        init, shared, count = xs[:carried], xs[carried:], sum(given[:carried])

        def step(loop: Any) -> Any:
            seeds, mask = [*loop[1], *ts[count:]], (*moving, *given[carried:])
            state, found = pushed(advance, [*loop[0], *shared], seeds, mask)
            return state, chosen(found, moving)

        first = (init, chosen(or_zeros(init, given[:carried], ts), moving))
        _, found = self.front(lambda loop: goes_on(*loop[0], *shared)[0], step, first)
        return merged([None] * carried, moving, found)

    def gradients(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        if calls_back(*params):
            return super().gradients(xs, gs, wanted, params)
        (goes_on, advance), carried = map(as_function, params), len(params[1].outputs)
        moving = as_mask(self.sources(list(wanted), params, True))
        init, shared = xs[:carried], xs[carried:]
        steps, _ = self.front(
            lambda loop: goes_on(*loop[1], *shared)[0],
            lambda loop: (loop[0] + 1, list(advance(*loop[1], *shared))),
            (ZERO, init),
        )

        def retreat(state: Any, number: Array, totals: Any) -> Any:
            masks = (moving, (), wanted[carried:])
            return pulled_step(advance, (state, (), shared), masks, totals, ())

        reversal = Reversal(
            COND.front,
            self.front,
            slots_for(init),
            lambda state, _: advance(*state, *shared),
            retreat,
        )
        first = [*chosen(gs, moving), *empty_sums(chosen(shared, wanted[carried:]), math.inf)]
        totals = COND.front(
            steps > 0, lambda: reversal.run(init, steps, first, ())[0], lambda: first
        )
        return [*chosen(merged(gs, moving, totals), wanted[:carried]), *totals[sum(moving) :]]

    def batched(self, batch: Batch) -> Any:
        (condition, body), size = batch.params, batch.size
        carried = len(body.outputs)
        moving = as_mask(self.sources(list(batch.mapped), batch.params, False))
        given = (*moving, *batch.mapped[carried:])
        xs = [
            batch.full(n) if n < carried and given[n] else x for n, x in enumerate(batch.operands)
        ]
        [differ] = as_mask(through(condition, given, False))

        def goes_on(*operands: Array) -> Array:
            return mapped(as_function(condition), operands, given, (differ,), size)[0]

        def advance(*operands: Array) -> list[Tensor]:
            return mapped(as_function(body), operands, given, moving, size)

        def each_in_turn(*operands: Array) -> list[Array]:
            init, shared = list(operands[:carried]), operands[carried:]

            def step(loop: Any) -> Any:
                running, before, results = loop
                after = advance(*before, *shared)
                results = [_select(running, *pair) for pair in zip(after, results, strict=True)]
                running = running & goes_on(*after, *shared)
                # One that has finished repeats its last step: one more might index out of bounds.
                pairs = zip(after, map(shapes.stop_gradient, before), strict=True)
                return running, [_select(running, *pair) for pair in pairs], results

            return self.front(
                lambda loop: np.any(loop[0]), step, (np.ones(size, bool), init, init)
            )[2]

        if differ:
            starts = goes_on(*xs)
            found = _only_for(starts, each_in_turn, xs, given, body.output_types)
            return tuple(_select(starts, *pair) for pair in zip(found, xs, strict=False))
        state = self.front(
            lambda state: goes_on(*state, *xs[carried:]),
            lambda state: advance(*state, *xs[carried:]),
            xs[:carried],
        )
        return tuple(
            x if flag else shapes.broadcast_to(x, (size, *x.shape))
            for x, flag in zip(state, moving, strict=True)
        )


def empty_sums(shared: Sequence[Array], steps: float) -> list[Array]:
    """Zeros to which each step adds its share. The backward walk narrows a widened sum again."""
    return [
        widened(zeros) if is_long(steps, zeros.dtype) else zeros
        for zeros in map(zeros_like, shared)
    ]


def pulled_step(f: FlatFunction, parts: Any, masks: Any, totals: Any, g_ys: Any) -> Any:
    """One step back, for a function of a state, a row and what all steps share.

    `masks` say which of those three get cotangents. `totals` has those of the state after the step,
    and the sums for what is shared. Gives the new totals, and the cotangents of the row.
    """
    count, rows = sum(masks[0]), sum(masks[1])
    seeded = (*masks[0], *[g is not None for g in g_ys])
    seeds = [*totals[:count], *[g for g in g_ys if g is not None]]
    operands, wanted = ([x for part in whole for x in part] for whole in (parts, masks))
    found = pulled(lambda *xs: chosen(f(*xs), seeded), operands, seeds, tuple(wanted))
    sums = map(np.add, totals[count:], found[count + rows :])
    return [*found[:count], *sums], found[count : count + rows]


def _select(taken: Array, a: Array, b: Array) -> Array:
    return where(padded(taken, len(a.shape) - 1), a, b)


def _only_for(
    taken: Array, f: FlatFunction, xs: Sequence[Array], given: Mask, types: Sequence[ArrayType]
) -> list[Array]:
    """`f` of a batch, whose results only the examples that have `taken` this path will use.

    On the operands of the others a loop might never end, so they get those of one that has.
    """

    def run() -> list[Array]:
        first = np.argmax(taken)
        safe = [
            _select(taken, x, shapes.stop_gradient(row_at(x, first))) for x in chosen(xs, given)
        ]
        return list(f(*merged(xs, given, safe)))

    zeros = [np.broadcast_to(like.dtype.type(0), (len(taken), *like.shape)) for like in types]
    return COND.front(np.any(taken), run, lambda: zeros) if len(taken) else zeros


COND, WHILE = _Cond("cond", 2), _While("while_loop", 2)
