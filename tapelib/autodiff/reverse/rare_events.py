"""What a `GradientTape` remembers of rare events, so that a None can be explained afterwards.

Nothing here runs for an ordinary op. The notes are bounded, and hold ids but no keys or arrays,
so they keep nothing alive and outlast the consumption of the tape.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from tapelib.autodiff.reverse.fast_tape import FastTape
from tapelib.autodiff.tape import tracked_inputs
from tapelib.core.keys import Key, new_id
from tapelib.core.variable import Variable
from tapelib.plumbing.frames import Line, user_line

MOST_WATCHES = 256
# Of each kind, so that a loop full of `.numpy()` neither pays for long nor hides a stop_gradient.
MOST_CUTS = 16
_MOST_ANCESTORS = 24


class FirstWatch(NamedTuple):
    # Comparable with the ids of keys.
    time: int
    # How many ops the tape held by then.
    earlier_ops: int
    in_block: bool


class Cut(NamedTuple):
    """A place where the user took a tracked value and left its derivative behind."""

    line: Line
    value_id: int
    # The ids of that value and of those it was computed from: all of them if `complete`.
    ancestors: frozenset[int]
    complete: bool


class Results(NamedTuple):
    """What one backward pass found."""

    targets: set[int]
    # By a source's id, whether it got a gradient.
    reached: dict[int, bool]
    silent_rules: tuple[str, ...]


class RareEvents:
    def __init__(self, reset_at: int | None = None) -> None:
        self.reset_at = reset_at
        self.paused = False
        self.watches: dict[int, FirstWatch] = {}
        self.cuts: dict[str, list[Cut]] = {}
        # The names of the custom rules that gave a tracked input None in the latest walk.
        self.silent_rules: dict[str, None] = {}
        self.results: deque[Results] = deque(maxlen=8)


class ExplainableTape(FastTape):
    was_entered = False

    def __init__(self, watch_accessed_variables: bool) -> None:
        super().__init__(watch_accessed_variables)
        self.events = RareEvents()

    def read_elsewhere(self, variable: Variable) -> None:
        # It is not listed among the watched variables: that thread may have nothing to do with us.
        if variable.trainable and self.watch_accessed_variables:
            self.watch(variable._key)

    def note_watch(self, key: Key) -> None:
        # Only the first watch counts, also once the tape is consumed and tracks nothing.
        watches = self.events.watches
        if len(watches) < MOST_WATCHES and key.id not in self.variables:
            watches.setdefault(key.id, FirstWatch(new_id(), len(self.entries()), self.entered))

    def note_cut(self, key: Key, how: str, rule: str = "") -> None:
        if rule:
            if len(self.events.silent_rules) < MOST_CUTS:
                self.events.silent_rules[rule] = None
        elif self.recording:
            cuts = self.events.cuts.setdefault(how, [])
            if len(cuts) < MOST_CUTS and self.tracks(key):
                cuts.append(Cut(user_line(), key.id, *self._ancestors(key)))

    def _ancestors(self, key: Key) -> tuple[frozenset[int], bool]:
        found, pending = {key.id}, [key]
        while pending:
            entry = self.entry_of(pending.pop())
            for parent in tracked_inputs(entry).values() if entry else ():
                if len(found) == _MOST_ANCESTORS:
                    return frozenset(found), False
                if parent.id not in found:
                    found.add(parent.id)
                    pending.append(parent)
        return frozenset(found), True

    def note_results(
        self, targets: Sequence[Key], sources: Sequence[Key | None], gradients: Sequence[Any]
    ) -> None:
        reached = {key.id: g is not None for key, g in zip(sources, gradients, strict=True) if key}
        silent_rules = tuple(self.events.silent_rules)
        self.events.results.append(Results({key.id for key in targets}, reached, silent_rules))
