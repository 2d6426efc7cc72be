"""Putting statements in order, and fusing those that loop over one shape.

Every op begins as a loop of its own, which loads its operands and stores its result. It joins an
earlier loop if, at each index, it needs only what that loop has stored at the same index. It then
takes the value from the register, and a store that nobody loads from is dropped at the end.
"""

import collections
import itertools
import math
import struct
from collections.abc import Sequence, Set
from typing import Any

from tapelib.core.keys import Shape
from tapelib.native.loop_ir import expressions
from tapelib.native.loop_ir.expressions import Access, Affine, Buffer, Expression, Store, Terms
from tapelib.native.loop_ir.loop_order import vectorised
from tapelib.native.loop_ir.statements import Block, LoopNest, Statement, cost_of

# LLVM takes more than linear time for one loop, so a long chain of ops becomes several. If the
# chain repeats itself then so do they, and share their code.
_MOST_COST = 300

_bits = struct.Struct("d").pack
# For one buffer: by the terms and then the constant of an offset, the store there, if any.
_ByOffset = dict[Terms, dict[int, Store | None]]


class _OpenNest(Statement):
    """A loop that may still take more stores."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.cost = shape, 0
        self.ops: list[str] = []
        self._known: dict[Any, Expression] = {}
        self._loads: dict[Buffer, _ByOffset] = {}
        self._stores: dict[Buffer, _ByOffset] = {}

    def stores(self) -> list[Store]:
        groups = (group for accesses in self._stores.values() for group in accesses.values())
        return [store for group in groups for store in group.values() if store is not None]

    def take(self, stores: Sequence[Store]) -> bool:
        """Add the stores, if that changes no result."""
        loads: list[Access] = []
        stores = [
            Store(buffer, self._affine(offset, loads), self._own(value, loads), combine)
            for buffer, offset, value, combine in stores
        ]
        for load in loads:
            if self._clashes(load, self._stores):
                return False
        for store in stores:
            if self._clashes(store, self._loads) or self._clashes(store, self._stores):
                return False
        for buffer, offset, _ in loads:
            self._loads.setdefault(buffer, {}).setdefault(offset.terms, {})[offset.constant] = None
        for store in stores:
            group = self._stores.setdefault(store.buffer, {}).setdefault(store.offset.terms, {})
            group[store.offset.constant] = store
        return True

    def _clashes(self, new: Access | Store, earlier: dict[Buffer, _ByOffset]) -> bool:
        """Whether an earlier access may reach, at one index, what the new one does at another."""
        if new.buffer not in earlier:
            return False
        offset, accesses = new.offset, earlier[new.buffer]
        group = accesses.get(offset.terms)
        if group is None or len(accesses) > 1:
            return True
        if not self.shape:
            return False
        strides = [(times, self.shape[x.detail]) for x, times in offset.terms if x.op == "axis"]
        spacing = math.gcd(*[times for times, _ in strides]) or 1
        reach = sum(abs(times) * (length - 1) for times, length in strides)
        for constant, store in group.items():
            distance = abs(constant - offset.constant)
            if (store and store.combine) or (0 < distance <= reach and not distance % spacing):
                return True
        return False

    def _own(self, x: Expression, loads: list[Access]) -> Expression:
        """This loop's one expression for `x`. The places that `x` reads are added to `loads`."""
        op, detail = x.op, x.detail
        key: Any
        operands: tuple[Expression, ...] = ()
        if op == "axis":
            return x
        if op == "load":
            buffer, offset, guards = detail
            offset = self._affine(offset, loads)
            guards = guards and tuple([self._affine(guard, loads) for guard in guards])
            loads.append(key := (detail := Access(buffer, offset, guards)))
            if buffer in self._stores:
                store = self._stores[buffer].get(offset.terms, {}).get(offset.constant)
                if store is not None:
                    return store.value
        elif op in ("holds", "index"):
            key = detail = self._affine(detail, loads)
        elif op == "constant":
            key = _bits(detail) if x.dtype.kind == "f" else detail  # 0.0 equals -0.0.
        else:
            key = operands = tuple([self._own(operand, loads) for operand in x.operands])
        known = self._known.get(full_key := (op, x.dtype, key))
        if known is None:
            known = self._known[full_key] = Expression(op, x.dtype, operands, detail)
            self.cost += cost_of(known) if self.shape else 1
        return known

    def _affine(self, affine: Affine, loads: list[Access]) -> Affine:
        if not affine.terms or affine.terms[-1][0].op == "axis":
            return affine
        terms = [(self._own(term, loads), times) for term, times in affine.terms]
        return Affine(affine.constant, expressions.collected(terms))


