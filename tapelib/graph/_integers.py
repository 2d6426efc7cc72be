"""Python's integers in a graph, such as those of a loop's state.

They have no limit, and the int64 that stands for one would wrap round without a word.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.op import Op, Values
from tapelib.core.tensor import wrap
from tapelib.graph._traced import is_weak
from tapelib.graph.ir import type_of
from tapelib.numpy._checks import complain_if
from tapelib.ops.casting import astype

# The ops whose results can grow, each as it is done on floats.
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "power": np.power,
    "left_shift": lambda x, y: x * np.exp2(y),
}

# A counter that goes up by less than this would take billions of steps to overflow.
_SMALL_STEP = 1 << 30


def may_overflow(op: Op, values: Values) -> bool:
    if op.name not in _ON_FLOATS or not all(
        is_weak(x) and type_of(x).dtype.kind == "i" for x in values
    ):
        return False
    counts = op.name in ("add", "subtract")
    return not (counts and any(type(x) is int and abs(x) < _SMALL_STEP for x in values))


def refuse_overflow(op: Op, values: Values) -> None:
    """Add the nodes that raise if the op's result does not fit."""
    floats = [np.float64(x) if type(x) is int else astype(wrap(x), np.float64) for x in values]
    complain_if(
        abs(_ON_FLOATS[op.name](*floats)) >= 2.0**63,
        OverflowError,
        "A Python int in a traced loop or branch is an int64, and this one has outgrown that. "
        "Start it as a float, such as 1.0, or as np.int64 or np.uint64 if it may wrap round.",
    )
