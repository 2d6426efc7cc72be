"""Preparing a body for a back end, which computes its values and none of its derivatives."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from tapelib.core.keys import LARGE, Shape
from tapelib.core.op import Array, Op
from tapelib.errors import InvalidValueError
from tapelib.graph.backends import numpy_backend
from tapelib.graph.backends.numpy_backend import Program
from tapelib.graph.composites.stripping import without_rules
from tapelib.graph.control.spelling_out import for_machine_code, has_pullbacks, without_pullbacks
from tapelib.graph.control.stack import OverBudget
from tapelib.graph.ir.body import CONSTANT, PARAMETER, Body, Node, has_effects
from tapelib.graph.ir.dead_state import without_dead_state
from tapelib.graph.passes.optimizer import optimise
from tapelib.monitoring import COMPILATIONS
from tapelib.ops.declaring.batching import broadcasting_rule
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

    def lower(levels: float = math.inf) -> Program:
        ready = for_values(body, flags, levels)
        while back_end == "llvm" and (spelt := for_machine_code(ready)) is not ready:
            ready = for_values(spelt, flags, levels)
        return _BACK_ENDS[back_end](ready)

    return _WithinBudget(lower) if has_pullbacks(body) else lower()


def for_values(body: Body, flags: Any, levels: float = math.inf) -> Body:
    """The body as a back end or a device is to run it. For `levels`, see `without_pullbacks`."""
    if has_pullbacks(body):
        # First, so that a step reads its arrays themselves, and not copies or aliases of them.
        body = without_pullbacks(optimise(body, flags), levels)
    return without_dead_state(optimise(without_rules(body), flags))


class _WithinBudget:
    """Once a stack is full, its loops compute their states again, from the outside in."""

    def __init__(self, lower: Callable[[int], Program]) -> None:
        self._lower, self._present = lower, (0, lower(0))

    @property
    def report(self) -> Any:
        return self._present[1].report  # type: ignore[attr-defined]

    def __call__(self, *arguments: Array) -> Sequence[Array]:
        while True:
            levels, program = self._present
            with contextlib.suppress(OverBudget):
                return program(*arguments)
            self._present = levels + 1, self._lower(levels + 1)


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
