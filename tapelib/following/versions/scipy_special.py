"""What `tapelib.scipy.special` has, under SciPy's own names."""

import scipy.special

import tapelib.scipy.special  # noqa: F401
from tapelib.following.tables import VERSIONS
from tapelib.scipy._declare import by_original

VERSIONS.update(by_original(scipy.special))
