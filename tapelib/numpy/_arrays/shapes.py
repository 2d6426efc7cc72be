"""Functions that rearrange an array. They give views exactly when NumPy's do."""

import operator
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.opaque import is_python_number
from tapelib.core.operands import as_array
from tapelib.core.overrides import OPERATIONS
from tapelib.core.storage import layout_of, memory_order
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import check_cast, copy_mode, in_order
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.numpy._dispatch.declare import as_in_numpy, axes_of, blank, composite
from tapelib.ops.aliasing.views import read_only, view
from tapelib.ops.arrays import casting, shapes
from tapelib.ops.declaring.table import NONZERO, Draw, Sample, call
from tapelib.ops.elementwise import arithmetic


def _shape(shape: Any) -> tuple[int, ...]:
    if type(shape) is tuple and set(map(type, shape)) <= {int}:
        return shape
    return tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)


def _is_fortran(a: Array, order: str | None) -> bool:
    if order not in (None, "C", "F", "A", "c", "f", "a"):
        raise InvalidValueError(f"order must be 'C', 'F' or 'A', not {order!r}.")
    return order in ("F", "f") or (order in ("A", "a") and layout_of(a).flags.fnc)


@composite(
    np.reshape,
    samples=lambda draw: [call(draw(2, 3), -1), call(draw(2, 3, 2), (4, 3), order="F")],
)
def reshape(
    a: Any, shape: Any = None, order: Any = "C", *, newshape: Any = None, copy: Any = None
) -> Array:
    a, shape = as_array(a), _shape(newshape if shape is None else shape)
    copy = copy_mode(copy)
    if order != "C" and _is_fortran(a, order):
        return transpose(reshape(transpose(a), shape[::-1], copy=copy))
    if (
        copy is False
        and a.size
        and not np.may_share_memory(layout_of(a), layout_of(a).reshape(shape))
    ):
        raise InvalidValueError("Unable to avoid creating a copy while reshaping.")
    return view(shapes.copy(a, "C") if copy else a, shapes.reshape, shape)


@composite(
    np.ravel,
    samples=lambda draw: [call(draw(2, 3), order) for order in "CFAK"] + [call(draw())],
)
def ravel(a: Any, order: Any = "C") -> Array:
    a = as_array(a)
    if order in ("K", "k"):
        # Strides alone do not order broadcast axes; an array that NumPy's iterator makes does.
        iterator = np.nditer([layout_of(a), None], ["zerosize_ok"])
        a = transpose(a, memory_order(iterator.operands[1]))
    elif _is_fortran(a, order):
        a = transpose(a)
    # Unlike reshape, ravel copies whatever is not contiguous.
    return reshape(a, (a.size,), copy=None if layout_of(a).flags.c_contiguous else True)


@composite(np.transpose, samples=lambda draw: [call(draw(2, 3)), call(draw(2, 3, 4), [-1, 0, 1])])
def transpose(a: Any, axes: Any = None) -> Array:
    a = as_array(a)
    order = tuple(range(a.ndim))[::-1] if axes is None else axes_of(axes, a.ndim)
    return view(a, shapes.transpose, order)


@composite(np.swapaxes, samples=lambda draw: [call(draw(2, 3, 4), 0, -1)])
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Array:
    a = as_array(a)
    (first,), (second,) = axes_of(axis1, a.ndim), axes_of(axis2, a.ndim)
    order = list(range(a.ndim))
    order[first], order[second] = second, first
    return transpose(a, order)


@composite(
    np.matrix_transpose, np.linalg.matrix_transpose, samples=lambda draw: [call(draw(2, 3, 4))]
)
def matrix_transpose(x: Any, /) -> Array:
    return swapaxes(x, -1, -2)


@composite(np.moveaxis, samples=lambda draw: [call(draw(2, 3, 4), (0, 1), (-1, 0))])
def moveaxis(a: Any, source: Any, destination: Any) -> Array:
    a = as_array(a)
    # With axis i of length i, the shape of the result spells out the permutation.
    return transpose(a, np.moveaxis(blank(tuple(range(a.ndim))), source, destination).shape)


as_in_numpy(np.rollaxis, samples=lambda draw: [call(draw(2, 3, 4), 2, 1)])


def _reshaped_by(function: Any, a: Any, *args: Any) -> Array:
    a = as_array(a)
    shape = function(blank(a.shape), *args).shape
    return a if shape == a.shape else view(a, shapes.reshape, shape)


@composite(np.squeeze, samples=lambda draw: [call(draw(1, 3, 1)), call(draw(1, 3, 1), -1)])
def squeeze(a: Any, axis: Any = None) -> Array:
    return _reshaped_by(np.squeeze, a, axis)


