"""From a body to statements. Each node's rule is given views of its operands, and gives views back.

A rule that only rearranges elements adds nothing to the schedule. One that computes adds stores,
which are fused. A node without a rule, or whose rule declines, becomes a call of its NumPy kernel.
"""

import collections
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tapelib.core.keys import Shape
from tapelib.core.op import Array
from tapelib.graph.ir.body import CONSTANT, PARAMETER, Body, Node, has_effects
from tapelib.graph.ir.liveness import last_uses
from tapelib.native.llvm.module import Module
from tapelib.native.llvm.value import DType, has_parts
from tapelib.native.loop_ir.expressions import Buffer, Expression, Index, from_identity, pairwise
from tapelib.native.loop_ir.fusion import Schedule
from tapelib.native.loop_ir.recomputation import Recomputation
from tapelib.native.loop_ir.statements import Block, PythonCall, RaiseIf, Statement
from tapelib.native.loop_ir.unrolling import Unrolling
from tapelib.native.loop_ir.views import (
    Filled,
    LazyView,
    Strided,
    complex_part,
    in_new_buffer,
    of_constant,
)
from tapelib.native.math.elements import ELEMENTS

ElementAt = Callable[[Index], Expression]
# rule(lowering, node, *operands) gives None if it cannot do this node, having changed nothing.
Lowered = LazyView | Sequence[LazyView] | None
Rule = Callable[..., Lowered]
RULES: dict[str, Rule] = {}
# Those whose rules can deal with an operand that has no elements.
TAKE_EMPTY_OPERANDS = frozenset({"concatenate", "cond", "pop", "push", "scan", "while_loop"})
# Those that are given whole complex arrays. The others get real and imaginary parts.
TAKE_COMPLEX_ARRAYS = frozenset(
    "cond scan while_loop complex real imag matmul times_matrix fft ifft rfft irfft".split()  # noqa: SIM905
)

# A view that takes more than this to read is written out, so that views of views stay cheap.
MOST_COST_OF_A_VIEW = 12


