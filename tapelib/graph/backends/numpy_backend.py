"""The NumPy back end: a body as straight-line Python, one kernel call to a line.

The source holds only names that are made here. Kernels, constants and params reach it as globals.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tapelib.core.keys import LARGE
from tapelib.core.op import Array
from tapelib.core.overrides import OPS
from tapelib.core.snapshots import compact_copy
from tapelib.graph.ir.body import CONSTANT, PARAMETER, Body, Node, has_effects
from tapelib.graph.ir.control import ControlOp
from tapelib.graph.ir.liveness import Chains, InPlace, is_fresh, last_uses, with_writes_in_place
from tapelib.ops.declaring.rules import Elementwise, Linear
from tapelib.ops.declaring.zero_wins import IN_HASTE, again_on_nan
from tapelib.plumbing.contexts import run_with
from tapelib.plumbing.frames import GRAPH_FILENAME

Program = Callable[..., Sequence[Array]]

# Python takes more than linear time to compile a function, so a long body becomes several.
_NODES_PER_PIECE = 2000

_OPERATORS = {"add": "{} + {}", "subtract": "{} - {}", "multiply": "{} * {}", "divide": "{} / {}"}
_OPERATORS |= {"negative": "-{}", "_squared": "{0} * {0}"}
_ORDINARY_PRODUCTS = {"times": "multiply", "over": "divide"}


def compiled(
    body: Body, carried: int | Chains = 0, owned_results: bool = False
) -> tuple[Program, list[int]]:
    """A function from the body's parameters to its results, and the parameters it may write to.

    For `carried`, see `with_writes_in_place`. With `owned_results`, no result shares any memory.
    """
    known = ("numpy", carried, owned_results)
    if known not in body.cache:
        plan = with_writes_in_place(body, carried, True)
        body.cache[known] = _program(plan, owned_results), plan.owned
    return body.cache[known]


def _program(plan: InPlace, owned_results: bool) -> Program:
    repeatable = not (plan.owned or any(map(has_effects, plan.body.nodes)))
    hasty, suspects = _hasty_products(plan.body) if repeatable else ((), [])
    quick = _Writer(plan, hasty).function(owned_results)
    if not hasty:
        return quick
    careful = functools.cache(lambda: _Writer(plan, ()).function(owned_results))
    return functools.partial(
        again_on_nan,
        quick,
        lambda *arguments: careful()(*arguments),
        lambda results: map(results.__getitem__, suspects),
    )


def hidden_nans(body: Body) -> set[int]:
    """The values in which a NaN could change a result without showing in it."""
    hidden, used = set[int](), set(body.outputs)
    for node in reversed(body.nodes):
        if used.isdisjoint(node.outputs) and not has_effects(node):
            continue
        used.update(node.inputs)
        traits = node.op.traits
        passes_on = isinstance(node.op, Linear) or "passes NaN" in traits or "zero wins" in traits
        if not passes_on or not hidden.isdisjoint(node.outputs):
            hidden.update(node.inputs)
    return hidden


def _hasty_products(body: Body) -> tuple[set[int], list[int]]:
    """The products whose NaN would show in a result or not matter, and the results to look at."""
    hidden = hidden_nans(body)
    hasty, affected = set[int](), set[int]()
    for node in body.nodes:
        if "zero wins" in node.op.traits and node.outputs[0] not in hidden:
            hasty.add(node.outputs[0])
        if not hasty.isdisjoint(node.outputs) or not affected.isdisjoint(node.inputs):
            affected.update(node.outputs)
    return hasty, [position for position, value in enumerate(body.outputs) if value in affected]


class _Writer:
    def __init__(self, plan: InPlace, hasty: Collection[int]) -> None:
        body, self.donated = plan.body, plan.donated
        self.body, self.hasty, self.types = body, hasty, body.types()
        self.globals: dict[str, Any] = {}
        self.global_names: dict[int, str] = {}
        self.constants = {n.outputs[0]: n.params[0] for n in body.nodes if n.op is CONSTANT}
        self.locals: dict[int, str] = {}
        self.free_names: list[str] = []
        self.name_count = 0
        # The new arrays of which no view is ever taken.
        self.private = {value for node in body.nodes if is_fresh(node) for value in node.outputs}
        self.private |= plan.written
        for node in body.nodes:
            is_copy = node.op.name == "getitem" and node.params[2]
            if not (is_fresh(node) or is_copy):
                self.private.difference_update(node.inputs)
        self.ufuncs = {op.name: ufunc for ufunc, op in OPS.items()}
        self.typed_numbers: dict[Any, Array] = {}

    def function(self, owned_results: bool) -> Program:
        body = self.body
        parameters = [self._new_name(node.outputs[0]) for node in body.parameters]
        steps = [
            step
            for step in zip(body.nodes, last_uses(body.nodes, body.outputs), strict=True)
            if step[0].op is not PARAMETER and step[0].op is not CONSTANT
        ]
        pieces, lines = [], [f"def run({', '.join(parameters)}):"]
        lines += ["kept = {}"] * (len(steps) > _NODES_PER_PIECE)
        for number, (node, dead) in enumerate(steps):
            if number and not number % _NODES_PER_PIECE:
                pieces.append(self._defined([*lines, *self._put_away(), "return kept"]))
                lines = ["def run(kept):"]
            lines += self._fetched(node.inputs) if pieces else ()
            lines += self._statements(node, [v for v in dead if v not in self.constants])
        lines += self._fetched(body.outputs) if pieces else ()
        last = self._defined([*lines, self._return(owned_results)])
        if not pieces:
            return last

        def run(*arguments: Array) -> Sequence[Array]:
            kept = pieces[0](*arguments)
            for piece in pieces[1:]:
                piece(kept)
            return last(kept)

        return run

    def _defined(self, lines: list[str]) -> Any:
        exec(compile("\n ".join(lines), GRAPH_FILENAME, "exec"), self.globals)
        return self.globals.pop("run")

    def _put_away(self) -> list[str]:
        lines = [f"kept[{value}] = {name}" for value, name in self.locals.items()]
        self.locals, self.free_names, self.name_count = {}, [], 0
        return lines

    def _fetched(self, values: Sequence[int]) -> list[str]:
        return [
            f"{self._new_name(value)} = kept.pop({value})"
            for value in values
            if value not in self.locals and value not in self.constants
        ]

    def _return(self, owned_results: bool) -> str:
        results, given = [], set()
        for value in self.body.outputs:
            name = self._name(value)
            if owned_results and not self.types[value].shape:
                name += "[()]"
            elif owned_results and (value not in self.private or value in given):
                name = f"{self._global(compact_copy)}({name})"
            results.append(f"{name}, ")
            given.add(value)
        return f"return ({''.join(results)})"

    def _statements(self, node: Node, dead: list[int]) -> list[str]:
        expression = self._expression(node, dead)
        # A result takes the name of an operand that is dead, which frees that as it is assigned.
        freed = [(value, self.locals.pop(value)) for value in dead if value not in node.outputs]
        self.free_names += [name for _, name in freed]
        targets = [self._new_name(value) for value in node.outputs]
        for value in dead:
            if value in node.outputs:
                freed.append((value, self.locals.pop(value)))
                self.free_names.append(freed[-1][1])
        left = f"[{', '.join(targets)}]" if node.op.several_outputs else targets[0]
        unwanted = dict.fromkeys(
            name
            for value, name in freed
            if self.types[value].shape and (name not in targets or value in node.outputs)
        )
        return [f"{left} = {expression}", *([f"del {', '.join(unwanted)}"] if unwanted else [])]

    def _expression(self, node: Node, dead: list[int]) -> str:
        op, name = node.op, node.op.name
        if node.outputs and node.outputs[0] in self.hasty:
            if name not in _ORDINARY_PRODUCTS:
                return self._hasty_kernel(node)
            name = _ORDINARY_PRODUCTS[name]
        if isinstance(op, Elementwise) and math.prod(node.types[0].shape) < LARGE:
            expression = self._elementwise(node, name, dead)
            if expression:
                return expression

        operands, params = node.arguments([_Code(self._name(value)) for value in node.inputs])
        if name == "getitem" and params[0] is None and not params[2]:
            return f"{operands[0]}[{self._param(params[1])}]"
        if isinstance(op, ControlOp):
            run = functools.partial(op.run_in_place, self.donated.get(node.outputs, ()))
            return f"{self._global(run)}([{', '.join(operands)}], *{self._global(params)})"
        kernel = OPS[self.ufuncs[name]].kernel if name != op.name else op.kernel
        return f"{self._global(kernel)}({', '.join([*operands, *map(self._param, params)])})"

    def _hasty_kernel(self, node: Node) -> str:
        operands = list(map(self._name, node.inputs))
        ranks = [len(self.types[value].shape) for value in node.inputs]
        if node.op.name == "times_matrix" and math.prod(ranks) <= 2:
            return "{}.dot({})".format(*operands)
        kernel = functools.partial(run_with, IN_HASTE, True, node.op.kernel)
        return f"{self._global(kernel)}({', '.join(operands)})"

    def _elementwise(self, node: Node, name: str, dead: list[int]) -> str | None:
        [result] = node.types
        if result.dtype.kind not in "fc" or name == "power":
            return None
        if not result.shape:
            # The operators of NumPy's scalars are ten times as fast as its ufuncs.
            is_numpy = any(
                hasattr(self.constants.get(value, result), "dtype") for value in node.inputs
            )
            fits = name in _OPERATORS and is_numpy and result.dtype.kind == "f"
            return _OPERATORS[name].format(*map(self._name, node.inputs)) if fits else None
        operands = [self._operand(value, name, result.dtype) for value in node.inputs]
        ufunc, operands = (
            (np.multiply, operands * 2) if name == "_squared" else (self.ufuncs.get(name), operands)
        )
        if ufunc is None:
            return None
        spare = [
            v for v in dead if v in self.private and v in node.inputs and self.types[v] == result
        ]
        out = [self.locals[spare[0]]] if spare else []
        keyword = "" if name in _OPERATORS else "out="
        return f"{self._global(ufunc)}({', '.join(operands + [keyword + x for x in out])})"

    def _operand(self, value: int, name: str, dtype: np.dtype[Any]) -> str:
        """A ufunc takes a 0-d array in half the time of a Python number."""
        if name not in _OPERATORS or type(self.constants.get(value)) not in (int, float):
            return self._name(value)
        if (value, dtype) not in self.typed_numbers:
            with np.errstate(over="ignore"):
                self.typed_numbers[value, dtype] = np.array(self.constants[value], dtype)
        return self._global(self.typed_numbers[value, dtype])

    def _param(self, param: Any) -> str:
        if type(param) is _Code:
            return param
        if type(param) is tuple and _Code in map(type, param):
            # As arrays, so that an index is advanced whatever its rank, as it was in the trace.
            parts = [
                f"{self._global(np.asarray)}({p})" if type(p) is _Code else self._global(p)
                for p in param
            ]
            return f"({', '.join(parts)},)"
        return self._global(param)

    def _name(self, value: int) -> str:
        return self.locals[value] if value in self.locals else self._global(self.constants[value])

    def _new_name(self, value: int) -> str:
        if not self.free_names:
            self.free_names.append(f"v{self.name_count}")
            self.name_count += 1
        self.locals[value] = self.free_names.pop()
        return self.locals[value]

    def _global(self, item: Any) -> str:
        name = self.global_names.setdefault(id(item), f"g{len(self.global_names)}")
        self.globals[name] = item
        return name


class _Code(str):
    """A name in the source, among params that are not."""

    __slots__ = ()
