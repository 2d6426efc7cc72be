"""Turning a trace's journal into the guards and the effects of its graph.

Once the function has returned, its changes are undone, and each run of the graph makes them. That
is right if every guard holds both before and after those changes. If one does not, the function
advances state that it reads. The next trace takes that state as an input, where it can be one.
"""

import dataclasses
import functools
from collections.abc import Callable
from traceback import walk_tb
from typing import Any

import numpy as np

from tapelib.core.chain import ADOPTED
from tapelib.core.opaque import HiddenValueError, NeedsPython, is_array, is_hidden, is_weak
from tapelib.core.operands import is_numeric
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import ConversionError, NoRuleError, StateError
from tapelib.following.iteration import unchanged
from tapelib.following.operands import update
from tapelib.following.reachable import reachable
from tapelib.following.stakes import resolved
from tapelib.following.state.contents import Answer, Elements, Parts, is_same
from tapelib.following.state.journal import Journal
from tapelib.following.state.places import UNBOUND, GeneratorState, SavedPlace
from tapelib.following.versions.draws import draw
from tapelib.graph.calling.arguments import StandIns, was_written
from tapelib.graph.calling.effects import Effects, Fixed, Present, argument_slot, memory_of
from tapelib.graph.calling.signature import is_traced
from tapelib.graph.ir.body import type_of
from tapelib.graph.tracing.data_errors import run_only_for_errors
from tapelib.graph.tracing.traced import order_of
from tapelib.graph.tracing.tracer import Tracer
from tapelib.ops.aliasing.adoption import adopt, can_adopt, root_of
from tapelib.plumbing import nest


@dataclasses.dataclass
class Advanced:
    """The state that earlier traces of one signature have been seen to advance."""

    places: dict[Any, SavedPlace] = dataclasses.field(default_factory=dict)
    arrays: list[Any] = dataclasses.field(default_factory=list)


def _kind(value: Any) -> Any:
    """All that a trace may know of a value that is an input. None if it cannot be one."""
    if type(value) is Tensor and is_hidden(value._value):
        value = value._value
    elif isinstance(value, Tensor | bool) or not is_numeric(value):
        return None
    if type(value) is int and abs(value) >= 2**62:
        return None
    return type_of(value), is_weak(value), is_array(value), order_of(value)


def _kinds(value: Any) -> Any:
    """The same for a nest, such as a list of weights."""
    if nest.is_leaf(value) or isinstance(value, nest.Wrapper):
        return _kind(value)
    kinds = [(name, _kinds(child)) for name, child in nest.named_children(value).items()]
    return (type(value), *kinds) if kinds and all(kind for _, kind in kinds) else None


def _holds_traced(value: Any) -> bool:
    tensors = [x for x in nest.leaves(resolved(value)) if type(x) is Tensor]
    return any(is_hidden((x._view.storage.buffer if x._view else x)._value) for x in tensors)


def _reaches_traced(*values: Any) -> bool:
    arrays = [x for x in reachable(*values) if isinstance(x, (np.ndarray, Tensor))]
    return _holds_traced(arrays)


def _needs_python(error: Exception) -> bool:
    """It does if SciPy's own code has to see the values, since the user cannot rewrite that."""
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in walk_tb(error.__traceback__)]
    others = [name for name in modules if not name.startswith(("tapelib.", "numpy."))]
    # A refused conversion has a remedy: a primitive around the compiled routine.
    is_decision = isinstance(error, HiddenValueError) and error.owner_number is None
    is_scipys = "".join(others[-1:]).startswith("scipy.")
    return (is_decision and is_scipys) or isinstance(error, NeedsPython)


def _advance(place: SavedPlace, steps: list[tuple[str, Any]]) -> None:
    for name, operand in steps:
        place.write(update(name, place.read(), operand))


