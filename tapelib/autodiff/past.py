"""Running the user's code again, or later, on the state that it would have found earlier.

A closure holds variables, not values: by the backward pass a loop variable has moved on, a buffer
has been refilled and a generator has been drawn from. So what the code can reach is noted at the
call, and whatever has changed since is put back for as long as the code runs.
"""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import numpy as np

from tapelib.autodiff.places import UNBOUND, Cell, Entry, Place, Version
from tapelib.autodiff.reach import Reach, Scope
from tapelib.core.chain import Handler, current
from tapelib.core.keys import Key
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.errors import StateError

Result = TypeVar("Result")

FOR_RULE = Scope()
# A function often closes over a whole data set or model and uses a small part, which must not cost
# a pass over all of it. A rerun can do without the rest, since it is checked.
_FOR_RERUN = Scope(own_state=True, most_bytes=1 << 20, most_objects=500)
_FOR_REHEARSAL = Scope(own_state=True, logs=True)


class Unrepeated(StateError):
    """A rerun was another computation than the first run."""


class Past:
    def __init__(self, places: list[Place], stored: Collection[str] | None = None) -> None:
        self.places = places
        # The names that the code binds. If another changes while it runs, some other thread did it.
        self.stored = stored
        # For a rule. A rerun may assign between its reads, and has a history of its own.
        self.variables: dict[Variable, Any] = {}

    @classmethod
    def for_rerun(cls, *roots: Any) -> "Past":
        """Take it before the first run."""
        reach = Reach(roots, _FOR_RERUN)
        return cls(reach.places, reach.stored)

    @classmethod
    def for_rule(cls, *roots: Any) -> "Past":
        """Take it once the rule's function has run. A name that is bound only later is left so."""
        reach = Reach(roots, FOR_RULE)
        past = cls([place for place in reach.places if place.value is not UNBOUND], reach.stored)
        # One that the rule may assign to itself is its own state.
        assigns = not reach.attributes.isdisjoint({"assign", "assign_add", "assign_sub"})
        past.variables = {w: _value_of(w) for w in reach.variables if w.trainable or not assigns}
        return past

    @classmethod
    def rehearsal(cls, *roots: Any) -> contextlib.AbstractContextManager[None]:
        """A block for calls that the user did not ask for. What they change is undone."""
        reach = Reach(roots, _FOR_REHEARSAL)
        return cls(reach.places, reach.stored)._revisited()

    def changed(self) -> list[Place]:
        return [place for place in self.places if not place.is_unchanged()]

    def now(self) -> "Past":
        """The same places as they are at present."""
        places = [p if p.is_unchanged() else _read_again(copy.copy(p)) for p in self.places]
        return Past(places, self.stored)

    def only(self, other: "Past") -> "Past":
        """Those of its places that the other one has too."""
        wanted = {place.address for place in other.places}
        return Past([place for place in self.places if place.address in wanted])

    def leave_names_of(self, results: Collection[int], inputs: Collection[int]) -> None:
        """In `y = op(x, lambda g: g * y)` the rule means the result, whatever `y` was before. In
        `x = op(x, lambda g: g * x)` it means the input. Both are given by the ids of their keys.
        """

        def key_id(item: Any) -> int | None:
            return item._key.id if type(item) is Tensor and item._key else None

        self.places = [
            place
            for place in self.places
            if not isinstance(place, (Cell, Entry))
            or key_id(place.read()) not in results
            or key_id(place.value) in inputs
        ]

    def tensor_values(self) -> list[Any]:
        return [place.value[0] for place in self.places if type(place) is Version]

    def tensor_keys(self) -> list[Key]:
        return [p.value[1] for p in self.places if type(p) is Version and p.value[1] is not None]

    def holds_plain_floats(self) -> bool:
        values = [place.value for place in self.places]
        arrays = [x for x in values if isinstance(x, (np.ndarray, np.generic, float, complex))]
        return any(np.asarray(x).dtype.kind in "fc" for x in arrays)

    def put_back(self) -> None:
        for place in self.changed():
            place.restore()

    def repeat(self, run: Callable[["Past"], Result]) -> Result:
        """A rerun in the past. It is told which, and raises `Unrepeated` if it goes another way."""
        try:
            with self._revisited():
                return run(self)
        except Unrepeated:
            if not self.changed():
                raise
        # The first run may have made something that it must find, such as a layer's weights.
        with (present := self.now())._revisited():
            return run(present)

    @contextlib.contextmanager
    def _revisited(self) -> Iterator[None]:
        """A block that finds the places as they were, and whose own changes to them are undone."""
        changed = self.changed()
        with self._restored(changed):
            try:
                yield
            finally:
                Past(list(set(filter(self._may_write, self.places)).difference(changed))).put_back()

    def run_rule(self, rule: Callable[[], Result]) -> Result:
        """The result of `rule` in the past. Its effects, such as a running total, are real."""
        if not (self.places or self.variables):
            return rule()
        changed = self.changed()
        with self._restored(changed):
            earlier = [_Earlier(self.variables)] if self.variables else []
            result = current().extended(earlier).run(rule)
            written = list(filter(self._may_write, self.changed()))
            if is_misplaced := not set(written).isdisjoint(changed):
                Past(written).put_back()
        if is_misplaced:
            # It wrote to something that has moved on, so its effects need a run of their own.
            with contextlib.suppress(Exception):
                rule()
        # The other calls share these records, and must not take a rule's own state for a change.
        for place in set(written).difference(changed):
            _read_again(place)
        return result

    def _may_write(self, place: Place) -> bool:
        return self.stored is None or type(place) not in (Cell, Entry) or place.name in self.stored

    def _restored(self, places: list[Place]) -> contextlib.ExitStack:
        def undo(place: Place, bring_present: Callable[[], None]) -> None:
            if self._may_write(place) or place.is_unchanged():
                bring_present()

        with contextlib.ExitStack() as undoing:
            for place in places:
                undoing.callback(undo, place, place.restore())
            return undoing.pop_all()


class _Earlier(Handler):
    """Lets a rule read variables as they were at its call."""

    def __init__(self, values: dict[Variable, Any]) -> None:
        self.values = values

    def read_variable(self, variable: Variable, snapshot: Tensor) -> Tensor:
        return wrap(self.values[variable], snapshot._key) if variable in self.values else snapshot


def _value_of(variable: Variable) -> Any:
    """Its present value, in a trace too, without a read that a tape would notice."""
    tracer = current().tracer
    return variable._value if tracer is None else tracer.read_variable(variable, wrap(None))._value


def _read_again(place: Place) -> Place:
    place.value = place.read()
    return place
