"""`check_numerics`, and its checks on the forward computation: values and tangents."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tapelib.autodiff.custom.custom_gradient import VariableScope
from tapelib.autodiff.tape import Tape
from tapelib.core.chain import CURRENT, EMPTY, Chain, Monitor, current
from tapelib.core.dispatch import dispatch
from tapelib.core.keys import Keys
from tapelib.core.op import Op, Params, Values
from tapelib.core.overrides import has_version
from tapelib.core.tensor import Tensor
from tapelib.core.variable import Variable
from tapelib.debug.calls import MOST_OPERANDS, STRETCH, Noted, Operand, Stretch, UserCall, run_in
from tapelib.debug.checked_walk import CheckedWalk
from tapelib.debug.flaws import CONCRETE, Flaw, Pair, first_flaw, flaw_in, pair_of
from tapelib.errors import NumericsError
from tapelib.numpy._dispatch.names import function_name, op_name, tangent_of
from tapelib.numpy._dispatch.namespace import ALWAYS_ROUTED
from tapelib.ops.declaring.rules import Elementwise
from tapelib.plumbing import nest
from tapelib.plumbing.frames import user_line

# An operand as the user gave it, with its label and what it held before the call.
Given = tuple[str, Any, Pair]


@contextmanager
def check_numerics() -> Iterator[None]:
    """A scope in which the first NaN or inf in a value or derivative raises FloatingPointError.

    The error names the op, its inputs and the line that called it. The derivatives of the ops in
    the scope are checked even if the backward pass runs after it. Results are unchanged. It
    covers this thread or task, and also works as a decorator.

    >>> with tl.debug.check_numerics():
    ...     tl.grad(lambda x: np.sum(np.sqrt(x)))(np.array([4.0, 0.0]))
    Traceback (most recent call last):
    tapelib.errors.NumericsError: sqrt gave inf in the gradient of its input at [1] ...
    """
    checker = Checker()
    CURRENT.set(checker.around(current()))
    try:
        yield
    finally:
        checker.active = False
        CURRENT.set(current().without(checker))


class Checker(Monitor):
    def __init__(self) -> None:
        # A task that began inside the scope still has this in its chain afterwards.
        self.active = True

    def around(self, chain: Chain) -> Chain:
        """`chain` with this outermost, where it also sees the ops of tangent rules."""
        live = [h for h in chain.handlers if not isinstance(h, Checker) or h.active]
        return EMPTY.extended([self, *live])

    def backward(self, entries: Any, seeds: Any, sources: Any, default_zeros: bool) -> Any:
        chain = current()
        in_scope = isinstance(chain.monitor, Checker) and chain.monitor.active
        walk = CheckedWalk(sources, default_zeros, chain.observed(), in_scope)
        return (chain if in_scope else Checker().around(chain)).run(walk.gradients, entries, seeds)

    def wants(self, function: Any) -> bool:
        # Those that call the user's function back leave the checks to its ops.
        return self.active and STRETCH.get() is None and function not in ALWAYS_ROUTED

    def run_function(self, function: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        call = UserCall(function_name(function), user_line(), isinstance(function, np.ufunc))
        named = [(f"input {place}", arg) for place, arg in enumerate(args)]
        named += [item for item in kwargs.items() if item[0] not in ("out", "like")]
        given = [
            (label, leaf, pair_of(leaf))
            for label, arg in named
            for leaf in nest.leaves(arg)
            if isinstance(leaf, (Tensor, np.ndarray, np.inexact, float, complex))
        ]
        stretch = Stretch(call)
        # NumPy itself computes a function that tapelib has no version of, without any ops.
        stretch.computed = not has_version(function)
        try:
            result = run_in(stretch, run)
        except RuntimeWarning as warning:
            # The likes of "Mean of empty slice" announce a NaN, and are errors if the user says so.
            if type(warning) is not RuntimeWarning:
                raise
            _describe_operands(call, given)
            headline = f"{call.name} would give nan: {warning}"
            raise NumericsError(call.report(headline, None)) from None
        outputs = nest.leaves(args[:1] if result is None else result) if stretch.computed else []
        _finish(call, stretch, given, [out for out in outputs if isinstance(out, Tensor)])
        return result

    def run_op(self, chain: Chain, op: Op, keys: Keys, values: Values, params: Params) -> Any:
        if not self.active:
            return dispatch(chain, op, keys, values, params, monitored=True)
        if (stretch := STRETCH.get()) is not None:
            return self._run_noting(stretch, chain, op, keys, values, params)

        call = UserCall(op_name(op), user_line(), isinstance(op, Elementwise))
        if op.reach == "write":
            _check_write(call, *values)
        stretch = Stretch(call)
        result = run_in(stretch, self._run_noting, stretch, chain, op, keys, values, params)
        given = [
            (f"input {place}", value, (value, key) if stretch.computed else (None, None))
            for place, (value, key) in enumerate(zip(values, keys, strict=True))
        ]
        _finish(call, stretch, given, nest.leaves(result) if stretch.computed else [])
        return result

    def _run_noting(
        self, stretch: Stretch, chain: Chain, op: Op, keys: Keys, values: Values, params: Params
    ) -> Any:
        """Run one op of a stretch, and leave the call in the entries that tapes made for it."""
        running = stretch.running
        order = stretch.order + running.count(chain.interceptor)
        running.append(chain.interceptor)
        try:
            result = dispatch(chain, op, keys, values, params, monitored=True)
        finally:
            running.pop()
        outputs = nest.leaves(result)
        # A mere move may be that of a mask of -inf, of data with gaps, or of part of np.empty.
        if not running and "moves" not in op.traits:
            stretch.computed |= any(out.dtype.kind in "fc" for out in outputs)
        key = next((out._key for out in outputs if out.dtype.kind in "fc"), None)
        if key is not None and stretch.call is not None:
            for tape, _ in chain.recorders:
                if isinstance(tape, Tape) and (entry := tape.entry_of(key)):
                    noted: Any = Noted(op, stretch.call, order, self)
                    tape.file(key, (noted, *entry[1:]))
                    stretch.recorded = True
        return result

    def assign_variable(self, variable: Variable, value: Any) -> bool:
        if self.active and STRETCH.get() is None and (flaw := flaw_in(value)):
            name = "a Variable" if variable.name is None else f"Variable {variable.name!r}"
            call = UserCall("assign", user_line(), elementwise=True)
            call.operands = [Operand("old value", variable._value), Operand("new value", value)]
            headline = f"An assignment would store {flaw.number!s} in {name}{flaw.place()}."
            raise NumericsError(call.report(headline, flaw, advice="The variable is unchanged."))
        return False


def _check_write(call: UserCall, value: Any, buffer: Any) -> None:
    """Check beforehand: a write reuses the buffer, and could not be abandoned half way."""
    if not isinstance(value, CONCRETE) or buffer.dtype.kind not in "fc":
        return
    if isinstance(value, float) and np.isinf(value):
        return  # As in scores[mask] = -np.inf.
    with np.errstate(all="ignore"):
        flaw = flaw_in(np.asarray(value, buffer.dtype))
    if flaw:
        call.operands = [Operand("value", value), Operand("array", None, buffer)]
        overflow = f"is an overflow of {buffer.dtype}"
        cause = "was already in the value" if flaw_in(value) else overflow
        headline = f"An assignment would write {flaw.number!s}, which {cause}."
        raise NumericsError(call.report(headline, None, advice="The array is unchanged."))


def _as_it_was(given: Given) -> Pair:
    # A view that was out of date before the call has been read by now, if it was used.
    _, operand, before = given
    return pair_of(operand) if before[0] is None and isinstance(operand, Tensor) else before


def _describe_operands(call: UserCall, given: Sequence[Given]) -> None:
    call.operands = [Operand(g[0], _as_it_was(g)[0], g[1]) for g in given[:MOST_OPERANDS]]


def _finish(call: UserCall, stretch: Stretch, given: list[Given], outputs: list[Tensor]) -> None:
    if stretch.recorded:
        _describe_operands(call, given)
    # The tangents in the body of a custom_gradient are thrown away: its rule gives the real ones.
    bodies = [scope for scope in current().handlers if isinstance(scope, VariableScope)]
    ignored = [recorder for scope in bodies for recorder in scope.outside]
    for out in outputs:
        if flaw := first_flaw(pair_of(out if out._view is None else out._read()), ignored=ignored):
            _describe_operands(call, given)
            raise NumericsError(_message(call, given, flaw, ignored))


def _message(call: UserCall, given: list[Given], flaw: Flaw, ignored: list[Any]) -> str:
    found = f"{flaw.number!s} in {tangent_of('its result', flaw.order)}{flaw.place()}"

    def part_used(value: Any) -> Any:
        if call.elementwise and isinstance(value, CONCRETE):
            return Operand("", value).entry(flaw)
        return value

    for place, operand in enumerate(given):
        earlier = first_flaw(_as_it_was(operand), part_used, ignored)
        if earlier and earlier.order <= flaw.order:
            _describe_operands(call, given if place < MOST_OPERANDS else [operand])
            return call.report(
                f"{earlier.number!s} was already in {tangent_of(operand[0], earlier.order)} of "
                f"{call.name}, which then had {found}.",
                flaw,
                advice="No checked op made it. It comes from your data, a constant or a mask, from "
                "plain NumPy arrays, or from outside check_numerics().",
            )
    return call.report(f"{call.name} gave {found}.", flaw)
