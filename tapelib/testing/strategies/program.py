"""`Program`: a generated function that is its own source."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The phases differ from element to element, so that none can be mistaken for another.
_SCRIPT = """\
import numpy as np


def variables(v0):
{body}


def f(x):
    total = 0.0
    for k, v in enumerate(variables(np.copy(x, order={order!r}))):
        phase = k + np.arange(v.size).reshape(v.shape)
        total = total + np.sum(np.sin(v.real + phase))
{imaginary}    return total


x = np.array({x}, order={order!r})
"""
_IMAGINARY = """\
        if v.dtype.kind == "c":
            total = total + np.sum(np.cos(v.imag + phase))
"""


class Program:
    """What `programs` draws: a function of one array or tensor, written in plain NumPy.

    Calling it gives a real scalar that depends on all its variables, and leaves the argument
    alone. `str` and `repr` give the script that it runs, which defines the function as `f` and the
    example input as `x`.

    >>> from hypothesis import find
    >>> from tapelib.testing.strategies import programs
    >>> program = find(programs(shape=2), lambda program: True)
    >>> tl.grad(program)(program.input).shape
    (2,)
    >>> script = {}
    >>> exec(str(program), script)
    >>> script["f"](script["x"]) == program(program.input)
    np.True_
    """

    def __init__(self, start: NDArray[Any], body: Sequence[str], has_complex: bool) -> None:
        self._source = _SCRIPT.format(
            body="\n".join(indented(body)),
            order="F" if start.flags.fnc else "C",
            imaginary=_IMAGINARY if has_complex else "",
            x=start.tolist(),
        )
        self._names: dict[str, Any] = {}
        exec(compile(self._source, "<program>", "exec"), self._names)

    @property
    def input(self) -> NDArray[np.float64]:
        """A new copy of the example input, at which the program is smooth."""
        return self._names["x"].copy("K")

    def __call__(self, x: Any) -> Any:
        return self._names["f"](x)

    def variables(self, x: Any) -> list[Any]:
        """Run the statements on `x` itself, which they may write to, and return every variable."""
        return self._names["variables"](x)

    def __repr__(self) -> str:
        return self._source


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def literal(value: Any) -> str:
    """An index, or a part of one, as source."""
    if isinstance(value, tuple):
        return ", ".join(map(literal, value)) + "," * (len(value) == 1) or "()"
    if isinstance(value, slice):
        parts = [value.start, value.stop] + [value.step] * (value.step is not None)
        return ":".join("" if part is None else str(part) for part in parts)
    if isinstance(value, np.ndarray):
        if value.size:
            return f"np.array({value.tolist()})"
        return f"np.zeros({value.shape}, {'bool' if value.dtype == bool else 'int'})"
    return "..." if value is ... else repr(value)
