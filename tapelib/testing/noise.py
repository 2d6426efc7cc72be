"""Black boxes that solve something only to a tolerance, such as an ODE.

Such a function is smooth but for tiny jumps and kinks, where the solver decides otherwise. Between
them its slope is that of one discretisation, and off the true one by far more than their size.
"""

import numpy as np

from tapelib.testing.subject import BlackBox
from tapelib.testing.verdict import Finding, allowance

# The most that noise is taken to explain unasked, as `rtol`.
NOISY_RTOL = 1e-3
# A slope's error over the noise, at the most, for SciPy's integrators at tolerances around 1e-6.
_LARGEST_RATIO = 1e5
_SAMPLES, _RANGE = 40, 0.2


def is_explained_by_noise(found: Finding) -> bool:
    if not isinstance(found.subject, BlackBox):
        return False
    gap = abs(found.actual - found.expected) if found.mode else found.error + abs(found.jump)
    return gap <= allowance(found, NOISY_RTOL) and gap <= _LARGEST_RATIO * _noise(found)


def _noise(found: Finding) -> float:
    """The size of the upper half of a Chebyshev series, which for a smooth function is rounding."""
    subject, places = found.subject, np.polynomial.chebyshev.chebpts1(_SAMPLES)
    for reach in (_RANGE, _RANGE / 10, _RANGE / 100):
        values = [subject.value(subject.point + reach * t * found.direction) for t in places]
        samples = np.array(values)[:, found.output]
        if np.isfinite(samples).all():
            series = np.polynomial.chebyshev.chebfit(places, samples, _SAMPLES - 1)
            upper, top = (np.linalg.norm(series[n * _SAMPLES // 4 :]) for n in (2, 3))
            # More than this is a feature, such as a kink. So is a wave, whose series falls fast.
            if upper <= min(NOISY_RTOL * np.ptp(samples), 30 * top):
                return float(upper)
    return 0.0
