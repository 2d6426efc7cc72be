"""Ufuncs called with keywords, their methods `outer` and `at`, and those with two results."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from tapelib.core import conversions
from tapelib.core.elsewhere import call_anyway
from tapelib.core.foreign import handing_over
from tapelib.core.op import Array
from tapelib.core.opaque import HiddenValueError, Opaque, OpenIndex
from tapelib.core.operands import PYTHON_SCALARS, as_array, as_operand, as_tensor, is_inexact
from tapelib.core.overrides import OPERATIONS, UFUNCS
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import ConversionError
from tapelib.numpy._dispatch.arguments import flattened, in_dtype, plain
from tapelib.numpy._dispatch.declare import deliver, plain_for_writing, qualified_name, without_rule
from tapelib.numpy._ufuncs import reductions
from tapelib.numpy._ufuncs.gufuncs import CORE_RANKS, with_core_axes
from tapelib.ops.aliasing import writes
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.casting import astype
from tapelib.ops.arrays.indices import normalise_index
from tapelib.ops.declaring.declare import constant_valued, elementwise
from tapelib.ops.declaring.table import Domain, Draw, Sample, Samples, broadcasting, call, enter


def apply_ufunc(ufunc: np.ufunc, method: str, inputs: Any, kwargs: dict[str, Any]) -> Any:
    if ufunc in UFUNCS and method in _METHODS:
        result = _METHODS[method](ufunc, *inputs, **kwargs)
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
    if "signature" in others or (others and ufunc not in CORE_RANKS):
        return NotImplemented
    operands = list(map(as_operand, inputs))
    if PYTHON_SCALARS.issuperset(map(type, operands)):
        operands = list(map(as_array, operands))
    if dtype is not None or casting != "same_kind":
        operands = _cast_for_loop(ufunc, operands, dtype, casting)
    if where is not True:
        # The entries left out must raise no warning, which is usually why they are left out.
        harmless = 0 if ufunc is np.arctanh else 1
        operands = [_masked(operand, where, harmless) for operand in operands]
    results = with_core_axes(ufunc, *operands, **others) if others else UFUNCS[ufunc](*operands)
    if ufunc.nout == 1:
        return _finish(ufunc, results, out[0] if out else None, where, casting, order)
    shape = np.broadcast_shapes(*(np.shape(a) for a in (*results, *(out or ())) if a is not None))
    results = [r if r.shape == shape else np.broadcast_to(r, shape).copy() for r in results]
    return tuple(
        _finish(ufunc, result, target, where, casting, order)
        for result, target in zip(results, out or [None] * ufunc.nout, strict=True)
    )


def _masked(operand: Array, where: Any, harmless: int) -> Array:
    if type(operand) in PYTHON_SCALARS:
        # It stays a Python number, or it would have a say in the result's dtype.
        return operand if np.any(where) else type(operand)(harmless)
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
    writes.check_result_cast(ufunc, result.dtype, out.dtype, casting)
    if where is not True:
        result = np.where(where, result, out)
    if result.shape != out.shape and not ufunc.signature:
        result = np.broadcast_to(result, out.shape)
    return deliver(result, out)


def _outer(ufunc: np.ufunc, x: Any, y: Any, **options: Any) -> Any:
    x, y = as_array(x), as_array(y)
    return _call(ufunc, np.reshape(x, x.shape + (1,) * y.ndim), y, **options)


def _at(ufunc: np.ufunc, target: Any, index: Any, *others: Any) -> None:
    index, _ = normalise_index(index)
    operands = list(map(as_array, others)) if isinstance(target, Tensor) else []
    if ufunc in (np.add, np.subtract) and isinstance(target, Tensor) and is_inexact(target):
        change = in_dtype(operands[0], target.dtype)
        writes.add_at(target, index, change if ufunc is np.add else -change)
        return
    if type(index) is OpenIndex:
        parts = tuple(wrap(part) if isinstance(part, Opaque) else part for part in index)
        try:
            index = tuple(map(plain, parts))
        except HiddenValueError as error:
            if not isinstance(target, Tensor):
                raise ConversionError(
                    f"np.{ufunc.__name__}.at cannot write to a plain array at a traced or batched "
                    "index. Make the array a Tensor first, with tl.constant."
                ) from None
            # Which updates meet depends on the index, so the call goes where that can be seen.
            arguments = (target, parts, *operands)
            target[...] = call_anyway(partial(_after_at, ufunc), arguments, {}, error)
            return
    if not isinstance(target, Tensor):
        ufunc.at(target, index, *map(plain_for_writing, others))
        return
    part = target[index]
    updates = [flattened(np.broadcast_to(x, part.shape)) for x in operands]
    # Only the indexed entries of this are touched, so the rest is never even paged in.
    labels = np.empty(target.shape, np.intp)
    labels[index] = np.arange(part.size).reshape(part.shape)
    distinct, owners = np.unique(labels[index].ravel(), return_inverse=True)
    updated = _updated(ufunc, flattened(part)[distinct], owners, updates)
    target[index] = shapes.reshape(updated[owners], part.shape)


def _after_at(ufunc: np.ufunc, target: Array, index: Any, *others: Array) -> Array:
    result = as_tensor(target)
    _at(ufunc, result, index, *others)
    return result


def _updated(ufunc: np.ufunc, values: Array, owners: Any, updates: list[Array]) -> Array:
    """`values` after `ufunc.at(values, owners, *updates)`, where every value has an update."""
    if not is_inexact(values):
        integers = np.array(values)
        plain = [
            x._convert(conversions.INTO_INTEGERS) if isinstance(x, Tensor) else x for x in updates
        ]
        ufunc.at(integers, owners, *plain)
        return integers
    counts = np.bincount(owners)
    starts = np.cumsum(counts) - counts
    if updates and reductions.has_slopes(ufunc):
        # Each value, followed by its updates in their order, is one segment to reduce.
        order = np.argsort(np.concatenate([np.arange(len(counts)), owners]), stable=True)
        queue = shapes.concatenate([values, *updates], 0)[order]
        return ufunc.reduceat(queue, starts + np.arange(len(counts)))
    order = np.argsort(owners, stable=True)
    for turn in range(counts.max(initial=0)):
        waiting = np.flatnonzero(counts > turn)
        arguments = [update[order[starts[waiting] + turn]] for update in updates]
        values[waiting] = ufunc(values[waiting], *arguments)
    return values


# By name: method(ufunc, *inputs, **keywords), or NotImplemented for a call that it cannot serve.
_METHODS: dict[str, Callable[..., Any]] = {"__call__": _call, "outer": _outer, "at": _at}
_METHODS |= {
    name: partial(reductions.reducing, name) for name in ("reduce", "accumulate", "reduceat")
}
OPERATIONS.ufunc = apply_ufunc


def _enter_method(name: str, ufuncs: Iterable[np.ufunc], samples: Samples) -> None:
    for ufunc in ufuncs:
        method = getattr(ufunc, name)
        enter(qualified_name(method), method, samples, real_only="DD->D" not in ufunc.types)


def _reduce_samples(draw: Draw) -> list[Sample]:
    return [
        call(draw(3, 2, domain=_NEAR_1)),
        call(draw(2, 3, domain=_NEAR_1), 1, keepdims=True, initial=0.9, where=draw.mask(2, 3)),
    ]


_NEAR_1 = Domain(0.6, 1.4)
_FEW = (np.subtract, np.multiply, np.maximum)
_MANY = (np.add, np.multiply, np.divide, np.fmax, np.minimum, np.logaddexp, np.hypot)
_enter_method("outer", _FEW, lambda draw: [call(draw(2), draw(2, 3))])
_enter_method(
    "at", _FEW, lambda draw: [call(draw(3, 2), [2, 0, 2], draw(3, 1)), call(draw(3), 1, draw())]
)
_enter_method("reduce", _MANY, _reduce_samples)
_enter_method("accumulate", _MANY, lambda draw: [call(draw(2, 3, domain=_NEAR_1), -1)])
_enter_method("reduceat", _MANY, lambda draw: [call(draw(6, 2, domain=_NEAR_1), [0, 3, 1, 5])])


def _fractional_part(x: Array) -> Array:
    return np.modf(x)[0]


def _whole_part(x: Array) -> Array:
    return np.modf(x)[1]


_BETWEEN_JUMPS = Domain(2.1, 2.9, signed=True)
_fraction = elementwise(_fractional_part, 1, domain=_BETWEEN_JUMPS, real_only=True, traits={"saw"})
_whole = elementwise(_whole_part, 0, domain=_BETWEEN_JUMPS, real_only=True, traits={"stairs"})
_exponent = constant_valued(lambda x: np.frexp(x)[1], 1, name="_binary_exponent")


def _modf(x: Any) -> tuple[Array, Array]:
    x = as_array(x)
    return _fraction(x), _whole(x)


def _frexp(x: Any) -> tuple[Array, Array]:
    x = as_array(x)
    exponent = _exponent(x)
    return np.ldexp(x, -exponent), exponent


UFUNCS.update({np.modf: _modf, np.frexp: _frexp, np.divmod: handing_over(UFUNCS[np.divmod])})
for _ufunc in (np.modf, np.frexp):
    enter(_ufunc.__name__, _ufunc, broadcasting(_BETWEEN_JUMPS), real_only=True)
