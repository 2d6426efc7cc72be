"""Writing LLVM's assembly language: one function, an instruction at a time.

The text holds only numbers and names that are made here, never anything of the user's. It is
written directly because `llvmlite.ir` takes several times as long to build the same.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from tapelib.native.llvm.module import Module
from tapelib.native.llvm.value import BOOL, F32, F64, I32, I64, POINTER, DType, Value, type_name
from tapelib.plumbing import nest

_T = TypeVar("_T")
_double_bits = struct.Struct(">d").pack
# For its other functions of floats, LLVM calls the C library's if the CPU has no instruction.
_ALWAYS_INSTRUCTIONS = ("copysign", "fabs", "fmuladd", "sqrt")


class Local:
    """A variable. LLVM keeps it in a register, unless its address is passed on."""

    def __init__(self, first: Value) -> None:
        self.like, self.address = first, first.code.stack(first.type)
        self.set(first)

    def get(self) -> Value:
        like = self.like
        return like.code.value(f"load {like.type}, {self.address}", like.dtype, like.lanes)

    def set(self, value: Value | float) -> None:
        code = self.like.code
        code.line(f"store {code.alike(self.like, value)[1]}, {self.address}")


class Code:
    """One function, while it is written."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._parameters: list[str] = []
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        # What `once` has written on every path to the current line.
        self._written: dict[tuple[Any, ...], Any] = {}

    def _name(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def parameter(self, dtype: DType, lanes: int = 1) -> Value:
        value = Value(self, self._name(), dtype, lanes)
        self._parameters.append(str(value))
        return value

    def line(self, text: str) -> None:
        self._lines.append(text)

    def value(self, text: str, dtype: DType, lanes: int = 1) -> Value:
        name = self._name()
        self._lines.append(f"{name} = {text}")
        return Value(self, name, dtype, lanes)

    @contextlib.contextmanager
    def at_start(self) -> Iterator[None]:
        """Write at the top of the function, from where a value can be used anywhere."""
        before = self._lines, self._written
        self._lines, self._written = self._prologue, {}
        yield
        self._lines, self._written = before

    def once(self, write: Callable[..., _T], *operands: Any) -> _T:
        """`write(*operands)`, or what it gave before, if those lines are sure to have run."""
        key = (write, *map(str, operands))
        if key not in self._written:
            result = write(*operands)
            self._written[key] = result
        return self._written[key]

    def stack(self, llvm_type: str) -> Value:
        with self.at_start():
            return self.value(f"alloca {llvm_type}", POINTER)

    # Numbers

    def constant(self, number: Any, dtype: DType, lanes: int = 1) -> Value:
        if dtype.kind == "f":
            text = "0x" + _double_bits(number if dtype == F64 else np.float32(number)).hex()
        elif dtype == POINTER:
            text = f"inttoptr (i64 {number} to ptr)" if number else "null"
        elif dtype == BOOL:
            text = str(int(bool(number)))
        else:
            half = 1 << 8 * dtype.itemsize - 1
            text = str((int(number) + half) % (2 * half) - half)
        text = text if lanes == 1 else f"splat ({type_name(dtype)} {text})"
        return Value(self, text, dtype, lanes)

    def as_value(self, number: Value | float, dtype: DType = I64) -> Value:
        """A Python number becomes a constant of this dtype."""
        return number if isinstance(number, Value) else self.constant(number, dtype)

    def vector(self, numbers: Sequence[Any], dtype: DType) -> Value:
        items = ", ".join(str(self.constant(number, dtype)) for number in numbers)
        return Value(self, f"<{items}>", dtype, len(numbers))

    def repeated(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        if not x.name.startswith("%"):
            return Value(self, f"splat ({x})", x.dtype, lanes)
        return self.once(self._in_each_lane, x, lanes, x.dtype)

    def _in_each_lane(self, x: Value, lanes: int, dtype: DType) -> Value:
        text = f"insertelement {type_name(dtype, lanes)} poison, {x}, i64 0"
        return self.shuffled([0] * lanes, self.value(text, x.dtype, lanes))

    def shuffled(self, order: Sequence[int], x: Value, y: Value | None = None) -> Value:
        """The lanes of `x` and then `y`, in another order."""
        text = f"shufflevector {x}, {x if y is None else y}, {self.vector(order, I32)}"
        return self.value(text, x.dtype, len(order))

    def alike(self, *operands: Any) -> list[Value]:
        """With the dtype of the first that is a `Value`, and all with the same lanes."""
        values = [x for x in operands if type(x) is Value]
        dtype, lanes = values[0].dtype, max([x.lanes for x in values])
        return [
            self.repeated(x, lanes) if type(x) is Value else self.constant(x, dtype, lanes)
            for x in operands
        ]

    def select(self, condition: Value, x: Any, y: Any) -> Value:
        x, y = self.alike(x, y)
        lanes = max(x.lanes, condition.lanes)
        text = f"select {condition}, {self.repeated(x, lanes)}, {self.repeated(y, lanes)}"
        return self.value(text, x.dtype, lanes)

    def intrinsic(self, name: str, *operands: Any) -> Value:
        """One of LLVM's elementwise functions, such as "sqrt" or "fmuladd"."""
        first, *others = self.alike(*operands)
        if first.dtype.kind == "f" and name not in _ALWAYS_INSTRUCTIONS:
            self.module.imports.add(name + "f" * (first.dtype == F32))
        return self.call(f"@llvm.{name}", [first, *others], first.dtype, first.lanes)

    # Memory

    def load(self, place: Value, dtype: DType, lanes: int = 1, mask: Value | None = None) -> Value:
        """From consecutive elements, or a vector of pointers. Where `mask` is false it gives 0."""
        if dtype == BOOL:
            return self.load(place, np.dtype(np.uint8), lanes, mask).differs_from(0)
        if mask is None and place.lanes == 1:
            text = f"load {type_name(dtype, lanes)}, {place}, align {min(dtype.itemsize, 8)}"
            return self.value(text, dtype, lanes)
        name = "@llvm.masked.load" if place.lanes == 1 else "@llvm.masked.gather"
        zeros = Value(self, "zeroinitializer", dtype, lanes)
        return self.call(name, [place, self._mask(mask, lanes), zeros], dtype, lanes)

    def store(self, place: Value, x: Value, mask: Value | None = None) -> None:
        x = x.to(np.dtype(np.uint8)) if x.dtype == BOOL else x
        if mask is None and place.lanes == 1:
            self.line(f"store {x}, {place}, align {min(x.dtype.itemsize, 8)}")
        else:
            name = "@llvm.masked.store" if place.lanes == 1 else "@llvm.masked.scatter"
            self.call(name, [x, place, self._mask(mask, x.lanes)])

    def _mask(self, mask: Value | None, lanes: int) -> Value:
        return self.constant(True, BOOL, lanes) if mask is None else self.repeated(mask, lanes)

    # Control

    def call(
        self,
        function: Value | str | int,
        arguments: Sequence[Value],
        result: DType | None = None,
        lanes: int = 1,
    ) -> Value:
        """Call by address or by name. A name that the module does not define is the C library's."""
        returned = "void" if result is None else type_name(result, lanes)
        if isinstance(function, str):
            name = self.module.declared(function, returned, [x.type for x in arguments])
        else:
            name = self.as_value(function, POINTER).name
        text = f"call {returned} {name}({', '.join(map(str, arguments))})"
        if result is not None:
            return self.value(text, result, lanes)
        self.line(text)
        return Value(self, "poison", BOOL)

    def outlined(self, write: Callable[..., Value], *operands: Any) -> Value:
        """`write(*operands)`, as the call of a function that is written once for the module.

        The `Value`s among the operands, or within tuples there, are that function's parameters.
        """
        key = write, map_values(lambda x: (x.dtype, x.lanes), operands)
        if key not in self.module.cache:
            inner = Code(self.module)
            result = write(*map_values(lambda x: inner.parameter(x.dtype, x.lanes), operands))
            self.module.cache[key] = inner.finish(result), result.dtype, result.lanes
        function, dtype, lanes = self.module.cache[key]
        return self.call(function, values_in(operands), dtype, lanes)

    def _begin(self, label: str) -> None:
        self.line(f"{label[1:]}:")
        self._written = {}

    def _branch(self, condition: Value, if_true: str, if_false: str, rare: bool = False) -> None:
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' * rare
        self.line(f"br {condition}, label {if_true}, label {if_false}{weights}")

    @contextlib.contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        inside, after, written = self._name(), self._name(), self._written
        self._branch(condition, inside, after, rare)
        self._begin(inside)
        yield
        self.line(f"br label {after}")
        self._begin(after)
        self._written = written

    @contextlib.contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """A loop. It gives a function that leaves the loop unless a condition holds."""
        top, after = self._name(), self._name()

        def go_on_if(condition: Value) -> None:
            self._branch(condition, rest := self._name(), after)
            self._begin(rest)

        self.line(f"br label {top}")
        self._begin(top)
        yield go_on_if
        self.line(f"br label {top}")
        self._begin(after)

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """`for i in range(start, stop, step)`, for a positive step."""
        counter = Local(self.as_value(start))
        with self.forever() as go_on_if:
            number = counter.get()
            go_on_if(number < stop)
            yield number
            counter.set(self.value(f"add nsw {number}, {step}", I64))

    def return_(self, result: Value | None = None) -> None:
        """More code may follow, as after a `return` in Python."""
        self.line(f"ret {'void' if result is None else result}")
        self._begin(self._name())

    def fail_if(self, condition: Value) -> None:
        """Return the status 1."""
        with self.when(condition, rare=True):
            self.return_(self.constant(1, I32))

    def finish(self, result: Value | int | None = None, exported: str = "") -> str:
        """Return, and add the function to its module. An int is a status, of the dtype int32."""
        result = None if result is None else self.as_value(result, I32)
        self.return_(result)
        returned = "void" if result is None else result.type
        body = "\n".join([*self._prologue, *self._lines, "unreachable"])
        return self.module.defined(returned, ", ".join(self._parameters), body, exported)


def values_in(operands: Any) -> list[Value]:
    return [x for x in nest.leaves(operands) if type(x) is Value]


def map_values(function: Callable[[Value], Any], operands: Any) -> Any:
    return nest.map_leaves(lambda x: function(x) if type(x) is Value else x, operands)
