"""Telling a structural zero from one that is merely the value at this point.

An untaken branch, a dropped entry or a constant zero stops a derivative whatever the inputs are, so
it wins over an infinite slope. The zero of `2 * s` at s = 0 does not. To find out which is which, a
*pattern* is sent along in place of the derivative, with NaN for "may be anything". Ops whose slopes
do not depend on the inputs apply their own rules to it, and zero wins there. The others let it by.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.limits.enclosure import Enclosure
from tapelib.autodiff.limits.entries import Seeds, without_recorders
from tapelib.autodiff.tape import (
    Entry,
    first_id,
    output_ids,
    output_likes,
    tracked_in,
    tracked_inputs,
)
from tapelib.autodiff.walk import Walk, unkeyed
from tapelib.core.chain import current
from tapelib.core.keys import Key
from tapelib.core.op import OUT, Array, Op, Saved
from tapelib.core.operands import is_inexact
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.declaring.rules import Elementwise, General, Linear
from tapelib.ops.elementwise.logic import where
from tapelib.ops.elementwise.singularities import Arrays, Kink, Pole, is_traced, may_hold


def has_fixed_slope(op: Op, position: int, tracked: Sequence[bool]) -> bool:
    """Whether the slope by this operand stays what it is while the tracked ones move a little."""
    if op.selects or isinstance(op, Linear):
        return True
    if not isinstance(op, (Elementwise, General)):
        return False
    reads, first = op.reads(position), 1 + op.param_count
    return OUT not in reads and not any(tracked[place - first] for place in reads if place >= first)


def without_zeros(op: Op, saved: Saved, tracked: Sequence[bool]) -> Saved:
    """`saved`, with some other number for each zero of a tracked array."""

    def changed(x: Any) -> Any:
        return x if x is None else where(x == 0, np.euler_gamma, x)

    out, first = saved[OUT], 1 + op.param_count
    out = tuple(map(changed, out)) if type(out) is tuple else changed(out)
    operands = [changed(x) if flag else x for x, flag in zip(saved[first:], tracked, strict=True)]
    return (out, *saved[1:first], *operands)


def pattern_of(flags: Array, like: Key) -> Array:
    return where(flags, like.dtype.type(np.nan), like.dtype.type(0))


def _all_nan(like: Key) -> Array:
    nan = like.dtype.type(np.nan)
    return np.ndarray(like.shape, like.dtype, nan, 0, (0,) * len(like.shape))[()]


class Liveness(Walk):
    """Which entries of a cotangent may be other than zero. It walks as far back as it is asked.

    Unless it is `thorough`, all that goes into a matrix product or the like counts as live. If the
    ids of the `rough` values are given, a slope that reads none of those counts as fixed.
    """

    def __init__(
        self,
        entries: list[Entry],
        seeds: Seeds,
        enclosure: Enclosure | None,
        thorough: bool,
        rough: set[int] | None,
    ) -> None:
        self.chain = without_recorders(current())
        placed = (hasattr(key, "place") for entry in entries for key in entry[2])
        super().__init__((), True, self.chain.observed() or any(placed))
        self.entries, self.seeds, self.thorough = entries, list(seeds), thorough
        self.enclosure, self.rough = enclosure, rough
        # The ids whose whole cotangent is live. They need no pattern, and no nodes in a graph.
        self.whole: set[int] = set()
        self._state = _state_of_a_step(entries) if enclosure and current().tracer else set()

    def of(self, entry: Entry) -> Arrays:
        """For each output: flags, True for all or None for none. Ask for newer entries first."""
        with np.errstate(all="ignore"):
            return self.chain.run(self._of, entry)

    def _of(self, entry: Entry) -> Arrays:
        if self.seeds:
            doubted = 0
            if self.enclosure is not None and self.enclosure.zeros_may_count():
                doubted = len(self.seeds) - self.enclosure.trusted_seeds
            for place, (key, seed) in enumerate(self.seeds):
                self._add_flags(np.True_ if place < doubted else wrap(seed._value) != 0, key)
            self.seeds = []
        while output_ids(self.entries[-1]) != output_ids(entry):
            self.step(self.entries.pop())
        return list(map(self._flags, output_ids(entry)))

    def _add_flags(self, flags: Array, key: Key) -> None:
        if may_hold(~flags):
            pattern = pattern_of(flags, key)
            self.add(pattern if self.observed else pattern._value, key)
        else:
            self.whole.add(key.id)

    def _flags(self, tensor_id: int) -> Array | None:
        if tensor_id in self.outers:
            self._add_outers(tensor_id)
        pattern = None if tensor_id in self.whole else self.cotangents.get(tensor_id)
        if pattern is not None and may_hold(~(flags := pattern != 0)):
            return flags
        return None if pattern is None and tensor_id not in self.whole else np.True_

    def add(self, share: Any, key: Key) -> None:
        if key.id not in self.whole:
            super().add(share, key)

    def step(self, entry: Entry) -> None:
        keys: Any
        op, steps, keys, saved, *outputs = entry
        ids, tracked = output_ids(entry), tracked_in(entry)
        if self.rough is not None and isinstance(op, Elementwise):
            tracked = [
                flag and key.id in self.rough for flag, key in zip(tracked, keys, strict=True)
            ]
        is_whole = self.whole.issuperset(ids)
        if self.whole.isdisjoint(ids) and not any(map(self._has_pattern, ids)):
            return
        if isinstance(op, Elementwise):
            # Only a constant factor can be zero, and a Python number is known not to be.
            steps = tuple(
                (position, pull if _may_stop(op, position, tracked, saved) else None)
                for position, pull in steps
            )
            if is_whole:
                self.whole.update(keys[position].id for position, pull in steps if pull is None)
        elif is_whole and op.hands_down is not None and keys[1] and keys[1].id in self._state:
            # A pattern of the whole array would cost more than the step that writes to a part.
            self.whole.update(keys[position].id for position, _ in steps)
        elif not (op.selects or isinstance(op, Linear)):
            if is_whole or not (self.thorough and isinstance(op, General)):
                self.whole.update(keys[position].id for position, _ in steps)
            else:
                saved = _values(without_zeros(op, unkeyed(op, saved), tracked))
        steps = tuple(step for step in steps if keys[step[0]].id not in self.whole)
        if not steps:
            self.cotangents.pop(ids[0], None)
            return
        for tensor_id, like in zip(ids, output_likes(entry), strict=True):
            if tensor_id in self.whole and is_inexact(like):
                self.owned.discard(tensor_id)
                pattern = _all_nan(like)
                self.cotangents[tensor_id] = wrap(pattern) if self.observed else pattern
        super().step((op, steps, keys, saved, *outputs))  # type: ignore[arg-type]

    def _has_pattern(self, tensor_id: int) -> bool:
        return tensor_id in self.cotangents or tensor_id in self.outers

    def _as_tensors(self, op: Op, keys: Any, saved: Saved, ids: tuple[int, ...]) -> Saved:
        return unkeyed(op, saved)


def _state_of_a_step(entries: list[Entry]) -> set[int]:
    """The ids of the arrays that it is given or gets from a loop, and of their later versions."""
    made, found = set[int](), set[int]()
    for entry in entries:
        op, inputs = entry[0], tracked_inputs(entry)
        found.update(key.id for key in inputs.values() if key.id not in made)
        made.update(output_ids(entry))
        if op.several_outputs or (op.hands_down in inputs and inputs[1].id in found):
            found.update(output_ids(entry))
    return found


def _values(saved: Any) -> Any:
    if type(saved) is tuple:
        return tuple(map(_values, saved))
    return saved._value if isinstance(saved, Tensor) else saved


def _may_stop(op: Op, position: int, tracked: Sequence[bool], saved: Saved) -> bool:
    if not has_fixed_slope(op, position, tracked):
        return False
    constants = [saved[place] for place in op.reads(position)]
    return op.selects or not constants or any(type(x) is not float or not x for x in constants)


def are_guarded(points: Mapping[int, Pole], entries: list[Entry], seeds: Seeds) -> bool:
    """Whether a `where` drops every singular entry, with only elementwise ops in between.

    That is the usual guard, and this test of raw arrays is much quicker than `Liveness`.
    """
    singular: dict[int, Array] = {}
    for entry in entries:
        op, inputs, saved = entry[0], tracked_inputs(entry), entry[3]
        met = [(p, singular[key.id]) for p, key in inputs.items() if key.id in singular]
        point = points.get(first_id(entry))
        if met and op.name == "select":
            condition = np.asarray(saved[1], bool)
            met = [(p, flags & (condition if p == 1 else ~condition)) for p, flags in met]
            met = [(p, flags) for p, flags in met if may_hold(flags)]
        elif (met or point) and not isinstance(op, Elementwise):
            return False
        if point:
            met.append((0, point.flags))
        if met:
            singular[entry[4]] = functools.reduce(np.logical_or, [flags for _, flags in met])
    return not any(key.id in singular for key, _ in seeds)


def additive_kinks(points: Mapping[int, Pole], entries: list[Entry], seeds: Seeds) -> set[int]:
    """The kinks with only linear ops before and after them, as in a lasso's `sum(abs(x))`.

    No other op can make such a one smooth, so its convention is all there is to it.
    """
    # The ids of the values that are not affine in the sources, or in which the result is not.
    curved, bent = set[int](), {key.id for key, seed in seeds if seed._key is not None}
    found = {first for first, point in points.items() if isinstance(point, Kink)}
    edges = []
    for entry in entries if found else ():
        op, inputs, tracked = entry[0], tracked_inputs(entry), tracked_in(entry)
        ids = [key.id for key in inputs.values()]
        is_linear = not op.selects or isinstance(op, Linear)
        is_linear = is_linear and all(has_fixed_slope(op, p, tracked) for p in inputs)
        if not curved.isdisjoint(ids):
            found.discard(first_id(entry))
        if not (is_linear and curved.isdisjoint(ids)):
            curved.update(output_ids(entry))
        edges.append((ids, output_ids(entry), is_linear))
    for ids, outputs, is_linear in reversed(edges):
        if not (is_linear and bent.isdisjoint(outputs)):
            bent.update(ids)
    return found - bent


def lost_through(
    op: Op, lost: Arrays, tracked: Sequence[bool], saved: Saved, likes: Sequence[Key], push: Any
) -> Arrays:
    """Forward: the entries of the outputs that the `lost` entries of the operands reach, if the op
    has a slope for them that may be zero by chance.
    """
    lost = [
        None if flags is None or has_fixed_slope(op, position, tracked) else flags
        for position, flags in enumerate(lost)
    ]
    given = [flags for flags in lost if flags is not None]
    if not given:
        return [None] * len(likes)
    if isinstance(op, Elementwise):
        return [functools.reduce(np.logical_or, given)]
    if any(map(is_traced, given)):
        return [functools.reduce(np.logical_or, map(np.any, given))] * len(likes)
    if not isinstance(op, General):
        return [None] * len(likes)
    operands = saved[1 + op.param_count :]
    patterns = [f if f is None else pattern_of(f, x) for f, x in zip(lost, operands, strict=True)]
    reached = push(patterns, without_zeros(op, saved, tracked))
    return [None if pattern is None else pattern != 0 for pattern in reached]
