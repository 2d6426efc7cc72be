"""New arrays. Those of floats are tensors, so that tracked values can be written into them.

Stock NumPy gets here through `like=t` and the `_like` functions, and `tapelib.numpy` under a tape
or a transform.
"""

import functools
import itertools
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core import conversions
from tapelib.core.op import Array
from tapelib.core.operands import NUMERIC, as_array, holds_tensor
from tapelib.core.overrides import FUNCTIONS
from tapelib.core.storage import layout_of
from tapelib.core.tensor import Tensor, new_tensor
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch import declare
from tapelib.numpy._dispatch.arguments import copy_mode, created, in_dtype, in_order, plain
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.numpy._dispatch.declare import composite, derivative_free, unsupported, write
from tapelib.numpy._dispatch.namespace import ALWAYS_ROUTED
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.plumbing import nest


def _prototype(a: Any) -> Any:
    return layout_of(as_array(a)) if holds_tensor(a) else a


def _constant_array(function: Any, args: Any, kwargs: dict[str, Any]) -> Array:
    """For `np.zeros(shape, like=t)` and `np.zeros_like(t)`, which ignore the values of `t`."""
    first_argument = _prototype if function.__name__.endswith("_like") else plain
    options = {
        name: _prototype(value) if name in ("a", "prototype") else plain(value)
        for name, value in kwargs.items()
    }
    array = function(*map(first_argument, args[:1]), *map(plain, args[1:]), **options)
    if function in (np.empty, np.empty_like) and array.dtype.kind in NUMERIC:
        # A function that is run again has to find the same numbers in it.
        array.fill(0)
    return created(array)


derivative_free(np.zeros, np.ones, np.empty, np.eye, np.identity, np.tri, by=_constant_array)
derivative_free(np.zeros_like, np.ones_like, np.empty_like, np.indices, by=_constant_array)
derivative_free(np.bartlett, np.blackman, np.hamming, np.hanning, by=_constant_array)
derivative_free(np.fromfile, np.genfromtxt, np.load, np.loadtxt)


def _filled(target: NDArray[Any], fill_value: Any) -> Array:
    if not holds_tensor(fill_value):
        np.copyto(target, fill_value, casting="unsafe")
        return created(target)
    if target.dtype.kind not in NUMERIC:
        target[...] = array(fill_value, target.dtype)
        return target
    result = new_tensor(as_array(target))
    write(result, ..., fill_value)
    return result


@composite(np.full_like, samples=lambda draw: [call(draw(2, 3), draw(3))])
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Array:
    target = np.empty_like(_prototype(a), dtype, order, subok, plain(shape), device=device)
    return _filled(target, fill_value)


@composite(
    np.full, samples=lambda draw: [call((2, 3), draw()), call((2, 2), draw(2), complex, "F")]
)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None
) -> Array:
    if dtype is None:
        fill_value = as_array(fill_value) if holds_tensor(fill_value) else np.asarray(fill_value)
        dtype = fill_value.dtype
    return _filled(np.empty(plain(shape), dtype, order, device=device), fill_value)


def _objects(items: Any) -> NDArray[Any]:
    """An object array, whose elements are tensors wherever numbers would lose something."""
    result = np.empty(np.array(plain(items), object).shape, object)
    for index in np.ndindex(result.shape):
        item = functools.reduce(operator.getitem, index, items)
        is_number = isinstance(item, Tensor) and not item.ndim and not declare.holds_tracked(item)
        result[index] = item.item() if is_number else item
    return result


def _other_than_numbers(items: Any, dtype: Any) -> Any:
    """What NumPy can make an array of `dtype` from, if that is one of objects, text or records."""
    if np.dtype(object) == dtype:
        return _objects(items)
    return nest.map_leaves(
        lambda leaf: leaf._convert(conversions.TO_RECORDS) if isinstance(leaf, Tensor) else leaf,
        items,
    )


def _holds_only_numbers(items: Any) -> bool:
    if isinstance(items, (list, tuple)):
        return all(map(_holds_only_numbers, items))
    return isinstance(items, (Tensor, float)) or np.asarray(items).dtype.kind in NUMERIC


