"""`scipy.fftpack`, the older interface, in terms of `scipy.fft`."""

import functools
from typing import Any

import numpy as np
import scipy.fft
from scipy import fftpack

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.following.calls import run_followed
from tapelib.scipy._declare import stock


def _fourier(name: str, *args: Any, **options: Any) -> Array:
    options.pop("overwrite_x", None)
    return run_followed(getattr(scipy.fft, name), *args[:3], **_renamed(options))


def _trigonometric(name: str, x: Any, type: int = 2, *args: Any, **options: Any) -> Array:
    """Here an inverse is the transform of the inverse type, and is not divided by the length."""
    kind = {2: 3, 3: 2}.get(type, type) if name.startswith("i") else type
    forward = getattr(scipy.fft, name.removeprefix("i"))
    return run_followed(forward, x, kind, *args, **_renamed(options))


def _renamed(options: dict[str, Any]) -> dict[str, Any]:
    return {"s" if name == "shape" else name: value for name, value in options.items()}


for _name in ("fft", "ifft", "fft2", "ifft2", "fftn", "ifftn"):
    stock(getattr(fftpack, _name))(functools.partial(_fourier, _name))
for _name in ("dct", "idct", "dst", "idst", "dctn", "idctn", "dstn", "idstn"):
    stock(getattr(fftpack, _name))(functools.partial(_trigonometric, _name))


@stock(fftpack.rfft)
def _rfft(x: Any, n: Any = None, axis: int = -1, overwrite_x: bool = False) -> Array:
    """The parts of the spectrum in turn, without the imaginary ones that are always zero."""
    x = np.moveaxis(_real(x), axis, -1)
    spectrum = np.fft.rfft(x, n)
    parts = np.stack([spectrum.real, spectrum.imag], -1).reshape(*x.shape[:-1], -1)
    return np.moveaxis(parts[..., np.r_[0, 2 : (n or x.shape[-1]) + 1]], -1, axis)


@stock(fftpack.irfft)
def _irfft(x: Any, n: Any = None, axis: int = -1, overwrite_x: bool = False) -> Array:
    x = np.moveaxis(_real(x), axis, -1)[..., :n]
    size = n or x.shape[-1]
    zeros = np.zeros((*x.shape[:-1], size), x.dtype)
    parts = np.concatenate([x[..., :1], zeros[..., :1], x[..., 1:], zeros], -1)
    parts = parts[..., : size // 2 * 2 + 2]
    return np.moveaxis(np.fft.irfft(parts[..., ::2] + 1j * parts[..., 1::2], size), -1, axis)


def _real(x: Any) -> Array:
    if (x := as_array(x)).dtype.kind == "c":
        raise TypeError("x must be a real sequence")
    return x
