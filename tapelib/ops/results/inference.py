"""The shapes and dtypes of an op's results, worked out without running it.

Each op is declared with a `ResultRule`, from `tapelib.ops.results`. A rule works the shapes out,
and mostly asks the kernel for the dtypes, on arrays of a few elements. It also checks whatever it
is given, because the nodes of a graph may come from a file.
"""

import math
import reprlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.op import Array, Op, Params
from tapelib.core.operands import NUMERIC, PYTHON_SCALARS
from tapelib.errors import InvalidTypeError, InvalidValueError, NoRuleError
from tapelib.ops.results.lengths import Lengths, shrunk

MAX_RANK = 64


class ArrayType(NamedTuple):
    """A `shape` and a `dtype`. In a direct query, None stands for a length that is not known.

    >>> tl.graph.ArrayType((None, 3), np.dtype("float32")).shape
    (None, 3)
    """

    shape: Lengths
    dtype: np.dtype[Any]


Types = tuple[ArrayType, ...]


class DependsOnValues(InvalidValueError):
    """The shape or dtype of a result cannot be known without the elements of the operands."""


def infer(op: Op, operands: Sequence[Any], params: Params) -> Types:
    """The type of each result. An operand is an `ArrayType` or a Python number.

    An `ArrayType` among the parts of an index stands for an integer array of that type.
    """
    if op.infer is None:
        raise NoRuleError(f"Only running {op.name} can tell the shapes of its results.")
    return op.infer(operands, params)


class Use(NamedTuple):
    """What a rule is asked about: an op with its operands, and params of the allowed kinds."""

    op: Op
    operands: Sequence[Any]
    params: Params

    @property
    def types(self) -> list[ArrayType]:
        return [
            x if type(x) is ArrayType else ArrayType((), np.result_type(x)) for x in self.operands
        ]

    @property
    def shapes(self) -> list[Lengths]:
        return [x.shape if type(x) is ArrayType else () for x in self.operands]

    def typed(
        self, *shapes: Lengths, tiny: Sequence[Lengths] | None = None, params: Params | None = None
    ) -> Types:
        """Results of these shapes, with the dtypes that the kernel gives for `tiny` operands.

        Params that would make the kernel do much work have to be replaced too.
        """
        tiny = list(map(shrunk, self.shapes)) if tiny is None else tiny
        params = self.params if params is None else params
        arrays = list(map(_stand_in, self.operands, tiny))
        dtypes = self._dtypes(arrays, params)
        # Among integers the value of an int counts: 300 does not fit into an int8, and bool ** 2
        # is one. Elsewhere it may be the order of a Bessel function, and cost any amount of time.
        if dtypes and dtypes[0].kind in "biu" and {int, ArrayType} <= set(map(type, self.operands)):
            pairs = zip(self.operands, arrays, strict=True)
            dtypes = self._dtypes([x if type(x) is int else array for x, array in pairs], params)
        return tuple(map(ArrayType, shapes, dtypes))

    def _dtypes(self, arrays: list[Array], params: Params) -> list[np.dtype[Any]]:
        try:
            with np.errstate(all="ignore"):
                found = self.op.kernel(*arrays, *params)
        except AttributeError as error:
            raise InvalidTypeError(f"{self.op.name} takes arrays, not Python numbers.") from error
        except RuntimeError as error:
            # As NumPy's helpers for broadcasting say that there are too many axes.
            raise InvalidValueError(f"{self.op.name} cannot take these inputs: {error}") from error
        return list(map(np.result_type, found if self.op.several_outputs else [found]))


def _stand_in(operand: Any, shape: Lengths) -> Array:
    if type(operand) is not ArrayType:
        return type(operand)(1)
    array = np.ones(shape, operand.dtype)
    if len(shape) > 1:
        # The identity matrix has every factorisation.
        array[...] = np.eye(shape[-2], shape[-1], dtype=bool) | (min(shape[-2:]) < 2)
    return array[()]


