"""Telling an imaginary part that is always zero from one that is only passing through zero.

`real_if_close` and `poly` choose a real dtype by the value. For `exp(1j * x)` at 0 that would drop
a derivative, and for `vdot(z, z)` it drops nothing. The values look alike, so ask the recorders.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tapelib.autodiff.accumulator import Accumulator
from tapelib.autodiff.reverse.backward import backward
from tapelib.autodiff.tape import Entry, Tape, first_id, tracked_inputs
from tapelib.core.chain import Chain, Recorder, current
from tapelib.core.keys import Key
from tapelib.core.op import Array
from tapelib.core.opaque import contents
from tapelib.core.overrides import OPERATIONS
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.arrays import shapes
from tapelib.ops.elementwise import arithmetic
from tapelib.plumbing.contexts import context_variable, run_with

Derivative = Callable[[Tensor], Tensor | None]


# Set while one node of a graph is differentiated by itself. Its operands then pass for
# independent, so every imaginary part would seem to move.
_IN_ISOLATION = context_variable("tapelib.in_isolation", False)


def in_isolation(function: Callable[..., Any], *args: Any) -> Any:
    return run_with(_IN_ISOLATION, True, function, *args)


def is_real(z: Array, looks_real: Callable[[], Any]) -> bool:
    """Whether to drop the imaginary part of `z`, given NumPy's test of the values."""
    if current().tracer:
        # That test hands the whole call to a node, which cannot see where `z` came from.
        return _stays_real(z) and bool(looks_real())
    return bool(looks_real()) and _stays_real(z)


def _stays_real(z: Array) -> bool:
    """Whether the imaginary part has no derivative, of any order that is being taken."""
    if not isinstance(z, Tensor) or _IN_ISOLATION.get() or not current().active_recorders():
        return True
    return not _moves(arithmetic.imag(z), arithmetic.real(z), max(1.0, _largest(z)))


def stays_zero(zeros: Array) -> bool:
    """The same question for a coefficient that NumPy would drop.

    It is asked in isolation too: a zero that is kept changes no value, and a shape that it changes
    is noticed.
    """
    if not isinstance(zeros, Tensor) or not current().active_recorders():
        return True
    # Magnified, since the test takes a slope near 1e-12 for rounding.
    parts: Array = np.float64(1e100) * np.stack([zeros.real, zeros.imag])
    return not _moves(parts, None, 1.0)


def _moves(imaginary: Tensor, real: Tensor | None, scale: float) -> bool:
    return any(
        all(outer.run(_shows_motion, way, imaginary, real, scale) for way in _ways(recorder))
        for recorder, outer in _recorders()
        if isinstance(recorder, (Tape, Accumulator))
    )


def _recorders() -> Iterator[tuple[Recorder, Chain]]:
    chain: Chain | None = current()
    while chain is not None:
        yield from (pair for pair in chain.recorders if pair[0].recording or chain.forced)
        chain = chain.beyond


def _ways(recorder: Tape | Accumulator) -> list[Derivative]:
    """How to differentiate. If one of these finds no motion, there is none."""
    if isinstance(recorder, Accumulator):
        return [lambda x: recorder.tangent(x._key)]
    # Most parts vanish whatever the real numbers are that went into the complex ones. Stopping at
    # those spares each step of a loop the walk through all the steps before it.
    return [partial(_random_gradient, recorder, through) for through in ("c", "fc")]


def _shows_motion(way: Derivative, imaginary: Tensor, real: Tensor | None, scale: float) -> bool:
    if (slope := way(imaginary)) is None:
        return False
    reference = None if real is None else way(real)
    # Rounding leaves a slope in proportion to that of the real part, or at rest to the values.
    eps = float(np.finfo(imaginary.dtype).eps)
    noise = max(eps**0.5 * _largest(reference), eps**0.75 * scale)
    return _largest(slope) > noise or _moves(slope, reference, scale)


def _largest(x: Tensor | None) -> float:
    return 0.0 if x is None else float(np.max(np.abs(contents(x._read()._value)), initial=0))


def _random_gradient(tape: Tape, through: str, x: Tensor) -> Tensor | None:
    """That of a random mix of `x`, in a row. The walk stops at dtypes of kinds not in `through`."""
    if x._key is None or not tape.tracks(x._key):
        return None
    entries: dict[int, Entry] = {}
    sources: dict[int, Key] = {}
    pending = [x._key]
    while pending:
        key = pending.pop()
        entry = tape.entry_of(key)
        if entry is None or (key is not x._key and key.dtype.kind not in through):
            sources[key.id] = key
        elif first_id(entry) not in entries:
            entries[first_id(entry)] = entry
            pending += tracked_inputs(entry).values()
    mix = wrap(np.random.default_rng(0).uniform(1, 2, x.shape).astype(x.dtype))
    in_order = [entries[op_id] for op_id in sorted(entries)]
    with np.errstate(all="ignore"):
        shares = backward(in_order, [(x._key, mix)], [*sources.values()])
    rows: list[Array] = [share.ravel() for share in shares if share is not None]
    return shapes.concatenate(rows, 0) if rows else None


OPERATIONS.is_real, OPERATIONS.stays_zero = is_real, stays_zero
