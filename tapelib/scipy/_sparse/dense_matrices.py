"""What a `spmatrix` gives in place of an array: an `np.matrix`, for which `*` is a product."""

from typing import Any

import numpy as np
from scipy import sparse

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.core.tensor import Tensor, call_on_tensors
from tapelib.plumbing import nest
from tapelib.scipy._declare import refusal

# NumPy's functions that give for a matrix what they give for its array.
_INDIFFERENT = {np.array, np.asarray, np.diag, np.ravel, np.shape, np.size, np.trace}


def as_in(source: Any, result: Any) -> Any:
    """A dense result, of the kind that goes with a sparse matrix."""
    is_matrix = isinstance(source, sparse.spmatrix) and np.ndim(result) == 2
    return DenseMatrix(result) if is_matrix and isinstance(result, Tensor) else result


class DenseMatrix(nest.Wrapper):
    def __init__(self, array: Array) -> None:
        self.A, self.ndim = array, 2

    def _inner(self) -> Array:
        return self.A

    def _around(self, inner: Any) -> Any:
        return np.asmatrix(inner) if isinstance(inner, np.ndarray) else DenseMatrix(inner)

    shape = property(lambda self: self.A.shape)
    dtype = property(lambda self: self.A.dtype)
    A1 = property(lambda self: self.A.ravel())
    T = property(lambda self: DenseMatrix(self.A.T))

    def ravel(self) -> "DenseMatrix":
        return DenseMatrix(self.A.reshape(1, -1))

    flatten = ravel

    def sum(self, axis: Any = None) -> Any:
        return self.A.sum() if axis is None else DenseMatrix(self.A.sum(axis, keepdims=True))

    def __getitem__(self, index: Any) -> Any:
        if (part := self.A[index]).ndim != 1:
            return DenseMatrix(part) if part.ndim else part
        is_column = type(index) is tuple and isinstance(index[-1], int | np.integer)
        return DenseMatrix(part[:, None] if is_column else part[None])

    def __mul__(self, other: Any) -> Any:
        return self @ other if np.ndim(other) else DenseMatrix(self.A * other)

    def __rmul__(self, other: Any) -> Any:
        return np.matmul(other, self) if np.ndim(other) else DenseMatrix(other * self.A)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # An array on the left hands `*` over as `multiply`, which here would mean either product.
        if method != "__call__" or kwargs or (ufunc is np.multiply and all(map(np.ndim, inputs))):
            return self.__getattr__(ufunc.__name__)
        return DenseMatrix(
            np.atleast_2d(
                ufunc(*[as_array(np.asarray(x) if type(x) is np.matrix else x) for x in inputs])
            )
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.ndim:
            return 2
        if function is np.sum:
            return self.sum(*args[1:], **kwargs)
        if function not in _INDIFFERENT:
            return self.__getattr__(function.__name__)
        return call_on_tensors(function, (self.A, *args[1:]), kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        error = refusal(f"{name} of an np.matrix")
        error.add_note("Take np.asarray of the matrix first, or use toarray() for todense().")
        raise error


for _name, _ufunc in {
    "add": np.add,
    "sub": np.subtract,
    "truediv": np.divide,
    "matmul": np.matmul,
}.items():
    setattr(DenseMatrix, f"__{_name}__", lambda self, other, f=_ufunc: f(self, other))
    setattr(DenseMatrix, f"__r{_name}__", lambda self, other, f=_ufunc: f(other, self))
