"""Refusing to turn a tensor into a plain value when that would lose its derivative."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.causes import cause_and_remedy, is_writing_to_integers
from tapelib.core.chain import Recorder, check_confinement, current
from tapelib.core.keys import Key, lineage
from tapelib.errors import ConversionError, TapelibError
from tapelib.plumbing.contexts import context_variable
from tapelib.plumbing.frames import user_line


class Conversion(NamedTuple):
    target: str
    remedy: str
    # True if followed code seldom needs it, so that the stack has a better remedy as a rule.
    is_avoidable: bool = False


TO_ARRAY = Conversion("to a plain ndarray", "Wrap this step in tl.primitive.", True)
TO_NUMBER = Conversion("to a Python number", "To drop the derivative, take t.numpy().", True)
INTO_ARRAY = Conversion("into a plain ndarray", "Make that array a Tensor, with tl.constant.", True)
INTO_INTEGERS = Conversion("into an integer or boolean array", "Give that array a float dtype.")
TO_RECORDS = Conversion(
    "to a plain ndarray of text or records", "Keep the numbers in an array of their own."
)
TO_BYTES = Conversion("to raw bytes", "To drop it on purpose, use t.numpy().")
TO_EXPORT = Conversion("for pickle or DLPack", "To drop it on purpose, export t.numpy().")
TO_NEW_VARIABLE = Conversion("to a new Variable", "Use w.copy(), which is a Tensor and keeps it.")

# The recorders that were active when the user's rule that is now running was called.
DIFFERENTIATING_RULE: ContextVar[Sequence[Recorder]] = context_variable("tapelib.rule", ())


class NoSharing(TapelibError, BufferError):
    """DLPack prescribes a BufferError for an export that was forbidden to copy, and has to."""


def is_tracked(key: Key | None) -> bool:
    """Whether an op on this value, here and now, would be recorded."""
    if key is None:
        return False
    keys = list(lineage(key))
    check_confinement(keys)
    return any(recorder.tracks(k) for recorder in current().active_recorders() for k in keys)


def refuse_if_tracked(key: Key | None, conversion: Conversion) -> None:
    if key is not None and is_tracked(key):
        target, remedy, is_avoidable = INTO_INTEGERS if is_writing_to_integers() else conversion
        if is_avoidable:
            why = cause_and_remedy(remedy)
        else:
            why = f"its derivative would be lost. {remedy}\n  {user_line()}"
        tensor = f"a tracked Tensor (shape {key.shape}, dtype {key.dtype})"
        raise ConversionError(f"Cannot convert {tensor} {target}: {why}")


def why_hidden_is_needed(dtype: np.dtype[Any]) -> str:
    """The end of the refusal to convert a traced or batched value."""
    as_index = "To index with it, make the array a Tensor: tl.constant(a)[t]."
    return cause_and_remedy(as_index if dtype.kind in "biu" else TO_ARRAY.remedy)


def refuse_inside_rule(key: Key | None) -> None:
    if key is not None and any(recorder.tracks(key) for recorder in DIFFERENTIATING_RULE.get()):
        raise ConversionError(
            "A derivative rule called .numpy(), .item() or .tolist() on a tracked Tensor while "
            "the rule was itself being differentiated, for a higher derivative or to derive the "
            "other mode. The result would be wrong. Write the rule with NumPy functions on the "
            "tensors themselves, and wrap any opaque step in a tl.primitive of its own."
        )


def report_cut(key: Key | None, how: str, rule: str = "") -> None:
    """Tell those who track a value that its derivative is dropped here, to explain a None later."""
    while key is not None:
        for watcher in key.watchers:
            if (recorder := watcher()) is not None:
                recorder.note_cut(key, how, rule)
        key = key.behind
