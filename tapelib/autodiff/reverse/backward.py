"""The backward pass: choosing how to walk a tape's entries."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np

from tapelib.autodiff.batching.batcher import Batcher
from tapelib.autodiff.limits.doubts import points_in
from tapelib.autodiff.limits.enclosure import is_differentiated
from tapelib.autodiff.limits.entries import Gradients, Seeds
from tapelib.autodiff.reverse.fast_walk import FastWalk
from tapelib.autodiff.tape import Entry
from tapelib.autodiff.user_state.body_scope import refuse_captured
from tapelib.autodiff.walk import Walk, unkeyed
from tapelib.core.chain import Chain, current
from tapelib.core.devices import IN_USE, devices
from tapelib.core.keys import Key, Keys
from tapelib.core.op import Array, Op, Saved
from tapelib.core.opaque import Opaque, contents
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import NumericsError
from tapelib.ops.declaring.zero_wins import IN_HASTE, again_on_nan
from tapelib.ops.elementwise.singularities import detached, is_traced, may_hold
from tapelib.plumbing import forking
from tapelib.plumbing.contexts import QUIET, run_with

_OP = itemgetter(0)
_QUIETLY_IN_HASTE = QUIET.copy()
_QUIETLY_IN_HASTE.run(IN_HASTE.set, True)


def backward(
    entries: list[Entry],
    seeds: Sequence[tuple[Key, Tensor]],
    sources: Sequence[Key | None],
    default_zeros: bool = True,
) -> list[Tensor | None]:
    """Each source's cotangent, or None if nothing reaches it. `entries` may be used up."""
    chain = current()
    if chain.handlers:
        for _, seed in seeds:
            refuse_captured(seed)
    # A long tape has few distinct ops.
    ops = {op for op in set(map(_OP, entries)) if op.custom or op.singularity}
    notable = list(compress(entries, map(ops.__contains__, map(_OP, entries)))) if ops else []
    # None stands for the user's rules, and a monitor for the ops that were recorded under it.
    unusual = notable and {entry[0].monitor for entry in notable if entry[0].custom}
    monitor = chain.monitor or (next(filter(None, unusual), None) if unusual else None)
    placed = devices().met_by(entries, seeds, sources) if IN_USE else ()
    walks = _Walks(sources, default_zeros, placed)
    if notable and (results := walks.with_limits(entries, notable, seeds, monitor)) is not None:
        return results
    # A pass in haste may be followed by another, which nobody must notice.
    if placed or monitor or unusual or (chain.observed() and not _lone_batcher(chain)):
        return walks.walk(entries, seeds, monitor)
    return again_on_nan(walks.in_haste, walks.walk, _elements, entries, seeds)


class _Walks:
    """The ways of getting to these sources."""

    def __init__(self, sources: Keys, default_zeros: bool, placed: Collection[Any]) -> None:
        self.sources, self.default_zeros, self.placed = sources, default_zeros, placed

    def walk(self, entries: list[Entry], seeds: Seeds, monitor: Any = None) -> Gradients:
        if not self.placed:
            return self._here(entries, monitor, seeds)
        here = partial(self._here, entries, monitor)
        return devices().walking(self.placed, seeds, self.sources, here)

    def _here(self, entries: list[Entry], monitor: Any, seeds: Seeds) -> Gradients:
        if monitor:
            return monitor.backward(entries, seeds, self.sources, self.default_zeros)
        chain = current()
        observed = chain.observed()
        kind = FastWalk if not observed else _UnrecordedWalk if _lone_batcher(chain) else Walk
        return kind(self.sources, self.default_zeros, observed).gradients(entries, seeds)

    def in_haste(self, entries: list[Entry], seeds: Seeds) -> Gradients:
        if current().handlers:
            return run_with(IN_HASTE, True, self.walk, entries.copy(), seeds)
        walk = FastWalk(self.sources, self.default_zeros)
        return _QUIETLY_IN_HASTE.copy().run(walk.from_seeds, entries.copy(), seeds)

    def with_limits(
        self, entries: list[Entry], notable: list[Entry], seeds: Seeds, monitor: Any
    ) -> Gradients | None:
        """None if no op is at a singular point."""
        again = is_differentiated()

        def limits(entries: list[Entry], notable: list[Entry]) -> Gradients | None:
            if not (points := points_in(notable, again)):
                return None
            with forking.importing():  # Few programs ever get here.
                from tapelib.autodiff.limits.reverse import through_points
            return through_points(entries, seeds, self.sources, points, again, self.walk)

        run = (
            partial(_unmonitored, limits, entries) if monitor else partial(limits, entries, notable)
        )
        results = devices().following(run) if self.placed else run()
        if monitor and results is not None:
            if _may_have(results, lambda g: ~np.isfinite(g)):
                # The ordinary walk may be able to name the op.
                self.walk(entries, seeds, monitor)
            if _may_have(results, np.isnan):
                raise NumericsError(
                    "The gradient is NaN: an infinite slope, such as that of cbrt or log at 0, has "
                    "met a slope of zero, and their limit is out of reach. Cancel them by hand."
                )
        return results


class _UnrecordedWalk(Walk):
    """Under a batcher alone nobody needs keys, and a slope that the examples share can be raw."""

    def _as_tensors(self, op: Op, keys: Keys, saved: Saved, ids: tuple[int, ...]) -> Saved:
        if not op.plain:
            return unkeyed(op, saved)
        return tuple([wrap(x) if isinstance(x, Opaque) else x for x in saved])


def _elements(gradients: Gradients) -> list[Array]:
    return [contents(g._value) for g in gradients if g is not None]


def _unmonitored(with_limits: Callable[..., Any], entries: list[Entry]) -> Gradients | None:
    """A monitor would take the NaNs that are on their way to a limit for flaws."""
    plain: Any = [(getattr(entry[0], "original", entry[0]), *entry[1:]) for entry in entries]
    chain = current()
    return (chain.without(chain.monitor) if chain.monitor else chain).run(with_limits, plain, plain)


def _may_have(gradients: Gradients, flaw: Callable[[Any], Any]) -> bool:
    return any(may_hold(flaw(detached(g))) for g in gradients if not (g is None or is_traced(g)))


def _lone_batcher(chain: Chain) -> bool:
    outside = chain.beyond
    is_alone = outside is not None and not (outside.interceptor or chain.active_recorders())
    return is_alone and type(chain.interceptor) is Batcher