class Outside:
    """It serves one trace. `begin` and `end` are for the function that the tracer runs."""

    def __init__(self, tracer: Tracer, advanced: Advanced) -> None:
        self.tracer, self.advanced = tracer, advanced
        self.journal = tracer.journal = Journal(None)
        self.journal.on_draw = self._draw
        self.effects = Effects()
        self.guards: list[SavedPlace] = []
        # The values of the further parameters, and what they were in this call.
        self.parameters: list[int] = []
        self._values: list[Any] = []
        self.outputs: list[int] = []
        self._generators: dict[int, GeneratorState] = {}
        # The places that hold inputs, each as it was before.
        self._lifted: list[SavedPlace] = []
        self._inputs: dict[int, tuple[Tensor, Present]] = {}
        self._adopted: list[Any] = []
        # True if not even this one call can be left to the graph.
        self.needs_python = False
        self._left_traced: list[SavedPlace] = []

    def _input(self, value: Any, feed: Callable[[], Any], name: str) -> Tensor:
        parameter = self.tracer.known_parameter(value, name)
        self.parameters.append(parameter.id)
        self._values.append(value)
        self.effects.feeds.append(feed)
        return wrap(parameter)

    def _draw(self, generator: Any, make: Callable[[], Any]) -> Any:
        self._generators.setdefault(id(generator), GeneratorState(generator))
        drawn = make()
        if drawn is not None and _kind(drawn) is None:
            self.journal.consume("draws something other than numbers")
        if self.journal.unrepeatable:
            return drawn
        again = functools.partial(draw, generator, make)
        if drawn is not None:
            return self._input(drawn, again, "draw")
        # Seeding a generator gives nothing, but has to happen in its turn.
        self._input(False, lambda: bool(again()), "seeding")
        return None

    def begin(self, function: Any, given: StandIns) -> None:
        leaves = nest.leaves(given.arguments)
        self.journal.mark(function, *leaves, *given.other_attributes())
        own = [None, (), *[leaf for leaf in leaves if not is_traced(leaf)]]
        self.journal.stand_ins = given.paths.keys() - set(map(id, own))
        for array in filter(can_adopt, self.advanced.arrays):
            if id(array) not in ADOPTED:
                adopt(array, self._input(array.copy("K"), lambda array=array: array, "workspace"))  # type: ignore[misc]
                self._adopted.append(array)
                self.guards.append(Answer(functools.partial(_layout, array)))
        for place in [place.now() for place in self.advanced.places.values()]:
            if _kinds(place.value) is not None:
                self._lift(place)

    def _lift(self, place: SavedPlace) -> None:
        def leaf(number: int) -> Any:
            return nest.leaves(place.read())[number]

        self.guards.append(Answer(lambda: repr(_kinds(place.read()))))
        tensors = []
        for number, value in enumerate(nest.leaves(place.value)):
            slot = Present(functools.partial(leaf, number))
            tensors.append(self._input(value, slot.read, "state"))
            self._inputs[id(tensors[-1])] = tensors[-1], slot
        place.write(nest.rebuild(place.value, tensors))
        self._lifted.append(place)
        self.journal.lifted.add(place.address)
        self.journal.originals[place.address] = place

    def abandon(self, error: BaseException, given: StandIns) -> None:
        """After an error, which the plain call may not have, or would have with values stored."""
        stored = [p for p in self._changed() if _reaches_traced(p.read())]
        logs = [items for _, items in self.journal.logs.values()]
        has_effects = any((stored, given.written(), *given.changed(), self.tracer.adoptions))
        # An earlier op may raise another error first.
        has_effects |= (
            self.journal.catches
            or _reaches_traced(logs)
            or bool(run_only_for_errors(self.tracer.nodes, []))
        )
        is_refusal = isinstance(error, (ConversionError, NoRuleError, StateError))
        if isinstance(error, Exception) and (
            self._values or (has_effects and not is_refusal) or _needs_python(error)
        ):
            self.journal.give_up(f"raises {type(error).__name__} while it is traced")
            self.needs_python = True
        self._left_traced = [*stored, *self._lifted]

    def tidy_up(self) -> None:
        """If the error goes on: leave no traced value behind."""
        for place in reversed(self._left_traced):
            if place.can_be_put_back:
                place.put_back()

    def _changed(self) -> list[SavedPlace]:
        return [place for place in self.journal.originals.values() if not place.is_unchanged()]

    def end(self, given: StandIns, returned: Any, has_changed_signature: bool) -> None:
        journal, effects = self.journal, self.effects
        journal.check_generators()
        if has_changed_signature:
            journal.give_up("changes an int, a length or a shape among its arguments")
        arrays = [x for x in journal.outside.values() if isinstance(x, np.ndarray)]
        adoptions = [a for a in self.tracer.adoptions or () if a.root() is not None]
        self._learn_of_arrays(arrays, adoptions)
        guards = [*journal.reads.values(), *journal.exposed.values()]
        self._learn_of_places(guards)

        def slot_for(value: Any) -> Any:
            if id(value) in self._inputs:
                return self._inputs[id(value)][1]
            return argument_slot(given, value) or (
                Fixed(value) if journal.is_outside(value) else None
            )

        stores = {a: p for a, p in journal.writes.items() if a not in journal.counts}
        stores |= {place.address: place for place in self._lifted}
        for array in [*nest.leaves(given.arguments), *(x for x, _ in self._inputs.values())]:
            effects.claimed[id(memory_of(array))] = array
        effects.claimed.pop(id(None), None)
        # The largest comes last, since that may be the whole.
        for array in sorted(arrays, key=np.size):
            effects.claimed[id(memory_of(resolved(array)))] = array
        templates = {a: effects.template(p.read(), slot_for) for a, p in stores.items()}
        effects.add_changes_to(given, slot_for)
        self._add_logs(slot_for)
        if effects.unrepeatable:
            journal.give_up("stores a view, or an object that it has made")
        if _reaches_traced([getattr(*pair) for pair in nest.extra_attributes(returned)]):
            journal.give_up("returns an object with attributes that are not fields")
            self.needs_python = True
        unseen = [p for p in self._changed() if p.address not in stores and type(p) is not Elements]
        self.needs_python |= _reaches_traced(effects.unrepeatable, [p.read() for p in unseen])
        for tensor, slot in self._inputs.values():
            if was_written(tensor):
                journal.give_up("both replaces an array and writes to it")
                effects.add_write(slot, tensor)
                self.needs_python = True
        for adoption in adoptions:
            is_wanted = journal.unrepeatable or any(adoption.root() is x for x in self._adopted)
            if is_wanted and was_written(adoption.tensor):
                effects.add_write(Fixed(adoption.root()), adoption.tensor)
        effects.others = [*map(Fixed, {id(x): x for x in [*arrays, *self._adopted]}.values())]
        effects.others += [slot for _, slot in self._inputs.values()]
        for address, place in stores.items():
            # What the function has really stored can stay, if the graph is for this call alone.
            if not journal.unrepeatable or address in journal.lifted or _holds_traced(place.read()):
                if place.is_unchanged() and address not in journal.reads:
                    guards.append(place)
                elif not place.is_unchanged():
                    effects.add(place.write, templates[address])
                    place.put_back()
        self.outputs = list(map(self.tracer.value_of, effects.tensors))
        effects.tensors, effects.unrepeatable, effects.templated, effects.claimed = [], [], {}, {}
        for adoption in adoptions:
            adoption.end(adoption.before)
            self.tracer.tensor_writes.excuse(adoption.storage)
        self.guards += guards
        if journal.unrepeatable:
            effects.feeds = [functools.partial(unchanged, value) for value in self._values]
        else:
            self._take_back_counts_and_draws()

    def undo(self, keep_new: bool = False) -> bool:
        """Take back what a trace for one call has left changed. False if that cannot be done."""
        journal = self.journal
        written = {id(place.owner) for place in journal.writes.values()}
        lost = [p for p in self._changed() if not (p.can_be_put_back or id(p.owner) in written)]
        if journal.consumed or (lost and not keep_new):
            return False
        # The oldest record of anything has the last word.
        for place in (*self._generators.values(), *reversed(journal.originals.values())):
            is_new = place.value is None or place.value is UNBOUND or isinstance(place, Parts)
            if place.can_be_put_back and not (keep_new and is_new) and not place.is_unchanged():
                place.put_back()
        return True

    def _learn_of_arrays(self, arrays: list[Any], adoptions: list[Any]) -> None:
        own = {id(adoption.root()) for adoption in adoptions}
        for root in {
            id(root): root for root in map(root_of, arrays) if id(root) in ADOPTED
        }.values():
            if not any(root is array for array in self._adopted):
                self.journal.give_up("writes to an array that outlives it")
                self.advanced.arrays += [root] * (id(root) in own)

    def _learn_of_places(self, guards: list[SavedPlace]) -> None:
        writes = self.journal.writes
        for place in guards:
            if not place.is_unchanged() and not (
                place.address in writes and is_same(place.read(), place.value)
            ):
                self.journal.give_up("changes state that it reads")
                if place.address in writes and _kinds(place.value) is not None:
                    self.advanced.places[place.address] = place
        # A record that was made after the write would not hold at the start of a call.
        recorded = {id(place.owner) for place in guards if isinstance(place, Parts)}
        if any(id(p.owner) in recorded and not p.is_unchanged() for p in writes.values()):
            self.journal.give_up("changes state that it reads")

    def _add_logs(self, slot_for: Any) -> None:
        """Appending mere marks is an effect like `print`. Results have to be appended again."""
        logs = self.journal.logs.values()
        leaves = nest.leaves(added := [items for _, items in logs])
        if any(isinstance(x, (float, np.ndarray)) for x in leaves) or _reaches_traced(added):
            for log, items in logs:
                for _ in items[: len(log)]:
                    log.pop()
                self.effects.add(log.extend, self.effects.template(items, slot_for))

    def _take_back_counts_and_draws(self) -> None:
        for address, steps in self.journal.counts.items():
            place = self.journal.writes[address]
            place.put_back()
            self.effects.add(functools.partial(_advance, place, steps))
        for state in self._generators.values():
            state.put_back()
            self.effects.generators.append(state.owner)


def _layout(array: Any) -> Any:
    return array.shape, array.strides, array.dtype.str, array.flags.writeable