class Schedule:
    """The statements of one block, while they are added."""

    def __init__(self) -> None:
        self._next_position = itertools.count().__next__
        self._positions: dict[Statement, int] = {}
        # Those that a later statement depends on. Any other can still move to the end.
        self._pinned: set[Statement] = set()
        self._writer: dict[Buffer, Statement] = {}
        self._readers: dict[Buffer, set[Statement]] = collections.defaultdict(set)
        self._latest: dict[Shape, _OpenNest] = {}

    def add(self, statement: Statement) -> None:
        self._positions[statement] = self._next_position()
        reads, writes = statement.reads, statement.writes
        self._note(statement, self._needed_for(reads, writes), reads, writes)

    def add_stores(self, shape: Shape, stores: Sequence[Store], op: str = "") -> None:
        """`op` is for the report. A copy has none, and joins the loop that made its source."""
        reads: set[Buffer] = set()
        pending = [part for store in stores for part in store.parts()]
        while pending:
            if (x := pending.pop()).op == "load":
                reads.add(x.detail.buffer)
            pending += x.parts()
        writes = {store.buffer for store in stores}
        needed = self._needed_for(reads, writes)
        makers = [] if op else sorted(needed, key=self._positions.__getitem__)[-1:]
        for loop in (*makers, self._latest.get(shape)):
            if type(loop) is _OpenNest and loop.shape == shape and self._join(loop, stores, needed):
                break
        else:
            loop = self._latest[shape] = _OpenNest(shape)
            self._positions[loop] = self._next_position()
            loop.take(stores)
        loop.ops += [op] * bool(op)
        self._note(loop, needed, reads, writes)

    def _join(self, loop: _OpenNest, stores: Sequence[Store], needed: set[Statement]) -> bool:
        position = self._positions[loop]
        too_early = any(self._positions[statement] > position for statement in needed)
        if loop.cost > _MOST_COST or (too_early and loop in self._pinned) or not loop.take(stores):
            return False
        loop.cost += len(stores) * bool(loop.shape)
        if too_early:
            self._positions[loop] = self._next_position()
        return True

    def _needed_for(self, reads: Set[Buffer], writes: Set[Buffer]) -> set[Statement]:
        needed = {self._writer[buffer] for buffer in (*reads, *writes) if buffer in self._writer}
        return needed.union(*[self._readers[b] for b in writes if b in self._readers])

    def _note(
        self, statement: Statement, needed: set[Statement], reads: Set[Buffer], writes: Set[Buffer]
    ) -> None:
        self._pinned |= needed - {statement}
        for buffer in reads:
            self._readers[buffer].add(statement)
        for buffer in writes:
            self._writer[buffer] = statement
            self._readers.pop(buffer, None)

    def finished(self, own: set[Buffer]) -> Block:
        """Without the stores to its `own` buffers that nothing reads."""
        unread, statements = set(own), []
        for statement in sorted(self._positions, key=self._positions.__getitem__, reverse=True):
            if type(statement) is _OpenNest:
                stores = [store for store in statement.stores() if store.buffer not in unread]
                if not stores:
                    continue
                statement = LoopNest(statement.shape, stores, statement.ops)
            parts = vectorised(statement) if type(statement) is LoopNest else [statement]
            for part in reversed(parts):
                own |= part.writes - statement.writes
                statements.append(part)
            unread -= statement.reads
        return Block(statements[::-1], own)
