"""The op that holds the body of `scan`.

Its derivatives and its batched form are again scans, whose bodies are traced from the original's.
Only with checkpoints is the backward pass another kind of loop.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.arguments import zeros_like
from tapelib.core.devices import THIS_THREAD
from tapelib.core.op import Array, Params
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidValueError
from tapelib.graph.backends.numpy_backend import compiled
from tapelib.graph.composites.composite import (
    FlatFunction,
    Mask,
    calls_back,
    check_types,
    chosen,
    inexact,
    mapped,
    merged,
    or_zeros,
    pushed,
    types_of,
)
from tapelib.graph.composites.dependence import as_mask, through_loop
from tapelib.graph.composites.linearise import forward_and_backward
from tapelib.graph.composites.replay import replay
from tapelib.graph.control.control_ops import (
    COND,
    WHILE,
    Control,
    as_function,
    empty_sums,
    owning,
    pulled_step,
)
from tapelib.graph.control.reversal import Reversal, row_at
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.batching import Batch
from tapelib.ops.results.inference import ArrayType


class _Scan(Control):
    """Its operands are the state, the arrays that it steps along, and what all steps share.

    Its params are the body, the numbers of the first two kinds, the length and the checkpoints.
    """

    def run(self, values: Sequence[Array], *params: Any) -> Sequence[Array]:
        body, carried, _, length, _ = params
        init, xs, shared = _split(values, params)
        advance, owned = compiled(body, carried)
        ys = [np.empty((length, *y.shape), y.dtype) for y in body.output_types[carried:]]
        state: Sequence[Array] = owning(init, owned)
        cancellation = THIS_THREAD.cancellation
        for number, row in enumerate(zip(*xs, strict=True) if xs else (() for _ in range(length))):
            if cancellation:
                cancellation.check()
            state = advance(*state, *row, *shared)
            if ys:
                for column, y in zip(ys, state[carried:], strict=True):
                    column[number] = y
                state = state[:carried]
        return [*state, *ys]

    def _over(self, f: FlatFunction, parts: Any, length: int, checkpoints: Any = None) -> list[Any]:
        """The last state and the ys, for a flat function of the state, a row and the rest."""
        init, xs, shared = parts

        def step(state: Any, row: Any) -> Any:
            results = tuple(f(*state, *row, *shared))
            return results[: len(init)], results[len(init) :]

        state, ys = self.front(step, tuple(init), tuple(xs), length, checkpoints)
        return [*state, *ys]

    def expand(self, tensors: list[Tensor], *params: Any) -> Sequence[Array]:
        body, carried, _, length, checkpoints = params
        if not length:
            ys = [np.zeros((0, *y.shape), y.dtype) for y in body.output_types[carried:]]
            return [*tensors[:carried], *ys]
        return self._over(as_function(body), _split(tensors, params), length, checkpoints)

    def result_types(self, operands: Sequence[Any], params: Params) -> tuple[ArrayType, ...]:
        body, carried, scanned, length, checkpoints = params
        counts = (carried, scanned, length, 1 if checkpoints is None else checkpoints - 1)
        if not all(type(n) is int and n >= 0 for n in counts) or carried + scanned > len(operands):
            raise InvalidValueError("The counts in the params of scan are out of range.")
        init, xs, shared = _split(types_of(operands), params)
        rows = [ArrayType(x.shape[1:], x.dtype) for x in xs if x.shape[:1] == (length,)]
        check_types([*init, *rows, *shared], body.parameter_types, self.name)
        check_types([*body.output_types[:carried], len(rows)], [*init, scanned], self.name)
        ys = [ArrayType((length, *y.shape), y.dtype) for y in body.output_types[carried:]]
        return (*init, *ys)

    def gradients(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        body, carried, scanned, length, checkpoints = params
        if checkpoints is not None:
            by_schedule = length and not calls_back(body)
            return (self._by_schedule if by_schedule else super().gradients)(xs, gs, wanted, params)
        init, rows, shared = _split(xs, params)
        floats, (_, of_rows, of_shared) = inexact(init), _split(wanted, params)
        totals = empty_sums(chosen(shared, of_shared), length)

        mask = (*floats, *of_rows, *of_shared)
        forward, backward = forward_and_backward(body, mask, carried, carried + scanned)
        saved = self._over(as_function(forward), (init, rows, shared), length)[carried:]

        def step_back(*arguments: Array) -> list[Array]:
            g_state, sums = arguments[:carried], arguments[carried:][: len(totals)]
            row = arguments[carried + len(totals) :]
            found = replay(backward, [*row[: len(saved)], *g_state, *row[len(saved) :], *shared])
            g_rows, shares = found[sum(floats) :][: sum(of_rows)], found[len(found) - len(sums) :]
            return [*merged(g_state, floats, found), *map(np.add, sums, shares), *g_rows]

        backwards = [x[::-1] for x in (*saved, *gs[carried:])]
        results = self._over(step_back, ([*gs[:carried], *totals], backwards, []), length)
        g_rows = [g[::-1] for g in results[carried + len(totals) :]]
        return [
            *chosen(results[:carried], wanted[:carried]),
            *g_rows,
            *results[carried:][: len(totals)],
        ]

    def _by_schedule(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        body, carried, _, length, checkpoints = params
        init, rows, shared = _split(xs, params)
        of_init, of_rows, of_shared = _split(wanted, params)
        reached, f = as_mask(self.sources(list(wanted), params, True)), as_function(body)
        moving = reached[:carried]

        def advance(state: Any, number: Array) -> Sequence[Array]:
            return f(*state, *[row_at(x, number) for x in rows], *shared)[:carried]

        def retreat(state: Any, number: Array, totals: Any) -> Any:
            pairs = zip(gs[carried:], reached[carried:], strict=True)
            g_ys = [row_at(g, number) if flag else None for g, flag in pairs]
            parts = (state, [row_at(x, number) for x in rows], shared)
            return pulled_step(f, parts, (moving, of_rows, of_shared), totals, g_ys)

        reversal = Reversal(COND.front, WHILE.front, min(checkpoints, length), advance, retreat)
        first = [*chosen(gs[:carried], moving), *empty_sums(chosen(shared, of_shared), length)]
        totals, g_rows = reversal.run(
            init, length, first, list(map(zeros_like, chosen(rows, of_rows)))
        )
        return [*chosen(merged(init, moving, totals), of_init), *g_rows, *totals[sum(moving) :]]

    def sources(self, given: list[int], params: Params, by_derivative: bool) -> list[int]:
        return through_loop(params[0], given, params[1], by_derivative)

    def tangents(self, xs: list[Array], ts: list[Array], given: Mask, params: Params) -> Any:
        body, carried, scanned, length, checkpoints = params
        init, rows, shared = _split(xs, params)
        floats, (of_init, of_rows, _) = inexact(init), _split(given, params)
        t_init = chosen(or_zeros(init, of_init, ts), floats)
        t_rows, t_shared = ts[sum(of_init) :][: sum(of_rows)], ts[sum(of_init) + sum(of_rows) :]
        f, width = as_function(body), carried + len(t_init)

        def step(*arguments: Array) -> list[Array]:
            state, row = arguments[:width], arguments[width:]
            operands = [*state[:carried], *row[:scanned], *shared]
            seeds = [*state[carried:], *row[scanned:], *t_shared]
            results, found = pushed(f, operands, seeds, (*floats, *given[carried:]))
            return [*results[:carried], *chosen(found[:carried], floats), *found[carried:]]

        results = self._over(step, ([*init, *t_init], [*rows, *t_rows], []), length, checkpoints)
        return [*merged([None] * carried, floats, results[carried:]), *results[width:]]

    def batched(self, batch: Batch) -> Any:
        body, carried, _, length, checkpoints = batch.params
        _, rows, shared = _split(batch.operands, batch.params)
        # A counter stays one number, and so does the length of a loop that it decides.
        made = as_mask(self.sources(list(batch.mapped), batch.params, False))
        init = [batch.full(n) if made[n] else batch.operands[n] for n in range(carried)]
        rows = [
            _swapped(x) if flag else x
            for x, flag in zip(rows, batch.mapped[carried:], strict=False)
        ]
        given = (*made[:carried], *batch.mapped[carried:])

        def step(*operands: Array) -> list[Tensor]:
            return mapped(as_function(body), operands, given, made, batch.size)

        results = self._over(step, (init, rows, shared), length, checkpoints)
        return tuple(
            (y if n < carried else _swapped(y))
            if flag
            else shapes.broadcast_to(y, (batch.size, *y.shape))
            for n, (y, flag) in enumerate(zip(results, made, strict=True))
        )


def _split(operands: Sequence[Any], params: Params) -> tuple[list[Any], list[Any], list[Any]]:
    _, carried, scanned, _, _ = params
    stop = carried + scanned
    return list(operands[:carried]), list(operands[carried:stop]), list(operands[stop:])


def _swapped(x: Array) -> Array:
    return shapes.transpose(x, (1, 0, *range(2, x.ndim)))


SCAN = _Scan("scan", 5)
