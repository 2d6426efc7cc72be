"""What depends on the path that a graph takes: a variable's having a value, and errors."""

import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.chain import current
from tapelib.core.numbers import stands_for_number
from tapelib.core.opaque import HiddenValueError, NeedsPython, is_array
from tapelib.core.operands import as_array
from tapelib.core.tensor import Tensor
from tapelib.following.copies import Origin, origin_of
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.plumbing.frames import is_tapelibs, user_line
from tapelib.plumbing.weak import WeakIdentities

# Those that an op may raise for some data and not for other.
ERRORS_OF_DATA = (
    FloatingPointError,
    IndexError,
    np.linalg.LinAlgError,
    OverflowError,
    ZeroDivisionError,
)


class Maybe(NamedTuple):
    """In a variable that is bound only if the `flag` is set."""

    value: Any
    flag: Any


class Lost(NamedTuple):
    """In a variable whose value depends on a path, in a way that no graph can hold."""

    reason: str


UNSURE = frozenset({Maybe, Lost})


def sure(value: Any) -> Any:
    """What a variable holds, for code that reads it."""
    if type(value) is Lost:
        raise HiddenValueError(f"{value.reason}\n  {user_line()}")
    if type(value) is not Maybe:
        return value
    raise_if(value.flag == 0, UnboundLocalError, "a variable is read before it has a value")
    return value.value


_CHOSEN: WeakIdentities[Any, Sequence[Any]] = WeakIdentities()


def as_chosen(number: Any, among: Sequence[Any] = ()) -> Any:
    """Note of a tensor that it stands for one or another of the values that the code has."""
    if isinstance(number, Tensor):
        _CHOSEN[number] = one_of_each_type(among)
    return number


def one_of_each_type(values: Sequence[Any]) -> list[Any]:
    """With repeats, each choice between two chosen numbers would double the list."""
    examples = [example for x in values for example in plain_examples(x)]
    return list({(type(x), getattr(x, "dtype", None)): x for x in examples}.values())


def plain_examples(value: Any) -> Sequence[Any]:
    """For a number or an array: a value of each type that the plain call may have in its place."""
    return _CHOSEN.get(value) or [_in_common_type(value)] if isinstance(value, Tensor) else [value]


def _in_common_type(value: Tensor) -> Any:
    if is_array(value._value):
        return np.empty(0, value.dtype)
    scalar = value.dtype.type(0)
    return scalar.item() if stands_for_number(value) else scalar


def answer_for(value: Any, question: Callable[[Any], Any]) -> Any:
    """That to a question about its type, which must be the same on all paths."""
    answer, *others = set(map(question, plain_examples(value)))
    if not others:
        return answer
    # NumPy and SciPy ask only to bring a real number into one form, which any answer leads to.
    if not value.ndim and value.dtype.kind == "f" and _asker() is Origin.NUMERICAL:
        return question(_in_common_type(value))
    raise NeedsPython(f"The type of this value is chosen by the data.\n  {user_line()}")


def _asker() -> Origin:
    stack = traceback.walk_stack(sys._getframe())
    asker = next(frame for frame, _ in stack if not is_tapelibs(frame.f_code))
    return origin_of(str(asker.f_globals.get("__name__")))


def is_chosen(number: Any) -> bool:
    return number in _CHOSEN


def refuse_unsure_truncation(array: Any, item: Any) -> None:
    """Before a write to an array that has floats on some paths, and may have integers on others."""
    is_whole = isinstance(item, float) and item.is_integer()
    if is_chosen(array) and not is_whole and as_array(item).dtype.kind == "f":
        answer_for(array, lambda x: x.dtype.kind == "f")


def raise_if(flag: Any, category: type[Exception], message: str) -> None:
    """Where a graph raises this, the function is run to raise it properly."""
    if (journal := current().journal) is not None:
        journal.root().catches = True
    with for_some_examples():
        complain_if(flag, category, message)


class for_some_examples:
    """An error in here is not that of all examples or calls, so no handler may take it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        if isinstance(error, Exception):
            spare_handlers(error)


def spare_handlers(error: Exception) -> None:
    vars(error)["is_for_some_examples"] = True
