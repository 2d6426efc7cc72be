"""Python's numbers in a trace or a batch, such as a float argument or the count of a loop.

They are *weak* tensors, which take on the dtype of the other operand. Among themselves they follow
Python's rules under operators. NumPy's functions make NumPy scalars of them first, in
`Tensor._as_numpy_would`, so an op whose operands are all weak comes from an operator.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.op import Array, Op, Values
from tapelib.core.opaque import Opaque, is_python_number, is_weak
from tapelib.core.tensor import wrap
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.ops.arrays.casting import astype
from tapelib.ops.declaring.batching import broadcasting_rule

DIVISIONS = frozenset({"divide", "floor_divide", "remainder"})
# To these, True is the integer 1.
_ARITHMETIC = DIVISIONS.union(
    """
    absolute add conjugate imag invert left_shift multiply negative positive power real right_shift
    subtract _modular_power _round_number _squared
    """.split()  # noqa: SIM905
)
_COMPARISONS = frozenset({"equal", "greater", "greater_equal", "less", "less_equal", "not_equal"})
_OPERATORS = _ARITHMETIC | _COMPARISONS | {"bitwise_and", "bitwise_or", "bitwise_xor"}
# Other ops make floats of integers first.
_OF_INTEGERS = _OPERATORS.union(
    "fmax fmin fmod gcd lcm maximum minimum select _clip_between".split()  # noqa: SIM905
)

# The ops whose results can outgrow an int64, each as it is done on floats.
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "power": np.power,
    "left_shift": lambda x, y: x * np.exp2(y),
}

# A counter that goes up by less than this would take billions of steps to overflow.
_SMALL_STEP = 1 << 30


def stays_weak(op: Op, values: Values) -> bool:
    return op.name in _OPERATORS and all(map(is_weak, values))


def weak_dtype(op: Op, number: Opaque, values: Values) -> np.dtype[Any]:
    """The dtype that a Python number would take on in this op."""
    if op.batch is not broadcasting_rule or op.name in ("cast", "truncate"):
        return number.dtype
    # The condition of `where` has no say, nor has the exponent of `ldexp`.
    others = {"select": values[1:], "ldexp": (number,)}.get(op.name, values)
    strong = [value.dtype for value in others if not is_weak(value)]
    if number.dtype.kind == "b" and not strong and op.name in _ARITHMETIC:
        return np.dtype(int)
    dtype = np.result_type(number.dtype.type(0).item(), *strong)
    if dtype.kind in "iu" and dtype != number.dtype and number.dtype.kind == "i":
        # These take an integer that the other's dtype cannot hold.
        if op.name in _COMPARISONS or op.name == "divide":
            return number.dtype
        if op.name not in _OF_INTEGERS:
            return np.promote_types(dtype, np.float16)
    return np.finfo(dtype).dtype if dtype.kind == "c" != number.dtype.kind else dtype


def add_checks(op: Op, values: Values, is_bounded: bool) -> None:
    """Add the nodes that raise where the plain call would, or where a graph cannot follow it."""
    if not stays_weak(op, values):
        for x in values:
            if is_python_number(x) and x.dtype.kind == "i":
                _refuse_out_of_bounds(_strong(x), weak_dtype(op, x, values))
        return
    if is_bounded:
        return
    numbers, kinds = list(map(_strong, values)), set(map(_kind, values))
    if op.name in DIVISIONS:
        _complain(numbers[1] == 0, ZeroDivisionError, "division by zero")
    elif op.name == "power" and "f" in kinds and "c" not in kinds:
        _check_power(*numbers)
    elif op.name in ("left_shift", "right_shift"):
        _complain(numbers[1] < 0, ValueError, "negative shift count")
    if op.name == "left_shift" or (op.name in _ON_FLOATS and kinds == {"i"}):
        counts = op.name in ("add", "subtract")
        if not (counts and any(type(x) is int and abs(x) < _SMALL_STEP for x in values)):
            _refuse_overflow(op, numbers)


def _kind(value: Array) -> str:
    return (value.dtype if isinstance(value, Opaque) else np.dtype(type(value))).kind


def _strong(value: Array) -> Array:
    return wrap(value.as_numpy_scalar()) if isinstance(value, Opaque) else value


def _complain(flag: Array, category: type[Exception], message: str) -> None:
    # A known number that is fine costs no node.
    if flag is not False:
        complain_if(flag, category, message)


def _both(first: Array, second: Array) -> Array:
    return False if first is False or second is False else first & second


def _check_power(x: Array, y: Array) -> None:
    _complain(_both(x == 0, y < 0), ZeroDivisionError, "zero to a negative power")
    _complain(
        _both(x < 0, y % 1 > 0),
        InvalidValueError,
        "To Python a fractional power of a negative float is complex, but in a graph or a batch "
        "the type of a result cannot depend on the data. Write (a + 0j) ** b, or use np.power.",
    )


def _refuse_overflow(op: Op, numbers: list[Array]) -> None:
    floats = [np.float64(x) if type(x) is int else astype(x, np.float64) for x in numbers]
    complain_if(
        abs(_ON_FLOATS[op.name](*floats)) >= 2.0**63,
        OverflowError,
        "A Python int that is traced or batched is an int64, and this one has outgrown that. "
        "Start it as a float, such as 1.0, or as np.int64 or np.uint64 if it may wrap round.",
    )


def _refuse_out_of_bounds(number: Array, dtype: np.dtype[Any]) -> None:
    if dtype.kind in "iu" and dtype != number.dtype:
        complain_if(
            astype(number, dtype) != number,
            OverflowError,
            f"A Python integer is out of bounds for the {dtype} that it meets. Widen that with "
            ".astype(int).",
        )
