"""`scipy.signal`: `convolutions` in any dimension, the `recursive` filters, and `peaks`.

`filtfilt`, `savgol_filter` and the rest are followed into these, and into `fft` and `ndimage`.
"""

from tapelib.scipy._signal import convolutions, peaks, recursive  # noqa: F401
