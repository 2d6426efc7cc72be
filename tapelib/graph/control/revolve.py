"""The binomial schedule, which visits a loop's states backward while keeping only a few.

With s states kept and no step repeated more than r times, C(s + r, s) steps can be reversed, and
no schedule repeats fewer: Griewank and Walther, "Algorithm 799: revolve", ACM TOMS 26 (2000).
"""

from collections.abc import Callable, Iterator
from typing import TypeVar

State = TypeVar("State")


def stops(start: int, end: int, slots: int) -> Iterator[int]:
    """The states to keep on the way from `start` to the last one, `end - 1`, which comes last.

    The state at `start` takes one of the `slots`. The last is about to be used, and takes none.
    """
    while start < end - 1:
        start += _stride(end - start, slots)
        slots -= 1
        yield start


def _stride(steps: int, slots: int) -> int:
    if slots == 1:
        return steps - 1
    # `reach` is C(slots + repeats, slots), for the most repeats that are still too few.
    repeats, reach = 0, 1
    while (further := reach * (slots + repeats + 1) // (repeats + 1)) < steps:
        repeats, reach = repeats + 1, further
    return min(reach, steps - reach * slots // (slots + repeats))


def backward_states(
    kept: list[tuple[int, State]], end: int, slots: int, advance: Callable[[State, int, int], State]
) -> Iterator[tuple[int, State]]:
    """The index and state before each of `end` steps, last step first.

    `kept` holds the state at 0, and may hold those at `stops(0, end, slots)`. It is used up.
    `advance(state, start, stop)` runs the steps between two indices.
    """
    while kept:
        for stop in stops(kept[-1][0], end, slots - len(kept) + 1):
            kept.append((stop, advance(kept[-1][1], kept[-1][0], stop)))
        yield kept.pop()
        end -= 1
