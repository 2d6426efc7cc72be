"""Searching a subject's entries for a wrong derivative.

One random direction tests all the entries at once. Only if something is amiss is it cut in half,
again and again, until one entry is left for `judge`. So a right derivative costs about a dozen
evaluations, whatever the size of the input.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tapelib.testing.differences import MARGIN
from tapelib.testing.inside import rounding_error
from tapelib.testing.packing import Vector
from tapelib.testing.subject import Subject, along, halves, scattered
from tapelib.testing.verdict import Finding, Kind, finding, judge

# How many probes may go into entries that are only hard to measure, and into suspect ones.
_FOR_PRECISION, _FOR_SUSPECTS = 24, 120
# At a tie every entry may be a suspect. A point nearby is then the quicker way to the truth.
_MOST_EXCUSES = 2
# Weights that are further apart would drown each other's outputs in rounding errors.
_DECADES_PER_PULLBACK = 5
# Steps in proportion to an entry this small may be lost on a function whose own scale is one.
_TINY = 1e-3
_OTHER_SEED = -1000.0


class Probe:
    """Finite differences in one direction, and the outputs on which some mode disagrees."""

    def __init__(self, subject: Subject, modes: Sequence[str], direction: Vector) -> None:
        self.subject, self.direction = subject, direction
        ladder = subject.ladder(direction)
        estimate = self.estimate = ladder.estimate(subject.least_size)
        self.irregular = np.isfinite(subject.centre) & (
            estimate.kinked | ~ladder.conclusive(estimate, subject.least_size)
        )
        self.usable = np.isfinite(estimate.error) & ~estimate.kinked
        size = max(estimate.size.max(initial=0), subject.least_size)
        self.sharp = bool(np.all(estimate.error[self.usable] <= subject.precision**0.55 * size))
        self.tolerance = MARGIN * estimate.error + 1e3 * subject.precision * np.where(
            estimate.size, np.abs(estimate.slope), estimate.size.max(initial=0)
        )
        self.tolerance += subject.rtol * np.abs(estimate.slope)
        self.suspects: list[tuple[Subject, str, int]] = []
        if "forward" in modes:
            self.suspects += [(subject, "forward", int(output)) for output in self._forward()]
        if "reverse" in modes:
            self.suspects += self._in_reverse()

    def findings(self) -> Iterator[Finding]:
        excused = False
        for subject, mode, output in self.suspects[:6]:
            if subject.terms and excused:
                continue
            found = judge(subject, mode, self.direction, output)
            # A sum of outputs is harder to measure than each, so its doubts add nothing.
            if found and (found.is_fault or not subject.terms):
                excused = True
                yield found

    def _forward(self) -> Sequence[int]:
        slopes = self.subject.forward(self.subject.point, self.direction)
        excess = np.nan_to_num(np.abs(slopes - self.estimate.slope) / self.tolerance, nan=np.inf)
        found = np.flatnonzero(self.usable & (excess > 1))
        return list(found[np.argsort(-excess[found], kind="stable")[:2]])

    def _in_reverse(self) -> Iterator[tuple[Subject, str, int]]:
        """Weights each output by its precision, so that a large one cannot hide a small one."""
        if not self.usable.any():
            return
        decades = np.log10(self.tolerance) - np.log10(self.tolerance[self.usable].min())
        bands = np.where(self.usable, decades // _DECADES_PER_PULLBACK, -1)
        for band in np.unique(bands[self.usable]):
            sizes = np.where(bands == band, self.tolerance[bands == band].min() / self.tolerance, 0)
            weights = scattered(sizes, np.random.default_rng(0))
            # A rule that ignores its seed, drops its sign or clips it is right for some seeds.
            for seed in (weights, _OTHER_SEED * weights):
                if self._excess(seed) > 1:
                    worst = seed
                    while parts := halves(worst):
                        worst = max(parts, key=self._excess)
                    yield self.subject, "reverse", int(np.flatnonzero(worst)[0])
                    yield self.subject.weighted(seed), "reverse", 0
                    break

    def _excess(self, weights: Vector) -> float:
        slope = along(self.subject.pullback_here(weights), self.direction)
        shares = np.abs(weights[weights != 0]) * self.tolerance[weights != 0]
        # Errors with random signs add up as the root of their number.
        allowed = shares.max() * np.sqrt(len(shares))
        excess = abs(slope - along(self.estimate.slope, weights)) / allowed
        return np.inf if np.isnan(excess) else float(excess)

    def doubt(self) -> Finding:
        kinks = self.irregular & self.estimate.kinked
        output = int(np.argmax(kinks if kinks.any() else self.irregular))
        kind = Kind.KINK if kinks.any() else Kind.ILL_CONDITIONED
        if not np.isfinite(self.estimate.error[output]):
            kind = Kind.UNDEFINED_NEARBY
        return finding(kind, self.subject, self.direction, output, self.estimate, output)


class _Search:
    def __init__(self, subject: Subject, modes: Sequence[str]) -> None:
        self.subject, self.modes = subject, modes
        self.probes = self.excuses = 0
        self.doubted = False

    def visit(self, probe: Probe) -> Iterator[Finding]:
        if self.excuses >= _MOST_EXCUSES:
            return
        parts = []
        if self._worth_cutting(probe):
            parts = [Probe(self.subject, self.modes, half) for half in halves(probe.direction)]
            self.probes += len(parts)
        for part in sorted(parts, key=lambda part: not part.suspects):
            yield from self.visit(part)

        # What neither half shows is spread too thinly to show in either, or takes both to show.
        if not any(part.suspects for part in parts):
            for found in probe.findings():
                self.doubted = True
                self.excuses += 1
                yield found
                if self.excuses >= _MOST_EXCUSES:
                    return
        if probe.irregular.any() and not self.doubted:
            doubt = probe.doubt()
            if (doubt.kind is Kind.KINK or not parts) and not self._is_zero(probe, doubt.output):
                self.doubted = True
                yield doubt

    def _is_zero(self, probe: Probe, output: int) -> bool:
        """Whether an output is nothing but rounding error, as that of `sum(x - mean(x))` is."""
        subject, rounding = self.subject, rounding_error(self.subject, output)
        if not 0 < probe.estimate.size[output] <= 8 * rounding < np.inf:
            return False
        subject.least_size = max(subject.least_size, rounding / subject.precision)
        return True

    def _worth_cutting(self, probe: Probe) -> bool:
        if probe.suspects:
            return self.probes < _FOR_SUSPECTS
        if probe.irregular.any():
            return not self.doubted and self.probes < _FOR_SUSPECTS
        return not probe.sharp and self.probes < _FOR_PRECISION


def search(
    subject: Subject, modes: Sequence[str], random: np.random.Generator
) -> Iterator[Finding]:
    """The faults in the subject's first derivatives, and reasons why there may be unseen ones."""
    if not (subject.scales.any() and subject.centre.size):
        return
    direction = scattered(subject.scales, random)
    for output in np.flatnonzero(~np.isfinite(subject.centre))[:1]:
        yield Finding(Kind.NOT_FINITE, subject, direction, int(output), np.nan, np.nan, np.inf)
    yield from _Search(subject, modes).visit(Probe(subject, modes, direction))

    tiny = (subject.scales > 0) & (subject.scales < _TINY)
    if tiny.any():
        # These steps are far too long for log(x), and so their doubts mean nothing.
        again = _Search(subject, modes)
        again.doubted, again.probes = True, _FOR_PRECISION
        findings = again.visit(Probe(subject, modes, scattered(tiny.astype(float), random)))
        yield from (found for found in findings if found.is_fault)
