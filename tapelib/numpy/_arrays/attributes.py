"""The attributes of ndarray that concern its memory: `flat`, `flags`, `base`, `strides`, `view`.

A tensor has no memory that others can reach. These answer from its place in its storage.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tapelib.core.conversions import TO_BYTES
from tapelib.core.op import Array
from tapelib.core.opaque import is_array
from tapelib.core.overrides import OPERATIONS
from tapelib.core.storage import View, layout_of
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.numpy._arrays.taking import positions_in, read_flat
from tapelib.numpy._arrays.writing import write_flat
from tapelib.numpy._dispatch.arguments import plain
from tapelib.numpy._dispatch.declare import blank
from tapelib.ops.aliasing.views import read_only


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: compare(self.copy(), other)


class FlatIterator:
    """`t.flat`: the elements in C order, to iterate over, read or write, each at its own cost."""

    def __init__(self, base: Tensor) -> None:
        self.base = base
        self.index = 0

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Tensor:
        if self.index >= len(self):
            raise StopIteration
        element = self.base[self.coords]
        self.index += 1
        return element

    @property
    def coords(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.index, self.base.shape)))

    def _positions(self, index: Any) -> NDArray[np.intp]:
        if isinstance(index, tuple) and len(index) == 1:
            (index,) = index
        if index is ... or isinstance(index, slice):
            return np.arange(*(slice(None) if index is ... else index).indices(len(self)))
        index = plain(index)
        # Indexing an array without data raises NumPy's own IndexError.
        blank((len(self),))[index]
        is_mask = np.asarray(index).dtype == bool
        return np.flatnonzero(index) if is_mask else positions_in(len(self), index)

    def __getitem__(self, index: Any) -> Tensor:
        return read_flat(self.base, self._positions(index))

    def __setitem__(self, index: Any, values: Any) -> None:
        values = values.copy() if isinstance(values, FlatIterator) else values
        write_flat(self.base, self._positions(index), values)

    def copy(self) -> Tensor:
        return self.base.flatten()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self.copy().__array__(dtype, copy)

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _comparison, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    )


class Flags:
    """`t.flags`: those of the ndarray that `t` stands for. Only `writeable` can be set."""

    __slots__ = ("_tensor",)
    _tensor: Tensor

    def __init__(self, tensor: Tensor) -> None:
        object.__setattr__(self, "_tensor", tensor)

    def __getattr__(self, name: str) -> Any:
        if name == "owndata":
            return _base(self._tensor) is None
        if name == "writeable" and not _can_be_written(self._tensor):
            return False
        return getattr(layout_of(self._tensor).flags, name)

    def __getitem__(self, key: Any) -> Any:
        name = {"W": "writeable", "O": "owndata"}.get(key, key).lower()
        if name in ("writeable", "owndata"):
            return getattr(self, name)
        return layout_of(self._tensor).flags[key]

    def __setattr__(self, name: str, value: bool) -> None:
        if name not in ("writeable", "WRITEABLE", "W"):
            raise InvalidValueError(f"Cannot set the flag {name!r} of a Tensor.")
        _setflags(self._tensor, value)

    __setitem__ = __setattr__

    def __repr__(self) -> str:
        names = ("C_CONTIGUOUS", "F_CONTIGUOUS", "OWNDATA", "WRITEABLE", "ALIGNED")
        return "".join(f"  {name} : {self[name]}\n" for name in names)


def _can_be_written(x: Tensor) -> bool:
    """False for a scalar, a Variable and a read-only view."""
    return type(x) is Tensor and is_array(x._value) and layout_of(x).flags.writeable


def _setflags(x: Tensor, write: Any = None, align: Any = None, uic: Any = None) -> None:
    if align is not None or uic:
        raise InvalidValueError("Of a Tensor's flags, only `write` can be set.")
    if write and not _can_be_written(x):
        raise InvalidValueError("A read-only Tensor cannot be made writeable. Write to a copy.")
    if write is not None and not write and _can_be_written(x):
        x._view = read_only(x)._view


def _base(x: Tensor) -> Tensor | None:
    """None, or for a view an alias of the whole array. The storage does not know its owner."""
    place = x._view
    if place is None or place.template is place.storage.origin:
        return None
    whole = wrap(place.storage.origin)
    whole._view = View(place.storage, place.storage.origin, -1)
    return whole if place.template.flags.writeable else read_only(whole)


def _strides(x: Tensor) -> tuple[int, ...]:
    # Those of np.asarray(x), which is a copy without gaps. That is what as_strided gets to see,
    # and with the strides of a column, say, it would read beyond the copy's end.
    return np.empty_like(layout_of(x)).strides


def _set_shape(x: Tensor, shape: Any) -> None:
    if type(x) is not Tensor or not is_array(x._value):
        raise InvalidTypeError("Cannot set the shape of a scalar or a Variable. Use reshape.")
    reshaped: Array = x.reshape(shape, copy=False)
    x._value, x._key, x._view = reshaped._value, reshaped._key, reshaped._view


def _view(x: Tensor, dtype: Any = None, type: Any = None) -> Array:
    if inspect.isclass(dtype) and issubclass(dtype, np.ndarray):
        dtype, type = None, dtype
    if (dtype is None or x.dtype == dtype) and (type is None or issubclass(np.ndarray, type)):
        return x[...] if is_array(x._value) else x[()]
    # It cannot be an alias, so a write to it has to fail rather than be lost.
    copy = np.array(x._convert(TO_BYTES))
    copy.flags.writeable = False
    return copy.view(x.dtype if dtype is None else dtype, type or np.ndarray)


OPERATIONS.flat = FlatIterator
OPERATIONS.flags = Flags
OPERATIONS.setflags = _setflags
OPERATIONS.base = _base
OPERATIONS.strides = _strides
OPERATIONS.set_shape = _set_shape
OPERATIONS.view = _view
