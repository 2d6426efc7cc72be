"""`Labelled`: what a Series or a DataFrame becomes when it meets a tensor that is followed.

It does what pandas would, or refuses. It is no Tensor but holds one, so ordinary tensors pay
nothing for it, and transforms pass through it as through any nest.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tapelib.core.foreign import is_foreign, is_pandas, is_xarray, refusal
from tapelib.core.op import Array
from tapelib.core.operands import SCALARS, as_array, as_operand, as_tensor, is_opaque
from tapelib.core.overrides import OPERATIONS, NotAnOperand
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidValueError, NoRuleError
from tapelib.numpy._labelled.labels import Labels, gathered
from tapelib.numpy._labelled.statistics import REDUCTIONS, RUNNING
from tapelib.plumbing import nest
from tapelib.plumbing.frames import is_called_by

# The methods that only move elements.
_REARRANGING = frozenset(
    """
    copy drop head reindex reindex_like rename repeat shift sort_index squeeze tail take to_frame
    transpose
    """.split()  # noqa: SIM905
)
# NumPy's functions that call the method of their argument. The others take its values.
_BY_METHOD = frozenset(
    getattr(np, name)
    for name in """
    all amax amin any argmax argmin around clip cumprod cumsum flip max mean min prod repeat
    round squeeze std sum take transpose var
    """.split()  # noqa: SIM905
)
_NAMED_OPERATORS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "pow": np.power}
_NAMED_OPERATORS |= {"div": np.divide, "truediv": np.divide}


class _NotLikePandas(NoRuleError, AttributeError):
    """An AttributeError, so that libraries which probe with `hasattr` move on."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"tapelib has no {what} for a pandas object that is differentiated, traced or batched, "
            "and NumPy's might give another value. Take its numbers with .to_numpy() and go on "
            "with NumPy, or do this step before the data meets a Tensor."
        )


def _by_values(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._values, name)(*args, **kwargs)


