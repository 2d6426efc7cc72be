"""What a graph file may hold. Raising a limit keeps old files valid; lowering one would not."""

import math
from typing import Any

from tapelib.errors import InvalidValueError
from tapelib.ops.results.inference import ArrayType, check_type

FILE_BYTES = 1 << 32
ARRAY_BYTES = 1 << 32
# These two count a shared body once for each use, because that is how a graph is walked. Otherwise
# forty bodies, each of which uses the one before it twice, would take days to print.
DESCRIPTION_BYTES = 1 << 26
NODES = 1_000_000
# Of bodies, tuples and nests within one another, which are all walked by recursion.
DEPTH = 32


def require(condition: Any, complaint: str) -> None:
    if not condition:
        raise InvalidValueError(complaint)


def within(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise InvalidValueError(f"it exceeds the limit of {limit:,} {what}")


def checked_type(like: ArrayType) -> ArrayType:
    check_type(like)
    require(None not in like.shape, "a shape has a length that is not known")
    # An empty array counts too: it can be summed to a full one.
    size = math.prod(filter(None, like.shape)) * like.dtype.itemsize
    within(size, ARRAY_BYTES, "bytes in one array")
    return like
