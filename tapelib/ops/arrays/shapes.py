"""Ops that move, copy or recast elements without changing them.

These make new tensors. Where NumPy would give a view, `tapelib.ops.aliasing` adds the aliasing.
"""

import functools
import math
from itertools import accumulate
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.keys import LARGE, Shape
from tapelib.core.op import Array
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.declaring.batching import Batch, shifted, with_params
from tapelib.ops.declaring.declare import OpFunction, constant_valued, elementwise, linear
from tapelib.ops.declaring.table import call
from tapelib.ops.results import rearranging
from tapelib.ops.results.basic import in_given_dtype, same_shape, same_type
from tapelib.ops.results.params import AXIS, INTEGER, MEMORY_ORDER


def _identity(x: Array) -> Array:
    return x


# The same value under a new key.
identity = elementwise(
    _identity, 1, traits={"moves", "restates", "view", "keeps kind", "additive", "passes NaN"}
)
stop_gradient = constant_valued(
    _identity, 1, name="_stop_gradient", traits={"moves", "restates", "view", "keeps kind"}
)


def _resolved(old: Shape, new: Shape) -> Shape:
    """`new` without a -1, which in a batch of no examples could stand for anything."""
    return np.empty(old, "V0").reshape(new).shape


reshape: OpFunction = linear(
    "reshape",
    lambda x, shape: x.reshape(shape),
    "x; shape",
    transpose=lambda g, like: reshape(g, like.shape),
    result=rearranging.reshaped,
    batch=with_params(lambda batch, shape: ((batch.size, *_resolved(batch.shape(0), shape)),)),
    reach="gather",
    samples=lambda draw: [call(draw(2, 3), (3, -1)), call(draw(1), ())],
    traits={"moves", "view", "keeps kind"},
)

transpose: OpFunction = linear(
    "transpose",
    lambda x, axes: x.transpose(axes),
    "x; axes",
    transpose=lambda g, axes: transpose(g, inverse_permutation(axes)),
    result=rearranging.transposed,
    batch=with_params(lambda batch, axes: ((0, *shifted(axes)),)),
    reach="gather",
    samples=lambda draw: [call(draw(2, 3, 4), (1, 2, 0))],
    traits={"moves", "view", "keeps kind", "reorders"},
)


def inverse_permutation(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def before_repeating(x: Array, shape: Shape) -> Array:
    """A derivative that is to be broadcast. A trace gets it now, or ops would fill that shape."""
    if math.prod(shape) < LARGE or (tracer := current().tracer) is None:
        return x
    x = x._read() if type(x) is Tensor else wrap(x)
    return x if tracer.is_unknown(x._value, x._key) else wrap(tracer.traced(x), x._key)


def _broadcast_examples(batch: Batch) -> Array:
    (shape,) = batch.params
    np.broadcast_to(np.empty(batch.shape(0), "V0"), shape)  # Raises as it would for one example.
    return batch.run(batch.aligned(0, len(shape)), (batch.size, *shape))


# The next three leave the rest to the backward walk, which always sums a cotangent down to its
# operand's shape and casts it to its operand's dtype.
broadcast_to = linear(
    "broadcast_to",
    np.broadcast_to,
    "x; shape",
    transpose=lambda g: g,
    result=rearranging.in_given_shape,
    batch=_broadcast_examples,
    reach="gather",
    samples=lambda draw: [call(draw(3, 1), (2, 3, 4))],
    traits={"moves", "view", "gives array"},
)

cast = linear(
    "cast",
    lambda x, dtype: x.astype(dtype),
    "x; dtype",
    transpose=lambda g: g,
    result=in_given_dtype,
    samples=lambda draw: [call(draw(3), np.dtype(complex))],
    traits={"fresh", "copies", "keeps kind"},
)

copy = linear(
    "copy",
    lambda x, order: np.array(x, order=order),
    "x; order",
    transpose=lambda g: g,
    result=same_type(MEMORY_ORDER),
    samples=lambda draw: [call(draw(2, 3), "F"), call(draw(), "C")],
    traits={"moves", "fresh", "reorders", "copies", "gives array"},
)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """An index that applies `index` to `axis` alone."""
    return (slice(None),) * axis + (index,)


_concatenate = linear(
    "concatenate",
    lambda *args: np.concatenate(args[:-2], args[-2]),
    "*arrays; axis, bounds",
    transpose=lambda g, axis, bounds, position: g[
        along(axis, slice(bounds[position], bounds[position + 1]))
    ],
    result=rearranging.concatenated,
    reach="scatter",
    samples=lambda draw: [call(draw(2, 1), draw(2, 0), draw(2, 3), 1, (0, 1, 1, 4))],
    traits={"moves", "fresh"},
)


def concatenate(arrays: list[Array], axis: int) -> Array:
    lengths = (array.shape[axis] if axis < array.ndim else 0 for array in arrays)
    return _concatenate(*arrays, axis, (0, *accumulate(lengths)))


def _stack(*args: Any) -> Array:
    *arrays, axis = args
    # For many scalars or vectors, np.array does the same several times as fast.
    if axis == 0 and arrays[0].ndim <= 1 and len({array.shape for array in arrays}) == 1:
        return np.array(arrays)
    return np.stack(arrays, axis)


stack = linear(
    "stack",
    _stack,
    "*arrays; axis",
    transpose=lambda g, axis, position: g[along(axis, position) if axis else position],
    result=rearranging.stacked_up,
    reach="scatter",
    samples=lambda draw: [call(draw(2), draw(2), draw(2), 1), call(draw(), draw(), 0)],
    traits={"moves", "fresh"},
)


unstack = linear(
    "unstack",
    tuple,
    "x",
    transpose=lambda g: stack(*g, 0),
    result=rearranging.each_row,
    batch=lambda batch: batch.run(
        transpose(batch.operands[0], (1, 0, *range(2, 1 + len(batch.shape(0)))))
    ),
    reach="gather",
    samples=lambda draw: [call(draw(3, 2)), call(draw(2))],
    several_outputs=True,
)


@functools.lru_cache(maxsize=64)
def _rolled_places(length: int, shift: int) -> Array:
    return np.roll(np.arange(length), shift)


def _roll(x: Array, shift: int, axis: int) -> Array:
    # np.roll does the same, but takes longer to work out its slices than to copy small arrays.
    if x.ndim == 1 and len(x) <= 512:
        return x[_rolled_places(len(x), shift)]
    split = -shift % (x.shape[axis] or 1)
    tail, head = along(axis, slice(split, None)), along(axis, slice(split))
    return np.concatenate((x[tail], x[head]), axis, out=np.empty_like(x))


roll: OpFunction = linear(
    "roll",
    _roll,
    "x; shift, axis",
    transpose=lambda g, shift, axis: roll(g, -shift, axis),
    keeps_shape=True,
    result=same_shape(INTEGER, AXIS),
    reach="gather",
    samples=lambda draw: [call(draw(2, 5), 7, 1), call(draw(0), 1, 0)],
    traits={"moves", "fresh"},
)


def matrix_transpose(x: Array) -> Array:
    last = len(x.shape) - 1
    return transpose(x, (*range(last - 1), last, last - 1))


def kept_shape(shape: Shape, axes: tuple[int, ...]) -> Shape:
    """The shape of a reduction over `axes` with `keepdims=True`."""
    return tuple([1 if axis in axes else length for axis, length in enumerate(shape)])
