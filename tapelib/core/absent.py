"""Ops on the values of a tape or an accumulator that was entered in another thread or task.

Such an op must not pass for a constant. If its own thread differentiates nothing, the absent
recorders join its chain and record it. Otherwise, or if they are not recording at that moment,
the result is only marked as missed, and asking for its derivative raises. So threads can share
variables and look at each other's tensors freely, until a result would really be wrong.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn, TypeVar

from tapelib.core.chain import EMPTY, OPEN, RUNNING, Chain, Recorder, current
from tapelib.core.keys import Key, Keys, lineage
from tapelib.core.op import Op, Params, Values
from tapelib.errors import StateError
from tapelib.plumbing.contexts import run_with

Result = TypeVar("Result")

_ELSEWHERE = (
    "It depends on a result of another thread or task, which was differentiating on its own, or "
    "ran while this recorder was paused or after its block. Compute that result in this thread, "
    "or wait for it inside the block. If it is meant as a constant, use tl.stop_gradient on it."
)


class Gap(NamedTuple):
    """What a recorder has missed of a value's history."""

    # The values that it tracks, and from which this one was computed out of its sight.
    origins: frozenset[Key]
    reason: str


class Gaps(Recorder):
    """Follows the values whose history its owner has missed a part of, in any thread."""

    def __init__(self, owner: Recorder) -> None:
        super().__init__()
        self.owner = owner.alone[0]
        self.entry_number, self.within = owner.entry_number, owner.within
        self.recording = self.confined = True

    def tracks(self, key: Key) -> bool:
        """Nothing, so that nothing is refused for its sake."""
        return False

    def check_use(self) -> bool:
        owner = self.owner()
        return owner is not None and (owner.recording or owner.is_away())

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        if (gap := self.behind(keys)) is not None:
            self.file_outputs(op, out, gap)

    def behind(self, keys: Keys) -> Gap | None:
        """The gap of what is computed from these values, here and now."""
        owner, found = self.owner(), None
        is_away = owner is not None and owner.is_away()
        for key in _all_names(keys):
            found = _merged(found, self.note_on(key))
            if is_away and owner is not None and owner.tracks(key):
                found = _merged(found, Gap(frozenset([key]), _ELSEWHERE))
        return found

    def mark(self, key: Key, gap: Gap) -> None:
        self.enrol(key)
        self.file(key, _merged(self.note_on(key), gap))


def _all_names(keys: Iterable[Key | None]) -> list[Key]:
    return [known_as for key in keys for known_as in lineage(key)]


def _merged(one: Gap | None, other: Gap | None) -> Gap | None:
    if one is None or other is None:
        return one or other
    return one if other.origins <= one.origins else Gap(one.origins | other.origins, one.reason)


def gaps_of(recorder: Recorder) -> Gaps:
    # With `setdefault`, two threads that come at once get the same.
    return recorder.gaps or vars(recorder).setdefault("gaps", Gaps(recorder))


def followers_of(keys: Iterable[Key | None]) -> set[Gaps]:
    """Those who have to mark what is computed from these values in this context."""
    found = set()
    for key in _all_names(keys):
        for recorder in filter(None, map(weakref.ref.__call__, key.watchers)):
            if isinstance(recorder, Gaps):
                if recorder.check_use():
                    found.add(recorder)
            elif recorder.thread is not None and recorder.is_away() and recorder.tracks(key):
                found.add(gaps_of(recorder))
    return found


def guests_for(chain: Chain) -> list[Recorder]:
    """The recorders of other threads that may record the ops of this chain, outermost first."""
    is_differentiating = RUNNING.get() or any(isinstance(h, Recorder) for h in chain.handlers)
    if is_differentiating or chain.tracer is not None:
        return []
    recorders = filter(None, map(weakref.ref.__call__, OPEN.copy()))
    return [recorder for recorder in recorders if recorder.recording and not recorder.within]


def joined(chain: Chain, keys: Keys) -> Chain | None:
    """`chain` with those whom ops on these values concern, or None if it has them all."""
    followers = followers_of(keys).difference(chain.handlers)
    if not followers:
        return None
    guests = guests_for(chain)
    # Forced, since their own threads may pause them at any moment.
    start = Chain(forced=True) if guests or chain.forced else EMPTY
    # A follower sees values as its owner does: whole batches, unless that is inside a vmap too.
    outside = [gaps for gaps in followers if not gaps.within]
    return start.extended([*outside, *guests, *chain.handlers, *followers.difference(outside)])


def with_guests(keys: Iterable[Key | None]) -> Chain | None:
    """The current chain with the guests, if one of them tracks one of these values."""
    chain, names = current(), _all_names(keys)
    is_tracked = any(guest.tracks(key) for guest in guests_for(chain) for key in names)
    return joined(chain, names) if is_tracked else None


def run_joined(wider: Chain, function: Callable[..., Result], *args: Any) -> Result:
    """Call `function` under a chain from `joined`, whose guests are meanwhile not away."""
    running = RUNNING.get() or tuple(r for r in wider.active_recorders() if r.thread is not None)
    return run_with(RUNNING, running, wider.run, function, *args)


def refuse_gap(gap: Gap) -> NoReturn:
    raise StateError(f"This derivative would be incomplete. {gap.reason}")


def gaps_in(recorder: Recorder, keys: Keys) -> list[Gap]:
    """What the recorder has missed of these values' histories."""
    return list(filter(None, map(recorder.gaps.note_on, keys))) if recorder.gaps else []
