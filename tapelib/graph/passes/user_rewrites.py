"""What a user's pass sees of a graph, and how its answer becomes nodes.

NumPy calls on the values it sees are only noted down. They are traced once the pass has returned,
so a node that the pass leaves alone costs no trace.
"""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_tensor
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.graph.ir.body import CONSTANT, Body, Node, inlined
from tapelib.graph.ir.printing import call_name, type_text
from tapelib.graph.ir.rewriter import Outcome, Rewriter
from tapelib.graph.tracing.tracer import trace_body
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest


class Formula(np.lib.mixins.NDArrayOperatorsMixin):
    """A NumPy call on values of a graph, to be traced later."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._call = function, args, kwargs

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        # `y += 1` gives y a new formula: the values of a graph are never written to.
        if kwargs.get("out", [None])[0] is args[0]:
            del kwargs["out"]
        return Formula(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return Formula(function, *args, **kwargs)

    def __getitem__(self, index: Any) -> "Formula":
        return Formula(operator.getitem, self, index)

    def __getattr__(self, name: str) -> "Formula":
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"A value in a pass has no attribute {name!r}.")
        return Formula(getattr, self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> "Formula":
        return Formula(operator.call, self, *args, **kwargs)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidTypeError(
            "A pass cannot look at the elements of a value, which are not known until the graph "
            "runs. Use `value.constant` or `value.is_all(number)`, and `a is b` to compare two."
        )

    __bool__ = __iter__ = __array__ = __float__ = __index__ = _refuse


class Value(Formula):
    """An input of a node, on which a pass writes NumPy code. It has a `shape`, `ndim` and `dtype`.

    `constant` has its elements if they are known, and is otherwise None.
    """

    def __init__(self, number: int, rewriter: Rewriter, values: dict[int, "Value"]) -> None:
        self._number, self._rewriter, self._values = number, rewriter, values
        self.shape, self.dtype = rewriter.types[number]
        self.ndim = len(self.shape)
        self.constant = rewriter.constant(number)
        if isinstance(self.constant, np.ndarray):
            self.constant = np.broadcast_to(self.constant, self.shape)  # A read-only view.

    @property
    def producer(self) -> "NodeView":
        """The node that gives this value."""
        return NodeView(self._rewriter.producers[self._number], self._rewriter, self._values)

    def is_all(self, number: complex) -> bool:
        """Whether every element is known to equal `number`."""
        fill = self._rewriter.fill(self._number)
        return fill is not None and bool(fill == number)

    def __repr__(self) -> str:
        return f"<value {self.producer.name}: {type_text(self._rewriter.types[self._number])}>"


class NodeView:
    """A node as a pass sees it.

    It has the `op_type`, `name`, `device`, `attributes` and `output_types` of a `Node`. `function`
    is the op's name in NumPy's terms, such as "sum", and each of its `inputs` is a `Value`.
    """

    def __init__(self, node: Node, rewriter: Rewriter, values: dict[int, Value]) -> None:
        self.op_type, self.function = node.op_type, call_name(node.op)
        self.name, self.device = node.name, node.device
        self.attributes, self.output_types = node.attributes, node.output_types
        for number in node.inputs:
            if number not in values:
                values[number] = Value(number, rewriter, values)
        self.inputs = tuple(values[number] for number in node.inputs)

    def __repr__(self) -> str:
        return f"<node {self.name}: {self.op_type}>"


class UserRewrite:
    def __init__(
        self, rewrite: Callable[[NodeView], Any], name: str, devices: Collection[str | None]
    ) -> None:
        self._rewrite, self._name, self._devices = rewrite, name, devices
        self._values: dict[int, Value] = {}

    def __call__(self, node: Node, rewriter: Rewriter) -> Outcome:
        if node.op is CONSTANT or node.device not in self._devices:
            return None
        try:
            answer = self._rewrite(NodeView(node, rewriter, self._values))
            if answer is None:
                return None
            body, inputs = _traced(answer, rewriter)
        except Exception as error:
            error.add_note(f"Raised in the pass {self._name!r}, at the node {node.name!r}.")
            raise
        if body.output_types != node.types:
            old, new = (", ".join(map(type_text, t)) for t in (node.types, body.output_types))
            raise InvalidValueError(
                f"The pass {self._name!r} replaced the node {node.name!r}, which gives {old}, with "
                f"something that gives {new or 'nothing'}. Return the same shape and dtype, or "
                "None to keep the node."
            )
        nodes, results = inlined(body, inputs, rewriter.names)
        # The pass is not offered the new nodes, so it cannot loop.
        for made in nodes:
            rewriter.keep(made._replace(device=made.device or node.device))
        return results


def _traced(answer: Any, rewriter: Rewriter) -> tuple[Body, list[int]]:
    """The body that computes a pass's answer, and the values to give its parameters."""
    used: dict[int, Formula] = {}

    def collect(item: Nest) -> None:
        for leaf in nest.leaves(item):
            if isinstance(leaf, Formula) and id(leaf) not in used:
                collect(leaf._call if type(leaf) is Formula else None)
                used[id(leaf)] = leaf

    collect(answer)
    leaves = [x for x in used.values() if isinstance(x, Value) and not rewriter.is_weak(x._number)]

    def compute(*tensors: Array) -> list[Array]:
        known = dict(zip(map(id, leaves), tensors, strict=True))
        resolved = functools.partial(nest.map_leaves, lambda x: known.get(id(x), x))
        for key, formula in used.items():
            if isinstance(formula, Value):
                known.setdefault(key, formula.constant)
            else:
                function, args, kwargs = resolved(formula._call)
                known[key] = function(*args, **kwargs)
        results = resolved(answer)
        return list(map(as_tensor, results if isinstance(results, (list, tuple)) else [results]))

    inputs = [leaf._number for leaf in leaves]
    return trace_body(compute, [rewriter.types[value] for value in inputs]), inputs
