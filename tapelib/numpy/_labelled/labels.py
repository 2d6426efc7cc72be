"""The labels of a pandas or xarray object, apart from its numbers.

Whatever only moves elements about is left to pandas itself: it is done to an object of the same
labels that holds each element's position, and the tensor is then read at the positions that result.
"""

import functools
import math
from typing import Any

import numpy as np

from tapelib.core.foreign import is_pandas
from tapelib.core.op import Array


class Labels:
    """Those of a Series or a DataFrame. Equal labels can share a trace."""

    def __init__(self, original: Any) -> None:
        self.kind, self.axes, self.shape = type(original), tuple(original.axes), original.shape
        self.options = {"name": original.name} if original.ndim == 1 else {}

    def on(self, array: Any) -> Any:
        """The pandas object with these labels and this plain data."""
        return self.kind(array, *self.axes, **self.options)

    def numbered(self, first: int) -> Any:
        return self.on(np.arange(first, first + math.prod(self.shape)).reshape(self.shape))

    @functools.cached_property
    def positions(self) -> Any:
        return self.numbered(0)

    def __hash__(self) -> int:
        return hash(self.shape)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Labels)
            and (self.kind, self.options) == (other.kind, other.options)
            and all(a.identical(b) for a, b in zip(self.axes, other.axes, strict=True))
        )


class Coordinates:
    """The same for an xarray object, as far as a trace needs it."""

    def __init__(self, original: Any) -> None:
        self.blank = original.copy(data=np.broadcast_to(False, original.shape))

    def __hash__(self) -> int:
        return hash(self.blank.dims)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Coordinates) and self.blank.identical(other.blank)


def gathered(array: Array, positions: Any) -> Array:
    """The elements of `array` at flat `positions`, and NaN where pandas has put none."""
    places = positions.to_numpy() if is_pandas(positions) else np.asarray(positions)
    missing = np.isnan(places)
    index = np.unravel_index(np.where(missing, 0, places).astype(np.intp), array.shape)
    return np.where(missing, np.nan, array[index]) if missing.any() else array[index]
