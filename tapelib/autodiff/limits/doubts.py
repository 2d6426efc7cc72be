"""The backward pass of a tape that has met a singular point.

Most such points are harmless: a `where` guards them, or their operand is not moving either. So the
ordinary walk comes first, with NaN wherever it could be wrong, and only if one of those reaches a
result is the limit taken. A graph keeps the NaN, and `tl.function` then runs the Python function.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.limits.enclosure import ENCLOSURE, Enclosure, Hidden
from tapelib.autodiff.limits.entries import Seeds, changing, with_rules
from tapelib.autodiff.limits.structure import Liveness
from tapelib.autodiff.tape import Entry, first_id, listed, output_ids, tracked_in, tracked_inputs
from tapelib.autodiff.walk import unkeyed
from tapelib.core.chain import current
from tapelib.core.devices import IN_USE, placed_in
from tapelib.core.keys import Key
from tapelib.core.op import OUT, Array, Op, Pull, Saved
from tapelib.core.opaque import contents
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.batching import along_axis, broadcasting_rule
from tapelib.ops.declaring.zero_wins import has_nan
from tapelib.ops.elementwise.doubt import is_in_doubt
from tapelib.ops.elementwise.logic import where
from tapelib.ops.elementwise.singularities import Arrays, Pole, Removable, both, is_traced, may_hold

# By the id of an entry's first output.
Points = dict[int, Pole]


@np.errstate(all="ignore")
def points_in(entries: Sequence[Entry], is_differentiated: bool) -> Points:
    """The singular points that the ordinary rules may get wrong."""
    points: Points = {}
    are_raw = current().interceptor is None and not IN_USE
    for entry in entries:
        op = entry[0]
        if op.singularity is not None and (op.is_steep or is_differentiated):
            point = op.singularity(*(entry[3] if are_raw else unkeyed(op, entry[3])))
            if point is None or (point.is_passive and not isinstance(point, Hidden)):
                continue
            if point.matters(tracked_in(entry), False):
                points[first_id(entry)] = point
    return points


class Doubts:
    """The changes to a tape's entries that keep the ordinary walk from giving a wrong number."""

    def __init__(
        self,
        entries: list[Entry],
        seeds: Seeds,
        points: Points,
        is_differentiated: bool,
        thorough: bool = False,
    ) -> None:
        self.entries, self.seeds, self.points = entries, seeds, points
        self.is_differentiated, self.thorough = is_differentiated, thorough
        self.enclosure = ENCLOSURE.get()
        self.were_cast = False
        # The ids of the `Hidden` ops whose rules gave a doubt.
        self.within: set[int] = set()
        self._lives: dict[int, Array | None] = {}
        if is_differentiated:
            self._find_all_lives()

    @functools.cached_property
    def _after_points(self) -> set[int]:
        """The ids of the values that depend on a singular op's."""
        found: set[int] = set()
        for entry in self.entries:
            inputs = tracked_inputs(entry).values()
            if first_id(entry) in self.points or any(key.id in found for key in inputs):
                found.update(output_ids(entry))
        return found

    @functools.cached_property
    def _liveness(self) -> Liveness:
        is_alone = self.enclosure is None and not self.is_differentiated
        are_continuous = all(point.is_continuous for point in self.points.values())
        rough = self._after_points if is_alone and are_continuous else None
        return Liveness(list(self.entries), self.seeds, self.enclosure, self.thorough, rough)

    def _find_all_lives(self) -> None:
        """Those of the points, and of the arrays after them that some rule reads."""
        read = {tensor_id for entry in self.entries for _, tensor_id in _saved_ids(entry)}
        wanted = self.points.keys() | (read & self._after_points)
        for entry in reversed(self.entries):
            if not wanted.isdisjoint(output_ids(entry)):
                self.lives(entry)

    def lives(self, entry: Entry) -> Arrays:
        if first_id(entry) not in self._lives:
            self._lives.update(zip(output_ids(entry), self._liveness.of(entry), strict=True))
        return [self._lives[tensor_id] for tensor_id in output_ids(entry)]

    def reached(self) -> list[Array]:
        """The points at which a higher derivative may be wrong, though this one shows no doubt."""
        flags = [
            point.reached(self.lives(entry))
            for entry in (self.entries if self.is_differentiated else ())
            if isinstance(point := self.points.get(first_id(entry)), Removable)
        ]
        return list(filter(may_hold, flags))

    def cast_on(self, entry: Entry) -> Entry:
        """The entry, which gives NaN where it meets a point with a zero that is not structural."""
        point = self.points.get(first_id(entry))
        if isinstance(point, Hidden):
            changed = self._enclosing(entry)
        elif point is None or point.is_passive:
            changed = entry
        elif type(point) is Pole and len(entry[1]) > 1:
            changed = with_rules(entry, None, functools.partial(self._doubting_one, entry, point))
        elif point.is_steep:
            changed = changing(entry, functools.partial(self._doubted, entry, point))
        else:
            changed = with_rules(entry, None, functools.partial(self._doubting, entry))
        return self._without_dead_values(entry, changed) if self.is_differentiated else changed

    def _doubted(self, entry: Entry, point: Pole, gs: Arrays) -> Arrays:
        changed = point.doubted(gs, lambda: self.lives(entry))
        self.were_cast |= any(new is not old for new, old in zip(changed, gs, strict=True))
        return changed

    def _doubting_one(self, entry: Entry, point: Pole, position: int, pull: Any) -> Pull:
        """The numerator of a quotient, say, has no share in the pole."""
        if point.operand not in (position, None):
            return pull
        return lambda g, *more: pull(self._doubted(entry, point, [g])[0], *more)

    def _doubting(self, entry: Any, position: int, pull: Pull) -> Pull:
        def share(g: Array, saved: Saved, like: Key) -> Array:
            # Anew, from the tensors that the recorders outside know.
            point = entry[0].singularity(*saved)
            return point.doubted_share(pull(g, saved, like), position, self.lives(entry))

        return share

    def _enclosing(self, entry: Entry) -> Entry:
        """The op's rule walks a tape of its own, which has to know about this one."""
        op: Any = entry[0]

        def common(g: Any, *more: Any) -> Any:
            def zeros_may_count() -> bool:
                return any(map(_has_live_zero, listed(op, g), self.lives(entry)))

            is_inspected = self.enclosure is not None and self.enclosure.is_inspected
            enclosure = Enclosure(self.is_differentiated, is_inspected, zeros_may_count)
            shares = enclosure.run(op.common, g, *more)
            if op.unfold is not None and any(map(self._may_show_doubt, shares)):
                self.within.add(first_id(entry))
                self.were_cast = True
            return shares

        return with_rules(entry, common)

    def _may_show_doubt(self, share: Array | None) -> bool:
        """To look at a share on a device would be to wait for it, and the results will tell."""
        is_placed = isinstance(share, Tensor) and placed_in(share._value) is not None
        return (is_placed and not self.thorough) or shows_doubt(share)

    def _without_dead_values(self, entry: Entry, changed: Entry) -> Entry:
        """What a guard keeps from the function is kept from its gradient too.

        The recorders outside would see the product of a cotangent and a singular slope, and could
        not know that this cotangent is a structural zero.
        """
        lives = {place: self._lives.get(i, np.True_) for place, i in _saved_ids(entry)}
        guarded = {place: live for place, live in lives.items() if live is not np.True_}

        def change(saved: Saved) -> Saved:
            items = list(saved)
            for place, live in guarded.items():
                dead = shapes.stop_gradient(saved[place])
                items[place] = dead if live is None else where(live, saved[place], dead)
            return tuple(items)

        return changing(changed, saved=change) if guarded else changed


