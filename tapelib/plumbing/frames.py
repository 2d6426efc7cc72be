"""Finding the line of the user's code that tapelib is working for."""

import linecache
import os
import sys
import traceback
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from tapelib.plumbing.weak import WeakIdentities

# With the separator, so that a directory such as tapelib_experiments is the user's.
_TAPELIB = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NUMPY = os.path.dirname(np.__file__) + os.sep
RULE_FILENAME, GRAPH_FILENAME = "<rule>", "<graph>"
_OURS = (_TAPELIB, RULE_FILENAME, GRAPH_FILENAME)
NOT_THE_USERS = (*_OURS, _NUMPY)

# The front end fills these: the code of its rewritten copies, and why other code has no copy, in
# words that follow the function's name, such as "has no source".
FOLLOWED: WeakIdentities[CodeType, None] = WeakIdentities()
UNFOLLOWED: WeakIdentities[CodeType, str] = WeakIdentities()


class Line(NamedTuple):
    filename: str
    number: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.filename, self.number).strip()

    @property
    def place(self) -> str:
        return f'File "{self.filename}", line {self.number}, in {self.function}'

    def __str__(self) -> str:
        return f"{self.place}: {self.source}" if self.source else self.place


def is_the_users(code: CodeType) -> bool:
    return not code.co_filename.startswith(NOT_THE_USERS)


def is_tapelibs(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS)


def is_followed(code: CodeType) -> bool:
    return code in FOLLOWED


def user_line() -> Line:
    """The innermost line on the stack that is neither tapelib's nor NumPy's."""
    frame = calling_frame()
    return Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def is_called_by(function: Any) -> bool:
    """By its name and module, which a rewritten copy shares with it."""
    name, stack = function.__code__.co_qualname, traceback.walk_stack(sys._getframe(1))
    return any(
        frame.f_globals is function.__globals__ and frame.f_code.co_qualname == name
        for frame, _ in stack
    )


def user_stack_level() -> int:
    """The `stacklevel` with which the caller's warning points at `user_line`."""
    stack = enumerate(traceback.walk_stack(sys._getframe(1)), 1)
    return next((level for level, (frame, _) in stack if is_the_users(frame.f_code)), 1)


def user_lines(most: int = 8) -> list[Line]:
    """The user's part of the stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    lines: list[Line] = []
    while frame is not None and len(lines) < most:
        if not (code := frame.f_code).co_filename.startswith(NOT_THE_USERS):
            lines.append(Line(code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back
    return lines


def note_lines(error: BaseException, lines: Sequence[Line | str]) -> BaseException:
    """Say in an error where its op was issued, unless it comes from an earlier op and says so."""
    title = "The op was issued at (innermost line first):"
    if lines and not any(note.startswith(title) for note in getattr(error, "__notes__", ())):
        error.add_note("\n  ".join([title, *map(str, lines)]))
    return error


def calling_frame() -> FrameType:
    """The innermost one that is neither tapelib's nor NumPy's."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(NOT_THE_USERS):
        frame = frame.f_back
    return frame
