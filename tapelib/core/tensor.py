"""`Tensor`: an array whose ops pass through the chain of handlers."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tapelib.core import conversions, overrides
from tapelib.core.chain import check_confinement, current
from tapelib.core.devices import CPU, IN_USE, devices, placed_in, runtime
from tapelib.core.elsewhere import call_anyway
from tapelib.core.foreign import ForeignOperand, has_own_hook, is_foreign, offer_ufunc, operate
from tapelib.core.keys import Key, Shape
from tapelib.core.looks import ONLOOKERS, note_look
from tapelib.core.methods import ArrayMethods
from tapelib.core.numbers import on_numbers
from tapelib.core.opaque import (
    HiddenValueError,
    Opaque,
    if_known,
    is_hidden,
    is_python_number,
    is_weak,
    revealed,
)
from tapelib.core.overrides import (
    FUNCTIONS,
    OPERATIONS,
    UFUNCS,
    NotAnOperand,
    UnsupportedOption,
    has_version,
)
from tapelib.errors import InvalidTypeError, InvalidValueError, NoRuleError

if TYPE_CHECKING:
    from tapelib.core.storage import View


class Tensor(ArrayMethods):
    """An array that can carry a derivative. Use it as you would an ndarray.

    Create one with `tapelib.constant`; `Tensor(value)` does the same. It has ndarray's operators,
    methods and attributes, but for those that give access to its memory, such as `data`.

    >>> x = tl.Tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> x[0] *= 10
    >>> x.T @ np.ones(2)
    Tensor([13., 24.], dtype=float64)
    """

    # `_value` is a NumPy array or scalar that nobody writes to, so recorders and other tensors
    # can share it. A write gives the tensor a new value and a new key; `_view` is how the tensors
    # that alias it find out. `_watched_as` is set by tapes, which need the key it had before.
    __slots__ = ("__weakref__", "_key", "_value", "_view", "_watched_as")
    _value: Any
    _key: Key | None
    _view: View | None
    _watched_as: dict[Any, Key]

    def __init__(self, value: Any, dtype: DTypeLike | None = None) -> None:
        copy = OPERATIONS.copy_in(value, dtype)
        self._value, self._key, self._view = copy._value, copy._key, None

    def _read(self) -> Tensor:
        """A tensor whose `_value` and `_key` are those that this one has now."""
        view = self._view
        if view is not None and view.version != view.storage.version:
            OPERATIONS.refresh(self)
        if (tracer := current().tracer) is not None:
            tracer.notice(self)
        return self

    def _as_numpy_would(self) -> Tensor:
        """This tensor, or a NumPy scalar if it is weak, in a trace or a batch."""
        weak = is_python_number(self._value)
        return wrap(self._value.as_numpy_scalar(), self._key) if weak else self

    def _peek(self, use: str = "read the elements of") -> Any:
        """The present value, for a use that has no derivative."""
        value = self._read()._value
        if ONLOOKERS:
            note_look([self._key], (value,), False)
        return value.reveal(use) if isinstance(value, Opaque) else value

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        OPERATIONS.set_shape(self, shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def size(self) -> int:
        return self._value.size

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def __pandas_priority__(self) -> int:
        """Makes `series * tensor` come here if pandas could not convert the tensor."""
        return 5000 if self._is_followed() else 0

    def _is_followed(self) -> bool:
        """Whether its value is hidden, or a recorder in this thread or another wants its ops."""
        tensor = self._read()
        key = tensor._key
        return is_hidden(tensor._value) or conversions.is_tracked(key) or check_confinement([key])

    # NumPy's hooks

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Tensor:
        if current().interceptor and all(map(_is_python_number, inputs)):
            inputs = tuple([x._as_numpy_would() if type(x) is Tensor else x for x in inputs])
        if method == "__call__" and not kwargs and ufunc in UFUNCS:
            try:
                return UFUNCS[ufunc](*inputs)
            except ForeignOperand:
                return offer_ufunc(ufunc, method, inputs, kwargs)
        if any(map(is_foreign, (*inputs, *kwargs.get("out", ())))):
            return offer_ufunc(ufunc, method, inputs, kwargs)
        if ufunc not in UFUNCS and sys.modules.get("scipy.special") is not None:
            overrides.load("scipy.special")
        if (monitor := current().monitor) is not None:
            function = ufunc if method == "__call__" else getattr(ufunc, method)
            if monitor.wants(function):
                run = partial(OPERATIONS.ufunc, ufunc, method, inputs, kwargs)
                return monitor.run_function(function, run, inputs, kwargs)
        if IN_USE and (each := devices().if_ragged((inputs, kwargs))):
            return each.call_elsewhere(getattr(ufunc, method), (inputs, kwargs), None)
        try:
            return OPERATIONS.ufunc(ufunc, method, inputs, kwargs)
        except HiddenValueError as error:
            function = ufunc if method == "__call__" else getattr(ufunc, method)
            return call_anyway(function, inputs, kwargs, error)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if len(types) > 1 and any(has_own_hook(kind, "__array_function__") for kind in types):
            return NotImplemented
        if (monitor := current().monitor) is not None and monitor.wants(function):
            run = partial(self.__array_function__, function, types, args, kwargs)
            return monitor.run_function(function, run, args, kwargs)
        if IN_USE and (each := devices().if_ragged((args, kwargs))):
            return each.call_elsewhere(function, (args, kwargs), None)
        option = ""
        try:
            if has_version(function):
                try:
                    return FUNCTIONS[function](*args, **kwargs)
                except UnsupportedOption as unsupported:
                    option = f" with {unsupported}"
                except NotAnOperand:
                    # NumPy has a use for those, as in np.where(t > 0, "yes", "no").
                    with contextlib.suppress(NoRuleError):
                        return OPERATIONS.without_rule(function, args, kwargs)
                    raise
            return OPERATIONS.without_rule(function, args, kwargs, option)
        except HiddenValueError as error:
            return call_anyway(function, args, kwargs, error)

    # The Array API standard

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        # The namespace is built on NumPy's, and so serves the versions that NumPy accepts.
        np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
        return overrides.load("numpy._array_api")

    @property
    def device(self) -> str:
        """The full name of the device that holds the elements."""
        placed = placed_in(self._value if self._view is None else self._read()._value)
        return CPU if placed is None else placed.device.name

    def to_device(self, device: str, /, *, stream: None = None) -> Tensor:
        """This tensor on `device`, such as "CPU:1". A copy carries the derivative.

        >>> with tl.runtime.Context(cpu_devices=2):
        ...     tl.constant(1.0).to_device("CPU:1")
        Tensor(1., dtype=float64, device='CPU:1')
        """
        if stream is not None:
            raise InvalidValueError("tapelib has no streams: leave `stream` out.")
        return self if is_default_device(device) else runtime().to_device(self, device)

    # Detaching on purpose

    def _detach(self, how: str) -> Any:
        tensor = self._read()
        value = revealed(tensor._value, f"call {how} on")
        if tensor._key is not None:
            conversions.refuse_inside_rule(tensor._key)
            conversions.report_cut(tensor._key, how)
        return value

    def numpy(self) -> NDArray[Any]:
        """A writable copy as an ndarray, 0-d for a scalar. It carries no derivative.

        >>> tl.constant([1.0, 2.0]).numpy()
        array([1., 2.])
        """
        return np.array(self._detach(".numpy()"))

    # Python's numbers

    def item(self, *index: Any) -> Any:
        """One element as a Python number, which keeps the derivative while that is recorded.

        >>> tl.grad(lambda x: (x @ x).item() ** 2)(np.array([1.0, 2.0]))
        array([20., 40.])
        """
        return self._element(index)._as_python(".item()")

    def _element(self, index: tuple[Any, ...]) -> Tensor:
        if not (index or self.ndim):
            return self
        # NumPy checks the index. The array itself may be in the middle of being filled.
        np.broadcast_to(False, self.shape).item(*index)
        place = index[0] if len(index) == 1 and isinstance(index[0], tuple) else index
        if len(place) != self.ndim:
            place = np.unravel_index(place[0] % self.size if place else 0, self.shape)
        return self[tuple(map(int, place))]

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers, each as `item` gives it."""
        return self._as_python(".tolist()")

    def _as_python(self, how: str) -> Any:
        tensor = self._read()
        plain = revealed(tensor._value, f"call {how} on").tolist()
        conversions.refuse_inside_rule(tensor._key)
        if not tensor._is_followed():
            return plain
        return OPERATIONS.tracked_numbers(plain, tensor)

    # Conversions that could lose a derivative unnoticed

    def _convert(self, conversion: conversions.Conversion) -> Any:
        tensor = self._read()
        value = revealed(tensor._value, "convert")
        conversions.refuse_if_tracked(tensor._key, conversion)
        return value

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        value = self._convert(conversions.TO_ARRAY)
        if copy is False:
            raise InvalidValueError("A Tensor does not share its memory: allow a copy.")
        array = np.array(value, dtype)
        # Whoever asked for no copy may mean to write to the tensor, and must not fail silently.
        array.flags.writeable = bool(copy)
        if self.shape and sys._getframe().f_back.f_code.co_name == "as_strided":  # type: ignore[union-attr]
            OPERATIONS.note_strided_copy(self, array)
        return array

    def __float__(self) -> float:
        return float(self._convert(conversions.TO_NUMBER))

    def __complex__(self) -> complex:
        return complex(self._convert(conversions.TO_NUMBER))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self._convert(conversions.TO_EXPORT),)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[Any, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        array = np.asarray(self._convert(conversions.TO_EXPORT))
        if copy is not None and not copy:
            raise conversions.NoSharing("A Tensor does not share its memory: allow a copy.")
        return array.__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device, copy=True
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __copy__(self) -> Tensor:
        return self.copy(order="K")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.__copy__()

    # Conversions that are constant between their jumps, and so lose nothing

    def __bool__(self) -> bool:
        return bool(self._peek("branch on"))

    def __int__(self) -> int:
        return int(self._peek("take an integer from"))

    __trunc__ = __int__

    def __floor__(self) -> int:
        return math.floor(self._peek())

    def __ceil__(self) -> int:
        return math.ceil(self._peek())

    def __round__(self, ndigits: int | None = None) -> Any:
        if ndigits is not None and is_python_number(self._value):
            return OPERATIONS.round_number(self, ndigits)
        return round(self._peek()) if ndigits is None else self.round(ndigits)

    def __pow__(self, exponent: Any, modulus: Any = None) -> Tensor:
        if modulus is None:
            try:
                if (key := self._key) is not None and key.is_number:
                    return on_numbers(np.power, self, exponent)
                return UFUNCS[np.power](self, exponent)
            except ForeignOperand:
                return operate(np.power, self, exponent)
        numbers = (self, exponent, modulus)
        if not all(_is_python_number(x) and np.result_type(x).kind in "bi" for x in numbers):
            raise InvalidTypeError(
                "pow() takes a modulus for Python's integers only, and not for NumPy's or for "
                "floats. Write x**y % modulus, or pow(int(x), y, modulus) if x**y may overflow."
            )
        return OPERATIONS.modular_power(*numbers)

    def __index__(self) -> int:
        return operator.index(self._peek("take an integer from"))

    def __hash__(self) -> int:
        # A cache keyed by a float's value would hand back another tensor's derivative.
        value = self._value if self.shape else if_known(self._value)
        value = value if self.shape or is_hidden(value) else revealed(value)
        if not self.shape and self.dtype.kind in "biu":
            value = revealed(value, "make a key of")
        if not isinstance(value, (np.integer, np.bool)):
            raise InvalidTypeError("unhashable type: 'Tensor' (only integer scalars have a hash)")
        return hash(value)

    def __repr__(self) -> str:
        value = self._read()._value
        if (known := if_known(value)) is not value:
            return repr(known.item() if is_python_number(value) else known)
        return shown(type(self).__name__, value)

    def __str__(self) -> str:
        return str(self._read()._value)

    def __format__(self, spec: str) -> str:
        value = if_known(self._read()._value)
        return str(value) if is_hidden(value) else format(revealed(value), spec)


# For an argument that must be a Tensor, but that NumPy's annotations may have taken for an ndarray
# or a scalar, as they do np.sin(t).
Computed = Tensor | NDArray[Any] | np.generic


def _is_python_number(x: Any) -> bool:
    return is_weak(x._value if type(x) is Tensor else x)


def shown(kind: str, value: Any, more: str = "") -> str:
    text, placed = value, placed_in(value)
    if not is_hidden(value):
        text = np.array2string(np.asarray(revealed(value)), separator=", ", prefix=f"{kind}(")
    if placed is not None and placed.device.name != CPU:
        more += f", device={placed.device.name.removeprefix(CPU.removesuffix('CPU:0'))!r}"
    return f"{kind}({text}, dtype={value.dtype}{more})"


def is_default_device(name: Any) -> bool:
    """With no other device in use, nothing has to be moved to this one."""
    return not IN_USE and isinstance(name, str) and name in (CPU, "CPU:0", "cpu")


def device(name: str | None) -> AbstractContextManager[Any]:
    """A block whose ops run on this device, and whose tensors and variables are created there.

    `name` is short, like "CPU:1", or in full. None lifts the request of an outer block.

    >>> with tl.runtime.Context(cpu_devices=2), tl.device("CPU:1"):
    ...     np.sqrt(tl.constant([4.0]))
    Tensor([2.], dtype=float64, device='CPU:1')
    """
    return runtime().block(name)


def new_tensor(array: Any) -> Tensor:
    """A tensor around a new array, on the device that is asked for at present."""
    return wrap(devices().created(array) if IN_USE else array)


def wrap(value: Any, key: Key | None = None) -> Tensor:
    """A tensor around `value` itself, which nobody may write to afterwards."""
    tensor = object.__new__(Tensor)
    tensor._value, tensor._key, tensor._view = value, key, None
    return tensor


def call_on_tensors(function: Any, args: Any, kwargs: Any) -> Any:
    """Make a call. NumPy itself does not look for tensors in all of a function's arguments."""
    if has_version(function):
        return wrap(None).__array_function__(function, (), args, kwargs)
    return function(*args, **kwargs)


def constant(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """A new Tensor that holds a copy of `value`, with NumPy's dtype for it unless one is given.

    Large data is best converted once like this, since a tape has to guard a plain array against
    changes at each use. A copy of tracked tensors keeps their derivative; see `stop_gradient`.

    >>> tl.constant([1.0, 2.0])
    Tensor([1., 2.], dtype=float64)
    """
    return Tensor(value, dtype)
