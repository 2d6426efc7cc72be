"""`scipy.fft`. Its Fourier transforms are NumPy's, and its cosine and sine transforms are ops."""

import functools
from typing import Any

import numpy as np
import scipy.fft

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.errors import InvalidValueError
from tapelib.following.stakes import is_at_stake
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.fourier import OPPOSITE_NORM
from tapelib.ops.declaring.declare import OpFunction, linear
from tapelib.ops.declaring.table import call
from tapelib.ops.results.basic import same_shape
from tapelib.ops.results.params import AXIS, FLAG, between
from tapelib.scipy._declare import stock
from tapelib.scipy._values import double


def _axes(x: Array, s: Any, axes: Any) -> tuple[Any, list[int]]:
    """The lengths and axes of a transform, as sequences."""
    s = None if s is None else np.atleast_1d(s).tolist()
    return s, [*range(-len(s or x.shape), 0)] if axes is None else np.atleast_1d(axes).tolist()


def _along_one(
    name: str, x: Any, n: Any = None, axis: Any = -1, norm: Any = None, *_: Any, **__: Any
) -> Array:
    return getattr(np.fft, name)(as_array(x), n, axis, norm)


def _along_several(
    name: str, x: Any, s: Any = None, axes: Any = None, norm: Any = None, *_: Any, **__: Any
) -> Array:
    x = as_array(x)
    s, axes = _axes(x, s, (-2, -1) if axes is None and name.endswith("2") else axes)
    opposite: Any = OPPOSITE_NORM.get(norm or "backward", norm)
    if name.startswith("h"):
        return np.fft.irfftn(np.conj(x), s, axes, opposite)
    if name.startswith("ih"):
        return np.conj(np.fft.rfftn(x, s, axes, opposite))
    return getattr(np.fft, f"{name[:-1]}n")(x, s, axes, norm)


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    stock(getattr(scipy.fft, _name))(functools.partial(_along_one, _name))
    for _several in (f"{_name}2", f"{_name}n"):
        stock(getattr(scipy.fft, _several))(functools.partial(_along_several, _several))

# By the type of a transform, that of its inverse.
_INVERSE = {1: 1, 2: 3, 3: 2, 4: 4}


def _weights(size: int, kind: int, is_sine: bool) -> Array:
    """Without a norm, a transform gives some entries of its input half the weight."""
    weights = np.ones(size)
    weights[{(1, False): [0, -1], (3, False): [0], (3, True): [-1]}.get((kind, is_sine), [])] = 0.5
    return weights


def _scaled(x: Array, factors: Array, axis: int) -> Array:
    return x * factors.astype(np.finfo(x.dtype).dtype).reshape(-1, *[1] * (x.ndim - axis - 1))


def _transposed(g: Array, axis: int, kind: int, is_sine: bool) -> Array:
    size, inverse = g.shape[axis], _INVERSE[kind]
    spread = _scaled(g, 1 / _weights(size, inverse, is_sine), axis)
    return _scaled(_waves(spread, axis, inverse, is_sine), _weights(size, kind, is_sine), axis)


_waves: OpFunction = linear(
    "scipy.fft.trigonometric",
    lambda x, axis, kind, is_sine: (scipy.fft.dst if is_sine else scipy.fft.dct)(
        x, kind, axis=axis
    ),
    "x; axis, kind, is_sine",
    transpose=_transposed,
    result=same_shape(AXIS, between(1, 4), FLAG)._replace(
        function=lambda use: use.typed(use.shapes[0], tiny=[(2,)], params=(0, 2, False))
    ),
    samples=lambda draw: [call(draw(3, 2), 0, kind, kind % 2 == 0) for kind in _INVERSE],
)


def _trigonometric(
    name: str,
    x: Any,
    type: int = 2,
    n: Any = None,
    axis: int = -1,
    norm: Any = None,
    overwrite_x: bool = False,
    workers: Any = None,
    orthogonalize: Any = None,
) -> Array:
    x, is_sine = as_array(x), name.endswith("st")
    # For SciPy's own errors.
    getattr(scipy.fft, name)(np.zeros(2), type, norm=norm)
    x, axis = x if x.dtype.char in "fdFD" else double(x), range(x.ndim)[axis]
    size = x.shape[axis] if n is None else n
    if size < 1:
        raise InvalidValueError(f"invalid number of data points ({size}) specified")
    padding = [(0, max(size - x.shape[axis], 0) * (k == axis)) for k in range(x.ndim)]
    x = np.pad(x, padding)[shapes.along(axis, slice(size))] if size != x.shape[axis] else x
    kind, norm = type, norm or "backward"
    if name.startswith("i"):
        kind, norm = _INVERSE[kind], OPPOSITE_NORM[norm]
    period = 2 * (size + (kind == 1) * (1 if is_sine else -1))
    before, after = np.ones(size), np.ones(size)
    if norm == "ortho" if orthogonalize is None else orthogonalize:
        before = _weights(size, kind, is_sine) ** -0.5
        after = _weights(size, _INVERSE[kind], is_sine) ** 0.5
    after /= period ** {"backward": 0, "ortho": 0.5, "forward": 1}[norm]
    return _scaled(_waves(_scaled(x, before, axis), axis, kind, is_sine), after, axis)


def _trigonometric_along_several(
    name: str, x: Any, type: int = 2, s: Any = None, axes: Any = None, *rest: Any, **options: Any
) -> Array:
    x = as_array(x)
    s, axes = _axes(x, s, axes)
    for n, axis in zip(s or [-1] * len(axes), axes, strict=True):
        x = _trigonometric(name, x, type, None if n == -1 else n, axis, *rest, **options)
    return x


for _name in ("dct", "idct", "dst", "idst"):
    stock(getattr(scipy.fft, _name))(functools.partial(_trigonometric, _name))
    stock(getattr(scipy.fft, f"{_name}n"))(functools.partial(_trigonometric_along_several, _name))


def _hankel(original: Any, a: Any, dln: Any, mu: Any, offset: Any = 0.0, bias: Any = 0.0) -> Array:
    """Entry (i, j) of its matrix is rⁱ⁺ʲ h[(i + j) % n], so the first column gives all of it."""
    if is_at_stake((dln, mu, offset, bias)):
        unsupported("anything but the data tracked")
    a = double(a)
    size, sign = a.shape[-1], -1 if original is scipy.fft.fht else 1
    powers = np.exp(sign * bias * dln * np.arange(size))
    response = original(np.eye(1, size)[0], dln, mu, offset, bias) / powers
    return powers * np.fft.irfft(np.fft.rfft(response) * np.conj(np.fft.rfft(a * powers)), size)


for _original in (scipy.fft.fht, scipy.fft.ifht):
    stock(_original)(functools.partial(_hankel, _original))
