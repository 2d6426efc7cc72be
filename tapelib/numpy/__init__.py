"""A drop-in for `numpy`, for the calls that NumPy cannot hand over to a tensor.

With `import tapelib.numpy as np`, `np.array([t, u])` and `np.sum([t, u])` keep their derivatives,
also in code that tapelib does not follow. Under a tape or a transform, `np.zeros(n)` gives a
Tensor, which tracked values can be written into. Outside them it gives an ndarray. Integer and
boolean arrays of plain data are always ndarrays, and every other name is NumPy's own.

Importing this package is also what teaches stock NumPy's functions about tensors. The submodules
do so for their namesakes, and are imported on first use.
"""

import typing as _typing

import numpy as _numpy

import tapelib.numpy._arrays.applying
import tapelib.numpy._arrays.attributes
import tapelib.numpy._arrays.creation
import tapelib.numpy._arrays.inspection
import tapelib.numpy._arrays.joining
import tapelib.numpy._arrays.padding
import tapelib.numpy._arrays.queries
import tapelib.numpy._arrays.ranges
import tapelib.numpy._arrays.selection
import tapelib.numpy._arrays.shapes
import tapelib.numpy._arrays.stand_ins
import tapelib.numpy._arrays.taking
import tapelib.numpy._arrays.tiling
import tapelib.numpy._arrays.writing
import tapelib.numpy._dispatch.tracked_numbers
import tapelib.numpy._labelled.labelled
import tapelib.numpy._linalg.diagonals
import tapelib.numpy._linalg.einsum
import tapelib.numpy._linalg.products
import tapelib.numpy._math.calculus
import tapelib.numpy._math.elementary
import tapelib.numpy._math.polynomials
import tapelib.numpy._statistics.averages
import tapelib.numpy._statistics.histograms
import tapelib.numpy._statistics.nan_functions
import tapelib.numpy._statistics.quantiles
import tapelib.numpy._statistics.reductions
import tapelib.numpy._statistics.sets
import tapelib.numpy._statistics.sorting
import tapelib.numpy._ufuncs.calls
import tapelib.numpy._ufuncs.gufuncs
from tapelib.numpy._dispatch import namespace as _namespace

# Those modules were imported for what they declare. Every public name here is NumPy's.
del tapelib

if _typing.TYPE_CHECKING:
    # A script keeps its types when only its import changes.
    from numpy import *  # noqa: F403
else:
    _namespace.mirror(_numpy, globals())