class Labelled(nest.Wrapper, NDArrayOperatorsMixin):
    __slots__ = ("_traits", "_values")
    _traits: Labels
    __pandas_priority__ = 5000

    def __init__(self, values: Any, labels: Labels) -> None:
        self._values, self._traits = values, labels

    def _inner(self) -> Any:
        return self._values

    def _around(self, inner: Any) -> Any:
        # A batch of such results, or their Jacobian, has more axes than there are labels for.
        is_single = nest.is_leaf(inner) and type(inner) not in SCALARS
        if not is_single or getattr(inner, "shape", self.shape) != self.shape:
            return inner
        if isinstance(inner, np.ndarray):
            return self._traits.on(inner)
        return Labelled(inner, self._traits)

    shape = property(lambda self: self._traits.shape)
    ndim = property(lambda self: len(self.shape))
    index = property(lambda self: self._traits.axes[0])
    values = property(lambda self: self.to_numpy())
    T = property(lambda self: self.transpose())
    loc = at = property(lambda self: _Indexer(self, "loc"))
    iloc = iat = property(lambda self: _Indexer(self, "iloc"))
    item, tolist, to_list = _by_values("item"), _by_values("tolist"), _by_values("tolist")
    __array__ = _by_values("__array__")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            if name == "_typ" and is_called_by(inspect.unwrap(sys.modules["pandas"].concat)):
                # It asks whether this is one of its own, and would blame the class for a no.
                raise NoRuleError(
                    "pd.concat cannot join pandas objects that are differentiated, traced or "
                    "batched. Join their numbers with np.concatenate, or do this step before the "
                    "data meets a Tensor."
                )
            raise AttributeError(name)
        positions = self._traits.positions
        if name in ("axes", "columns", "empty", "keys", "name", "size") and hasattr(
            type(positions), name
        ):
            return getattr(positions, name)
        if name == "dtype" and self.ndim == 1:
            return self._values.dtype
        if name in REDUCTIONS or name in RUNNING:
            return functools.partial(self._statistic, name)
        if name in _NAMED_OPERATORS:
            return functools.partial(self._operator, _NAMED_OPERATORS[name])
        if name in _REARRANGING and hasattr(type(positions), name):
            return functools.partial(self._rearranged, name)
        if not hasattr(type(positions), name) and name in positions:
            return self[name]
        raise _NotLikePandas(f"`{name}`")

    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Array:
        tensor = as_tensor(self._values)
        return tensor if dtype is None else tensor.astype(dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values if self.ndim == 1 else self.columns)

    def __contains__(self, label: Any) -> bool:
        return label in self._traits.positions

    def __bool__(self) -> bool:
        return bool(self._traits.positions)

    def __copy__(self) -> Any:
        return self.copy()

    def __repr__(self) -> str:
        return f"{self._traits.kind.__name__} of {self._values!r}"

    # Moving elements

    def __getitem__(self, key: Any) -> Any:
        return _Indexer(self, None)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        _Indexer(self, None)[key] = value

    def _at(self, positions: Any) -> Any:
        return _result(gathered(self._values, positions), positions)

    def _rearranged(self, name: str, *args: Any, **options: Any) -> Any:
        if refused := options.keys() & {"fill_value", "inplace"}:
            raise _NotLikePandas(f"`{name}` with {refused.pop()}")
        return self._at(getattr(self._traits.positions, name)(*_plain(args), **_plain(options)))

    def diff(self, periods: int = 1, axis: Any = 0) -> Any:
        return self - self.shift(periods, axis=axis)

    def dropna(self) -> Any:
        missing = self.isna()
        return self[~(missing if self.ndim == 1 else missing.any(axis=1))]

    # Arithmetic

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _BY_METHOD and args and isinstance(labelled(args[0]), Labelled):
            return function.__wrapped__(labelled(args[0]), *args[1:], **kwargs)
        args, kwargs = nest.unwrapped((args, kwargs))
        return wrap(None).__array_function__(function, (), args, kwargs)

    def _statistic(self, name: str, axis: Any = 0, *, skipna: bool = True, **options: Any) -> Any:
        options = {key: value for key, value in options.items() if value is not None}
        if refused := options.keys() - {"ddof"}:
            raise _NotLikePandas(f"`{name}` with {refused.pop()}")
        x, like = self._values, self._traits.positions
        missing = np.isnan(x) if skipna else np.zeros(x.shape, bool)
        along = None if axis is None else {"index": 0, "columns": 1}.get(axis, axis)
        if name in RUNNING:
            return _result(RUNNING[name](x, missing, along), like)
        # Which axes a frame's method reduces for None depends on the method and on the release.
        like = getattr(like, name)(axis=axis) if self.ndim > 1 else None
        along = (along or 0) if is_pandas(like) else None
        return _result(REDUCTIONS[name](x, missing, along, **options), like)

    def _operator(self, ufunc: np.ufunc, other: Any, axis: Any = None) -> Any:
        if self.ndim > 1 and axis in (0, "index") and np.ndim(other) == 1:
            return ufunc(self.T, other).T
        return ufunc(self, other)

    def _like(self, values: Array) -> Any:
        return _result(values, self._traits.positions)

    def _matched(self, other: Any) -> Any:
        """The values of `other` in the order of this object's labels."""
        other = labelled(other)
        if not isinstance(other, Labelled):
            return as_operand(other)
        if other.ndim != self.ndim:
            raise _NotLikePandas("Series in this place of a DataFrame's method")
        return as_array(other.reindex_like(self._traits.positions))

    def isna(self) -> Any:
        return np.isnan(self)

    def notna(self) -> Any:
        return ~self.isna()

    def abs(self) -> Any:
        return abs(self)

    def dot(self, other: Any) -> Any:
        return self @ other

    def round(self, decimals: int = 0, out: None = None) -> Any:
        return self._like(np.round(self._values, decimals))

    def astype(self, dtype: Any) -> Any:
        return self._like(self._values.astype(dtype))

    def where(self, cond: Any, other: Any = np.nan) -> Any:
        # A label that the condition lacks comes as NaN, and counts as false.
        return self._like(np.where(self._matched(cond) == 1, self._values, self._matched(other)))

    def fillna(self, value: Any) -> Any:
        return self.where(self.notna(), value)

    def clip(self, lower: Any = None, upper: Any = None, out: None = None) -> Any:
        x = self._values
        for bound, limit, none in ((lower, np.maximum, -np.inf), (upper, np.minimum, np.inf)):
            if bound is not None:
                bound = self._matched(bound)
                x = limit(x, np.where(np.isnan(bound), none, bound) if np.ndim(bound) else bound)
        return self._like(x)


