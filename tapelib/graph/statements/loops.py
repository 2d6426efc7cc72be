"""A `for` or a `while`, which runs round by round until it can be rolled into one node.

Its body is traced again until it is known what the rounds pass on: the variables, attributes and
items that it sets, the arrays that it writes to, and their types. If that fails and the number of
rounds is known, the loop is unrolled.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from tapelib import nest
from tapelib.core.causes import surface_refusal
from tapelib.core.chain import current
from tapelib.core.opaque import bounds_of, with_bounds
from tapelib.core.operands import as_tensor
from tapelib.core.storage import Storage
from tapelib.core.tensor import Tensor
from tapelib.following.control.facts import JUMP, Facts
from tapelib.following.control.liveness import Live
from tapelib.following.drivers.deciding import Plain, is_undecided, truth
from tapelib.following.drivers.scope import Scope
from tapelib.following.drivers.steps import ENDLESS, Steps, items_of, steps_of, strong
from tapelib.following.stakes import is_at_stake
from tapelib.following.state.places import ClosureCell
from tapelib.following.unsure import for_some_examples
from tapelib.graph.control.control_flow import Captures
from tapelib.graph.control.control_ops import WHILE
from tapelib.graph.control.scan_op import SCAN
from tapelib.graph.ir.body import Body, type_of
from tapelib.graph.ir.builder import Builder
from tapelib.graph.statements.branches import Branch
from tapelib.graph.statements.hoisting import with_invariants_outside
from tapelib.graph.statements.identities import identity_of, settle
from tapelib.graph.statements.passes import Pass, set_contents, storage_at
from tapelib.graph.statements.results import (
    Aliases,
    Slot,
    built,
    identities_in,
    lose,
    refuse,
    spoil,
    store,
)
from tapelib.graph.statements.values import Form, NoGraph, Same, held
from tapelib.ops.aliasing.rows import rows_of
from tapelib.ops.aliasing.watching import settled_buffer
from tapelib.ops.results.inference import ArrayType
from tapelib.transforms import calling

_COUNT = ArrayType((), np.dtype(np.int64))
# So few rounds are quicker unrolled, and keep their indices known.
_FEW = 4
# The first rounds often set up what the others find, so a loop has another chance after each.
_TRIES = 3
_MOST_PASSES = 12


class _NothingTraced(Exception):
    """All that the loop uses is known, so its results can be too."""


class _Trial:
    """What a `with` statement gets for a pass. It keeps an error for the driver to deal with."""

    def __init__(self, rolling: "_Rolling") -> None:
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


class _Rolling:
    """An attempt to make one node of the rounds from `first` on. `test` names a `while`'s flag."""

    def __init__(
        self,
        scope: Scope,
        steps: Steps | None,
        test: str | None,
        first: int,
        may_unroll: bool = False,
    ) -> None:
        self.scope, self.test, self.first = scope, test, first
        self.steps: Any = steps
        self.may_unroll = may_unroll
        self.needed = scope.live_after(0) | scope.live_after(7)
        self.names = self.needed | scope.facts.shared
        self.slots = {
            place.address: Slot(place, name, [held(place.value)])
            for name, place in scope.variables().items()
            if name in self.names
        }
        self.storages: list[Storage] = []
        self.aliases = Aliases()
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
        for _ in range(_MOST_PASSES):
            yield (trial := _Trial(self))
            if trial.errors:
                raise trial.errors.pop()
            self.running.end(self.names)
            if not self._learn():
                return self._finish()
        raise NoGraph("changes the types of its variables again and again")

    def begin(self) -> Any:
        self.buffers = [as_tensor(settled_buffer(storage)) for storage in self.storages]
        self.running = running = Pass(self.scope, looping=True)
        running.tracer.prefers_unrolling |= (
            self.may_unroll and not running.tracer.collector.is_native
        )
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
        for storage, buffer in zip(self.storages, self.buffers, strict=True):
            set_contents(storage, *running.parameters([type_of(buffer)]))
        if self.steps is None:
            return None
        most = (bounds_of(self.steps.length) or (0, ENDLESS))[1]
        return self.steps.at(with_bounds(self.number, (self.first, max(self.first, most - 1))))

    def _learn(self) -> bool:
        """Whether the pass has shown anything that it was not prepared for."""
        running, known = self.running, len(self.storages)
        for address, place in running.places.items():
            if address not in self.slots:
                self.slots[address] = Slot(place, None, [held(place.value)])
            self.slots[address].paths.append(running.held[address])
        owners = {id(slot.place.owner) for slot in self.slots.values()}
        if any(
            id(x) in owners
            for slot in self.slots.values()
            for x in running.containers(slot.place.value)
        ):
            raise NoGraph("both replaces a list or a dict and changes it")
        for home, _ in running.written:
            if (storage := storage_at(home)) not in self.storages:
                self.storages.append(storage)
        forms, self.forms = self.forms, self._forms()
        are_new = [self._add_aliases(0), self._add_aliases(-1)]
        # Which arrays a variable may be matters to the round only if that writes to one.
        return (
            forms != self.forms
            or len(self.storages) > known
            or (any(are_new) and running.has_written)
        )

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
        logs = (
            []
            if is_open
            else [
                (log, [(Form("a list", [x], True), x) for x in items])
                for log, items in running.appended
            ]
        )
        rows = [(form.parts(x), form.types) for _, items in logs for form, x in items]
        outputs = running.outputs(
            [*after, *[x for parts, _ in rows for x in parts]],
            [*types, *[x for _, own in rows for x in own]],
        )
        outside = Captures(running)
        body = outside.body(running, outputs, len(types))
        state, shared = [*before, *outside.starts(outside.assigned)], outside.shared()
        bound = [] if self.steps is None else [as_tensor(self.steps.length)]
        if not any(is_at_stake(x) for x in (*state, *shared, *bound)):
            raise _NothingTraced
        self._refuse_changing_rows(logs)
        for log, _ in running.appended if is_open else ():
            spoil(log, scope)
        body, shared = with_invariants_outside(body, shared, bound * is_open)
        with for_some_examples():
            if is_open:
                results = WHILE([*state, *shared], self._condition(body, jumps), body)
            else:
                results = SCAN(
                    [*state, *shared], body, len(state), 0, self.steps.length - self.first, None
                )
        self._put_in_place(iter(outside.assign(results, len(types))[1:]), logs)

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

    def _refuse_changing_rows(self, logs: list[Any]) -> None:
        """A list holds the array itself, and would show a later write to it."""
        kept = [x for x in identities_in(self.forms, self._path(-1)).values() if x]
        found = [x for _, items in logs for form, item in items for x in form.identities(item)]
        for identity in filter(None, found):
            is_written = any(x.present() is y for x in identity.homes for y in self.storages)
            is_passed_on = identity.homes[1:] or any(identity.meeting(x) is not None for x in kept)
            if is_written or (is_passed_on and self.running.has_written_state):
                raise NoGraph("appends an array to a list, and goes on to write to it")

    def _put_in_place(self, parts: Iterator[Tensor], logs: list[Any]) -> None:
        values = built(self.forms, parts, self.aliases)
        for storage in self.storages:
            set_contents(storage, next(parts))
        for address, slot in self.slots.items():
            store(slot, values[address])
        lose(self.scope, [name for name in self.running.variables if name not in self.names])
        for log, items in logs:
            columns = [self._column(form, item, parts, values) for form, item in items]
            added = [item for round_ in zip(*columns, strict=True) for item in round_]
            if (journal := current().journal) is not None:
                journal.append(log, added)
            log.extend(added)

    def _column(
        self, form: Form, item: Any, parts: Iterator[Tensor], values: dict[Any, Any]
    ) -> list[Any]:
        """What one `append` has added in all the rounds."""
        leaves, count = [], self.steps.length - self.first
        identities = iter(form.identities(item))
        for kind in form.kinds:
            if isinstance(kind, Same):
                leaves.append([kind.value] * count)
                continue
            leaves.append(rows_of(stacked := next(parts), kind.weak))
            if kind.like.shape:
                next(parts)
                self._link_rows(stacked, next(identities), values)
        [template] = form.template or []
        if type(template) is int:
            return leaves[0]
        return (
            [calling.like(template, row) for row in zip(*leaves, strict=True)]
            if leaves
            else [template] * count
        )

    def _link_rows(self, stacked: Tensor, identity: Any, values: dict[Any, Any]) -> None:
        """A row may be an array from outside, or the last value of a variable."""
        homes = [home._replace(is_exact=False) for home in identity.homes]
        ends = identities_in(self.forms, self._path(-1))
        for (address, number), other in ends.items():
            if other and identity.meeting(other) is not None:
                arrays = [
                    x for x in nest.leaves(values[address]) if isinstance(x, Tensor) and x.ndim
                ]
                homes.append(identity_of(arrays[number]).homes[0]._replace(is_exact=False))
        settle(stacked, np.int64(0), homes)


