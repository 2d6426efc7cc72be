"""Writing a kernel as a function, and the call of it.

Whatever is the same for every index is worked out by the caller, and so is where in its buffer
each array starts. The kernels for the steps of an unrolled loop are then one and the same function.
"""

import contextlib
import functools
import itertools
import math
import operator

from tapelib.native.codegen.evaluation import Evaluation, Lanes
from tapelib.native.codegen.running_totals import RunningTotal, identity
from tapelib.native.llvm import pool
from tapelib.native.llvm.code import Code
from tapelib.native.llvm.machine import processor
from tapelib.native.llvm.value import I64, POINTER, DType, Value
from tapelib.native.loop_ir import expressions
from tapelib.native.loop_ir.expressions import Access, Affine, Buffer, Expression, Store, Terms
from tapelib.native.loop_ir.loop_order import VectorLoop, axes_within
from tapelib.native.loop_ir.statements import cost_of
from tapelib.native.loop_ir.vanishing import add_nothing
from tapelib.native.math.elements import ELEMENTS

# The body is written once for each stretch in which no mask changes, if all cost less than this.
_MOST_COST_OF_COPIES = 300
# In vector instructions: about what a branch costs if the processor guesses it wrong.
_LEAST_WORK_TO_SKIP = 16


def call_kernel(caller: Evaluation, kernel: VectorLoop) -> None:
    writer = _KernelWriter(caller, kernel)
    function, code = writer.function(), caller.code
    if kernel.chunks == 1:
        code.call(function, writer.arguments)
        return
    slots = code.stack(f"[{max(1, len(writer.arguments))} x i256]")
    for place, argument in enumerate(writer.arguments):
        code.line(f"store {argument}, {slots.at(32 * place)}, align 8")
    pool.share_out(code, function, slots, kernel.chunks)


