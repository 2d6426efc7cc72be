"""A loop or a branch as two sweeps: a forward one that fills a stack, and a backward one.

All the loops and branches within it use that one stack, so nothing runs twice. The cotangent of an
array that is only read goes into them as a sum to add to. So a step's gradient costs what the step
does, whatever its arrays hold. Operands and results go by their places.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np

from tapelib.graph.composites.composite import Mask, chosen
from tapelib.graph.composites.dependence import sources_of_results, union
from tapelib.graph.control.control_ops import Loop
from tapelib.graph.control.stack import TOP, popped, pushed
from tapelib.graph.control.step_sweeps import StepSweeps
from tapelib.graph.control.taping import taped
from tapelib.graph.ir.body import Body, Node, new_value
from tapelib.graph.ir.builder import Builder
from tapelib.graph.ir.chains import links
from tapelib.graph.ir.control import BranchOp, ControlOp
from tapelib.ops.arrays.precision import wider
from tapelib.ops.results.inference import ArrayType

Values = dict[int, int]


def sweeps_of(stack: int, node: Node, pullback: Node | None, forced: Collection[int]) -> "Sweeps":
    """Without a pullback, the backward sweep only undoes the writes to the `forced` results."""
    wanted, seeded = (
        pullback.params[2:]
        if pullback
        else ((False,) * len(node.inputs), (False,) * len(node.types))
    )
    return (_BranchSweeps if isinstance(node.op, BranchOp) else _LoopSweeps)(
        stack, node, wanted, seeded, forced
    )


def _places(mask: Sequence[bool]) -> list[int]:
    return [place for place, flag in enumerate(mask) if flag]


class Sweeps:
    # The results and the operands that the backward sweep takes, and the types of its sums.
    restored: list[int]
    needed: list[int]
    sums: dict[int, ArrayType]
    types: list[ArrayType]

    def __init__(self, stack: int, node: Node, wanted: Mask, seeded: Mask) -> None:
        self.stack, self.node = stack, node
        self.wanted, self.seeded = _places(wanted), _places(seeded)

    def forward(self, builder: Builder, top: int, node: Node) -> int:
        """Add it with the operands and the results of this node, and give the new top."""
        raise NotImplementedError

    def backward(
        self,
        builder: Builder,
        top: int,
        ends: Values,
        operands: Values,
        seeds: list[int],
        sums: Values,
    ) -> tuple[int, Values, Values]:
        """The top, the first version of each restored result, and the operands' cotangents."""
        raise NotImplementedError

    def takes_sum(self, place: int) -> bool:
        return self.sums.get(place) == self.types[place]

    def _step(self, body: Body, first: int, wanted: Mask, seeded: Mask, *rest: Any) -> StepSweeps:
        sums = tuple(self.sums.get(first + place) for place in range(len(wanted)))
        nested = functools.partial(sweeps_of, self.stack)
        return StepSweeps(taped(body, wanted, seeded, sums), self.stack, nested, *rest)

    def _first_sums(self, builder: Builder, given: Values) -> list[int]:
        return [given[n] if n in given else builder.zeros(like) for n, like in self.sums.items()]


