"""`Value`: a register in the code that is being written, with Python's operators."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tapelib.native.llvm.code import Code

DType = np.dtype[Any]
BOOL, I32, I64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
F32, F64, POINTER = np.dtype(np.float32), np.dtype(np.float64), np.dtype(object)

_NAMES: dict[DType, str] = {BOOL: "i1", F32: "float", F64: "double", POINTER: "ptr"}


def is_computable(dtype: DType) -> bool:
    return dtype in (F32, F64) or (dtype.kind in "biu" and dtype.isnative)


def has_parts(dtype: DType) -> bool:
    """Whether it is complex, and machine code computes with its real and imaginary parts."""
    return dtype.char in "FD" and dtype.isnative


@functools.cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    """A dtype that LLVM cannot compute in, such as float16, is moved about as a wide integer."""
    name = _NAMES.get(dtype) or f"i{8 * dtype.itemsize}"
    return name if lanes == 1 else f"<{lanes} x {name}>"


def _operator(instructions: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    """`instructions` are those for floats, signed integers, and unsigned ones or booleans."""
    by_kind = dict(zip("fiub", (*instructions.split(","), instructions.split(",")[2]), strict=True))
    by_kind["O"] = by_kind["u"]

    def apply(self: "Value", other: Any) -> "Value":
        x, y = self.code.alike(self, other)
        x, y = (y, x) if reflected else (x, y)
        instruction = by_kind[x.dtype.kind]
        dtype = BOOL if "cmp " in instruction else x.dtype
        return self.code.value(f"{instruction} {x}, {y.name}", dtype, x.lanes)

    return apply


class Value:
    """A register or a constant: one number, or a vector with a number in each of its lanes.

    Operators add instructions. A Python number takes on the other operand's dtype, and a single
    number is repeated to fit a vector. Integers wrap round, and `//` and `%` round towards zero.
    """

    __slots__ = ("code", "dtype", "lanes", "name", "type")

    def __init__(self, code: "Code", name: str, dtype: DType, lanes: int = 1) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _operator("fadd,add,add")
    __mul__ = __rmul__ = _operator("fmul,mul,mul")
    __sub__, __rsub__ = _operator("fsub,sub,sub"), _operator("fsub,sub,sub", True)
    __truediv__, __rtruediv__ = _operator("fdiv,,"), _operator("fdiv,,", True)
    __floordiv__, __mod__ = _operator(",sdiv,udiv"), _operator("frem,srem,urem")
    __and__, __or__ = _operator(",and,and"), _operator(",or,or")
    __xor__ = _operator(",xor,xor")
    __lshift__, __rshift__ = _operator(",shl,shl"), _operator(",ashr,lshr")
    __lt__ = _operator("fcmp olt,icmp slt,icmp ult")
    __le__ = _operator("fcmp ole,icmp sle,icmp ule")
    __gt__ = _operator("fcmp ogt,icmp sgt,icmp ugt")
    __ge__ = _operator("fcmp oge,icmp sge,icmp uge")
    equals = _operator("fcmp oeq,icmp eq,icmp eq")
    differs_from = _operator("fcmp une,icmp ne,icmp ne")

    def __neg__(self) -> "Value":
        if self.dtype.kind != "f":
            return 0 - self
        return self.code.value(f"fneg {self}", self.dtype, self.lanes)

    def __abs__(self) -> "Value":
        if self.dtype.kind == "f":
            return self.code.intrinsic("fabs", self)
        return self.code.select(self < 0, -self, self) if self.dtype.kind == "i" else self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a register has no value until the code runs")

    def to(self, dtype: DType) -> "Value":
        """As `astype`, but a float that an integer dtype cannot hold gives any number."""
        old, new = self.dtype, dtype
        if old == new:
            return self
        if new.kind == "b":
            return self.differs_from(0)
        if old.kind == "f" and new.kind == "f":
            instruction = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif old.kind == "f":
            instruction = "fptosi" if new.kind == "i" else "fptoui"
        elif new.kind == "f":
            instruction = "sitofp" if old.kind == "i" else "uitofp"
        elif old.kind == "b" or new.itemsize > old.itemsize:
            instruction = "sext" if old.kind == "i" else "zext"
        else:
            instruction = "trunc" if new.itemsize < old.itemsize else "bitcast"
        result = self._converted(instruction, new)
        if instruction in ("fptosi", "fptoui"):
            return self.code.value(f"freeze {result}", new, self.lanes)
        return result

    def bits_as(self, dtype: DType) -> "Value":
        return self._converted("bitcast", dtype)

    def _converted(self, instruction: str, dtype: DType) -> "Value":
        text = f"{instruction} {self} to {type_name(dtype, self.lanes)}"
        return self.code.value(text, dtype, self.lanes)

    def at(self, offset: "Value | int", dtype: DType | None = None) -> "Value":
        """For a pointer: the one that is `offset` elements of `dtype` further on, or bytes."""
        if offset == 0:
            return self
        offset = self.code.as_value(offset)
        text = f"getelementptr i{8 * dtype.itemsize if dtype else 8}, {self}, {offset}"
        return self.code.value(text, POINTER, max(self.lanes, offset.lanes))

    def lane(self, number: "Value | int") -> "Value":
        if self.lanes == 1:
            return self
        return self.code.value(f"extractelement {self}, {self.code.as_value(number)}", self.dtype)

    def any_lane(self) -> "Value":
        return self if self.lanes == 1 else self.code.call("@llvm.vector.reduce.or", [self], BOOL)
