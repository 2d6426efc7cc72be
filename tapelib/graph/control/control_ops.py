"""The ops that hold the bodies of `cond` and `while_loop`, and what the latter shares with `scan`.

Their derivatives and batched forms are again branches and loops, whose bodies are traced from the
original's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from tapelib.autodiff.arguments import zeros_like
from tapelib.core.chain import current
from tapelib.core.devices import THIS_THREAD
from tapelib.core.op import Array, Params
from tapelib.core.operands import as_tensor
from tapelib.core.tensor import Tensor
from tapelib.graph.backends.numpy_backend import compiled
from tapelib.graph.composites import composite
from tapelib.graph.composites.composite import FlatFunction, Mask, check_types, chosen, merged
from tapelib.graph.composites.dependence import as_mask, sources_of_values, through, through_loop
from tapelib.graph.composites.replay import as_batched_function, as_function, replay
from tapelib.graph.control.eager_control import chosen_examples
from tapelib.graph.control.pullback import PULLBACK, WITHIN_SWEEP
from tapelib.graph.control.reversal import ZERO, Reversal, row_at, slots_for
from tapelib.graph.ir.body import Body, bodies_in, type_of
from tapelib.graph.ir.chains import has_open_index
from tapelib.graph.ir.control import BranchOp, ControlOp, LoopOp, has_open_loop
from tapelib.graph.ir.liveness import owned_by_branches
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.precision import is_long, widened
from tapelib.ops.declaring.batching import Batch, padded
from tapelib.ops.elementwise.logic import where
from tapelib.ops.results.inference import ArrayType
from tapelib.transforms.vmap import vmap

# The state, the arrays to step along, and what all steps share.
Parts = Sequence[Sequence[Array]]

_FLAG = ArrayType((), np.dtype(bool))


def owning(state: Sequence[Array], owned: Sequence[int], donated: Sequence[int]) -> list[Array]:
    """The state, with copies of the arrays that the body writes to in place and was not given."""
    state = list(state)
    for place in owned:
        state[place] = np.array(state[place], order="C", copy=None if place in donated else True)
    return state


class Control(composite.Composite, ControlOp):
    # The public function, which runs eagerly or makes a node, as the chain requires.
    front: Callable[..., Any]
    is_whole_for_batches = True
    # What `front` calls.
    node = composite.Composite.__call__

    def __init__(self, name: str, param_count: int) -> None:
        super().__init__(name, param_count)
        self.traits = {"holds steps"}

    def __call__(self, operands: Sequence[Array], *params: Any) -> Sequence[Tensor]:
        if not chosen_examples():
            return self.node(operands, *params)
        # Its loops have to be traced again, to end at once for the examples that are not chosen.
        return list(map(as_tensor, self.expand(list(map(as_tensor, operands)), *params)))

    def run(self, values: Sequence[Array], *params: Any) -> Sequence[Array]:
        return self.run_in_place((), values, *params)

    def recomputing(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        """The `gradients`, with no stack."""
        raise NotImplementedError

    def all_cotangents(self, xs: list[Array], gs: Any, seeded: Mask, params: Params) -> list[Array]:
        types = self.result_types(list(map(type_of, xs)), params)
        return merged([np.zeros(*like)[()] for like in types], seeded, gs)

    def by_sweeps(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        # For a result that has no cotangent, the walk gives plain zeros.
        seeded = tuple(isinstance(g, Tensor) or bool(np.any(g)) for g in gs)
        return PULLBACK([*xs, *chosen(gs, seeded)], self, params, wanted, seeded)


class _Cond(Control, BranchOp):
    def run_in_place(self, donated: Sequence[int], values: Sequence[Array], *bodies: Any) -> Any:
        chains = owned_by_branches(*bodies)
        if chains:
            values = owning(values, [1 + place for place, _ in chains], donated)
        return compiled(bodies[0 if values[0] else 1], chains)[0](*values[1:])

    def _choose(self, pred: Array, bodies: Params, use: Callable[[FlatFunction], Any]) -> Any:
        return self.front(
            pred, *[lambda body=body: list(use(as_function(body))) for body in bodies]
        )

    def expand(self, tensors: list[Tensor], *bodies: Any) -> Sequence[Array]:
        return self.front(tensors[0], *map(as_function, bodies), *tensors[1:])

    def result_types(self, types: list[ArrayType], params: Params) -> tuple[ArrayType, ...]:
        for body in params:
            check_types(types, [_FLAG, *body.parameter_types], self.name)
            check_types(body.output_types, params[0].output_types, self.name)
        return params[0].output_types

    def gradients(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        rule = (
            self.by_sweeps if WITHIN_SWEEP.get() or current().tracer is None else self.recomputing
        )
        return rule(xs, gs, wanted, params)

    def recomputing(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        return self._choose(xs[0], params, lambda f: composite.pulled(f, xs[1:], gs, wanted[1:]))

    def tangents(self, xs: list[Array], ts: list[Array], given: Mask, params: Params) -> Any:
        return self._choose(xs[0], params, lambda f: composite.pushed(f, xs[1:], ts, given[1:])[1])

    def batched(self, batch: Batch) -> Any:
        (pred, *xs), axes = batch.operands, [0 if flag else None for flag in batch.mapped]
        if not batch.mapped[0]:
            return tuple(self._choose(pred, batch.params, lambda f: vmap(f, axes[1:])(*xs)))
        if not any(map(_needs_its_own_operands, batch.params)):
            return tuple(vmap(lambda *row: self.expand(list(row), *batch.params), axes)(pred, *xs))
        given, types = tuple(batch.mapped[1:]), batch.params[0].output_types

        def branch(body: Body, taken: Array) -> list[Array]:
            run = as_batched_function(body, given, (True,) * len(types), batch.size)
            return _only_for(taken, run, xs, given, types)

        pairs = zip(*map(branch, batch.params, (pred, ~pred)), strict=True)
        return tuple(_select(pred, *pair) for pair in pairs)

    def sources(self, given: list[int], params: Params, by_derivative: bool) -> list[int]:
        found = [through(body, given[1:], by_derivative) for body in params]
        return [given[0] | a | b for a, b in zip(*found, strict=True)]


class Loop(Control, LoopOp):
    # `tl.scan`.
    scan: ClassVar[Callable[..., Any]]

    def repeat(self, step: FlatFunction, parts: Parts, params: Params) -> list[Array]:
        """The results of this loop with another step, whose state may go on after the loop's."""
        raise NotImplementedError

    def expand(self, tensors: list[Tensor], *params: Any) -> Sequence[Array]:
        step = as_function(params[self.step_place])
        return self.repeat(step, self.split(tensors, params), params)

    def sources(self, given: list[int], params: Params, by_derivative: bool) -> list[int]:
        return through_loop(params[self.step_place], given, self.counts(params)[0], by_derivative)

    def reached(self, given: Sequence[bool], params: Params, by_derivative: bool = True) -> Mask:
        return as_mask(self.sources(list(given), params, by_derivative))

    def tangents(self, xs: list[Array], ts: list[Array], given: Mask, params: Params) -> Any:
        init, rows, shared = self.split(xs, params)
        of_init, of_rows, _ = self.split(given, params)
        carried, advance = len(init), as_function(params[self.step_place])
        moving = self.reached(given, params)[:carried]
        t_init = chosen(merged(list(map(zeros_like, init)), of_init, ts), moving)
        t_rows, t_shared = ts[sum(of_init) :][: sum(of_rows)], ts[sum(of_init) + sum(of_rows) :]
        width = carried + len(t_init)

        def step(*arguments: Array) -> list[Array]:
            state, row = arguments[:width], arguments[width:][: len(rows) + len(t_rows)]
            operands = [*state[:carried], *row[: len(rows)], *shared]
            seeds = [*state[carried:], *row[len(rows) :], *t_shared]
            results, found = composite.pushed(advance, operands, seeds, (*moving, *given[carried:]))
            return [*results[:carried], *chosen(found[:carried], moving), *found[carried:]]

        results = self.repeat(step, ([*init, *t_init], [*rows, *t_rows], shared), params)
        return [*merged([None] * carried, moving, results[carried:]), *results[width:]]

    def by_schedule(
        self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params, steps: Any, slots: int
    ) -> list[Array]:
        """The `gradients`, with no more than `slots` states kept."""
        init, rows, shared = self.split(xs, params)
        of_init, of_rows, of_shared = self.split(wanted, params)
        carried, reached = len(init), self.reached(wanted, params)
        step, moving = as_function(params[self.step_place]), reached[:carried]
        count = sum(moving)

        def operands(state: Any, number: Array) -> list[Array]:
            return [*state, *[row_at(x, number) for x in rows], *shared]

        def advance(state: Any, number: Array) -> Sequence[Array]:
            return step(*operands(state, number))[:carried]

        def retreat(state: Any, number: Array, totals: Any) -> Any:
            """The totals are the cotangents of the state, and the sums for what is shared."""
            g_ys = [row_at(g, number) for g in chosen(gs, reached)[count:]]
            seeds, mask = [*totals[:count], *g_ys], (*moving, *wanted[carried:])
            found = composite.pulled(
                lambda *x: chosen(step(*x), reached), operands(state, number), seeds, mask
            )
            g_rows, shares = found[count:][: sum(of_rows)], found[count + sum(of_rows) :]
            return [*found[:count], *map(np.add, totals[count:], shares)], g_rows

        sums = empty_sums(chosen(shared, of_shared), math.inf if self.is_open else steps)
        first = [*chosen(gs[:carried], moving), *sums], [*map(zeros_like, chosen(rows, of_rows))]
        reversal = Reversal(COND.front, WHILE.front, slots, advance, retreat)
        totals, g_rows = COND.front(
            steps > 0, lambda: reversal.run(init, steps, *first), lambda: first
        )
        return [*chosen(merged(init, moving, totals), of_init), *g_rows, *totals[count:]]

    def batched(self, batch: Batch) -> Any:
        params, size = batch.params, batch.size
        if current().tracer and _works_on_parts(*params) and _diverges(self, params, batch.mapped):
            return self._for_each_example(batch)
        init, rows, shared = self.split(batch.operands, params)
        # A counter stays one number, and so does the length of a loop that it decides.
        carried, made = len(init), self.reached(batch.mapped, params, by_derivative=False)
        given = (*made[:carried], *batch.mapped[carried:])
        init = [batch.full(n) if made[n] else x for n, x in enumerate(init)]
        rows = [_swapped(x) if given[carried + n] else x for n, x in enumerate(rows)]
        step = as_batched_function(params[self.step_place], given, made, size)
        results = self.repeat_batched(step, (init, rows, shared), given, batch)
        return tuple(
            (y if n < carried else _swapped(y))
            if flag
            else shapes.broadcast_to(y, (size, *y.shape))
            for n, (y, flag) in enumerate(zip(results, made, strict=True))
        )

    def _for_each_example(self, batch: Batch) -> Any:
        """To choose between two versions of a whole array would cost more than such a step does."""

        def one(_: None, row: list[Array]) -> Any:
            return None, list(self(merged(batch.operands, batch.mapped, row), *batch.params))

        return tuple(Loop.scan(one, None, chosen(batch.operands, batch.mapped), batch.size)[1])

    def repeat_batched(self, step: FlatFunction, parts: Parts, given: Mask, batch: Batch) -> Any:
        """`repeat`, if the operands that are `given` have an axis for the batch."""
        return self.repeat(step, parts, batch.params)


