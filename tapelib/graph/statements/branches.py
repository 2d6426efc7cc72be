"""An `if`, or a conditional expression, on an undecided value. Both blocks run, as trials."""

import builtins
import types
from collections.abc import Callable
from typing import Any

from tapelib.core.chain import current
from tapelib.core.operands import as_tensor
from tapelib.core.storage import Storage
from tapelib.errors import ConversionError, NoRuleError, StateError
from tapelib.following.control.facts import RESULT
from tapelib.following.drivers.deciding import negated
from tapelib.following.drivers.scope import Scope, scope_of_expression
from tapelib.following.state.locating import own_dict
from tapelib.following.state.places import UNBOUND
from tapelib.following.unsure import for_some_examples, raise_if, sure
from tapelib.graph.control.control_flow import Captures
from tapelib.graph.control.control_ops import COND
from tapelib.graph.ir.body import has_effects, type_of
from tapelib.graph.statements import twins
from tapelib.graph.statements.passes import Pass, set_contents, storage_at
from tapelib.graph.statements.results import (
    Aliases,
    Slot,
    built,
    identities_in,
    lose,
    note_types,
    refuse,
    spoil,
    store,
)
from tapelib.graph.statements.values import Held, NoGraph, containers, held
from tapelib.ops.aliasing.watching import settled_buffer

_WHAT = "A branch"
# Deeper than this, it is taken for a recursion that only the data would end.
_DEEPEST = 64


def is_the_users(error: BaseException) -> bool:
    """Whether the plain call would raise it too, if it came this way."""
    refusals = (ConversionError, NoRuleError, StateError, RecursionError, MemoryError)
    return isinstance(error, Exception) and not any(
        isinstance(x, refusals) for x in (error, error.__cause__)
    )


def _as_op_raises_it(error: BaseException) -> tuple[type[Exception], str]:
    """A class that takes a message."""
    kinds: Any = type(error).__mro__
    kind = next(
        x
        for x in kinds
        if type(x.__init__) is types.WrapperDescriptorType and "Unicode" not in x.__name__
    )
    return Exception if issubclass(kind, Warning) else kind, str(error)


