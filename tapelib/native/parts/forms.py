"""A builder that knows the forms of each value: the whole, the parts, or both."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tapelib.core.op import Array, Op, Params
from tapelib.graph.ir.body import CONSTANT, Node, new_value
from tapelib.graph.ir.builder import Builder
from tapelib.native.llvm.value import DType, has_parts
from tapelib.ops.declaring.registry import op_named
from tapelib.ops.results.inference import ArrayType, infer


def from_parts(real: Array, imaginary: Array) -> Array:
    whole = np.empty(real.shape, np.result_type(real, 1j))
    whole.real, whole.imag = real, imaginary
    return whole


_COMPLEX = Op("complex", from_parts)


def of_part(like: ArrayType) -> ArrayType:
    return ArrayType(like.shape, np.finfo(like.dtype).dtype)


class Forms(Builder):
    def __init__(self, split: Callable[["Forms", Node], None]) -> None:
        super().__init__()
        self._split = split
        self._wholes: dict[int, int] = {}
        self._parts: dict[int, Sequence[int]] = {}
        self.constants: dict[int, Any] = {}

    def keep(self, node: Node) -> tuple[int, ...]:
        self._wholes.update(zip(node.outputs, node.outputs, strict=True))
        if node.op is CONSTANT:
            self.constants[node.outputs[0]] = node.params[0]
        return super().keep(node)

    def is_complex(self, value: int) -> bool:
        return has_parts(self.types[value].dtype)

    def whole(self, value: int) -> int:
        if value not in self._wholes:
            [self._wholes[value]] = self.add(_COMPLEX, self._parts[value], (), [self.types[value]])
        return self._wholes[value]

    def parts(self, value: int, dtype: DType | None = None) -> Sequence[int]:
        """With a complex `dtype`, those of any value after a cast to it."""
        like = self.types[value]
        part = of_part(ArrayType(like.shape, dtype or like.dtype))
        if value in self.constants:
            array = self.constants[value]
            found = [np.real(array), np.imag(array)] if like.dtype.kind == "c" else [array]
            parts = [self.constant(x if like.shape else _number(x, part.dtype)) for x in found]
        elif like.dtype.kind != "c":
            parts = [self.whole(value)]
        else:
            if value not in self._parts:
                whole = self.whole(value)
                self._parts[value] = [self.apply(name, whole) for name in ("real", "imag")]
            parts = list(self._parts[value])
        return [*[self.cast(x, part.dtype) for x in parts], *[self.zeros(part)] * (2 - len(parts))]

    def cast(self, value: int, dtype: DType) -> int:
        like = self.types[value]
        if like.dtype == dtype:
            return value
        return self.add(op_named("cast"), [value], (dtype,), [ArrayType(like.shape, dtype)])[0]

    def flat(self, values: Iterable[int]) -> list[int]:
        """With its parts in the place of each complex value."""
        return [
            x for v in values for x in (self.parts(v) if self.is_complex(v) else [self.whole(v)])
        ]

    def flat_types(self, types: Iterable[ArrayType]) -> list[ArrayType]:
        return [x for t in types for x in ([of_part(t)] * 2 if has_parts(t.dtype) else [t])]

    def define(self, values: Iterable[int], flat: Iterable[int]) -> None:
        """The inverse of `flat`."""
        rest = iter(flat)
        for value in values:
            if self.is_complex(value):
                self._parts[value] = next(rest), next(rest)
            else:
                self._wholes[value] = next(rest)

    def in_turn(self, name: str, *inputs: int, params: Params = ()) -> int:
        """A declared op on complex values, which is split like a node of the body."""
        op, value = op_named(name), new_value()
        types = infer(op, self.types_of(inputs), params)
        self._split(self, Node(op, inputs, params, (value,), types, name))
        return value


def _number(x: Any, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        return dtype.type(x)
