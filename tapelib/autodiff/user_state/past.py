"""Running the user's code again, or later, on the state that it would have found earlier.

A closure holds variables, not values: by the backward pass a loop variable has moved on, a buffer
has been refilled and a generator has been drawn from. So what the code can reach is noted at the
call, and whatever has changed since is put back for as long as the code runs.
"""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from tapelib.autodiff.user_state.reach import Reach, SearchOptions, has_company
from tapelib.autodiff.user_state.visits import Visit, visited
from tapelib.core.chain import Handler, current
from tapelib.core.keys import Key
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.errors import StateError
from tapelib.following.state.places import (
    UNBOUND,
    Binding,
    ClosureCell,
    DictContents,
    GeneratorState,
    InstanceSlot,
    ListContents,
    SavedPlace,
    TensorState,
)

Result = TypeVar("Result")

_FOR_RULE = SearchOptions(tallies=False)
# A function often closes over a whole data set or model and uses a small part, which must not cost
# a pass over all of it. A rerun can do without the rest, since it is checked.
_FOR_RERUN = SearchOptions(own_state=True, most_bytes=1 << 20, most_objects=500, most_items=500)
_FOR_REHEARSAL = SearchOptions(own_state=True, logs=True)
_SETTINGS = (int, float, str, np.number, np.bool_, type(None))


class _Underway(threading.local):
    # The visits of the reruns that this thread is in, from the outside in.
    reruns: tuple[Visit, ...] = ()
    is_rehearsal = False


_underway = _Underway()


class Unrepeated(StateError):
    """A rerun was another computation than the first run."""


