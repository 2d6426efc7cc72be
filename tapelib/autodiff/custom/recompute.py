"""Trading time for memory: running a function again instead of recording it."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

import numpy as np

from tapelib.autodiff.accumulator import Accumulator
from tapelib.autodiff.batching.batcher import Batched
from tapelib.autodiff.custom.custom_op import CustomOp, Found
from tapelib.autodiff.custom.fingerprints import Fingerprinting, large_ones, numbered
from tapelib.autodiff.forward.fast_accumulator import FastAccumulator
from tapelib.autodiff.limits.enclosure import ENCLOSURE, Enclosure, Hidden
from tapelib.autodiff.reverse.backward import backward
from tapelib.autodiff.reverse.fast_tape import FastTape
from tapelib.autodiff.user_state.body_scope import BodyScope, frozen, name_of
from tapelib.autodiff.user_state.past import Past, Unrepeated
from tapelib.autodiff.user_state.repeatability import same_results
from tapelib.core.chain import EMPTY, Chain, Handler, Recorder, current
from tapelib.core.conversions import DIFFERENTIATING_RULE
from tapelib.core.devices import devices
from tapelib.core.keys import Key, Keys, lasting
from tapelib.core.op import Array, Op, Params, Saved, Values
from tapelib.core.operands import is_numeric
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.errors import StateError
from tapelib.following.entry import run_followed
from tapelib.ops.arrays import shapes
from tapelib.plumbing import nest
from tapelib.plumbing.contexts import run_with
from tapelib.plumbing.signatures import Arguments, Result
from tapelib.plumbing.wrappers import wraps


def recompute_grad(f: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function so that tapes keep only its inputs and outputs.

    Each backward pass runs the function again. It finds variables, generators and what it closes
    over as they were the first time, and its changes to them are then undone. If it still does not
    repeat the same computation, that raises. It may use tracked tensors that are not arguments.
    Its arguments are read-only.

    >>> block = tl.recompute_grad(lambda x: np.sin(np.sin(x)))
    >>> tl.grad(block)(0.0)
    np.float64(1.0)
    """

    @wraps(f, recompute_grad, f)
    def recomputed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # A graph would merge the second run with the first.
        if not current().active_recorders() or current().tracer:
            return run_followed(f, *args, **kwargs)
        arguments = nest.map_leaves(frozen, (args, kwargs))
        if not wants_checkpoints():
            return nest.map_leaves(shapes.identity, run_followed(f, *arguments[0], **arguments[1]))
        return Checkpoint(f, arguments).record()

    return recomputed


def wants_checkpoints() -> bool:
    """An accumulator keeps nothing, unless its run is to be compared with one on a tape."""
    return any(
        not isinstance(recorder, Accumulator)
        or (isinstance(recorder, Fingerprinting) and recorder.mirrors_tape)
        for recorder in current().active_recorders()
    )


class FirstRun(Fingerprinting, BodyScope):
    """Hides the body's ops from the recorders, and notes what it reads from variables.

    Every tracked tensor that the body uses, argument or not, is an input.
    """

    def __init__(self, name: str, recorders: Sequence[Recorder]) -> None:
        super().__init__(name, recorders)
        self.inputs: dict[int, Tensor] = {}
        # The fingerprints of the inputs.
        self.labels: dict[ref[Key], int] = {}
        self.largest = 0
        # False once a rule that clips, say, has met values that the examples of a batch share.
        self.is_linear = True
        # Reads of variables are counted. For each variable: the reads that saw a new value, and it.
        self.reads = 0
        self.history: dict[Variable, tuple[list[int], list[Any]]] = {}

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        # The lengths of a parallel tensor may read as None.
        size = op.working_size if op.several_outputs else math.prod(filter(None, out.shape))
        self.largest = max(self.largest, size)
        if op.custom and self.is_linear and outer.interceptor and Batched not in map(type, values):
            results = tuple(y._value for y in out) if op.several_outputs else (out._value,)
            self.is_linear = op.has_linear_rule(values, params, results)
        super().record(outer, op, keys, values, params, out)

    def capture(self, tensor: Tensor) -> None:
        assert tensor._key is not None
        key = lasting(tensor._key)
        self.inputs[key.id] = tensor
        self.set_print(key, self.labels.setdefault(ref(key), len(self.labels)))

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

    def check_use(self) -> bool:
        if any(recorder.alone in self.hidden for recorder in current().active_recorders()):
            raise self.escape_error()
        return False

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

    repeats = True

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
        if self.first.accounts_for(key):
            raise self.first.escape_error()


class Rerun(Replaying, Fingerprinting, BodyScope):
    """Follows all the inputs of the first run, whichever of them are differentiated by now."""

    def __init__(self, first: FirstRun) -> None:
        super().__init__(first, first.name, ())
        self.lasting = first.lasting
        self.prints.update(first.labels)

    def accounts_for(self, key: Key | None) -> bool:
        return key is not None and (ref(key) in self.first.labels or super().accounts_for(key))

    def meet(self, value: Any, key: Key | None) -> bool:
        self.refuse_escaped(key)
        return super().meet(value, key)


