"""The tape: what reverse mode writes down while ops run.

It is one dictionary, from the key of each tracked tensor to the entry of the op that made it.
`tapelib.autodiff.walk` walks the entries.

An entry holds the keys of its inputs and only the ids of its outputs. So it lasts until no tensor
and no later entry needs any of its outputs, and then lets go of its inputs in turn. Python
frees such a chain in pieces, as it does nested tuples, so no length can overflow the stack.
"""

from collections.abc import Collection, Iterable
from typing import Any
from weakref import ref

import numpy as np

from tapelib.core.chain import Chain, Recorder
from tapelib.core.keys import BORROWED, Key, Keys, lasting
from tapelib.core.op import Op, Params, Pull, Saved, Values
from tapelib.core.operands import is_inexact
from tapelib.core.overrides import OPS
from tapelib.core.snapshots import snapshot
from tapelib.core.tensor import Tensor
from tapelib.core.variable import Variable

# (op, steps, input keys, saved, output id, output shape, output dtype), where the last three are
# tuples if the op has several outputs. A class would take ten times as long to instantiate.
Entry = tuple[Op, tuple[tuple[int, Pull | None], ...], Keys, Saved, Any, Any, Any]

# The note on a tensor that was watched, not computed. That on a later output of an op is a weak
# reference to the first one's key.
WATCHED = object()


def output_ids(entry: Entry) -> tuple[int, ...]:
    return entry[4] if entry[0].several_outputs else (entry[4],)


def listed(op: Op, outputs: Any) -> list[Any]:
    return list(outputs) if op.several_outputs else [outputs]


def first_id(entry: Entry) -> int:
    return output_ids(entry)[0]


def output_likes(entry: Entry) -> list[Key]:
    """New keys with the shapes and dtypes of its outputs."""
    return list(map(Key, listed(entry[0], entry[5]), listed(entry[0], entry[6])))


def tracked_inputs(entry: Entry) -> dict[int, Key]:
    """The keys of the inputs that it has a rule for, by their positions."""
    keys: Any = entry[2]
    return {position: keys[position] for position, _ in entry[1]}


def tracked_in(entry: Entry) -> list[bool]:
    positions = tracked_inputs(entry)
    return [position in positions for position in range(len(entry[2]))]


def copy_entry(original: Key, copy: Key) -> Entry:
    """The entry that says of a value that it is another one under a new key."""
    op = OPS[np.positive]
    return (op, op.plan((True,)).steps, (original,), (None, None), copy.id, copy.shape, copy.dtype)


class Tape(Recorder):
    def __init__(self, watch_accessed_variables: bool = False) -> None:
        super().__init__()
        self.watch_accessed_variables = watch_accessed_variables
        self.variables: dict[int, Variable] = {}

    def watch(self, *keys: Key) -> None:
        for key in keys:
            if not self.tracks(key) and is_inexact(key):
                self.enrol(key)
                self.file(key, WATCHED)

    def watch_variable(self, variable: Variable) -> None:
        if is_inexact(variable):
            self.variables[variable._key.id] = variable
            self.watch(variable._key)

    def read_variable(self, variable: Variable, snapshot: Tensor) -> Tensor:
        if (
            variable._key.id not in self.variables
            and variable.trainable
            and self.watch_accessed_variables
            and self.recording
        ):
            self.watch_variable(variable)
        return snapshot

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        notes = self.notes
        tracked = tuple([key is not None and ref(key) in notes for key in keys])
        if True not in tracked:
            return
        steps, keeps_out, keeps_operand = op.plan(tracked)
        operands: Any = (None,) * len(keys)
        if True in keeps_operand:
            operands = [
                (snapshot(value) if key is BORROWED else value) if keep else None
                for value, key, keep in zip(values, keys, keeps_operand, strict=True)
            ]
        if not op.several_outputs:
            saved = (out._value if keeps_out else None, *params, *operands)
            key = self.adopt(out)
            notes[ref(key, self.drop_note)] = (op, steps, keys, saved, key.id, key.shape, key.dtype)
            return

        saved = (tuple(part._value for part in out) if keeps_out else None, *params, *operands)
        outputs = self.adopt_all(out)
        ids, shapes, dtypes = zip(*((key.id, key.shape, key.dtype) for key in outputs), strict=True)
        note: Any = (op, steps, keys, saved, ids, shapes, dtypes)
        for key in filter(is_inexact, outputs):
            self.file(key, note)
            note = ref(lasting(key)) if type(note) is tuple else note

    def entry_of(self, key: Key | None) -> Entry | None:
        """The entry of the op that made a value."""
        note = self.note_on(key)
        note = self.notes.get(note) if type(note) is ref else note
        return note if type(note) is tuple else None

    def clear(self) -> None:
        # An equal tuple but a new one, so that no old key passes for tracked on the fast path.
        self.alone = (*self.alone,)
        super().clear()

    def entries(self) -> list[Entry]:
        """All the entries, oldest first."""
        # From a copy, since another thread may drop a tensor at any time.
        return list(filter(tuple.__instancecheck__, list(self.notes.values())))

    def take_entries(self) -> list[Entry]:
        """Empty the tape, and return its entries."""
        entries = self.entries()
        self.clear()
        return entries

    def tracked_keys(self) -> list[Key]:
        return [key for reference in list(self.notes) if (key := reference()) is not None]

    def watches_only(self, keys: Iterable[Key | None]) -> bool:
        """Whether these are all the watched values, so that every entry depends on one of them."""
        watched = {key for key in keys if self.note_on(key) is WATCHED}
        return list(self.notes.values()).count(WATCHED) == len(watched)

    def entries_between(self, targets: Iterable[Key], sources: Collection[int]) -> list[Entry]:
        """The entries on some path from a source to a target, oldest first."""
        return leading_from(sources, self.entries_behind(targets))

    def entries_behind(self, targets: Iterable[Key]) -> list[Entry]:
        """The entries that the targets were computed by, oldest first."""
        # An op's id is that of its first output, so ids sort in the order that the ops ran.
        upstream: dict[int, Entry] = {}
        pending: list[Any] = list(targets)
        while pending:
            entry = self.entry_of(pending.pop())
            if entry is not None and (op_id := first_id(entry)) not in upstream:
                upstream[op_id] = entry
                pending += tracked_inputs(entry).values()
        return [upstream[op_id] for op_id in sorted(upstream)]


def leading_from(sources: Collection[int], entries: list[Entry]) -> list[Entry]:
    """Those of the entries that depend on a source, each with only the steps that lead to one."""
    kept = []
    downstream = set(sources)
    for entry in entries:
        keys: Any = entry[2]
        steps = tuple([step for step in entry[1] if keys[step[0]].id in downstream])
        if steps:
            downstream.update(output_ids(entry))
            kept.append(entry if steps == entry[1] else (entry[0], steps, *entry[2:]))
    return kept