def _saved_ids(entry: Entry) -> list[tuple[int, int]]:
    """The place in `saved` of each array that a guard may cover, and its id."""
    op, _, keys, saved = entry[:4]
    operands = enumerate(keys, 1 + op.param_count)
    found = [(place, key.id) for place, key in operands if key and saved[place] is not None]
    return [*found, (OUT, entry[4])] if saved[OUT] is not None and _keeps_apart(op) else found


def _keeps_apart(op: Op) -> bool:
    """Whether its rule reads an entry of the output only for that entry's own cotangent.

    That of `solve(a, b)[0]` or `cumprod(x)[-1]` needs the entries that the function drops, too.
    """
    is_reduction = type(op.batch) is along_axis and op.reach is None
    return not op.several_outputs and (op.batch is broadcasting_rule or is_reduction)


def shows_doubt(array: Array | None, or_nan: bool = False) -> bool:
    value = array._value if isinstance(array, Tensor) else array
    if value is None or is_traced(value):
        return False
    # What is on a device stays there unless it has to be looked at.
    if placed_in(value) and not may_hold(np.isnan(wrap(value))):
        return False
    return (has_nan if or_nan else is_in_doubt)(contents(value))


def _has_live_zero(g: Array | None, live: Array | None) -> bool:
    return g is not None and live is not None and may_hold(both(g == 0, live))
