"""Preparing a body for a back end, which computes its values and none of its derivatives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tapelib.core.keys import LARGE, Shape
from tapelib.core.op import Array, Op
from tapelib.errors import InvalidValueError
from tapelib.graph.backends import numpy_backend
from tapelib.graph.backends.numpy_backend import Program
from tapelib.graph.composites.composite import DERIVED
from tapelib.graph.composites.custom_rules import CUSTOM
from tapelib.graph.ir.body import CONSTANT, PARAMETER, Body, Node, has_effects, with_bodies
from tapelib.graph.passes.optimizer import optimise
from tapelib.monitoring import COMPILATIONS
from tapelib.ops.declaring.batching import broadcasting_rule
from tapelib.ops.elementwise.doubt import BEYOND_DOUBT
from tapelib.ops.kernels import blocks
from tapelib.ops.kernels.runs import Member, with_runs
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing import forking
from tapelib.plumbing.reserve import Reserve


def _for_numpy(body: Body) -> Program:
    program, _ = numpy_backend.compiled(_with_blocks(body), owned_results=True)
    reserve = Reserve()

    def run(*arguments: Array) -> Sequence[Array]:
        reserve.note_call()
        return program(*arguments)

    return run


def _for_llvm(body: Body) -> Program:
    return _native().compiled(body, otherwise=_for_numpy)


def _native() -> Any:
    """By name, since it stands above this package and needs an extra."""
    return forking.import_module("tapelib.native.program")


_BACK_ENDS: dict[str, Callable[[Body], Program]] = {"numpy": _for_numpy, "llvm": _for_llvm}


def check_back_end(name: str) -> None:
    if name not in list(_BACK_ENDS):
        known = ", ".join(map(repr, _BACK_ENDS))
        raise InvalidValueError(f"There is no back end {name!r}. Choose from: {known}.")
    if name == "llvm":
        _native()  # So that a missing extra is named at once.


def lowered(body: Body, flags: Any, back_end: str) -> Program:
    """A function from the body's parameters to its results, which the caller owns."""
    COMPILATIONS.cell(back_end).increment()
    return _BACK_ENDS[back_end](for_values(body, flags))


def for_values(body: Body, flags: Any) -> Body:
    """The body as a back end or a device is to run it."""
    return optimise(_without_rules(body), flags)


def _without_rules(body: Body) -> Body:
    """Drop the nodes that only say how to differentiate."""
    made: dict[Body, Body] = {}

    # A body that several nodes share stays shared, so that they can still be merged.
    def stripped(part: Body) -> Body:
        if part not in made:
            made[part] = _stripped(part, stripped, _needless_checks(part) if part is body else ())
        return made[part]

    return stripped(body)


def _needless_checks(body: Body) -> list[Node]:
    """Those of a doubt that would show in the results anyway."""
    checks = [node for node in body.nodes if node.op is BEYOND_DOUBT]
    hidden = numpy_backend.hidden_nans(body) if checks else set()
    return [node for node in checks if node.outputs[0] not in hidden]


def _stripped(body: Body, inside: Callable[[Body], Body], needless: Sequence[Node]) -> Body:
    same: dict[int, int] = {}
    unchecked = {node.outputs for node in needless}
    nodes, body_types = [], functools.cache(body.types)
    for node in body.nodes:
        inputs = tuple([same.get(value, value) for value in node.inputs]) if same else node.inputs
        is_alias = "restates" in node.op.traits
        is_alias = is_alias or (node.op is BEYOND_DOUBT and node.outputs in unchecked)
        if node.op is CUSTOM or (is_alias and body_types()[node.inputs[0]] == node.types[0]):
            same.update(zip(node.outputs, inputs, strict=False))
            continue
        # A loop that is differentiated as it runs needs them still.
        if node.op.several_outputs and node.op is not DERIVED:
            node = node._replace(params=with_bodies(node.params, inside))
        nodes.append(node if inputs == node.inputs else node._replace(inputs=inputs))
    return Body(tuple(nodes), tuple(same.get(value, value) for value in body.outputs))


def _by_blocks(*args: Any) -> Sequence[Array]:
    *operands, body, shape = args
    program, _ = numpy_backend.compiled(body)
    if not all(blocks.can_split(operand, shape) for operand in operands):
        return [result.copy() for result in program(*operands)]
    return list(
        blocks.by_blocks(
            lambda part: dict(enumerate(program(*[blocks.split(x, part) for x in operands]))), shape
        ).values()
    )


BLOCKWISE = Op("blockwise", _by_blocks, param_count=2)
BLOCKWISE.several_outputs, BLOCKWISE.traits = True, {"fresh"}


def _with_blocks(body: Body) -> Body:
    """Gather elementwise nodes on large arrays into runs, which go by blocks that fit the cache."""
    types = body.types()
    if not any(math.prod(like.shape) >= LARGE for like in types.values()):
        return body
    constants = {node.outputs[0]: node for node in body.nodes if node.op is CONSTANT}
    ordered = with_runs(
        Member(n, n.inputs, n.outputs, _block_shape(n, types), has_effects(n)) for n in body.nodes
    )
    needed, nodes = set(body.outputs), []
    for run in reversed(ordered):
        nodes.append(_gathered(run, needed, types, constants) if len(run) > 1 else run[0])
        needed.update(nodes[-1].inputs)
    return Body(tuple(reversed(nodes)), body.outputs)


def _block_shape(node: Node, types: dict[int, ArrayType]) -> Shape | None:
    is_elementwise = node.op.batch is broadcasting_rule and not (node.params or has_effects(node))
    if not is_elementwise or len(node.types) > 1 or math.prod(shape := node.types[0].shape) < LARGE:
        return None
    return shape if all(types[value].shape in (shape, ()) for value in node.inputs) else None


def _gathered(
    run: list[Node], needed: set[int], types: dict[int, ArrayType], constants: dict[int, Node]
) -> Node:
    made = [node.outputs[0] for node in run]
    own = set(made)
    taken = dict.fromkeys(v for node in run for v in node.inputs if v not in own)
    numbers = [constants[v] for v in taken if v in constants and not types[v].shape]
    inputs = [v for v in taken if v not in constants or types[v].shape]
    outputs = tuple(value for value in made if value in needed)

    def of_block(value: int) -> tuple[ArrayType]:
        # Any length will do that is not large: the kernels take blocks of all sizes.
        return (ArrayType((2,) if types[value].shape else (), types[value].dtype),)

    parameters = [Node(PARAMETER, (), (), (v,), of_block(v), "block") for v in inputs]
    inner = [node._replace(types=of_block(node.outputs[0])) for node in run]
    params = (Body((*parameters, *numbers, *inner), outputs), run[0].types[0].shape)
    return Node(BLOCKWISE, tuple(inputs), params, outputs, tuple(types[v] for v in outputs), "run")
