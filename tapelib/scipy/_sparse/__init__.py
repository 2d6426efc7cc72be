"""`scipy.sparse`. A matrix with tracked entries is SciPy's own object, whose `data` is a Tensor.

- `entries` takes a matrix apart and puts one together, and has SciPy move labels for the entries;
- `ops` has the product with an array, and the direct solve;
- `building` has the constructors, and all that only moves entries;
- `arithmetic` has sums and products, and `dense_matrices` what a `spmatrix` gives for those;
- `solvers` and `spectra` have `scipy.sparse.linalg`.

Methods that only compute with `data`, such as `abs` and `astype`, are followed into these.
"""

from tapelib.scipy._sparse import arithmetic, building, solvers, spectra  # noqa: F401
