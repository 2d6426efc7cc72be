"""Doing other things with a tape's entries than walking them as they are."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.accumulator import Accumulator
from tapelib.autodiff.arguments import filled_like
from tapelib.autodiff.tape import (
    Entry,
    Tape,
    copy_entry,
    listed,
    output_ids,
    tracked_in,
    tracked_inputs,
)
from tapelib.autodiff.walk import Walk, keyed, siblings
from tapelib.core.chain import EMPTY, Chain
from tapelib.core.keys import Key
from tapelib.core.op import Array, Op, Pull, Saved
from tapelib.core.operands import as_tensor, is_inexact
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.arrays.fitting import fit_tangent, fitted
from tapelib.ops.declaring.rules import Elementwise, Linear
from tapelib.ops.elementwise.singularities import Arrays, may_hold, unknown_slope

Gradients = list[Tensor | None]
Seeds = Sequence[tuple[Key, Tensor]]


def without_recorders(chain: Chain) -> Chain:
    return EMPTY.extended(chain.interceptors())


def with_unknown_slopes(derivative: Array, flags: Array, sources: Iterable[Any]) -> Array:
    """A derivative that is unknown at these entries, so that its own derivatives are too.

    The `sources` that those are taken by are keys or tensors, or None.
    """
    if not may_hold(flags):
        return derivative
    arrays = [wrap(np.zeros(x.shape, x.dtype)[()], x) if isinstance(x, Key) else x for x in sources]
    # Once before the sum and once after it, so that in neither mode can terms cancel.
    total = sum(np.sum(unknown_slope(x)).real for x in arrays if x is not None)
    return derivative + unknown_slope(total, flags).astype(derivative.dtype)


def rate_of(probe: Accumulator, array: Array) -> Tensor:
    """The tangent that `probe` has for an array, or else zeros."""
    rate = probe.tangent(array._key) if isinstance(array, Tensor) else None
    return wrap(np.zeros(array.shape, array.dtype)[()]) if rate is None else rate


def changing(
    entry: Entry,
    cotangents: Callable[[Arrays], Arrays] = lambda gs: gs,
    saved: Callable[[Saved], Saved] = lambda saved: saved,
) -> Entry:
    """The entry, with changes to what its rules are given."""
    op = entry[0]

    def common(g: Any, arrays: Saved, *more: Any) -> tuple[Any, Saved]:
        gs, arrays = cotangents(listed(op, g)), saved(arrays)
        g = tuple(gs) if op.several_outputs else gs[0]
        return g if op.common is None else op.common(g, arrays, *more), arrays

    def rule(position: int, pull: Pull | None) -> Pull:
        return lambda given, _, like: given[0] if pull is None else pull(given[0], given[1], like)

    return with_rules(entry, common, rule)


def with_rules(
    entry: Entry,
    common: Callable[..., Any] | None,
    rule: Callable[[int, Any], Pull | None] = lambda position, pull: pull,
) -> Entry:
    """The entry with another `common`, and with `rule(position, pull)` for each of its pulls."""
    original, steps, *rest = entry
    op = Op(original.name, original.kernel, original.param_count)
    op.several_outputs, op.selective = original.several_outputs, original.selective
    op.common = common
    return (op, tuple((position, rule(position, pull)) for position, pull in steps), *rest)  # type: ignore[return-value]


def linearised(
    linear: Callable[[list[Tensor]], Arrays], likes: Sequence[Any]
) -> tuple[Arrays, Callable[[Arrays], list[Tensor | None]]]:
    """Arrays like the results of a linear function of arrays like these, and its transpose."""
    tape, dummies = Tape(), list(map(_ones, likes))
    keys = list(map(ensure_key, dummies))
    tape.watch(*keys)
    results = tape.around(linear, dummies)
    entries = tape.entries()

    def transpose(gs: Arrays) -> list[Tensor | None]:
        seeds = [
            (y._key, as_tensor(fit_tangent(g, y._key)))
            for y, g in zip(results, gs, strict=True)
            if isinstance(y, Tensor) and y._key is not None and g is not None
        ]
        return Walk(keys, True, observed=True).gradients(entries, seeds)

    return results, transpose


def _ones(like: Any) -> Tensor:
    """On the array's device: an ordinary dummy would get the sum over a parallel one."""
    return wrap(filled_like(like if isinstance(like, Key) else as_tensor(like), 1)._value)


