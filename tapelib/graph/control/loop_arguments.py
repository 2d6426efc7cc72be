"""What `cond`, `while_loop` and `scan` ask of their arguments, whether eager or traced."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.core import operands
from tapelib.core.foreign import is_foreign
from tapelib.core.op import Array
from tapelib.core.opaque import is_hidden
from tapelib.core.operands import PYTHON_SCALARS, SCALARS, as_array, describe, is_numeric
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.numpy._labelled.labelled import dressed
from tapelib.numpy._labelled.relabelling import refuse_other_labels
from tapelib.ops.arrays import shapes
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest


class Nesting:
    """The structure of a nest, without its values. Flat nests, the usual ones, go quickly."""

    def __init__(self, example: Nest, name: str, origin: str) -> None:
        self.template = nest.map_leaves(lambda _: 0, example)
        self.name, self.origin = name, origin
        self.single = nest.is_leaf(example)
        is_flat = type(example) in (tuple, list) and all(map(nest.is_leaf, example))
        self.flat_type = type(example) if is_flat else None
        # Kept only if there are pandas or xarray objects among them, for their labels.
        originals = nest.wrapped_leaves(example)
        self.originals = originals if any(map(is_foreign, originals)) else []
        self.single &= not self.originals

    def leaves(self, value: Nest) -> list[Any]:
        """What `value` holds in the place of each leaf. Raises if it has another structure."""
        if self.single:
            return [value]
        if type(value) is self.flat_type and len(value) == len(self.template):
            return list(value)
        return nest.leaves_like(self.template, value, self.name, self.origin)

    def build(self, leaves: Sequence[Any]) -> Nest:
        if self.single:
            return leaves[0]
        if self.originals:
            leaves = list(map(dressed, self.originals, leaves))
        return self.flat_type(leaves) if self.flat_type else nest.rebuild(self.template, leaves)

    def path(self, position: int) -> str:
        return list(nest.paths(self.template, self.name))[position]

    def numeric(self, leaf: Any, position: int) -> Array:
        """The leaf at `position` as a number, an ndarray or a Tensor."""
        if is_numeric(leaf):
            return leaf
        if self.originals:
            refuse_other_labels(self.originals[position], leaf, self.path(position))
        if not (
            isinstance(leaf, nest.Wrapper) or (nest.is_leaf(leaf) and hasattr(leaf, "__array__"))
        ):
            raise InvalidTypeError(
                f"{self.path(position)} must be a number or an array, but is {describe(leaf)}. "
                f"Keep the structure of {self.origin}, and close over whatever is not numeric."
            )
        return operands.as_operand(leaf)

    def numbers(self, value: Nest) -> list[Array]:
        """The `leaves` of `value`, each made `numeric`."""
        return [self.numeric(leaf, position) for position, leaf in enumerate(self.leaves(value))]


def predicate(value: Any, name: str) -> bool | Tensor:
    """The truth of `value`: a bool, or a boolean scalar Tensor if it cannot be looked at."""
    if type(value) in SCALARS or isinstance(value, float):
        return bool(value)
    if not is_numeric(value):
        raise InvalidTypeError(f"{name} must be a single boolean, but is {describe(value)}.")
    if value.size != 1:
        raise InvalidValueError(
            f"{name} must be a single boolean, but is {describe(value)}. Reduce it with np.any "
            "or np.all, or choose element by element with np.where."
        )
    if not (isinstance(value, Tensor) and is_hidden(value._read()._value)):
        return bool(value)
    scalar = shapes.reshape(value, ()) if value.shape else value
    return operands.as_tensor(scalar) if scalar.dtype == bool else scalar != 0


def count(value: Any, name: str, least: int) -> int:
    """`length` or `checkpoints` as an int."""
    if isinstance(value, (bool, np.bool)) or not hasattr(value, "__index__"):
        raise InvalidTypeError(f"{name} must be an integer or None, but is {describe(value)}.")
    if (number := operator.index(value)) < least:
        raise InvalidValueError(f"{name} must be at least {least}, but is {number}.")
    return number


def sequences(xs: Nest, length: Any) -> tuple[Nest, int]:
    """`xs` as a nest of arrays, and the number of steps."""
    xs = _with_arrays(xs)
    lengths = {} if length is None else {count(length, "length", 0): "length"}
    for path, leaf in zip(nest.paths(xs, "xs"), nest.leaves(xs), strict=True):
        if not leaf.shape:
            raise InvalidValueError(
                f"scan steps along the first axis of {path}, which is a scalar. Close over a "
                "value that all steps share, and give a number of steps as length=."
            )
        lengths.setdefault(len(leaf), path)
    if not lengths:
        raise InvalidValueError("scan needs arrays to step along in xs, or else length=.")
    if len(lengths) > 1:
        found = " and ".join(f"{number} from {path}" for number, path in lengths.items())
        raise InvalidValueError(f"scan got different numbers of steps: {found}. Make them equal.")
    return xs, next(iter(lengths))


def _with_arrays(node: Nest) -> Nest:
    if nest.is_leaf(node) or _is_table(node):
        return as_array(node)
    children = nest.named_children(node).items()
    return nest.with_children(node, {name: _with_arrays(child) for name, child in children})


def _is_table(node: Nest) -> bool:
    """Numbers have no axis to step along, so a sequence of them can only be meant as an array."""
    if not isinstance(node, (list, tuple)) or not node:
        return isinstance(node, list)
    if all(type(x) in SCALARS or (is_numeric(x) and not x.shape) for x in nest.unwrapped(node)):
        return True
    return isinstance(node, list) and all(isinstance(row, list) and _is_table(row) for row in node)


def state_and_y(returned: Any) -> Any:
    if not (isinstance(returned, (tuple, list)) and len(returned) == 2):
        raise InvalidTypeError(
            f"The step of scan must return a pair (state, y), but returned {describe(returned)}. "
            "If there is nothing to collect, write `return state, None`."
        )
    return returned


def next_leaf(before: Array, after: Any, nesting: Nesting, position: int) -> Array:
    """What a step returned in the place of `before`, which must have that shape and dtype.

    But a Python number may become anything, and integers may become floats. A Python number that
    is returned for a scalar takes its dtype, as in arithmetic.
    """
    after = nesting.numeric(after, position)
    if type(before) in PYTHON_SCALARS:
        return after
    if type(after) in PYTHON_SCALARS:
        after = np.result_type(before.dtype, after).type(after)
    promoted = operands.is_inexact(after) and not operands.is_inexact(before)
    if after.shape != before.shape or not (after.dtype == before.dtype or promoted):
        raise InvalidValueError(
            f"A loop's state must keep its shapes and dtypes, but {nesting.path(position)} went "
            f"from {_kind(before)} to {_kind(after)}. Give init the shape and dtype that the "
            "loop computes, or convert what it returns, with .astype for instance."
        )
    return after


def common_dtype(values: Sequence[Array]) -> np.dtype[Any]:
    """The dtype that holds all of `values`, of which the Python numbers adapt to the others."""
    weak = {type(x): x for x in values if type(x) in PYTHON_SCALARS}
    kinds = {x.dtype for x in values if type(x) not in PYTHON_SCALARS}
    return np.result_type(*kinds, *weak.values())


def branch_nesting(if_true: Nest) -> Nesting:
    return Nesting(if_true, "result", "what true_fn returns")


def branch_dtypes(nesting: Nesting, if_true: list[Array], if_false: list[Array]) -> list[Any]:
    """The dtypes of the results, on which both branches must agree, as on their shapes.

    A Python number agrees with any scalar whose dtype can hold it.
    """
    dtypes = []
    for n, (a, b) in enumerate(zip(if_true, if_false, strict=True)):
        dtypes.append(dtype := common_dtype((a, b)))
        if np.shape(a) != np.shape(b) or any(getattr(x, "dtype", dtype) != dtype for x in (a, b)):
            raise InvalidValueError(
                f"The branches of cond must agree, but {nesting.path(n)} has {_kind(a)} from "
                f"true_fn and {_kind(b)} from false_fn. Convert one, with np.zeros_like or "
                ".astype for instance."
            )
    return dtypes


def _kind(value: Array) -> str:
    array = as_array(value)
    return f"shape {array.shape} and dtype {array.dtype}"
