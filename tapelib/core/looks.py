"""Uses of a value that no recorder is shown, such as a comparison or a branch."""

from collections.abc import Callable
from typing import Any

from tapelib.core.keys import Keys

# One for each rule or integrand that is being tested, in any thread. Usually there is none.
ONLOOKERS: list[Callable[[Keys, Any], None]] = []


def note_look(keys: Keys, value: Any = None) -> None:
    """`value` is what Python itself has read, if no op did."""
    for onlooker in tuple(ONLOOKERS):
        onlooker(keys, value)
