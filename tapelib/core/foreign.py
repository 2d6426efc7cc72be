"""Other libraries' arrays, which mean more than their numbers: labels, units, missing data.

They are known by their protocols, since tapelib imports none of those libraries. A type with NumPy
hooks of its own decides what a call means (NEP 13 and NEP 18). xarray and pint then keep the Tensor
inside their object. pandas cannot, so `tapelib.numpy._labelled.labelled` stands in for it.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.overrides import OPERATIONS, NotAnOperand

_OURS = ("tapelib.core.tensor", "tapelib.numpy._dispatch.tracked_numbers")


class ForeignOperand(NotAnOperand):
    """An op met an array that is not ours. Operators and ufuncs catch this, and hand over.

    To look for such operands beforehand would cost every op some time.
    """


def is_pandas(value: Any) -> bool:
    """Whether `value` is a Series or a DataFrame."""
    return hasattr(type(value), "__pandas_priority__") and hasattr(type(value), "align")


def is_xarray(value: Any) -> bool:
    """Whether `value` is a DataArray or a Variable of xarray."""
    return hasattr(type(value), "get_axis_num") and hasattr(type(value), "data")


def _is_quantity(value: Any) -> bool:
    return hasattr(type(value), "m_as")


def _is_dask(kind: type) -> bool:
    return hasattr(kind, "__dask_graph__") and hasattr(kind, "blocks")


def _has_own_hook(kind: type, hook: str) -> bool:
    """Whether this type has that one of NumPy's hooks, and the last word on what a call means."""
    found = getattr(kind, hook, getattr(np.ndarray, hook))
    if found is getattr(np.ndarray, hook) or getattr(found, "__module__", "") in _OURS:
        return False
    # A Dask array and a pandas Index mean what an ndarray does, and cannot hold a Tensor.
    return not (_is_dask(kind) or hasattr(kind, "get_loc"))


has_own_hook: Callable[[type, str], bool] = functools.lru_cache(maxsize=256)(_has_own_hook)


def is_foreign(value: Any) -> bool:
    return has_own_hook(type(value), "__array_ufunc__")


def handing_over(implementation: Callable[..., Any]) -> Callable[..., Any]:
    """For the version of a ufunc that converts its operands itself, and not as an op does."""

    def call(*operands: Any, **options: Any) -> Any:
        for operand in filter(is_foreign, operands):
            raise ForeignOperand(refusal(operand))
        return implementation(*operands, **options)

    return call


def offer_ufunc(ufunc: np.ufunc, method: str, inputs: Any, kwargs: dict[str, Any]) -> Any:
    """What `Tensor.__array_ufunc__` answers if an operand is foreign."""
    if all(map(is_pandas, filter(is_foreign, (*inputs, *kwargs.get("out", ()))))):
        return OPERATIONS.labelled_ufunc(ufunc, method, inputs, kwargs)
    return NotImplemented


def operate(ufunc: np.ufunc, x: Any, y: Any, **out: Any) -> Any:
    """An operator with a foreign operand, as ndarray's: by the ufunc, unless it opts out."""
    # `t > a` comes here as `a < t`.
    if any(getattr(operand, "__array_ufunc__", True) is None for operand in (x, y)):
        return NotImplemented
    try:
        return ufunc(x, y, **out)
    except TypeError as error:
        if type(error) is TypeError and "NotImplemented" in str(error):
            raise refusal(y if is_foreign(y) else x) from error
        raise


def refusal(value: Any) -> NotAnOperand:
    advice = "np.asarray(a), if its numbers are all that matters"
    if _is_quantity(value):
        advice = f"q.m_as({str(value.units)!r}), in the unit that you mean"
    elif isinstance(value, np.ma.MaskedArray):
        advice = "a.filled(value) or a.compressed()"
    return NotAnOperand(
        f"Cannot use a {type(value).__name__} with or as a Tensor: it has arithmetic of its own, "
        f"which would be lost. Convert it first, with {advice}."
    )


def _overrides_ndarray(kind: type) -> bool:
    names = ("__add__", "__mul__", "__array_ufunc__", "max", "mean", "min", "std", "sum", "var")
    return any(getattr(kind, name) is not getattr(np.ndarray, name) for name in names)


def numbers_of(value: Any) -> Any:
    """What an array of any library holds, for a use in which NumPy would take just that.

    It may be a Tensor. Where more than positions would be lost, such as units, this raises.
    """
    if is_xarray(value):
        return numbers_of(value.data)
    if _is_dask(type(value)):
        return numbers_of(value.compute())
    if _is_quantity(value) and not value.to_tuple()[1]:
        return numbers_of(value.magnitude)
    if has_own_hook(type(value), "__array_function__") or (
        isinstance(value, np.ndarray) and _overrides_ndarray(type(value))
    ):
        raise refusal(value)
    return value
