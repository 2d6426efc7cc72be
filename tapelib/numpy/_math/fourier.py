"""`numpy.fft`. Every transform is a series of transforms along one axis."""

import operator
import warnings
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapelib.core.op import Array
from tapelib.core.operands import as_array, as_operand
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.declare import composite
from tapelib.ops.arrays import fourier
from tapelib.ops.declaring.declare import OpFunction
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.table import POSITIVE, Draw, Sample, call


def _checked_norm(norm: Any) -> str:
    if norm is not None and norm not in fourier.OPPOSITE_NORM:
        raise InvalidValueError(f"norm must be 'backward', 'ortho' or 'forward', not {norm!r}.")
    return norm or "backward"


def _along(op: OpFunction, a: Array, n: Any, axis: Any, norm: Any) -> Array:
    axis = normalize_axis_index(axis, a.ndim)
    if n is None:
        n = 2 * (a.shape[axis] - 1) if op is fourier.irfft else a.shape[axis]
    return op(a, operator.index(n), axis, _checked_norm(norm))


def _samples(draw: Draw) -> list[Sample]:
    return [call(draw(5)), call(draw(3, 2), 6, 0, "ortho"), call(draw(2, 4), n=3, norm="forward")]


def _declare_one_axis(function: Any, op: OpFunction) -> None:
    @composite(function, samples=_samples, real_only=op is fourier.rfft)
    def transform(
        a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None
    ) -> Array:
        return _along(op, as_array(a), n, axis, norm)


@composite(np.fft.hfft, samples=_samples)
def hfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Array:
    norm = fourier.OPPOSITE_NORM[_checked_norm(norm)]
    return _along(fourier.irfft, conjugate(as_array(a)), n, axis, norm)


@composite(np.fft.ihfft, samples=_samples, real_only=True)
def ihfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Array:
    norm = fourier.OPPOSITE_NORM[_checked_norm(norm)]
    return conjugate(_along(fourier.rfft, as_array(a), n, axis, norm))


def _lengths_and_axes(a: Array, s: Any, axes: Any, op: OpFunction) -> list[tuple[Any, Any]]:
    if s is None:
        axes = range(a.ndim) if axes is None else axes
        s = [a.shape[axis] for axis in axes]
        if op is fourier.irfft and s:
            s[-1] = 2 * (s[-1] - 1)
    elif axes is None:
        message = "`axes` should not be `None` if `s` is not `None` (deprecated in NumPy 2.0)."
        warnings.warn(message, DeprecationWarning, stacklevel=2)
        axes = range(-len(s), 0)
    if len(s) != len(axes):
        raise InvalidValueError(f"s={s} and axes={axes} must have the same length.")
    if any(n is None for n in s):
        message = "Passing an array containing `None` values to `s` is deprecated in NumPy 2.0."
        warnings.warn(message, DeprecationWarning, stacklevel=2)
    return [(a.shape[axis] if n == -1 else n, axis) for n, axis in zip(s, axes, strict=True)]


def _several_axes_samples(draw: Draw) -> list[Sample]:
    return [
        call(draw(2, 3, 3)),
        call(draw(3, 2, 2), (3, 2), (2, 0), "ortho"),
        call(draw(2, 3), s=[-1, 5], axes=[0, 1]),
    ]


def _declare_several_axes(function: Any, op: OpFunction, default_axes: Any) -> None:
    @composite(function, samples=_several_axes_samples, real_only=op is fourier.rfft)
    def transform(
        a: Any, s: Any = None, axes: Any = default_axes, norm: Any = None, out: Any = None
    ) -> Array:
        a = as_array(a)
        steps = _lengths_and_axes(a, s, axes, op)
        if not steps:
            # Whether that is an error, deprecated or the identity depends on NumPy's version.
            function(np.zeros(()), axes=())
            return a
        # The real side of a real transform belongs to the last of the axes.
        if op is fourier.irfft:
            for n, axis in steps[:-1]:
                a = _along(fourier.ifft, a, n, axis, norm)
            return _along(op, a, *steps[-1], norm)
        if op is fourier.rfft:
            a = _along(op, a, *steps.pop(), norm)
        for n, axis in reversed(steps):
            a = _along(fourier.fft if op is fourier.rfft else op, a, n, axis, norm)
        return a


for _name in ("fft", "ifft", "rfft", "irfft"):
    _op = getattr(fourier, _name)
    _declare_one_axis(getattr(np.fft, _name), _op)
    _declare_several_axes(getattr(np.fft, _name + "2"), _op, (-2, -1))
    _declare_several_axes(getattr(np.fft, _name + "n"), _op, None)


def _declare_shift(function: Any, sign: int) -> None:
    @composite(
        function,
        samples=lambda draw: [call(draw(3, 4)), call(draw(2, 5), -1), call(draw(3, 2), axes=[0])],
    )
    def shift(x: Any, axes: Any = None) -> Array:
        x = as_array(x)
        axes = range(x.ndim) if axes is None else axes if np.iterable(axes) else [axes]
        return np.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], list(axes))


_declare_shift(np.fft.fftshift, 1)
_declare_shift(np.fft.ifftshift, -1)


def _declare_frequencies(function: Any) -> None:
    @composite(function, samples=lambda draw: [call(n, draw(domain=POSITIVE)) for n in (4, 5)])
    def frequencies(n: Any, d: Any = 1.0, device: Any = None) -> Array:
        n = operator.index(n)
        cycles = np.rint(function(n, device=device) * n)
        return cycles * (1.0 / (n * as_operand(d)))


_declare_frequencies(np.fft.fftfreq)
_declare_frequencies(np.fft.rfftfreq)
