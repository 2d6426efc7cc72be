"""What an undecided mask selects, kept as the whole array beside the mask."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.batching.batcher import Batched
from tapelib.core.opaque import with_bounds
from tapelib.core.operands import as_array, as_tensor
from tapelib.core.tensor import Tensor
from tapelib.following.unsure import raise_if
from tapelib.graph.open_arrays.base import OpenArray
from tapelib.graph.open_arrays.spans import Span, span_of
from tapelib.graph.tracing.traced import Traced


class Masked(OpenArray):
    """The axes of the mask are the first of `whole`, and stand for the first axis of this."""

    def __init__(self, mask: Tensor, whole: Any, count: Any = None) -> None:
        count = with_bounds(np.count_nonzero(mask), (0, mask.size)) if count is None else count
        self.mask, self.whole, self._span = mask, whole, None
        self.shape, self.dtype = (count, *whole.shape[mask.ndim :]), whole.dtype

    @classmethod
    def of(cls, array: Any, mask: Tensor) -> "Masked":
        if not mask.ndim:
            array, mask = as_tensor(array)[None], mask[None]
        if array.shape[: mask.ndim] != mask.shape:
            raise IndexError(
                f"A mask of shape {mask.shape} does not fit an array of shape {array.shape}."
            )
        # What it leaves out must not be able to raise, or to meet a pole.
        return cls(mask := as_tensor(mask), _where(mask, as_tensor(array), array.dtype.type(1)))

    def _with(self, whole: Any) -> "Masked":
        return Masked(self.mask, whole, self.shape[0])

    def spread(self, value: Any) -> Any:
        """An operand in the shape of the whole, or None if it may differ along the first axis."""
        if isinstance(value, Masked) and value._span is None and value.ndim == self.ndim:
            return value.whole if self._has_the_mask_of(value) else None
        if isinstance(value, OpenArray):
            return None
        value = as_array(value) if type(value) in (list, tuple) else value
        if np.ndim(value) < self.ndim:
            return value
        return value[0] if np.shape(value)[:1] == (1,) and np.ndim(value) == self.ndim else None

    def _has_the_mask_of(self, other: "Masked") -> bool:
        ours, theirs = self.mask._value, other.mask._value
        while type(ours) is type(theirs) is Batched and ours.owner is theirs.owner:
            ours, theirs = ours.data, theirs.data
        if ours is theirs or type(ours) is type(theirs) is np.ndarray or ours.shape != theirs.shape:
            return ours is theirs or (ours.shape == theirs.shape and np.array_equal(ours, theirs))
        is_traced = type(ours) is type(theirs) is Traced and ours.owner is theirs.owner
        if not (is_traced and ours.owner.fingerprint(ours) == ours.owner.fingerprint(theirs)):
            return False
        raise_if(np.any(self.mask != other.mask), ValueError, "two masks that look alike differ")
        return True

    def mapped(self, function: Callable[..., Any], *operands: Any) -> Any:
        leader = max((x for x in operands if isinstance(x, Masked)), key=lambda x: x.ndim)
        wholes = [x if x is None else leader.spread(x) for x in operands]
        if any(whole is None and x is not None for whole, x in zip(wholes, operands, strict=True)):
            return self.as_span().mapped(function, *operands)
        with np.errstate(divide="ignore", invalid="ignore"):
            whole = function(*wholes)
        return leader._with(whole if np.ndim(whole) else np.broadcast_to(whole, leader.whole.shape))

    def reduced(self, combine: np.ufunc, axes: Sequence[int], start: Any) -> Any:
        if self._span is not None:
            return self._span.reduced(combine, axes, start)
        own = [self.mask.ndim - 1 + axis for axis in axes if axis]
        if 0 not in axes:
            return self._with(combine.reduce(self.whole, tuple(own)))
        return combine.reduce(_where(self.mask, self.whole, start), (*range(self.mask.ndim), *own))

    def __getitem__(self, index: Any) -> Any:
        parts = index if type(index) is tuple else (index,)
        is_static = all(x is None or x is ... or type(x) in (int, slice) for x in parts)
        keeps_first = parts and (
            (type(parts[0]) is slice and parts[0] == slice(None))
            or (parts[0] is ... and parts[1:] == (None,))
        )
        if self._span is None and is_static and keeps_first:
            return self._with(self.whole[(*[slice(None)] * (self.mask.ndim - 1), *parts)])
        return self.as_span()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        if self._span is None and index is ... and (whole := self.spread(value)) is not None:
            self.whole = np.broadcast_to(as_tensor(whole).astype(self.dtype), self.whole.shape)
        else:
            self.as_span()[index] = value

    def as_span(self) -> Any:
        """From then on it has its elements there, since a view of them may be written to."""
        if self._span is None:
            rows = as_tensor(self.whole).reshape(self.mask.size, *self.shape[1:])
            places = np.argsort(~self.mask.ravel(), kind="stable")
            self._span = Span(self.shape, self.dtype, lambda index: index, rows[places])  # type: ignore[assignment]
        return span_of(self._span)

    def ordinary(self) -> Tensor:
        return self.as_span().ordinary()


def _where(mask: Tensor, a: Any, b: Any) -> Any:
    return np.where(mask.reshape(*mask.shape, *[1] * (a.ndim - mask.ndim)), a, b)


def write(array: Any, mask: Tensor, value: Any, store: Callable[[Any, Any], None]) -> None:
    """`array[mask] = value`. `store` is given an index and a value."""
    if not mask.ndim:
        write(array[None], mask[None], value, lambda index, new: store(index, new[0]))
        return
    target = Masked.of(array, mask)
    if (whole := target.spread(value)) is not None:
        store(
            ...,
            _where(mask, np.broadcast_to(as_tensor(whole).astype(array.dtype), array.shape), array),
        )
        return
    target.as_span()[...] = value
    rows = target.as_span()._array[np.maximum(np.cumsum(mask.ravel()) - 1, 0)]
    store(..., _where(mask, rows.reshape(array.shape), array))
