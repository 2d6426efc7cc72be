"""Refusing to turn a tensor into a plain value when that would lose its derivative."""

from collections.abc import Sequence
from contextvars import ContextVar

from tapelib.core.chain import Recorder, check_confinement, current
from tapelib.core.keys import Key, lineage
from tapelib.errors import ConversionError, TapelibError
from tapelib.plumbing.contexts import context_variable

_WRITABLE = (
    "To write tensors into an array, create it with np.zeros(shape, like=t) or np.zeros_like(t), "
    "or `import tapelib.numpy as np`. There, np.array(a) also converts a float array that is still "
    "plain, such as a random draw or np.arange(n) * dx."
)
TO_ARRAY = (
    "to a plain ndarray",
    "For np.array([t, u]), np.asarray(t) or a list of tensors, write np.stack([t, u]) or use "
    "tapelib.numpy; for a.dot(t), a @ t; for np.float64(t), t.astype(np.float64); for a sparse "
    "matrix, A.toarray() @ t; for a DataFrame, frame.to_numpy() @ t; for a DataArray, pass its "
    f".data. {_WRITABLE} A function that converts its argument itself needs a "
    "rule: use that of tapelib.scipy if it has one, or give one with tl.primitive. To drop the "
    "derivative on purpose, call t.numpy().",
)
TO_NUMBER = (
    "to a Python number",
    "This happens in float(t), math.sin(t), '%f' % t and a[i] = t. Write np.sin(t), and log "
    f"t.item(). {_WRITABLE} To drop the derivative on purpose, call t.numpy().",
)
INTO_ARRAY = (
    "into a plain ndarray",
    "This happens in a += t, out=a, np.add.at(a, i, t) and np.copyto(a, t). You can write "
    f"a = a + t. {_WRITABLE}",
)
INTO_INTEGERS = (
    "into an integer or boolean array",
    "Create the array with a float dtype. To round on purpose, write t.astype(int).",
)
TO_EXPORT = (
    "for export through pickle or DLPack",
    "To drop the derivative on purpose, export t.numpy().",
)
TO_NEW_VARIABLE = (
    "to a new Variable",
    "Use w.copy() for a Tensor that carries the derivative, or tl.Variable(w) to drop it.",
)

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


def refuse_if_tracked(key: Key | None, conversion: tuple[str, str]) -> None:
    if key is not None and is_tracked(key):
        target, advice = conversion
        raise ConversionError(
            f"Cannot convert a tracked Tensor (shape {key.shape}, dtype {key.dtype}) {target}: "
            f"its derivative would be lost. {advice}"
        )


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


def surface_refusal(error: BaseException | None) -> None:
    """Raise the refusal that NumPy hid, if `error` hides one.

    For `a[i] = t`, NumPy replaces ours with "setting an array element with a sequence".
    """
    if type(error) is ValueError and isinstance(error.__cause__, ConversionError):
        raise error.__cause__.with_traceback(error.__traceback__) from None
