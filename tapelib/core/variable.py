"""`Variable`: a tensor that keeps its identity while its value is replaced."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from tapelib.core import conversions
from tapelib.core.absent import guests_for
from tapelib.core.chain import OPEN, Tracing, current, hushed
from tapelib.core.devices import Placed, devices, key_for
from tapelib.core.keys import Key
from tapelib.core.opaque import Opaque
from tapelib.core.operands import as_operand, describe
from tapelib.core.tensor import Tensor, shown, wrap
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.plumbing import forking
from tapelib.plumbing.reserve import Reserve


class Variable(Tensor):
    """A parameter. Tapes watch a trainable variable as soon as it is read.

    Each read is a snapshot, and the gradients of all reads add up. Neither the initial value nor
    an assignment carries a derivative. `trainable` and `name` are attributes too.

    >>> w = tl.Variable([1.0, 2.0])
    >>> with tl.GradientTape() as tape:
    ...     loss = np.sum(w * w)
    >>> w.assign_sub(0.25 * tape.gradient(loss, w))
    Variable([0.5, 1. ], dtype=float64)
    """

    __slots__ = ("_reserve", "name", "trainable")
    _key: Key

    # An update reads the value and then replaces it; two threads must not interleave those.
    _updating = forking.new_lock()

    def __init__(self, value: Any, trainable: bool = True, name: str | None = None) -> None:
        value = _plain(value, "tl.Variable(...)")
        self._value = devices().first_value(value)
        # All snapshots share this key, which is why their gradients add up.
        self._key = key_for(self._value)
        self._view = None
        self.trainable = trainable
        self.name = name
        # For the tapes of a training loop, each of which lasts only one step.
        self._reserve = Reserve()

    def _read(self) -> Tensor:
        snapshot = wrap(self._value, self._key)
        chain = current()
        for handler in chain.handlers:
            snapshot = handler.read_variable(self, snapshot)
        if OPEN and not chain.recorders:
            for guest in guests_for(chain):
                guest.read_elsewhere(self)
        return snapshot

    def assign(self, value: Any) -> Self:
        """Replace the value with one of the same shape, and return the variable."""
        return self._update(lambda _, new: new, value)

    def assign_add(self, delta: Any) -> Self:
        """Add `delta`, which has the variable's shape, and return the variable."""
        return self._update(np.add, delta)

    def assign_sub(self, delta: Any) -> Self:
        """Subtract `delta`, which has the variable's shape, and return the variable."""
        return self._update(np.subtract, delta)

    def _update(self, combine: Any, value: Any) -> Self:
        tracer = current().tracer
        given = _plain(value, "Variable.assign", tracer)
        given = given if isinstance(given, Opaque) else np.asarray(given)
        if given.shape != self.shape:
            raise InvalidValueError(
                f"Cannot assign a value of shape {given.shape} to {describe(self)}. Assignment "
                "does not broadcast; use np.broadcast_to(value, variable.shape) if you mean to."
            )
        if not np.can_cast(given.dtype, self.dtype, "same_kind"):
            raise InvalidTypeError(
                f"Cannot assign a value of dtype {given.dtype} to {describe(self)} without "
                "losing part of it. Create the variable with the wider dtype, or cast the value."
            )
        if tracer is not None:
            if not any(handler.assign_variable(self, given) for handler in current().handlers):
                tracer.update_variable(self, combine, given)
            return self
        with self._updating, hushed():
            updated = devices().next_value(self._value, combine, given)
            if not any(handler.assign_variable(self, updated) for handler in current().handlers):
                self._value = updated
        return self

    def __repr__(self) -> str:
        # Looking at a variable, in a debugger say, is not a read that a tape should notice.
        return shown("Variable", self._value, "" if self.name is None else f", name={self.name!r}")

    def __hash__(self) -> int:
        return id(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self._convert(conversions.TO_EXPORT), self.trainable, self.name)

    def __copy__(self) -> Variable:
        return Variable(self._convert(conversions.TO_NEW_VARIABLE), self.trainable, self.name)


def _plain(value: Any, use: str, tracer: Tracing | None = None) -> Any:
    operand = as_operand(value)
    if not isinstance(operand, Tensor):
        return operand.copy() if tracer and isinstance(operand, np.ndarray) else operand
    tensor = operand._read()
    conversions.report_cut(tensor._key, use)
    value = tensor._value
    if isinstance(value, Placed):
        return value
    # A value from around the trace is taken in by the tracer. One of a batch inside it is not.
    if tracer and isinstance(value, Opaque):
        is_taken = isinstance(value.owner, Tracing) or value.owner not in current().handlers
        return value if is_taken else value.refuse("assign")
    return tensor._peek("assign")
