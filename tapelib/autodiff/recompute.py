"""Trading time for memory: running a function again instead of recording it."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from tapelib import nest
from tapelib.autodiff.backward import backward
from tapelib.autodiff.body_scope import BodyScope, frozen, name_of
from tapelib.autodiff.custom_op import CustomOp
from tapelib.autodiff.fast_paths import FastAccumulator, FastTape
from tapelib.autodiff.repeatability import same_results
from tapelib.core.chain import EMPTY, Chain, Handler, Recorder, current
from tapelib.core.conversions import DIFFERENTIATING_RULE
from tapelib.core.keys import Key, Keys
from tapelib.core.op import Op, Params, Saved, Values
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.errors import StateError
from tapelib.ops import shapes

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def recompute_grad(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function so that tapes keep only its inputs and outputs.

    Each backward pass runs the function again, with variables as they were the first time. It may
    use tracked tensors that are not arguments. It must give the same results each time, which is
    checked, and its arguments are read-only.

    >>> block = tl.recompute_grad(lambda x: np.sin(np.sin(x)))
    >>> tl.grad(block)(0.0)
    np.float64(1.0)
    """

    @functools.wraps(function)
    def recomputed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not current().active_recorders():
            return function(*args, **kwargs)
        return _Checkpoint(function, nest.map_leaves(frozen, (args, kwargs))).record()

    return recomputed


class _Run(BodyScope):
    """A run of the body. Every tracked tensor that it uses, argument or not, is an input."""

    def __init__(self, name: str, recorders: Sequence[Recorder]) -> None:
        super().__init__(name, recorders)
        self.inputs: dict[int, Tensor] = {}
        # A digest of the Python numbers that the ops used. A closure over a loop variable sees
        # another one in the rerun, and can give the same results all the same, at zero say.
        self.numbers = 0
        self.largest = 0

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        numbers = [repr(value) for value in values if type(value) in PYTHON_SCALARS]
        if numbers and any(key is not None and self.tracks(key) for key in keys):
            self.numbers = hash((self.numbers, *numbers))
        self.largest = max(self.largest, op.working_size if op.several_outputs else out.size)
        super().record(outer, op, keys, values, params, out)

    def capture(self, tensor: Tensor) -> None:
        assert tensor._key is not None
        self.inputs[tensor._key.id] = tensor


class _FirstRun(_Run):
    """Hides the body's ops from the recorders, and notes what it reads from variables."""

    def __init__(self, name: str, recorders: Sequence[Recorder]) -> None:
        super().__init__(name, recorders)
        self.variable_reads: list[Any] = []

    def read_variable(self, variable: Variable, snapshot: Tensor) -> Tensor:
        for handler in self.outside:
            snapshot = handler.read_variable(variable, snapshot)
        self.variable_reads.append((variable, snapshot._value))
        return snapshot

    def assign_variable(self, variable: Variable, value: Any) -> bool:
        return any(handler.assign_variable(variable, value) for handler in self.outside)

    def check_use(self) -> None:
        if any(recorder.alone in self.hidden for recorder in current().active_recorders()):
            raise self.escape_error()

    def escape_error(self) -> StateError:
        return StateError(
            f"A tensor that {self.name} computed but did not return was used after it. Under "
            "recompute_grad only the results carry a derivative: return it as well, in a tuple, "
            "list, dict or dataclass."
        )

    def finish(self) -> None:
        # The tape will hold this object, which therefore must not hold the tape.
        self.hidden = [recorder.alone for recorder in self.outside]
        self.outside = ()
        self.confined = True


