"""What `.item()` and `.tolist()` give for a tracked tensor: numbers that keep its derivative.

Such a number prints, compares and goes into JSON as any other. Its arithmetic is also done on the
tensor behind it, for as long as somebody records that. It refers to no recorder, so a list of them
keeps no tape alive.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tapelib.core.chain import chain_of_watchers, current
from tapelib.core.conversions import is_tracked
from tapelib.core.keys import lineage
from tapelib.core.looks import ONLOOKERS
from tapelib.core.losses import note_loss
from tapelib.core.opaque import is_hidden, is_scalar
from tapelib.core.operands import PYTHON_SCALARS, SCALARS, is_inexact
from tapelib.core.overrides import OPERATIONS
from tapelib.core.tensor import Tensor
from tapelib.numpy._dispatch.unhooked import reaches_unhooked_reader
from tapelib.ops.arrays import shapes
from tapelib.plumbing import nest


def _arithmetic(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        operands = operands[::-1] if reflected else operands
        if not all(type(x) in SCALARS or isinstance(x, (int, float, complex)) for x in operands):
            # Arrays come back through the ufunc. Anything else, such as a Fraction, knows floats.
            other = operands[0 if reflected else 1]
            if isinstance(other, Tensor) or hasattr(other, "__array_ufunc__"):
                return operation(*map(tensor_or_plain, operands))
            return NotImplemented
        # First as Python does it, with its errors and its complex roots of negative numbers.
        plain = operation(*[x._plain if isinstance(x, _Number) else x for x in operands])
        given = list(map(tensor_or_plain, operands))
        if not any(isinstance(x, Tensor) for x in given):
            return plain
        with np.errstate(all="ignore"):
            return tracked_number(
                plain, operation(*[_widened(x, np.result_type(plain)) for x in given])
            )

    return method


def lone_double(x: Any) -> Tensor | None:
    """The float64 scalar that `x` is or stands for, if just the only recorder tracks that.

    This is the common case, in which short cuts are safe.
    """
    tensor = x._source if type(x) is TrackedFloat and not x._index else x
    if type(tensor) is not Tensor or type(tensor._value) is not np.float64:
        return None
    recorder: Any = current().entrance
    key = tensor._key
    is_alone = key is not None and key.watchers is getattr(recorder, "alone", None)
    return tensor if is_alone and recorder.recording and recorder.tracks(key) else None


def is_ordinary(result: Any) -> bool:
    """Near the ends of the range NumPy would warn of a result, where Python does not."""
    return type(result) is float and 1e-300 < abs(result) < 1e300


def _quick(operation: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Any, Any], Any]:
    """`_arithmetic`, with a short cut for Python's real numbers under a single recorder."""
    general = _arithmetic(operation, reflected)
    may_cancel = operation in (operator.add, operator.sub)

    def method(self: "_Number", other: Any) -> Any:
        kind, mine = type(other), lone_double(self)
        if kind is Tensor and mine is not None:
            return operation(other, mine) if reflected else operation(mine, other)
        theirs = other if kind is float or kind is int else lone_double(other)
        if mine is None or theirs is None:
            return general(self, other)
        value = other._plain if kind is TrackedFloat else other
        plain = operation(value, self._plain) if reflected else operation(self._plain, value)
        if not (is_ordinary(plain) or (may_cancel and plain == 0)):
            return general(self, other)
        tensor = operation(theirs, mine) if reflected else operation(mine, theirs)
        _note_unhooked_readers(tensor)
        return _new(plain, tensor)

    return method


def _quick_unary(operation: Callable[[Any], Any]) -> Callable[[Any], Any]:
    general = _arithmetic(operation)

    def method(self: "_Number") -> Any:
        if (tensor := lone_double(self)) is None:
            return general(self)
        return tracked_number(operation(self._plain), operation(tensor))

    return method


def _widened(x: Any, result: Any) -> Any:
    """Python computes in double precision, whatever the tensor's dtype was."""
    return x.astype(np.result_type(x, result), copy=False) if isinstance(x, Tensor) else x


