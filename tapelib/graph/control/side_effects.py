"""Refusing the side effects of a body that does not run once for each time it should."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tapelib.core.chain import Handler, current
from tapelib.core.operands import SCALARS
from tapelib.errors import StateError
from tapelib.following.state.contents import Elements, Parts
from tapelib.following.state.journal import Journal
from tapelib.following.state.places import UNBOUND, SavedPlace
from tapelib.graph.composites.composite import calls_back
from tapelib.graph.tracing.tracer import Tracer

_ADVICE = "Pass it as an operand or in the state, and return it."
_ONCE = "It is traced once, whether it would run many times or never."


@contextlib.contextmanager
def traced_once(body: Any, tracer: Tracer) -> Iterator[None]:
    """For the trace of a body. The tracer itself sees the writes to tensors."""
    tracer.journal = journal = Journal(tracer.journal)
    journal.mark(body)
    yield
    if _undo_writes(journal):
        raise StateError(
            "A body of cond, scan or while_loop wrote to a plain array that it closes over. "
            f"{_ONCE} {_ADVICE}"
        )
    # A primitive is called in each step, and may draw what it likes.
    if not calls_back(tracer.body(())):
        journal.check_generators()
    if journal.consumed:
        raise StateError(
            f"A body of cond, scan or while_loop {journal.consumed}. {_ONCE} Take the values "
            "beforehand, and pass them in xs or index them."
        )
    if tracer.looping and any(map(_is_advanced, journal.reads.values())):
        raise StateError(
            "The body of a scan or while_loop changed a variable, an attribute or an item that it "
            f"reads. {_ONCE} {_ADVICE}"
        )
    journal.disown(blind_writes=not tracer.looping)


def _is_advanced(place: SavedPlace) -> bool:
    """Whether the next step would find something else there. A cache that was filled is no such."""
    if place.is_unchanged():
        return False
    if type(place) is Parts:
        return not (isinstance(place.owner, dict) and len(place.read()) > len(place.value))
    was_empty = place.value is None or place.value is UNBOUND
    return not was_empty or (type(place.read()) in SCALARS and place.value is None)


def _undo_writes(journal: Journal) -> bool:
    """Whether there were any, to arrays."""
    records = [place for place in journal.reads.values() if type(place) is Elements]
    changed = [array for array in records if not array.is_unchanged()]
    for array in changed:
        if array.owner.flags.writeable:
            array.put_back()
    return bool(changed)


class _Watching(Handler):
    def __init__(self, journal: Journal) -> None:
        self.journal = journal


def run_for_all_examples(work: Any, *bodies: Any) -> Any:
    """`work()`, which runs bodies whose predicate is batched."""
    parent = current().journal
    journal = Journal(parent)
    journal.on_draw = parent.draw if parent else lambda generator, make: make()
    journal.mark(*bodies)
    result = current().extended([_Watching(journal)]).run(work)
    if journal.has_written_tensors() | _undo_writes(journal):
        raise StateError(
            "A body of cond or while_loop whose predicate vmap has batched wrote to an array that "
            "it closes over. It runs for all the examples, whether they take that path or not. "
            + _ADVICE
        )
    return result
