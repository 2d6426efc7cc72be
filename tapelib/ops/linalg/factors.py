"""Solving with a large matrix whose LU factors are kept, so that the backward pass has them too.

`numpy.linalg` gives no factors, so the LAPACK of its wheels is called directly. SciPy's would do,
but its threads and NumPy's, when used in turn, make each other several times slower.
"""

import ctypes
import functools
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.devices import IN_USE
from tapelib.core.op import Array
from tapelib.core.tensor import Tensor
from tapelib.ops.declaring.batching import solving
from tapelib.ops.declaring.declare import OpFunction, general
from tapelib.ops.linalg import systems, triangular
from tapelib.ops.linalg.matmul import adjoint, product
from tapelib.ops.results.inference import Allowed
from tapelib.ops.results.matrices import gufunc
from tapelib.ops.results.params import FLAG

# Below this, a second factorisation takes no longer than these calls do.
_LEAST_SIZE = 64
_PREFIXES = {np.dtype(float): "d", np.dtype(complex): "z"}


@functools.cache
def numpys_lapack(name: str) -> Any:
    """The function, whose integers have 64 bits. None if NumPy was built with another library."""
    # Except on Windows, a symbol is also looked for in the libraries that this one links to.
    library = ctypes.CDLL(np.linalg._umath_linalg.__file__)
    return getattr(library, f"scipy_{name}_64_", None)


def _call(name: str, dtype: np.dtype[Any], *arguments: Any) -> int:
    """Fortran takes everything by address, and gives its status in a last argument."""
    arrays = [np.asarray(x, np.int64) if type(x) is int else np.asarray(x) for x in (*arguments, 0)]
    numpys_lapack(_PREFIXES[dtype] + name)(*[ctypes.c_void_p(x.ctypes.data) for x in arrays])
    return int(arrays[-1])


class Factors:
    def __init__(self, a: Array) -> None:
        self._packed, self._pivots, size = a.copy("F"), np.empty(len(a), np.int64), len(a)
        self.is_singular = _call("getrf", a.dtype, size, size, self._packed, size, self._pivots) > 0

    def fit(self, b: Array) -> bool:
        """LAPACK checks nothing. The inference of types, for one, tries a kernel on tiny arrays."""
        packed = self._packed
        is_alike = type(b) is np.ndarray and b.shape[:-1] == packed.shape[:1] and b.size > 0
        return is_alike and np.result_type(packed, b) == packed.dtype

    def solved(self, b: Array, by_adjoint: bool) -> Array:
        packed, size = self._packed, len(self._packed)
        x, form = np.array(b, packed.dtype, order="F"), b"C" if by_adjoint else b"N"
        _call("getrs", x.dtype, form, size, x.shape[1], packed, size, self._pivots, x, size)
        return np.ascontiguousarray(x)


def _kernel(a: Array, b: Array, factors: Factors, by_adjoint: bool, in_rule: bool) -> Array:
    if factors.fit(b):
        x = factors.solved(b, by_adjoint)
    else:
        x = np.linalg.solve(a.conj().mT if by_adjoint else a, b)
    return systems.zero_columns_win(x, b) if in_rule else x


def _share_of_matrix(shared: Array, out: Array, by_adjoint: bool) -> Array:
    return product(-out, adjoint(shared)) if by_adjoint else product(-shared, adjoint(out))


_solve: OpFunction = general(
    "solve_by_factors",
    _kernel,
    "a, b; factors, by_adjoint, in_rule",
    common=lambda g, a, factors, by_adjoint: _solve(a, g, factors, not by_adjoint, True),
    vjp=(_share_of_matrix, lambda shared: shared),
    jvp=(
        lambda t, a, out, factors, by_adjoint: _solve(
            a, -product(adjoint(t) if by_adjoint else t, out), factors, by_adjoint, True
        ),
        lambda t, a, factors, by_adjoint: _solve(a, t, factors, by_adjoint, True),
    ),
    result=gufunc("(n,n),(n,k)->(n,k)", Allowed("factors", Factors.__instancecheck__), FLAG, FLAG),
    batch=solving,
    samples=None,
)


def solve(a: Array, b: Array) -> Array:
    """`systems.solve`, by factors if that spares a tape a second factorisation."""
    if IN_USE or not current().entrance.keeps_factors or b.ndim != 2:
        return systems.solve(a, b)
    matrix = a._read()._value if isinstance(a, Tensor) else a
    is_worth_it = (
        type(matrix) is np.ndarray
        and matrix.shape == (len(b), len(b))
        and len(b) >= _LEAST_SIZE
        and matrix.dtype in _PREFIXES
        and triangular.side_of(matrix) is None
        and numpys_lapack("dgetrf")
    )
    if not is_worth_it or (factors := Factors(matrix)).is_singular:
        return systems.solve(a, b)
    return _solve(a, b, factors, False, False)
