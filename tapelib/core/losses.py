"""Plain values that were made from a tracked number, and may or may not reach a result.

`float(loss.item())` is harmless in a log and wrong in a formula, and nobody can follow a plain
float. But a result that existed before the float did cannot depend on it. So the recorders take a
note, and raise only when they are asked about a result that is younger.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from tapelib.core.chain import Recorder, current
from tapelib.core.conversions import refuse_inside_rule
from tapelib.core.keys import Key, lineage, new_id
from tapelib.core.tensor import Tensor
from tapelib.errors import ConversionError
from tapelib.plumbing.frames import Line, user_line


@dataclass
class Loss:
    # Comparable with the ids of keys.
    time: int
    how: str
    line: Line
    # True once the function in which it happened has returned, and nothing that it could reach.
    harmless: bool = False

    def error(self) -> ConversionError:
        return ConversionError(
            f"A number from .item() or .tolist() of a tracked Tensor went into {self.how}, which "
            "drops its derivative, and the result may depend on it. Compute with NumPy's "
            "functions and operators on the Tensor; if the number is only logged, take it with "
            f"t.numpy().item().\n  {self.line}"
        )


def note_loss(tensor: Tensor, how: str) -> None:
    """Tell those who track `tensor` that a plain value was made from it."""
    refuse_inside_rule(tensor._key)
    loss = Loss(new_id(), how, user_line())
    # What a body with a rule of its own does is no matter to the recorders around it.
    bodies = [r.entry_number for r in current().active_recorders() if r.has_own_rule]
    for key in lineage(tensor._key):
        for recorder in [watcher() for watcher in key.watchers]:
            if recorder is None or not (recorder.recording and recorder.tracks(key)):
                continue
            recorder.note_cut(key, ".item() or .tolist(), made into a plain value")
            only_looks = recorder.thread is not None and recorder.is_away()
            if only_looks or (bodies and recorder.entry_number <= bodies[-1]):
                continue
            if not recorder.confined:
                # It serves no transform and no `with` block, so nobody would read its note.
                raise loss.error()
            if recorder.loss is None or recorder.loss.harmless:
                recorder.loss = loss


def refuse_if_lost(recorder: Recorder, results: Iterable[Key | None]) -> None:
    """Raise unless each of these results is older than the recorder's first loss."""
    loss = recorder.loss
    if loss is not None and not loss.harmless and any(not k or k.id > loss.time for k in results):
        raise loss.error()
