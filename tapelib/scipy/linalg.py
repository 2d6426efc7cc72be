"""A drop-in for `scipy.linalg`. `__all__` lists the functions that have derivatives."""

import scipy.linalg as _original

from tapelib.scipy import _declare
from tapelib.scipy._linalg import decompositions as _decompositions  # noqa: F401
from tapelib.scipy._linalg import matrices as _matrices  # noqa: F401
from tapelib.scipy._linalg import riccati as _riccati  # noqa: F401
from tapelib.scipy._linalg import solvers as _solvers  # noqa: F401

__getattr__ = _declare.publish(_original, globals())
