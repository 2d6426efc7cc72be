"""A drop-in for `numpy.fft`."""

import numpy.fft as _original

from tapelib.numpy import _namespace

__all__ = list(_original.__all__)
__getattr__ = _namespace.lookup(_original, globals())


def __dir__() -> list[str]:
    return __all__
