"""What `tapelib.scipy.linalg` has, under SciPy's own names."""

import scipy.linalg

import tapelib.scipy.linalg  # noqa: F401
from tapelib.following.tables import VERSIONS
from tapelib.scipy._declare import by_original

VERSIONS.update(by_original(scipy.linalg))