def rule(*names: str) -> Callable[[Rule], Rule]:
    def enter(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return enter


def lower_program(module: Module, body: Body) -> list[Statement]:
    """The arrays of a call are the workspace, then the arguments, then the results."""
    places = itertools.count(1)
    arguments = [in_new_buffer(*node.types[0], given=next(places)) for node in body.parameters]
    lowering = Lowering(module, body, arguments)
    for result, place in zip(lowering.results, places, strict=False):
        if not (type(result) is Strided and result.is_whole and result.buffer in lowering.own):
            result = lowering.copied(result)
        result.buffer.given = place
        lowering.own.remove(result.buffer)
    return lowering.finished().statements


class Lowering:
    """One body, lowered. It may overwrite the arrays that it is `lent`, once they are dead."""

    def __init__(
        self, module: Module, body: Body, arguments: Sequence[LazyView], *lent: Strided
    ) -> None:
        self.module, self.schedule, self.unrolling = module, Schedule(), Unrolling(body)
        self.recomputation = Recomputation(body)
        self.own: set[Buffer] = set()
        self.views: dict[int, LazyView] = {}
        # By an index and the length of an axis: the place, which has been checked.
        self.checked: dict[tuple[LazyView, int], LazyView] = {}
        # The values that nothing needs after the node in hand.
        self.dying: Collection[int] = ()
        self._lent = {view.buffer for view in lent}
        self._viewers: dict[Buffer, set[int]] = collections.defaultdict(set)
        given = iter(arguments)
        for node, dead in zip(body.nodes, last_uses(body.nodes, body.outputs), strict=True):
            self.dying = dead
            if node.op is PARAMETER or node.op is CONSTANT:
                results = [next(given) if node.op is PARAMETER else of_constant(node.params[0])]
            else:
                results = self._lowered(node)
            for value, view in zip(node.outputs, results, strict=True):
                self._bind(value, view if view.cost <= MOST_COST_OF_A_VIEW else self.copied(view))
            for value in dead:
                self._forget(value)
        self.results = [self.views[value] for value in body.outputs]

    def finished(self) -> Block:
        return self.schedule.finished(self.own)

    def _bind(self, value: int, view: LazyView) -> None:
        self.views[value] = view
        for buffer in view.buffers:
            self._viewers[buffer].add(value)

    def _forget(self, value: int) -> None:
        for buffer in self.views.pop(value).buffers:
            self._viewers[buffer].discard(value)
            if not self._viewers[buffer]:
                del self._viewers[buffer]

    def operands(self, node: Node) -> list[LazyView]:
        return [self.views[value] for value in node.inputs]

    def _lowered(self, node: Node) -> list[LazyView]:
        operands, name = self.operands(node), node.op.name
        shapes = [view.shape for view in operands] + [like.shape for like in node.types]
        is_empty = name not in TAKE_EMPTY_OPERANDS and any(0 in shape for shape in shapes)
        if (name in ELEMENTS or (name, len(operands)) == ("getitem", 1)) and 0 in shapes[-1]:
            return [Filled(*node.types[0], node.types[0].dtype.type(0))]
        dtypes = [view.dtype for view in operands] + [like.dtype for like in node.types]
        is_complex = any(map(has_parts, dtypes))
        if name in RULES and not is_empty and (name in TAKE_COMPLEX_ARRAYS or not is_complex):
            results = RULES[name](self, node, *operands)
            if results is not None:
                return [results] if isinstance(results, LazyView) else list(results)
        statement = self.python_call(node, self.operands(node))
        self.schedule.add(statement)
        return list(statement.results)

    # Statements

    def new_array(self, shape: Shape, dtype: DType) -> Strided:
        view = in_new_buffer(shape, dtype)
        self.own.add(view.buffer)
        return view

    def _new_temporary(self, shape: Shape, dtype: DType) -> Strided:
        """In whichever order suits the loops."""
        view = self.new_array(shape, dtype)
        view.strides = self.unrolling.strides(shape)
        return view

    def write(self, target: Strided, element: ElementAt, op: str = "") -> Strided:
        if 0 not in target.shape:
            lengths, indices = self.unrolling.of(target.shape)
            stores = [target.store(i, element(i)) for i in indices]
            self.schedule.add_stores(lengths, stores, op)
        return target

    def written(self, shape: Shape, dtype: DType, element: ElementAt, op: str = "") -> Strided:
        return self.write(self._new_temporary(shape, dtype), element, op)

    def joined(self, real: LazyView, imaginary: LazyView) -> Strided:
        """A complex array. A loop sees it only as parts, so its offsets are all in one unit."""
        target = self.new_array(real.shape, np.result_type(real.dtype, 1j))
        for part, source in enumerate([real, imaginary]):
            self.write(complex_part(target, bool(part)), source.element)  # type: ignore[arg-type]
        return target

    def copied(self, x: LazyView) -> Strided:
        if has_parts(x.dtype):
            return self.joined(complex_part(x, False), complex_part(x, True))
        return self.write(self.new_array(x.shape, x.dtype), x.element)

    def in_memory(self, x: LazyView) -> Strided:
        return x if type(x) is Strided else self.copied(x)

    def contiguous(self, x: LazyView) -> Strided:
        return x if type(x) is Strided and x.is_contiguous else self.copied(x)

    def reduced(
        self, shape: Shape, axes: Collection[int], element: ElementAt, combine: str, op: str
    ) -> Strided:
        """The elements of an array of this shape, combined along the axes."""
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        lengths, indices = self.unrolling.of(shape)
        groups = collections.defaultdict(list)
        for index in indices:
            groups[tuple([index[axis] for axis in kept])].append(element(index))
        values = {index: pairwise(combine, items) for index, items in groups.items()}
        dtype = next(iter(values.values())).dtype
        target = self._new_temporary(tuple([shape[axis] for axis in kept]), dtype)
        if any(indices[0][axis].terms for axis in axes):
            stores = [target.store(i, value, combine) for i, value in values.items()]
        else:
            stores = [target.store(i, from_identity(combine, value)) for i, value in values.items()]
        self.schedule.add_stores(lengths, stores, op)
        return target

    def raise_if_any(
        self, shape: Shape, is_bad: ElementAt, raising: Callable[..., Any], *operands: LazyView
    ) -> None:
        flag = self.reduced(shape, range(len(shape)), is_bad, "logical_or", "")
        call = PythonCall("check", raising, list(map(self._for_python, operands)))
        self.schedule.add(RaiseIf(flag, call))

    def python_call(
        self, node: Node, operands: Sequence[LazyView], *results: Strided
    ) -> PythonCall:
        """The call of the node's kernel, for the caller to add. By default its results are new."""
        # The user's own code may keep what it is given, and the workspace is used again.
        lends = not has_effects(node)

        def function(*inputs: Array) -> Sequence[Array]:
            if not lends:
                inputs = tuple([x.copy() if type(x) is np.ndarray else x for x in inputs])
            arguments, params = node.arguments(inputs)
            results = node.op.kernel(*arguments, *params)
            return results if node.op.several_outputs else [results]

        results = results or tuple([self.new_array(*like) for like in node.types])
        return PythonCall(node.op.name, function, list(map(self._for_python, operands)), results)

    def _for_python(self, x: LazyView) -> Any:
        if type(x) is Filled:
            return np.broadcast_to(x.number, x.shape) if x.shape else x.number
        return self.in_memory(x) if x.size else np.empty(x.shape, x.dtype)

    # Writing in place

    def overwritable(self, node: Node, position: int) -> Strided | None:
        """The node's operand, if it may be overwritten. Its other views are then copied out."""
        value = node.inputs[position]
        x = self.views[value]
        if value not in self.dying or node.inputs.count(value) > 1 or type(x) is not Strided:
            return None
        if not (x.is_whole and (x.buffer in self.own or x.buffer in self._lent)):
            return None
        others = sorted(self._viewers[x.buffer] - {value})
        if sum(self.views[other].size for other in others) >= x.size:
            return None
        for other in others:
            copy = self.copied(self.views[other])
            self._forget(other)
            self._bind(other, copy)
        return x

    def to_overwrite(self, node: Node, position: int) -> Strided:
        return self.overwritable(node, position) or self.copied(self.views[node.inputs[position]])

    def deliver(self, targets: Sequence[Strided], results: Sequence[LazyView]) -> None:
        """Copy results to their targets, all at once: a result may be a view of any target."""
        moves = [(t, x) for t, x in zip(targets, results, strict=True) if not t.is_same(x)]
        overwritten = {target.buffer for target, _ in moves}
        moves = [(t, x if overwritten.isdisjoint(x.buffers) else self.copied(x)) for t, x in moves]
        for target, source in moves:
            self.write(target, source.element)
