"""A drop-in for `numpy.linalg`."""

import typing as _typing

import numpy.linalg as _original

from tapelib.numpy._dispatch import namespace as _namespace
from tapelib.numpy._linalg import decompositions as _decompositions  # noqa: F401
from tapelib.numpy._linalg import norms as _norms  # noqa: F401

if _typing.TYPE_CHECKING:
    from numpy.linalg import *  # noqa: F403
else:
    _namespace.mirror(_original, globals())
