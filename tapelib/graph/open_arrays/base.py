"""NumPy's functions for an array of undecided length, in terms of a few that a subclass has."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tapelib.core.opaque import HiddenValueError, is_python_number
from tapelib.core.tensor import Tensor
from tapelib.following.drivers.deciding import as_python_number
from tapelib.following.unsure import raise_if
from tapelib.plumbing import nest
from tapelib.plumbing.frames import user_line

_FUNCTIONS: dict[Any, Callable[..., Any]] = {}


class OpenArray(np.lib.mixins.NDArrayOperatorsMixin):
    # Each length is an int or an undecided tensor.
    shape: tuple[Any, ...]
    dtype: np.dtype[Any]

    # For a subclass

    def mapped(self, function: Callable[..., Any], *operands: Any) -> Any:
        """An elementwise function of operands, among which this one is."""
        raise NotImplementedError

    def reduced(self, combine: np.ufunc, axes: Sequence[int], start: Any) -> Any:
        raise NotImplementedError

    def as_span(self) -> Any:
        raise NotImplementedError

    def ordinary(self) -> Tensor:
        """For any other use. It raises unless the lengths can be had after all."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        return self.as_span()[index]

    # As an array

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def open_length(self) -> Any:
        """What `len` gives in followed code."""
        return as_python_number(self.shape[0])

    @property
    def T(self) -> Any:
        return self if self.ndim == 1 else self.as_span().transposed(range(self.ndim)[::-1])

    def as_steps(self) -> Any:
        return self.as_span().as_steps()

    def astype(self, dtype: Any, **options: Any) -> Any:
        return self.mapped(
            lambda x: np.asarray(x).astype(dtype) if not isinstance(x, Tensor) else x.astype(dtype),
            self,
        )

    def __getattr__(self, name: str) -> Any:
        function: Any = getattr(np, name, None)
        if function in _FUNCTIONS:
            return (
                _FUNCTIONS[function](self)
                if name in ("imag", "real")
                else functools.partial(function, self)
            )
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self.ordinary(), name)

    def __len__(self) -> int:
        return len(self.ordinary())

    def __iter__(self) -> Any:
        return iter(self.ordinary())

    def __bool__(self) -> bool:
        return bool(self.ordinary())

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self.ordinary().__array__(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<traced, {self.ndim} axes of traced lengths>"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        [out] = kwargs.pop("out", [None])
        if method == "at" and len(inputs) == 3 and not kwargs:
            return self.as_span().accumulate(ufunc, *inputs)
        if (
            method == "__call__"
            and not kwargs
            and isinstance(out, OpenArray)
            and out is inputs[0]
            and not ufunc.signature
        ):
            out.update(ufunc, *inputs[1:])
            return out
        if method == "__call__" and not kwargs and ufunc.nout == 1 and not ufunc.signature:
            result = self.mapped(ufunc, *inputs)
        elif method == "__call__" and not kwargs and ufunc is np.matmul:
            result = _product(*inputs)
        else:
            result = _ordinarily(getattr(ufunc, method), inputs, kwargs)
        if out is None:
            return result
        out[...] = (
            result.ordinary()
            if isinstance(result, OpenArray) and not isinstance(out, OpenArray)
            else result
        )
        return out

    def update(self, ufunc: np.ufunc, *others: Any) -> None:
        """For such as `+=`."""
        self[...] = self.mapped(ufunc, self, *others)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise NotImplementedError

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (
            function in _FUNCTIONS
            and (result := _FUNCTIONS[function](*args, **kwargs)) is not NotImplemented
        ):
            return result
        return _ordinarily(function, args, kwargs)


def refusal() -> HiddenValueError:
    return HiddenValueError(
        "This needs the length of an array that a traced slice or mask has selected. Such an array "
        "can be computed with, reduced, indexed and assigned, but not reshaped, joined or "
        f"returned. Use np.where(mask, x, 0).\n  {user_line()}"
    )


def example_of(value: Any) -> Any:
    """Something known, which gives results of the same dtype."""
    if isinstance(value, Tensor) and is_python_number(value._value):
        return value.dtype.type(1).item()
    return np.ones(0, value.dtype) if hasattr(value, "dtype") else value


def dtype_of(function: Callable[..., Any], operands: Sequence[Any]) -> np.dtype[Any]:
    return function(*map(example_of, operands)).dtype


def _ordinarily(function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = nest.map_leaves(
        lambda x: x.ordinary() if isinstance(x, OpenArray) else x, (args, kwargs)
    )
    return function(*args, **kwargs)


def _version_of(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """It gives NotImplemented for what it leaves to ordinary arrays."""

    def declare(version: Callable[..., Any]) -> Callable[..., Any]:
        _FUNCTIONS.update(dict.fromkeys(functions, version))
        return version

    return declare


@_version_of(np.result_type)
def _result_type(*operands: Any) -> Any:
    return np.result_type(*map(example_of, operands))


def _leader(*operands: Any) -> OpenArray:
    return next(x for x in operands if isinstance(x, OpenArray))


def _elementwise(function: Any, *operands: Any, **options: Any) -> Any:
    if options or (function is np.where and len(operands) != 3):
        return NotImplemented
    return _leader(*operands).mapped(function, *operands)


for _function in (np.clip, np.imag, np.real, np.sinc, np.where):
    _FUNCTIONS[_function] = functools.partial(_elementwise, _function)
_FUNCTIONS[np.conj] = np.conj
_FUNCTIONS[np.copy] = lambda a, order="K": a.mapped(lambda x: x, a)
_FUNCTIONS[np.zeros_like] = lambda a, dtype=None: a.mapped(
    lambda x: np.zeros((), dtype or a.dtype)[()], a
)
_FUNCTIONS[np.ones_like] = lambda a, dtype=None: a.mapped(
    lambda x: np.ones((), dtype or a.dtype)[()], a
)
_FUNCTIONS[np.shape], _FUNCTIONS[np.ndim] = map(operator.attrgetter, ("shape", "ndim"))
_FUNCTIONS[np.size] = lambda a, axis=None: a.size if axis is None else a.shape[axis]
_FUNCTIONS[np.transpose] = lambda a, axes=None: (
    a.T if axes is None else a.as_span().transposed(axes)
)


def _axes(a: Any, axis: Any) -> tuple[int, ...]:
    return normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)


def _count(a: Any, axis: Any) -> Any:
    return math.prod(as_python_number(a.shape[each]) for each in _axes(a, axis))


def _kept(result: Any, a: Any, axis: Any, keepdims: bool) -> Any:
    return (
        result[tuple(None if n in _axes(a, axis) else slice(None) for n in range(a.ndim))]
        if keepdims
        else result
    )


def _reduce(
    combine: np.ufunc, a: Any, axis: Any = None, *more: Any, keepdims: bool = False, **options: Any
) -> Any:
    if more or options:
        return NotImplemented
    dtype = combine.reduce(np.ones(1, a.dtype)).dtype
    start = combine.identity
    if start is None:
        raise_if(
            _count(a, axis) == 0,
            ValueError,
            f"zero-size array to reduction operation {combine.__name__}",
        )
        ends = (
            (-np.inf, np.inf)
            if dtype.kind == "f"
            else (0, 1)
            if dtype.kind == "b"
            else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        start = ends[combine is np.minimum]
    return _kept(a.reduced(combine, _axes(a, axis), dtype.type(start)), a, axis, keepdims)


for _reduction, _combine in {
    np.sum: np.add,
    np.prod: np.multiply,
    np.all: np.logical_and,
    np.any: np.logical_or,
    np.max: np.maximum,
    np.amax: np.maximum,
    np.min: np.minimum,
    np.amin: np.minimum,
}.items():
    _FUNCTIONS[_reduction] = functools.partial(_reduce, _combine)


_sum = _FUNCTIONS[np.sum]


@_version_of(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _sum(a != 0, axis, keepdims=keepdims)


@_version_of(np.mean)
def _mean(a: Any, axis: Any = None, *more: Any, keepdims: bool = False, **options: Any) -> Any:
    return (
        NotImplemented
        if more or options
        else np.divide(_sum(a, axis, keepdims=keepdims), _count(a, axis))
    )


@_version_of(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *more: Any, **options: Any) -> Any:
    if more or options or not isinstance(a, OpenArray):
        return NotImplemented
    if weights is None:
        return _mean(a, axis)
    if not isinstance(weights, OpenArray):
        return NotImplemented
    along = range(a.ndim) if weights.ndim == a.ndim else _axes(a, axis)
    if weights.ndim != len(along) or 1 < weights.ndim < a.ndim:
        return NotImplemented
    for place, length in zip(along, weights.shape, strict=True):
        raise_if(a.shape[place] != length, TypeError, "The shapes of a and weights differ.")
    if weights.ndim < a.ndim:
        weights = weights[tuple(slice(None) if n in along else None for n in range(a.ndim))]
    weights = weights.astype(np.average(np.ones(1, a.dtype), 0, np.ones(1, weights.dtype)).dtype)
    total = _sum(weights, axis)
    raise_if(np.any(total == 0), ZeroDivisionError, "Weights sum to zero, can't be normalized")
    return _sum(a * weights, axis) / total


@_version_of(np.ptp)
def _ptp(*args: Any, **kwargs: Any) -> Any:
    top = _reduce(np.maximum, *args, **kwargs)
    return top if top is NotImplemented else top - _reduce(np.minimum, *args, **kwargs)


def _squares(a: Any) -> Any:
    return a.real**2 + a.imag**2 if a.dtype.kind == "c" else a * a


@_version_of(np.var)
def _var(
    a: Any, axis: Any = None, *more: Any, ddof: Any = 0, keepdims: bool = False, **options: Any
) -> Any:
    if more or options:
        return NotImplemented
    total = _sum(_squares(a - _mean(a, axis, keepdims=axis is not None)), axis, keepdims=keepdims)
    return np.divide(total, as_python_number(np.maximum(_count(a, axis) - ddof, 0)))


@_version_of(np.std)
def _std(*args: Any, **kwargs: Any) -> Any:
    return variance if (variance := _var(*args, **kwargs)) is NotImplemented else np.sqrt(variance)


@_version_of(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is None or (len(_axes(x, axis)) == 1 and ord == 2):
        return np.sqrt(_sum(_squares(x), axis, keepdims=keepdims))
    if len(_axes(x, axis)) > 1 or ord not in (1, np.inf):
        return NotImplemented
    return _reduce(np.add if ord == 1 else np.maximum, np.abs(x), axis, keepdims=keepdims)


def _place_of_extreme(is_better: np.ufunc, a: Any, axis: Any = None, **options: Any) -> Any:
    return NotImplemented if options or a.ndim > 1 else a.as_span().place_of_best(is_better)


_FUNCTIONS[np.argmax] = functools.partial(_place_of_extreme, np.greater)
_FUNCTIONS[np.argmin] = functools.partial(_place_of_extreme, np.less)


def _product(a: Any, b: Any) -> Any:
    a, b = (x if hasattr(x, "shape") else np.array(x) for x in (a, b))
    if not (0 < a.ndim < 3 and 0 < b.ndim < 3):
        return _ordinarily(np.matmul, (a, b), {})
    raise_if(a.shape[-1] != b.shape[0], ValueError, "matmul: the inner lengths differ")
    left = a[..., None] if b.ndim == 2 else a
    return (left * b).sum(a.ndim - 1)


@_version_of(np.dot)
def _dot(a: Any, b: Any, out: Any = None) -> Any:
    return (
        NotImplemented
        if out is not None
        else _product(a, b)
        if np.ndim(a) and np.ndim(b)
        else a * b
    )


@_version_of(np.inner)
def _inner(a: Any, b: Any) -> Any:
    return _product(a, b) if np.ndim(a) == np.ndim(b) == 1 else NotImplemented


@_version_of(np.vdot)
def _vdot(a: Any, b: Any) -> Any:
    return _inner(np.conj(a), b)


@_version_of(np.outer)
def _outer(a: Any, b: Any, out: Any = None) -> Any:
    return (
        a[:, None] * b[None, :] if out is None and np.ndim(a) == np.ndim(b) == 1 else NotImplemented
    )


@_version_of(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    return m[tuple(slice(None, None, -1 if n in _axes(m, axis) else 1) for n in range(m.ndim))]


@_version_of(np.diff)
def _diff(a: Any, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if args or kwargs or a.dtype == bool else a[..., 1:] - a[..., :-1]
