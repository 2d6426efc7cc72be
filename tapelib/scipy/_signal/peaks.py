"""SciPy finds where the peaks are, and their sizes are then read from the signal."""

from typing import Any

import numpy as np
import scipy.signal

from tapelib.core.overrides import UnsupportedOption
from tapelib.scipy._declare import stock
from tapelib.scipy._values import double, on_values


def _search_for_peaks(args: Any, kwargs: Any) -> Any:
    return scipy.signal.find_peaks(*args, **kwargs)


@stock(scipy.signal.find_peaks)
def find_peaks(x: Any, *args: Any, **kwargs: Any) -> Any:
    x = double(x)
    peaks, found = on_values(_search_for_peaks, (x, *args), kwargs)
    if "widths" in found:
        raise UnsupportedOption("width")
    if "peak_heights" in found:
        found["peak_heights"] = x[peaks]
    if "left_thresholds" in found:
        found["left_thresholds"] = x[peaks] - x[peaks - 1]
        found["right_thresholds"] = x[peaks] - x[peaks + 1]
    if "prominences" in found:
        base = np.maximum(x[found["left_bases"]], x[found["right_bases"]])
        found["prominences"] = x[peaks] - base
    return peaks, found
