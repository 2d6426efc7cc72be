"""NumPy's functions for tensors."""

from tapelib.numpy import (  # noqa: F401
    _creation,
    _diagonals,
    _inspection,
    _joining,
    _linalg,
    _products,
    _reductions,
    _selection,
    _shapes,
    _ufuncs,
)