def _array_samples(draw: Draw) -> list[Sample]:
    return [call([[draw(), 1], draw(2)]), call(draw(2, 3), complex), call(draw())]


@composite(
    np.array, samples=lambda draw: [*_array_samples(draw), call(draw(2, 3), order="F", ndmin=3)]
)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    **options: Any,
) -> Array:
    def by_numpy(items: Any, copy: Any) -> NDArray[Any]:
        return np.array(items, dtype, copy=copy, order=order, subok=subok, ndmin=ndmin, **options)

    copy = copy_mode(copy)
    if not holds_tensor(object):
        return _adopted(by_numpy(object, copy), copy)
    if isinstance(object, nest.Wrapper):
        object = object._inner()
    if options.get("ndmax"):
        unsupported("ndmax")
    if dtype is None and not _holds_only_numbers(object):
        dtype = np.array(plain(object)).dtype
    if dtype is not None and np.dtype(dtype).kind not in NUMERIC:
        return by_numpy(_other_than_numbers(object, dtype), copy or None)
    result = in_dtype(as_array(object), dtype)
    if not in_order(result, order) or (copy and result is object):
        result = np.copy(result, order or "K")
    if copy is False and result is not object:
        raise InvalidValueError("Unable to avoid copy while creating an array as requested.")
    return result[(None,) * (ndmin - result.ndim)] if result.ndim < ndmin else result


def _adopted(result: NDArray[Any], copy: Any) -> Array:
    """NumPy's array for plain data. A tensor cannot share memory that others can write to."""
    if copy or not isinstance(created(result), Tensor):
        return created(result)
    if copy is False:
        raise InvalidValueError("A Tensor cannot share the memory of a plain array: allow a copy.")
    return new_tensor(result.copy("K"))


@composite(np.asarray, np.asanyarray, samples=_array_samples)
def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None
) -> Array:
    if device not in (None, "cpu"):
        unsupported(f"device={device!r}")
    return array(a, dtype, copy=copy, order=order)


@composite(np.ascontiguousarray, samples=_array_samples)
def ascontiguousarray(a: Any, dtype: Any = None) -> Array:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@composite(np.asfortranarray, samples=_array_samples)
def asfortranarray(a: Any, dtype: Any = None) -> Array:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@composite(np.asarray_chkfinite, samples=_array_samples)
def asarray_chkfinite(a: Any, dtype: Any = None, order: Any = None) -> Array:
    result = asarray(a, dtype, order)
    complain_if(~np.all(np.isfinite(result)), ValueError, "array must not contain infs or NaNs")
    return result


@composite(
    np.require, samples=lambda draw: [*_array_samples(draw), call(draw(2, 3), None, ["F", "W"])]
)
def require(a: Any, dtype: Any = None, requirements: Any = None) -> Array:
    result = asarray(a, dtype)
    layout = layout_of(result)
    wanted = np.require(layout, None, requirements)
    if wanted is layout:
        return result
    return np.copy(result, "F" if wanted.flags.fnc else "C")


@composite(np.fromiter, samples=lambda draw: [call([draw(), 2, draw()], draw.dtype, 2)])
def fromiter(iter: Any, dtype: Any, count: Any = -1) -> Array:
    count = operator.index(count)
    items = list(itertools.islice(iter, count if count >= 0 else None))
    if not holds_tensor(items) or np.dtype(object) == dtype:
        return created(np.fromiter(items, dtype, count))
    blanks = [np.zeros_like(layout_of(as_array(item)))[()] for item in items]
    values = np.fromiter(blanks, dtype, count)
    # A dtype such as (float, 2) adds its axes to the result.
    return array(items, values.dtype)


def fromfunction(function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    return function(*created(np.indices(plain(shape), dtype)), **kwargs)


FUNCTIONS[np.fromfunction] = fromfunction
ALWAYS_ROUTED.update([np.fromiter, np.fromfunction])
