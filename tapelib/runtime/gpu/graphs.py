"""A traced function on the card, node by node. Loops and branches are driven from the host."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from tapelib.core.devices import THIS_THREAD
from tapelib.core.op import Array
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.graph.control.control_ops import COND, WHILE
from tapelib.graph.control.scan_op import SCAN
from tapelib.graph.ir.body import CONSTANT, Body, Node
from tapelib.graph.ir.liveness import is_fresh, last_uses, with_writes_in_place
from tapelib.runtime.devices.device import Operation
from tapelib.runtime.gpu.array import CardArray

NodeFunction = Callable[[Sequence[Array]], Sequence[Array]]


class CardProgram:
    """`device` has the methods `run` and `uploaded`. For `carried`, see `with_writes_in_place`."""

    def __init__(self, device: Any, body: Body, carried: int = 0) -> None:
        self.device, (body, self.owned, *_) = device, with_writes_in_place(body, carried)
        self.parameters = [node.outputs[0] for node in body.parameters]
        self.outputs = body.outputs
        self.fresh = {value for node in body.nodes if is_fresh(node) for value in node.outputs}
        self.constants: dict[int, Array] = {}
        self.functions = []
        pairs = list(zip(body.nodes, last_uses(body.nodes, body.outputs), strict=True))
        for node, dead in pairs[len(self.parameters) :]:
            if node.op is not CONSTANT:
                self.functions.append((self._function_for(node), node, dead))
            elif type(value := node.params[0]) in PYTHON_SCALARS:
                self.constants[node.outputs[0]] = value
            else:
                self.constants[node.outputs[0]] = device.uploaded(value)

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        if THIS_THREAD.cancellation:
            THIS_THREAD.cancellation.check()
        known = self.constants | dict(zip(self.parameters, arguments, strict=True))
        for function, node, dead in self.functions:
            results = function([known[value] for value in node.inputs])
            known.update(zip(node.outputs, results, strict=True))
            for value in dead:
                del known[value]
        return [known[value] for value in self.outputs]

    def with_own_results(self, arguments: Sequence[Array]) -> list[Array]:
        """Results that share no memory, since the caller may write to them."""
        return [
            y if value in self.fresh and value not in self.outputs[:place] else self._copied(y)
            for place, (value, y) in enumerate(zip(self.outputs, self(arguments), strict=True))
        ]

    def _copied(self, x: Array) -> CardArray:
        return x.copy() if type(x) is CardArray else self.device.uploaded(np.asarray(x))

    def _first_state(self, state: Sequence[Array]) -> list[Array]:
        return [self._copied(x) if place in self.owned else x for place, x in enumerate(state)]

    def _function_for(self, node: Node) -> NodeFunction:
        for op, make in ((COND, self._cond), (WHILE, self._while_loop), (SCAN, self._scan)):
            if node.op is op:
                return make(node)
        operation = Operation(node.op, node.op.name, node.params, node.types)
        return functools.partial(self.device.run, operation)

    def _cond(self, node: Node) -> NodeFunction:
        if_true, if_false = (CardProgram(self.device, body) for body in node.params)
        return lambda inputs: (if_true if inputs[0] else if_false)(inputs[1:])

    def _while_loop(self, node: Node) -> NodeFunction:
        condition, body = node.params
        carried = len(body.outputs)
        goes_on = CardProgram(self.device, condition)
        advance = CardProgram(self.device, body, carried)

        def loop(inputs: Sequence[Array]) -> Sequence[Array]:
            state, shared = advance._first_state(inputs[:carried]), inputs[carried:]
            while goes_on([*state, *shared])[0]:
                state = advance([*state, *shared])
            return state

        return loop

    def _scan(self, node: Node) -> NodeFunction:
        body, carried, scanned, length, _ = node.params
        advance = CardProgram(self.device, body, carried)

        def loop(inputs: Sequence[Array]) -> Sequence[Array]:
            state = advance._first_state(inputs[:carried])
            xs, shared = inputs[carried : carried + scanned], inputs[carried + scanned :]
            ys = [CardArray(cupy.empty(*like)) for like in node.types[carried:]]
            for number in range(length):
                results = advance([*state, *[x[number] for x in xs], *shared])
                state = results[:carried]
                for column, y in zip(ys, results[carried:], strict=True):
                    column[number] = y
            return [*state, *ys]

        return loop
