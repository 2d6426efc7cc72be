"""The NumPy functions that kernels call, on CuPy arrays, with the arguments that kernels give."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

from tapelib.ops.arrays.shapes import along
from tapelib.runtime.gpu.linalg import LINALG
from tapelib.runtime.gpu.memory import Declined, Raw, alike, on_card, promoted, strided
from tapelib.runtime.gpu.ufuncs import accumulate, call, reduce

# The most products that a convolution keeps in memory at once.
_PRODUCTS_AT_ONCE = 1 << 24


def _where(condition: Raw, x: Raw, y: Raw) -> Raw:
    return cupy.where(on_card(condition, bool), *alike(x, y))


def _of_flags(ufunc: np.ufunc) -> Callable[..., Raw]:
    return lambda x, axis=None, keepdims=False: reduce(
        ufunc, on_card(x, bool), axis, keepdims=keepdims
    )


def _ordered(x: Raw) -> Raw:
    """CuPy has more than one way to order an array, and they differ in where they put a NaN."""
    if x.dtype.kind == "c" or (x.dtype.kind == "f" and cupy.isnan(x).any()):
        raise Declined
    return x


def _argsort(x: Raw, axis: int, descending: Any = None, **algorithm: Any) -> Raw:
    if descending:
        raise Declined
    return _ordered(x).argsort(axis, kind="stable")


def _searchsorted(table: Raw, x: Raw, side: str = "left", sorter: None = None) -> Raw:
    return cupy.searchsorted(*map(_ordered, alike(table, x)), side)


def _isclose(
    x: Raw, y: Raw, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Raw:
    x, y = (on_card(each, promoted(x, y, 1.0)) for each in (x, y))
    close = ((abs(x - y) <= atol + rtol * abs(y)) & cupy.isfinite(y)) | (x == y)
    return close | (cupy.isnan(x) & cupy.isnan(y)) if equal_nan else close


def _round(x: Raw, decimals: int) -> Raw:
    if x.dtype.char not in "fd":
        raise Declined
    scale = x.dtype.type(10.0 ** abs(decimals))
    return cupy.rint(x * scale) / scale if decimals >= 0 else cupy.rint(x / scale) * scale


def _sliding_windows(x: Raw, width: int, axis: int) -> Raw:
    shape = list(x.shape)
    shape[axis] -= width - 1
    return strided(x, (*shape, width), x.dtype, 0, (*x.strides, x.strides[axis]))


def _convolve(x: Raw, y: Raw, mode: str) -> Raw:
    """CuPy's goes by FFT, which spreads a NaN to every result and drowns the small ones."""
    taps, signal = sorted(alike(x, y), key=len)
    width = len(taps)
    before = {"full": width - 1, "same": width // 2, "valid": 0}[mode]
    after = {"full": width - 1, "same": (width - 1) // 2, "valid": 0}[mode]
    if before and not cupy.isfinite(taps).all():
        raise Declined  # They would meet the zeros of the padding.
    padded = cupy.zeros(before + len(signal) + after, signal.dtype)
    padded[before : before + len(signal)] = signal
    windows, rows = _sliding_windows(padded, width, 0), max(1, _PRODUCTS_AT_ONCE // width)
    sums = [(windows[n : n + rows] * taps[::-1]).sum(1) for n in range(0, len(windows), rows)]
    return on_card(cupy.concatenate(sums), signal.dtype)


def _irfft(x: Raw, n: int, axis: int, norm: str) -> Raw:
    # NumPy ignores the imaginary parts that a real signal cannot have. cuFFT requires zeros.
    x = x.astype(promoted(x, 1j))
    x.imag[along(axis, slice(1))] = 0
    if n % 2 == 0:
        x.imag[along(axis, slice(n // 2, None))] = 0
    return cupy.fft.irfft(x, n, axis, norm)


def _joining(function: Callable[..., Raw]) -> Callable[..., Raw]:
    return lambda arrays, axis=0: function(alike(*arrays), axis)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **LINALG,
    np.all: _of_flags(np.logical_and),
    np.angle: lambda x: call(np.arctan2, x.imag, x.real),
    np.any: _of_flags(np.logical_or),
    np.argmax: lambda x, axis, keepdims=False: _ordered(x).argmax(axis, keepdims=keepdims),
    np.argmin: lambda x, axis, keepdims=False: _ordered(x).argmin(axis, keepdims=keepdims),
    np.argsort: _argsort,
    np.broadcast_to: cupy.broadcast_to,
    # CuPy's own ignores a bound that is NaN.
    np.clip: lambda x, low, high: call(np.minimum, call(np.maximum, x, low), high),
    np.concatenate: _joining(cupy.concatenate),
    np.convolve: _convolve,
    np.count_nonzero: _of_flags(np.add),
    np.cumprod: partial(accumulate, np.multiply),
    np.cumsum: partial(accumulate, np.add),
    np.einsum: cupy.einsum,
    np.fft.fft: cupy.fft.fft,
    np.fft.ifft: cupy.fft.ifft,
    np.fft.irfft: _irfft,
    np.fft.rfft: cupy.fft.rfft,
    np.full_like: lambda x, value: cupy.full(x.shape, value, x.dtype),
    np.imag: lambda x: x.imag,
    np.isclose: _isclose,
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.lib.stride_tricks.sliding_window_view: _sliding_windows,
    np.linalg.norm: lambda x: cupy.sqrt(cupy.square(abs(on_card(x, promoted(x, 1.0)))).sum()),
    np.max: partial(reduce, np.maximum),
    np.ones_like: lambda x: cupy.full(x.shape, 1, x.dtype),
    np.real: lambda x: x.real,
    np.reshape: lambda x, shape: x.reshape(shape),
    np.result_type: promoted,
    np.roll: cupy.roll,
    np.round: _round,
    np.searchsorted: _searchsorted,
    np.shape: lambda x: x.shape,
    np.stack: _joining(cupy.stack),
    np.where: _where,
    np.zeros: cupy.zeros,
    np.zeros_like: lambda x: cupy.zeros(x.shape, x.dtype),
}
