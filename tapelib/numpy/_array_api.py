"""The namespace of the Array API standard, which `Tensor.__array_namespace__` returns.

It is `tapelib.numpy` with two differences. Every array that comes back is a Tensor, integer and
boolean ones too, because libraries refuse to mix arrays of two namespaces. And the functions take
the standard's keywords where NumPy's do not.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

import tapelib.numpy as drop_in
from tapelib.core.conversions import NoSharing
from tapelib.core.devices import CPU, runtime
from tapelib.core.op import Array
from tapelib.core.opaque import is_scalar
from tapelib.core.operands import as_array
from tapelib.core.overrides import load
from tapelib.core.tensor import Tensor, is_default_device, new_tensor
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import copy_mode
from tapelib.ops.arrays import shapes
from tapelib.plumbing import nest

__array_api_version__ = np.__array_api_version__

_AS_IN_NUMPY = """
    bool complex64 complex128 e float32 float64 inf int8 int16 int32 int64 isdtype nan newaxis pi
    uint8 uint16 uint32 uint64 broadcast_shapes
"""
_FUNCTIONS = """
    abs acos acosh add all any arange argmax argmin asin asinh astype atan atan2 atanh
    bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
    broadcast_arrays broadcast_to can_cast ceil concat conj copysign cos cosh count_nonzero
    cumulative_prod cumulative_sum diff divide empty empty_like equal exp expand_dims expm1 eye
    flip floor floor_divide full full_like greater greater_equal hypot imag isfinite
    isin isinf isnan less less_equal linspace log log10 log1p log2 logaddexp logical_and
    logical_not logical_or logical_xor matmul matrix_transpose max maximum mean meshgrid min
    minimum moveaxis multiply negative nextafter nonzero not_equal ones ones_like permute_dims
    positive pow prod real reciprocal remainder repeat reshape result_type roll round searchsorted
    sign signbit sin sinh sqrt square squeeze stack std subtract sum take tan tanh tensordot tile
    tril triu trunc unique_all unique_counts unique_inverse unique_values unstack var where
    zeros zeros_like
"""
_LINALG = """
    cholesky cross det diagonal eig eigh eigvals eigvalsh inv matmul matrix_norm matrix_power
    matrix_rank matrix_transpose outer pinv qr slogdet solve svd svdvals tensordot trace vecdot
    vector_norm
"""
_FFT = "fft fftn fftshift hfft ifft ifftn ifftshift ihfft irfft irfftn rfft rfftn"

_NO_SHARING = "A Tensor cannot share the memory of another array: allow a copy."


def _tensor_if_array(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        return new_tensor(as_array(np.array(value)))
    # The standard has no scalars, and libraries assign to the 0-d result of a reduction.
    if type(value) is Tensor and is_scalar(value._value):
        return shapes.copy(value, "C")
    return value


def _check_device(name: Any) -> None:
    if name is not None and not is_default_device(name):
        runtime().block(name)


def _standard(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def conforming(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        result = nest.map_leaves(_tensor_if_array, function(*args, **kwargs))
        return result if device is None else result.to_device(device)

    return conforming


def _functions(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: _standard(getattr(module, name)) for name in names.split()}


def _frequencies(function: Callable[..., Any]) -> Callable[..., Any]:
    def frequencies(n: int, /, *, d: Any = 1.0, dtype: Any = None) -> Array:
        if dtype is not None and not np.isdtype(np.dtype(dtype), "real floating"):
            raise InvalidValueError(f"Frequencies need a real floating dtype, not {dtype}.")
        return function(n, d).astype(dtype or float)

    return _standard(frequencies)


linalg = SimpleNamespace(**_functions(drop_in.linalg, _LINALG))
fft = SimpleNamespace(
    **_functions(drop_in.fft, _FFT),
    fftfreq=_frequencies(drop_in.fft.fftfreq),
    rfftfreq=_frequencies(drop_in.fft.rfftfreq),
)


@_standard
def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    if not descending:
        return np.argsort(x, axis, stable=stable)
    # Reversing both before and after keeps equal elements in their order.
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=stable), axis)


@_standard
def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    return np.take_along_axis(x, argsort(x, axis=axis, descending=descending, stable=stable), axis)


@_standard
def clip(x: Any, /, min: Any = None, max: Any = None) -> Array:
    # Unlike NumPy, the standard gives the bounds no say in the dtype.
    x = as_array(x)
    return drop_in.clip(x, min, max).astype(x.dtype, copy=False)


@_standard
def asarray(obj: Any, /, dtype: Any = None, *, copy: Any = None, **options: Any) -> Array:
    if copy_mode(copy) is False and not isinstance(obj, Tensor):
        raise InvalidValueError(_NO_SHARING)
    return drop_in.asarray(obj, dtype, copy=copy, **options)


@_standard
def from_dlpack(x: Any, /, *, copy: bool | None = None) -> Array:
    if copy_mode(copy) is False:
        raise NoSharing(_NO_SHARING)
    return np.from_dlpack(x)


@_standard
def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Array:
    return np.take_along_axis(x, indices, axis)


def _dtype_of(kind: Any) -> Any:
    return kind.dtype if isinstance(kind, (Tensor, np.ndarray)) else kind


class finfo:
    """NumPy's limits as Python numbers, which widen no array that they meet."""

    def __init__(self, type: Any, /) -> None:
        self._limits = np.finfo(_dtype_of(type))

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "_limits"), name)
        return value.item() if isinstance(value, np.generic) else value


def iinfo(type: Any, /) -> Any:
    return np.iinfo(_dtype_of(type))


class __array_namespace_info__:
    """NumPy's answers, for tapelib's device."""

    _numpy = np.__array_namespace_info__()

    def capabilities(self) -> Any:
        return self._numpy.capabilities()

    def default_device(self) -> str:
        return CPU

    def devices(self) -> tuple[str, ...]:
        return tuple(load("runtime").Context.current().devices())

    def default_dtypes(self, *, device: Any = None) -> Any:
        _check_device(device)
        return self._numpy.default_dtypes()

    def dtypes(self, *, device: Any = None, kind: Any = None) -> Any:
        _check_device(device)
        return self._numpy.dtypes(kind=kind)


# Served by `__getattr__`: as globals, `bool`, `abs` and others would hide Python's own.
_NAMES = {name: getattr(np, name) for name in _AS_IN_NUMPY.split()}
_NAMES |= _functions(drop_in, _FUNCTIONS) | {"vecdot": linalg.vecdot}
# Not in the standard, but xarray looks for them here.
_NAMES |= _functions(drop_in, "einsum pad")

__all__ = [
    "argsort",
    "asarray",
    "clip",
    "fft",
    "finfo",
    "from_dlpack",
    "iinfo",
    "linalg",
    "sort",
    "take_along_axis",
]
__all__ += _NAMES


@functools.cache
def _special() -> SimpleNamespace:
    """Where SciPy looks for a library's own version of a function of `scipy.special`.

    A name that led back to SciPy's function would make that call itself without end.
    """
    module = load("scipy.special")
    return SimpleNamespace(**{name: getattr(module, name) for name in module.__all__})


def __getattr__(name: str) -> Any:
    if name in _NAMES:
        return _NAMES[name]
    if name == "special" and sys.modules.get("scipy.special") is not None:
        return _special()
    if name == "lib":
        # xarray looks for `sliding_window_view` there.
        return np.lib
    raise AttributeError(f"The Array API standard has no name {name!r}; see tapelib.numpy.")
