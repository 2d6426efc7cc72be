"""ndarray's operators and methods, each handing over to tapelib's version of a NumPy call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.conversions import TO_BYTES, TO_NUMBER, Conversion, report_cut
from tapelib.core.foreign import ForeignOperand, is_foreign, operate
from tapelib.core.numbers import as_number, on_numbers
from tapelib.core.opaque import is_scalar
from tapelib.core.overrides import FUNCTIONS, OPERATIONS, OPS, UFUNCS
from tapelib.errors import InvalidTypeError, InvalidValueError, TapelibError

if TYPE_CHECKING:
    from tapelib.core.tensor import Tensor

    Binary = Callable[[Any, Any], Tensor]


class _NoSuchAttribute(TapelibError, AttributeError):
    """An AttributeError, so that libraries which probe with `hasattr` move on."""


def _unary(ufunc: np.ufunc) -> Callable[[Any], Tensor]:
    def unary(self: Any) -> Any:
        if (key := self._key) is not None and key.is_number:
            return on_numbers(ufunc, self)
        return UFUNCS[ufunc](self)

    return unary


def _binary(ufunc: np.ufunc) -> tuple[Binary, Binary, Binary]:
    """The forward, reflected and in-place forms of an operator."""

    def forward(self: Any, other: Any) -> Any:
        try:
            if (key := self._key) is not None and key.is_number:
                return on_numbers(ufunc, self, other)
            return UFUNCS[ufunc](self, other)
        except ForeignOperand:
            return operate(ufunc, self, other)

    def in_place(self: Any, other: Any) -> Any:
        try:
            if (key := self._key) is not None and key.is_number:
                return on_numbers(ufunc, self, other)
            return OPERATIONS.in_place(ufunc, self, other)
        except ForeignOperand:
            return operate(ufunc, self, other, **({} if is_scalar(self._value) else {"out": self}))

    def reflected(self: Any, other: Any) -> Any:
        if is_foreign(other):
            return operate(ufunc, other, self)
        if (key := self._key) is not None and key.is_number:
            return on_numbers(ufunc, other, self)
        return UFUNCS[ufunc](other, self)

    return forward, reflected, in_place


def _arithmetic(ufunc: np.ufunc) -> tuple[Binary, Binary, Binary]:
    def forward(self: Any, other: Any) -> Any:
        try:
            if (key := self._key) is not None and key.is_number:
                return on_numbers(ufunc, self, other)
            return current().entrance.binary(OPS[ufunc], self, other)
        except ForeignOperand:
            return operate(ufunc, self, other)

    def reflected(self: Any, other: Any) -> Any:
        try:
            if (key := self._key) is not None and key.is_number:
                return on_numbers(ufunc, other, self)
            return current().entrance.binary(OPS[ufunc], other, self)
        except ForeignOperand:
            return operate(ufunc, other, self)

    return forward, reflected, _binary(ufunc)[2]


def _equality(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    def compare(self: Any, other: Any) -> Any:
        try:
            if (key := self._key) is not None and key.is_number:
                return on_numbers(ufunc, self, other)
            return UFUNCS[ufunc](self, other)
        except ForeignOperand:
            return operate(ufunc, self, other)
        except InvalidTypeError:
            # `x == None` and `x == "auto"` are questions, not mistakes.
            return NotImplemented

    return compare


def _method(function: Any) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(function, (), (self, *args), kwargs)

    method.__name__ = function.__name__
    method.__doc__ = f"As `numpy.ndarray.{function.__name__}`."
    return method


def _giving_tensor(function: Any) -> Callable[..., Tensor]:
    return _method(function)


def _part(function: Any) -> Any:
    def read(self: Any) -> Any:
        is_marked = (key := self._key) is not None and key.is_number
        return as_number(function(self)) if is_marked else function(self)

    return property(read, lambda self, value: function(self).__setitem__(..., value))


def _attribute(name: str) -> Any:
    return property(lambda self: getattr(OPERATIONS, name)(self), doc=f"As `numpy.ndarray.{name}`.")


def _converting(name: str, conversion: Conversion) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._convert(conversion), name)(*args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"NumPy's `{name}` of the value. It is refused for a tracked tensor."
    return method


def _refused(name: str, advice: str) -> Any:
    def refuse(self: Any) -> Any:
        raise _NoSuchAttribute(
            f"A Tensor has no `{name}`, because it does not give access to its memory. {advice}"
        )

    return property(refuse)


def _direction(descending: Any) -> dict[str, Any]:
    """Only the newer versions of NumPy have this keyword."""
    return {} if descending is None else {"descending": descending}


class ArrayMethods:
    __slots__ = ()

    __add__, __radd__, __iadd__ = _arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__, __imod__ = _binary(np.remainder)
    __rpow__, __ipow__ = _binary(np.power)[1:]
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(np.matmul)
    __and__, __rand__, __iand__ = _binary(np.bitwise_and)
    __or__, __ror__, __ior__ = _binary(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _binary(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _binary(np.right_shift)
    __lt__, __gt__ = _binary(np.less)[:2]
    __le__, __ge__ = _binary(np.less_equal)[:2]
    __eq__ = _equality(np.equal)
    __ne__ = _equality(np.not_equal)
    __neg__ = _unary(np.negative)
    __pos__ = _unary(np.positive)
    __abs__ = _unary(np.absolute)
    __invert__ = _unary(np.invert)
    conj = conjugate = _unary(np.conjugate)

    def __divmod__(self: Any, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Tensor, Tensor]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __getitem__(self, index: Any) -> Tensor:
        return OPERATIONS.getitem(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        OPERATIONS.setitem(self, index, value)

    def __delitem__(self, index: Any) -> None:
        raise InvalidValueError("cannot delete array elements")

    def __len__(self: Any) -> int:
        if not self.shape:
            raise InvalidTypeError("A 0-d Tensor has no length and cannot be iterated over.")
        # The components of a parallel tensor may disagree, and then its size says so.
        return self.size if self.shape[0] is None else self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    T: Tensor = property(np.transpose)  # type: ignore[assignment]
    mT: Tensor = property(np.matrix_transpose)  # type: ignore[assignment]
    real = _part(np.real)
    imag = _part(np.imag)

    def reshape(self: Any, *shape: Any, **options: Any) -> Tensor:
        """As `numpy.ndarray.reshape`."""
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)  # type: ignore[return-value]

    def transpose(self: Any, *axes: Any) -> Tensor:
        """As `numpy.ndarray.transpose`."""
        transposed: Any = np.transpose(self, axes[0] if len(axes) == 1 else axes or None)
        return transposed

    def copy(self: Any, order: Any = "C") -> Tensor:
        """As `numpy.ndarray.copy`. The copy carries the derivative."""
        copy: Any = np.copy(self, order)
        return copy[()] if is_scalar(self._value) else copy

    def flatten(self: Any, order: Any = "C") -> Tensor:
        """As `numpy.ndarray.flatten`."""
        return np.ravel(self, order).copy()  # type: ignore[return-value]

    def fill(self, value: Any) -> None:
        """As `numpy.ndarray.fill`."""
        self[...] = np.reshape(value, ())

    def astype(
        self: Any,
        dtype: Any,
        order: Any = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Any:
        """As `numpy.ndarray.astype`. Text and objects come as an ndarray."""
        dtype = np.dtype(dtype)
        if dtype.kind not in "biufc":
            return FUNCTIONS[np.array](self, dtype, order=order)
        result = OPERATIONS.astype(self, dtype, order, casting, subok, copy=copy)
        if dtype.kind in "biu":
            report_cut(self._key, "a cast to an integer or boolean dtype")
        return result

    def sort(
        self: Any,
        axis: Any = -1,
        kind: Any = None,
        order: Any = None,
        *,
        stable: Any = None,
        descending: Any = None,
    ) -> None:
        """As `numpy.ndarray.sort`."""
        self[...] = np.sort(
            self, operator.index(axis), kind, order, stable=stable, **_direction(descending)
        )

    def partition(
        self: Any,
        kth: Any,
        axis: Any = -1,
        kind: Any = "introselect",
        order: Any = None,
        descending: Any = None,
    ) -> None:
        """As `numpy.ndarray.partition`."""
        # NumPy refuses `descending` beside any `kind`, its only one included.
        options = _direction(descending) | ({} if kind == "introselect" else {"kind": kind})
        self[...] = np.partition(self, kth, operator.index(axis), order=order, **options)

    def compress(self: Any, condition: Any, axis: Any = None, out: Any = None) -> Any:
        """As `numpy.ndarray.compress`."""
        return np.compress(condition, self, axis, out)

    all = _method(np.all)
    any = _method(np.any)
    argmax = _method(np.argmax)
    argmin = _method(np.argmin)
    argpartition = _method(np.argpartition)
    argsort = _method(np.argsort)
    choose = _method(np.choose)
    cumprod = _giving_tensor(np.cumprod)
    cumsum = _giving_tensor(np.cumsum)
    diagonal = _giving_tensor(np.diagonal)
    dot = _giving_tensor(np.dot)
    max = _giving_tensor(np.max)
    mean = _giving_tensor(np.mean)
    min = _giving_tensor(np.min)
    nonzero = _method(np.nonzero)
    prod = _giving_tensor(np.prod)
    put = _method(np.put)
    ravel = _giving_tensor(np.ravel)
    repeat = _giving_tensor(np.repeat)
    round = _giving_tensor(np.round)
    searchsorted = _method(np.searchsorted)
    squeeze = _giving_tensor(np.squeeze)
    std = _giving_tensor(np.std)
    sum = _giving_tensor(np.sum)
    swapaxes = _giving_tensor(np.swapaxes)
    take = _giving_tensor(np.take)
    trace = _giving_tensor(np.trace)
    var = _giving_tensor(np.var)

    def clip(
        self: Any, min: Any = None, max: Any = None, out: Any = None, **options: Any
    ) -> Tensor:
        """As `numpy.ndarray.clip`."""
        return np.clip(self, min, max, out=out, **options)

    # Memory

    base = _attribute("base")
    flags = _attribute("flags")
    strides = _attribute("strides")
    flat = _attribute("flat").setter(lambda self, values: self.flat.__setitem__(..., values))
    dump = _converting("dump", TO_BYTES)
    dumps = _converting("dumps", TO_BYTES)
    tobytes = _converting("tobytes", TO_BYTES)
    tofile = _converting("tofile", TO_BYTES)
    ctypes = _refused("ctypes", "Use t.numpy().ctypes, and keep that copy alive meanwhile.")
    data = _refused("data", "For a copy of its values, use t.numpy().")
    getfield = _refused("getfield", "Use t.real, t.imag or t.numpy().getfield.")
    setfield = _refused("setfield", "Assign to t.real, t.imag or t[...].")
    resize = _refused("resize", "Write t = np.resize(t, shape), which repeats, or use np.pad.")

    def setflags(self, *args: Any, **kwargs: Any) -> None:
        """As `numpy.ndarray.setflags`."""
        OPERATIONS.setflags(self, *args, **kwargs)

    def view(self, *args: Any, **kwargs: Any) -> Any:
        """As `numpy.ndarray.view`."""
        return OPERATIONS.view(self, *args, **kwargs)

    def byteswap(self: Any, inplace: bool = False) -> Any:
        """As `numpy.ndarray.byteswap`. It is refused for a tracked tensor."""
        swapped = self._convert(TO_BYTES).byteswap()
        if inplace:
            self[...] = swapped
        return self if inplace else swapped

    # The methods of float, for scalars

    as_integer_ratio = _converting("as_integer_ratio", TO_NUMBER)
    hex = _converting("hex", TO_NUMBER)

    def is_integer(self: Any) -> bool:
        """As `float.is_integer`."""
        return self._peek().is_integer()
