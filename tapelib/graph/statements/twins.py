"""Lists, dicts and dataclasses that are the same on some paths and not on others.

A statement leaves a new container in each place that it sets. That is as good as the one which the
plain call has there, unless another name leads to the old one and either of them is changed. Those
are *twins*. They may be read, and a change is refused once it shows.
"""

import collections
import sys
import traceback
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tapelib.core.chain import current
from tapelib.core.opaque import NeedsPython
from tapelib.following.reachable import reachable
from tapelib.following.state.contents import is_same
from tapelib.following.state.journal import Journal
from tapelib.graph.statements.identities import checker
from tapelib.graph.statements.values import Held, containers
from tapelib.plumbing import frames, nest

# The address of a slot, and the number of a container among those in it.
Position = tuple[Any, int]


def twins_so_far() -> dict[int, Any]:
    return {key: twin for each in current().interceptors() for key, twin in each.twins.items()}


def positions(path: Mapping[Any, Held | None], ids: Collection[int]) -> set[Position]:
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
    # The caller of a traced function has its arguments. A block's journal is of another class.
    if (journal := current().journal) is not None and type(root := journal.root()) is Journal:
        known.update(root.stand_ins, root.outside)
    return {key: x for key, x in wanted.items() if key in known}


class Twin:
    def __init__(self, container: Any, where: str) -> None:
        self.container, self._where = container, where
        self._before = self._items()

    def _items(self) -> tuple[Any, ...]:
        return tuple(nest.named_children(self.container).items())

    def check(self) -> None:
        if not is_same(self._items(), self._before):
            raise NeedsPython(
                "A traced or batched statement leaves a list or a dict that may have another name "
                f"too, and the function goes on to change it. Copy it first.\n  {self._where}"
            )


def forbid_changes(found: Iterable[Any], where: str) -> None:
    """From now until the end of the block, trace or batch that is running."""
    for container in found:
        owner = checker()
        if id(container) not in owner.twins:
            twin = owner.twins[id(container)] = Twin(container, where)
            owner.checks.append(twin.check)
