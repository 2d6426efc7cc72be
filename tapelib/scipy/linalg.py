"""A drop-in for `scipy.linalg`. `__all__` lists the functions that have derivatives."""

import scipy.linalg as _original

from tapelib.scipy import _declare
from tapelib.scipy._linalg.matrices import (
    block_diag,
    circulant,
    det,
    eigh,
    eigvalsh,
    expm,
    hankel,
    norm,
    sqrtm,
    svdvals,
    toeplitz,
)
from tapelib.scipy._linalg.solvers import (
    cho_factor,
    cho_solve,
    cholesky,
    inv,
    lu_factor,
    lu_solve,
    solve,
    solve_banded,
    solve_continuous_lyapunov,
    solve_sylvester,
    solve_triangular,
)

__all__ = [
    "block_diag",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "circulant",
    "det",
    "eigh",
    "eigvalsh",
    "expm",
    "hankel",
    "inv",
    "lu_factor",
    "lu_solve",
    "norm",
    "solve",
    "solve_banded",
    "solve_continuous_lyapunov",
    "solve_sylvester",
    "solve_triangular",
    "sqrtm",
    "svdvals",
    "toeplitz",
]
__getattr__ = _declare.passing_through(_original, __name__)
