"""Values that stand for an array without being one, such as one example of a batch.

An interceptor makes them, and only it can compute with them. The rest of tapelib asks them for a
shape, a dtype and a layout, and refuses whatever would need their elements.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tapelib.core.keys import Key, Shape
from tapelib.core.overrides import OPERATIONS
from tapelib.errors import ConversionError

if TYPE_CHECKING:
    from tapelib.core.chain import Interceptor


class HiddenValueError(ConversionError):
    """Something needed the elements of an opaque value."""

    def call_anyway(
        self, function: Any, args: Any, kwargs: Any, run: Callable[[Any, Any], Any] | None = None
    ) -> Any:
        """Serve the call of NumPy or SciPy that raised this, by `run(args, kwargs)` if given."""
        run = run or (lambda args, kwargs: function(*args, **kwargs))
        return OPERATIONS["call_per_example"](function, run, (args, kwargs), self)


class Opaque:
    __slots__ = ("data", "dtype", "key", "owner", "scalar", "shape")
    owner: Interceptor
    shape: Shape
    dtype: np.dtype[Any]
    # True if it stands for a NumPy scalar, which unlike a 0-d array has no views.
    scalar: bool
    # The value and key by which the handlers outside its owner know it.
    data: Any
    key: Key | None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def layout(self) -> NDArray[Any]:
        """A new ndarray that lies in memory as the array it stands for would."""
        raise NotImplementedError

    def refuse(self, use: str) -> NoReturn:
        """Raise a `HiddenValueError` for an attempt to `use` it, such as "branch on"."""
        raise NotImplementedError


class OpenIndex(tuple[Any, ...]):
    """An index with opaque values among its parts."""

    __slots__ = ()

    def has_escaped(self) -> bool:
        return any(isinstance(part, Opaque) and part.owner.finished for part in self)


def is_array(value: Any) -> bool:
    """Whether a tensor's value is, or stands for, an ndarray and not a scalar."""
    return type(value) is np.ndarray or (isinstance(value, Opaque) and not value.scalar)


def is_scalar(value: Any) -> bool:
    return isinstance(value, np.generic) or (isinstance(value, Opaque) and value.scalar)


def contents(value: Any) -> Any:
    """The numbers behind a value, with one more leading axis for each batch. For checks only."""
    while isinstance(value, Opaque):
        value = value.data
    return value
