"""`scipy.signal`: `convolutions` in any dimension, and the `recursive` filters.

`filtfilt`, `savgol_filter` and the rest are followed into these, and into `fft` and `ndimage`.
"""

from tapelib.scipy._signal import convolutions, recursive  # noqa: F401
