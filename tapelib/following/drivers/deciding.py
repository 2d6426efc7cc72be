"""What a rewritten branch, loop or condition calls. For known values it does what Python does."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tapelib.core.opaque import Opaque, is_hidden
from tapelib.core.overrides import load
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidValueError
from tapelib.following.calls import prepare
from tapelib.following.control.facts import Facts
from tapelib.following.control.liveness import Live
from tapelib.following.drivers.scope import Scope
from tapelib.following.operands import special
from tapelib.following.stakes import tested
from tapelib.ops.arrays.casting import astype
from tapelib.ops.arrays.shapes import reshape


def is_undecided(value: Any) -> bool:
    """Whether it is a tensor with another value in each call or example."""
    if not isinstance(value, Tensor):
        return False
    value = value._read()._value
    return is_hidden(value) and value.owner is not None


def as_python_number(tensor: Any) -> Any:
    value = getattr(tensor, "_value", None)
    return wrap(value.as_python_number(), tensor._key) if isinstance(value, Opaque) else tensor


def truth(value: Any) -> Any:
    """A bool, or an undecided tensor that stands for one."""
    if type(value) is bool:
        return value
    if method := special(value, "__bool__"):
        return truth(prepare(method, (value,), {})())
    if not is_undecided(value := tested(value)) or value.size != 1:
        return bool(value)
    flag = value if value.dtype == bool else astype(value, np.dtype(bool))
    return as_python_number(flag._read() if flag._value.scalar else reshape(flag, ())[()])


def negated(flag: Any) -> Any:
    return not flag if type(flag) is bool else as_python_number(np.logical_not(flag))


def chosen(flag: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    if type(flag) is bool:
        return if_true() if flag else if_false()
    return load("graph.statements.branches").chosen(flag, if_true, if_false)


def both(value: Any, rest: Callable[[], Any]) -> Any:
    return chosen(truth(value), rest, lambda: value)


def either(value: Any, rest: Callable[[], Any]) -> Any:
    return chosen(truth(value), lambda: value, rest)


def nothing(result: Callable[[], Any]) -> None:
    """What a function returns at its end. Beside a path that has a result, that is an error."""
    with contextlib.suppress(NameError):
        if result() is not None:
            raise InvalidValueError("A function returns a value on some paths, and None on others.")


class Plain:
    """The driver of a block that simply runs. It gives a loop's item to the `with` statement."""

    __slots__ = ("_given", "_taken")

    def __init__(self, taken: bool, *given: Any) -> None:
        self._taken, self._given = taken, given

    def begins(self, block: bool) -> bool:
        return block is self._taken

    def __enter__(self) -> Any:
        given, self._given = self._given, ()
        return given[0] if given else None

    def __exit__(self, *error: Any) -> None:
        pass


_TAKEN = {True: Plain(True), False: Plain(False)}


def scope_of(facts: Any, closure: Any) -> Scope:
    return Scope(Facts(*facts[:3], Live(*facts[3]), *facts[4:]), closure)  # type: ignore[call-arg]


def branch(flag: Any, facts: Any, closure: Any) -> Any:
    if type(flag) is bool or not (scope := scope_of(facts, closure)).facts.may_trace:
        return _TAKEN[bool(flag)]
    return load("graph.statements.branches").Branch(flag, scope)


def for_loop(items: Any, facts: Any, closure: Any) -> Iterator[Any]:
    return load("graph.statements.loops").for_loop(items, scope_of(facts, closure))


def while_loop(test: str, facts: Any, closure: Any) -> Iterator[Any]:
    return load("graph.statements.loops").while_loop(test, scope_of(facts, closure))
