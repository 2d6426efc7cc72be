"""Ufuncs called with keywords, and their methods: `reduce`, `accumulate`, `outer` and `at`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import PYTHON_SCALARS, as_array, as_operand
from tapelib.core.overrides import OPERATIONS, UFUNCS
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidTypeError
from tapelib.numpy._declare import deliver, without_rule, write
from tapelib.ops import views
from tapelib.ops.casting import astype

# By name: method(ufunc, *inputs, **keywords), or NotImplemented for a call that it cannot serve.
METHODS: dict[str, Callable[..., Any]] = {}


def apply_ufunc(ufunc: np.ufunc, method: str, inputs: Any, kwargs: dict[str, Any]) -> Any:
    if ufunc in UFUNCS and method in METHODS:
        result = METHODS[method](ufunc, *inputs, **kwargs)
        if result is not NotImplemented:
            return result
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    options = sorted(kwargs.keys() - {"out"}) if ufunc in UFUNCS else []
    return without_rule(function, inputs, kwargs, f" with {options}" if options else "")


def _call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: tuple[Any, ...] | None = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: str = "K",
    subok: bool = True,
    **others: Any,
) -> Any:
    if others:
        return NotImplemented
    operands = list(map(as_operand, inputs))
    if dtype is not None or casting != "same_kind":
        operands = _cast_for_loop(ufunc, operands, dtype, casting)
    if where is not True:
        # The entries left out must raise no warning, which is usually why they are left out.
        harmless = 0 if ufunc is np.arctanh else 1
        operands = [_masked(operand, where, harmless) for operand in operands]
    results = UFUNCS[ufunc](*operands)
    if ufunc.nout == 1:
        return _finish(ufunc, results, out[0] if out else None, where, casting, order)
    return tuple(
        _finish(ufunc, result, target, where, casting, order)
        for result, target in zip(results, out or [None] * ufunc.nout, strict=True)
    )


def _masked(operand: Array, where: Any, harmless: int) -> Array:
    if type(operand) in PYTHON_SCALARS:
        return operand
    return np.where(where, operand, operand.dtype.type(harmless))


def _cast_for_loop(ufunc: np.ufunc, operands: list[Array], dtype: Any, casting: Any) -> list[Array]:
    """The operands in the dtypes of the loop that NumPy would choose."""
    given = [type(x) if type(x) in (int, float, complex) else np.result_type(x) for x in operands]
    loop = ufunc.resolve_dtypes(
        (*given, *[None] * ufunc.nout),
        signature=(*[None] * ufunc.nin, *[dtype and np.dtype(dtype)] * ufunc.nout),
        casting=casting,
    )
    return [astype(as_array(x), wanted) for x, wanted in zip(operands, loop, strict=False)]


def _finish(ufunc: np.ufunc, result: Array, out: Any, where: Any, casting: Any, order: str) -> Any:
    if out is None:
        return result if order in "KA" or not result.ndim else np.copy(result, order)  # type: ignore[call-overload]
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise InvalidTypeError(
            f"Cannot cast the result of np.{ufunc.__name__} from {result.dtype} to {out.dtype} "
            f"with casting rule {casting!r}. Create the array with the wider dtype."
        )
    if where is not True:
        result = np.where(where, result, out)
    if result.shape != out.shape and not ufunc.signature:
        result = np.broadcast_to(result, out.shape)
    return deliver(result, out)


def _outer(ufunc: np.ufunc, x: Any, y: Any, **options: Any) -> Any:
    x, y = as_array(x), as_array(y)
    return _call(ufunc, np.reshape(x, x.shape + (1,) * y.ndim), y, **options)


def _at(ufunc: np.ufunc, target: Any, index: Any, *others: Any) -> None:
    operands = list(map(as_operand, others))
    if isinstance(target, Tensor) and ufunc in (np.add, np.subtract):
        views.add_at(target, index, operands[0] if ufunc is np.add else -operands[0])
        return
    # Each round applies the ufunc once to every element that still has an update waiting.
    places = np.arange(target.size).reshape(target.shape)[index]
    updates = [np.broadcast_to(as_array(x), places.shape).reshape(-1) for x in operands]
    places = places.reshape(-1)
    waiting = np.arange(places.size)
    while waiting.size:
        _, firsts = np.unique(places[waiting], return_index=True)
        turn = waiting[firsts]
        where = np.unravel_index(places[turn], target.shape)
        write(target, where, ufunc(target[where], *[update[turn] for update in updates]))
        waiting = np.delete(waiting, firsts)


METHODS.update({"__call__": _call, "outer": _outer, "at": _at})
OPERATIONS["ufunc"] = apply_ufunc
