"""A backward pass under a recorder that did not see the function run.

The rules read values that the function computed. A latecomer would take those for constants, and
get only a part of the second derivative. So a tape is first shown the ops that it missed. Where
that cannot be done, the results are marked, and asking for their derivative raises.
"""

import operator
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from tapelib.autodiff.accumulator import Accumulator
from tapelib.autodiff.tape import Entry, Tape, listed, output_ids, output_likes, tracked_inputs
from tapelib.core.absent import Gap, Gaps, followers_of, gaps_of, refuse_gap
from tapelib.core.chain import EMPTY, Recorder, check_confinement, current
from tapelib.core.keys import Key, lineage
from tapelib.core.op import OUT
from tapelib.core.operands import is_inexact, is_opaque
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import wrap
from tapelib.plumbing.contexts import context_variable, run_with

_LATE = (
    "It depends on a backward pass over ops that this recorder did not see, as it was entered or "
    "began to watch after the function had run. Enter it and watch before calling the function, "
    "or use tl.hvp or tl.hessian."
)
# True during the addition that marks a result. Whether there is one may depend on other threads.
MARKING: ContextVar[bool] = context_variable("tapelib.marking", False)


class Backdrop:
    """What a backward pass to these targets means to all who have not followed them in full."""

    def __init__(self, targets: Sequence[Key]) -> None:
        # By the id of a value whose op was shown to a latecomer: the key that it knows it by.
        self._renamed: dict[int, Key] = {}
        self._gaps: list[tuple[Gaps, Gap]] = []
        if check_confinement(targets):
            followers = followers_of(targets)
            self._gaps = [(gaps, gap) for gaps in followers if (gap := gaps.behind(targets))]

    def key(self, key: Any) -> Any:
        """The key that stands for this one in the entries from `catch_up`."""
        return key and self._renamed.get(key.id, key)

    def catch_up(
        self, entries: list[Entry], targets: Sequence[Key], recorders: Sequence[Recorder]
    ) -> list[Entry]:
        """The entries to walk in place of these, oldest first, while `recorders` record."""
        for recorder in recorders:
            if not isinstance(recorder, (Tape, Accumulator)):
                continue
            missed, origins = _missed_by(recorder, entries, targets)
            if not any(_reads(entry, missed) for entry in entries):
                continue
            others = [other for other in recorders if other is not recorder]
            if isinstance(recorder, Tape) and _can_be_shown(recorder, others, entries, missed):
                return [self._shown(recorder, entry, missed) for entry in entries]
            gap = Gap(frozenset(origins), _LATE)
            if recorder.thread is None:
                refuse_gap(gap)
            self._gaps.append((gaps_of(recorder), gap))
        return entries

    def _shown(self, tape: Tape, entry: Entry, missed: set[int]) -> Entry:
        """Record the op under new keys, so that the function's own tensors stay constants."""
        op, steps, keys, saved, _, shapes, dtypes = entry
        keys, ids = tuple(map(self.key, keys)), output_ids(entry)
        if missed.isdisjoint(ids):
            return (op, steps, keys, *entry[3:])
        # Where no rule reads an output, its shape and dtype will do.
        results = output_likes(entry) if saved[OUT] is None else listed(op, saved[OUT])
        outs = tuple(map(wrap, results))
        params, values = saved[1 : 1 + op.param_count], saved[1 + op.param_count :]
        tape.record(EMPTY, op, keys, values, params, outs if op.several_outputs else outs[0])
        new: Any = [out._key for out in outs]
        self._renamed.update(zip(ids, new, strict=True))
        out_id = tuple(key.id for key in new) if op.several_outputs else new[0].id
        return (op, steps, keys, saved, out_id, shapes, dtypes)

    def marked(self, result: Any) -> Any:
        """A result of the pass, whose history has all the gaps that the pass had."""
        if result is None or not self._gaps:
            return result
        # One example of a batch has no key that would last, but passes on what is added to it.
        bearer = wrap(-result.dtype.type(0)) if is_opaque(result) else result
        for gaps, gap in self._gaps:
            gaps.mark(ensure_key(bearer), gap)
        return result if bearer is result else run_with(MARKING, True, operator.add, result, bearer)


def _tracks(recorder: Recorder, key: Key | None) -> bool:
    return any(map(recorder.tracks, lineage(key)))


def _keys_in(entries: list[Entry], more: Iterable[Key] = ()) -> dict[int, Key]:
    keys = [*[key for entry in entries for key in entry[2]], *more]
    return {key.id: key for key in keys if key is not None}


def _missed_by(
    recorder: Recorder, entries: list[Entry], targets: Sequence[Key]
) -> tuple[set[int], set[Key]]:
    """The ids of the values whose dependence on others it has missed, and those others."""
    keys = _keys_in(entries, targets)
    known = {key.id for key in keys.values() if _tracks(recorder, key)}
    seen_made = known
    if isinstance(recorder, Accumulator):
        # It has no tangent for a result such as that of `floor`, but has seen the op.
        me = recorder.alone[0]
        seen_made = {i for i, key in keys.items() if any(me in k.watchers for k in lineage(key))}
    missed: set[int] = set()
    origins: set[Key] = set()
    for entry in entries if known else ():
        inputs = [key for key in entry[2] if key is not None and is_inexact(key)]
        if seen_made.isdisjoint(output_ids(entry)):
            seen = [key for key in inputs if key.id in known]
            if seen or any(key.id in missed for key in inputs):
                missed.update(output_ids(entry))
                origins.update(known_as for key in seen for known_as in lineage(key))
    return missed, origins


def _reads(entry: Entry, missed: set[int]) -> bool:
    """Whether the entry's rules may read one of these values."""
    op, _, keys, saved = entry[:4]
    if not missed.isdisjoint(output_ids(entry)) and (op.custom or saved[OUT] is not None):
        return True
    kept = zip(keys, saved[1 + op.param_count :], strict=False)
    return any(value is not None and key and key.id in missed for key, value in kept)


def _can_be_shown(
    tape: Tape, others: Sequence[Recorder], entries: list[Entry], missed: set[int]
) -> bool:
    """Whether nobody else cares for the keys, and the entries have kept all that `tape` needs."""
    keys = _keys_in(entries).values()
    if current().interceptors() != tape.within or any(hasattr(key, "place") for key in keys):
        return False
    if any(_tracks(other, key) for other in others for key in keys):
        return False
    for entry in entries:
        inputs = enumerate(entry[2])
        wanted = {i for i, key in inputs if key and (key.id in missed or tape.tracks(key))}
        # The rule of a custom op may hold values under their old keys.
        if not missed.isdisjoint(output_ids(entry)) and (
            entry[0].custom or not wanted.issubset(tracked_inputs(entry))
        ):
            return False
    return True
