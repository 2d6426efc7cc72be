"""Uses of a value that no recorder is shown, such as a comparison or a branch."""

from collections.abc import Callable

from tapelib.core.keys import Keys

# One for each rule whose linearity is being tested, in any thread. Usually there is none.
ONLOOKERS: list[Callable[[Keys], None]] = []


def note_look(keys: Keys) -> None:
    for onlooker in tuple(ONLOOKERS):
        onlooker(keys)
