"""The intermediate representation: an immutable list of nodes, each an op applied to values.

A value is a number that one node gives and later nodes use. Nothing is ever overwritten: a write
gives a new value, and it is for a back end to find out that it may reuse the old one's memory.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tapelib.core.op import Array, Op, Params
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.ops.results.inference import ArrayType

Found = TypeVar("Found")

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

    @functools.cached_property
    def output_types(self) -> tuple[ArrayType, ...]:
        return tuple(map(self.types().__getitem__, self.outputs))

    def all_nodes(self) -> Iterator[Node]:
        """Its nodes, and those of the bodies in their params."""
        for node in self.nodes:
            yield node
            for body in bodies_in(node.params):
                yield from body.all_nodes()


def per_body(find: Callable[..., Found]) -> Callable[..., Found]:
    """Remember what a function says of a body. Many nodes may hold one, and each would ask."""

    @functools.wraps(find)
    def remembered(body: Body, *options: Hashable) -> Found:
        if (known := (find, options)) not in body.cache:
            body.cache[known] = find(body, *options)
        return body.cache[known]

    return remembered


def held(params: Params) -> list[Body | Op]:
    """The bodies among the params, and the ops, which a node may be the derivative of."""
    found: list[Body | Op] = []
    for param in params:
        if type(param) is tuple:
            found += held(param)
        elif isinstance(param, (Body, Op)):
            found.append(param)
    return found


def bodies_in(params: Params) -> list[Body]:
    return [part for part in held(params) if type(part) is Body] if params else []


def has_effects(node: Node) -> bool:
    """Whether its op has, or any that it holds, at any depth."""
    if node.op.has_effects or not node.params:
        return node.op.has_effects
    return any(x.has_effects if isinstance(x, Op) else _holds_effects(x) for x in held(node.params))


@per_body
def _holds_effects(body: Body) -> bool:
    return any(map(has_effects, body.nodes))


def only_checks(node: Node) -> bool:
    """Whether it, and all that it holds, has no effect but to raise or to warn."""
    parts = [x for x in held(node.params) if not (isinstance(x, Body) and _only_checks(x))]
    ops = [node.op, *parts]
    return all(isinstance(op, Op) and (not op.has_effects or "checks" in op.traits) for op in ops)


@per_body
def _only_checks(body: Body) -> bool:
    return all(map(only_checks, body.nodes))


def is_fixed(node: Node) -> bool:
    """Whether every pass must leave the node where it is."""
    return node.op is PARAMETER or has_effects(node)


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


class NodeNames:
    """Hands out names that are unique within one body: `add`, `add_1`, and so on."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._counts = collections.Counter(node.name for node in nodes)

    def fresh(self, stem: str) -> str:
        counts, name = self._counts, stem
        while counts[name]:
            name = f"{stem}_{counts[stem]}"
            counts[stem] += 1
        counts[name] += 1
        return name


def inlined(body: Body, arguments: Sequence[int], names: NodeNames) -> tuple[list[Node], list[int]]:
    """Copies of its nodes that take these values of another body, and the values of its results."""
    new = {node.outputs[0]: x for node, x in zip(body.parameters, arguments, strict=True)}
    nodes = []
    for node in body.nodes[len(arguments) :]:
        inputs = tuple([new[v] for v in node.inputs])
        made = tuple([new_value() for _ in node.types])
        nodes.append(node._replace(inputs=inputs, outputs=made, name=names.fresh(node.name)))
        new.update(zip(node.outputs, made, strict=True))
    return nodes, [new[value] for value in body.outputs]
