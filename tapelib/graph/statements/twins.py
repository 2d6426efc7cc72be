"""Finding the twins that a statement leaves. `following.twins` says what those are."""

import collections
import sys
import traceback
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tapelib.core.chain import current
from tapelib.following.reachable import reachable
from tapelib.following.twins import Twin, twins_so_far
from tapelib.graph.statements.identities import checker
from tapelib.graph.statements.passes import Pass
from tapelib.graph.statements.values import Held, containers
from tapelib.plumbing import frames

# The address of a slot, and the number of a container among those in it.
Position = tuple[Any, int]
# What each slot holds on one path, by its address.
Path = Mapping[Any, Held | None]


def positions(path: Path, ids: Collection[int]) -> set[Position]:
    """Where the containers with these ids are, on one path."""
    held = [(address, each.containers) for address, each in path.items() if each]
    return {(address, n) for address, found in held for n, key in enumerate(found) if key in ids}


def repeated(held: Iterable[Held | None]) -> set[int]:
    counts = collections.Counter(key for each in held if each for key in each.containers)
    return {key for key, count in counts.items() if count > 1}


def containers_at(wanted: Collection[Position], values: Mapping[Any, Any]) -> list[Any]:
    found = [(address, containers(value)) for address, value in values.items() if wanted]
    return [x for address, own in found for n, x in enumerate(own) if (address, n) in wanted]


def still_in_reach(candidates: Iterable[Any]) -> dict[int, Any]:
    """Those that the running code or its caller has some way to, by their ids."""
    if not (wanted := {id(x): x for x in candidates}):
        return {}
    roots: list[Any] = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frames.is_followed(frame.f_code):
            roots += [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    known = {*map(id, reachable(*roots)), *twins_so_far()}
    # The caller of a traced function has its arguments.
    if (journal := current().journal) is not None and (root := journal.root()).serves_whole_trace():
        known.update(root.stand_ins, root.outside)
    return {key: x for key, x in wanted.items() if key in known}


def forbid_changes(found: Iterable[Any], where: str) -> None:
    """From now until the end of the block, trace or batch that is running."""
    for container in found:
        owner = checker()
        if id(container) not in owner.twins:
            twin = owner.twins[id(container)] = Twin(container, where)
            owner.checks.append(twin.check)


def at_end(run: Pass, path: Path, logged: Iterable[Held | None] = ()) -> set[int]:
    """The ids of the twins that a pass leaves in the slots, and among what it has appended."""
    return run.twin_ids | repeated([*path.values(), *logged])


class OfLoop:
    """What the passes over a loop's body have shown of the twins that its rounds pass on."""

    def __init__(self, where: str) -> None:
        self._where = where
        # Where a later round may find twins, and what from outside those may be.
        self._later: set[Position] = set()
        self._older: dict[int, Any] = {}
        # The first round's containers that others can reach too, and where it finds twins.
        self._shared: dict[int, Any] = {}
        self._first: set[Position] = set()

    def begin(self, before: Iterable[Any], start: Path, values: Mapping[Any, Any]) -> None:
        """For a round with `values` in the slots, where the first has the containers `before`."""
        self._shared = still_in_reach(before)
        self._first = positions(start, self._shared.keys() | repeated(start.values()))
        found = containers_at(self._later | self._first, values)
        forbid_changes([*found, *(self._older | self._shared).values()], self._where)

    def learn(self, run: Pass, end: Path) -> bool:
        """Whether the pass has left any that it did not begin with."""
        known = len(self._later) + len(self._older)
        self._later |= positions(end, at_end(run, end, _logged(run)))
        self._older |= {id(x): x for x in run.older_twins if self._later}
        return len(self._later) + len(self._older) > known

    def guard(
        self, run: Pass, end: Path, values: Mapping[Any, Any], added: list[Any], may_skip: bool
    ) -> None:
        """After the loop, which has left `values` in the slots and `added` in the lists."""
        ids = at_end(run, end, logged := _logged(run))
        found = containers_at(positions(end, ids) | (self._first if may_skip else set()), values)
        if positions(dict(enumerate(logged)), ids):
            found += containers(tuple(added))
        if found:
            forbid_changes([*found, *run.older_twins, *self._shared.values()], self._where)


def _logged(run: Pass) -> list[Held | None]:
    return [item for _, items in run.appended for item in items]
