"""Uses of a value that no recorder is shown, such as a comparison or a branch."""

from collections.abc import Callable

from tapelib.core.keys import Keys
from tapelib.core.op import Values

# One for each rule or integrand that is being tested, in any thread. Usually there is none.
ONLOOKERS: list[Callable[[Keys, Values, bool], None]] = []


def note_look(keys: Keys, values: Values, by_op: bool) -> None:
    """If no op has read the values, Python itself has."""
    for onlooker in tuple(ONLOOKERS):
        onlooker(keys, values, by_op)
