"""A derivative and a finite difference disagree. Which of them is to be believed?

Each excuse for the rule gets its hearing, and only a mismatch that none explains is a fault.
"""

import enum
from typing import NamedTuple

import numpy as np

from tapelib.testing.differences import MARGIN, Estimate
from tapelib.testing.inside import first_ops, ops_at, rounding_error, spacing
from tapelib.testing.packing import Vector
from tapelib.testing.subject import BlackBox, Subject, scattered, unit


class Kind(enum.Enum):
    WRONG = enum.auto()
    WRONG_ONLY_HERE = enum.auto()
    KINK = enum.auto()
    KINK_INSIDE = enum.auto()
    ILL_CONDITIONED = enum.auto()
    UNDEFINED_NEARBY = enum.auto()
    NOT_FINITE = enum.auto()


class Finding(NamedTuple):
    kind: Kind
    subject: Subject
    direction: Vector
    output: int
    # By finite differences.
    expected: float
    jump: float
    error: float
    mode: str = ""
    actual: float = np.nan
    # For KINK_INSIDE: the op that has it.
    where: str = ""
    # The shortest step at which finite differences showed a fault.
    step: float = 0.0

    @property
    def is_fault(self) -> bool:
        return self.kind in (Kind.WRONG, Kind.WRONG_ONLY_HERE)


def finding(
    kind: Kind, subject: Subject, direction: Vector, output: int, estimate: Estimate, place: int = 0
) -> Finding:
    slope, jump, error = (float(part[place]) for part in estimate[:3])
    return Finding(kind, subject, direction, output, slope, jump, error)


def judge(subject: Subject, mode: str, direction: Vector, output: int) -> Finding | None:
    """What to make of one output's derivative in one direction. None means that it is right."""
    actual = subject.slope(mode, subject.point, direction, output)
    ladder = subject.ladder(direction, [output])
    windows = _with_honest_errors(list(ladder.windows()))
    best = windows[0]
    for window in windows[1:]:
        # Rounding inside the function makes a staircase of it, on whose treads it is flat.
        if not (window.slope[0] == 0 and abs(best.slope[0]) > MARGIN * best.error[0]):
            best, _ = best.refined(window)
    found = finding(Kind.WRONG, subject, direction, output, best)._replace(mode=mode, actual=actual)
    if best.kinked[0]:
        return found._replace(kind=Kind.KINK)
    conclusive = bool(ladder.conclusive(best, subject.least_size)[0])
    unclear = found._replace(kind=Kind.ILL_CONDITIONED)
    if not np.isfinite(actual):
        step = float(best.step[0])
        return _at_a_special_point(found, abs(found.expected), step) if conclusive else unclear

    # Rules that integrate or iterate are good to less than the last digit.
    slack = (2e-7 + 100 * subject.precision) * abs(found.expected)
    slack += allowance(found, subject.rtol) if subject.rtol else 0
    gap = abs(actual - found.expected)
    if gap <= MARGIN * found.error + slack:
        return None if conclusive else unclear
    # The slope of a function that is flat to rounding may have no digits left to differ in.
    if found.expected == 0 and gap <= subject.precision * subject.least_size:
        return None
    able_to_tell = [window for window in windows if 3 * MARGIN * window.error[0] < gap] or [best]
    for window in able_to_tell:
        if abs(actual - window.slope[0]) <= MARGIN * window.error[0] + slack:
            return unclear if window.slope[0] == 0 else None
    if found.expected == 0 and _shows_at_longer_steps(found, gap):
        return unclear
    if gap <= (rounding := _rounding(found, float(best.step[0]))):
        negligible = gap < subject.precision**0.6 * subject.size
        return None if negligible else unclear._replace(error=rounding)
    step = float(able_to_tell[-1].step[0])
    return _compare_with_neighbours(found._replace(step=step), gap, step)


def allowance(found: Finding, rtol: float) -> float:
    """A slope that happens to be small is held to the size of the same output's other slopes."""
    subject, random = found.subject, np.random.default_rng(0)
    directions = [scattered(subject.scales, random) for _ in range(2)]
    mode = found.mode or "forward"
    others = [abs(subject.slope(mode, subject.point, d, found.output)) for d in directions]
    share = np.sqrt(np.count_nonzero(found.direction) / np.count_nonzero(subject.scales))
    return rtol * float(np.nanmax([abs(found.expected), *np.nan_to_num(others, posinf=0) * share]))


def _with_honest_errors(windows: list[Estimate]) -> list[Estimate]:
    """An error can be small by chance. But noise that shorter steps show is in longer ones too."""
    noise = np.zeros(1)
    honest = []
    for window in reversed(windows):
        if np.isfinite(window.error[0]):
            noise = np.maximum(noise, window.error * window.step)
        honest.append(window._replace(error=np.maximum(window.error, noise / window.step)))
    return honest[::-1]


