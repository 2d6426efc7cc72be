"""An array of undecided shape, as a formula for its element at any index."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from tapelib.core.chain import current
from tapelib.core.opaque import HiddenValueError, bounds_of
from tapelib.core.operands import as_array, as_tensor
from tapelib.core.storage import Storage, view_of
from tapelib.core.tensor import Tensor, wrap
from tapelib.following.access.items import get_item, set_item
from tapelib.following.drivers.deciding import is_undecided
from tapelib.following.drivers.steps import Steps, strong
from tapelib.following.stakes import resolved
from tapelib.following.unsure import raise_if
from tapelib.graph.open_arrays.base import OpenArray, dtype_of, refusal
from tapelib.graph.open_arrays.runs import Run, checked_place, run_of
from tapelib.graph.statements.loops import folded
from tapelib.ops.arrays.precision import wider

Index = tuple[Any, ...]
Reader = Callable[[Index], Any]


class _Reading:
    """The elements of a part of an array, as they were when a formula took them."""

    # While one is alive, a write to its array would have to keep the whole of that as it was.
    ALIVE: ClassVar[weakref.WeakSet["_Reading"]] = weakref.WeakSet()

    def __init__(self, span: "Span", array: Any) -> None:
        self.span, self.tracer = span, current().tracer
        self.storage = view_of(array).storage if type(array) is Tensor else None
        self.ALIVE.add(self)

    @classmethod
    def copy_out(cls, storage: Storage) -> None:
        for reading in sorted(cls.ALIVE, key=id):
            if reading.storage is storage and reading.tracer is current().tracer:
                reading.span, reading.storage = reading.span.stored(), None


class Span(OpenArray):
    """For an index, `place` gives that into `array`, or the element if there is no array."""

    def __init__(self, shape: Sequence[Any], dtype: Any, place: Reader, array: Any = None) -> None:
        self.shape, self.dtype, self._place, self._array = (
            tuple(shape),
            np.dtype(dtype),
            place,
            array,
        )
        self._tracer = current().tracer
        # The lengths that it has unless a slice reaches past an end.
        self.usual_shape: Sequence[int | None] = [n if type(n) is int else None for n in shape]
        # The index by which it was selected, which `a[i:j] += b` goes on to assign it to.
        self.selected_by: Any = None
        # For a part of a formula: that, and the index into it for each of its own.
        self._whole: tuple[Span, Callable[[Index], Index]] | None = None

    def read(self, index: Index) -> Any:
        return (
            self._place(index) if self._array is None else get_item(self._array, self._place(index))
        )

    def as_span(self) -> "Span":
        return self

    def is_view_of(self, array: Any, index: Any) -> bool:
        return self._array is array and self.selected_by is index

    def frozen(self) -> "Span":
        """Its present elements, which no later write changes."""
        if self._array is None and self._whole is not None:
            whole, inner = self._whole[0].frozen(), self._whole[1]
            return Span(self.shape, self.dtype, lambda i: whole.read(inner(i)))._usually(
                self.usual_shape
            )
        if self._array is None:
            return Span(self.shape, self.dtype, self._place)._usually(self.usual_shape)
        array = resolved(self._array)
        reading = _Reading(Span(self.shape, self.dtype, self._place, as_tensor(array)), array)
        return Span(self.shape, self.dtype, lambda index: reading.span.read(index))._usually(
            self.usual_shape
        )

    def _usually(self, shape: Sequence[int | None]) -> "Span":
        self.usual_shape = shape
        return self

    def stored(self) -> "Span":
        """A copy, in an array that is as long as it can be."""
        copy = blank(self.shape, self.dtype)
        copy._fill(lambda index, _: self.read(index))
        return copy._usually(self.usual_shape)

    def ordinary(self) -> Tensor:
        try:
            shape = [
                operator.index(n) if usual is None else usual
                for n, usual in zip(self.shape, self.usual_shape, strict=True)
            ]
        except HiddenValueError:
            raise refusal() from None
        for length, usual in zip(self.shape, shape, strict=True):
            raise_if(length != usual, ValueError, "a slice reaches past the end of its array")
        copy = Span(shape, self.dtype, self.read).stored()._array
        view_of(copy).template = view_of(copy).template.view()
        view_of(copy).template.flags.writeable = False
        return copy

    def as_steps(self) -> Steps:
        return Steps(
            self.shape[0], lambda number: self._indexed([number], checks=False), self.ordinary
        )

    # Parts

    def __getitem__(self, index: Any) -> Any:
        return self._indexed(list(index) if type(index) is tuple else [index])

    def _indexed(self, parts: list[Any], checks: bool = True) -> Any:
        if any(
            isinstance(part, OpenArray) or np.ndim(part)
            for part in parts
            if type(part) is not slice
        ):
            return self._gathered(parts)
        # For each of its axes a place or a run, and for each axis of the result the run or None.
        axes: list[Any] = []
        runs: list[Run | None] = []
        for part in _spelt_out(parts, self.ndim):
            if part is None:
                runs.append(None)
            elif type(part) is slice:
                runs.append(run := run_of(part, self.shape[len(axes)]))
                axes.append(run)
            else:
                axes.append(checked_place(part, self.shape[len(axes)]) if checks else strong(part))

        def inner(index: Index) -> Index:
            numbers = iter([number for number, run in zip(index, runs, strict=True) if run])
            return tuple(
                [axis.place(next(numbers)) if type(axis) is Run else axis for axis in axes]
            )

        if not runs:
            return self.read(inner(()))
        part = self._reindexed([run.length if run else 1 for run in runs], inner)
        return part._usually(
            [
                1 if run is None else run.length if type(run.length) is int else run.usual_length
                for run in runs
            ]
        )

    def _reindexed(self, shape: Sequence[Any], inner: Callable[[Index], Index]) -> "Span":
        """A view. A formula has to be given memory first, for a write to show in both."""
        if self._array is not None:
            place = self._place
            return Span(shape, self.dtype, lambda index: place(inner(index)), self._array)
        view = Span(shape, self.dtype, lambda index: self.read(inner(index)))
        view._whole = self, inner
        return view

    def _gathered(self, parts: list[Any]) -> "Span":
        """For integer arrays at the start of an index. The result is a copy."""
        places, inner = self._places(parts)
        return self._reindexed(places, inner).frozen()

    def _places(self, parts: list[Any]) -> tuple[list[Any], Callable[[Index], Index]]:
        while parts and type(parts[-1]) is slice and parts[-1] == slice(None):
            parts = parts[:-1]
        if any(part is None or part is ... or type(part) is slice for part in parts):
            raise refusal()
        shape, readers = _broadcast(parts)
        if any(span_of(part).dtype.kind not in "iu" for part in parts):
            raise refusal()
        lengths = self.shape[: len(parts)]

        def inner(index: Index) -> Index:
            found = [read(index[: len(shape)]) for read in readers]
            return (*map(checked_place, found, lengths), *index[len(shape) :])

        return [*shape, *self.shape[len(parts) :]], inner

    def transposed(self, axes: Sequence[int]) -> "Span":
        order = [axis % self.ndim for axis in axes]
        return self._reindexed(
            [self.shape[axis] for axis in order],
            lambda index: tuple(index[order.index(axis)] for axis in range(self.ndim)),
        )

    # Computing

    def mapped(self, function: Callable[..., Any], *operands: Any) -> "Span":
        operands = tuple(as_array(x) if type(x) in (list, tuple) else x for x in operands)
        shape, readers = _broadcast(operands)
        result = Span(
            shape, dtype_of(function, operands), lambda i: function(*[read(i) for read in readers])
        )
        return (
            result._usually(self.usual_shape)
            if len(shape) == self.ndim and all(map(operator.is_, shape, self.shape))
            else result
        )

    def reduced(self, combine: np.ufunc, axes: Sequence[int], start: Any) -> Any:
        kept = [axis for axis in range(self.ndim) if axis not in axes]
        source = self.frozen().transposed([*kept, *axes])
        first = start.astype(wider(start.dtype)) if combine is np.add else start

        def total(index: Index, so_far: Any) -> Any:
            if len(index) == self.ndim:
                return combine(so_far, source.read(index))
            return folded(
                source.shape[len(index)], lambda k, value: total((*index, k), value), so_far
            )

        result = Span(
            source.shape[: len(kept)],
            start.dtype,
            lambda i: as_tensor(total(i, first)).astype(start.dtype),
        )
        if not kept:
            return result.read(())[()]
        result = result.stored()
        return result if any(map(is_undecided, result.shape)) else result._array

    def place_of_best(self, is_better: np.ufunc) -> Any:
        """The first NaN is the best."""
        raise_if(
            self.shape[0] == 0, ValueError, "attempt to get the place of an extreme of nothing"
        )

        def step(number: Any, state: Any) -> Any:
            (place, best), value = state, self.read((number,))
            wins = is_better(value, best) | ((value != value) & (best == best))
            return np.where(wins, number, place)[()], np.where(wins, value, best)[()]

        return folded(self.shape[0], step, (np.int64(0), self.read((0,))))[0]

    # Writing

    def _with_memory(self) -> "Span":
        if self._array is None:
            if self._tracer is not current().tracer:
                raise refusal()
            if (whole := self._whole) is not None:
                home = whole[0]._with_memory()._reindexed(self.shape, whole[1])
            else:
                home = self.stored()
            self._place, self._array = home._place, home._array
        return self

    def _fill(self, element: Callable[[Index, Callable[[], Any]], Any]) -> None:
        """`element` is given an index, and a way to get what is there now."""

        def rest(index: Index) -> None:
            if len(index) < self.ndim:
                folded(self.shape[len(index)], lambda number, _: rest((*index, number)), None)
            else:
                place = self._place(index)
                set_item(self._array, place, element(index, lambda: get_item(self._array, place)))

        rest(())

    def _reader_for(self, value: Any) -> Reader:
        """For a value that is about to be written to this."""
        value = span_of(value)
        while value.ndim > self.ndim:
            raise_if(value.shape[0] != 1, ValueError, "could not broadcast the value to its target")
            value = (
                value._indexed([0], checks=False) if value.ndim > 1 else span_of(value.read((0,)))
            )
        read = _aligned(value.frozen(), self.shape)
        if type(array := resolved(self._array)) is Tensor:
            _Reading.copy_out(view_of(array).storage)
        return read

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(value, Span) and value.is_view_of(self._array, index):
            return
        parts, whole = list(index) if type(index) is tuple else [index], self._with_memory()
        if any(
            isinstance(part, OpenArray) or np.ndim(part)
            for part in parts
            if type(part) is not slice
        ):
            target = whole._reindexed(*whole._places(parts))
        else:
            target = whole._indexed(
                [*parts, None]
                if not any(part is ... or part is None or type(part) is slice for part in parts)
                and len(parts) == self.ndim
                else parts
            )
        read = target._reader_for(value)
        target._fill(lambda index, _: read(index))

    def update(self, ufunc: np.ufunc, *others: Any) -> None:
        if not np.can_cast(dtype_of(ufunc, [self, *others]), self.dtype, "same_kind"):
            raise TypeError(f"Cannot cast the result of {ufunc.__name__} to {self.dtype}.")
        readers = list(map(self._with_memory()._reader_for, others))
        self._fill(lambda index, old: ufunc(old(), *[read(index) for read in readers]))

    def accumulate(self, ufunc: np.ufunc, array: Any, index: Any, value: Any) -> None:
        """`ufunc.at`."""
        whole = span_of(array)._with_memory()
        whole._reindexed(*whole._places(list(index) if type(index) is tuple else [index])).update(
            ufunc, value
        )


def span_of(value: Any) -> Span:
    if isinstance(value, OpenArray):
        return value.as_span()
    array = value if type(value) in (np.ndarray, Tensor) else as_array(value)
    if not np.ndim(array):
        number = as_tensor(value) if isinstance(value, Tensor) else value
        return Span(
            (),
            np.result_type(array) if not isinstance(array, Tensor) else array.dtype,
            lambda _: number,
        )
    return Span(array.shape, array.dtype, lambda index: index, array)


def blank(shape: Sequence[Any], dtype: Any) -> Span:
    """Zeros."""
    bounds = list(map(bounds_of, shape))
    if not all(bounds) or max(high for _, high in filter(None, bounds)) >= 1 << 40:
        raise refusal()
    return Span(
        shape,
        dtype,
        lambda index: index,
        wrap(np.zeros([max(high, 0) for _, high in filter(None, bounds)], dtype)),
    )


def _spelt_out(parts: list[Any], rank: int) -> list[Any]:
    named = sum(part is not None and part is not ... for part in parts)
    if named > rank:
        raise IndexError(f"too many indices for an array with {rank} axes")
    place = next((n for n, part in enumerate(parts) if part is ...), len(parts))
    return [*parts[:place], *[slice(None)] * (rank - named), *parts[place + 1 :]]


def _is_one(length: Any) -> bool:
    return type(length) is int and length == 1


def _aligned(span: Span, shape: Sequence[Any]) -> Reader:
    """Its element for an index of this shape. Only a length that is known to be 1 is repeated."""
    own = shape[len(shape) - span.ndim :]
    for ours, theirs in zip(span.shape, own, strict=True):
        if not _is_one(ours) and ours is not theirs:
            raise_if(ours != theirs, ValueError, "operands could not be broadcast together")
    return lambda index: span.read(
        tuple(
            [
                0 if _is_one(n) else k
                for n, k in zip(span.shape, index[len(shape) - span.ndim :], strict=True)
            ]
        )
    )


def _broadcast(operands: Sequence[Any]) -> tuple[list[Any], list[Reader]]:
    spans = [
        Span((), object, lambda _: None) if x is None else span_of(x).frozen() for x in operands
    ]
    shape = []
    for axis in range(-max(span.ndim for span in spans), 0):
        lengths = [x.shape[axis] for x in spans if x.ndim >= -axis and not _is_one(x.shape[axis])]
        shape.append(next((n for n in lengths if type(n) is not int), lengths[0] if lengths else 1))
    return shape, [_aligned(span, shape) for span in spans]
