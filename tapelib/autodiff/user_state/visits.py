"""Taking places into the past and back, whatever is raised on the way and whoever else is there."""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from tapelib.following.state.places import SavedPlace

Result = TypeVar("Result")

# For each place that is being visited, the thread that will bring back its present, and its record.
_holders: dict[Any, tuple[int, SavedPlace]] = {}


class Visit:
    """It leaves alone what another thread has in the past, which it would take for the present.

    `may_write` tells where a change is the visitor's own, to be undone, and not another thread's.
    """

    def __init__(
        self, places: Sequence[SavedPlace], may_write: Callable[[SavedPlace], bool]
    ) -> None:
        self._wanted, self._may_write = places, may_write
        self._claims = [p.address for p in places if not visited(p.address)]
        self.places: list[SavedPlace] = []
        # For each place that is not as in the present, the function that makes it so.
        self._returns: dict[SavedPlace, Callable[[], None]] = {}

    def run(self, function: Callable[[], Result]) -> Result:
        # Unlike a `with` block, this leaves no moment at which Ctrl-C would skip the way back.
        try:
            self.enter()
            result = function()
            self.settle()
            self.leave()
        except BaseException:
            self.leave()
            raise
        return result

    def enter(self) -> None:
        thread = threading.get_ident()
        held = [p for p in self._wanted if _holders.setdefault(p.address, (thread, p))[0] == thread]
        self._returns = {p: p.keep_present() for p in held if not p.is_unchanged()}
        self.places = held
        for place in self._returns:
            place.put_back()

    def settle(self) -> None:
        """Keep what other threads have set in the meantime."""
        self._returns = {
            p: bring for p, bring in self._returns.items() if self._may_write(p) or p.is_unchanged()
        }
        self.places = [p for p in self.places if p in self._returns or self._may_write(p)]

    def leave(self) -> None:
        self._bring_present(self.places)
        self.places = []
        for address in filter(visited, self._claims):
            del _holders[address]

    def _bring_present(self, places: list[SavedPlace]) -> None:
        for place in places:
            if place not in self._returns and self._may_write(place) and not place.is_unchanged():
                place.put_back()
        for place in places:
            if place in self._returns:
                self._returns[place]()

    def in_present(self, addresses: Collection[Any], function: Callable[[], Result]) -> Result:
        """Call `function` with some of the places in the present, where its changes will stay."""
        places = [place for place in self.places if place.address in addresses]
        resumes = [place.keep_present() for place in places]
        self._bring_present(places)
        try:
            return function()
        finally:
            self._returns.update({place: place.keep_present() for place in places})
            for resume in resumes:
                resume()


def visited(address: Any) -> SavedPlace | None:
    """The record to which this thread has taken a place back."""
    thread, place = _holders.get(address, (None, None))
    return place if thread == threading.get_ident() else None
