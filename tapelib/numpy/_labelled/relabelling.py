"""Keeping the labels of pandas and xarray objects that enter or leave a transform or a loop."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tapelib.core.foreign import is_foreign, is_pandas, is_xarray
from tapelib.core.operands import as_operand
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidValueError
from tapelib.numpy._labelled.labelled import Labelled, dressed, labelled
from tapelib.numpy._labelled.labels import Coordinates, Labels
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest


class _Field(nest.Wrapper):
    """An xarray object, as a nest."""

    def __init__(self, values: Any, coordinates: Coordinates) -> None:
        self._values, self._traits = values, coordinates

    def _inner(self) -> Any:
        return self._values

    def _around(self, inner: Any) -> Any:
        if isinstance(inner, (Tensor, np.ndarray)):
            return self._traits.blank.copy(data=inner)
        return _Field(inner, self._traits)


def opened(leaf: Any) -> Any:
    """A result of a traced function, as a nest whose leaves are our own."""
    if not is_foreign(leaf):
        return leaf
    if is_xarray(leaf) and leaf.ndim:
        return _Field(as_operand(leaf), Coordinates(leaf))
    return labelled(leaf) if is_pandas(leaf) else as_operand(leaf)


def traits_of(leaf: Any) -> Any:
    """What an argument holds besides its numbers, for the signature of a trace."""
    if isinstance(leaf, Labelled):
        return leaf._traits
    return Labels(leaf) if is_pandas(leaf) else Coordinates(leaf) if is_xarray(leaf) else None


def refuse_other_labels(first: Any, second: Any, name: str) -> None:
    """For two values of which one takes the place of the other, by position."""
    if is_xarray(first) and is_xarray(second):
        axes = [(x.dims, [list(index) for index in x.indexes.values()]) for x in (first, second)]
    elif all(isinstance(x, Labelled) or is_pandas(x) for x in (first, second)):
        axes = [((), list(map(list, x.axes))) for x in (first, second)]
    else:
        return
    if axes[0] != axes[1]:
        raise InvalidValueError(
            f"{name} changes its labels or their order, but is kept as an array. Reindex or "
            "transpose it to have the same ones each time."
        )


def with_labelled_rows(step: Any, xs: Nest, call: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """The step of a scan, which gets the rows of a frame or a DataArray with their labels."""
    originals = nest.wrapped_leaves(xs)
    if not any(is_foreign(x) and getattr(x, "ndim", 0) > 1 for x in originals):
        return step

    def labelled_step(state: Any, row: Any) -> Any:
        pairs = zip(originals, nest.leaves(row), strict=True)
        leaves = [dressed(*pair, without_axis=0) for pair in pairs]
        return call(step, state, nest.rebuild(row, leaves))

    return labelled_step


def rebuilt(template: Nest, tensors: Iterable[Any]) -> Nest:
    """`nest.rebuild`, in which the template's pandas and xarray objects keep their labels."""
    remaining = iter(tensors)
    return nest.map_leaves(lambda leaf: dressed(leaf, next(remaining)), template)
