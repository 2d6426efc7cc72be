"""Reading and writing with an index that makes an array's length undecided."""

from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.operands import as_tensor
from tapelib.core.tensor import Tensor
from tapelib.following.access.items import for_open_index, set_item
from tapelib.following.drivers.deciding import is_undecided
from tapelib.following.drivers.steps import OpenRange, strong
from tapelib.following.stakes import resolved
from tapelib.following.unsure import raise_if
from tapelib.graph.open_arrays import masked
from tapelib.graph.open_arrays.base import OpenArray, refusal
from tapelib.graph.open_arrays.masked import Masked
from tapelib.graph.open_arrays.runs import run_of
from tapelib.graph.open_arrays.spans import Span, blank, span_of
from tapelib.graph.statements.values import NoGraph
from tapelib.ops.aliasing.views import follow, read_at
from tapelib.ops.arrays.indices import normalise_index

# The NumPy back end takes a loop element by element. So many rounds unroll in a few seconds.
_MOST_ROUNDS_UNROLLED = 2000


def _parts(index: Any) -> list[Any]:
    return list(index) if type(index) is tuple else [index]


def _leading_mask(index: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """The mask, and an index that selects all else of the array."""
    mask, *rest = _parts(index)
    if (
        type(mask) is Tensor
        and mask.dtype == bool
        and all(x is ... or type(x) in (int, slice) for x in rest)
    ):
        return mask, (*[slice(None)] * mask.ndim, *rest)
    return None


def _as_places(array: Any, index: Any) -> tuple[Any, ...] | None:
    """The same index with an integer array, if it has one undecided slice of a known length."""
    parts = _parts(index)
    is_open = [type(x) is slice and any(map(is_undecided, (x.start, x.stop))) for x in parts]
    advanced = [n for n, part in enumerate(parts) if is_open[n] or type(part) is not slice]
    # Integers around a slice would put the selection's axes in another order.
    if sum(is_open) != 1 or advanced[-1] - advanced[0] >= len(advanced) or len(parts) > array.ndim:
        return None
    if any(x is None or x is ... or np.ndim(x) for x in parts if type(x) is not slice):
        return None
    axis = is_open.index(True)
    if type((run := run_of(parts[axis], array.shape[axis])).length) is not int:
        return None
    parts[axis] = run.start + run.step * np.arange(run.length)
    return tuple(parts)


def _refuse_if_unrolling_is_better() -> None:
    tracer: Any = current().tracer
    is_short = getattr(tracer, "may_unroll", False) and tracer.rounds <= _MOST_ROUNDS_UNROLLED
    if is_short and not tracer.collector.is_native:
        raise NoGraph(
            "takes slices of changing length, which only machine code does quickly in a loop"
        )


def read(array: Any, index: Any) -> Any:
    if found := _leading_mask(index):
        return Masked.of(as_tensor(resolved(array)[found[1]]), found[0])
    if (places := _as_places(array, index)) is not None:
        whole = (
            for_open_index(array, (slice(None),))
            if type(array := resolved(array)) is np.ndarray
            else array
        )
        places = normalise_index(places)[0]
        return follow(whole, places, read_at(whole, places), is_slice=True)
    _refuse_if_unrolling_is_better()
    part = span_of(array)[index]
    if isinstance(part, Span):
        part.selected_by = index
    return part


def write(array: Any, index: Any, value: Any) -> None:
    if found := _leading_mask(index):
        mask, rest = found
        whole = resolved(array)[rest]
        masked.write(as_tensor(whole), mask, value, lambda _, new: set_item(array, rest, new))
    elif not isinstance(value, OpenArray) and (places := _as_places(array, index)) is not None:
        set_item(array, places, value)
    else:
        _refuse_if_unrolling_is_better()
        span_of(array)[index] = value


def filled(number: Any, shape: Any, dtype: Any = float) -> Span:
    """For `np.zeros` and its kin."""
    _refuse_if_unrolling_is_better()
    shape = list(map(strong, shape if type(shape) in (list, tuple) else [shape]))
    for length in shape:
        raise_if(length < 0, ValueError, "negative dimensions are not allowed")
    if not number:
        return blank(shape, dtype)
    return Span(shape, dtype, lambda _: np.dtype(dtype).type(number))


def arange(*bounds: Any) -> Span:
    if any(np.result_type(getattr(x, "dtype", x)).kind not in "iu" for x in bounds):
        raise refusal()
    _refuse_if_unrolling_is_better()
    steps = OpenRange(*bounds)
    length = np.maximum(steps.length, 0)
    return Span([length], int, lambda index: strong(steps.at(index[0])))
