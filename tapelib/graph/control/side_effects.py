"""Refusing the side effects of a body that does not run once for each time it should."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from tapelib.core.opaque import is_array
from tapelib.core.storage import view_of
from tapelib.core.tensor import Tensor
from tapelib.errors import StateError
from tapelib.following.state.places import ArrayContents, GeneratorState
from tapelib.graph.composites.composite import calls_back
from tapelib.graph.tracing.named_state import NamedState
from tapelib.graph.tracing.tracer import Tracer

_ADVICE = "Pass the array as an operand or in the state, and return it."


@contextlib.contextmanager
def traced_once(body: Any, tracer: Tracer) -> Iterator[None]:
    """For the trace of a body. The tracer itself sees the writes to tensors."""
    named = NamedState(body)
    arrays = list(map(ArrayContents, named.arrays))
    draws = list(map(GeneratorState, _generators(named))) if tracer.looping else []
    yield
    if _undo_writes(arrays):
        raise StateError(
            "A body of cond, scan or while_loop wrote to a plain array that it closes over. It "
            f"is traced once, whether it would run many times or never. {_ADVICE}"
        )
    # A primitive is called in each step, and may draw what it likes.
    if not all(state.is_unchanged() for state in draws) and not calls_back(tracer.body(())):
        raise StateError(
            "The body of a scan or while_loop drew random numbers. It is traced once, so every "
            "step would get the same ones. Draw them beforehand, and pass them in xs or index them."
        )


def _undo_writes(arrays: list[ArrayContents]) -> bool:
    """Whether there were any."""
    changed = [array for array in arrays if not array.is_unchanged()]
    for array in changed:
        if array.owner.flags.writeable:
            array.put_back()
    return bool(changed)


def _generators(named: NamedState) -> list[Any]:
    """With the global ones, if it may call `np.random.normal`, `random.gauss` or `rvs`."""
    if named.names.isdisjoint(("random", "rvs")):
        return named.generators
    return [*named.generators, np.random.random.__self__, random.random.__self__]  # type: ignore[attr-defined]


@contextlib.contextmanager
def run_for_all_examples(*bodies: Any) -> Iterator[None]:
    """For bodies whose predicate is batched."""
    # Those that tapelib makes from graphs have no effects, and can be large to search.
    own = [f for f in bodies if not str(getattr(f, "__module__", "")).startswith("tapelib.")]
    named = NamedState(*own)
    arrays = list(map(ArrayContents, named.arrays))
    storages = [
        view_of(t).storage
        for t in named.tensors
        if type(t) is Tensor and is_array(t._value) and None not in t.shape
    ]
    writes = [storage.writes for storage in storages]
    yield
    if _undo_writes(arrays) or writes != [s.writes for s in storages]:
        raise StateError(
            "A body of cond or while_loop whose predicate vmap has batched wrote to an array that "
            "it closes over. It runs for all the examples, whether they take that path or not. "
            + _ADVICE
        )
