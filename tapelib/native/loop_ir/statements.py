"""The loop IR's upper half: a program is a list of statements, which pass arrays on in buffers."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tapelib.core.keys import Shape
from tapelib.core.op import Array
from tapelib.native.linalg.routine import Routine
from tapelib.native.loop_ir.expressions import Affine, Buffer, Expression, Store, reachable
from tapelib.native.loop_ir.views import Strided
from tapelib.native.math.elements import ELEMENTS


class Statement:
    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()
    # Roughly how many numbers it adds or multiplies.
    work: int = 0
    # The lists of statements within it.
    blocks: Sequence[list["Statement"]] = ()

    @property
    def uses(self) -> frozenset[Buffer]:
        return self.reads | self.writes


def cost_of(expression: Expression) -> int:
    element = ELEMENTS.get(expression.op)
    return element.cost if element else int(expression.op not in ("axis", "constant"))


class LoopNest(Statement):
    """Stores, for every index of a shape. With the shape (), that is plain scalar code.

    No index reads or writes what another writes, except along the first `serial` axes, which must
    go in order, and in a reduction.
    """

    def __init__(
        self, shape: Shape, stores: Sequence[Store], ops: Sequence[str] = (), serial: int = 0
    ) -> None:
        self.shape, self.stores, self.ops, self.serial = shape, stores, ops, serial
        self.expressions = list(reachable(part for store in stores for part in store.parts()))
        self.reads = frozenset(x.detail.buffer for x in self.expressions if x.op == "load")
        self.writes = frozenset(store.buffer for store in stores)
        self.cost = len(stores) + sum(map(cost_of, self.expressions))
        self.work = math.prod(shape) * self.cost

    def affines(self) -> list[Affine]:
        found = [affine for expression in self.expressions for affine in expression.affines()]
        return found + [store.offset for store in self.stores]


def buffers_of(views: Sequence[Any]) -> frozenset[Buffer]:
    return frozenset().union(*[view.buffers for view in views if type(view) is Strided])


class PythonCall(Statement):
    """A call of a Python function on arrays. An operand that is no view is passed as it is."""

    work = 1000

    def __init__(
        self,
        name: str,
        function: Callable[..., Sequence[Array]],
        operands: Sequence[Any],
        results: Sequence[Strided] = (),
    ) -> None:
        self.name, self.function, self.operands, self.results = name, function, operands, results
        self.reads, self.writes = buffers_of(operands), buffers_of(results)


class RaiseIf(Statement):
    """If the flag is set, a call of a Python function that raises."""

    def __init__(self, flag: Strided, raising: PythonCall) -> None:
        self.flag, self.raising = flag, raising
        self.reads = flag.buffers | raising.reads


class CheckedPlace(Statement):
    """One index, counted from the start. If it is out of bounds, `raising` gets it."""

    def __init__(self, index: Strided, length: int, place: Strided, raising: PythonCall) -> None:
        self.index, self.length, self.place, self.raising = index, length, place, raising
        self.reads, self.writes, self.work = index.buffers, place.buffers | raising.reads, 1


class MakeRoom(Statement):
    """See to it that a stack has so many words, which are at most `size` bytes more than it had."""

    def __init__(self, stack: Buffer, words: Strided, size: int) -> None:
        self.stack, self.words, self.size = stack, words, size
        self.reads, self.writes, self.work = words.buffers, frozenset([stack]), 1


class Prefetch(Statement):
    """Ask for so many bytes from the start of a view, which need not be there, to be cached."""

    def __init__(self, start: Strided, size: int) -> None:
        self.start, self.size, self.reads = start, size, start.buffers


class RoutineCall(Statement):
    """A routine, with the same in Python for the cases that it declines."""

    def __init__(self, routine: Routine, instead: PythonCall) -> None:
        self.routine, self.instead, self.work = routine, instead, routine.work
        self.scratch = Buffer(routine.scratch_bytes)
        self.reads, self.writes = instead.reads, instead.writes | {self.scratch}


class Block(NamedTuple):
    statements: list[Statement]
    # The buffers that it makes for itself. Nothing is in them when it starts.
    own: set[Buffer]


class Compound(Statement):
    """Blocks, and the scalar that controls them. Its `work` starts as that of one round."""

    def __init__(self, control: Strided, *blocks: Block) -> None:
        self.control, self.blocks = control, [block.statements for block in blocks]
        own = set().union(*[block.own for block in blocks])
        inside = [statement for block in self.blocks for statement in block]
        self.reads = control.buffers.union(*[statement.reads for statement in inside]) - own
        self.writes = frozenset().union(*[statement.writes for statement in inside]) - own
        self.work = self.work_of_round = 1 + sum(statement.work for statement in inside)


class Branch(Compound):
    """The first block if the control is true, and else the second."""


class While(Compound):
    """The second block, for as long as the first sets the control."""


class For(Compound):
    """The body, `count` times. It finds the number of each round in the counter."""

    def __init__(self, counter: Strided, count: int, body: Block) -> None:
        super().__init__(counter, body)
        self.count = count
        self.writes |= counter.buffers
        self.work *= count


def all_statements(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        for block in statement.blocks:
            yield from all_statements(block)
