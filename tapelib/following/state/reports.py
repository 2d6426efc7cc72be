"""The hooks that only code in a trace calls. It may outlive the trace, as a generator can."""

import contextlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

from tapelib.core.chain import current
from tapelib.core.opaque import NeedsPython
from tapelib.following.state.places import Binding, ClosureCell, SavedPlace
from tapelib.following.unsure import ERRORS_OF_DATA, UNSURE, sure


def global_variable(name: str) -> SavedPlace:
    names = sys._getframe(1).f_globals
    if (journal := current().journal) is not None:
        journal.know_globals(names)
    return Binding(names, name)


def cell(closure: types.FunctionType) -> SavedPlace | None:
    """In the body of a class, the name may be no variable of a function."""
    return ClosureCell(closure.__closure__[0]) if closure.__closure__ else None


def read(place: SavedPlace | None, value: Any) -> Any:
    if place is not None and (journal := current().journal) is not None:
        journal.read(place)
    return sure(value) if type(value) in UNSURE else value


def may_write(place: SavedPlace) -> None:
    if (journal := current().journal) is not None:
        journal.write(place)


def imported(module_name: str, names: tuple[str, ...]) -> None:
    if (journal := current().journal) is not None:
        package = sys._getframe(1).f_globals.get("__package__")
        module = sys.modules[importlib.util.resolve_name(module_name, package)]
        for name in names:
            journal.read_attribute(module, name, None)


def mapping(value: Any) -> Any:
    if (journal := current().journal) is not None:
        journal.look_into(value)
    return value


def subject(value: Any, *constants: Any) -> Any:
    """That of a `match` statement, whose patterns may look at any part of it."""
    if (journal := current().journal) is not None:
        journal.use(value)
    return value


def _flattened(kinds: Any) -> list[Any]:
    return [x for part in kinds for x in _flattened(part)] if type(kinds) is tuple else [kinds]


def attempt(kinds: Callable[[], tuple[Any, ...]]) -> contextlib.nullcontext[None]:
    """Around the body of a `try` statement, with the kinds of error that it catches."""
    if (journal := current().journal) is not None:
        caught: list[Any] = []
        with contextlib.suppress(Exception):
            caught = _flattened(kinds())
            journal.root().catches |= any(issubclass(x, tuple(caught)) for x in ERRORS_OF_DATA)
        if journal.root().on_draw and (RuntimeWarning in caught or Warning in caught):
            raise NeedsPython("This catches a floating-point warning, which no graph gives.")
    return contextlib.nullcontext()
