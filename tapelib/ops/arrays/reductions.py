"""Sums, products and extremes. `axes` is always a tuple of non-negative numbers."""

import math
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.keys import Key, Shape
from tapelib.core.op import Array
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.precision import LONGEST_SUM, is_long, widened, wider
from tapelib.ops.declaring.batching import Batch, along_axis, shifted, with_params
from tapelib.ops.declaring.declare import OpFunction, general, linear
from tapelib.ops.declaring.rules import Formula, conjugate
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.ops.declaring.zero_wins import times
from tapelib.ops.elementwise.logic import where
from tapelib.ops.elementwise.ratios import is_normal, times_ratio
from tapelib.ops.elementwise.singularities import Kink
from tapelib.ops.kernels import short_rows
from tapelib.ops.results.basic import reduced, same_shape
from tapelib.ops.results.params import AXIS
from tapelib.ops.results.rearranging import spread_out

Axes = tuple[int, ...]


def _samples(draw: Draw) -> list[Sample]:
    return [call(draw(2, 3, 2), (0, 2)), call(draw(5), (0,)), call(draw(), ())]


# NumPy's loops run along the last axis, and take ten times as long per element if that is short.
_SHORT = 16
_SMALL = 4096


def _sum(x: Array, axes: Axes) -> Array:
    if x.size > _SMALL and len(axes) == 1 and x.shape[-1] <= _SHORT and x.dtype.char in "fd":
        length, after = x.shape[axes[0]], math.prod(x.shape[axes[0] + 1 :])
        if x.flags.c_contiguous and axes[0] == x.ndim - 1 and short_rows.suit(x.shape):
            return short_rows.add_up(x)
        if x.flags.c_contiguous and (after > 1 or length <= _SHORT) and after <= _SHORT:
            ones = np.ones(length, x.dtype)
            total = (
                x.reshape(-1, length) @ ones if after == 1 else ones @ x.reshape(-1, length, after)
            )
            return total.reshape(x.shape[: axes[0]] + x.shape[axes[0] + 1 :])
    # A tangent is often a broadcast, which NumPy does not add pairwise although its value is.
    if x.dtype in LONGEST_SUM and 0 in x.strides and x.ndim - 1 in axes and _is_long(x, axes):
        return _sum_in_wider_dtype(x, axes)
    return np.add.reduce(x, axes)


def _to_each_term(g: Array, axes: Axes, like: Key) -> Array:
    return spread(shapes.before_repeating(g, like.shape), axes, like.shape)


class _SumOfExamples(along_axis):
    """NumPy adds an example's last axis pairwise, but in the batch that may be a slow axis."""

    def __call__(self, batch: Batch) -> Array:
        (x,), axes = batch.operands, shifted(batch.params[0])
        return (
            _long_sum(x, axes) if x.ndim - 1 in axes and _is_long(x, axes) else batch.run(x, axes)
        )


sum_over = linear(
    "sum_over",
    _sum,
    "x; axes",
    transpose=_to_each_term,
    result=reduced,
    batch=_SumOfExamples(0),
    samples=lambda draw: [*_samples(draw), *(call(draw(40, 40, 3), (axis,)) for axis in range(3))],
    traits={"fresh"},
)


def _sum_in_wider_dtype(x: Array, axes: Axes) -> Array:
    is_pairwise = x.flags.c_contiguous and axes == tuple(range(x.ndim - len(axes), x.ndim))
    if is_pairwise or x.dtype == wider(x.dtype):
        return np.add.reduce(x, axes)
    return np.add.reduce(x, axes, wider(x.dtype)).astype(x.dtype)


_long_sum: OpFunction = linear(
    "long_sum",
    _sum_in_wider_dtype,
    "x; axes",
    transpose=_to_each_term,
    result=reduced,
    samples=_samples,
    traits={"fresh"},
)


def _is_long(x: Array, axes: Axes) -> bool:
    # The components of a parallel tensor may differ in length.
    return x.dtype in LONGEST_SUM and is_long(
        math.prod([x.shape[axis] or math.inf for axis in axes]), x.dtype
    )


def add_up(x: Array, axes: Axes) -> Array:
    """`sum_over` for derivatives: along any axis it is as accurate as NumPy is along the last."""
    return (_long_sum if _is_long(x, axes) else sum_over)(x, axes)


def _exact_sum(x: Array, axes: Axes) -> Array:
    rows = np.moveaxis(x, axes, range(-len(axes), 0))
    totals = np.empty(rows.shape[: x.ndim - len(axes)], x.dtype)
    for index in np.ndindex(totals.shape):
        totals[index] = math.fsum(np.ravel(rows[index]).tolist())
    return totals[()]


# Not `linear`, since `math.fsum` would raise for a tangent that holds both infinities.
exact_sum = general(
    "exact_sum",
    _exact_sum,
    "x; axes",
    vjp=_to_each_term,
    jvp=lambda t, axes: add_up(t, axes),
    result=reduced,
    samples=_samples,
    real_only=True,
)


