"""A drop-in for `numpy`, for the calls that NumPy cannot hand over to a tensor.

With `import tapelib.numpy as np`, `np.array([t, u])` and `np.sum([t, u])` keep their derivatives,
and `np.zeros(n)` gives a Tensor, which tracked values can be written into. Integer and boolean
arrays of plain data stay ndarrays, and every other name is NumPy's own.

Importing this package is also what teaches stock NumPy's functions about tensors.
"""

import typing as _typing

import numpy as _numpy

from tapelib.numpy import (  # noqa: F401
    _applying,
    _attributes,
    _calculus,
    _creation,
    _decompositions,
    _diagonals,
    _einsum,
    _elementary,
    _fft,
    _gufuncs,
    _histograms,
    _inspection,
    _joining,
    _labelled,
    _linalg,
    _namespace,
    _nan_functions,
    _norms,
    _padding,
    _polynomials,
    _products,
    _quantiles,
    _queries,
    _ranges,
    _reductions,
    _selection,
    _sets,
    _shapes,
    _sorting,
    _stand_ins,
    _statistics,
    _taking,
    _tiling,
    _tracked_numbers,
    _ufuncs,
    _writing,
)

if _typing.TYPE_CHECKING:
    # A script keeps its types when only its import changes.
    from numpy import *  # noqa: F403
else:
    from tapelib.numpy import fft, linalg, polynomial  # noqa: F401

    __all__ = list(_numpy.__all__)
    __getattr__ = _namespace.lookup(_numpy, globals())

    def __dir__():
        return __all__
