"""The instructions for expressions and stores, on single numbers or on the lanes of a vector."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from tapelib.native.llvm.code import Code
from tapelib.native.llvm.value import BOOL, I64, POINTER, DType, Value
from tapelib.native.loop_ir import expressions as ir
from tapelib.native.loop_ir.expressions import Access, Affine, Buffer, Expression, Store, Terms
from tapelib.native.loop_ir.loop_order import SHORT_STEPS
from tapelib.native.loop_ir.statements import LoopNest
from tapelib.native.math.elements import ELEMENTS

# Gives a pointer for an offset into a buffer, and what is left of the offset.
Base = Callable[[Buffer, Affine, DType], tuple[Value, Affine]]


class Lanes(NamedTuple):
    axis: Expression | None = None
    width: int = 1
    # The indices that this copy of the loop's body may meet.
    indices: range = range(0)
    # The lanes that are within the loop, or None if all are.
    mask: Value | None = None


class Evaluation:
    """The values at one point of a function. That of an axis is its index in the first lane."""

    def __init__(self, code: Code, base: Base) -> None:
        self.code, self.base, self.lanes = code, base, Lanes()
        self.values: dict[Expression, Value] = {}
        self._sums: dict[Terms, Value] = {}
        self._conditions: dict[Affine, Value | bool] = {}

    def inside(self, axis: Expression, index: Value, lanes: Lanes | None = None) -> "Evaluation":
        inner = Evaluation(self.code, self.base)
        inner.values, inner._sums = {**self.values, axis: index}, dict(self._sums)
        inner.lanes = lanes or self.lanes
        return inner

    def of(self, x: Expression) -> Value:
        self.evaluate(ir.reachable([x]))
        return self.values[x]

    def evaluate(self, expressions: Iterable[Expression]) -> None:
        """Each must come after its parts."""
        for x in expressions:
            if x.op != "axis" and x not in self.values:
                self.values[x] = self._value(x)

    def run(
        self, loop: LoopNest, expressions: list[Expression], store: Callable[[Store], None]
    ) -> None:
        """Evaluate and store, as early as can be: few registers are then in use at a time."""
        waiting: dict[Expression | None, list[Store]] = {}
        for item in loop.stores:
            last = max(item.parts(), key=lambda part: part.number)
            at_once = item.buffer not in loop.reads and last.op != "axis"
            waiting.setdefault(last if at_once else None, []).append(item)
        for x in expressions:
            self.evaluate((x,))
            for item in waiting.pop(x, ()):
                store(item)
        for items in waiting.values():
            for item in items:
                store(item)

    def _value(self, x: Expression) -> Value:
        code = self.code
        if x.op == "constant":
            return code.constant(x.detail, x.dtype)
        if x.op == "load":
            return self.load(x.detail, x.dtype)
        if x.op == "index":
            return self._in_each_lane(x.detail)
        if x.op == "holds":
            holds = self._condition(x.detail)
            return code.constant(holds, BOOL) if isinstance(holds, bool) else holds
        operands = [self.values[operand] for operand in x.operands]
        if x.op == "convert":
            return operands[0].to(x.dtype)
        if x.op == "select" and x.operands[0].op == "holds" and operands[0].name in ("0", "1"):
            return operands[2 - int(operands[0].name)]
        lanes = max([operand.lanes for operand in operands])
        return ELEMENTS[x.op].function(*[code.repeated(y, lanes) for y in operands]).to(x.dtype)

    # Indices

    def _sum(self, terms: Terms) -> Value:
        if terms not in self._sums:
            term, times = terms[-1]
            value = self.values[term] if times == 1 else self.values[term] * times
            self._sums[terms] = self._sum(terms[:-1]) + value if len(terms) > 1 else value
        return self._sums[terms]

    def _parts(self, affine: Affine) -> tuple[Terms, Terms, int]:
        """The terms that are one number, those that are vectors, and the step between lanes."""
        terms = [pair for pair in affine.terms if pair[0] in self.values]
        single = tuple([pair for pair in terms if self.values[pair[0]].lanes == 1])
        vectors = tuple([pair for pair in terms if self.values[pair[0]].lanes > 1])
        axis = self.lanes.axis
        return single, vectors, affine.step(axis) if axis and self.lanes.width > 1 else 0

    def _across_lanes(self, vectors: Terms, step: int) -> Value:
        steps = self.code.vector([step * lane for lane in range(self.lanes.width)], I64)
        return steps if not vectors else self._sum(vectors) + steps if step else self._sum(vectors)

    def _in_each_lane(self, affine: Affine) -> Value:
        single, vectors, step = self._parts(affine)
        first = self.code.constant(affine.constant, I64)
        first = self._sum(single) + first if single else first
        return first + self._across_lanes(vectors, step) if vectors or step else first

    def _condition(self, affine: Affine) -> Value | bool:
        if affine not in self._conditions:
            outcomes = set[bool]()
            if len(affine.terms) == 1 and affine.terms[0][0] is self.lanes.axis:
                ends = self.lanes.indices[0], self.lanes.indices[-1]
                outcomes = {affine.constant + affine.terms[0][1] * end >= 0 for end in ends}
            known = len(outcomes) == 1
            self._conditions[affine] = outcomes.pop() if known else self._in_each_lane(affine) >= 0
        return self._conditions[affine]

    # Memory

    def address(self, buffer: Buffer, offset: Affine, dtype: DType) -> tuple[Value, int]:
        """A pointer and the step between lanes, or a pointer for each lane."""
        pointer, offset = self.base(buffer, offset, dtype)
        if not offset.terms:
            return pointer.at(offset.constant, dtype), 0
        self.evaluate(ir.reachable([x for x, _ in offset.terms if x not in self.values]))
        single, vectors, step = self._parts(offset)
        pointer = pointer.at(self._sum(single), dtype) if single else pointer
        pointer = pointer.at(offset.constant, dtype)
        if vectors or step not in SHORT_STEPS:
            return pointer.at(self._across_lanes(vectors, step), dtype), step
        return pointer.at(1 - self.lanes.width, dtype) if step < 0 else pointer, step

    def load(self, access: Access, dtype: DType, only_if: Value | None = None) -> Value:
        code, (buffer, offset, guards) = self.code, access
        conditions = [*map(self._condition, guards), True if only_if is None else only_if]
        if any(condition is False for condition in conditions):
            return Value(code, "zeroinitializer", dtype)
        flags = [condition for condition in conditions if isinstance(condition, Value)]
        pointer, step = self.address(buffer, offset, dtype)
        varies = bool(step) or any(x.lanes > 1 for x in (pointer, *flags))
        if not varies or (pointer.lanes == 1 and step):
            for flag in [flag for flag in flags if flag.lanes == 1]:
                pointer = code.select(flag, pointer, self._zeros())
            flags = [flag for flag in flags if flag.lanes > 1]
        if not varies:
            return code.load(pointer, dtype)
        mask, width = self.lanes.mask, self.lanes.width
        for flag in flags:
            mask = code.repeated(flag, width) if mask is None else mask & flag
        if pointer.lanes == 1 and step < 0:
            return _reversed(code.load(pointer, dtype, width, _reversed(mask)))
        if pointer.lanes == 1 and step > 1:
            wide = code.load(pointer, dtype, width * step, self._spaced_mask(mask, step))
            return code.shuffled(range(0, wide.lanes, step), wide)
        return code.load(pointer if step else code.repeated(pointer, width), dtype, width, mask)

    def _spaced_mask(self, mask: Value | None, step: int) -> Value:
        """For a vector that covers every lane's element, and those in between."""
        places = range(self.lanes.width * step)
        own = self.code.vector([not place % step for place in places], BOOL)
        return own if mask is None else own & _spaced(mask, step)

    def _zeros(self) -> Value:
        """Where a load reads if its guard fails."""
        module = self.code.module
        if "zeros" not in module.cache:
            module.cache["zeros"] = module.address_of(np.zeros(32 * SHORT_STEPS[-1]))
        return self.code.constant(module.cache["zeros"], POINTER)

    def store(self, store: Store, value: Value | None = None) -> None:
        value = self.values[store.value] if value is None else value
        value = self.code.repeated(value, self.lanes.width)
        pointer, step = self.address(store.buffer, store.offset, value.dtype)
        if pointer.lanes == 1 and step < 0:
            self.code.store(pointer, _reversed(value), _reversed(self.lanes.mask))
        elif pointer.lanes == 1 and step > 1:
            self.code.store(pointer, _spaced(value, step), self._spaced_mask(self.lanes.mask, step))
        else:
            self.code.store(pointer, value, self.lanes.mask)


def _spaced(x: Value, step: int) -> Value:
    return x.code.shuffled([place // step for place in range(x.lanes * step)], x)


def _reversed(x: Any) -> Any:
    return None if x is None else x.code.shuffled(range(x.lanes)[::-1], x)
