"""Calling the C library's mathematical functions, on one number or on each lane of a vector."""

import functools
from collections.abc import Callable

from tapelib.native.llvm import machine
from tapelib.native.llvm.value import F32, POINTER, Value, type_name

Function = Callable[..., Value]


def lane_by_lane(function: Function) -> Function:
    """Extend a function of numbers to vectors."""

    # A loop in a function of its own compiles far sooner than a call for each lane in place.
    def loop(*vectors: Value) -> Value:
        code, dtype, lanes = vectors[0].code, vectors[0].dtype, vectors[0].lanes
        results = code.stack(vectors[0].type)
        with code.loop(0, lanes) as lane:
            code.store(results.at(lane, dtype), function(*[x.lane(lane) for x in vectors]))
        return code.load(results, dtype, lanes)

    return lambda *xs: function(*xs) if xs[0].lanes == 1 else xs[0].code.outlined(loop, *xs)


@lane_by_lane
def _through_pointer(*operands: Value) -> Value:
    *numbers, pointer = operands
    return pointer.code.call(pointer, numbers, numbers[0].dtype)


def call(name: str, *operands: Value) -> Value:
    """`name` is that of the function for doubles."""
    code, dtype = operands[0].code, operands[0].dtype
    number = type_name(dtype)
    name = code.module.declared(f"@{name}{'f' * (dtype == F32)}", number, [number] * len(operands))
    return _through_pointer(*operands, Value(code, name, POINTER))


def for_vectors(name: str, needs_fma: bool = False) -> Callable[[Function], Function]:
    """Declare the version for vectors of a C function. A single number still goes to C.

    Those that need a fused multiply-add are long, and are called instead of written in place.
    """

    def declare(function: Function) -> Function:
        @functools.wraps(function)
        def either(*xs: Value) -> Value:
            if xs[0].lanes == 1 or (needs_fma and not machine.processor().fuses_multiply_add):
                return call(name, *xs)
            return xs[0].code.outlined(function, *xs) if needs_fma else function(*xs)

        return either

    return declare