class Recorded:
    """An entry with its arrays as tensors, under the keys by which recorders know them."""

    def __init__(self, entry: Entry, known: dict[int, Key]) -> None:
        self.entry = entry
        self.op, _, self.keys, saved = entry[:4]
        self.tracked = tracked_in(entry)
        outs = [known.get(tensor_id) for tensor_id in output_ids(entry)]
        self.outs: list[Any] = siblings(outs) if self.op.several_outputs else outs
        self.saved: Saved = keyed(self.op, self.keys, saved, self.outs)
        self.tracked_keys = list(tracked_inputs(entry).values())

    def inputs(self, find: Callable[[Key], Array | None]) -> list[Array | None]:
        pairs = zip(self.keys, self.tracked, strict=True)
        return [find(key) if key is not None and flag else None for key, flag in pairs]

    def unfolded(self) -> list[Entry]:
        """The entries of the ops that this one stands for, or else its own."""
        if self.op.unfold is None:
            return [self.entry]
        tape = Tape()
        tape.watch(*self.tracked_keys)
        results = self.op.unfold(tape, self.saved[1 + self.op.param_count :])
        entries = tape.entries()
        for result, out in zip(results, self.outs, strict=True):
            if isinstance(result, Tensor) and result._key is not None and tape.tracks(result._key):
                entries.append(copy_entry(result._key, out))
        return entries

    def push(self, tangents: Arrays) -> Arrays:
        """The op's forward rule, from no more than the tape has kept for its reverse rule."""
        op = self.op
        if all(tangent is None for tangent in tangents):
            return [None] * len(self.outs)
        if op.hands_down is not None:
            value, whole = tangents
            whole = np.zeros(self.outs[0].shape, self.outs[0].dtype) if whole is None else whole
            tangents = [0 if value is None else value, whole]
        has_all = isinstance(op, Linear) and not any(t is None for t in tangents)
        if not (has_all or isinstance(op, Elementwise) or (op.singularity and not op.selective)):
            return self._transposed_pull(tangents)
        results = op.jvp(tangents, self.saved, self.outs if op.several_outputs else self.outs[0])
        return fitted(listed(op, results), self.outs)

    def _transposed_pull(self, tangents: Arrays) -> Arrays:
        # New keys keep the two inputs of x * x apart. What the rule reads has the old ones.
        moving = [
            Key(key.shape, key.dtype) if key is not None and t is not None else None
            for key, t in zip(self.keys, tangents, strict=True)
        ]
        outs = list(filter(is_inexact, self.outs))

        def pull(gs: list[Tensor]) -> Arrays:
            walk = _WithSaved(moving, self.saved)
            steps = tuple(step for step in self.entry[1] if moving[step[0]] is not None)
            entry = (self.op, steps, moving, *self.entry[3:])
            return walk.gradients([entry], zip(outs, gs, strict=True))

        found = iter(linearised(pull, outs)[1](tangents))
        return [next(found) if is_inexact(out) else None for out in self.outs]


class _WithSaved(Walk):
    def __init__(self, sources: Sequence[Key | None], saved: Saved) -> None:
        super().__init__(sources, True, observed=True)
        self.saved = saved

    def _as_tensors(self, *args: Any) -> Saved:
        return self.saved


def added(first: Arrays, second: Arrays) -> list[Array | None]:
    pairs = zip(first, second, strict=True)
    return [b if a is None else a if b is None else a + b for a, b in pairs]


def steps_of(entries: list[Entry], seeds: Seeds) -> list[Recorded]:
    """Those of the entries on which a target depends."""
    known, steps = {key.id: key for key, _ in seeds}, []
    for entry in reversed(entries):
        if not known.keys().isdisjoint(output_ids(entry)):
            steps.append(Recorded(entry, known))
            known.update((key.id, key) for key in tracked_inputs(entry).values())
    return steps[::-1]
