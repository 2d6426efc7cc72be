"""Calling a function several times for the parts of one Jacobian."""

from collections.abc import Callable
from typing import Any, TypeVar

from tapelib.autodiff.custom import fingerprints
from tapelib.autodiff.custom.fingerprints import Fingerprinting, FingerprintingTape
from tapelib.autodiff.tape import Tape
from tapelib.autodiff.user_state.past import Past, Unrepeated
from tapelib.autodiff.user_state.repeatability import same_results
from tapelib.core.tensor import Tensor
from tapelib.plumbing.nest import Nest
from tapelib.transforms.calling import Inputs, Selection, like, outputs_from

Kind = TypeVar("Kind", bound=Fingerprinting)


class Calls:
    """Only the first call has effects. The others find the state that it found, and are checked.

    `returned` is what the first one returned, and `outputs` are the leaves of that.
    """

    def __init__(self, f: Selection, inputs: Inputs) -> None:
        self.f, self.inputs = f, inputs
        others = [argument for argument in f.args if argument is not f.primals]
        self._past = Past.for_rerun(f.f, *others, *f.kwargs.values())
        self._lasting = fingerprints.numbered(fingerprints.large_ones(self._past.tensor_values()))
        self._first: tuple[int | None, bool, bool] | None = None
        self.returned: Nest = None
        self.outputs: list[Tensor] = []

    def on_tape(self, tape: FingerprintingTape) -> Tape:
        """Make the first call."""
        tape.watch(*self.inputs.keys)
        return self.under(lambda: tape)[0]

    def under(self, new_recorder: Callable[[], Kind]) -> tuple[Kind, list[Tensor]]:
        """A recorder that has followed a call, and the outputs of that call."""
        if self._first is not None:
            return self._past.repeat(lambda past: self._again(new_recorder()))
        recorder = new_recorder()
        returned, self.outputs = self._call(recorder)
        # Later calls of the function may write to what this one returned.
        self.returned = like(returned, self.outputs)
        total = recorder.total if recorder.is_comparable else None
        self._first = total, isinstance(recorder, Tape), recorder.needs_each_op
        return recorder, self.outputs

    def _call(self, recorder: Fingerprinting) -> tuple[Any, list[Tensor]]:
        recorder.lasting = self._lasting
        for number, key in enumerate(self.inputs.keys):
            recorder.set_print(key, number)
        returned = self.inputs.call(self.f, recorder)
        outputs = outputs_from(returned)
        recorder.add_results(outputs)
        return returned, outputs

    def _again(self, recorder: Kind) -> tuple[Kind, list[Tensor]]:
        assert self._first is not None
        total, recorder.mirrors_tape, recorder.needs_each_op = self._first
        outputs = self._call(recorder)[1]
        values = [[y._value for y in found] for found in (outputs, self.outputs)]
        if recorder.differs_from(total) or not same_results(*values):
            raise Unrepeated(
                "The function did not repeat itself for the same input, so the columns of its "
                "Jacobian would belong to different functions. Use mode='reverse', which calls "
                "it once."
            )
        return recorder, outputs
