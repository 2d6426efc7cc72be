"""Finding the line of the user's code that tapelib is working for."""

import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

import numpy as np

# With the separator, so that a directory such as tapelib_experiments is the user's.
_TAPELIB = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NUMPY = os.path.dirname(np.__file__) + os.sep
RULE_FILENAME = "<rule>"


class Line(NamedTuple):
    filename: str
    number: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.filename, self.number).strip()

    def __str__(self) -> str:
        place = f'File "{self.filename}", line {self.number}, in {self.function}'
        return f"{place}: {self.source}" if self.source else place


def user_line() -> Line:
    """The innermost line on the stack that is neither tapelib's nor NumPy's."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((_TAPELIB, _NUMPY, RULE_FILENAME)):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