class Branch:
    def __init__(self, flag: Any, scope: Scope) -> None:
        self._flag, self._scope = flag, scope
        # A block that raises has no pass.
        self._passes: list[Pass | None] = []
        self._names: list[frozenset[str]] = []
        self._running: Pass | None = None

    def begins(self, block: bool) -> bool:
        return True

    def __enter__(self) -> None:
        # If the first block raises, the second is the only way on, and simply runs.
        if self._passes != [None]:
            if getattr(current().tracer, "depth", 0) > _DEEPEST:
                refuse(_WHAT, self._scope, NoGraph("ends a recursion"))
            self._running = Pass(self._scope, looping=False)
            self._running.begin()
            for place in (
                self._passes[0].places.values() if self._passes and self._passes[0] else ()
            ):
                self._running.put(place, place.value)

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        running, self._running = self._running, None
        if running is None:
            return False
        try:
            if error is None:
                self._names.append(names := self._live(is_first=not self._passes))
                running.end(names | self._scope.facts.shared)
                self._passes.append(running)
            else:
                running.undo()
                raised = self._scope.facts.raised[len(self._passes)]
                if raised and isinstance(error, ConversionError):
                    # It was only putting the message together.
                    error = getattr(builtins, raised, RuntimeError)(f"at {self._scope.where}")
                if isinstance(error, NoGraph):
                    raise error
                if not is_the_users(error):
                    return False
                raise_if(
                    negated(self._flag) if self._passes else self._flag, *_as_op_raises_it(error)
                )
                self._passes.append(None)
            if len(self._passes) == 2:
                self._join()
        except NoGraph as reason:
            refuse(_WHAT, self._scope, reason)
        finally:
            if len(self._passes) == 2:
                self._passes, self._flag = [], None
        return True

    def _live(self, is_first: bool) -> frozenset[str]:
        """A path that ends in a jump needs only what is read where that leads."""
        scope, jump = self._scope, self._scope.jump()
        if scope.facts.skipped_by and not is_first:
            return scope.live_after(scope.facts.skipped_by)
        return (
            scope.live_after(jump)
            if type(jump) is int
            else scope.live_after(0) | scope.live_after(7)
        )

    def _slots(self, passes: list[Pass]) -> dict[Any, Slot]:
        names = {place.address: name for name, place in passes[0].variables.items()}
        slots = {}
        for address, place in (passes[-1].places | passes[0].places).items():
            paths: list[Held | None] = [each.held.get(address) for each in passes]
            if address not in names and paths[0] is None:
                paths[0] = self._untouched(place.value, passes[0])
            slots[address] = Slot(place, names.get(address), paths)
        return slots

    def _untouched(self, value: Any, running: Pass) -> Held:
        found = held(value)
        written = [home.present() for home, _ in running.written]
        for leaf in found.leaves:
            if leaf.identity and any(leaf.identity.homes[0].present() is x for x in written):
                raise NoGraph("writes to an array in one block, and replaces it in the other")
        owners = {id(place.owner) for place in running.places.values()}
        if any(id(x) in owners or id(own_dict(x)) in owners for x in containers(value)):
            raise NoGraph("changes a list or a dict in one block, and replaces it in the other")
        return found

    def _join(self) -> None:
        scope, passes = self._scope, [each for each in self._passes if each]
        for each in passes:
            for log, _ in each.appended:
                spoil(log, scope)
        slots = {
            a: slot
            for a, slot in self._slots(passes).items()
            if not all(a in x.unchanged for x in passes)
        }
        needed = frozenset[str]().union(*self._names)
        forms = {address: slot.form(scope, needed) for address, slot in slots.items()}
        storages: dict[Storage, list[Any]] = {}
        for number, each in enumerate(passes):
            for home, value in each.written:
                storage = storage_at(home)
                storages.setdefault(storage, [as_tensor(settled_buffer(storage))] * 2)[number] = (
                    value
                )
        types = [like for form in forms.values() for like in form.types]
        types += [type_of(pair[0]) for pair in storages.values()]
        if len(passes) == 1:
            passes.append(Pass(scope, looping=False))
        aliases, outputs = Aliases(), []
        for number, each in enumerate(passes):
            path = {address: (*slot.paths, None)[number] for address, slot in slots.items()}
            aliases.add(identities_in(forms, path))
            values = [part for address, form in forms.items() for part in form.parts(path[address])]
            outputs.append(
                each.outputs([*values, *[pair[number] for pair in storages.values()]], types)
            )
        parts = iter(self._results(passes, outputs))
        joined = built(forms, parts, aliases)
        for storage in storages:
            set_contents(storage, next(parts))
        for address, slot in slots.items():
            store(slot, joined[address])
            note_types(joined[address], slot.paths)
        self._guard_twins(passes, slots, joined)
        noted = {address for each in passes for address in each.places}
        lose(
            scope,
            [
                name
                for name, place in passes[0].variables.items()
                if place.address not in noted and name != RESULT
            ],
        )

    def _guard_twins(
        self, passes: list[Pass], slots: dict[Any, Slot], joined: dict[Any, Any]
    ) -> None:
        older = [x for slot in slots.values() for x in containers(slot.place.value)]
        older += [x for each in passes for x in each.moved]
        paths = [{a: (*slot.paths, None)[n] for a, slot in slots.items()} for n in range(2)]
        kept = {key for path in paths for each in path.values() if each for key in each.containers}
        shared = twins.still_in_reach(x for x in older if id(x) in kept)
        found = []
        for path, each in zip(paths, passes, strict=True):
            ids = shared.keys() | twins.at_end(each, path)
            found += twins.containers_at(twins.positions(path, ids), joined)
        if found:
            others = [x for each in passes for x in each.older_twins]
            twins.forbid_changes([*found, *others, *shared.values()], self._scope.where)

    def _results(self, passes: list[Pass], outputs: list[list[int]]) -> list[Any]:
        outside = Captures(*passes)
        bodies = list(map(outside.body, passes, outputs))
        if not (bodies[0].outputs or any(has_effects(x) for body in bodies for x in body.nodes)):
            return []
        if not bodies[0].outputs:
            bodies = [
                outside.body(each, each.outputs([False], [type_of(False)])) for each in passes
            ]
        with for_some_examples():
            results = COND([self._flag, *outside.shared()], *bodies)
        return outside.assign(results, len(outputs[0]))


def chosen(flag: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    value: Any = UNBOUND
    del value
    branch = Branch(flag, scope_of_expression(lambda: value, if_true, if_false))
    for block in (if_true, if_false):
        with branch:
            value = block()
    return sure(value)
