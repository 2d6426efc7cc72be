"""`scipy.ndimage`: linear `filters`, those that go by `ranks`, and `resampling` by splines.

`gaussian_filter`, `sobel` and the rest are followed into these.
"""

from tapelib.scipy._ndimage import filters, ranks, resampling  # noqa: F401
