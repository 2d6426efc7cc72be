"""Giving a result the order in memory that NumPy's has, where tapelib computes it in another way.

That order decides whether `y.ravel()[::4] = 0` writes to `y` or to a copy. Only NumPy knows it, so
its own function is asked, on small arrays that lie in memory as the arguments do.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core.op import Array
from tapelib.core.operands import is_numeric
from tapelib.core.storage import layout_of, memory_order
from tapelib.core.tensor import Tensor
from tapelib.ops.arrays import shapes
from tapelib.plumbing import nest

# Enough for a cross product, and for a second difference.
_SHORT = 3


def like_numpys(
    function: Callable[..., Any], implementation: Callable[..., Any], always: bool
) -> Callable[..., Any]:
    """`implementation`, with its results laid out as those of `function`."""

    @functools.wraps(implementation)
    def laid_out(*args: Any, **kwargs: Any) -> Any:
        return with_layout_of(function, (args, kwargs), implementation(*args, **kwargs), always)

    return laid_out


def with_layout_of(
    function: Callable[..., Any], arguments: Any, result: Any, always: bool = False
) -> Any:
    """`result`, laid out as that of `function(*args, **kwargs)`.

    Unless it is asked `always`, the function is taken to give C order for C order.
    """
    results = nest.leaves(result)
    if not any(map(_has_layout, results)):
        return result
    arrays = filter(_has_layout, [*results, *nest.leaves(arguments)])
    if not always and all(layout_of(array).flags.c_contiguous for array in arrays):
        return result
    # An argument such as `kth` may need the true lengths.
    for longest in (_SHORT, None):
        args, kwargs = nest.map_leaves(functools.partial(_model, longest=longest), arguments)
        with contextlib.suppress(ValueError, IndexError), np.errstate(all="ignore"):
            models = nest.leaves(function(*args, **kwargs))
            return nest.rebuild(result, map(_reordered, results, models))
    return result


def _has_layout(leaf: Any) -> bool:
    return isinstance(leaf, (Tensor, np.ndarray)) and leaf.ndim > 1


def _model(leaf: Any, longest: int | None) -> Any:
    if not (isinstance(leaf, (Tensor, np.ndarray)) and is_numeric(leaf)):
        return leaf
    part = layout_of(leaf)[(*[slice(longest)] * leaf.ndim, ...)]
    ones = np.ones_like(part[(*[slice(None if step else 1) for step in part.strides], ...)])
    return np.broadcast_to(ones, part.shape) if ones.shape != part.shape else ones


def _reordered(result: Array, model: NDArray[Any]) -> Array:
    if not _has_layout(result):
        return result
    order, present = memory_order(model), memory_order(layout_of(result))
    if [n for n in order if result.shape[n] > 1] == [n for n in present if result.shape[n] > 1]:
        return result
    ordered = shapes.copy(shapes.transpose(result, order), "C")
    return shapes.transpose(ordered, shapes.inverse_permutation(order))
