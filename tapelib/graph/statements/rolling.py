"""Making one node of the rounds of a loop.

Its body is traced again until it is known what the rounds pass on: the variables, attributes and
items that it sets, the arrays that it writes to, and their types.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tapelib.core.opaque import bounds_of, with_bounds
from tapelib.core.operands import as_tensor
from tapelib.core.storage import Storage
from tapelib.core.tensor import Tensor
from tapelib.following.control.facts import JUMP
from tapelib.following.drivers.deciding import is_undecided
from tapelib.following.drivers.scope import Scope
from tapelib.following.drivers.steps import ENDLESS, Steps
from tapelib.following.stakes import is_at_stake
from tapelib.following.state.places import ClosureCell
from tapelib.following.unsure import for_some_examples
from tapelib.graph.control.control_flow import Captures
from tapelib.graph.control.control_ops import WHILE
from tapelib.graph.control.scan_op import SCAN
from tapelib.graph.ir.body import Body, type_of
from tapelib.graph.ir.builder import Builder
from tapelib.graph.statements import twins
from tapelib.graph.statements.hoisting import with_invariants_outside
from tapelib.graph.statements.lists import Appended
from tapelib.graph.statements.passes import Pass, set_contents, storage_at
from tapelib.graph.statements.results import (
    Aliases,
    Slot,
    built,
    identities_in,
    lose,
    note_types,
    spoil,
    store,
)
from tapelib.graph.statements.values import Form, NoGraph, containers, held
from tapelib.ops.aliasing.adoption import adoption_of
from tapelib.ops.aliasing.watching import settled_buffer
from tapelib.ops.results.inference import ArrayType

_COUNT = ArrayType((), np.dtype(np.int64))
_MOST_PASSES = 12


class NothingTraced(Exception):
    """All that the loop uses is known, so its results can be too."""


class Widens(Exception):
    """The first round has integers in an array where the next has floats, so it has to run apart.

    They differ in more than type: a write to such an array truncates, as to one made like it.
    """


class _Trial:
    """What a `with` statement gets for a pass. It keeps an error for the driver to deal with."""

    def __init__(self, rolling: "Rolling") -> None:
        self._rolling, self.errors = rolling, list[Exception]()

    def __enter__(self) -> Any:
        return self._rolling.begin()

    def __exit__(self, kind: Any, error: Any, trace: Any) -> bool:
        if error is not None:
            self._rolling.running.undo()
        # The user's frame keeps this object, which must not keep their arrays alive.
        del self._rolling
        self.errors += [error] * isinstance(error, Exception)
        return bool(self.errors)


class Rolling:
    """An attempt to make one node of the rounds from `first` on. `test` names a `while`'s flag."""

    def __init__(
        self,
        scope: Scope,
        steps: Steps | None,
        test: str | None,
        first: int,
        may_unroll: bool = False,
        may_peel: bool = False,
    ) -> None:
        self.scope, self.test, self.first = scope, test, first
        self.steps: Any = steps
        self.may_unroll, self.may_peel = may_unroll, may_peel
        self.needed = scope.live_after(0) | scope.live_after(7)
        self.names = self.needed | scope.facts.shared
        self.slots = {
            place.address: Slot(place, name, [held(place.value)])
            for name, place in scope.variables().items()
            if name in self.names
        }
        self.storages: list[Storage] = []
        self._adopted: list[Any] = []
        self.aliases = Aliases()
        self._twins = twins.OfLoop(scope.where)
        self.forms = self._forms()
        self._add_aliases(0)

    def _forms(self) -> dict[Any, Form]:
        # The flag of jumps is zero whenever a round begins, and may stay so.
        return {
            a: slot.form(self.scope, self.needed, slot.name != JUMP)
            for a, slot in self.slots.items()
        }

    def _path(self, number: int) -> dict[Any, Any]:
        return {address: slot.paths[number] for address, slot in self.slots.items()}

    def _add_aliases(self, number: int) -> bool:
        return self.aliases.add(identities_in(self.forms, self._path(number)))

    def passes(self) -> Iterator[_Trial]:
        count = itertools.count()
        try:
            # An array that is handed from variable to variable takes a pass for each.
            while next(count) < _MOST_PASSES + sum(x.count_arrays() for x in self.forms.values()):
                yield (trial := _Trial(self))
                if trial.errors:
                    raise trial.errors.pop()
                self.running.end(self.names)
                if not self._learn():
                    return self._finish()
            raise NoGraph("changes the types of its variables again and again")
        except Exception:
            # The rounds are going to run after all, and may leave these arrays plain.
            for adoption in filter(None, map(adoption_of, self._adopted)):
                adoption.end(adoption.before)
            raise

    def begin(self) -> Any:
        self.buffers = [as_tensor(settled_buffer(storage)) for storage in self.storages]
        self.running = running = Pass(self.scope, looping=True)
        running.tracer.may_unroll |= self.may_unroll
        running.begin()
        try:
            return self._start_round(running)
        except BaseException:
            running.undo()
            raise

    def _start_round(self, running: Pass) -> Any:
        [self.number] = running.parameters([_COUNT])
        running.tick(self.number)
        given = running.parameters([like for form in self.forms.values() for like in form.types])
        values = built(self.forms, iter(given), self.aliases)
        for address, slot in self.slots.items():
            running.put(slot.place, 0 if slot.name == JUMP else values[address])
            note_types(values[address], slot.paths)
        older = [x for slot in self.slots.values() for x in containers(slot.place.value)]
        self._twins.begin(older, self._path(0), values)
        for storage, buffer in zip(self.storages, self.buffers, strict=True):
            set_contents(storage, *running.parameters([type_of(buffer)]))
        if self.steps is None:
            return None
        most = (bounds_of(self.steps.length) or (0, ENDLESS))[1]
        running.tracer.rounds *= most
        return self.steps.at(with_bounds(self.number, (self.first, max(self.first, most - 1))))

    def _learn(self) -> bool:
        """Whether the pass has shown anything that it was not prepared for."""
        running, known = self.running, len(self.storages)
        for address, place in running.places.items():
            if address not in self.slots:
                self.slots[address] = Slot(place, None, [held(place.value)])
            self.slots[address].paths.append(running.held[address])
        if running.moved:
            raise NoGraph("passes on a list or a dict that exists already")
        owners = {id(slot.place.owner) for slot in self.slots.values()}
        if any(
            id(x) in owners for slot in self.slots.values() for x in containers(slot.place.value)
        ):
            raise NoGraph("both replaces a list or a dict and changes it")
        for home, _ in running.written:
            self._adopted += [x for x in [home.present()] if type(x) is np.ndarray]
            if (storage := storage_at(home)) not in self.storages:
                self.storages.append(storage)
        forms, self.forms = self.forms, self._forms()
        if self.may_peel and any(self.forms[a].widens(form) for a, form in forms.items()):
            raise Widens
        arrays = [
            sum(form.count_arrays() for form in each.values()) for each in (forms, self.forms)
        ]
        if self.may_unroll and running.has_written_state and arrays[1] < arrays[0]:
            raise NoGraph("writes to a 0-d array, and replaces it by a scalar")
        are_new = [self._add_aliases(0), self._add_aliases(-1)]
        are_new.append(self._twins.learn(running, self._path(-1)))
        return forms != self.forms or len(self.storages) > known or any(are_new)

    def _finish(self) -> None:
        running, scope, forms = self.running, self.scope, self.forms
        jumps = [a for a, slot in self.slots.items() if slot.name == JUMP and forms[a].types]
        is_open = self.steps is None or is_undecided(self.steps.length) or bool(jumps)
        is_open = is_open or self.steps.length == ENDLESS
        types = [
            _COUNT,
            *[like for form in forms.values() for like in form.types],
            *map(type_of, self.buffers),
        ]
        written = {home.present(): value for home, value in running.written}
        after = [self._next_number(), *self._parts(-1), *map(written.__getitem__, self.storages)]
        before = [
            _in_type(x, like)
            for x, like in zip([self.first, *self._parts(0), *self.buffers], types, strict=True)
        ]
        count = 0 if is_open else self.steps.length - self.first
        ends = identities_in(forms, self._path(-1))
        lists = Appended([] if is_open else running.appended, ends, count)
        outputs = running.outputs([*after, *lists.parts], [*types, *lists.types])
        if is_open and running.draws.parameters:
            raise NoGraph("draws random numbers")
        if running.logged and not is_open:
            raise NoGraph("appends a list or a dict that exists already")
        running.given += running.draws.parameters
        outside = Captures(running)
        body = outside.body(running, outputs, len(types))
        state, shared = [*before, *outside.starts(outside.assigned)], outside.shared()
        bound = [] if self.steps is None else [as_tensor(self.steps.length)]
        if not any(map(is_at_stake, (*state, *shared, *bound))):
            raise NothingTraced
        lists.refuse_if_written(self.storages, running.has_written_state)
        for log, _ in running.appended if is_open else ():
            spoil(log, scope)
        body, shared = with_invariants_outside(body, shared, bound * is_open)
        with for_some_examples():
            if is_open:
                results = WHILE([*state, *shared], self._condition(body, jumps), body)
            else:
                rows = running.draws.for_all_rounds(count)
                results = SCAN([*state, *rows, *shared], body, len(state), len(rows), count, None)
        self._put_in_place(iter(outside.assign(results, len(types))[1:]), lists, is_open)

    def _parts(self, number: int) -> list[Any]:
        return [
            x for a, form in self.forms.items() for x in form.parts(self.slots[a].paths[number])
        ]

    def _next_number(self) -> Tensor:
        tracer = self.running.tracer
        tracer.finished = False
        try:
            return tracer.chain().run(np.add, self.number, np.int64(1))
        finally:
            tracer.finished = True

    def _condition(self, body: Body, jumps: list[Any]) -> Body:
        builder = Builder()
        given = builder.parameters(body.parameter_types)

        def parameter(address: Any) -> int:
            earlier = itertools.takewhile(address.__ne__, self.forms)
            return given[1 + sum(len(self.forms[other].types) for other in earlier)]

        if self.test is not None:
            return builder.body([parameter(ClosureCell(self.scope.cells[self.test]).address)])
        goes_on = builder.apply("less", given[0], given[-1])
        for jump in map(parameter, jumps):
            goes_on = builder.apply(
                "logical_and", goes_on, builder.apply("equal", jump, builder.zeros(_COUNT))
            )
        return builder.body([goes_on])

    def _put_in_place(self, parts: Iterator[Tensor], lists: Appended, is_open: bool) -> None:
        values = built(self.forms, parts, self.aliases)
        for storage in self.storages:
            set_contents(storage, next(parts))
        for address, slot in self.slots.items():
            if address not in self.running.tails:
                store(slot, values[address])
                note_types(values[address], slot.paths if is_open else slot.paths[-1:])
        lose(self.scope, [name for name in self.running.variables if name not in self.names])
        ends = {a: x for a, x in self._path(-1).items() if a not in self.running.tails}
        self._twins.guard(self.running, ends, values, lists.extend(parts, values), is_open)


def _in_type(value: Any, like: ArrayType) -> Tensor:
    tensor = as_tensor(value)
    tensor = tensor._as_numpy_would() if is_undecided(tensor) and tensor._value.weak else tensor
    return tensor if tensor.dtype == like.dtype else tensor.astype(like.dtype)
