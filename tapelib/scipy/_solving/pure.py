"""A function of arrays that takes nothing from around it, and runs on values or on tensors."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tapelib.core.chain import EMPTY
from tapelib.core.op import Array
from tapelib.core.tensor import Tensor
from tapelib.graph.backends.doubts import may_doubt
from tapelib.graph.calling.preparation import lowered
from tapelib.graph.ir.body import Body, type_of
from tapelib.graph.passes.flags import checked_flags
from tapelib.graph.tracing.tracer import trace_body
from tapelib.ops.elementwise.doubt import InDoubt, is_in_doubt
from tapelib.plumbing import nest
from tapelib.plumbing.contexts import QUIET
from tapelib.scipy._values import detached


class Pure:
    """All its calls have the same shapes and dtypes. Given a `body`, that is its graph."""

    def __init__(
        self, function: Callable[..., Any], is_traceable: bool = True, body: Body | None = None
    ) -> None:
        self.function, self.is_traceable, self._body = function, is_traceable, body
        self._derived: dict[Hashable, Pure] = {}
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *arrays: Array) -> Any:
        return self.function(*arrays)

    def derived(self, key: Hashable, function: Callable[..., Any]) -> "Pure":
        """One that is made from this, and is compiled once for each key."""
        return self._derived.setdefault(key, Pure(function, self.is_traceable))

    def body(self, arrays: Sequence[Any]) -> Body:
        if self._body is None:
            types = list(map(type_of, arrays))
            trace = functools.partial(trace_body, every_rule=True)
            self._body = QUIET.copy().run(trace, lambda *xs: nest.leaves(self(*xs)), types, arrays)
        return self._body

    def on_values(self, *operands: Array) -> Callable[..., Any]:
        """A function of plain arrays, which has these as its last arguments."""

        def op_by_op(*args: Array) -> Any:
            return detached(EMPTY.run(self.function, *args, *operands))

        def by_graph(*args: Array) -> Any:
            if self._compiled is None:
                self._compiled = _compiled(self.body([*args, *operands]))
            try:
                results = self._compiled(*args, *operands)
            except InDoubt:
                # At a singular point, such as the drag on a body at rest, this takes the limit.
                return op_by_op(*args)
            return results[0] if len(results) == 1 else results

        return by_graph if self.is_traceable else op_by_op


def _compiled(body: Body) -> Callable[..., Any]:
    program = QUIET.copy().run(lowered, body, checked_flags(None), "numpy")

    def checked(*arrays: Array) -> Any:
        if is_in_doubt((results := program(*arrays))[0]):
            raise InDoubt
        return results

    return checked if may_doubt(body) else program


class Callback(NamedTuple):
    """The user's function: `function(*args, *operands)`."""

    function: Pure
    operands: Sequence[Tensor]
