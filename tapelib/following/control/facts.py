"""What the rewriting tells a driver about its statement."""

from typing import NamedTuple

from tapelib.following.control.liveness import Live

# The variables that stand for jumps, and the bits of the first.
JUMP, RESULT = ".jump", ".result"
CONTINUE, BREAK, RETURN = 1, 2, 4


class Facts(NamedTuple):
    line: int
    # The names that it may bind: of the function's variables, and of globals.
    bound: frozenset[str]
    bound_globals: frozenset[str]
    # After it, or for a loop after its body. Nested functions may read the `shared` at any time.
    live: Live
    shared: frozenset[str]
    # For the guard around statements that a jump skips: the kinds of jump.
    skipped_by: int = 0
    # False if it holds a `yield`, which would leave the trace open.
    may_trace: bool = True
    # For each block of an `if` that can only end by raising: the name of the error's class.
    raised: tuple[str, ...] = ("", "")
