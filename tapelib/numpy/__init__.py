"""A drop-in for `numpy`, for the calls that NumPy cannot hand over to a tensor.

With `import tapelib.numpy as np`, `np.array([t, u])` and `np.sum([t, u])` keep their derivatives,
and `np.zeros(n)` gives a Tensor, which tracked values can be written into. Integer and boolean
arrays of plain data stay ndarrays, and every other name is NumPy's own.

Importing this package is also what teaches stock NumPy's functions about tensors.
"""

import numpy as _numpy

from tapelib.numpy import (  # noqa: F401
    _creation,
    _decompositions,
    _diagonals,
    _einsum,
    _fft,
    _gufuncs,
    _inspection,
    _joining,
    _linalg,
    _namespace,
    _norms,
    _products,
    _reductions,
    _selection,
    _shapes,
    _ufuncs,
    fft,
    linalg,
)

__all__ = list(_numpy.__all__)
__getattr__ = _namespace.lookup(_numpy, globals())


def __dir__() -> list[str]:
    return __all__
