"""Calling the C library's mathematical functions, on one number or on each lane of a vector."""

from tapelib.native.code import Code
from tapelib.native.value import F32, Value


def call(name: str, *operands: Value) -> Value:
    """`name` is that of the function for doubles."""
    code, dtype, lanes = operands[0].code, operands[0].dtype, operands[0].lanes
    if lanes == 1:
        return code.call(f"@{name}{'f' * (dtype == F32)}", operands, dtype)
    key = (call, name, dtype, lanes)
    if key not in code.module.cache:
        # A loop in a function of its own compiles far sooner than a call for each lane in place.
        inner = Code(code.module)
        vectors = [inner.parameter(dtype, lanes) for _ in operands]
        results = inner.stack(vectors[0].type)
        with inner.loop(0, lanes) as lane:
            inner.store(results.at(lane, dtype), call(name, *[x.lane(lane) for x in vectors]))
        code.module.cache[key] = inner.finish(inner.load(results, dtype, lanes))
    return code.call(code.module.cache[key], operands, dtype, lanes)
