"""Limits in reverse mode, by forward mode over the backward walk.

1. A random straight path of the sources is followed through the tape, to see how each singular op
   leaves its point. That is its *offset*.
2. The offsets are carried forward to the arrays that later rules read.
3. The walk runs under an accumulator that has them as tangents. So each cotangent comes with the
   rate at which it changes, which is what L'Hôpital's rule needs.

All this is done for two paths. Where they disagree, the whole function is not smooth. The user's
function is not run again, and the cost is a fixed multiple of the walk's.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.accumulator import Accumulator
from tapelib.autodiff.limits.doubts import Doubts, Points, shows_doubt
from tapelib.autodiff.limits.enclosure import ENCLOSURE, Enclosure
from tapelib.autodiff.limits.entries import (
    Gradients,
    Recorded,
    Seeds,
    added,
    linearised,
    rate_of,
    steps_of,
    with_rules,
    with_unknown_slopes,
    without_recorders,
)
from tapelib.autodiff.limits.structure import additive_kinks, are_guarded
from tapelib.autodiff.tape import Entry, first_id, listed, tracked_inputs
from tapelib.core.chain import Chain, Recorder, current
from tapelib.core.devices import IN_USE
from tapelib.core.keys import Key, Keys
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.operands import as_tensor
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import ConversionError, NoRuleError
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.fitting import fitted
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.zero_wins import over
from tapelib.ops.elementwise import singularities
from tapelib.ops.elementwise.doubt import beyond_doubt, doubt
from tapelib.ops.elementwise.logic import where
from tapelib.ops.elementwise.singularities import Arrays, Pole, Removable, detached, may_hold
from tapelib.ops.linalg.ties import Ties
from tapelib.plumbing.contexts import run_with

Walker = Callable[[list[Entry], Seeds], Gradients]
Removables = dict[Recorded, Removable]


def through_points(
    entries: list[Entry],
    seeds: Seeds,
    sources: Keys,
    points: Points,
    is_differentiated: bool,
    walk: Walker,
) -> Gradients:
    """What `walk` gives, with the limits at these points."""
    are_raw = current().interceptor is None and not IN_USE
    if are_raw and not is_differentiated and are_guarded(points, entries, seeds):
        return walk(entries, seeds)
    if is_differentiated and ENCLOSURE.get() is None:
        plain = additive_kinks(points, entries, seeds)
        if not (points := {first: point for first, point in points.items() if first not in plain}):
            return walk(entries, seeds)
    gradients = _with_limits(Doubts(entries, seeds, points, is_differentiated), sources, walk)
    if current().tracer is not None:
        is_final = ENCLOSURE.get() is None
        return [
            beyond_doubt(g) if is_final and singularities.is_traced(g) else g for g in gradients
        ]
    if not is_differentiated:
        return gradients
    return [
        g if g is None else with_unknown_slopes(g, np.isnan(detached(g)), sources)
        for g in gradients
    ]


def _with_limits(doubts: Doubts, sources: Keys, walk: Walker) -> Gradients:
    reached, enclosure = doubts.reached(), doubts.enclosure

    def with_doubts() -> Gradients:
        changed = list(map(doubts.cast_on, doubts.entries))
        return run_with(ENCLOSURE, None, walk, changed, doubts.seeds)

    if current().tracer is not None and any(map(singularities.is_traced, reached)):
        gradients = with_doubts()
        if enclosure is None or not enclosure.is_inspected:
            return gradients
        # Only this graph's own results will be looked at, so they have to show it.
        flag = functools.reduce(np.logical_or, map(np.any, reached))
        return [g if g is None else where(flag, doubt(g), g) for g in gradients]
    if not reached:
        gradients = with_doubts()
        if not doubts.were_cast or not any(shows_doubt(g, or_nan=True) for g in gradients):
            return gradients
    try:
        left = doubts
        while True:
            gradients, left = Limits(left, sources).gradients(walk)
            if not left.within:
                return gradients
    except (ConversionError, NoRuleError):
        # A rule of the user's cannot be differentiated.
        return with_doubts()


class Path:
    """How the singular ops leave their points when the sources move in one direction."""

    def __init__(self, number: int) -> None:
        self.number = number
        # Its tangents are the offsets.
        self.probe = Accumulator()
        self.own: dict[Recorded, Arrays] = {}
        self.openings: dict[Recorded, list[Array]] = {}

    def find_offsets(self, steps: list[Recorded], points: Removables, sources: Keys) -> None:
        """Call it with no recorders. One accumulator inside another gives the accelerations."""
        outer, inner = Accumulator(), Accumulator()
        random = np.random.default_rng(self.number)
        for key in filter(None, sources):
            direction = random.normal(size=(2, *key.shape))
            direction = direction[0] + 1j * direction[1] if key.dtype.kind == "c" else direction[0]
            outer.store(key, wrap(direction.astype(key.dtype)))
            inner.store(key, wrap(direction.astype(key.dtype)))
        followers = {step for step, point in points.items() if point.follows_path}
        last = max((n for n, step in enumerate(steps) if step in followers), default=-1)
        for number, step in enumerate(steps):
            point = points.get(step)
            own: Arrays = [None] * len(step.outs)
            if point is not None:
                velocities = step.inputs(inner.tangent)
                accelerations = [v if v is None else outer.tangent(v._key) for v in velocities]
                rates = [list(map(_denoised, found)) for found in (velocities, accelerations)]
                self.own[step] = point.follow(rates[0], rates[1], self.number)
                own = self.own[step] if step in followers else own
            if number < last:
                _advance(outer, step, point, own)
                outer.around(_advance, inner, step, point, own)

    def carry_offsets(self, steps: list[Recorded], points: Removables) -> None:
        for step in steps:
            point, own = points.get(step), self.own.get(step, [None] * len(step.outs))
            whole = _advance(self.probe, step, point, own)
            if point is not None and not point.is_passive:
                self.openings[step] = point.openings(own, whole)

    def limits(self, step: Recorded, factors: Arrays) -> list[Array]:
        """L'Hôpital's rule: the rate of each factor, over that at which its gap opens."""
        pairs = zip(factors, self.openings[step], strict=True)
        return [over(rate_of(self.probe, factor), conjugate(gap)) for factor, gap in pairs]


def _denoised(rates: Array | None) -> Array | None:
    """Without rounding errors, such as those on the diagonal of `|a|² + |b|² - 2 a·b`."""
    if rates is None:
        return None
    sizes = abs(rates := detached(rates))
    largest = np.max(where(np.isfinite(sizes), sizes, 0), initial=0)
    return where(sizes <= 64 * np.finfo(sizes.dtype).eps * largest, 0, rates)


def _is_live(seed: Tensor, enclosure: Enclosure | None) -> Array:
    return np.True_ if enclosure is not None and enclosure.zeros_may_count() else seed != 0


def _advance(
    accumulator: Accumulator, step: Recorded, point: Removable | None, own: Arrays
) -> Arrays:
    tangents = step.inputs(accumulator.tangent)
    if point is None or all(tangent is None for tangent in tangents):
        results = step.push(tangents)
    else:
        results = point.split(tangents, step.push)[0]
    # An output that is a source too has a tangent already.
    results = added(added(results, own), list(map(accumulator.tangent, step.outs)))
    for key, result in zip(step.outs, fitted(results, step.outs), strict=True):
        if result is not None:
            accumulator.store(key, as_tensor(result))
    return results


class _SideBySide(Recorder):
    """Accumulators that do not see each other's work."""

    def __init__(self, accumulators: Sequence[Accumulator]) -> None:
        super().__init__()
        self.accumulators = accumulators

    def tracks(self, key: Key) -> bool:
        return any(accumulator.tracks(key) for accumulator in self.accumulators)

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        for accumulator in self.accumulators:
            accumulator.record(outer, op, keys, values, params, out)


