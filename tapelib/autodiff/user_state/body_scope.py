"""Finding out which tracked tensors a function uses without having been given them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.core.causes import surface_refusal
from tapelib.core.chain import Chain, Recorder, current
from tapelib.core.conversions import is_tracked
from tapelib.core.dispatch import unpack
from tapelib.core.keys import Key, Keys, lineage
from tapelib.core.op import Op, Params, Values
from tapelib.core.snapshots import snapshot
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.errors import CaptureError
from tapelib.ops.aliasing.views import read_only
from tapelib.plumbing import nest


class BodyScope(Recorder):
    """Follows the tracked values through a function's body, to notice those that come from outside.

    `recorders` are the ones that differentiate the call. By default a capture is an error.
    """

    def __init__(self, name: str, recorders: Sequence[Recorder]) -> None:
        super().__init__()
        self.name = name
        self.outside = recorders

    def run(self, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            return self.around(lambda: body(*args, **kwargs))
        except ValueError as error:
            surface_refusal(error)
            raise

    def tracks(self, key: Key) -> bool:
        return self.accounts_for(key) or any(
            other.tracks(known_as) for known_as in lineage(key) for other in self.outside
        )

    def accounts_for(self, key: Key | None) -> bool:
        """Whether the value is an argument, or was computed in the body."""
        return self.note_on(key) is not None

    def allow(self, key: Key | None) -> None:
        if key is not None and self.tracks(key):
            self.file(key, True)

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        if sum(map(self.meet, values, keys)):
            self.file_outputs(op, out)

    def meet(self, value: Any, key: Key | None) -> bool:
        """Note that the body uses this value, and return whether it is tracked."""
        if key is None or not self.tracks(key):
            return False
        if not self.accounts_for(key):
            self.capture(wrap(value, key))
        return True

    def capture(self, tensor: Tensor) -> None:
        raise self.capture_error(f" (shape {tensor.shape}, dtype {tensor.dtype})")

    def capture_error(self, detail: str = "") -> CaptureError:
        return CaptureError(
            f"{self.name} uses a tracked Tensor{detail} that is not among its arguments, so its "
            "rule cannot give that tensor a derivative. Pass it as a positional argument, or use "
            "tl.stop_gradient on it."
        )


class StandIn(BodyScope):
    """Takes the place of its `recorders`, in a chain that lacks them, around code for plain arrays.

    That code can then call a transform, and gets plain arrays from it.
    """

    observes = False

    def read_variable(self, variable: Variable, snapshot: Tensor) -> Tensor:
        for recorder in self.outside:
            snapshot = recorder.read_variable(variable, snapshot)
        return snapshot


def refuse_captured(tensor: Tensor) -> None:
    """For a tensor whose value is taken with no op, which a `StandIn` would not notice."""
    for handler in current().handlers:
        if isinstance(handler, StandIn):
            handler.meet(*unpack(tensor))


def refuse_tracked_keywords(name: str, kwargs: dict[str, Any], allow_variables: bool) -> None:
    for keyword, value in kwargs.items():
        for leaf in nest.leaves(value):
            exempt = allow_variables and isinstance(leaf, Variable) and leaf.trainable
            if isinstance(leaf, Tensor) and not exempt and is_tracked(leaf._read()._key):
                raise CaptureError(
                    f"{name} got a tracked Tensor as the keyword argument {keyword!r}, and "
                    "keywords are not differentiated. Pass it as a positional argument, or use "
                    "tl.stop_gradient on it."
                )


def frozen(leaf: Any) -> Any:
    """An argument as it is now, for a rule that runs later: neither side can change it."""
    if type(leaf) is Tensor:
        present = leaf._read()
        return read_only(wrap(present._value, present._key))
    if type(leaf) is np.ndarray and leaf.dtype != object:
        copy = snapshot(leaf).view()
        copy.flags.writeable = False
        return copy
    return leaf


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)