def _spread(x: Array, axes: Axes, shape: Shape) -> Array:
    if x.ndim:
        x = x.reshape(shapes.kept_shape(shape, axes))
    # A broadcast moves no data, but takes as long to set up as filling a few thousand elements.
    if math.prod(shape) > _SMALL:
        if axes == (len(shape) - 1,) and shape[-1] <= _SHORT:
            if short_rows.suit(shape):
                return short_rows.repeat(x[..., 0], shape)
            return np.repeat(x, shape[-1], -1)
        return np.broadcast_to(x, shape)
    filled = np.empty(shape, x.dtype)
    filled[...] = x
    return filled


# Repeats `x` along the `axes` of `shape`, which `x` lacks.
spread: OpFunction = linear(
    "spread",
    _spread,
    "x; axes, shape",
    transpose=lambda g, axes: add_up(g, axes),
    result=spread_out,
    batch=with_params(lambda batch, axes, shape: (shifted(axes), (batch.size, *shape))),
    reach="gather",
    samples=lambda draw: [call(draw(3), (0, 2), (2, 3, 4)), call(draw(), (0,), (4,))],
    traits={"view", "gives array"},
)


def _reduction(name: str, ufunc: np.ufunc, times_partials: Formula, **options: Any) -> OpFunction:
    """`times_partials(d, x, out, axes)` is `d` times the slope of the result in each element."""

    def vjp(g: Array, x: Array, out: Array, axes: Axes) -> Array:
        kept = shapes.kept_shape(x.shape, axes)
        g, out = shapes.reshape(g, kept), shapes.reshape(out, kept)
        return conjugate(times_partials(conjugate(g), x, out, axes))

    def jvp(t: Array, x: Array, out: Array, axes: Axes) -> Array:
        out = shapes.reshape(out, shapes.kept_shape(x.shape, axes))
        return add_up(times_partials(t, x, out, axes), axes)

    return general(
        name,
        ufunc.reduce,
        "x; axes",
        vjp=vjp,
        jvp=jvp,
        result=reduced,
        samples=_samples,
        traits={"fresh"},
        **options,
    )


def _split_among_extremes(d: Array, x: Array, out: Array, axes: Axes) -> Array:
    """An even split among the entries that reach the extreme. Float16 could not count them."""
    reached = (x == out).astype(np.promote_types(x.dtype, np.float32))
    return times(d, reached / shapes.reshape(add_up(reached, axes), out.shape))


def _pair_at_extreme(side: int, out: Array, axes: Axes, x: Array) -> Kink | None:
    """A tie of two is the kink of `maximum`. That of more has no smooth square."""
    if x.dtype.kind == "c":
        return None
    kept = shapes.kept_shape(x.shape, axes)
    reached = (x == shapes.reshape(out, kept)) & np.isfinite(x)

    def halves(x: Array) -> list[Array]:
        mean = shapes.reshape(sum_over(where(reached, x, 0), axes), kept) / 2
        return [where(reached, x - mean, 0) / 2]

    return Kink(np.sum(reached, axes) == 2, [x], halves, side, axes=axes)


max_over, min_over = (
    _reduction(
        name, ufunc, _split_among_extremes, kink=partial(_pair_at_extreme, side), selects=True
    )
    for name, ufunc, side in [("max_over", np.maximum, 1), ("min_over", np.minimum, -1)]
)


def _times_others(d: Array, x: Array, out: Array, axes: Axes) -> Array:
    """Where the product of the others is out of range and that of all is not, it is `out / x`."""
    order = (*[axis for axis in range(x.ndim) if axis not in axes], *axes)
    others = shapes.reshape(_others_in_row(as_rows(x, axes)), tuple([x.shape[i] for i in order]))
    others = shapes.transpose(others, shapes.inverse_permutation(order))
    strays = is_normal(out) & ~is_normal(others)
    return times_ratio(d, where(strays, out, others), where(strays, x, 1))


def as_rows(x: Array, axes: Axes) -> Array:
    """`x` with `axes` moved to the end and merged into one."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    moved, count = shapes.transpose(x, (*kept, *axes)), len(kept)
    return shapes.reshape(moved, (*moved.shape[:count], math.prod(moved.shape[count:])))


def _others_in_row(x: Array) -> Array:
    """For each entry, the product of the others along the last axis.

    `out / x` fails at a zero. This only multiplies, pair by pair, so it is right to any order.
    """
    *batch, length = x.shape
    if length <= 1:
        return np.ones(x.shape, x.dtype)
    if length % 2:
        x = shapes.concatenate([x, np.ones((*batch, 1), x.dtype)], len(batch))
    left, right = x[..., 0::2], x[..., 1::2]
    other_pairs = _others_in_row(left * right)
    pairs = shapes.stack(other_pairs * right, other_pairs * left, x.ndim)
    return shapes.reshape(pairs, x.shape)[..., :length]


prod_over = _reduction("prod_over", np.multiply, _times_others)


def _sums_to_the_end(g: Array, axis: int) -> Array:
    return np.flip(cumsum(np.flip(widened(g) if _is_long(g, (axis,)) else g, axis), axis), axis)


cumsum: OpFunction = linear(
    "cumsum_along",
    np.cumsum,
    "x; axis",
    transpose=_sums_to_the_end,
    result=same_shape(AXIS),
    reach="scan",
    samples=lambda draw: [call(draw(2, 4), 1)],
    traits={"fresh"},
)