class Limits:
    def __init__(self, earlier: Doubts, sources: Keys) -> None:
        """The ops that stand for a function, and gave the `earlier` pass a doubt, are unfolded."""
        self.seeds, self.is_differentiated = earlier.seeds, earlier.is_differentiated
        self.sources, self.chain, self.paths = sources, current(), (Path(0), Path(1))
        self.steps = steps_of(earlier.entries, self.seeds)
        self._unfold(lambda step: step.op.is_short or first_id(step.entry) in earlier.within)
        # Tied values that are hidden in such an op would not move in step with the others.
        if any(isinstance(p, Removable) and not p.follows_path for p in self.points.values()):
            while any(step.op.unfold and step.op.singularity for step in self.steps):
                self._unfold(lambda step: bool(step.op.singularity))

    def _unfold(self, is_wanted: Callable[[Recorded], bool]) -> None:
        parts = [step.unfolded() if is_wanted(step) else [step.entry] for step in self.steps]
        self.steps = steps_of(list(itertools.chain(*parts)), self.seeds)
        self.points: dict[Recorded, Pole] = {}
        for step in self.steps:
            point = step.op.singularity(*step.saved) if step.op.singularity else None
            if point and point.matters(step.tracked, False):
                self.points[step] = point

    def gradients(self, walk: Walker) -> tuple[Gradients, Doubts]:
        removable = {s: point for s, point in self.points.items() if isinstance(point, Removable)}
        with np.errstate(all="ignore"):
            for path in self.paths:
                unseen = without_recorders(self.chain)
                unseen.run(path.find_offsets, self.steps, removable, self.sources)
                # As for the distance of a point from itself, which the ordinary rules get right.
                for step, point in list(removable.items() if path is self.paths[0] else ()):
                    if point.is_still(path.own[step]):
                        del removable[step], self.points[step], path.own[step]
            for path in self.paths if removable else ():
                path.carry_offsets(self.steps, removable)
            points = {first_id(step.entry): point for step, point in self.points.items()}
            entries = [step.entry for step in self.steps]
            doubts = Doubts(entries, self.seeds, points, self.is_differentiated, thorough=True)
            entries = [self._entry(step, doubts) for step in self.steps]
            seeds, enclosure = self.seeds, ENCLOSURE.get()
            escapes = self._is_cut_at_tie() if enclosure is None else self._escapes(enclosure)
            if may_hold(escapes):
                seeds = [
                    (target, self._changing(seed, escapes & _is_live(seed, enclosure)))
                    for target, seed in seeds
                ]
        if removable:
            walk = functools.partial(_SideBySide([path.probe for path in self.paths]).around, walk)
        gradients = run_with(ENCLOSURE, None, walk, entries, seeds)
        if may_hold(escapes):
            gradients = [g if g is None else self._marked(g, escapes) for g in gradients]
        return gradients, doubts

    def _marked(self, gradient: Tensor, escapes: Array) -> Tensor:
        """The seeds' doubt may have lost its bits, or may show only in the next derivative."""
        flags = escapes if self.is_differentiated else escapes & np.isnan(gradient)
        return where(flags, doubt(gradient), gradient)

    def _is_cut_at_tie(self) -> Array:
        """If tied values are themselves targets, the seeds may stand for more of the function."""
        pairs = self.points.items()
        ids = {step.outs[point.values_at].id for step, point in pairs if isinstance(point, Ties)}
        return np.bool_(any(target.id in ids for target, _ in self.seeds))

    def _escapes(self, enclosure: Enclosure) -> Array:
        """Whether an offset leaves the enclosure. How any seed changes with it is unknown."""
        flags = [
            np.any(singularities.both(_is_live(seed, enclosure), offset != 0))
            for target, seed in self.seeds
            for path in self.paths
            if (offset := path.probe.tangent(target)) is not None
        ]
        return functools.reduce(np.logical_or, flags, np.False_)

    def _changing(self, seed: Tensor, flags: Array) -> Tensor:
        seed = shapes.identity(seed)
        for path in self.paths:
            rates = where(flags, doubt(seed), np.zeros(seed.shape, seed.dtype))
            path.probe.store(ensure_key(seed), as_tensor(rates))
        return seed

    def _entry(self, step: Recorded, doubts: Doubts) -> Entry:
        point = self.points.get(step)
        if not isinstance(point, Removable) or point.is_passive:
            return doubts.cast_on(step.entry)
        places = {position: place for place, position in enumerate(tracked_inputs(step.entry))}
        return with_rules(
            step.entry,
            lambda g, _: self._shares(step, point, g, doubts.lives(step.entry)),
            lambda position, _: lambda shares, saved, like: shares[places[position]],
        )

    def _shares(self, step: Recorded, point: Removable, g: Any, lives: Arrays) -> Gradients:
        gs, numerators = listed(step.op, g), []

        def split(dummies: list[Tensor]) -> Arrays:
            remaining = iter(dummies)
            regular, found = point.split(step.inputs(lambda _: next(remaining)), step.push)
            numerators.extend(found)
            return [*regular, *found]

        _, transposed = linearised(split, step.tracked_keys)
        factors = linearised(point.turned, numerators)[1](gs)
        # Only the recorders outside are to see this. How a limit itself changes is not known.
        quotients = self.chain.run(self._quotients, step, point, factors, gs, lives)
        if point.follows_path:
            quotients = added(quotients, point.unknown(lives))
        return transposed([*gs, *quotients])

    def _quotients(
        self, step: Recorded, point: Removable, factors: Arrays, gs: Arrays, lives: Arrays
    ) -> Arrays:
        limits = [path.limits(step, factors) for path in self.paths]
        quotients = point.quotients(factors, limits, gs)
        if not point.follows_path and self.is_differentiated:
            return added(quotients, point.unknown(lives))
        return quotients
