"""Finite differences that choose their own step and know their own error.

A function of one number t is sampled at ±h for ever smaller h. The odd part of the samples gives
its slope at 0, and the even part the jump in that slope. Four successive steps are extrapolated
to h = 0, and the change from one such window to the next is the error: large at first, when the
steps are too long, and large again in the end, when rounding takes over.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapelib.testing.packing import Vector

Mask = NDArray[np.bool]

# Two numbers differ if they are this many error estimates apart.
MARGIN = 20.0

# No power of two, which would make the rounding errors of different steps alike.
_RATIO = 2.3
_WINDOW = 4
_MOST_STEPS = 48


def _weights_for_limit(powers: list[int]) -> Vector:
    """The weights that take the constant out of a series in these powers of the step."""
    steps = _RATIO ** -np.arange(_WINDOW)
    return np.linalg.inv(steps[:, None] ** np.array([0, *powers]))[0]


_SLOPE, _JUMP = _weights_for_limit([2, 4, 6]), _weights_for_limit([1, 3, 5])


class Estimate(NamedTuple):
    """What one window says about each output."""

    slope: Vector
    # Half of the slope to the right minus the slope to the left.
    jump: Vector
    error: Vector
    # The largest value in the window, the largest in it or any before it, and its shortest step.
    size: Vector
    reach: Vector
    step: Vector

    @property
    def kinked(self) -> Mask:
        return np.abs(self.jump) > MARGIN * self.error

    def refined(self, finer: "Estimate") -> tuple["Estimate", Mask]:
        """The better of the two for each output, and where that is `finer`.

        Long steps can agree with each other and yet pass over a narrow feature.
        """
        apart = np.abs(finer.slope - self.slope) + np.abs(finer.jump - self.jump)
        better = (finer.error < self.error) | (apart > MARGIN * (finer.error + self.error))
        return Estimate(*np.where(better, finer, self)), better


class Ladder(NamedTuple):
    """A function of t that gives NaN where it is not defined, and what is known of its rounding."""

    at: Callable[[float], Vector]
    centre: Vector
    # The relative precision of its values, and the least change in t that it notices.
    precision: float
    grain: float

    def windows(self) -> Iterator[Estimate]:
        step = 0.031 if self.precision < 1e-10 else 0.21
        samples: deque[Any] = deque(maxlen=_WINDOW + 1)
        reach = np.zeros_like(self.centre)
        for _ in range(_MOST_STEPS):
            above, below = self.at(step) - self.centre, self.at(-step) - self.centre
            change = np.maximum(np.abs(above), np.abs(below))
            samples.append(((above - below) / (2 * step), (above + below) / (2 * step), change))
            if len(samples) > _WINDOW:
                odd, even, changes = map(np.array, zip(*samples, strict=True))
                window = self._window(odd, even, changes, step)
                reach = np.maximum(reach, window.size)
                yield window._replace(reach=reach)
            step /= _RATIO
            if step < 4 * self.grain:
                return

    def _window(self, odd: Any, even: Any, changes: Any, step: float) -> Estimate:
        slope, jump = _SLOPE @ odd[1:], _JUMP @ even[1:]
        drift = np.abs(slope - _SLOPE @ odd[:-1]) + np.abs(jump - _JUMP @ even[:-1])
        rounding = self.precision * (np.abs(self.centre) + changes[-1]) + 1e-322
        error = drift + (rounding + self.grain * np.abs(slope)) / step
        known = np.isfinite(error)
        size = np.where(known, np.abs(self.centre) + changes.max(0), 0)
        slope, jump = np.where(known, [slope, jump], 0)
        error = np.where(known, error, np.inf)
        return Estimate(slope, jump, error, size, size, np.full_like(size, step))

    def estimate(self, least_size: float = 0.0) -> Estimate:
        """The best estimate for each output, from no more steps than it takes to settle them."""
        windows = self.windows()
        best = next(windows)
        improving = np.ones(len(self.centre), bool)
        while True:
            sharp = best.error <= self.precision**0.6 * best.size
            stalled = ~improving & self.conclusive(best, least_size)
            # What looks like a kink may be a sharp bend, or a kink that is only close by.
            if np.all((sharp | stalled) & ~best.kinked | ~np.isfinite(self.centre)):
                return best
            finer = next(windows, None)
            if finer is None:
                return best
            best, improving = best.refined(finer)

    def conclusive(self, estimate: Estimate, least_size: float = 0.0) -> Mask:
        """Where the error is small beside the slope, or beside the function's largest value.

        An output that ought to be zero is all rounding error, and that is no cause for doubt.
        """
        size = max(estimate.size.max(initial=0), least_size)
        allowed = self.precision**0.33 * (np.abs(estimate.slope) + size) + 1e-290
        # Around 0, the values of x * abs(x) shrink even faster than the error does.
        return estimate.error <= allowed + self.precision**0.75 * estimate.reach
