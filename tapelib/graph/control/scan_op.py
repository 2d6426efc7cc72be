"""The op that holds the body of `scan`.

Its derivatives and its batched form are again scans, whose bodies are traced from the original's.
Only with checkpoints is the backward pass another kind of loop.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.core.devices import THIS_THREAD
from tapelib.core.op import Array, Params
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidValueError
from tapelib.graph.backends.numpy_backend import compiled
from tapelib.graph.composites import composite
from tapelib.graph.composites.composite import FlatFunction, Mask, check_types, chosen, merged
from tapelib.graph.composites.linearise import forward_and_backward
from tapelib.graph.composites.replay import as_function, replay
from tapelib.graph.control import stack
from tapelib.graph.control.control_ops import Loop, Parts, empty_sums, owning
from tapelib.graph.control.pullback import WITHIN_SWEEP
from tapelib.graph.control.reversal import slots_for
from tapelib.graph.control.stack import size_of
from tapelib.graph.ir.body import Body, held
from tapelib.graph.ir.chains import has_open_index
from tapelib.ops.results.inference import ArrayType


class _Scan(Loop):
    """Its params are the step, the two `counts`, the length and the checkpoints."""

    step_place, is_open = 0, False

    def counts(self, params: Params) -> tuple[int, int]:
        return params[1], params[2]

    def run_in_place(self, donated: Sequence[int], values: Sequence[Array], *params: Any) -> Any:
        body, carried, _, length, _ = params
        init, xs, shared = self.split(values, params)
        advance, owned = compiled(body, carried)
        ys = [np.empty((length, *y.shape), y.dtype) for y in body.output_types[carried:]]
        state: Sequence[Array] = owning(init, owned, donated)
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

    def repeat(self, step: FlatFunction, parts: Parts, params: Params) -> list[Array]:
        (init, xs, shared), (*_, length, checkpoints) = parts, params

        def paired(state: Any, row: Any) -> Any:
            results = tuple(step(*state, *row, *shared))
            return results[: len(init)], results[len(init) :]

        state, ys = self.front(paired, tuple(init), tuple(xs), length, checkpoints)
        return [*state, *ys]

    def expand(self, tensors: list[Tensor], *params: Any) -> Sequence[Array]:
        body, carried, _, length, _ = params
        if length:
            return super().expand(tensors, *params)
        ys = [np.zeros((0, *y.shape), y.dtype) for y in body.output_types[carried:]]
        return [*tensors[:carried], *ys]

    def result_types(self, types: list[ArrayType], params: Params) -> tuple[ArrayType, ...]:
        body, carried, scanned, length, checkpoints = params
        counts = (carried, scanned, length, 1 if checkpoints is None else checkpoints - 1)
        if not all(type(n) is int and n >= 0 for n in counts) or carried + scanned > len(types):
            raise InvalidValueError("The counts in the params of scan are out of range.")
        init, xs, shared = self.split(types, params)
        rows = [ArrayType(x.shape[1:], x.dtype) for x in xs if x.shape[:1] == (length,)]
        check_types([*init, *rows, *shared], body.parameter_types, self.name)
        check_types([*body.output_types[:carried], len(rows)], [*init, scanned], self.name)
        ys = [ArrayType((length, *y.shape), y.dtype) for y in body.output_types[carried:]]
        return (*init, *ys)

    def recomputing(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        slots = min(slots_for(xs[: params[1]]), params[3])
        return self.by_schedule(xs, gs, wanted, params, params[3], slots)

    def gradients(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        body, carried, scanned, length, checkpoints = params
        if checkpoints is not None:
            if not length or composite.calls_back(body):
                return super().gradients(xs, gs, wanted, params)
            return self.by_schedule(xs, gs, wanted, params, length, min(checkpoints, length))
        if (
            length
            and not composite.calls_back(body)
            and (WITHIN_SWEEP.get() or not _is_dense(body, length))
        ):
            return self.by_sweeps(xs, gs, wanted, params)
        init, rows, shared = self.split(xs, params)
        floats, (_, of_rows, of_shared) = composite.inexact(init), self.split(wanted, params)
        totals = empty_sums(chosen(shared, of_shared), length)

        mask = (*floats, *of_rows, *of_shared)
        forward, backward = forward_and_backward(body, mask, carried, carried + scanned)
        saved = self.repeat(as_function(forward), (init, rows, shared), params)[carried:]

        def step_back(*arguments: Array) -> list[Array]:
            g_state, sums = arguments[:carried], arguments[carried:][: len(totals)]
            row = arguments[carried + len(totals) :]
            found = replay(backward, [*row[: len(saved)], *g_state, *row[len(saved) :], *shared])
            g_rows, shares = found[sum(floats) :][: sum(of_rows)], found[len(found) - len(sums) :]
            return [*merged(g_state, floats, found), *map(np.add, sums, shares), *g_rows]

        backwards = [x[::-1] for x in (*saved, *gs[carried:])]
        results = self.repeat(step_back, ([*gs[:carried], *totals], backwards, []), params)
        g_init, g_rows = results[:carried], [g[::-1] for g in results[carried + len(totals) :]]
        return [*chosen(g_init, wanted[:carried]), *g_rows, *results[carried:][: len(totals)]]


def _is_dense(body: Body, length: int) -> bool:
    """Whether to keep what each step needs as rows of ordinary arrays.

    Those can be handed from a function's graph to that of its derivative, which a stack cannot.
    """
    in_parts = any(
        has_open_index(node) or node.op.hands_down or held(node.params) for node in body.nodes
    )
    size = sum(size_of(like) for node in body.nodes if node.inputs for like in node.types)
    return not in_parts and length * size <= stack.BUDGET


SCAN = _Scan("scan", 5)
