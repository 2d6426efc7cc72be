"""The values of a trace that can be had after all, since no argument has a part in them.

Such are a count that a rolled loop has kept, and a random draw. They are computed when asked for.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.core.chain import EMPTY
from tapelib.core.op import Array
from tapelib.graph.ir.body import CONSTANT, Body, Node, only_checks
from tapelib.graph.ir.dead_state import only_for

# The bits for what a value depends on: an argument, or an input that the function may look at.
ARGUMENT, INPUT = 1, 2


class KnownValues:
    def __init__(self, parameters: list[Node], nodes: list[Node]) -> None:
        self._parameters, self._nodes, self._done = parameters, nodes, 0
        self._sources: dict[int, int] = {}
        # For a parameter that is no argument: what it depends on, and how to get its value.
        self.given: dict[int, tuple[Callable[[], int], Callable[[], Array]]] = {}
        self._values: dict[int, Array] = {}

    def sources(self, value: int) -> int:
        for node in self._nodes[self._done :]:
            given = list(map(self._of, node.inputs))
            found: Sequence[int] | None = None
            if not only_checks(node):
                found = [ARGUMENT] * len(node.outputs)
            elif hasattr(node.op, "sources"):
                found = node.op.sources(given, node.params, False)
            if found is None:
                found = [functools.reduce(operator.or_, given, 0)] * len(node.outputs)
            self._sources.update(zip(node.outputs, found, strict=True))
        self._done = len(self._nodes)
        return self._of(value)

    def _of(self, value: int) -> int:
        if value not in self._sources:
            self._sources[value] = self.given[value][0]() if value in self.given else ARGUMENT
        return self._sources[value]

    def value(self, wanted: int) -> Array:
        """It must not depend on an argument."""
        if wanted not in self._values:
            values: dict[int, Any] = {}
            body, used = only_for(Body((*self._parameters, *self._nodes), (wanted,)))
            for place, node in enumerate(body.nodes):
                if place < len(self._parameters):
                    found = [self.given[node.outputs[0]][1]() if place in used else None]
                elif node.op is CONSTANT:
                    found = list(node.params)
                else:
                    operands, params = node.arguments([values[x] for x in node.inputs])
                    with np.errstate(all="ignore"):
                        found = EMPTY.run(node.op.kernel, *operands, *params)
                    found = found if node.op.several_outputs else [found]
                values.update(zip(node.outputs, found, strict=True))
            self._values[wanted] = np.asarray(values[wanted])[()]
        return self._values[wanted]
