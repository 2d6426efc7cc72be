"""`scan` with checkpoints: one op on the tape, whose backward rule runs the steps again.

The rule takes the states in reverse order from the binomial schedule. It records one step at a
time, and a single walk goes on through them all, so the shares of the inputs add up in place.
"""

import functools
import operator
from array import array
from typing import Any
from weakref import ref

import numpy as np

from tapelib.autodiff.custom.recompute import Checkpoint, FirstRun, Rerun
from tapelib.autodiff.limits.doubts import Doubts, points_in
from tapelib.autodiff.limits.enclosure import ENCLOSURE, Enclosure, is_differentiated
from tapelib.autodiff.reverse.fast_walk import FastWalk
from tapelib.autodiff.tape import WATCHED
from tapelib.autodiff.user_state.past import Past, Unrepeated
from tapelib.autodiff.user_state.repeatability import same_results
from tapelib.autodiff.walk import Walk
from tapelib.core.chain import current
from tapelib.core.devices import Devices, runtime
from tapelib.core.keys import LARGE, Key
from tapelib.core.op import Array
from tapelib.core.opaque import Opaque, contents
from tapelib.core.operands import as_tensor
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.graph.control.revolve import backward_states, stops
from tapelib.graph.control.step_recorders import Advance, FirstPass, StepTape
from tapelib.graph.control.stepping import EagerScan, Leaves, own, row_of
from tapelib.ops.arrays import shapes
from tapelib.ops.elementwise.doubt import doubt
from tapelib.ops.elementwise.logic import where
from tapelib.plumbing.contexts import run_with
from tapelib.plumbing.nest import Nest

# All that a step depends on: the loop's state, and the surroundings that earlier steps change.
Moment = tuple[Leaves, Past]


class CheckpointedScan(Checkpoint):
    """`record` runs the loop, and returns the leaves of its final state and of its ys."""

    first: FirstPass

    def __init__(self, scan: EagerScan, slots: int) -> None:
        super().__init__(scan.function, (), FirstPass)
        scan.function = self.function
        scan.freeze()
        self.scan, self.slots = scan, slots
        self.stops = set(stops(0, scan.length, slots))
        self.kept: list[tuple[int, Moment]] = []
        # What the steps change in their surroundings, such as a generator, as it was at the start.
        self.moving = Past([])
        # The positions of the state's tracked leaves, at each step where they change.
        self.tracked: list[tuple[int, list[int]]] = []
        # For each step, the number of reads of variables before it.
        self.clock = array("I")
        self.outputs: tuple[Leaves, Leaves] = ([], [])
        self.has_met_devices = False

    def _body(self, scope: FirstRun | Rerun) -> Any:
        state, ys = self.scan.run(functools.partial(self._visit, scope))
        if scope is self.first:
            self.outputs = _unconnected(state), _unconnected(ys)
            self.has_met_devices = Devices.last_op > self.first.entry_number
            self.moving = Past(self.past.changed())
            self.kept = [(n, (x, past.only(self.moving))) for n, (x, past) in self.kept]
        return list(map(shapes.identity, state)), list(map(shapes.identity, ys))

    def _visit(self, scope: FirstRun | Rerun, index: int, state: Leaves, y: Leaves) -> None:
        results = state + y
        for leaf in results:
            if type(leaf) is Tensor and (key := leaf._read()._key) and ref(key) not in scope.prints:
                scope.meet(leaf._value, key)
        if index:
            scope.add_results(results, index - 1)
        if index == self.scan.length:
            return
        # As in the backward pass, a step starts from tensors that have no history and no views.
        tracked = []
        for position, leaf in enumerate(state):
            if type(leaf) is Tensor and leaf._key and ref(leaf._key) in scope.prints:
                tracked.append(position)
                state[position] = leaf = shapes.identity(leaf)
                if index:
                    scope.set_print(leaf._key, _label(position))
            elif type(leaf) is Tensor:
                state[position] = own(leaf, False)
        if scope is self.first:
            self._note(index, state, tracked)

    def _note(self, index: int, state: Leaves, tracked: list[int]) -> None:
        if index == 1:
            # The short cuts do not share the work on a large array among threads.
            self.first.short_cuts = all(getattr(leaf, "size", 1) < LARGE for leaf in state)
        if not index or tracked != self.tracked[-1][1]:
            self.tracked.append((index, tracked))
        if index in self.stops:
            self.kept.append((index, (_unconnected(state), self.past.now())))
        self.clock.append(self.first.reads)

    def unrepeatable(self) -> Unrepeated:
        return Unrepeated(
            f"The step {self.first.name} did not repeat itself when scan ran it again from a "
            "checkpoint, so its derivative would be that of another computation. It may take from "
            "an iterator, make a generator with no seed, or use a large array that changes. Pass "
            "such values in xs, or keep them in the state."
        )

    def _backward(self, past: Past, gradients: list[Any]) -> list[Tensor | None]:
        # A monitor checks this rule's results, and has seen the steps already.
        chain = current()
        chain = chain.without(chain.monitor) if chain.monitor else chain
        again = is_differentiated()
        moving = self.moving if past is self.past else Past([])

        def reverse() -> list[Tensor | None]:
            reversal = _Reversal(self, gradients, again)
            try:
                return reversal.run(moving)
            finally:
                reversal.tape.release_adopted()
                reversal.advancer.release_adopted()

        with np.errstate(all="ignore"):
            run = runtime().following if self.has_met_devices else operator.call
            return run_with(ENCLOSURE, None, chain.run, run, reverse)