def _in_type(value: Any, like: ArrayType) -> Tensor:
    tensor = as_tensor(value)
    tensor = tensor._as_numpy_would() if is_undecided(tensor) and tensor._value.weak else tensor
    return tensor if tensor.dtype == like.dtype else tensor.astype(like.dtype)


class _Guarded:
    """A round that happens only if no earlier one has left the loop."""

    def __init__(self, scope: Scope, item: Any) -> None:
        facts = scope.facts
        scope.facts = facts._replace(skipped_by=6)
        self._branch, self._item = Branch(truth(scope.jump() == 0), scope), item

    def __enter__(self) -> Any:
        self._branch.__enter__()
        item, self._item = self._item, None
        return item

    def __exit__(self, *error: Any) -> bool:
        if is_dealt_with := self._branch.__exit__(*error):
            with self._branch:
                pass
        return is_dealt_with


class _Driver:
    def __init__(self, scope: Scope, steps: Steps | None, test: str | None) -> None:
        self.scope, self.steps, self.test = scope, steps, test
        self.tracer = cast(Any, current().tracer)
        may_roll = self.tracer and self.tracer.collector.may_roll
        self.tries = _TRIES if may_roll and scope.facts.may_trace else 0
        self.nodes = self._count_nodes()

    def _count_nodes(self) -> int:
        return len(self.tracer.nodes) if self.tracer else 0

    def is_worth_a_try(self, number: int) -> bool:
        """Whether its rounds are seen, or are likely, to add to the graph."""
        if not self.tries:
            return False
        if number:
            return self._count_nodes() > self.nodes
        return any(is_at_stake(ClosureCell(cell).value) for cell in self.scope.cells.values())

    def roll(self, number: int, must: bool) -> Any:
        """Gives the passes, and returns whether that is the end of the loop."""
        self.tries = max(self.tries - 1, 0)
        try:
            yield from _Rolling(self.scope, self.steps, self.test, number, not must).passes()
        except _NothingTraced:
            self.nodes, self.tries = self._count_nodes(), self.tries + bool(not number)
            return False
        except Exception as error:
            if must and isinstance(error, NoGraph):
                refuse("A loop", self.scope, error)
            if must:
                surface_refusal(error)
                raise
            self.note(
                f"it {error}"
                if isinstance(error, NoGraph)
                else str(error).splitlines()[0]
                if str(error)
                else type(error).__name__
            )
            self.nodes = self._count_nodes()
            return False
        if self.tracer is not None:
            collector = self.tracer.collector
            collector.unrolled.pop(self.scope.where, None)
            if not must:
                collector.rounds_rolled += self.steps.length if self.steps else 1
        return True

    def note(self, reason: str) -> None:
        if self.tracer is not None:
            self.tracer.collector.unrolled[self.scope.where] = reason


