"""The loop IR's lower half: what a loop computes for one value of its indices.

An `Expression` is a number, and an `Affine` is an index or an offset. Both are in terms of `AXES`,
the indices of whichever loop they end up in. So a slice, a transpose or a broadcast is no work of
its own, but another offset in the load that reads it.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tapelib.native.llvm.value import I64, DType
from tapelib.ops.results.inference import MAX_RANK


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    """Memory for one array. Unless it is a constant or is given, it lies in the workspace."""

    size: int
    constant: NDArray[Any] | None = None
    # Its position among the arrays of a call: an argument, or a result that is to be filled.
    given: int | None = None
    # True for a stack. It may move as it grows, so the workspace has only its address and size.
    grows: bool = False


_next_number = itertools.count().__next__


class Expression:
    """`op` is the name of an elementwise op, "convert", or one of these, which have a `detail`:

    - "axis": a loop's index;
    - "constant": a number;
    - "load": the element at a `Access`;
    - "index": the value of an `Affine`;
    - "holds": whether an `Affine` is at least zero.
    """

    __slots__ = ("detail", "dtype", "number", "op", "operands")

    def __init__(
        self, op: str, dtype: DType, operands: tuple["Expression", ...] = (), detail: Any = None
    ) -> None:
        self.op, self.dtype, self.operands, self.detail = op, dtype, operands, detail
        # Higher than that of anything it depends on.
        self.number = _next_number()

    def affines(self) -> tuple["Affine", ...]:
        if self.op == "load":
            return (self.detail.offset, *self.detail.guards)
        return (self.detail,) if self.op in ("holds", "index") else ()

    def affine_values(self) -> tuple["Affine", ...]:
        """Those of `affines` that are computed as numbers, which a load's offset is not."""
        return self.detail.guards if self.op == "load" else self.affines()

    def parts(self) -> Iterable["Expression"]:
        return self.operands or [term for affine in self.affines() for term, _ in affine.terms]


Terms = tuple[tuple[Expression, int], ...]


@dataclasses.dataclass(frozen=True, slots=True)
class Affine:
    """A constant plus multiples of axes, or of other int64 expressions."""

    constant: int
    terms: Terms = ()

    def __add__(self, other: "Affine | int") -> "Affine":
        if isinstance(other, int):
            return Affine(self.constant + other, self.terms) if other else self
        if self.terms and other.terms:
            return Affine(self.constant + other.constant, collected(self.terms + other.terms))
        return Affine(self.constant + other.constant, self.terms or other.terms)

    def __mul__(self, factor: int) -> "Affine":
        terms = tuple([(term, times * factor) for term, times in self.terms]) if factor else ()
        return Affine(self.constant * factor, terms)

    def step(self, axis: Expression) -> int:
        for term, times in self.terms:
            if term is axis:
                return times
        return 0


def collected(terms: Iterable[tuple[Expression, int]]) -> Terms:
    totals: dict[Expression, int] = {}
    for term, times in terms:
        totals[term] = totals.get(term, 0) + times
    return tuple(sorted((pair for pair in totals.items() if pair[1]), key=lambda p: p[0].number))


Index = tuple[Affine, ...]
# Conditions, each of which holds where it is at least zero.
Guards = tuple[Affine, ...]

ZERO = Affine(0)
AXES = tuple(Expression("axis", I64, detail=number) for number in range(MAX_RANK + 1))
# Which part of its loop a thread is running.
CHUNK = Expression("axis", I64, detail=-1)


def as_index(term: Expression) -> Affine:
    return Affine(term.detail) if term.op == "constant" else Affine(0, ((term, 1),))


class Access(NamedTuple):
    buffer: Buffer
    # In elements.
    offset: Affine
    # Where one of these fails, the offset may be out of bounds, and nothing is read.
    guards: Guards = ()


class Store(NamedTuple):
    buffer: Buffer
    offset: Affine
    value: Expression
    # The op that combines the values along the axes that the offset lacks, for a reduction.
    combine: str | None = None

    def parts(self) -> list[Expression]:
        return [self.value, *[term for term, _ in self.offset.terms]]


def load(dtype: DType, buffer: Buffer, offset: Affine, guards: Guards = ()) -> Expression:
    return Expression("load", dtype, (), Access(buffer, offset, guards))


def constant(number: Any, dtype: DType) -> Expression:
    return Expression("constant", dtype, detail=number)


def apply(op: str, *operands: Expression, dtype: DType | None = None) -> Expression:
    return Expression(op, operands[-1].dtype if dtype is None else dtype, operands)


def convert(x: Expression, dtype: DType) -> Expression:
    return x if x.dtype == dtype else Expression("convert", dtype, (x,))


def pairwise(op: str, items: list[Expression]) -> Expression:
    """`op` over the items, in pairs, so that a sum's rounding errors do not pile up."""
    while len(items) > 1:
        pairs = [apply(op, x, y) for x, y in zip(items[::2], items[1::2], strict=False)]
        items = pairs + items[2 * len(pairs) :]
    return items[0]


def from_identity(op: str, x: Expression) -> Expression:
    """A sum starts from 0.0, and so is never -0.0."""
    return apply(op, constant(0, x.dtype), x) if op == "add" and x.dtype.kind == "f" else x


def reachable(roots: Iterable[Expression]) -> Iterator[Expression]:
    """The expressions and all that they depend on, each after its parts."""
    found = set(roots)
    pending = list(found)
    while pending:
        for part in pending.pop().parts():
            if part not in found:
                found.add(part)
                pending.append(part)
    return iter(sorted(found, key=lambda expression: expression.number))
