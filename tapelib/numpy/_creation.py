"""New arrays that are tensors, so that tracked values can be written into them."""

from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array, holds_tensor
from tapelib.core.overrides import FUNCTIONS
from tapelib.core.storage import layout_of
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidValueError
from tapelib.numpy._declare import DERIVATIVE_FREE, composite, write
from tapelib.ops import shapes
from tapelib.ops.casting import astype
from tapelib.ops.table import call


def _declare_constant(function: Any) -> None:
    """For `np.zeros(shape, like=t)` and `np.zeros_like(t)`, which ignore the values of `t`."""

    def create(*args: Any, **kwargs: Any) -> Tensor:
        if function.__name__.endswith("_like"):
            first, *others = args or [kwargs.pop("a" if "a" in kwargs else "prototype")]
            args = (layout_of(as_array(first)), *others)
        return wrap(function(*args, **kwargs))

    DERIVATIVE_FREE.add(function)
    FUNCTIONS[function] = create


for _name in "zeros ones empty eye identity tri zeros_like ones_like empty_like".split():  # noqa: SIM905
    _declare_constant(getattr(np, _name))


def _filled(target: Tensor, fill_value: Any) -> Tensor:
    if holds_tensor(fill_value):
        write(target, ..., fill_value)
    else:
        np.copyto(target._value, fill_value, casting="unsafe")
    return target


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
    target = np.empty_like(layout_of(as_array(a)), dtype, order, shape=shape)
    return _filled(wrap(target), fill_value)


def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None
) -> Array:
    fill_value = as_array(fill_value)
    target = np.empty(shape, fill_value.dtype if dtype is None else dtype, order)
    return _filled(wrap(target), fill_value)


def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Array:
    if not holds_tensor(object):
        # Always a copy: a tensor cannot share memory with an array that anybody can write to.
        return wrap(as_array(np.array(object, dtype, order=order, ndmin=ndmin)))
    result = as_array(object)
    if dtype is not None and result.dtype != dtype:
        result = astype(result, dtype)
    layout = layout_of(result).flags
    in_order = {"C": layout.c_contiguous, "F": layout.f_contiguous}.get(order, True)
    if (copy and result is object) or not in_order or not isinstance(result._value, np.ndarray):
        result = np.copy(result, order or "K") if result.ndim else shapes.copy(result, "C")
    if copy is False and result is not object:
        raise InvalidValueError("Unable to avoid copy while creating an array as requested.")
    return result[(None,) * (ndmin - result.ndim)] if result.ndim < ndmin else result


def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None
) -> Array:
    return array(a, dtype, copy=copy, order=order)


FUNCTIONS.update(
    {
        np.full: full,
        np.array: array,
        np.asarray: asarray,
        np.asanyarray: asarray,
        np.ascontiguousarray: lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1),
        np.asfortranarray: lambda a, dtype=None: array(a, dtype, copy=None, order="F", ndmin=1),
    }
)