class Checkpoint:
    def __init__(
        self, function: Callable[..., Any], arguments: Any, first_run: type[FirstRun] = FirstRun
    ) -> None:
        self.function = devices().on_present_device(function)
        self.arguments = arguments
        self.first = first_run(name_of(function), current().active_recorders())
        leaves = nest.leaves(arguments)
        arrays = [x._value if type(x) is Tensor else x for x in leaves if _is_frozen(x)]
        self.past = Past.for_rerun(function, *[x for x in leaves if not _is_frozen(x)])
        self.constants = large_ones([*arrays, *self.past.tensor_values()])
        self.first.lasting = numbered(self.constants)
        self.input_keys: list[Key] = []
        self.results: list[Any] = []

    def _body(self, scope: FirstRun | Rerun) -> Any:
        # New containers each time, in case the function changes them.
        args, kwargs = nest.map_leaves(lambda leaf: leaf, self.arguments)
        # `identity` makes an input that is returned as it is count as used.
        outputs = nest.map_leaves(shapes.identity, run_followed(self.function, *args, **kwargs))
        scope.add_results(nest.leaves(outputs))
        return outputs

    def record(self) -> Any:
        recorders = self.first.outside
        results = self._record()
        if self.first.notes:
            # Some tensor of the body lives on, and its guard must last as long as these do.
            for recorder in recorders:
                recorder.guards.append(self.first)
        return results

    def _record(self) -> Any:
        visible: list[Handler] = [h for h in current().handlers if not isinstance(h, Recorder)]
        outputs = EMPTY.extended(visible).run(self.first.run, self._body, (self.first,), {})
        self.first.finish()
        inputs = list(self.first.inputs.values())
        self.first.inputs.clear()
        self.input_keys = [tensor._key for tensor in inputs if tensor._key is not None]
        self.results = [leaf._value for leaf in _tensors(outputs)]
        op = _Repeat(
            self.first.name,
            lambda op, gradients, saved: self._repeated(self._backward, gradients),
            lambda op, tangents, saved: self._repeated(self._forward, tangents),
        )
        op.working_size, op.is_linear = self.first.largest, self.first.is_linear
        op.unfold = lambda tape, _: self._repeated(lambda past, _: [*self._rerun(tape)], [])
        tracked = {id(tensor._value) for tensor in inputs}
        op.details = (self.first.total, *[x for x in self.constants if id(x) not in tracked])
        recorded = iter(op.record(list(map(wrap, self.results)), inputs))
        return nest.map_leaves(
            lambda leaf: next(recorded) if isinstance(leaf, Tensor) else leaf, outputs
        )

    def _repeated(self, rule: Callable[[Past, list[Any]], Found], given: list[Any]) -> Found:
        """`rule`, which runs the body, with the user's state as the first run found it."""
        # The body is the user's function, not a rule, and may call .item() as it did before.
        return run_with(DIFFERENTIATING_RULE, (), self.past.repeat, lambda past: rule(past, given))

    def _rerun(self, recorder: Recorder) -> list[Tensor]:
        rerun = Rerun(self.first)
        # A transform in the body has to do what it did the first time.
        returned = run_with(ENCLOSURE, None, recorder.around, rerun.run, self._body, (rerun,), {})
        outputs = _tensors(returned)
        results = [tensor._value for tensor in outputs]
        if rerun.differs_from(self.first.total) or not same_results(results, self.results):
            raise self.unrepeatable()
        return outputs

    def unrepeatable(self) -> Unrepeated:
        return Unrepeated(
            f"{self.first.name} did not repeat itself when recompute_grad ran it again, so "
            "its derivative would be that of another computation. It may take from an iterator, "
            "make a generator with no seed, or read a large array that has changed. Pass such "
            "values as arguments."
        )

    def _backward(self, past: Past, gradients: list[Any]) -> Found:
        tape = FastTape()
        tape.watch(*self.input_keys)
        seeds = [
            (output._key, gradient)
            for output, gradient in zip(self._rerun(tape), gradients, strict=True)
            if output._key is not None and gradient is not None
        ]
        return backward(tape.take_entries(), seeds, self.input_keys)

    def _forward(self, past: Past, tangents: list[Any]) -> Found:
        accumulator = FastAccumulator()
        for key, tangent in zip(self.input_keys, tangents, strict=True):
            if tangent is not None:
                Enclosure().run(accumulator.watch, key, tangent)
        return [accumulator.tangent_at_end(output._key) for output in self._rerun(accumulator)]


class _Repeat(CustomOp):
    """Its rules only run the user's function again, so what that leaves unconnected stays so."""

    selective = replays = is_steep = True
    singularity = Hidden
    is_linear = True

    def has_linear_rule(self, values: Values, params: Params, results: Values) -> bool:
        return self.is_linear

    def common(self, cotangents: Sequence[Array], saved: Saved, steps: Any = ()) -> list[Array]:
        return super().common(cotangents, saved)

    def operands_behind(self, outputs: Sequence[bool]) -> Sequence[bool]:
        return [True] * len(self.inputs)


def _is_frozen(leaf: Any) -> bool:
    return type(leaf) in (Tensor, np.ndarray) and is_numeric(leaf)


def _tensors(outputs: Any) -> list[Tensor]:
    return [leaf for leaf in nest.leaves(outputs) if isinstance(leaf, Tensor)]
