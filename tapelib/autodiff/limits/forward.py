"""Limits in forward mode.

With a singular op's output moved by ε times an *offset*, its tangent is `pole / ε + limit`. From
there on the accumulator carries those three along, as a `Jet`. Multiplied by ε, the tangent is
`pole + ε * limit`: an array with a tangent of its own. So a second accumulator, around the op's
forward rule, does all the work. Wherever the pole has cancelled, the limit is the answer.

If there is no limit to be had, the tangent is *lost*: it is infinite or NaN, and stays so through
every slope that is zero by chance. In a graph, which cannot look at values, all of them are lost.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tapelib.autodiff.accumulator import Accumulator
from tapelib.autodiff.limits.enclosure import ENCLOSURE, Enclosure, Hidden, is_differentiated
from tapelib.autodiff.limits.entries import added, rate_of, with_unknown_slopes
from tapelib.autodiff.limits.structure import lost_through
from tapelib.autodiff.tape import listed
from tapelib.core.chain import current
from tapelib.core.keys import Key, Keys, lasting
from tapelib.core.op import Array, Op, Saved
from tapelib.core.opaque import contents
from tapelib.core.operands import as_tensor
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.zero_wins import over
from tapelib.ops.elementwise import singularities
from tapelib.ops.elementwise.doubt import beyond_doubt, doubt
from tapelib.ops.elementwise.logic import where
from tapelib.ops.elementwise.singularities import Arrays, Pole, Removable, detached, may_hold
from tapelib.ops.linalg.spectra import rounding
from tapelib.plumbing.weak import WeakKeys

_TINY = sys.float_info.min


class Jet(NamedTuple):
    offset: Array | None = None
    pole: Array | None = None
    limit: Array | None = None


class Trouble(NamedTuple):
    """What is known of a value that comes from a singular point."""

    # One jet, or that and two more with other offsets, whose limits have to agree.
    jets: Sequence[Jet] = ()
    is_lost: bool = False
    # If a pole may leave rounding errors behind: its size where it arose.
    pole_size: float = 0.0


class LimitAccumulator(Accumulator):
    def __init__(self) -> None:
        super().__init__()
        self.troubles: WeakKeys[Key, Trouble] | None = None
        self._sources: list[weakref.ref[Key]] = []
        self._ops_advanced = 0

    def trouble(self, key: Key | None) -> Trouble | None:
        return None if self.troubles is None or key is None else self.troubles.get(key)

    def _note(self, key: Key, trouble: Trouble) -> None:
        if self.troubles is None:
            self.troubles = WeakKeys()
        self.troubles[lasting(key)] = trouble
        # An equal tuple that is not the same one keeps the value off the fast paths.
        key.watchers = (*key.watchers,)

    def watch(self, key: Key, tangent: Tensor) -> None:
        super().watch(key, tangent)
        self._sources.append(weakref.ref(key))
        may_be_lost = (enclosure := ENCLOSURE.get()) and enclosure.seeds_may_be_lost
        if may_be_lost and self.tracks(key) and may_hold(_is_lost(tangent)):
            self._note(key, Trouble(is_lost=True))

    def final_tangent(self, key: Key | None) -> Tensor | None:
        """The tangent as the user gets it."""
        tangent = self.tangent(key)
        is_marked = self.trouble(key) and singularities.is_traced(tangent) and not ENCLOSURE.get()
        return beyond_doubt(tangent) if is_marked else tangent

    def tangent_at_end(self, key: Key | None) -> Tensor | None:
        """The tangent that leaves an enclosure. The limit that is pending cannot go with it."""
        tangent, trouble = self.tangent(key), self.trouble(key)
        offset, pole, _ = trouble.jets[0] if trouble and trouble.jets else Jet()
        if trouble and offset is not None and trouble.pole_size:
            tangent = where(offset != 0, doubt(tangent), tangent)
            if is_differentiated():
                sources = [source() for source in self._sources]
                tangent = with_unknown_slopes(tangent, offset != 0, sources)
        return tangent if pole is None else tangent + singularities.unknown_slope(pole)

    def change_jets(self, change: Callable[[Array], Array]) -> None:
        for key, trouble in self.troubles.items() if self.troubles else ():
            jets = [Jet(*[x if x is None else change(x) for x in jet]) for jet in trouble.jets]
            self._note(key, trouble._replace(jets=jets))

    def tangents_of(
        self, op: Op, keys: Keys, tangents: Arrays, saved: Saved, outs: list[Key]
    ) -> Arrays:
        if self.troubles is None and op.singularity is None:
            return super().tangents_of(op, keys, tangents, saved, outs)
        troubles = [self.trouble(key) or Trouble() for key in keys]
        has_jets = any(trouble.jets for trouble in troubles)
        point, tracked = None, [tangent is not None for tangent in tangents]
        if op.singularity is not None and (op.is_steep or has_jets or is_differentiated()):
            point = op.singularity(*saved)
            point = point if point is not None and point.matters(tracked, True) else None
        if point is not None and not (has_jets or is_differentiated() or point.is_left(tangents)):
            point = None
        if point is None and not (has_jets or any(trouble.is_lost for trouble in troubles)):
            return super().tangents_of(op, keys, tangents, saved, outs)

        if op.hands_down is not None and has_jets:
            # Several tangents go through this write, and may share their memory.
            saved = (*saved[: op.param_count], False, *saved[op.param_count + 1 :])

        def push(tangents: Arrays, saved: Saved = saved) -> Arrays:
            if all(tangent is None for tangent in tangents):
                return [None] * len(outs)
            return Accumulator.tangents_of(self, op, keys, tangents, saved, outs)

        values = listed(op, saved[0])

        def surviving(given: Arrays, results: Arrays) -> Arrays:
            """The results, with NaN where a lost tangent has met a slope of zero."""
            pairs = zip(given, troubles, strict=True)
            lost = [_is_lost(detached(t)) if trouble.is_lost else None for t, trouble in pairs]
            reached = lost_through(op, lost, tracked, saved, outs, push)
            return [
                t if t is None or flags is None else t * where(flags & np.isfinite(t), doubt(t), 1)
                for t, flags in zip(results, reached, strict=True)
            ]

        if "holds steps" in op.traits and current().tracer is not None:
            # Its own steps look out for lost tangents, each at the cost of what it touches.
            inside = (ENCLOSURE.get() or Enclosure())._replace(seeds_may_be_lost=True)
            results = inside.run(push, tangents)
        else:
            results = surviving(tangents, push(tangents))
        jets: list[list[Jet]] = []
        if current().tracer is None and (has_jets or _starts_jets(point, results)):
            self._ops_advanced += 1
            removable = point if isinstance(point, Removable) else None
            advance = _Advance(removable, keys, tangents, troubles, outs, push, self._ops_advanced)
            jets = advance.all_paths()
        if jets:
            given = [
                t.jets[0].limit if t.jets else x for t, x in zip(troubles, tangents, strict=True)
            ]
            limits = surviving(given, [jet.limit for jet in jets[0]])
            if point is not None and not isinstance(point, (Removable, Hidden)):
                limits = self._without_limit(point, limits, given, values)
            limits = list(map(_lost_with_pole, limits, jets[0]))
            jets[0] = [jet._replace(limit=x) for jet, x in zip(jets[0], limits, strict=True)]
        if isinstance(point, Removable) and _is_inspected(point):
            results = point.shown(results)
        elif not (point is None or point.is_passive or (jets and isinstance(point, Removable))):
            results = self._without_limit(point, results, tangents, values)

        sizes = [trouble.pole_size for trouble in troubles]
        if jets and isinstance(point, Removable) and point.is_inexact:
            sizes += [_largest(jet.pole) + _TINY for jet in jets[0] if jet.pole is not None]
        return [
            self._settled(out, value, result, [path[place] for path in jets], max(sizes))
            for place, (out, value, result) in enumerate(zip(outs, values, results, strict=True))
        ]

    def _without_limit(
        self, point: Pole, results: Arrays, tangents: Arrays, values: Arrays
    ) -> Arrays:
        if is_differentiated():
            results = point.with_unknown_curvature(results, tangents)
        if point.is_steep and current().tracer is not None:
            results = point.doubted_tangents(results, tangents)
        if not (point.is_steep and is_differentiated()):
            return results
        sources: Arrays = []
        if current().tracer is None:
            sources = [source() for source in self._sources]
        elif isinstance(point, Removable) and not point.follows_path:
            # A tie is in doubt even if its operand is at rest, as x * x is at 0. A slope of zero
            # then stops the NaN on its way back from the output, but not from the tangent.
            sources = tangents
        return [
            t if t is None else with_unknown_slopes(t, _is_lost(detached(t)), [*sources, y._key])
            for t, y in zip(results, values, strict=True)
        ]

    def _settled(
        self, key: Key, value: Array, tangent: Array | None, jets: list[Jet], pole_size: float
    ) -> Array | None:
        """The output's tangent. What is still pending is noted."""
        if tangent is None:
            return None
        if jets and jets[0].limit is not None:
            jets = [_without_rounding_errors(jet, value, pole_size) for jet in jets]
            limit = jets[0].limit
            cancelled = np.True_ if jets[0].pole is None else jets[0].pole == 0
            apart = (
                cancelled & singularities.differ(jets[1].limit, jets[2].limit)
                if jets[1:]
                else np.False_
            )
            if may_hold(apart):
                tangent, cancelled = (
                    tangent + singularities.unknown_slope(limit, apart),
                    cancelled & ~apart,
                )
            tangent = where(cancelled, limit, tangent)
        pending = [x for jet in jets for x in jet[:2] if x is not None]
        # The pole of a tie may be zero and still have a derivative.
        is_pending = (pole_size and is_differentiated()) or any(may_hold(x != 0) for x in pending)
        jets = jets if is_pending else []
        is_lost = singularities.is_traced(tangent) or may_hold(_is_lost(tangent))
        if jets or is_lost:
            self._note(key, Trouble(jets, is_lost, pole_size))
        return tangent


