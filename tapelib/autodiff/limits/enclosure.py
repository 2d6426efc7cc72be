"""Passes that differentiate only a part of a function, such as a checkpoint or a loop's step.

What follows that part is hidden from them, so they cannot take a limit that depends on it.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from tapelib.core.chain import current
from tapelib.ops.elementwise.singularities import Pole
from tapelib.plumbing.contexts import context_variable, run_with

Result = TypeVar("Result")


class Enclosure(NamedTuple):
    # Whether a recorder that the pass cannot see is going to differentiate its results.
    is_differentiated: bool = False
    # True if the pass is a graph whose results will be looked at before that.
    is_inspected: bool = False
    # Whether a zero among the seeds may be a mere value, and not a part that is unused.
    zeros_may_count: Callable[[], bool] = lambda: True
    # Whether a tangent that enters may be lost.
    seeds_may_be_lost: bool = True
    # So many seeds, at the end, have no such zeros in any case.
    trusted_seeds: int = 0

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        return run_with(ENCLOSURE, self, function, *args)


ENCLOSURE: ContextVar[Enclosure | None] = context_variable("tapelib.enclosure", None)


def is_differentiated() -> bool:
    """Whether anybody may take a derivative of the derivative that is computed here."""
    enclosure = ENCLOSURE.get()
    return (enclosure is not None and enclosure.is_differentiated) or any(
        recorder.observes for recorder in current().active_recorders()
    )


class Hidden(Pole):
    """The singularity of an op that stands for a function, in which there may be singular steps."""

    is_passive = True

    def __init__(self, *saved: Any) -> None:
        pass

    def matters(self, tracked: Any, forward: bool) -> bool:
        return True
