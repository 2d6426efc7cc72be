"""`scipy.ndimage`: linear `filters`, and `resampling` by splines.

`gaussian_filter`, `sobel` and the rest are followed into these.
"""

from tapelib.scipy._ndimage import filters, resampling  # noqa: F401