class _Reversal:
    """One backward pass."""

    def __init__(self, loop: CheckpointedScan, gradients: list[Any], again: bool) -> None:
        self.loop, self.scan = loop, loop.scan
        self.is_differentiated, self.needs_limit = again, False
        outside = current()
        self.observed = outside.observed()
        self.walk = (Walk if self.observed else FastWalk)(loop.input_keys, True, self.observed)
        self.tape, self.advancer = StepTape(loop.first), Advance(loop.first)
        self.advancer.short_cuts = loop.first.short_cuts
        self.tape.recording, self.tape.within = True, outside.interceptors()
        self.tape.lasting = loop.first.lasting
        self.tape.prints.update(loop.first.labels)
        self.tape.watch(*loop.input_keys)
        self.taping = outside.extended([self.tape])
        self.advancing = outside.extended([self.advancer])

        # The state after the step whose turn it is, with the cotangent of each of its leaves.
        self.later, ys = loop.outputs
        self.ys = [y if y is None or self.observed else y._value for y in ys]
        given = iter(g if g is None or self.observed else g._value for g in gradients)
        self.cotangents, self.y_cotangents = (
            [next(given) if type(leaf) is Tensor else None for leaf in part]
            for part in loop.outputs
        )

    def run(self, moving: Past) -> list[Tensor | None]:
        loop = self.loop
        # The first pass's states are used up, to make room, and a later pass lays its own. So
        # does one that is recorded, for whose recorders those states do not depend on the inputs.
        kept, loop.kept = loop.kept, []
        if current().active_recorders():
            kept.clear()
        kept.insert(0, (0, (self.scan.init, moving)))
        tracked = loop.tracked.copy()
        moments = backward_states(kept, self.scan.length, loop.slots, self._advance)
        for index, (state, past) in moments:
            if index < tracked[-1][0]:
                tracked.pop()
            if past.places:
                past.put_back()
            self._reverse(index, state, tracked[-1][1])
        if self.tape.differs_from(loop.first.total):
            raise loop.unrepeatable()
        gradients = self.walk.gradients([], [])
        # The walk outside then takes the limit, with all the steps on its own tape.
        return [g if g is None or not self.needs_limit else g + doubt(g) for g in gradients]

    def _advance(self, moment: Moment, start: int, stop: int) -> Moment:
        state, past = moment
        self.advancer.reads = self.loop.clock[start]
        if past.places:
            past.put_back()
        state = self.advancing.run(self._steps, self.scan.copy(state), start, stop)
        return state, past.now() if past.places else past

    def _steps(self, state: Leaves, start: int, stop: int) -> Leaves:
        step = self.scan.step
        for index in range(start, stop):
            state = step(state, index)[0]
        return state

    def _reverse(self, index: int, state: Leaves, tracked: list[int]) -> None:
        """Take the cotangents from the state after one step to the `state` before it."""
        tape, walk, given = self.tape, self.walk, self.scan.copy(state)
        # The leaves of the first state are inputs, and keep their keys and their cotangents.
        keys = [(position, self._watch(given, position)) for position in tracked if index]
        for position, key in keys:
            tape.set_print(key, _label(position))
        tape.reads = self.loop.clock[index]
        after, y = self.taping.run(self._step, given, index)
        seeds = self._seed(after, self.later, self.cotangents)
        if y:
            seeds += self._seed(y, _rows(self.ys, index), _rows(self.y_cotangents, index))
        entries = tape.take_step(self.loop.input_keys)
        if points := points_in(entries, self.is_differentiated):
            doubts = Enclosure().run(Doubts, entries, seeds, points, self.is_differentiated)
            self.needs_limit |= bool(doubts.reached())
            entries = list(map(doubts.cast_on, entries))
        walk.run(entries)
        self.later, self.cotangents = state, [None] * len(state)
        for position, key in keys:
            self.cotangents[position] = walk._take(key.id)
        # What the walk knows of this step's tensors would pile up.
        if walk.owned:
            walk.owned &= walk.source_ids
        walk.special.clear()
        walk.met.clear()

    def _watch(self, state: Leaves, position: int) -> Key:
        """Give a leaf a new key, which tells it from an input that an earlier step passed on."""
        leaf = state[position]
        if type(leaf) is not Tensor:
            # A transform in the step gives plain results when nobody records.
            state[position] = leaf = as_tensor(leaf)
        if self.observed:
            state[position] = leaf = shapes.identity(leaf)
            self.tape.watch(key := ensure_key(leaf))
            return key
        value = leaf._value
        watchers = self.tape.alone if value.size < LARGE else (*self.tape.alone,)
        key = leaf._key = Key(value.shape, value.dtype, watchers)
        self.tape.file(key, WATCHED)
        return key

    def _step(self, state: Leaves, index: int) -> tuple[Leaves, Leaves]:
        after, y = self.scan.step(state, index)
        y = self.scan.y_leaves(y) if self.ys else []
        self.tape.add_results(after + y, index)
        return after, y

    def _seed(self, results: Leaves, expected: Leaves, cotangents: Leaves) -> list[Any]:
        """Each step must lead to the state that the next began with, and the last to the result."""
        seeds = []
        for position, result in enumerate(results):
            original, cotangent = expected[position], cotangents[position]
            if original is not None and not _same(result, original):
                raise self.loop.unrepeatable()
            key = result._key if type(result) is Tensor else None
            if cotangent is not None and key is not None:
                if self.tape.tracks(key):
                    self.walk.add(cotangent, key)
                    self.walk.met[key.id] = key
                    seeds.append((key, cotangent))
                else:
                    self.tape.refuse_escaped(key)
        return seeds


def _label(position: int) -> int:
    """The fingerprint of a leaf of the state before a step. Those of inputs are not negative."""
    return -2 - position


def _unconnected(leaves: Leaves) -> Leaves:
    """Tensors without their keys and numbers as they are, but None for an array of the user's."""
    return [
        wrap(x._read()._value) if type(x) is Tensor else None if type(x) is np.ndarray else x
        for x in leaves
    ]


def _rows(arrays: Leaves, index: int) -> Leaves:
    return [None if x is None else row_of(x, index) for x in arrays]


def _same(x: Array, y: Array) -> bool:
    if type(x) is int is type(y):
        return x == y
    a = x._read()._value if type(x) is Tensor else np.asarray(x)
    b = y._read()._value if type(y) is Tensor else np.asarray(y)
    if isinstance(a, Opaque) or isinstance(b, Opaque):
        # One may be batched while the other is shared by the examples.
        a, b = contents(where(True, x, y)._value), contents(where(False, x, y)._value)
    return (a.size <= 1024 and a.tobytes() == b.tobytes()) or same_results([a], [b])


def checkpointed(scan: EagerScan, slots: int) -> tuple[Nest, Nest]:
    return scan.results(*CheckpointedScan(scan, slots).record())
