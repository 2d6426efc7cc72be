"""A call that the user made, as an error reports it, and how tapes are made to remember it.

One call may be many ops: those of a composite function, and those of their rules. Only what
leaves the call is checked, so the infinities that it uses on the way are its own business.
"""

import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tapelib.core.chain import Interceptor, Monitor
from tapelib.core.op import Op
from tapelib.debug.flaws import CONCRETE, Flaw, flaw_in
from tapelib.numpy._dispatch.names import array_type
from tapelib.plumbing.contexts import context_variable, run_with
from tapelib.plumbing.frames import Line

MOST_OPERANDS = 6
_LARGEST_COPY = 1024

_NO_LINE = (
    "The line is unknown, because the op was recorded outside check_numerics(). To get it, put "
    "the forward computation inside the scope too."
)


class Operand:
    """An array for a later message. A small one is copied; a large one is not kept alive."""

    __slots__ = ("dtype", "label", "shape", "value")

    def __init__(self, label: str, value: Any, like: Any = None) -> None:
        like = value if like is None else like
        like = like if hasattr(like, "dtype") else np.asarray(like)
        self.label, self.shape, self.dtype = label, like.shape, like.dtype
        self.value: Any = None
        if isinstance(value, CONCRETE):
            self.value = np.array(value) if np.size(value) <= _LARGEST_COPY else weakref.ref(value)

    def data(self) -> Any:
        return self.value() if isinstance(self.value, weakref.ref) else self.value

    def entry(self, flaw: Flaw) -> Any:
        """The element that an elementwise op used where `flaw` is, or None if there is none."""
        data = self.data()
        try:
            return None if data is None else np.broadcast_to(data, flaw.shape)[flaw.position]
        except ValueError:
            return None

    def describe(self, flaw: Flaw | None) -> str:
        text, data = f"{self.label}: {array_type(self.shape, self.dtype)}", self.data()
        if data is None or not data.size:
            return text
        if not self.shape:
            return f"{text}, value {data}"
        if flaw and (entry := self.entry(flaw)) is not None:
            return f"{text}, entry {entry!s}"
        if own := flaw_in(data):
            return f"{text}, with {own.number!s}{own.place()}"
        if data.size <= 9:
            return f"{text}, values {' '.join(np.array2string(data, separator=', ').split())}"
        return f"{text}, values from {data.min()!s} to {data.max()!s}"


class UserCall:
    __slots__ = ("elementwise", "line", "name", "operands")

    def __init__(self, name: str, line: Line | None, elementwise: bool = False) -> None:
        self.name, self.line, self.elementwise = name, line, elementwise
        self.operands: list[Operand] = []

    def report(
        self, headline: str, flaw: Flaw | None, more: Sequence[Operand] = (), advice: str = ""
    ) -> str:
        operands = [*self.operands, *more]
        lines = [str(self.line or _NO_LINE)]
        lines += [operand.describe(flaw if self.elementwise else None) for operand in operands]
        return "\n  ".join([headline, *lines]) + (advice and f"\n{advice}")


class Noted:
    """Stands in for an op in a tape's entry, so that its call is kept just as long as the entry."""

    __slots__ = ("call", "monitor", "order", "original")

    # This makes the backward pass ask for `monitor`.
    custom = True

    def __init__(self, original: Op, call: UserCall, order: int, monitor: Monitor) -> None:
        # The order is 0 for the call's own ops, and 1 for those of their rules.
        self.original, self.call, self.order, self.monitor = original, call, order, monitor

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)


class Stretch:
    """The ops that serve one call, or one of its rules. They are checked together, at the end."""

    def __init__(self, call: UserCall | None, order: int = 0) -> None:
        self.call, self.order = call, order
        # Whether any op did more than move elements, and whether any tape took an op down.
        self.computed = self.recorded = False
        # The interceptor of each op that is running.
        self.running: list[Interceptor | None] = []


STRETCH: ContextVar[Stretch | None] = context_variable("tapelib.debug.stretch", None)


def run_in(stretch: Stretch | None, function: Any, *args: Any) -> Any:
    # NumPy's warning would come before the error, and in its place if warnings are errors.
    with np.errstate(all="ignore"):
        return run_with(STRETCH, stretch, function, *args)
