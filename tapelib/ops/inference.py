"""Shape rules: the shapes and dtypes of an op's results, worked out without running it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.op import Op, Params
from tapelib.errors import InvalidValueError


class ArrayType(NamedTuple):
    """A shape and a dtype. In a direct query, None stands for a length that is not known."""

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]


class DependsOnValues(InvalidValueError):
    """The shape or dtype of a result cannot be known without the elements of the operands."""


def infer(op: Op, operands: Sequence[Any], params: Params) -> tuple[ArrayType, ...]:
    """The type of each result. An operand is an `ArrayType` or a Python number.

    An `ArrayType` among the parts of an index stands for an integer array of that type.
    """
    random = np.random.default_rng(0)

    def example(x: Any) -> Any:
        if type(x) is not ArrayType:
            return x
        if x.dtype.kind in "fc":
            eye = len(x.shape) > 1 and np.eye(*x.shape[-2:])
            return (random.uniform(0, 0.01, x.shape) + eye).astype(x.dtype)[()]
        return np.zeros(x.shape, x.dtype)[()]

    params = tuple(tuple(map(example, p)) if type(p) is tuple else p for p in params)
    with np.errstate(all="ignore"):
        results = op.kernel(*map(example, operands), *params)
    return tuple(
        ArrayType(np.shape(y), np.result_type(y))
        for y in (results if op.several_outputs else [results])
    )
