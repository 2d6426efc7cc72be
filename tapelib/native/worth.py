"""Whether machine code would beat the NumPy back end, given how often it has to call NumPy."""

import math
from collections.abc import Sequence

from tapelib.native.loop_ir import statements as ir
from tapelib.native.loop_ir.statements import Statement

# All costs are in elements that one NumPy op goes through. This is that of starting one.
_CALL = 1000
# From machine code it costs this many more, for the way to Python and the copy of its result.
_DETOURS = 2
_ROUNDS_OF_A_WHILE_LOOP = 100


def gain(statements: Sequence[Statement]) -> int:
    """What the compiled ops spare, less what the others cost more."""
    total = 0
    for statement in statements:
        match statement:
            case ir.LoopNest():
                total += len(statement.ops) * (_CALL + math.prod(statement.shape))
            case ir.RoutineCall():
                total += 2 * _CALL
            case ir.PythonCall():
                total -= _DETOURS * _CALL + sum(view.size for view in statement.results)
            case ir.Compound():
                rounds = _ROUNDS_OF_A_WHILE_LOOP if type(statement) is ir.While else 1
                total += getattr(statement, "count", rounds) * sum(map(gain, statement.blocks))
    return total
