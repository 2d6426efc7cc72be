"""A drop-in for `numpy.fft`."""

import typing as _typing

import numpy.fft as _original

from tapelib.numpy._dispatch import namespace as _namespace
from tapelib.numpy._math import fourier as _fourier  # noqa: F401

if _typing.TYPE_CHECKING:
    from numpy.fft import *  # noqa: F403
else:
    _namespace.mirror(_original, globals())
