"""`scipy.signal`: `convolutions` in any dimension, `recursive` filters, `resampling` and `peaks`.

`filtfilt`, `savgol_filter` and the rest are followed into these, and into `fft` and `ndimage`.
"""

from tapelib.scipy._signal import convolutions, peaks, recursive, resampling  # noqa: F401
