"""The intermediate representation: an immutable list of nodes, each an op applied to values.

A value is a number that one node gives and later nodes use. Nothing is ever overwritten: a write
gives a new value, and it is for a back end to find out that it may reuse the old one's memory.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.op import Array, Op, Params
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.ops.results.inference import ArrayType

# Unique in the process, so that nodes can move from one body into another.
new_value = itertools.count().__next__


def _not_run(*args: Any) -> Any:
    raise AssertionError("whoever runs a body supplies its parameters")


PARAMETER = Op("parameter", _not_run)
# Its one param is a Python number, a NumPy scalar, or an ndarray that nobody writes to.
CONSTANT = Op("constant", lambda value: value, param_count=1)


class Node(NamedTuple):
    """One op of a graph, with a `name`, and a `device` if one was asked for.

    Its `inputs` and `outputs` are numbers that stand for values.
    """

    op: Op
    # The operands, and then one value for each ArrayType among the parts of an index in `params`.
    inputs: tuple[int, ...]
    params: Params
    outputs: tuple[int, ...]
    types: tuple[ArrayType, ...]
    # Unique within the body.
    name: str
    device: str | None = None

    @property
    def op_type(self) -> str:
        """The op, such as "multiply", or else "parameter" or "constant"."""
        return self.op.name

    @property
    def attributes(self) -> Params:
        """The op's arguments that are no arrays, such as an axis."""
        return self.params

    @property
    def output_types(self) -> tuple[ArrayType, ...]:
        """The shape and dtype of each result."""
        return self.types

    def arguments(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Params]:
        """The operands and params to call the op with, given something for each input."""
        count = 1 if self.op.reach == "read" else 2
        if not self.op.is_indexing or len(inputs) == count:
            return inputs, self.params
        window, index, flag = self.params
        parts = iter(inputs[count:])
        index = tuple(next(parts) if type(part) is ArrayType else part for part in index)
        return inputs[:count], (window, index, flag)


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """A function of arrays. It uses nothing from outside but its parameters."""

    # The parameter nodes come first, in their order.
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    # For back ends and derivative rules, which keep here what they have made of this body.
    cache: dict[Any, Any] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def parameters(self) -> tuple[Node, ...]:
        return tuple(itertools.takewhile(lambda node: node.op is PARAMETER, self.nodes))

    @property
    def parameter_types(self) -> list[ArrayType]:
        return [node.types[0] for node in self.parameters]

    def types(self) -> dict[int, ArrayType]:
        return {v: t for node in self.nodes for v, t in zip(node.outputs, node.types, strict=True)}

    @property
    def output_types(self) -> tuple[ArrayType, ...]:
        if "output_types" not in self.cache:
            self.cache["output_types"] = tuple(map(self.types().__getitem__, self.outputs))
        return self.cache["output_types"]

    def all_nodes(self) -> Iterator[Node]:
        """Its nodes, and those of the bodies in their params."""
        for node in self.nodes:
            yield node
            for body in bodies_in(node.params):
                yield from body.all_nodes()


def bodies_in(params: Params) -> Iterator[Body]:
    for param in params:
        if type(param) is Body:
            yield param
        elif type(param) is tuple:
            yield from bodies_in(param)


def with_bodies(params: Params, change: Callable[[Body], Body]) -> Params:
    return tuple(
        change(p) if type(p) is Body else with_bodies(p, change) if type(p) is tuple else p
        for p in params
    )


def type_of(value: Array) -> ArrayType:
    if type(value) in PYTHON_SCALARS:
        return ArrayType((), np.dtype(type(value)))
    return ArrayType(value.shape, value.dtype)


def constant(value: Array, name: str) -> Node:
    return Node(CONSTANT, (), (value,), (new_value(),), (type_of(value),), name)


def parameter(like: ArrayType, name: str) -> Node:
    return Node(PARAMETER, (), (), (new_value(),), (like,), name)