class Past:
    def __init__(self, places: list[SavedPlace], reach: Reach | None = None) -> None:
        self.places = places
        # The names that the code binds. If another changes while it runs, some other thread did it.
        self._stored = reach.stored if reach else set()
        self._files = reach.files if reach else set()
        self._unfilled = reach.unfilled if reach else []
        # For a rule. A rerun may assign between its reads, and has a history of its own.
        self.variables: dict[Variable, Any] = {}
        self._own_names: set[str] = set()
        self._rules: Sequence[Any] = ()
        # True for a call that a checkpoint has made again.
        self._is_replayed = False
        # What the rule's function reads, by address, and None if that function is not known.
        self._of_function: set[Any] | None = None

    @classmethod
    def for_rerun(cls, *roots: Any) -> "Past":
        """Take it before the first run."""
        reach = Reach(roots, _FOR_RERUN)
        return cls(reach.places, reach)

    @classmethod
    def for_rule(cls, *rules: Any, function: Sequence[Any] = ()) -> "Past":
        """Take it once the rules' `function` has run, which is given with its arguments.

        A name that is bound only later is left so.
        """
        reach = Reach(rules, _FOR_RULE)
        past = cls([place for place in reach.places if place.value is not UNBOUND], reach)
        past._rules, past._own_names, past._is_replayed = rules, reach.own_names(), _is_replaying()
        # One that the rule may assign to itself is its own state.
        assigns = not reach.attributes.isdisjoint({"assign", "assign_add", "assign_sub"})
        variables = [w for w in reach.variables if w.trainable or not assigns]
        if function and (variables or any(map(_may_hold_setting, past.places))):
            rule = getattr(rules[0], "__code__", None)
            read = Reach(function, SearchOptions(rule=rule, most_bytes=0))
            past._of_function, known = read.addresses(), set(map(id, read.variables))
            variables = [w for w in variables if w.trainable or w.shape or id(w) in known]
        past.variables = {w: _value_of(w) for w in variables}
        return past

    @classmethod
    @contextlib.contextmanager
    def rehearsal(cls, *roots: Any, sparing: Sequence[SavedPlace] = ()) -> Iterator[None]:
        """A block for calls that the user did not ask for. What they change is undone."""
        reach = Reach(roots, _FOR_REHEARSAL)
        places = [p for p in reach.places if not any(map(p.overlaps, sparing))]
        visit, before = cls(places, reach)._visit(), _underway.is_rehearsal
        try:
            _underway.is_rehearsal = True
            visit.enter()
            yield
        finally:
            _underway.is_rehearsal = before
            visit.leave()

    def changed(self) -> list[SavedPlace]:
        return [place for place in self.places if not place.is_unchanged()]

    def cached_since(self) -> list[tuple[Any, str]]:
        """The cached properties that have been filled, if they are all that has changed."""
        filled = [(instance, name) for instance, name in self._unfilled if name in vars(instance)]
        return filled if filled and len(self.changed()) == len(filled) else []

    def now(self) -> "Past":
        """The same places as they are at present."""
        present = copy.copy(self)
        present.places = [place if place.is_unchanged() else place.now() for place in self.places]
        return present

    def keep_only_changed(self) -> None:
        self.places = self.changed()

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
            if not isinstance(place, (ClosureCell, Binding))
            or key_id(place.read()) not in results
            or key_id(place.value) in inputs
        ]

    def tensor_values(self) -> list[Any]:
        return [place.value[0] for place in self.places if type(place) is TensorState]

    def tensor_keys(self) -> list[Key]:
        keys = [place.value[1] for place in self.places if type(place) is TensorState]
        return [key for key in keys if key is not None]

    def holds_plain_floats(self) -> bool:
        values = [place.value for place in self.places]
        arrays = [x for x in values if isinstance(x, (np.ndarray, np.generic, float, complex))]
        return any(np.asarray(x).dtype.kind in "fc" for x in arrays)

    def put_back(self) -> None:
        """Within a rerun, which will bring back the present."""
        for place in self.changed():
            if visited(place.address):
                place.put_back()

    def repeat(self, run: Callable[["Past"], Result]) -> Result:
        """A rerun in the past. It is told which, and raises `Unrepeated` if it goes another way."""
        try:
            return self._rerun(run)
        except Unrepeated:
            if not self.changed():
                raise
        # The first run may have made something that it must find, such as a layer's weights.
        return self.now()._rerun(run)

    def _rerun(self, run: Callable[["Past"], Result]) -> Result:
        visit, outer = self._visit(), _underway.reruns
        try:
            _underway.reruns = (*outer, visit)
            return visit.run(lambda: run(self))
        finally:
            _underway.reruns = outer

    def _visit(self) -> Visit:
        places = self.places
        if places and has_company(self._files):
            # The code's changes cannot be told from another thread's, which must not be lost. So
            # effects repeat, and only generators and the variables of enclosing functions go back.
            places = [
                p
                for p in places
                if type(p) is GeneratorState or (type(p) is ClosureCell and not self._may_write(p))
            ]
        return Visit(places, self._may_write)

    def run_rule(self, rule: Callable[..., Result], *args: Any) -> Result:
        """The result of `rule` in the past. Its effects, such as a running total, are real."""
        run, reruns = functools.partial(self._run_rule, lambda: rule(*args)), _underway.reruns
        if not (self._is_replayed and reruns) or _underway.is_rehearsal or _is_replaying():
            return run()
        # A checkpoint repeats the call, but the rule runs for the first time.
        addresses = {place.address for place in Reach(self._rules, _FOR_REHEARSAL).places}
        for visit in reruns:
            run = functools.partial(visit.in_present, addresses, run)
        try:
            _underway.reruns = ()
            return run()
        finally:
            _underway.reruns = reruns

    def _run_rule(self, rule: Callable[[], Result]) -> Result:
        if not (self.places or self.variables):
            return rule()
        chain = current().extended([_Earlier(self.variables)] if self.variables else [])
        changed = self.changed()
        steady = Past(list(set(filter(self._may_write, self.places)).difference(changed)))
        visit = Visit(self._outdated(changed), self._may_write)

        def run() -> tuple[Result, list[SavedPlace]]:
            return chain.run(rule), Past(list(filter(self._may_write, visit.places))).changed()

        try:
            result, written = visit.run(run)
            if written:
                # It wrote to something that has moved on, so that write needs a run of its own.
                with Past.rehearsal(*self._rules, sparing=written), contextlib.suppress(Exception):
                    current().extended([NoAssignments()]).run(rule)
            return result
        finally:
            # Other calls share these records, and must not take a rule's own state for a change.
            for place in () if _underway.is_rehearsal else steady.changed():
                place.value = place.read()

    def _outdated(self, changed: list[SavedPlace]) -> list[SavedPlace]:
        """Those that a rule must not see as they are now. A dict's keys are taken one by one."""
        found = []
        for place in changed:
            for part in place.replaced() if type(place) is DictContents else [place]:
                name = part.name.__name__ if type(part) is InstanceSlot else part.name
                if name not in self._own_names and not self._is_setting(part):
                    found.append(part)
        if found and has_company(self._files):
            return list(filter(self._is_only_read, found))
        return found

    def _is_only_read(self, place: SavedPlace) -> bool:
        """Otherwise other threads may be adding to it, and what they add would be lost."""
        if type(place) in (ClosureCell, Binding):
            return place.name not in self._stored
        has_grown = type(place) is ListContents and len(place.owner) != len(place.value)
        return not (self._stored or has_grown)

    def _is_setting(self, place: SavedPlace) -> bool:
        """Whether it is a flag or a number for the backward pass: the function does not read it,
        and no later call has found another value there, as it would in a loop.
        """
        return (
            self._of_function is not None
            and isinstance(place.value, _SETTINGS)
            and not place.is_superseded()
            and place.address not in self._of_function
        )

    def _may_write(self, place: SavedPlace) -> bool:
        return type(place) not in (ClosureCell, Binding) or place.name in self._stored


def _is_replaying() -> bool:
    return any(getattr(handler, "repeats", False) for handler in current().handlers)


def _may_hold_setting(place: SavedPlace) -> bool:
    return type(place) is DictContents or isinstance(place.value, _SETTINGS)


class NoAssignments(Handler):
    def assign_variable(self, variable: Variable, value: Any) -> bool:
        return True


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