class Allowed(NamedTuple):
    """The values that a param may take."""

    description: str
    test: Callable[[Any], object]


class ResultRule(NamedTuple):
    function: Callable[[Use], Types]
    params: tuple[Allowed, ...]
    # If the op takes stacks: how many last axes of each operand it works on. () if elementwise.
    core_ranks: tuple[int, ...] | None = None


def taking(*params: Allowed) -> Callable[[Callable[[Use], Types]], ResultRule]:
    """Make a function the rule for ops with these params."""
    return lambda function: ResultRule(function, params)


_CACHE: dict[Any, Types] = {}
_CACHE_SIZE = 8192
# Uses with more operands or results than this seldom recur, and would make the cache large.
_FEW = 8


class Inference:
    """`Op.infer` for a declared op: its rule, with the checks and the cache that all share."""

    def __init__(
        self, op: Op, rule: ResultRule, operand_count: int | None, param_names: Sequence[str]
    ) -> None:
        self.op, self.rule, self.operand_count = op, rule, operand_count
        self.params = dict(zip(param_names, rule.params, strict=True))

    def __call__(self, operands: Sequence[Any], params: Params) -> Types:
        key: list[Any] = [self, _key(params) if params else None]
        for x in operands:
            kind = type(x)
            key.append(x if kind is ArrayType or kind is int else kind)
        try:
            types = _CACHE.get(tuple(key))
        except TypeError:
            # There is an array in an index.
            return self._work_out(operands, params)
        if types is None:
            types = self._work_out(operands, params)
            if len(operands) <= _FEW and len(types) <= _FEW:
                if len(_CACHE) >= _CACHE_SIZE:
                    _CACHE.clear()
                _CACHE[tuple(key)] = types
        return types

    def _work_out(self, operands: Sequence[Any], params: Params) -> Types:
        name, count = self.op.name, self.operand_count
        if not operands or count not in (None, len(operands)):
            raise InvalidTypeError(
                f"{name} takes {count or 'one or more'} input(s), but got {len(operands)}."
            )
        if len(params) != len(self.params):
            raise InvalidTypeError(
                f"{name} takes the attributes {list(self.params)}, but got {len(params)}."
            )
        for x in operands:
            if type(x) not in PYTHON_SCALARS:
                check_type(x)
        for (param, allowed), value in zip(self.params.items(), params, strict=True):
            if not allowed.test(value):
                raise InvalidValueError(
                    f"The {param} of {name} must be {allowed.description}, not "
                    f"{reprlib.repr(value)}."
                )
        types = self.rule.function(Use(self.op, operands, params))
        for result in set(types):
            check_type(result)
        return types


def _key(param: Any) -> Any:
    """A key that tells 1 from 1.0 and True, of which only one may be allowed."""
    kind = type(param)
    if kind is slice:
        start, stop, step = param.start, param.stop, param.step
        return kind, start, stop, step, type(start), type(stop), type(step)
    if isinstance(param, tuple):
        return kind, *[part if part is None or type(part) is int else _key(part) for part in param]
    return kind, param


def check_type(x: Any) -> None:
    """Raise unless NumPy could make an array of numbers with this type."""
    if not (type(x) is ArrayType and isinstance(x.dtype, np.dtype) and x.dtype.kind in NUMERIC):
        raise InvalidTypeError(f"Expected the type of an array of numbers, not {reprlib.repr(x)}.")
    if type(x.shape) is not tuple or not all(
        length is None or (type(length) is int and length >= 0) for length in x.shape
    ):
        raise InvalidValueError(f"{reprlib.repr(x.shape)} is not a tuple of lengths.")
    if len(x.shape) > MAX_RANK:
        raise InvalidValueError(f"An array has at most {MAX_RANK} axes, not {len(x.shape)}.")
    if math.prod(filter(None, x.shape)) * x.dtype.itemsize > sys.maxsize:
        raise InvalidValueError(f"An array of shape {reprlib.repr(x.shape)} is too big.")
