"""A drop-in for `numpy.linalg`."""

import typing as _typing

import numpy.linalg as _original

from tapelib.numpy._dispatch import namespace as _namespace

if _typing.TYPE_CHECKING:
    from numpy.linalg import *  # noqa: F403
else:
    _namespace.mirror(_original, globals())