def for_loop(iterable: Any, scope: Scope) -> Iterator[Any]:
    steps = steps_of(iterable) if scope.facts.may_trace else None
    driver = _Driver(scope, steps, None)
    if steps is not None and is_undecided(steps.length):
        yield from driver.roll(0, must=True)
        return
    items = items_of(iterable)
    for number in itertools.count():
        if type(jump := scope.jump()) is int and jump:
            return
        is_open = is_undecided(jump)
        left = ENDLESS if steps is None else steps.length - number
        must = is_open and left > _FEW and (driver.tracer is None or left > ENDLESS // 2)
        is_tried = steps is not None and left > _FEW and (must or driver.is_worth_a_try(number))
        if is_tried and (yield from driver.roll(number, must)):
            return
        if is_open and steps is None and not hasattr(iterable, "__len__"):
            refuse("A jump", scope, NoGraph(f"leaves a loop over a {type(iterable).__name__}"))
        try:
            round_ = _Guarded(scope, next(items)) if is_open else Plain(True, next(items))
        except StopIteration:
            break
        yield round_
    if steps is None and number > _FEW and driver.is_worth_a_try(number):
        driver.note(f"it goes through a {type(iterable).__name__}, not a range or an array")


def while_loop(test: str, scope: Scope) -> Iterator[Any]:
    driver = _Driver(scope, None, test)
    for number in itertools.count():
        if (goes_on := scope[test]) is False:
            return
        if goes_on is not True and not scope.facts.may_trace:
            goes_on = bool(goes_on)
        must = goes_on is not True
        if (must or (number >= _FEW // 2 and driver.is_worth_a_try(number))) and (
            yield from driver.roll(number, must)
        ):
            return
        yield Plain(True)


def folded(count: Any, step: Callable[[Any, Any], Any], state: Any) -> Any:
    """`for k in range(count): state = step(k, state)`, for tapelib's own use. It may write."""
    if type(count) is int and count <= _FEW:
        return functools.reduce(lambda state, number: step(number, state), range(count), state)
    names = frozenset(["state"])
    scope = Scope(Facts(0, names, frozenset(), Live(names), frozenset()), lambda: (state, step))  # type: ignore[arg-type]
    with contextlib.suppress(_NothingTraced):
        for trial in _Rolling(scope, Steps(count, strong, tuple), None, 0).passes():
            with trial as number:
                state = step(number, state)
        return state
    return functools.reduce(lambda state, number: step(number, state), range(count), state)
