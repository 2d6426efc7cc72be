"""Putting the results of a statement's node where its blocks would have left them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from tapelib.core.chain import current
from tapelib.core.opaque import HiddenValueError, NeedsPython
from tapelib.core.tensor import Tensor
from tapelib.following.control.facts import RESULT
from tapelib.following.drivers.scope import Scope
from tapelib.following.state.places import UNBOUND, ClosureCell, SavedPlace
from tapelib.following.unsure import Lost, Maybe, as_chosen, is_chosen
from tapelib.graph.statements.identities import Home, Identity, meet, settle
from tapelib.graph.statements.values import Form, Held, NoGraph, held
from tapelib.plumbing import nest


def refuse(what: str, scope: Scope, reason: NoGraph) -> NoReturn:
    raise HiddenValueError(
        f"{what} on a traced or batched value {reason}, which no graph can hold.\n  {scope.where}"
    ) from None


class Slot:
    """A place that a statement may change, with what it holds on each path."""

    def __init__(self, place: SavedPlace, name: str | None, paths: list[Held | None]) -> None:
        self.place, self.name, self.paths = place, name, paths
        if (journal := current().journal) is not None:
            # On a path that leaves it alone, the graph has what it holds now.
            journal.read(place.now())
            journal.look_into_nest(place.value)

    def form(self, scope: Scope, needed: frozenset[str], varies: bool = False) -> Form:
        """A variable that is not `needed` is only lost if it has no form."""
        name = self.name
        shown = "its result" if name == RESULT else f"`{name or self.place.name}`"
        paths = [
            None if name == RESULT and path and not path.template else path for path in self.paths
        ]
        try:
            form = Form(shown, paths, varies)
            if form.is_unsure and type(self.place) is not ClosureCell:
                raise NoGraph(f"gives {shown} a value only on some paths")
        except NoGraph as reason:
            if name is None or name in needed:
                raise
            return Form(shown, [lost(scope, str(reason))])
        return form


def lost(scope: Scope, reason: str) -> Held:
    return held(Lost(f"The statement at {scope.where} {reason}, so this has no value in a graph."))


def lose(scope: Scope, names: Sequence[str]) -> None:
    """Nobody will read these variables, unless behind the code's back."""
    for name in names:
        ClosureCell(scope.cells[name]).write(lost(scope, "is traced").leaves[0].value)


class Aliases:
    """For the arrays in some slots: which of them may be the same, and which from outside."""

    def __init__(self) -> None:
        self.pairs: dict[tuple[Any, Any], bool] = {}
        self.homes: dict[Any, dict[tuple[int, bool], Home]] = {}

    def add(self, identities: dict[Any, Identity | None]) -> bool:
        """Those on one path, of which the ones made on it have died. True if anything is new."""
        before = dict(self.pairs), {key: set(homes) for key, homes in self.homes.items()}
        known = {key: identity for key, identity in identities.items() if identity}
        for key, identity in known.items():
            for home in identity.homes:
                if home.reference() is not None:
                    self.homes.setdefault(key, {})[id(home.present()), home.is_exact] = home
        for (a, first), (b, second) in itertools.combinations(known.items(), 2):
            if (is_exact := first.meeting(second)) is not None:
                self.pairs[a, b] = is_exact and self.pairs.get((a, b), True)
        return before != (self.pairs, {key: set(homes) for key, homes in self.homes.items()})

    def apply(self, arrays: dict[Any, tuple[Tensor, Tensor]]) -> None:
        for key, (array, tag) in arrays.items():
            settle(array, tag, self.homes.get(key, {}).values())
        for (a, b), is_exact in self.pairs.items():
            if a in arrays and b in arrays:
                meet(arrays[a][0], arrays[b][0], is_exact)


def identities_in(
    forms: dict[Any, Form], path: dict[Any, Held | None]
) -> dict[Any, Identity | None]:
    return {
        (address, number): identity
        for address, form in forms.items()
        for number, identity in enumerate(form.identities(path.get(address)))
    }


def built(forms: dict[Any, Form], parts: Iterator[Tensor], aliases: Aliases) -> dict[Any, Any]:
    values, arrays = {}, dict[Any, tuple[Tensor, Tensor]]()
    for address, form in forms.items():
        values[address], own = form.built(parts)
        arrays |= {(address, number): pair for number, pair in enumerate(own)}
    aliases.apply(arrays)
    return values


def note_types(joined: Any, paths: Sequence[Held | None]) -> None:
    """Tell the leaves that stand for those of these paths which types the plain call may have."""
    leaves = nest.leaves(joined.value if type(joined) is Maybe else joined)
    columns = [path.leaves for path in paths if path and path.template]
    for leaf, *sources in zip(leaves, *columns, strict=False):
        if is_chosen(leaf) or len({x.value.dtype for x in sources if x.identity}) > 1:
            as_chosen(leaf, [source.value for source in sources])


def store(slot: Slot, value: Any) -> None:
    if slot.name is None and (journal := current().journal) is not None:
        journal.write(slot.place.now())
    if value is not UNBOUND or slot.place.read() is not UNBOUND:
        slot.place.write(value)


def spoil(log: Any, scope: Scope) -> None:
    """For a list whose length has come to depend on the data."""
    reason = f"The statement at {scope.where} appends to a list as often as the data decide."
    journal = current().journal
    if journal is None or journal.root().is_outside(log):
        raise NeedsPython(f"{reason} No graph can do that.")
    journal.spoil(
        log, f"{reason} No graph can use that list. Write into an array that is long enough."
    )
