"""A drop-in for `numpy.fft`."""

import typing as _typing

import numpy.fft as _original

from tapelib.numpy._dispatch import namespace as _namespace

if _typing.TYPE_CHECKING:
    from numpy.fft import *  # noqa: F403
else:
    _namespace.mirror(_original, globals())
