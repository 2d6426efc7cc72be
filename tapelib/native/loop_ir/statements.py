"""The loop IR's upper half: a program is a list of steps, which pass arrays on in buffers."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tapelib.core.keys import Shape
from tapelib.core.op import Array
from tapelib.native.linalg.routine import Routine
from tapelib.native.loop_ir.expressions import Affine, Buffer, Expression, reachable
from tapelib.native.loop_ir.views import Strided
from tapelib.native.math.elements import ELEMENTS


class Store(NamedTuple):
    buffer: Buffer
    offset: Affine
    value: Expression
    # The op that combines the values along the axes that the offset lacks, for a reduction.
    combine: str | None = None

    def parts(self) -> list[Expression]:
        return [self.value, *[term for term, _ in self.offset.terms]]


class Step:
    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()
    # Roughly how many numbers it adds or multiplies.
    work: int = 0
    # The lists of steps within it.
    blocks: Sequence[list["Step"]] = ()


def cost_of(expression: Expression) -> int:
    element = ELEMENTS.get(expression.op)
    return element.cost if element else int(expression.op not in ("axis", "constant"))


class Loop(Step):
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


class InPython(Step):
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


class Check(Step):
    """If the flag is set, a call of a Python function that raises."""

    def __init__(self, flag: Strided, complaint: InPython) -> None:
        self.flag, self.complaint = flag, complaint
        self.reads = flag.buffers | complaint.reads


class Call(Step):
    """A routine, with the same in Python for the cases that it declines."""

    def __init__(self, routine: Routine, instead: InPython) -> None:
        self.routine, self.instead, self.work = routine, instead, routine.work
        self.scratch = Buffer(routine.scratch_bytes)
        self.reads, self.writes = instead.reads, instead.writes | {self.scratch}


@dataclasses.dataclass(eq=False)
class Block:
    steps: list[Step]
    # The buffers that it makes for itself. Nothing is in them when it starts.
    own: set[Buffer]


class Nesting(Step):
    def __init__(self, blocks: Sequence[Block], *scalars: Strided) -> None:
        self.blocks = [block.steps for block in blocks]
        own = set().union(*[block.own for block in blocks])
        steps = [step for block in blocks for step in block.steps]
        self.scalars = buffers_of(scalars)
        self.reads = self.scalars.union(*[step.reads for step in steps]) - own
        self.writes = frozenset().union(*[step.writes for step in steps]) - own
        self.work = 1 + sum(step.work for step in steps)


class Branch(Nesting):
    def __init__(self, flag: Strided, if_true: Block, if_false: Block) -> None:
        super().__init__([if_true, if_false], flag)
        self.flag = flag


class Repeat(Nesting):
    """The body, `count` times. It finds the number of each round in the counter."""

    def __init__(self, counter: Strided, count: int, body: Block) -> None:
        super().__init__([body], counter)
        self.counter, self.count, self.work_of_round = counter, count, self.work
        self.writes |= counter.buffers
        self.work *= count


class While(Nesting):
    """The body, for as long as the test sets the flag. Its `work` is that of one round."""

    def __init__(self, flag: Strided, test: Block, body: Block) -> None:
        super().__init__([test, body], flag)
        self.flag, self.work_of_round = flag, self.work


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in step.blocks:
            yield from all_steps(block)