class _Rerun(_Run):
    """Gives the body the variable values of the first run, and drops its assignments."""

    def __init__(self, first: _FirstRun, recorder: Recorder) -> None:
        super().__init__(first.name, [recorder])
        self.first = first
        self.variable_reads: dict[Variable, deque[Any]] = {}
        for variable, value in first.variable_reads:
            self.variable_reads.setdefault(variable, deque()).append(value)

    def meet(self, value: Any, key: Key | None) -> bool:
        if key is not None and key.id in self.first.accounted_for:
            raise self.first.escape_error()
        return super().meet(value, key)

    def read_variable(self, variable: Variable, snapshot: Tensor) -> Tensor:
        values = self.variable_reads.get(variable)
        return wrap(values.popleft(), snapshot._key) if values else snapshot

    def assign_variable(self, variable: Variable, value: Any) -> bool:
        return True


class _Checkpoint:
    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self.function, self.arguments = function, arguments
        self.first = _FirstRun(name_of(function), current().active_recorders())
        self.input_keys: list[Key] = []
        self.results: list[Any] = []

    def _body(self) -> Any:
        # New containers each time, in case the function changes them.
        args, kwargs = nest.map_leaves(lambda leaf: leaf, self.arguments)
        # `identity` makes an input that is returned as it is count as used.
        return nest.map_leaves(shapes.identity, self.function(*args, **kwargs))

    def record(self) -> Any:
        recorders = self.first.outside
        results = self._record()
        if self.first.accounted_for:
            # Some tensor of the body lives on, and its guard must last as long as these do.
            for recorder in recorders:
                recorder.guards.append(self.first)
        return results

    def _record(self) -> Any:
        visible: list[Handler] = [h for h in current().handlers if not isinstance(h, Recorder)]
        outputs = EMPTY.extended(visible).run(self.first.run, self._body, (), {})
        self.first.finish()
        inputs = list(self.first.inputs.values())
        self.first.inputs.clear()
        self.input_keys = [tensor._key for tensor in inputs if tensor._key is not None]
        self.results = [leaf._value for leaf in _tensors(outputs)]
        op = CustomOp(self.first.name, self._backward, self._forward)
        op.replays, op.working_size = True, self.first.largest
        recorded = iter(op.record(list(map(wrap, self.results)), inputs))
        return nest.map_leaves(
            lambda leaf: next(recorded) if isinstance(leaf, Tensor) else leaf, outputs
        )

    def _rerun(self, recorder: Recorder) -> list[Tensor]:
        rerun = _Rerun(self.first, recorder)
        # The body is the user's function, not a rule, and may call .item() as it did before.
        token = DIFFERENTIATING_RULE.set(())
        recorder.enter()
        try:
            outputs = _tensors(rerun.run(self._body, (), {}))
        finally:
            recorder.exit()
            DIFFERENTIATING_RULE.reset(token)
        same_inputs = rerun.inputs.keys() == {key.id for key in self.input_keys}
        same_inputs &= rerun.numbers == self.first.numbers
        if not (same_inputs and same_results([tensor._value for tensor in outputs], self.results)):
            raise StateError(
                f"{self.first.name} did not repeat itself when recompute_grad ran it again, so "
                "its derivative would be that of another computation. Pass it, as arguments, the "
                "random numbers that it draws and whatever it uses that changes later."
            )
        return outputs

    def _backward(self, op: CustomOp, gradients: list[Any], saved: Saved) -> list[Tensor | None]:
        tape = FastTape()
        for key in self.input_keys:
            tape.watch(key)
        seeds = [
            (output._key, gradient)
            for output, gradient in zip(self._rerun(tape), gradients, strict=True)
            if output._key is not None and gradient is not None
        ]
        entries = tape.take_entries((), tape.watched_ids)
        return backward(entries, seeds, self.input_keys)

    def _forward(self, op: CustomOp, tangents: list[Any], saved: Saved) -> list[Tensor | None]:
        accumulator = FastAccumulator()
        for key, tangent in zip(self.input_keys, op.zeros_for_absent(tangents), strict=True):
            assert tangent is not None
            accumulator.watch(key, tangent)
        return [accumulator.tangent(output._key) for output in self._rerun(accumulator)]


def _tensors(outputs: Any) -> list[Tensor]:
    return [leaf for leaf in nest.leaves(outputs) if isinstance(leaf, Tensor)]