class _BranchSweeps(Sweeps):
    def __init__(
        self, stack: int, node: Node, wanted: Mask, seeded: Mask, forced: Collection[int]
    ) -> None:
        super().__init__(stack, node, wanted, seeded)
        self.types = [ArrayType((), np.dtype(bool)), *node.params[0].parameter_types]
        self._ends = ends = {operand - 1: result for result, operand in links(node).items()}
        self.sums = {
            n: self.types[n] for n in self.wanted if n - 1 not in ends and self.types[n].shape
        }
        given = set(range(len(wanted) - 1)) - ends.keys()
        restored = {place for place, result in ends.items() if result in forced}
        while True:
            self._steps = [
                self._step(body, 1, wanted[1:], seeded, given, ends, restored)
                for body in node.params
            ]
            if all(step.restored == restored for step in self._steps):
                break
            restored = restored.union(*[step.restored for step in self._steps])
        self._places = sorted(restored)
        self.restored = [ends[place] for place in self._places]
        self.needed = [0, *sorted({1 + place for step in self._steps for place in step.needed})]

    def forward(self, builder: Builder, top: int, node: Node) -> int:
        inputs, after = (node.inputs[0], top, *node.inputs[1:]), new_value()
        bodies = tuple(step.forward() for step in self._steps)
        builder.keep(
            node._replace(
                inputs=inputs,
                params=bodies,
                outputs=(after, *node.outputs),
                types=(TOP, *node.types),
            )
        )
        return after

    def backward(
        self,
        builder: Builder,
        top: int,
        ends: Values,
        operands: Values,
        seeds: list[int],
        sums: Values,
    ) -> tuple[int, Values, Values]:
        places = [*self._places, *[place - 1 for place in self.needed[1:]]]
        inputs = [
            top,
            *map(ends.__getitem__, self.restored),
            *map(operands.__getitem__, self.needed[1:]),
        ]
        inputs += [*seeds, *self._first_sums(builder, sums)]
        bodies = []
        for step in self._steps:
            inner = Builder()
            first, *rest = inner.parameters(builder.types_of(inputs))
            last, starts, cotangents = step.backward(
                inner, first, dict(zip(places, rest, strict=False)), rest[len(places) :]
            )
            bodies.append(inner.body([last, *map(starts.__getitem__, self._places), *cotangents]))
        top, *results = builder.add(
            self.node.op, [operands[0], *inputs], tuple(bodies), bodies[0].output_types
        )
        cotangents = results[len(self.restored) :]
        return (
            top,
            dict(zip(self.restored, results, strict=False)),
            dict(zip(self.wanted, cotangents, strict=True)),
        )


