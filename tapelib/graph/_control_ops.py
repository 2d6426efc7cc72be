"""The ops that hold the bodies of `cond`, `while_loop` and `scan`.

The derivatives of a branch or a scan are again a branch or a scan, whose bodies are traced from
the original's. A `while_loop` has no fixed number of steps to scan back over, and a scan with
checkpoints follows a schedule, so those are differentiated as they run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.jacobians import zeros_like
from tapelib.core.op import Array, Params
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidValueError
from tapelib.graph._composite import (
    Composite,
    FlatFunction,
    Mask,
    check_types,
    chosen,
    inexact,
    merged,
    or_zeros,
    pulled,
    pushed,
    types_of,
)
from tapelib.graph._linearise import forward_and_backward
from tapelib.graph._numpy_backend import compiled
from tapelib.graph._replay import replay
from tapelib.graph.ir import Body
from tapelib.ops import shapes
from tapelib.ops.batching import Batch
from tapelib.ops.inference import ArrayType
from tapelib.transforms.vmap import vmap

_FLAG = ArrayType((), np.dtype(bool))


def _function(body: Body) -> FlatFunction:
    return lambda *arguments: replay(body, arguments)


def _parameter_types(body: Body) -> list[ArrayType]:
    return [node.types[0] for node in body.parameters]


def _axes(mapped: Sequence[bool]) -> list[int | None]:
    return [0 if flag else None for flag in mapped]


def _owning(state: Sequence[Array], owned: list[int]) -> list[Array]:
    """The state, with copies of the arrays that the body writes to in place."""
    return [np.array(x, order="C") if place in owned else x for place, x in enumerate(state)]


class _Control(Composite):
    # The public function, which runs eagerly or makes a node, as the chain requires.
    front: Callable[..., Any]


class _Cond(_Control):
    """Its operands are the predicate and the parameters of both bodies."""

    def run(self, values: Sequence[Array], *bodies: Any) -> Sequence[Array]:
        return compiled(bodies[0 if values[0] else 1])[0](*values[1:])

    def _choose(self, pred: Array, bodies: Params, use: Callable[[FlatFunction], Any]) -> Any:
        return self.front(pred, *[lambda body=body: list(use(_function(body))) for body in bodies])

    def expand(self, tensors: list[Tensor], *bodies: Any) -> Sequence[Array]:
        return self.front(tensors[0], *map(_function, bodies), *tensors[1:])

    def result_types(self, operands: Sequence[Any], params: Params) -> tuple[ArrayType, ...]:
        for body in params:
            check_types(types_of(operands), [_FLAG, *_parameter_types(body)], self.name)
            check_types(body.output_types, params[0].output_types, self.name)
        return params[0].output_types

    def gradients(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        return self._choose(xs[0], params, lambda f: pulled(f, xs[1:], gs, wanted[1:]))

    def tangents(self, xs: list[Array], ts: list[Array], given: Mask, params: Params) -> Any:
        return self._choose(xs[0], params, lambda f: pushed(f, xs[1:], ts, given[1:])[1])

    def batched(self, batch: Batch) -> Any:
        (pred, *xs), axes = batch.operands, _axes(batch.mapped)
        if batch.mapped[0]:
            return tuple(vmap(lambda *row: self.expand(list(row), *batch.params), axes)(pred, *xs))
        return tuple(self._choose(pred, batch.params, lambda f: vmap(f, axes[1:])(*xs)))


class _While(_Control):
    """Its operands are the state and then what all steps share. Both bodies take all of them."""

    def run(self, values: Sequence[Array], *bodies: Any) -> Sequence[Array]:
        carried = len(bodies[1].outputs)
        (goes_on, _), (advance, owned) = compiled(bodies[0]), compiled(bodies[1], carried)
        state: Sequence[Array] = _owning(values[:carried], owned)
        shared = values[carried:]
        while goes_on(*state, *shared)[0]:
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
            check_types(types, _parameter_types(part), self.name)
        state = types[: len(body.outputs)]
        check_types([*condition.output_types, *body.output_types], [_FLAG, *state], self.name)
        return tuple(state)


class _Scan(_Control):
    """Its operands are the state, the arrays that it steps along, and what all steps share.

    Its params are the body, the numbers of the first two kinds, the length and the checkpoints.
    """

    def run(self, values: Sequence[Array], *params: Any) -> Sequence[Array]:
        body, carried, _, length, _ = params
        init, xs, shared = _split(values, params)
        advance, owned = compiled(body, carried)
        ys = [np.empty((length, *y.shape), y.dtype) for y in body.output_types[carried:]]
        state: Sequence[Array] = _owning(init, owned)
        for number, row in enumerate(zip(*xs, strict=True) if xs else (() for _ in range(length))):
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
        return self._over(_function(body), _split(tensors, params), length, checkpoints)

    def result_types(self, operands: Sequence[Any], params: Params) -> tuple[ArrayType, ...]:
        body, carried, scanned, length, checkpoints = params
        counts = (carried, scanned, length, 1 if checkpoints is None else checkpoints - 1)
        if not all(type(n) is int and n >= 0 for n in counts) or carried + scanned > len(operands):
            raise InvalidValueError("The counts in the params of scan are out of range.")
        init, xs, shared = _split(types_of(operands), params)
        rows = [ArrayType(x.shape[1:], x.dtype) for x in xs if x.shape[:1] == (length,)]
        check_types([*init, *rows, *shared], _parameter_types(body), self.name)
        check_types([*body.output_types[:carried], len(rows)], [*init, scanned], self.name)
        ys = [ArrayType((length, *y.shape), y.dtype) for y in body.output_types[carried:]]
        return (*init, *ys)

    def gradients(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        body, carried, scanned, length, checkpoints = params
        if checkpoints is not None:
            return super().gradients(xs, gs, wanted, params)
        init, rows, shared = _split(xs, params)
        floats, (_, of_rows, of_shared) = inexact(init), _split(wanted, params)
        totals = list(map(zeros_like, chosen(shared, of_shared)))

        mask = (*floats, *of_rows, *of_shared)
        forward, backward = forward_and_backward(body, mask, carried, carried + scanned)
        saved = self._over(_function(forward), (init, rows, shared), length)[carried:]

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

    def tangents(self, xs: list[Array], ts: list[Array], given: Mask, params: Params) -> Any:
        body, carried, scanned, length, checkpoints = params
        init, rows, shared = _split(xs, params)
        floats, (of_init, of_rows, _) = inexact(init), _split(given, params)
        t_init = chosen(or_zeros(init, of_init, ts), floats)
        t_rows, t_shared = ts[sum(of_init) :][: sum(of_rows)], ts[sum(of_init) + sum(of_rows) :]
        f, width = _function(body), carried + len(t_init)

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
        init = list(map(batch.full, range(carried)))
        rows = [
            _swapped(x) if flag else x
            for x, flag in zip(rows, batch.mapped[carried:], strict=False)
        ]
        f = vmap(_function(body), [*[0] * carried, *_axes(batch.mapped[carried:])])
        results = self._over(f, (init, rows, shared), length, checkpoints)
        return (*results[:carried], *map(_swapped, results[carried:]))


def _split(operands: Sequence[Any], params: Params) -> tuple[list[Any], list[Any], list[Any]]:
    _, carried, scanned, _, _ = params
    stop = carried + scanned
    return list(operands[:carried]), list(operands[carried:stop]), list(operands[stop:])


def _swapped(x: Array) -> Array:
    return shapes.transpose(x, (1, 0, *range(2, x.ndim)))


COND, WHILE, SCAN = _Cond("cond", 2), _While("while_loop", 2), _Scan("scan", 5)
