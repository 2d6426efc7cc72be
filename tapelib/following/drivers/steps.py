"""What a `for` goes through, as a length and a function from a step's number to its item.

Either may be undecided. Ranges, arrays and lists of numbers are such, and so is what `zip`,
`enumerate`, `reversed` and their kin make of them.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.opaque import bounds_of, with_bounds
from tapelib.core.operands import NUMERIC
from tapelib.core.overrides import load
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidTypeError
from tapelib.following.access.items import get_item, table_of
from tapelib.following.drivers.deciding import as_python_number, is_undecided
from tapelib.following.iteration import iterated
from tapelib.following.quick_calls import call
from tapelib.following.tables import PREPARERS, Arguments, Keywords, Prepared, version_of
from tapelib.following.unsure import raise_if

ENDLESS = 1 << 62
# So few rounds are quicker unrolled, and keep their indices known.
FEW = 4


class Steps:
    def __init__(self, length: Any, at: Callable[[Any], Any], plainly: Callable[[], Any]) -> None:
        """`plainly` gives what Python would have made."""
        self.length, self.at, self.plainly = length, at, plainly


def strong(number: Any) -> Any:
    """An integer whose arithmetic needs no checks, since it is a place in a range."""
    if not isinstance(number, Tensor):
        return operator.index(number)
    if number.dtype.kind not in "biu" or number.shape:
        raise InvalidTypeError(f"A {number.dtype} Tensor cannot be interpreted as an integer.")
    if not is_undecided(number):
        return operator.index(number)
    number = wrap(number._read()._value)._as_numpy_would()
    return number if number.dtype == np.int64 else number.astype(np.int64)


def _progression(start: Any, step: Any, number: Any) -> Any:
    number = strong(number)
    offset = number if type(step) is int and step == 1 else number * step
    return as_python_number(offset if type(start) is int and not start else start + offset)


class OpenRange(Steps):
    """A `range` whose bounds are undecided."""

    def __init__(self, *bounds: Any) -> None:
        start, stop, step = map(strong, (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3])
        self.start, self.stop, self.step = map(as_python_number, (start, stop, step))
        if type(step) is not int:
            raise_if(step == 0, ValueError, "range() arg 3 must not be zero")
            step = np.where(step == 0, 1, step)[()]
        elif not step:
            range(0, 0, 0)
        if type(step) is int and abs(step) == 1:
            length = (
                start - stop
                if step < 0
                else stop
                if type(start) is int and not start
                else stop - start
            )
        else:
            length = -((start - stop) // step)
        ends = [*(bounds_of(start) or [None]), *(bounds_of(stop) or [None])]
        known: Any = None if None in ends else (min(ends), max(ends))
        super().__init__(
            length,
            lambda number: with_bounds(_progression(start, step, number), known),
            lambda: range(*bounds),
        )

    def __iter__(self) -> Iterator[int]:
        return iter(self.plainly())

    def __len__(self) -> int:
        return len(self.plainly())


@version_of(range, table=PREPARERS)
def _range(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    is_open = not kwargs and len(args) <= 3 and any(map(is_undecided, args))
    return partial(OpenRange, *args) if is_open else None


def _of_range(value: range) -> Steps:
    return Steps(len(value), partial(_progression, value.start, value.step), lambda: value)


def steps_of(value: Any) -> Steps | None:
    if isinstance(value, Steps):
        return value
    if type(value) is range and max(abs(value.start), abs(value.stop)) < ENDLESS:
        return _of_range(value)
    is_array = type(value) is Tensor or (type(value) is np.ndarray and value.dtype.kind in NUMERIC)
    if is_array and value.ndim and None not in value.shape:
        return Steps(len(value), partial(get_item, value), lambda: value)
    if type(value) in (list, tuple) and table_of(value) is not None:
        return Steps(len(value), partial(get_item, value), lambda: value)
    return value.as_steps() if hasattr(type(value), "as_steps") else None


class Finite:
    """An iterator that nobody else has, over things with a length. It can be run to its end."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.plainly = lambda: iterator


