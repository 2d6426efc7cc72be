"""Trading time for memory: running a function again instead of recording it."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any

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
from tapelib.core.placement import RUNTIME
from tapelib.core.signatures import Arguments, Result
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.core.wrappers import wraps
from tapelib.errors import StateError
from tapelib.ops import shapes


def recompute_grad(f: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function so that tapes keep only its inputs and outputs.

    Each backward pass runs the function again, with variables as they were the first time. It may
    use tracked tensors that are not arguments. It must give the same results each time, which is
    checked, and its arguments are read-only.

    >>> block = tl.recompute_grad(lambda x: np.sin(np.sin(x)))
    >>> tl.grad(block)(0.0)
    np.float64(1.0)
    """

    @wraps(f, recompute_grad, f)
    def recomputed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # A graph would merge the second run with the first.
        if not current().active_recorders() or current().tracer:
            return f(*args, **kwargs)
        return Checkpoint(f, nest.map_leaves(frozen, (args, kwargs))).record()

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
        # The rule of a write clears its part, and only on some devices is `x += y` such a write.
        clears = op.hands_down is not None and numbers == ["0"]
        if numbers and not clears and any(key is not None and self.tracks(key) for key in keys):
            # A sum, because the threads of data_parallel take their turns in any order.
            digest = hash((op.name, *numbers))
            self.numbers += digest
        # The lengths of a parallel tensor may read as None.
        size = op.working_size if op.several_outputs else math.prod(filter(None, out.shape))
        self.largest = max(self.largest, size)
        super().record(outer, op, keys, values, params, out)

    def capture(self, tensor: Tensor) -> None:
        assert tensor._key is not None
        self.inputs[tensor._key.id] = tensor

    def usage(self) -> tuple[set[int], int]:
        """The ids of the inputs so far, and the digest of the numbers."""
        return set(self.inputs), self.numbers


class FirstRun(_Run):
    """Hides the body's ops from the recorders, and notes what it reads from variables."""

    def __init__(self, name: str, recorders: Sequence[Recorder]) -> None:
        super().__init__(name, recorders)
        # Reads of variables are counted. For each variable: the reads that saw a new value, and it.
        self.reads = 0
        self.history: dict[Variable, tuple[list[int], list[Any]]] = {}

    def read_variable(self, variable: Variable, snapshot: Tensor) -> Tensor:
        for handler in self.outside:
            snapshot = handler.read_variable(variable, snapshot)
        times, values = self.history.setdefault(variable, ([], []))
        if not values or values[-1] is not snapshot._value:
            times.append(self.reads)
            values.append(snapshot._value)
        self.reads += 1
        return snapshot

    def assign_variable(self, variable: Variable, value: Any) -> bool:
        return any(handler.assign_variable(variable, value) for handler in self.outside)

    def check_use(self) -> None:
        if any(recorder.alone in self.hidden for recorder in current().active_recorders()):
            raise self.escape_error()

    def escape_error(self) -> StateError:
        return StateError(
            f"A tensor that {self.name} computed but did not return was used after it. Under "
            "recompute_grad, or in a scan with checkpoints, only the results carry a derivative: "
            "return it as well, in a tuple, list, dict or dataclass."
        )

    def finish(self) -> None:
        # The tape will hold this object, which therefore must not hold the tape.
        self.hidden = [recorder.alone for recorder in self.outside]
        self.outside = ()
        self.confined = True


class Replaying(Recorder):
    """Gives the body the variable values of the first run, and drops its assignments."""

    def __init__(self, first: FirstRun, *args: Any) -> None:
        super().__init__(*args)
        self.first = first
        self.reads = 0

    def read_variable(self, variable: Variable, snapshot: Tensor) -> Tensor:
        self.reads += 1
        if variable not in self.first.history:
            return snapshot
        times, values = self.first.history[variable]
        return wrap(values[max(bisect.bisect_left(times, self.reads) - 1, 0)], snapshot._key)

    def assign_variable(self, variable: Variable, value: Any) -> bool:
        return True

    def refuse_escaped(self, key: Key | None) -> None:
        if key is not None and key.id in self.first.accounted_for:
            raise self.first.escape_error()


class Rerun(Replaying, _Run):
    def __init__(self, first: FirstRun, recorder: Recorder) -> None:
        super().__init__(first, first.name, [recorder])

    def meet(self, value: Any, key: Key | None) -> bool:
        self.refuse_escaped(key)
        return super().meet(value, key)


class Checkpoint:
    def __init__(
        self, function: Callable[..., Any], arguments: Any, first_run: type[FirstRun] = FirstRun
    ) -> None:
        self.function = RUNTIME[0].on_present_device(function) if RUNTIME else function
        self.arguments = arguments
        self.first = first_run(name_of(function), current().active_recorders())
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
        rerun = Rerun(self.first, recorder)
        # The body is the user's function, not a rule, and may call .item() as it did before.
        token = DIFFERENTIATING_RULE.set(())
        recorder.enter()
        try:
            outputs = _tensors(rerun.run(self._body, (), {}))
        finally:
            recorder.exit()
            DIFFERENTIATING_RULE.reset(token)
        results = [tensor._value for tensor in outputs]
        if not (self._same_usage(rerun) and same_results(results, self.results)):
            raise self.unrepeatable()
        return outputs

    def _same_usage(self, rerun: Rerun) -> bool:
        return rerun.usage() == ({key.id for key in self.input_keys}, self.first.numbers)

    def unrepeatable(self) -> StateError:
        return StateError(
            f"{self.first.name} did not repeat itself when recompute_grad ran it again, so "
            "its derivative would be that of another computation. Pass it, as arguments, the "
            "random numbers that it draws and whatever it uses that changes later."
        )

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