def _is_lost(tangent: Array) -> Array:
    # A graph cannot tell an overflow, over which zero wins, from an infinite slope.
    return np.isnan(tangent) if singularities.is_traced(tangent) else ~np.isfinite(tangent)


def _lost_with_pole(limit: Array | None, jet: Jet) -> Array | None:
    """A pole that is infinite is of a higher order, and no zero can be trusted to cancel it."""
    if limit is None or jet.pole is None or not may_hold(is_lost := _is_lost(detached(jet.pole))):
        return limit
    return where(is_lost, doubt(limit), limit)


def _largest(array: Array) -> float:
    sizes = abs(contents(as_tensor(array)._value))
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))


def _is_inspected(point: Removable) -> bool:
    """Whether this graph's caller is to run it op by op, though its tangents may be right."""
    enclosure = ENCLOSURE.get()
    return bool(enclosure and enclosure.is_inspected) and (point.is_passive or is_differentiated())


def _starts_jets(point: Pole | None, results: Arrays) -> bool:
    if not isinstance(point, Removable):
        return False
    # If the operand of a root is not moving, zero has won, and rightly so.
    return not point.follows_path or is_differentiated() or may_hold(_is_lost(results[0]))


def _without_rounding_errors(jet: Jet, value: Array, pole_size: float) -> Jet:
    if not pole_size or jet.pole is None:
        return jet
    limit = detached(jet.limit)
    slack = singularities.tolerance(limit) * np.max(
        where(np.isfinite(limit), abs(limit), 0), initial=0
    )
    slack = slack + 8 * rounding(limit) * pole_size * _largest(value)
    return jet._replace(pole=where((abs(jet.pole) <= slack) & (jet.pole != 0), 0, jet.pole))


