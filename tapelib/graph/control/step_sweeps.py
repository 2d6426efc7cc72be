"""The two sweeps through one step of a loop, or through one branch."""

import collections
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tapelib.graph.control.pullback import PULLBACK
from tapelib.graph.control.residuals import Residuals
from tapelib.graph.control.stack import TOP, popped, pushed
from tapelib.graph.control.taping import Taped
from tapelib.graph.ir.body import CONSTANT, PARAMETER, Body, Node, new_value
from tapelib.graph.ir.builder import Builder
from tapelib.graph.ir.chains import links
from tapelib.graph.ir.control import ControlOp
from tapelib.ops.declaring.registry import op_named
from tapelib.ops.results.inference import infer


def call_of(node: Node) -> Any:
    """The same for a loop or a branch and for its pullback."""
    if node.op is PULLBACK:
        op, params, wanted, _ = node.params
        return op, params, node.inputs[: len(wanted)]
    return (node.op, node.params, node.inputs) if isinstance(node.op, ControlOp) else None


class StepSweeps:
    """Parameters and results go by their places.

    The backward sweep may have the parameters that are `given`, and for each parameter in `ends`
    the result that is its last version. Of those it takes the `restored` back to the start: all
    that are `forced`, and any that it reads. `nested(node, pullback, forced)` gives the sweeps of
    a loop or a branch.
    """

    def __init__(
        self,
        taped: Taped,
        stack: int,
        nested: Callable[..., Any],
        given: Collection[int],
        ends: Mapping[int, int],
        forced: Collection[int],
    ) -> None:
        self.taped, self.stack, self._nested, self._ends = taped, stack, nested, ends
        body = taped.body
        self._starts = [node.outputs[0] for node in body.parameters[: taped.parameters]]
        producers = {value: node for node in body.nodes for value in node.outputs}
        fixed = {self._starts[place] for place in given}
        # A counter is found by subtracting its step, so it can be had at any time.
        self._counters = {
            place: node
            for place, end in ends.items()
            if (node := producers[body.outputs[end]]).op.name == "add"
            and (node.inputs[0], node.types[0]) == (self._starts[place], TOP)
            and (node.inputs[1] in fixed or producers[node.inputs[1]].op is CONSTANT)
        }
        chains = {self._starts[place]: body.outputs[end] for place, end in ends.items()}
        counters = {self._starts[place] for place in self._counters}
        self._residuals = Residuals(body, fixed | counters, chains)
        self._forward = [node for node in body.nodes if node.name in taped.forward]
        self._backward = self._timed()
        self._inner: dict[Any, Any] = {}

        self.restored = set(forced)
        while True:
            self._plan()
            needed = {n for n, start in enumerate(self._starts) if start in self._residuals.needed}
            if needed & ends.keys() <= self.restored:
                break
            self.restored |= needed & ends.keys()
        self.needed = needed - ends.keys()

    def _timed(self) -> list[tuple[Node, int, Node | None]]:
        """The backward nodes. Each has the earliest time of the step that can still serve it and
        all later ones, and the loop or branch whose sweep it is.
        """
        taped, times = self.taped, self._residuals.times
        controls = {call_of(node): node for node in self._forward if node.op is not PULLBACK}
        controls.pop(None, None)
        own = {value for node in self._forward for value in node.outputs}
        found, time = [], len(taped.body.parameters) - 1
        for node in reversed(taped.body.nodes):
            if node.name in taped.forward or node.op in (CONSTANT, PARAMETER):
                continue
            control = controls.pop(call_of(node), None) if node.op is PULLBACK else None
            if control and times[control.outputs[0]] < time:
                control = None
            used = control.outputs if control else [v for v in node.inputs if v in own]
            time = max([time, *[times[value] for value in used]])
            found.append((node, time, control))
        return found[::-1]

    # The backward sweep, which decides what the forward one has to keep

    def _plan(self) -> None:
        residuals, body = self._residuals, self.taped.body
        residuals.begin()
        self._top = self._first_top = residuals.builder.parameters([TOP])[0]
        # The values of the backward nodes, the overwritten parts, and the sweeps within.
        self._made = {
            node.outputs[0]: node.outputs[0] for node in body.parameters[len(self._starts) :]
        }
        self._overwritten: dict[str, int] = {}
        self._within: dict[str, Any] = {}
        starts = {self._starts[place] for place in self.restored}
        self._undone = {v for v, (start, _) in residuals.versions.items() if start in starts}
        pending = [node for node in self._forward if not self._undone.isdisjoint(node.outputs)]
        sums = self._sums_to_add_to()

        def undo_after(time: float) -> None:
            while pending and residuals.times[pending[-1].outputs[0]] > time:
                self._undo(pending.pop())

        for node, time, control in self._backward:
            undo_after(time)
            if control is not None:
                if pending and pending[-1] is control:
                    pending.pop()
                self._sweep_back(control, node, sums)
            elif self._made.keys().isdisjoint(node.outputs):
                inputs = [self._value(value, time) for value in node.inputs]
                made = residuals.builder.keep(node._replace(inputs=tuple(inputs)))
                self._made.update(zip(made, made, strict=True))
        undo_after(-1)
        time = len(body.parameters) - 1
        self._results = [residuals.fetched(self._starts[n], time) for n in sorted(self.restored)]
        self._results += [self._value(value, time) for value in body.outputs[self.taped.results :]]
        for place in self.restored & self._counters.keys():
            residuals.needed.add(self._counters[place].inputs[1])

    def _value(self, value: int, time: int) -> int:
        return self._made[value] if value in self._made else self._residuals.fetched(value, time)

    def _sums_to_add_to(self) -> dict[int, Node]:
        """By a value, the node that adds it to an earlier one, if that is its only use."""
        body, times = self.taped.body, self._residuals.times
        uses = collections.Counter(
            [*body.outputs, *(v for node in body.nodes for v in node.inputs)]
        )
        types = self._residuals.types
        return {
            node.inputs[1]: node
            for node, _, _ in self._backward
            if node.op.name == "add"
            and uses[node.inputs[1]] == 1
            and times[node.inputs[0]] < times[node.inputs[1]]
            and types[node.inputs[0]] == types[node.inputs[1]]
        }

    def _undo(self, node: Node) -> None:
        if node.op.hands_down is None:
            self._sweep_back(node, None, {})
            return
        residuals, time = self._residuals, self._residuals.times[node.outputs[0]]
        places = [residuals.fetched(value, time) for value in node.inputs[2:]]
        old = self._overwritten[node.name] = new_value()
        [residuals.builder.types[old]] = infer(op_named("getitem"), node.types, node.params)
        inputs = (old, residuals.fetched(node.outputs[0], time), *places)
        [earlier] = residuals.builder.add(op_named("setitem"), inputs, node.params, node.types)
        residuals.restored[node.inputs[1]] = earlier

    def _sweep_back(self, control: Node, pullback: Node | None, sums: dict[int, Node]) -> None:
        residuals, time = self._residuals, self._residuals.times[control.outputs[0]]
        forced = frozenset(n for n in links(control) if control.outputs[n] in self._undone)
        if (known := (control.name, pullback is None, forced)) not in self._inner:
            self._inner[known] = self._nested(control, pullback, forced)
        sweeps = self._within[control.name] = self._inner[known]
        seeds = pullback.inputs[len(control.inputs) :] if pullback else ()
        results = dict(zip(sweeps.wanted, pullback.outputs, strict=True)) if pullback else {}
        added = {n: sums[y] for n, y in results.items() if y in sums and sweeps.takes_sum(n)}
        self._top, starts, cotangents = sweeps.backward(
            residuals.builder,
            self._top,
            {n: residuals.fetched(control.outputs[n], time) for n in sweeps.restored},
            {n: residuals.fetched(control.inputs[n], time) for n in sweeps.needed},
            [self._value(value, time) for value in seeds],
            {n: self._value(node.inputs[0], time) for n, node in added.items()},
        )
        for result in forced:
            residuals.restored[control.inputs[links(control)[result]]] = starts[result]
        for place, value in results.items():
            self._made[added[place].outputs[0] if place in added else value] = cotangents[place]

    # The bodies

    def forward(self) -> Body:
        """It takes the top and the step's parameters, and gives the top and the step's results."""
        builder, body = Builder(), self.taped.body
        [top], frame = builder.parameters([TOP]), list(self._residuals.pushed)
        for node in body.parameters[: len(self._starts)]:
            builder.keep(node)
        olds = {}
        for node in body.nodes:
            if node.name in self._overwritten:
                olds[node.name] = builder.apply("getitem", *node.inputs[1:], params=node.params)
            if node.name in self._within:
                top = self._within[node.name].forward(builder, top, node)
            elif node.name in self.taped.forward or node.op is CONSTANT:
                builder.keep(node)
        frame += [olds[name] for name in self._overwritten]
        return builder.body(
            [pushed(builder, top, frame, self.stack), *body.outputs[: self.taped.results]]
        )

    def backward(
        self, builder: Builder, top: int, known: Mapping[int, int], rest: list[int]
    ) -> tuple[int, dict[int, int], list[int]]:
        """The top, the restored parameters and the cotangents.

        `known` has the needed parameters, and the ends of those to restore. The `rest` are the
        seeds and the sums.
        """
        residuals, body = self._residuals, self.taped.body
        kept = [*residuals.pushed.values(), *self._overwritten.values()]
        top, frame = popped(builder, top, residuals.builder.types_of(kept), self.stack)
        inner = {self._first_top: top}
        inner.update(zip(kept, frame, strict=True))
        inner.update(
            zip(
                [node.outputs[0] for node in body.parameters[len(self._starts) :]],
                rest,
                strict=True,
            )
        )
        inner.update({self._starts[place]: known[place] for place in self.needed})
        for place in self.restored:
            if place in self._counters:
                step = residuals.producers[self._counters[place].inputs[1]]
                size = (
                    builder.constant(*step.params)
                    if step.op is CONSTANT
                    else inner[step.outputs[0]]
                )
                inner[self._starts[place]] = builder.add(
                    op_named("subtract"), (known[place], size), (), [TOP]
                )[0]
            else:
                inner[body.outputs[self._ends[place]]] = known[place]
        top, *results = builder.splice(residuals.builder.nodes, inner, [self._top, *self._results])
        return (
            top,
            dict(zip(sorted(self.restored), results, strict=False)),
            results[len(self.restored) :],
        )
