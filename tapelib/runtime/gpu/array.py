"""`CardArray`: CuPy's memory with NumPy's behaviour, for kernels that were written for NumPy."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import cupy
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tapelib.core.keys import Shape
from tapelib.runtime.gpu.functions import FUNCTIONS
from tapelib.runtime.gpu.indexing import checked, write
from tapelib.runtime.gpu.memory import Declined, Raw, is_supported
from tapelib.runtime.gpu.ufuncs import METHODS


def unwrapped(x: Any) -> Any:
    if type(x) is CardArray:
        return x.raw
    return type(x)(map(unwrapped, x)) if type(x) in (tuple, list) else x


def wrapped(x: Any) -> Any:
    if isinstance(x, cupy.ndarray):
        return CardArray(x)
    return tuple(map(wrapped, x)) if type(x) is tuple else x


def _as_in_cupy(name: str) -> Callable[..., Any]:
    return lambda self, *args: CardArray(getattr(self.raw, name)(*args))


def _as_function(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **options: function(self, *args, **options)


class CardArray(NDArrayOperatorsMixin):
    """It has only what is known to agree with NumPy. For anything else it raises.

    A 0-d one stands for a NumPy scalar too. NumPy arrays that meet it are copied to the card.
    """

    __slots__ = ("raw",)

    def __init__(self, raw: Raw) -> None:
        self.raw = raw

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Declined

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method not in METHODS:
            raise Declined
        (out,) = options.pop("out", [None])
        result = wrapped(METHODS[method](ufunc, *unwrapped(inputs), **options))
        if out is None:
            return result
        out[...] = result
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function not in FUNCTIONS:
            raise Declined
        return wrapped(FUNCTIONS[function](*unwrapped(args), **options))

    def __getitem__(self, index: Any) -> "CardArray":
        return CardArray(self.raw[checked(unwrapped(index), self.shape)])

    def __setitem__(self, index: Any, value: Any) -> None:
        write(self.raw, unwrapped(index), unwrapped(value))

    def __len__(self) -> int:
        return len(self.raw)

    def __iter__(self) -> Iterator["CardArray"]:
        return map(CardArray, self.raw)

    def __bool__(self) -> bool:
        """This waits for the card."""
        return bool(self.raw)

    @property
    def shape(self) -> Shape:
        return self.raw.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.raw.dtype

    def astype(self, dtype: Any) -> "CardArray":
        if not is_supported(np.dtype(dtype)):
            raise Declined
        return CardArray(self.raw.astype(dtype))

    ndim = property(lambda self: self.raw.ndim)
    size = property(lambda self: self.raw.size)
    strides = property(lambda self: self.raw.strides)
    flags = property(lambda self: self.raw.flags)
    real = property(np.real)
    imag = property(np.imag)
    mT = property(lambda self: self.swapaxes(-1, -2))

    copy = _as_in_cupy("copy")
    diagonal = _as_in_cupy("diagonal")
    reshape = _as_in_cupy("reshape")
    swapaxes = _as_in_cupy("swapaxes")
    transpose = _as_in_cupy("transpose")

    all = _as_function(np.all)
    any = _as_function(np.any)
    conj = conjugate = _as_function(np.conjugate)
    max = _as_function(np.max)
    # Kernels use it only for vectors and matrices.
    dot = _as_function(np.matmul)