class _LoopSweeps(Sweeps):
    def __init__(
        self, stack: int, node: Node, wanted: Mask, seeded: Mask, forced: Collection[int]
    ) -> None:
        super().__init__(stack, node, wanted, seeded)
        self.op = cast(Loop, node.op)
        body = node.params[self.op.step_place]
        self.types = body.parameter_types
        self.carried, scanned = self.op.counts(node.params)
        self.first_shared = self.carried + scanned
        carried, reached = self.carried, self.op.reached(wanted, node.params)
        useful = _useful(body, seeded, carried)
        seeded = tuple(a and b for a, b in zip(reached, useful, strict=True))
        wanted = (*seeded[:carried], *wanted[carried:])
        self._moving, self._ys = (
            _places(seeded[:carried]),
            [n for n in _places(seeded) if n >= carried],
        )
        self._rows = [n for n in self.wanted if carried <= n < self.first_shared]
        self.sums = {n: _type_of_sum(body, n) for n in self.wanted if n >= self.first_shared}
        ends = {place: place for place in range(carried)}
        self.step = self._step(body, 0, wanted, seeded, range(carried, len(wanted)), ends, forced)
        self.restored, self.needed = sorted(self.step.restored), sorted(self.step.needed)

    def forward(self, builder: Builder, top: int, node: Node) -> int:
        step, after = self.step.forward(), new_value()
        if not self.op.is_open:
            params = (step, 1 + self.carried, *node.params[2:4], None)
            outputs, types = (after, *node.outputs), (TOP, *node.types)
            builder.keep(
                node._replace(
                    inputs=(top, *node.inputs), params=params, outputs=outputs, types=types
                )
            )
            return after
        test, counting, count = Builder(), Builder(), new_value()
        given = test.parameters([TOP, TOP, *self.types])
        before, *arguments = counting.parameters([TOP, TOP, *self.types])
        results = [
            counting.apply("add", before, counting.constant(np.int64(1))),
            *counting.inline(step, arguments),
        ]
        params = test.body(test.inline(node.params[0], given[2:])), counting.body(results)
        inputs, outputs = (builder.zeros(TOP), top, *node.inputs), (count, after, *node.outputs)
        builder.keep(
            node._replace(
                inputs=inputs, params=params, outputs=outputs, types=(TOP, TOP, *node.types)
            )
        )
        return pushed(builder, after, [count], self.stack)

    def backward(
        self,
        builder: Builder,
        top: int,
        ends: Values,
        operands: Values,
        seeds: list[int],
        sums: Values,
    ) -> tuple[int, Values, Values]:
        given = dict(zip(self.seeded, seeds, strict=True))
        count: list[int] = []
        if self.op.is_open:
            top, count = popped(builder, top, [TOP], self.stack)
        state = [top, *map(ends.__getitem__, self.restored)]
        state += [given[n] if n in given else builder.zeros(self.types[n]) for n in self._moving]
        state += self._first_sums(builder, sums)
        rows = [operands[n] for n in self.needed if n < self.first_shared]
        rows = [_backwards(builder, x) for x in (*rows, *map(given.__getitem__, self._ys))]
        shared = [operands[n] for n in self.needed if n >= self.first_shared]
        row_types = [ArrayType(like.shape[1:], like.dtype) for like in builder.types_of(rows)]
        step = self._step_back(
            builder.types_of(count), builder.types_of(state), row_types, builder.types_of(shared)
        )
        if self.op.is_open:
            test = Builder()
            left, *_ = test.parameters(step.parameter_types)
            params: Any = test.body([test.apply("not_equal", left, test.zeros(TOP))]), step
            types = list(step.output_types)
        else:
            length = self.node.params[3]
            params, types = (step, len(state), len(rows), length, None), builder.types_of(state)
            types += [
                ArrayType((length, *y.shape), y.dtype) for y in step.output_types[len(state) :]
            ]
        results = iter(
            builder.add(self.op, [*count, *state, *rows, *shared], params, types)[len(count) :]
        )
        top = next(results)
        starts = {place: next(results) for place in self.restored}
        found = {place: next(results) for place in (*self._moving, *self.sums)}
        found |= {place: _backwards(builder, next(results)) for place in self._rows}
        for place in self.wanted:
            if place not in found:
                found[place] = builder.zeros(self.types[place])
            elif place in self.sums and not self.takes_sum(place):
                found[place] = builder.apply(
                    "cast", found[place], params=(self.types[place].dtype,)
                )
        return top, starts, found

    def _step_back(self, *types: list[ArrayType]) -> Body:
        """From the types of the count, the state, the rows and what is shared."""
        builder = Builder()
        count, (top, *state), rows, shared = map(builder.parameters, types)
        restored, moving, split = len(self.restored), len(self._moving), len(rows) - len(self._ys)
        known = dict(
            zip(
                [*self.restored, *self.needed],
                [*state[:restored], *rows[:split], *shared],
                strict=True,
            )
        )
        rest = [*state[restored:][:moving], *rows[split:], *state[restored + moving :]]
        top, starts, found = self.step.backward(builder, top, known, rest)
        count = [builder.apply("subtract", left, builder.constant(np.int64(1))) for left in count]
        g_rows, sums = found[moving:][: len(self._rows)], found[moving + len(self._rows) :]
        return builder.body([*count, top, *starts.values(), *found[:moving], *sums, *g_rows])


def _useful(body: Body, seeded: Mask, carried: int) -> Mask:
    """The results of a step from which a derivative can reach a seed, in this step or a later."""
    while True:
        sources = union(chosen(sources_of_results(body, True), seeded))
        wider_mask = tuple(
            flag or (n < carried and bool(sources >> n & 1)) for n, flag in enumerate(seeded)
        )
        if wider_mask == seeded:
            return seeded
        seeded = wider_mask


def _type_of_sum(body: Body, place: int) -> ArrayType:
    """A long sum is made in a wider dtype, unless the steps add only to parts of it."""
    [value], [like] = body.nodes[place].outputs, body.nodes[place].types
    users = [node.op for node in body.nodes if value in node.inputs]
    in_parts = like.shape and any(op.is_indexing or isinstance(op, ControlOp) for op in users)
    return like if in_parts else ArrayType(like.shape, wider(like.dtype))


def _backwards(builder: Builder, value: int) -> int:
    return builder.apply("getitem", value, params=(None, slice(None, None, -1), False))