class _Advance(NamedTuple):
    """The jets of one op's outputs."""

    point: Removable | None
    keys: Keys
    tangents: Arrays
    troubles: Sequence[Trouble]
    outs: list[Key]
    push: Callable[..., Arrays]
    seed: int

    def all_paths(self) -> list[list[Jet]]:
        count = max(len(trouble.jets) for trouble in self.troubles)
        if self.point is not None:
            if self.point.meets_pole([t.jets[0][:2] if t.jets else () for t in self.troubles]):
                return []
            count = 3 if self.point.has_to_guess(is_differentiated()) else count
        return [self.along(path) for path in range(max(count, 1))]

    def split(self, tangents: Arrays) -> tuple[Arrays, list[Array]]:
        if self.point is None or all(tangent is None for tangent in tangents):
            return self.push(tangents), []
        return self.point.split(tangents, self.push)

    def along(self, path: int) -> list[Jet]:
        given = [
            trouble.jets[path % len(trouble.jets)] if trouble.jets else Jet(limit=tangent)
            for tangent, trouble in zip(self.tangents, self.troubles, strict=True)
        ]
        offsets = [jet.offset for jet in given]
        whole, point = self.split(offsets)[0], self.point
        if point is not None:
            finite = [t if t is None else where(np.isfinite(t), t, 0) for t in self.tangents]
            velocities = list(map(detached, added(finite, offsets)))
            own = point.follow(velocities, [None] * len(velocities), path)
            own, stand_in = point.guess(own, path, self.seed) if is_differentiated() else (own, 0)
            whole = added(whole, own)

        probe = Accumulator()
        for key, offset in zip([*self.keys, *self.outs], [*offsets, *whole], strict=True):
            if key is not None and offset is not None:
                probe.store(key, offset)
        poles, numerators = probe.around(self.split, [_times_epsilon(probe, jet) for jet in given])
        limits: Arrays = [pole if pole is None else rate_of(probe, pole) for pole in poles]
        if point is not None and numerators:
            pairs = zip(numerators, point.openings(own, whole), strict=True)
            quotients = [over(rate_of(probe, n) + stand_in, gap) for n, gap in pairs]
            poles = added(poles, point.turned(quotients))
            if is_differentiated():
                limits = added(limits, point.turned(point.unknown([np.True_] * len(self.outs))))
                if not point.is_steep:
                    limits = point.with_unknown_side(limits, self.tangents)
        return list(map(Jet, whole, poles, limits))


def _times_epsilon(probe: Accumulator, jet: Jet) -> Tensor | None:
    if jet.limit is None:
        return None
    like = jet.limit
    pole = wrap(np.zeros(like.shape, like.dtype)[()]) if jet.pole is None else as_tensor(jet.pole)
    pole = shapes.identity(pole)
    probe.watch(ensure_key(pole), as_tensor(jet.limit))
    return pole
