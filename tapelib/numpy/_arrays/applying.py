"""Functions that call the user's function on parts of an array.

That function may use tracked tensors of its own, so its results can be tensors even where the
array is plain.
"""

from typing import Any

import numpy as np

from tapelib.core.elsewhere import call_anyway
from tapelib.core.op import Array
from tapelib.core.opaque import HiddenValueError
from tapelib.core.operands import NUMERIC, as_array, as_tensor, holds_tensor, is_inexact
from tapelib.core.storage import layout_of
from tapelib.core.tensor import Tensor, new_tensor
from tapelib.errors import InvalidValueError
from tapelib.numpy._arrays.creation import array
from tapelib.numpy._dispatch import declare
from tapelib.numpy._dispatch.arguments import created, flattened, ordered_like, plain, stored_as
from tapelib.numpy._dispatch.declare import axes_of, blank, composite, holds_tracked, write
from tapelib.numpy._dispatch.namespace import ALWAYS_ROUTED, REPLACEMENTS, makes_tensors
from tapelib.numpy._dispatch.tracked_numbers import tensor_or_plain
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.plumbing import nest


def _as_it_is_now(result: Any) -> Any:
    """A function may return the same work array every time."""
    if holds_tensor(result):
        return as_tensor(result)
    return result.copy() if isinstance(result, (np.ndarray, list)) else result


def _any_array(a: Any) -> Array:
    return as_array(a) if holds_tensor(a) else np.asanyarray(a)


@composite(
    np.apply_along_axis,
    samples=lambda draw: [
        call(np.sum, 0, draw(2, 3)),
        call(lambda row, scale: np.stack([row, row * scale]), 1, draw(2, 3, 2), draw()),
    ],
)
def apply_along_axis(func1d: Any, axis: Any, arr: Any, *args: Any, **kwargs: Any) -> Array:
    arr = _any_array(arr)
    (axis,) = axes_of(axis, arr.ndim)
    lines = np.moveaxis(arr, axis, -1)
    others = lines.shape[:-1]
    results = [
        _as_it_is_now(func1d(lines[(*index, ...)], *args, **kwargs)) for index in np.ndindex(others)
    ]
    if not holds_tensor(results):
        remaining = iter(results)
        return created(np.apply_along_axis(lambda _: next(remaining), axis, blank(arr.shape)))
    first = as_array(results[0])
    stacked = shapes.reshape(stored_as(as_array(results), first.dtype), others + first.shape)
    return np.moveaxis(stacked, range(len(others), stacked.ndim), range(axis, axis + first.ndim))


@composite(np.apply_over_axes, samples=lambda draw: [call(np.sum, draw(2, 3, 2), [0, -1])])
def apply_over_axes(func: Any, a: Any, axes: Any) -> Array:
    a = _any_array(a)
    for axis in np.atleast_1d(plain(axes)).tolist():
        (axis,) = axes_of(axis, a.ndim)
        result = func(a, axis)
        if result.ndim not in (a.ndim, a.ndim - 1):
            raise InvalidValueError("function is not returning an array of the correct shape")
        a = result if result.ndim == a.ndim else np.expand_dims(result, axis)
    return declare.tensor_if_inexact(a)


def _piecewise_samples(draw: Draw) -> list[Sample]:
    first, second = np.array([True, True, False, False]), np.array([False, True, True, False])
    return [
        call(draw(4), [first, second], [np.sin, draw(), np.square]),
        call(draw(), [False, True], [1, np.multiply], draw()),
    ]


@composite(np.piecewise, samples=_piecewise_samples)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Array:
    x = as_array(x)
    conditions = np.asarray(plain(condlist), bool)
    if conditions.ndim == 0 or (conditions.ndim == 1 and x.ndim):
        conditions = conditions[None]
    count = len(conditions)
    if len(funclist) not in (count, count + 1):
        raise InvalidValueError(
            f"with {count} condition(s), either {count} or {count + 1} functions are expected"
        )
    result = np.zeros_like(x)
    result = result if isinstance(result, Tensor) else new_tensor(result)
    for chosen, piece in zip([*conditions, ~conditions.any(0)], funclist, strict=False):
        if not callable(piece):
            write(result, chosen, piece)
        elif chosen.any():
            write(result, chosen, piece(x[chosen], *args, **kw))
    return result if isinstance(x, Tensor) or is_inexact(x) else result.numpy()


ALWAYS_ROUTED.update([np.apply_along_axis, np.apply_over_axes, np.piecewise])


class vectorize(np.vectorize):
    """`np.vectorize` for a function that is given tracked tensors, or returns them.

    NumPy does the broadcasting. In place of a tracked argument it loops over the positions of
    that argument's elements, and a second loop tells where each call's result belongs.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Without a function it is `vectorize(otypes=...)` as a decorator, and is now given one.
        if not callable(self.pyfunc) or not (
            makes_tensors() or holds_tensor([*args, *kwargs.values()])
        ):
            return super().__call__(*args, **kwargs)
        args, kwargs = nest.map_wrappers(tensor_or_plain, (args, kwargs))
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        try:
            for value in given.values():
                plain(value)
        except HiddenValueError as error:
            return call_anyway(self, args, kwargs, error)
        elements = {}
        for name, value in given.items():
            if name not in self.excluded and holds_tensor(value) and holds_tracked(value):
                tensor = as_array(value)
                elements[name] = flattened(tensor)
                # Laid out like the tensor, since that decides the order of the calls.
                given[name] = np.empty_like(layout_of(tensor), int)
                given[name].flat = np.arange(tensor.size)
        positional = [given.pop(position) for position in range(len(args))]
        results = []

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
            arguments.update({name: flat[arguments[name]] for name, flat in elements.items()})
            result = self.pyfunc(*[arguments.pop(n) for n in range(len(args))], **arguments)
            parts = tuple(map(_as_it_is_now, result if isinstance(result, tuple) else [result]))
            results.append(parts)
            return tuple(map(plain, result)) if isinstance(result, tuple) else plain(result)

        def loop(function: Any, otypes: Any) -> Any:
            looped = np.vectorize(
                function, otypes, excluded=self.excluded, cache=True, signature=self.signature
            )
            return looped(*positional, **given)

        values = loop(evaluate, self.otypes)
        if not holds_tensor(results):
            return nest.map_leaves(created, values)
        count = len(nest.leaves(values))
        columns = [as_array(list(column)) for column in zip(*results, strict=True)]
        if len(columns) != count or (not self.signature and any(c.ndim > 1 for c in columns)):
            raise InvalidValueError(
                "A vectorized function must return a scalar for each output. To return arrays, "
                "give np.vectorize a signature, such as '()->(n)'."
            )
        calls = zip(*(np.arange(c.size).reshape(c.shape) for c in columns), strict=True)
        places = loop(lambda *_, **__: next(calls)[slice(None) if count > 1 else 0], [int] * count)
        outputs = map(_gathered, columns, nest.leaves(places), nest.leaves(values))
        return nest.rebuild(values, outputs)


def _gathered(column: Array, places: Array, like: Array) -> Array:
    output = ordered_like(flattened(column)[places], like)
    if like.dtype.kind in NUMERIC:
        output = stored_as(output, like.dtype)
    return array(output, like.dtype, copy=None)


REPLACEMENTS.append((np.vectorize, vectorize))