class _Indexer:
    def __init__(self, owner: Labelled, name: str | None) -> None:
        self._owner, self._name = owner, name

    def _of(self, positions: Any) -> Any:
        return positions if self._name is None else getattr(positions, self._name)

    def __getitem__(self, key: Any) -> Any:
        return self._owner._at(self._of(self._owner._traits.positions)[_plain(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        """The new elements are numbered after the old ones, and pandas puts those numbers."""
        owner, new, value = self._owner, as_array(value), labelled(value)
        first = owner._values.size
        positions = owner._traits.positions.astype(float)
        self._of(positions)[_plain(key)] = (
            value._traits.numbered(first)
            if isinstance(value, Labelled)
            else np.arange(first, first + new.size).reshape(new.shape)[()]
        )
        both = np.concatenate([np.ravel(owner._values), np.ravel(new)])
        owner._values, owner._traits = gathered(both, positions), Labels(positions)


def _plain(keys: Any) -> Any:
    def plain(key: Any) -> Any:
        if callable(key):
            raise _NotLikePandas("function as a key")
        return key._peek("select with") if isinstance(key, Tensor) else key

    return nest.map_leaves(plain, keys)


def labelled(value: Any) -> Any:
    if not is_pandas(value):
        return value
    dtypes = [value.dtype] if value.ndim == 1 else value.dtypes
    if not all(isinstance(dtype, np.dtype) for dtype in dtypes) and np.any(value.isna()):
        raise NotAnOperand(
            f"Cannot use a {type(value).__name__} that holds pd.NA with a Tensor: it compares "
            "otherwise than NaN does. Convert it first, with .astype(float)."
        )
    return Labelled(as_operand(value), Labels(value))


def _result(values: Array, like: Any) -> Any:
    """`values` with the labels of `like`: a true pandas object, unless somebody follows them."""
    if not is_pandas(like):
        return values
    if values.shape != like.shape:
        raise InvalidValueError(
            f"A {type(like).__name__} of shape {like.shape} cannot hold a result of shape "
            f"{values.shape}. To broadcast as NumPy does, take its numbers with .to_numpy()."
        )
    if isinstance(values, Tensor) and (is_opaque(values) or values._is_followed()):
        return Labelled(values, Labels(like))
    return Labels(like).on(np.array(values))


def _aligned(inputs: list[Any]) -> tuple[list[Any], Any]:
    """The values of the operands, matched by label, and an object with the labels of the result."""
    labelled = sorted((x for x in inputs if isinstance(x, Labelled)), key=lambda x: -x.ndim)
    like = labelled[0]._traits.positions

    def align(other: Labelled, join: str) -> Any:
        axis = 1 if other.ndim < like.ndim else None
        return like.align(other._traits.positions, join=join, axis=axis)

    if all(
        x._traits.axes[-1 - n].equals(like.axes[-1 - n]) for x in labelled for n in range(x.ndim)
    ):
        values = {id(x): x._values for x in labelled}
    elif len(labelled) == 2:
        pair = align(labelled[1], "outer")
        values = {id(x): gathered(x._values, at) for x, at in zip(labelled, pair, strict=True)}
        like = pair[0]
    else:
        raise _NotLikePandas("ufunc of three operands with different labels")
    if like.ndim == 1 and len({x.name for x in labelled}) > 1:
        like = like.rename(None)
    return [values.get(id(x), x) for x in inputs], like


def _matmul(x: Any, y: Any) -> Any:
    def blank(a: Any) -> Any:
        return a._traits.positions if isinstance(a, Labelled) else np.zeros(as_array(a).shape)

    like = operator.matmul(blank(x), blank(y))
    if isinstance(x, Labelled) and isinstance(y, Labelled):
        y = y if y.index.equals(x.axes[-1]) else y.reindex(x.axes[-1])
    return _result(as_array(x) @ as_array(y), like)


def _ufunc(ufunc: np.ufunc, method: str, inputs: Any, kwargs: dict[str, Any]) -> Any:
    operands = list(map(labelled, inputs))
    if any(is_foreign(x) and not isinstance(x, Labelled) for x in operands):
        return NotImplemented
    outs = kwargs.get("out", ())
    if any(map(is_pandas, outs)) or (method == "at" and not isinstance(inputs[0], Tensor)):
        raise _NotLikePandas(f"np.{ufunc.__name__} that writes into one")
    if outs and isinstance(outs[0], Labelled):
        # As for `s += t`, which keeps the labels of s.
        outs[0]._values = as_tensor(outs[0]._matched(_ufunc(ufunc, method, inputs, {})))
        return outs[0]
    if ufunc is np.matmul and not kwargs:
        return _matmul(*operands)
    if method != "__call__" or ufunc.signature:
        result = getattr(ufunc, method)(*nest.unwrapped(operands), **nest.unwrapped(kwargs))
        keeps_labels = method == "accumulate" or (method == "reduce" and operands[0].ndim > 1)
        if keeps_labels and operands[0].ndim > 1:
            raise _NotLikePandas(f"np.{ufunc.__name__}.{method}")
        return operands[0]._like(result) if keeps_labels else result
    values, like = _aligned(operands)
    result = ufunc(*values, **nest.unwrapped(kwargs))
    return tuple(_result(y, like) for y in result) if ufunc.nout > 1 else _result(result, like)


def dressed(
    original: Any, tensor: Any, without_axis: int | None = None, rows: slice | None = None
) -> Any:
    """`tensor` in the place of the numbers of an argument: all, one example's, or some rows'."""
    if not (is_foreign(original) and isinstance(tensor, (Tensor, np.ndarray))):
        return tensor
    if is_xarray(original):
        like = original if rows is None else original[rows]
        if without_axis is not None:
            like = like.isel({like.dims[without_axis]: 0}, drop=True)
        return like.copy(data=tensor)
    if not isinstance(original := labelled(original), Labelled):
        raise refusal(original)
    if without_axis is None and rows is None:
        return original._around(tensor)
    like = original._traits.positions
    if without_axis is None:
        return Labelled(tensor, Labels(like.iloc[rows]))
    return Labelled(tensor, Labels(like.sum(axis=without_axis % 2))) if like.ndim > 1 else tensor


OPERATIONS.labelled_ufunc = _ufunc
