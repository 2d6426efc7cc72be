"""What `tapelib.numpy` has in place of those of NumPy's objects that a tensor cannot hook into."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.opaque import is_scalar
from tapelib.core.operands import as_operand, holds_tensor
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidTypeError
from tapelib.numpy._arrays.ranges import arange, linspace, meshgrid
from tapelib.numpy._dispatch.arguments import common_dtype, created, flattened, in_dtype
from tapelib.numpy._dispatch.namespace import REPLACEMENTS, makes_tensors
from tapelib.ops.arrays import shapes
from tapelib.plumbing import nest


def isscalar(element: Any) -> bool:
    """As `numpy.isscalar`, and True for a Tensor that stands for a NumPy scalar."""
    return is_scalar(element._value) if isinstance(element, Tensor) else np.isscalar(element)


class _CountingTensors(type):
    # Each method leaves the user's own subclasses of `ndarray` to the usual rules.

    def __instancecheck__(cls, instance: Any) -> bool:
        if cls is ndarray and isinstance(instance, Tensor):
            return not isscalar(instance)
        return type.__instancecheck__(np.ndarray if cls is ndarray else cls, instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        if cls is ndarray:
            return issubclass(subclass, (np.ndarray, Tensor))
        return super().__subclasscheck__(subclass)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not ndarray:
            return super().__call__(*args, **kwargs)
        array = np.ndarray(*args, **kwargs)
        return created(array) if array.base is None and makes_tensors() else array


class ndarray(np.ndarray[Any, Any], metaclass=_CountingTensors):
    """`numpy.ndarray`, except that `isinstance(np.zeros(3), np.ndarray)` stays true."""


def _holds_tensor(item: Any) -> bool:
    return holds_tensor((item.start, item.stop, item.step) if isinstance(item, slice) else item)


def _spaced(item: slice) -> Array:
    """The values that a slice stands for. An imaginary step is a number of points."""
    start = 0 if item.start is None else item.start
    if np.iscomplexobj(item.step):
        return linspace(start, item.stop, int(abs(item.step)))
    return arange(start, item.stop, item.step)


def _join(original: Any, key: Any) -> Array:
    """`np.r_[key]` or `np.c_[key]`. NumPy joins the elements' numbers, which are then looked up."""
    items = list(key) if isinstance(key, tuple) else [key]
    directives = [items.pop(0)] if isinstance(items[0], str) else []
    operands = [_spaced(item) if isinstance(item, slice) else as_operand(item) for item in items]
    dtype = common_dtype(*operands)
    arrays = [in_dtype(operand, dtype) for operand in operands]
    starts = np.cumsum([0, *(array.size for array in arrays)])
    numbers = [
        np.arange(start, start + array.size).reshape(array.shape)
        for start, array in zip(starts, arrays, strict=False)
    ]
    places = original[(*directives, *numbers)]
    if isinstance(places, np.matrix):
        raise InvalidTypeError("A Tensor cannot become an np.matrix. Leave out the 'r' or 'c'.")
    elements = shapes.concatenate(list(map(flattened, arrays)), 0)
    return elements if places.ndim == 1 else elements[places]


def _grid(original: Any, key: Any) -> Any:
    """`np.mgrid[key]` or `np.ogrid[key]`."""
    if isinstance(key, slice):
        return _spaced(key)
    steps = [abs(item.step) if np.iscomplexobj(item.step) else item.step for item in key]
    numbers = [*steps, *(item.start for item in key), *(item.stop for item in key)]
    dtype = common_dtype(*(as_operand(number) for number in numbers if number is not None))
    lines = [in_dtype(_spaced(item), dtype) for item in key]
    grids = meshgrid(*lines, indexing="ij", sparse=original.sparse)
    return grids if original.sparse else np.stack(grids)


class _Indexed:
    """One of NumPy's objects that are indexed, not called, with a version for tensors."""

    def __init__(self, original: Any, for_tensors: Callable[[Any, Any], Any]) -> None:
        self._original, self._for_tensors = original, for_tensors
        self.__doc__ = original.__doc__

    def __getitem__(self, key: Any) -> Any:
        if any(map(_holds_tensor, key if isinstance(key, (tuple, list)) else [key])):
            return nest.map_leaves(created, self._for_tensors(self._original, key))
        result = self._original[key]
        return nest.map_leaves(created, result) if makes_tensors() else result


REPLACEMENTS.extend(
    [
        (np.isscalar, isscalar),
        (np.ndarray, ndarray),
        *((original, _Indexed(original, _join)) for original in (np.r_, np.c_)),
        *((original, _Indexed(original, _grid)) for original in (np.mgrid, np.ogrid)),
    ]
)