def is_finite(value: Any) -> bool:
    return type(value) is Finite or hasattr(value, "__len__")


def plain(value: Any) -> Any:
    return value.plainly() if type(value) in (Steps, Finite) else value


def _zip(*parts: Steps, strict: bool = False) -> Any:
    lengths = [part.length for part in parts]
    are_known = all(type(length) is int for length in lengths)
    if not parts or (strict and not (are_known and len(set(lengths)) == 1)):
        return None
    length = min(lengths) if are_known else functools.reduce(np.minimum, lengths)
    return length, lambda number: tuple(part.at(number) for part in parts)


def _enumerate(part: Steps, start: Any = 0) -> Any:
    return part.length, lambda number: (_progression(strong(start), 1, number), part.at(number))


def _reversed(part: Steps) -> Any:
    return part.length, lambda number: part.at(_progression(part.length - 1, -1, number))


def _product(*parts: Steps, repeat: int = 1) -> Any:
    parts *= repeat
    if not all(type(part.plainly()) is range for part in parts if type(part) is Steps):
        return None
    if not all(type(part.length) is int for part in parts):
        return None

    def at(number: Any) -> Any:
        items, number = [], strong(number)
        for part in reversed(parts):
            number, own = number // part.length, number % part.length
            items.append(part.at(own))
        return tuple(reversed(items))

    return math.prod(part.length for part in parts), at


def _ndindex(*shape: Any) -> Any:
    shape = shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape
    is_plain = all(type(length) is int and length >= 0 for length in shape)
    return _product(*[_of_range(range(length)) for length in shape]) if is_plain else None


def _count(start: Any = 0, step: Any = 1) -> Any:
    return (
        (ENDLESS, partial(_progression, start, step)) if type(start) is type(step) is int else None
    )


# For each function: what describes its result, and how many of its arguments it goes through.
_DESCRIBED: dict[Any, tuple[Callable[..., Any], int]] = {
    zip: (_zip, ENDLESS),
    enumerate: (_enumerate, 1),
    reversed: (_reversed, 1),
    itertools.product: (_product, ENDLESS),
    np.ndindex: (_ndindex, 0),
    itertools.count: (_count, 0),
}


def stepped(function: Any, /, *args: Any, **kwargs: Any) -> Prepared:
    """For a call in the head of a `for`."""
    if (
        type(function) is type
        and function in _DESCRIBED
        and kwargs.keys() <= {"repeat", "start", "step", "strict"}
    ):
        describe, count = _DESCRIBED[function]
        parts = list(map(steps_of, args[:count]))
        if (
            None not in parts
            and (args or not count)
            and (found := describe(*parts, *args[count:], **kwargs))
        ):
            return lambda: Steps(*found, lambda: call(function, *map(plain, args), **kwargs)())  # type: ignore[call-arg]
        if count and all(is_finite(x) or _ends(part) for part, x in zip(parts, args, strict=False)):
            prepared = call(function, *map(plain, args), **kwargs)
            return lambda: Finite(prepared())
    return call(function, *map(plain, args), **kwargs)


def _ends(steps: Steps | None) -> bool:
    return steps is not None and type(steps.length) is int and steps.length < ENDLESS


def items_of(value: Any) -> Iterator[Any]:
    return iter(iterated(plain(value)))


def _may_be_rolled(items: Any) -> bool:
    if (steps := steps_of(items)) is None:
        return False
    is_long = type(steps.length) is int and steps.length > FEW and current().tracer is not None
    return is_undecided(steps.length) or is_long


def gathered(items: Any, comprehension: Callable[[Any], list[Any]]) -> list[Any]:
    if not _may_be_rolled(items):
        return comprehension(plain(items))
    return load("graph.statements.comprehensions").gathered(items, comprehension)


def summed(
    has_filter: bool, function: Any, items: Any, plainly: Any, with_terms: Any, start: Any = 0
) -> Any:
    if function is not sum or not (has_filter or _may_be_rolled(items)):
        return plainly(plain(items), start)
    return load("graph.statements.comprehensions").summed(items, start, with_terms)