class _While(Loop):
    """It steps along nothing. Its params, the condition and the step, take all operands."""

    step_place, is_open = 1, True

    def counts(self, params: Params) -> tuple[int, int]:
        return len(params[1].outputs), 0

    def run_in_place(self, donated: Sequence[int], values: Sequence[Array], *bodies: Any) -> Any:
        carried = len(bodies[1].outputs)
        (goes_on, _), (advance, owned) = compiled(bodies[0]), compiled(bodies[1], carried)
        state: Sequence[Array] = owning(values[:carried], owned, donated)
        shared, cancellation = values[carried:], THIS_THREAD.cancellation
        while goes_on(*state, *shared)[0]:
            if cancellation:
                cancellation.check()
            state = advance(*state, *shared)
        return state

    def repeat(self, step: FlatFunction, parts: Parts, params: Params) -> list[Array]:
        (init, _, shared), (carried, _) = parts, self.counts(params)
        return self.front(
            lambda state: replay(params[0], [*state[:carried], *shared])[0],
            lambda state: step(*state, *shared),
            list(init),
        )

    def result_types(self, types: list[ArrayType], params: Params) -> tuple[ArrayType, ...]:
        condition, body = params
        for part in params:
            check_types(types, part.parameter_types, self.name)
        state = types[: len(body.outputs)]
        check_types([*condition.output_types, *body.output_types], [_FLAG, *state], self.name)
        return tuple(state)

    def sources(self, given: list[int], params: Params, by_derivative: bool) -> list[int]:
        state = super().sources(given, params, by_derivative)
        [steps] = through(params[0], [*state, *given[len(state) :]], by_derivative)
        return [sources | steps for sources in state]

    def gradients(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        if composite.calls_back(*params):
            return super().gradients(xs, gs, wanted, params)
        return self.by_sweeps(xs, gs, wanted, params)

    def recomputing(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        init, _, shared = self.split(xs, params)

        def counting(*arguments: Array) -> list[Array]:
            return [
                *replay(params[1], [*arguments[: len(init)], *shared]),
                arguments[len(init)] + 1,
            ]

        *_, steps = self.repeat(counting, ([*init, ZERO], [], shared), params)
        return self.by_schedule(xs, gs, wanted, params, steps, slots_for(init))

    def repeat_batched(self, step: FlatFunction, parts: Parts, given: Mask, batch: Batch) -> Any:
        (init, _, shared), (condition, body) = parts, batch.params
        [differ] = as_mask(through(condition, given, False))
        goes_on = as_batched_function(condition, given, (differ,), batch.size)
        if not differ:
            return self.front(lambda x: goes_on(*x, *shared)[0], lambda x: step(*x, *shared), init)

        def each_in_turn(*operands: Array) -> list[Array]:
            state, rest = list(operands[: len(init)]), operands[len(init) :]

            def turn(loop: Any) -> Any:
                running, before, results = loop
                after = step(*before, *rest)
                results = [_select(running, *pair) for pair in zip(after, results, strict=True)]
                running = running & goes_on(*after, *rest)[0]
                # One that has finished repeats its last step: one more might index out of bounds.
                pairs = zip(after, map(shapes.stop_gradient, before), strict=True)
                return running, [_select(running, *pair) for pair in pairs], results

            first = np.ones(batch.size, bool), state, state
            return self.front(lambda loop: np.any(loop[0]), turn, first)[2]

        [starts] = goes_on(*init, *shared)
        found = _only_for(starts, each_in_turn, [*init, *shared], given, body.output_types)
        return [_select(starts, *pair) for pair in zip(found, init, strict=True)]


def _works_on_parts(*params: Any) -> bool:
    return any(has_open_index(node) for body in bodies_in(params) for node in body.all_nodes())


def _diverges(op: Any, params: Params, given: Sequence[bool]) -> bool:
    """Whether the examples may take different paths through it, if these operands are batched."""
    is_split: int
    if isinstance(op, BranchOp):
        is_split, bodies, given = given[0], params, given[1:]
    else:
        carried = op.counts(params)[0]
        given = (*op.reached(given, params, by_derivative=False)[:carried], *given[carried:])
        is_split, bodies = (
            op.is_open and through(params[0], given, False)[0],
            (params[op.step_place],),
        )
    mask = sum(flag << place for place, flag in enumerate(given))
    for body in bodies:
        sources = sources_of_values(body, False)
        for node in body.nodes:
            if isinstance(node.op, ControlOp) and not is_split:
                is_split = _diverges(
                    node.op, node.params, [bool(sources[v] & mask) for v in node.inputs]
                )
    return bool(is_split)


def _needs_its_own_operands(body: Body) -> bool:
    """Whether it might raise or never end for an example that does not take it."""
    risky = (
        has_open_index(x) or x.op.has_effects or "raises" in x.op.traits for x in body.all_nodes()
    )
    return has_open_loop(body) or any(risky)


def empty_sums(shared: Sequence[Array], steps: float) -> list[Array]:
    """Zeros to which each step adds its share. The backward walk narrows a widened sum again."""
    return [
        widened(zeros) if is_long(steps, zeros.dtype) else zeros
        for zeros in map(zeros_like, shared)
    ]


def _swapped(x: Array) -> Array:
    return shapes.transpose(x, (1, 0, *range(2, x.ndim)))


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
