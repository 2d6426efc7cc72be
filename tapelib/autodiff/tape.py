"""The tape: what reverse mode writes down while ops run.

It is two dictionaries. The TensorTape says which op made each tracked tensor, and the OpTape
holds an entry for each of those ops. `tapelib.autodiff.walk` walks the entries.

An entry holds the keys of its inputs and only the ids of its outputs. So it lasts until no tensor
and no later entry needs any of its outputs, and then lets go of its inputs in turn.
"""

import threading
from collections.abc import Collection, Iterable
from typing import Any

from tapelib.core.chain import Chain, Recorder
from tapelib.core.keys import BORROWED, Key, Keys
from tapelib.core.op import Op, Params, Pull, Saved, Values
from tapelib.core.operands import is_inexact
from tapelib.core.snapshots import snapshot
from tapelib.core.tensor import Tensor
from tapelib.core.variable import Variable

# (op, steps, input keys, saved, output id, output shape, output dtype), where the last three are
# tuples if the op has several outputs. A class would take ten times as long to instantiate.
Entry = tuple[Op, tuple[tuple[int, Pull | None], ...], Keys, Saved, Any, Any, Any]

# The TensorTape's mark for a tensor that was watched, not computed.
WATCHED = -1


def output_ids(entry: Entry) -> tuple[int, ...]:
    return entry[4] if entry[0].several_outputs else (entry[4],)


class Tape(Recorder):
    def __init__(self, watch_accessed_variables: bool = False) -> None:
        super().__init__()
        self.tensor_tape: dict[int, int] = {}
        # An op's id is that of its first output, so ids sort in the order that the ops ran.
        self.op_tape: dict[int, Entry] = {}
        self.watched_ids: set[int] = set()
        self.watch_accessed_variables = watch_accessed_variables
        self.variables: dict[int, Variable] = {}
        self._unwanted: list[Entry | None] = []
        self._freeing = threading.Lock()

    def tracks(self, key: Key) -> bool:
        return key.id in self.tensor_tape

    def watch(self, key: Key) -> None:
        if key.id not in self.tensor_tape and is_inexact(key):
            self.enrol(key)
            self.tensor_tape[key.id] = WATCHED
            self.watched_ids.add(key.id)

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
        known = self.tensor_tape
        tracked = tuple([key is not None and key.id in known for key in keys])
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
            self.tensor_tape[key.id] = key.id
            self.op_tape[key.id] = (op, steps, keys, saved, key.id, key.shape, key.dtype)
            return

        saved = (tuple(part._value for part in out) if keeps_out else None, *params, *operands)
        outputs = self.adopt_all(out)
        ids, shapes, dtypes = zip(*((key.id, key.shape, key.dtype) for key in outputs), strict=True)
        for key in filter(is_inexact, outputs):
            self.tensor_tape[key.id] = ids[0]
            self.op_tape[ids[0]] = (op, steps, keys, saved, ids, shapes, dtypes)

    def forget(self, tensor_id: int) -> None:
        op_id = self.tensor_tape.pop(tensor_id, None)
        if op_id is None:
            return
        self.watched_ids.discard(tensor_id)
        # Dropping an entry drops the keys of its inputs, which calls this method again. Only the
        # outermost call drops anything, or a long chain would overflow the stack.
        unwanted = self._unwanted
        unwanted.append(self.op_tape.pop(op_id, None))
        while unwanted and self._freeing.acquire(blocking=False):
            try:
                while unwanted:
                    unwanted.pop()
            finally:
                self._freeing.release()

    def clear(self) -> None:
        # An equal tuple but a new one, so that no old key passes for tracked on the fast path.
        self.alone = (*self.alone,)
        super().clear()
        self.tensor_tape.clear()
        self.op_tape.clear()
        self.watched_ids.clear()

    def entries(self) -> list[Entry]:
        """All the entries, oldest first."""
        return list(self.op_tape.values())

    def take_entries(self, targets: Iterable[int], sources: Collection[int]) -> list[Entry]:
        """Empty the tape, and return the entries that a walk from `targets` to `sources` needs."""
        # Every entry leads to a watched tensor, so the usual request needs no search.
        if self.watched_ids.issubset(sources):
            entries = self.entries()
        else:
            entries = self.entries_between(targets, sources)
        self.clear()
        return entries

    def entries_between(self, targets: Iterable[int], sources: Collection[int]) -> list[Entry]:
        """The entries on some path from a source to a target, oldest first."""
        return leading_from(sources, self.entries_behind(targets))

    def entries_behind(self, targets: Iterable[int]) -> list[Entry]:
        """The entries that the targets were computed by, oldest first."""
        upstream: dict[int, Entry] = {}
        pending = list(targets)
        while pending:
            op_id = self.tensor_tape.get(pending.pop(), WATCHED)
            if op_id != WATCHED and op_id not in upstream:
                entry = upstream[op_id] = self.op_tape[op_id]
                keys: Any = entry[2]
                pending += [keys[position].id for position, _ in entry[1]]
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