class _KernelWriter:
    def __init__(self, caller: Evaluation, kernel: VectorLoop) -> None:
        self.caller, self.kernel, self.code = caller, kernel, Code(caller.code.module)
        self.arguments: list[Value] = []
        self._starts: dict[tuple[Buffer, Terms], tuple[Value, int]] = {}
        self._totals: dict[Store, RunningTotal] = {}
        # For each loop that is open, its index and its first.
        self._open: list[tuple[Value, Value]] = []
        if kernel.chunks > 1:
            self._slots = self.code.parameter(POINTER)

        # Each expression is evaluated in the outermost loop that it can be.
        self._dependence = axes_within(kernel)
        depths = {axis: depth for depth, (axis, _) in enumerate(kernel.dimensions)}
        self._at_depth: list[list[Expression]] = [[] for _ in depths]
        for x in kernel.expressions:
            if x.op != "axis" and self._dependence[x]:
                self._at_depth[max(depths.get(axis, 0) for axis in self._dependence[x])].append(x)

    def function(self) -> str:
        kernel, code = self.kernel, self.code
        top = Evaluation(code, self._base)
        inner = [x for group in self._at_depth for x in group]
        wanted = [y for x in inner for y in x.operands] + [s.value for s in kernel.stores]
        wanted += [term for x in inner for affine in x.affine_values() for term, _ in affine.terms]
        for x in dict.fromkeys(wanted):
            if x.op == "constant" and x.dtype.kind != "f":
                top.evaluate([x])
            elif not self._dependence[x]:
                top.values[x] = self._passed(self.caller.of(x))

        length = kernel.dimensions[0].length
        if kernel.chunks == 1:
            self._nest(top, 0, None)
        else:
            chunk = top.values[expressions.CHUNK] = code.parameter(I64)
            start = chunk * kernel.span
            self._nest(top, 0, (start, code.intrinsic("smin", start + kernel.span, length)))
        return code.finish()

    def _passed(self, argument: Value) -> Value:
        self.arguments.append(argument)
        if self.kernel.chunks == 1:
            return self.code.parameter(argument.dtype)
        with self.code.at_start():
            slot = self._slots.at(32 * (len(self.arguments) - 1))
            return self.code.value(f"load {argument.type}, {slot}, align 8", argument.dtype)

    def _base(self, buffer: Buffer, offset: Affine, dtype: DType) -> tuple[Value, Affine]:
        fixed = tuple([pair for pair in offset.terms if not self._dependence[pair[0]]])
        if (buffer, fixed) not in self._starts:
            pointer, _ = self.caller.address(buffer, Affine(offset.constant, fixed), dtype)
            self._starts[buffer, fixed] = self._passed(pointer), offset.constant
        pointer, start = self._starts[buffer, fixed]
        varying = tuple([pair for pair in offset.terms if pair not in fixed])
        return pointer, Affine(offset.constant - start, varying)

    def _nest(self, outer: Evaluation, depth: int, chunk: tuple[Value, Value] | None) -> None:
        kernel, code = self.kernel, self.code
        lengths = [length for _, length in kernel.dimensions]
        lengths[0] = kernel.span
        count = math.prod(lengths[depth:-1]) * math.ceil(lengths[-1] / kernel.lanes)
        waiting = [store for store in kernel.stores if store.combine and store not in self._totals]
        begun = [store for store in waiting if all(kernel.is_reduced(store)[depth:])]
        for store in begun:
            op, dtype = str(store.combine), store.value.dtype
            self._totals[store] = RunningTotal(code, op, dtype, kernel.lanes, count)

        if depth == len(lengths) - 1:
            with self._unless_idle(outer):
                self._innermost(outer, chunk)
        else:
            axis, length = kernel.dimensions[depth]
            start, stop = chunk or (code.constant(0, I64), length)
            with code.loop(start, stop) as index:
                inner = outer.inside(axis, index)
                inner.evaluate(self._at_depth[depth])
                self._open.append((index, start))
                self._nest(inner, depth + 1, None)
                self._open.pop()

        for store in begun:
            self._combine_in_memory(outer, store, self._totals.pop(store).result())

    def _unless_idle(self, outer: Evaluation) -> contextlib.AbstractContextManager[None]:
        """Skip the innermost loop where it would add only zeros to sums that have been begun."""
        kernel, inner = self.kernel, self._at_depth[-1]
        around = self._at_depth[-2] if len(self._at_depth) > 1 else []
        factors = [x for x in around if x.op == "load" and x.dtype.kind == "f"]
        work = sum(map(cost_of, inner)) * math.ceil(kernel.dimensions[-1].length / kernel.lanes)
        if work < _LEAST_WORK_TO_SKIP or not factors or not add_nothing(kernel.stores, factors):
            return contextlib.nullcontext()
        needed = [outer.values[x].differs_from(0) for x in factors]
        for store in kernel.stores:
            if store not in self._totals:
                if (later := self._is_later_round(store)) is None:
                    return contextlib.nullcontext()
                needed.append(~later)
        return self.code.when(functools.reduce(operator.or_, needed))

    def _innermost(self, outer: Evaluation, chunk: tuple[Value, Value] | None) -> None:
        code, width = self.code, self.kernel.lanes
        axis, length = self.kernel.dimensions[-1]

        def body(index: Value, start: int, stop: int) -> None:
            mask = code.vector(range(width), I64) < length - index if stop > length else None
            lanes = Lanes(axis, width, range(start, min(stop, length)), mask)
            inner = outer.inside(axis, index, lanes)
            inner.run(self.kernel, self._at_depth[-1], lambda store: self._store(inner, store))

        for start, stop in self._stretches():
            if chunk is None and stop - start == width:
                body(code.constant(start, I64), start, stop)
                continue
            first = code.intrinsic("smax", chunk[0], start) if chunk else start
            end = code.intrinsic("smin", chunk[1], stop) if chunk else stop
            with code.loop(first, end, width) as index:
                body(index, start, stop)

    def _stretches(self) -> list[tuple[int, int]]:
        """The innermost loop, cut at whole vectors around each index where a mask changes."""
        kernel, width = self.kernel, self.kernel.lanes
        axis, length = kernel.dimensions[-1]
        changes = {0, length}
        conditions = [c for x in kernel.expressions if x.op != "index" for c in x.affine_values()]
        for condition in conditions:
            if len(condition.terms) == 1 and (step := condition.step(axis)):
                whole_steps = condition.constant // abs(step)
                changes.add(min(max(-whole_steps if step > 0 else whole_steps + 1, 0), length))
        below = {edge - edge % width for edge in changes}
        cuts = sorted(below | {edge + -edge % width for edge in changes})
        masks_are_slow = processor().vector_bytes < 64 and len(cuts) <= 5
        if masks_are_slow or (len(cuts) - 1) * kernel.cost <= _MOST_COST_OF_COPIES:
            return list(itertools.pairwise(cuts))
        return [(0, cuts[-1])]

    def _store(self, inner: Evaluation, store: Store) -> None:
        if store in self._totals:
            self._totals[store].add(inner.values[store.value], inner.lanes.mask)
        elif store.combine:
            self._combine_in_memory(inner, store, inner.values[store.value])
        else:
            inner.store(store)

    def _is_later_round(self, store: Store) -> Value | None:
        """Whether an element has had a value already. None if none ever has."""
        later = None
        for (index, start), reduced in zip(self._open, self.kernel.is_reduced(store), strict=False):
            if reduced:
                later = index > start if later is None else later | (index > start)
        return later

    def _combine_in_memory(self, here: Evaluation, store: Store, value: Value) -> None:
        """An element's first value is combined with the identity, not with the memory."""
        op, later = str(store.combine), self._is_later_round(store)
        if later is not None:
            before = here.load(Access(store.buffer, store.offset), value.dtype, only_if=later)
            if identity(op, value.dtype):
                before = self.code.select(later, before, identity(op, value.dtype))
            value = ELEMENTS[op].function(*self.code.alike(before, value))
        here.store(store, value)
