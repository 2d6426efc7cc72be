"""The generalised ufuncs `vecdot`, `matvec` and `vecmat`, and the keywords that place core axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.foreign import handing_over
from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.core.overrides import UFUNCS
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.numpy._dispatch.declare import UNSET, composite
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.table import Samples, call, enter

# By ufunc: how many core axes each operand has. For `matmul` that depends on the operands.
CORE_RANKS: dict[np.ufunc, tuple[int, int] | None] = {np.matmul: None}


def _operands(name: str, x1: Any, x2: Any, ranks: tuple[int, int]) -> tuple[Array, Array]:
    x1, x2 = as_array(x1), as_array(x2)
    if x1.ndim < ranks[0] or x2.ndim < ranks[1] or x1.shape[-1] != x2.shape[-ranks[1]]:
        raise InvalidValueError(f"Shapes {x1.shape} and {x2.shape} are not aligned for np.{name}.")
    return x1, x2


def _vecdot(x1: Any, x2: Any) -> Array:
    x1, x2 = _operands("vecdot", x1, x2, (1, 1))
    if x2.ndim == 1:
        return conjugate(x1) @ x2
    products = conjugate(x1) * x2
    return np.sum(products, -1, products.dtype)


def _matvec(x1: Any, x2: Any) -> Array:
    x1, x2 = _operands("matvec", x1, x2, (2, 1))
    if x2.ndim == 1:
        return x1 @ x2
    if x1.ndim == 2:
        return x2 @ shapes.matrix_transpose(x1)
    columns = x1 @ shapes.reshape(x2, (*x2.shape, 1))
    return shapes.reshape(columns, columns.shape[:-1])


def _vecmat(x1: Any, x2: Any) -> Array:
    x1, x2 = _operands("vecmat", x1, x2, (1, 2))
    return _matvec(shapes.matrix_transpose(x2), conjugate(x1))


def with_core_axes(
    ufunc: np.ufunc,
    x1: Any,
    x2: Any,
    *,
    axes: Any = UNSET,
    axis: Any = UNSET,
    keepdims: Any = UNSET,
) -> Array:
    if ufunc is not np.vecdot and not (axis is keepdims is UNSET):
        raise InvalidTypeError(f"np.{ufunc.__name__} takes `axes`, but not `axis` or `keepdims`.")
    if axis is not UNSET and axes is not UNSET:
        raise InvalidTypeError("Cannot specify both `axis` and `axes`.")
    keepdims = keepdims is not UNSET and keepdims
    x1, x2 = as_array(x1), as_array(x2)
    ranks = CORE_RANKS[ufunc] or (min(x1.ndim, 2), min(x2.ndim, 2))
    result_rank = sum(ranks) - 2 + bool(keepdims)
    if axes is UNSET:
        axes = [-1 if axis is UNSET else axis] * (3 if keepdims else 2)
    places = [tuple(entry) if np.iterable(entry) else (entry,) for entry in axes]
    if len(places) == 2 and ufunc is np.vecdot:
        places.append((-1,) * result_rank)
    if list(map(len, places)) != [*ranks, result_rank]:
        raise InvalidValueError(
            f"`axes` must name {ranks[0]}, {ranks[1]} and {result_rank} axes for the operands "
            f"and the result of np.{ufunc.__name__}, but it is {axes}."
        )
    x1, x2 = (
        np.moveaxis(x, place, range(-len(place), 0))
        for x, place in zip((x1, x2), places, strict=False)
    )
    result = ufunc(x1, x2)
    if keepdims:
        result = shapes.reshape(result, (*result.shape, 1))
    return np.moveaxis(result, range(-result_rank, 0), places[2]) if result_rank else result


def _declare(
    name: str, implementation: Callable[[Any, Any], Array], ranks: tuple[int, int]
) -> None:
    # `matvec` and `vecmat` are new in NumPy 2.2.
    if (ufunc := getattr(np, name, None)) is not None:
        UFUNCS[ufunc], CORE_RANKS[ufunc] = handing_over(implementation), ranks
        enter(name, ufunc, _samples((2, 3)[-ranks[0] :], (3, 2)[: ranks[1]]), real_only=False)


def _samples(left: tuple[int, ...], right: tuple[int, ...]) -> Samples:
    stacks: list[tuple[Any, Any]] = [((), ()), ((), (2,)), ((2,), ()), ((2, 1), (2,))]
    return lambda draw: [call(draw(*one, *left), draw(*other, *right)) for one, other in stacks]


_declare("vecdot", _vecdot, (1, 1))
_declare("matvec", _matvec, (2, 1))
_declare("vecmat", _vecmat, (1, 2))


@composite(
    np.linalg.vecdot,
    samples=lambda draw: [call(draw(2, 3), draw(3)), call(draw(3, 2), draw(3, 1), axis=0)],
)
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    return _vecdot(x1, x2) if axis == -1 else with_core_axes(np.vecdot, x1, x2, axis=axis)