def _both(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _quick(operation, reflected=False), _quick(operation, reflected=True)


def _losing(how: str, read: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "_Number", *args: Any, **kwargs: Any) -> Any:
        if self._is_followed():
            note_loss(self._source, how)
        return read(self._plain, *args, **kwargs)

    return method


def _deciding(name: str) -> Callable[..., Any]:
    """Python's own comparison or rounding. Whoever looks for jumps gets to see it."""
    original, by_op = getattr(float, name), getattr(Tensor, name)

    def method(self: "_Number", *others: Any) -> Any:
        result = original(self, *others)
        if ONLOOKERS and result is not NotImplemented and self._is_followed():
            by_op(self._inner(), *map(tensor_or_plain, others))
        return result

    return method


class _Number(nest.Wrapper):
    __slots__ = ()
    _plain: Any
    # It stands for `_source[_index]`, which is read only if it is needed.
    _source: Tensor
    _index: tuple[int, ...]

    def _is_followed(self, even_if_stopped: bool = False) -> bool:
        if lone_double(self) is not None:
            return True
        # Its recorder may be outside this chain, as it is while a rule or another thread runs.
        return is_tracked(self._source._key) or any(
            recorder is not None
            and (recorder.recording or even_if_stopped)
            and recorder.tracks(key)
            for key in lineage(self._source._key)
            for recorder in [watcher() for watcher in key.watchers]
        )

    def _inner(self) -> Any:
        if not self._is_followed(even_if_stopped=True):
            return self._plain
        if self._index:
            element = chain_of_watchers(self._source).run(self._source.__getitem__, self._index)
            self._source, self._index = element, ()  # type: ignore[misc]
        return self._source

    def _around(self, inner: Any) -> Any:
        return inner

    __add__, __radd__ = _both(operator.add)
    __sub__, __rsub__ = _both(operator.sub)
    __mul__, __rmul__ = _both(operator.mul)
    __truediv__, __rtruediv__ = _both(operator.truediv)
    __mod__, __rmod__ = _both(operator.mod)
    __pow__, __rpow__ = _both(operator.pow)
    __neg__ = _quick_unary(operator.neg)
    __pos__ = _arithmetic(operator.pos)
    __abs__ = _quick_unary(abs)
    conjugate = _arithmetic(lambda z: z.conjugate())
    real = property(_arithmetic(lambda z: z.real))
    imag = property(_arithmetic(lambda z: z.imag))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self._plain // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self._plain, other % self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _by_numpy(getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _by_numpy(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """Those of a NumPy scalar, if that is what this stands for."""
        if name.startswith("_") or not hasattr(self._plain, name):
            raise AttributeError(f"{type(self._plain).__name__!r} object has no attribute {name!r}")
        return getattr(tensor_or_plain(self), name)

    __float__ = _losing("float(v), np.array([v]) or a[i] = v", float)
    __complex__ = _losing("complex(v), cmath, or an array or Series made from it", complex)
    __array__ = _losing("np.array(v)", np.array)
    __reduce_ex__ = _losing("pickle", lambda plain, protocol: (type(plain), (plain,)))
    # A cache would answer with what it got for another number of the same value.
    __hash__ = _losing("a cache, a set or a dict's key", hash)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return repr(self._plain)

    def __str__(self) -> str:
        return str(self._plain)

    def __format__(self, spec: str) -> str:
        return format(self._plain, spec)


class TrackedFloat(_Number, float):
    __slots__ = ("_index", "_plain", "_source")
    as_integer_ratio = _losing("as_integer_ratio, as in statistics.mean", float.as_integer_ratio)
    hex = _losing("hex", float.hex)
    __lt__, __le__, __gt__, __ge__, __int__, __floor__, __ceil__, __floordiv__, __rfloordiv__ = (
        _deciding(f"__{name}__")
        for name in "lt le gt ge int floor ceil floordiv rfloordiv".split()  # noqa: SIM905
    )

    def __new__(cls, *args: Any) -> Any:
        """For code that converts its result with `type(v)(result)`."""
        return float(*args)


class TrackedComplex(_Number):
    """No subclass of complex, whose parts NumPy and cmath would read without a word."""

    __slots__ = ("_index", "_plain", "_source")
    __class__ = property(lambda self: type(self._plain))
    __hash__ = _Number.__hash__

    def __new__(cls, *args: Any) -> Any:
        return complex(*args)

    def __eq__(self, other: object) -> Any:
        return self._plain == getattr(other, "_plain", other)

    def __bool__(self) -> bool:
        return bool(self._plain)


def tensor_or_plain(value: Any) -> Any:
    """The tensor behind a tracked number, while that is recorded, and else the plain value."""
    if not isinstance(value, _Number):
        return value
    return value._inner() if value._is_followed() else value._plain


def _new(plain: Any, source: Tensor, index: tuple[int, ...] = ()) -> _Number:
    is_real = isinstance(plain, float)
    number = float.__new__(TrackedFloat, plain) if is_real else object.__new__(TrackedComplex)
    number._plain, number._source, number._index = plain, source, index
    return number


def tracked_number(plain: Any, tensor: Tensor) -> Any:
    """`plain`, which is the value of the scalar `tensor`, with its derivative."""
    if is_hidden(tensor._value) or not isinstance(plain, (float, complex)):
        return tensor
    if isinstance(plain, float):
        _note_unhooked_readers(tensor)
    return _new(plain, tensor)


def _note_unhooked_readers(tensor: Tensor) -> None:
    if reaches_unhooked_reader(sys._getframe()):
        note_loss(tensor, "the math module or a Python complex number, as in math.sin(v) or 1j * v")


def _by_numpy(function: Any, args: Any, kwargs: Any) -> Any:
    """NumPy's call, on tensors. A scalar that came from no Tensor is again a number."""
    from_tensor = any(isinstance(x, Tensor) for x in nest.wrapped_leaves((args, kwargs)))
    args, kwargs = nest.map_wrappers(tensor_or_plain, (args, kwargs))
    result = function(*args, **kwargs)
    if from_tensor or not isinstance(result, Tensor) or is_hidden(result._value):
        return result
    if not is_inexact(result):
        return result.numpy()[()]
    return result if result.ndim else tracked_number(result._peek()[()], result)


def tracked_numbers(plain: Any, tensor: Tensor) -> Any:
    """`plain`, which is `tolist()` of the value of `tensor`, with its derivative."""
    # Under a key of its own, which a later tape does not know even if `tensor` is a Variable.
    source = shapes.identity(tensor)
    # A trace takes the tensor in, and then has no number to give for each of its calls.
    is_traced = is_hidden(source._value)
    if source._key is None and not is_traced:
        return plain
    # A rule may close over what its body reads from these numbers, unseen.
    for recorder in current().active_recorders():
        if recorder.has_own_rule and source._key is not None:
            recorder.note_cut(source._key, ".item() or .tolist()")
    if not source.ndim:
        return tracked_number(plain, source if is_scalar(source._value) else source[()])
    if source.dtype.kind == "f":
        _note_unhooked_readers(source)

    def nested(items: Any, index: tuple[int, ...]) -> Any:
        if isinstance(items, list):
            return [nested(item, (*index, place)) for place, item in enumerate(items)]
        is_number = type(items) in PYTHON_SCALARS and not is_traced
        return _new(items, source, index) if is_number else source[index]

    return nested(plain, ())


OPERATIONS.tracked_numbers = tracked_numbers
