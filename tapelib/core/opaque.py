"""Values that stand for an array without being one, such as one example of a batch.

An interceptor or the runtime makes them, and only it can compute with them. The rest of tapelib
asks them for a shape, a dtype and a layout, and refuses whatever would need hidden elements.
"""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tapelib.core.keys import Key, Shape
from tapelib.errors import ConversionError

if TYPE_CHECKING:
    from tapelib.core.chain import Interceptor
    from tapelib.core.op import Op


class HiddenValueError(ConversionError):
    """Something needed the elements of an opaque value."""

    def __init__(self, message: str, owner_number: int | None = None) -> None:
        super().__init__(message)
        # The `entry_number` of the interceptor that hides them, for a refused conversion.
        self.owner_number = owner_number


class NeedsPython(HiddenValueError):
    """No graph can do this, but running the function can. So `tl.function` does that."""


# How the text for a traced value begins.
TRACED_TEXT = "<traced, shape "
BATCHED_TEXT = "<batch of "


def refuse_traced_text(value: Any, or_batched: bool = False) -> Any:
    """For a result, a key or a test, on which more depends than what is printed."""
    for part in value if type(value) is tuple else [value]:
        if type(part) is str and (TRACED_TEXT in part or (or_batched and BATCHED_TEXT in part)):
            raise NeedsPython("This uses text that is made from a traced or batched value.")
    return value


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
    # Its axes from the slowest in memory to the fastest, or None for C order. A batch leaves this
    # unset, and has a `layout` of its own.
    order: tuple[int, ...] | None
    # True if it stands for a Python number, which takes on the dtype of the other operands.
    weak = False
    # False if its elements are only elsewhere, and can be fetched.
    hidden = True

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_escaped(self) -> bool:
        return self.owner is not None and self.owner.finished

    def as_numpy_scalar(self) -> Opaque:
        """A weak value, with a dtype that counts."""
        scalar: Any = copy.copy(self)
        scalar.weak = False
        return scalar

    def as_python_number(self) -> Opaque:
        """A scalar as a weak value, if its owner has those."""
        return self

    def layout(self) -> NDArray[Any]:
        """A new ndarray that lies in memory as the array it stands for would."""
        if self.order is None:
            return np.empty(self.shape, self.dtype)
        array = np.empty([self.shape[axis] for axis in self.order], self.dtype)
        return np.empty_like(array.transpose(np.argsort(self.order).tolist()))

    def refuse(self, use: str) -> NoReturn:
        """Raise a `HiddenValueError` for an attempt to `use` it, such as "branch on"."""
        raise NotImplementedError

    def reveal(self, use: str) -> Any:
        """The elements as a plain array, unless they are hidden."""
        if (known := self.known()) is None:
            self.refuse(use)
        return known

    def known(self) -> Any:
        """The elements of a hidden value that can be had after all, at a price, or else None."""

    def contents(self) -> Any:
        return contents(self.data)

    def escape_error(self) -> Exception:
        """The error for a use where its owner is not in the chain."""
        raise NotImplementedError

    def _escaped(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.escape_error()


# With its owner in the chain, an opaque value never reaches a kernel.
for _name in """
    __array__ __array_ufunc__ __array_function__ __getitem__ __neg__ __pos__ __abs__ __lt__ __le__
    __gt__ __ge__ __eq__ __ne__ __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__
    __rtruediv__ __floordiv__ __rfloordiv__ __mod__ __rmod__ __pow__ __rpow__ astype copy diagonal
    dot reshape transpose
""".split():  # noqa: SIM905
    setattr(Opaque, _name, Opaque._escaped)


class OpenIndex(tuple[Any, ...]):
    """An index with opaque values among its parts."""

    __slots__ = ()

    def has_escaped(self) -> bool:
        return any(isinstance(part, Opaque) and part.has_escaped for part in self)


def is_array(value: Any) -> bool:
    """Whether a tensor's value is, or stands for, an ndarray and not a scalar."""
    return type(value) is np.ndarray or (isinstance(value, Opaque) and not value.scalar)


def is_scalar(value: Any) -> bool:
    return isinstance(value, np.generic) or (isinstance(value, Opaque) and value.scalar)


def is_python_number(value: Any) -> bool:
    """Whether a tensor's value stands for a Python number."""
    return isinstance(value, Opaque) and value.weak


def is_weak(value: Any) -> bool:
    """Whether it is a Python number, or stands for one."""
    return type(value) in (bool, int, float, complex) or is_python_number(value)


def bounds_of(number: Any) -> tuple[int, int] | None:
    """The least and the most that an integer, or a tensor of one, is known to be."""
    value = getattr(number, "_value", number)
    if isinstance(value, (int, np.integer)):
        return int(value), int(value)
    return getattr(value, "bounds", None)


def with_bounds(number: Any, bounds: tuple[int, int] | None) -> Any:
    """Tell a traced or batched integer what is known of it, if that is more than it knew."""
    value = getattr(number, "_value", None)
    if bounds and "bounds" in getattr(value, "__slots__", ()):
        low, high = bounds_of(value) or bounds
        value.bounds = max(low, bounds[0]), min(high, bounds[1])  # type: ignore[union-attr]
    return number


def is_hidden(value: Any) -> bool:
    return isinstance(value, Opaque) and value.hidden


def if_known(value: Any) -> Any:
    """The elements of a hidden value where they can be had, and else the value."""
    return value if not is_hidden(value) or (known := value.known()) is None else known


def revealed(value: Any, use: str = "read the elements of") -> Any:
    return value.reveal(use) if isinstance(value, Opaque) else value


def contents(value: Any) -> Any:
    """The numbers behind a value, with one more leading axis for each batch.

    For a traced value they are those of the call that is being traced, so use them for checks only.
    """
    return value.contents() if isinstance(value, Opaque) else value


def gives_scalar(op: Op, first_operand: Any, params: Any) -> bool:
    """Whether NumPy would give this op's 0-d result as a scalar, and not as an array."""
    if op.reach == "read":
        index = params[1]
        return not any(part is ... for part in (index if isinstance(index, tuple) else [index]))
    return not (
        "gives array" in op.traits or ("keeps kind" in op.traits and is_array(first_operand))
    )
