"""Random draws in a rolled loop. Those of all its rounds are made beforehand, in their order."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.operands import as_tensor, is_numeric
from tapelib.core.tensor import Tensor, wrap
from tapelib.following.state.places import GeneratorState
from tapelib.following.versions.draws import draw
from tapelib.graph.ir.body import type_of
from tapelib.graph.statements.values import NoGraph
from tapelib.graph.tracing.tracer import Tracer
from tapelib.ops.results.inference import ArrayType


class Draws:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._generator: Any = None
        self._makers: list[tuple[Callable[[], Any], ArrayType]] = []
        self.parameters: list[int] = []

    def stand_in(self, generator: Any, make: Callable[[], Any]) -> Tensor:
        before = GeneratorState(generator)
        example = make()
        before.put_back()
        if (
            not is_numeric(example)
            or np.result_type(example).kind not in "bif"
            or self._generator not in (None, generator)
        ):
            raise NoGraph("draws from two generators, or something other than numbers")
        parameter = self._tracer.parameter_like(example, "draw")
        self._generator = generator
        self._makers.append((make, type_of(example)))
        self.parameters.append(parameter.id)
        return wrap(parameter)

    def for_all_rounds(self, count: int) -> list[Tensor]:
        """One array for each parameter. They are drawn as one, in which integers are floats."""
        makers = [(make, not like.shape, like.dtype.kind == "i") for make, like in self._makers]

        def make_all() -> Any:
            table = np.empty((count, ends[-1]))
            for row in table:
                for (make, is_scalar, is_integer), start, stop in zip(
                    makers, ends, ends[1:], strict=False
                ):
                    drawn = make()
                    if is_integer and np.any(np.abs(drawn) > 1 << 53):
                        raise OverflowError("A rolled loop has drawn an integer beyond 2**53.")
                    row[start if is_scalar else slice(start, stop)] = (
                        drawn if is_scalar else drawn.ravel()
                    )
            return table

        ends = np.cumsum([0, *[math.prod(like.shape) for _, like in self._makers]]).tolist()
        table = as_tensor(draw(self._generator, make_all)) if makers else None
        return [
            table[:, start:stop].reshape(count, *like.shape).astype(like.dtype)  # type: ignore[index]
            for (_, like), start, stop in zip(self._makers, ends, ends[1:], strict=False)
        ]