def _shows_at_longer_steps(found: Finding, gap: float) -> bool:
    """In `cos(1e12 + x)`, a small change of `x` is lost altogether, and the function looks flat."""
    subject, length = found.subject, np.abs(found.direction).max()
    for factor in (1, 1e16, 1e32):
        for window in subject.ladder(factor * found.direction, [found.output]).windows():
            slope, error = window.slope[0] / factor, window.error[0] / factor
            allowed = (30 if factor == 1 else 0.5) * gap
            if slope and abs(found.actual - slope) <= 3 * error < allowed:
                return True
    # What absorbs the change may be another input, so large that no step resolves the function.
    if subject.scales.max() < 1e12 * length:
        return False
    ladder = subject.ladder(found.direction / length * subject.scales.max(), [found.output])
    estimate = ladder.estimate()
    slope = found.actual / length * subject.scales.max()
    is_close = abs(slope - estimate.slope[0]) <= MARGIN * estimate.error[0]
    return bool(is_close or not ladder.conclusive(estimate)[0])


def _rounding(found: Finding, step: float) -> float:
    """How far rounding alone could part the difference quotient from the derivative."""
    subject, output = found.subject, found.output
    total = 4 * rounding_error(subject, output) / step
    if isinstance(subject, BlackBox):
        sizes = np.abs(found.direction)
        largest = unit(int(sizes.argmax()), len(sizes))
        slope = subject.slope(found.mode, subject.point, largest, output)
        return total + 4 * sizes.max() * float(spacing(np.float64(slope), subject.precision, True))
    if found.mode == "forward":
        return total + 4 * rounding_error(subject.derivative("forward", found.direction), output)
    gradient = subject.derivative("reverse", unit(output, len(subject.centre)))
    # In a direction with many entries, the largest stands for all of them.
    moved = np.flatnonzero(found.direction)
    entry = int(moved[np.argmax(np.abs(gradient.centre * found.direction)[moved])])
    return total + 4 * len(moved) * rounding_error(gradient, entry) * abs(found.direction[entry])


_NEIGHBOURS = np.array([0.23, 0.41, 0.58, 0.79, 1.0])


def _compare_with_neighbours(found: Finding, gap: float, step: float) -> Finding:
    """Ask the rule what it gives on either side, so close by that it ought to be a parabola."""
    limits = []
    for side in (-step, step):
        slopes = np.array([_slope_at(found, side * t * found.direction) for t in _NEIGHBOURS])
        if not np.isfinite(slopes).all():
            continue
        parabola = np.polyfit(_NEIGHBOURS, (slopes - found.expected) / gap, 2)
        misfit = np.polyval(parabola, _NEIGHBOURS) - (slopes - found.expected) / gap
        if np.abs(misfit).max() > 0.002:
            # The rule is noisy, or the function has ripples that no step can resolve.
            return found._replace(kind=Kind.ILL_CONDITIONED)
        limits.append(parabola[-1] * gap + found.expected)
    if any(abs(limit - found.actual) < gap / 4 for limit in limits):
        return found

    # The least move there is: a feature may be narrower than the shortest step.
    least = np.sign(found.direction) * np.maximum(np.spacing(np.abs(found.subject.point)), 1e-150)
    if all(abs(_slope_at(found, side * least) - found.actual) < gap / 4 for side in (-1, 1)):
        return found._replace(kind=Kind.ILL_CONDITIONED)
    return _at_a_special_point(found, gap, step)


def _slope_at(found: Finding, move: Vector, direction: Vector | None = None) -> float:
    subject, direction = found.subject, found.direction if direction is None else direction
    if not np.isfinite(subject.value(subject.point + move)[found.output]):
        return np.nan
    return subject.slope(found.mode, subject.point + move, direction, found.output)


def _at_a_special_point(found: Finding, gap: float, step: float) -> Finding:
    """The derivative is wrong here and not nearby. That is a fault, unless there is a kink.

    One direction need not show a kink: the median of three equal numbers ignores a change in any
    one of them, and `abs(x) ** 2` is smooth though `abs` is not.
    """
    subject, random = found.subject, np.random.default_rng(0)
    everywhere = scattered(subject.scales, random)
    moves = [1e-3 * step * scattered(subject.scales, random) for _ in range(8)]
    slopes = np.array([_slope_at(found, move, everywhere) for move in moves])
    inside = subject if isinstance(subject, BlackBox) else first_ops(subject)
    ladder = inside.ladder(everywhere)
    estimate = ladder.estimate()
    for place in np.flatnonzero(estimate.kinked | ~ladder.conclusive(estimate))[:1]:
        name = inside.outputs.names[inside.outputs.owner(int(place))]
        return found._replace(kind=Kind.KINK_INSIDE, where=name)
    size = gap + np.abs(slopes).max() * 0.01 + abs(subject.centre[found.output]) * 1e-3
    if np.ptp(slopes) > 0.1 * size:
        return found._replace(kind=Kind.KINK_INSIDE, where="the function")
    own_rules = inside is subject or any(seen.op.custom for seen in ops_at(subject))
    if not (np.isfinite(found.actual) or own_rules):
        # As arctan2(x - x, 0) does, an op can rest on its singularity wherever the inputs go.
        return found._replace(kind=Kind.KINK_INSIDE, where="one of its ops")
    # A derivative that is not finite nearby either is simply wrong.
    only_here = np.isfinite(slopes).all()
    return found._replace(kind=Kind.WRONG_ONLY_HERE if only_here else Kind.WRONG)