@composite(np.expand_dims, samples=lambda draw: [call(draw(2, 3), (0, -1)), call(draw(), 0)])
def expand_dims(a: Any, axis: Any) -> Array:
    return _reshaped_by(np.expand_dims, a, axis)


def _declare_at_least(function: Any) -> None:
    @composite(function, samples=lambda draw: [call(draw()), call(draw(3), draw(2, 3))])
    def at_least(*arys: Any) -> Any:
        results = tuple(_reshaped_by(function, a) for a in arys)
        return results[0] if len(results) == 1 else results


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _declare_at_least(_function)


@composite(np.broadcast_to, samples=lambda draw: [call(draw(3, 1), (2, 3, 2)), call(draw(), 2)])
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Array:
    return view(as_array(array), shapes.broadcast_to, _shape(shape))


@composite(np.broadcast_arrays, samples=lambda draw: [call(draw(3, 1), draw(2), draw(3, 2))])
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Array, ...]:
    arrays = list(map(as_array, args))
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return tuple(a if a.shape == shape else broadcast_to(a, shape) for a in arrays)


@composite(np.flip, samples=lambda draw: [call(draw(2, 3)), call(draw(2, 3), -1)])
def flip(m: Any, axis: Any = None) -> Array:
    m = as_array(m)
    axes = axes_of(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(m.ndim))]


@composite(
    np.roll,
    samples=lambda draw: [
        call(draw(2, 3), 2),
        call(draw(2, 3), (1, -1), (0, -1)),
        call(draw(2, 3), 1, (1, 1)),
    ],
)
def roll(a: Any, shift: Any, axis: Any = None) -> Array:
    a = as_array(a)
    if axis is None:
        if a.ndim != 1:
            return shapes.reshape(roll(shapes.reshape(a, (a.size,)), shift, 0), a.shape)
        axis = 0
    if type(shift) is int and type(axis) is int:
        return shapes.roll(a, shift, axis and axes_of(axis, a.ndim)[0])
    for amount, along in np.broadcast(shift, axis):
        a = shapes.roll(a, int(amount), *axes_of(along, a.ndim))
    return a


@composite(np.copy, samples=lambda draw: [call(draw(2, 3)), call(draw(2, 3), "F")])
def copy(a: Any, order: Any = "K", subok: bool = False) -> Array:
    a = as_array(a)
    if order in ("A", "a"):
        order = "F" if _is_fortran(a, order) else "C"
    return shapes.copy(a, order)


def _require_same_values(source: Array, cast: Array) -> None:
    # Comparing them promotes both, which may round as the cast did. The way back shows that.
    back = casting.astype(cast if source.dtype.kind == "c" else cast.real, source.dtype)
    changed = ((cast != source) | (back != source)) & ~(np.isnan(source) & np.isnan(cast))
    message = f"Cannot cast from {source.dtype} to {cast.dtype} under 'same_value': values change."
    complain_if(changed, InvalidValueError, message)


def _astype_method(
    a: Array, dtype: Any, order: Any, rule: Any, subok: bool, **options: Any
) -> Array:
    if rule == "same_value":
        # `can_cast` does not know this rule, and nor do the older versions of NumPy.
        np.empty(0).astype(float, casting=rule)
        with np.errstate(all="ignore"):
            result = astype(a, dtype, **options)
            _require_same_values(a, result)
    else:
        check_cast(a.dtype, dtype, rule)
        result = astype(a, dtype, **options)
    return result if order == "K" or in_order(result, order) else copy(result, order)


@composite(np.astype, samples=lambda draw: [call(draw(3), np.complex128)])
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    x = as_array(x)
    return x if not copy and x.dtype == dtype else casting.astype(x, dtype)


OPERATIONS.astype = _astype_method


def _part_samples(draw: Draw) -> list[Sample]:
    return [call(draw(2, 3, domain=NONZERO)), call(draw(domain=NONZERO))]


@composite(np.real, samples=_part_samples)
def real(val: Any) -> Array:
    if is_python_number(getattr(val, "_value", None)):
        return arithmetic.real(val)
    val = as_array(val)
    return view(val, arithmetic.real) if val.dtype.kind == "c" else val


@composite(np.imag, samples=_part_samples)
def imag(val: Any) -> Array:
    if is_python_number(getattr(val, "_value", None)):
        return arithmetic.imag(val)
    val = as_array(val)
    if val.dtype.kind == "c":
        return view(val, arithmetic.imag)
    zeros = arithmetic.imag(val)
    if val.ndim > 1:
        zeros = shapes.copy(zeros, "F" if layout_of(val).flags.fnc else "C")
    return read_only(zeros)


@composite(np.angle, samples=lambda draw: [*_part_samples(draw), call(draw(2), deg=True)])
def angle(z: Any, deg: bool = False) -> Array:
    radians = arithmetic.angle(as_array(z))
    return np.rad2deg(radians) if deg else radians
