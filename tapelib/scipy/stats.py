"""A drop-in for `scipy.stats`. `__all__` lists the distributions that take tensors."""

import scipy.stats as _original

from tapelib.scipy import _declare
from tapelib.scipy._stats import stock as _stock  # noqa: F401

__getattr__ = _declare.publish(_original, globals())
