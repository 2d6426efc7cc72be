"""Running a block of the user's as a trial: traced into a body, with all its changes taken back."""

import gc
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tapelib.core.chain import CURRENT, EMPTY, current
from tapelib.core.opaque import is_scalar
from tapelib.core.operands import SCALARS, as_tensor
from tapelib.core.storage import Storage, memory_order
from tapelib.core.tensor import Tensor, wrap
from tapelib.following.drivers.scope import Scope
from tapelib.following.state.contents import Elements, Length, Members
from tapelib.following.state.journal import Journal
from tapelib.following.state.locating import ListItem
from tapelib.following.state.places import UNBOUND, ClosureCell, SavedPlace
from tapelib.following.twins import twins_so_far
from tapelib.graph.statements.draws import Draws
from tapelib.graph.statements.identities import Home, Identity, Rivals
from tapelib.graph.statements.values import Held, NoGraph, containers, held
from tapelib.graph.tracing.data_errors import run_only_for_errors
from tapelib.graph.tracing.traced import Traced
from tapelib.graph.tracing.tracer import Tracer
from tapelib.ops.aliasing.adoption import adopt, adoption_of, root_of, watchers_of
from tapelib.ops.aliasing.watching import settled_buffer
from tapelib.ops.declaring.registry import op_named
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing.weak import WeakKeys

# An odd number with no pattern, so that the sums of its powers do not meet.
_STRIDE = np.int64(0x2545_F491_4F6C_DD1D)


class _Journal(Journal):
    """It stops the block before that does what cannot be taken back."""

    def __init__(self, parent: Any, looping: bool) -> None:
        super().__init__(parent)
        # By the id of a list: that, and how many of its last items from before the block are read.
        self.tails: dict[int, tuple[list[Any], int]] = {}
        self._looping = looping

    def read_item(self, container: Any, index: Any) -> None:
        """`ys[-1]`, of a list that a loop adds to, is a variable like any other."""
        is_tail = (
            self._looping
            and type(container) is list
            and type(index) is int
            and -len(container) <= index < 0
        )
        if not (is_tail and self.is_outside(container)) or (
            self.parent and self.root().is_outside(container)
        ):
            super().read_item(container, index)
        elif (depth := -index - len(self.logs.get(id(container), (container, ()))[1])) > 0:
            self.tails[id(container)] = (
                container,
                max(depth, self.tails.get(id(container), (0, 0))[1]),
            )
            self.mark(container[index])
            if self.parent is not None:
                self.parent.read_item(container, index)

    def give_up(self, reason: str) -> NoReturn:
        raise NoGraph(reason)

    def consume(self, how: str) -> NoReturn:
        raise NoGraph(how)

    ask_world = consume

    def advance(self, place: SavedPlace, name: str, operand: Any) -> None:
        # How often it would be counted is not known.
        self.read(place)
        self.write(place)

    def append(self, container: Any, items: Any) -> None:
        # The journals around it hear of the items once they are those of all the steps.
        Journal.append.__wrapped__(self, container, items)  # type: ignore[attr-defined]


class _Before(NamedTuple):
    """The fields of a storage that a write changes."""

    buffer: Tensor
    in_memory_order: bool
    watches: Any
    settled: int
    writes: int


class _Tracer(Tracer):
    def __init__(self, looping: bool) -> None:
        super().__init__(looping)
        self.before: WeakKeys[Storage, _Before] = WeakKeys()
        self.twins = twins_so_far()
        # The parameters that stand for variables, and whether it has written to one.
        self.state: set[int] = set()
        self.has_written_state = False
        # Whether a loop around the block could be unrolled, and the most rounds that they all have.
        self.may_unroll: bool = getattr(current().tracer, "may_unroll", False)
        self.rounds: int = getattr(current().tracer, "rounds", 1)
        # It differs between any two rounds of the loops around the block.
        self.clock: Any = getattr(current().tracer, "clock", np.int64(0))

    def before_write(self, storage: Storage) -> None:
        value = storage.buffer._value
        self.has_written_state |= (
            type(value) is Traced
            and value.id in self.state
            and storage.rivals is not None
            and self.before.get(storage) is None
        )
        if self.before.get(storage) is None and not (type(value) is Traced and value.owner is self):
            self.before[storage] = _Before(*[getattr(storage, name) for name in _Before._fields])
            storage.exclusive = False


def set_contents(storage: Storage, buffer: Tensor) -> None:
    """A write of the whole array. The buffer has its axes in memory order."""
    if (tracer := current().tracer) is not None:
        tracer.before_write(storage)
    if is_scalar(buffer._value):
        buffer = as_tensor(buffer[...])
    storage.buffer, storage.in_memory_order, storage.exclusive, storage.watches = (
        buffer,
        True,
        False,
        (),
    )
    storage.version += 1
    storage.writes += 1


def storage_at(home: Home) -> Storage:
    """A plain array gets a tensor behind it."""
    if type(owner := home.present()) is np.ndarray and adopt(owner) is owner:
        raise NoGraph(f"writes to an array of {owner.dtype} that cannot hold traced values")
    return home.present()


def _rearranged(place: SavedPlace) -> NoGraph:
    return NoGraph(f"changes a {type(place.owner).__name__} in more than its items")


class Pass:
    """One run of a block. Between `begin` and `end` its tracer is the current one."""

    def __init__(self, scope: Scope, looping: bool) -> None:
        self.scope, self._outer, self.tracer = scope, current(), _Tracer(looping)
        self.given: list[int] = []
        self.draws = Draws(self.tracer)
        # The places at the ends of lists, which the next round finds after this one's items.
        self.tails: set[Any] = set()
        self.variables = scope.variables()
        # What it has left: by the addresses of places, in arrays from outside, and at the ends of
        # lists. The places are as they were before it.
        self.held: dict[Any, Held] = {}
        self.places: dict[Any, SavedPlace] = {}
        self.written: list[tuple[Home, Tensor]] = []
        self.appended: list[tuple[Any, list[Held]]] = []
        # The containers from outside that it has put in a place, and those that it has appended.
        self.moved: list[Any] = []
        self.logged: list[Any] = []
        # The ids of all twins at its end, and those of the twins that are from outside.
        self.twin_ids: set[int] = set()
        self.older_twins: list[Any] = []
        self._set: set[Any] = set()
        self.unchanged: set[Any] = set()
        # Whether it has written to an array that is a parameter.
        self.has_written_state = False

    def begin(self) -> None:
        self.journal = journal = self.tracer.journal = _Journal(
            self._outer.journal, self.tracer.looping
        )
        journal.on_draw = self.draws.stand_in if self.tracer.looping else None
        cells = self.scope.all_cells()
        journal.mark(*cells, *[ClosureCell(cell).value for cell in cells])
        for place in self.scope.globals():
            journal.know_globals(place.owner)
            journal.write(place)
        for place in self.variables.values():
            journal.writes[place.address] = journal.originals[place.address] = place
        CURRENT.set(self.tracer.chain(for_user=True))

    def parameters(self, types: Sequence[ArrayType]) -> list[Tensor]:
        made = [self.tracer.parameter(like, "state") for like in types]
        self.given += [parameter.id for parameter in made]
        self.tracer.state.update(self.given)
        return list(map(wrap, made))

    def tick(self, number: Tensor) -> None:
        self.tracer.clock = as_tensor(self.tracer.clock) * _STRIDE + number + 1

    def put(self, place: SavedPlace, value: Any) -> None:
        self.journal.writes.setdefault(place.address, place)
        self.journal.originals.setdefault(place.address, place)
        self._set.add(place.address)
        if value is not place.read():
            place.write(value)

    def end(self, names: Collection[str]) -> None:
        """Note what these variables hold, and the other places that were `put` or have changed."""
        try:
            self._note(names)
        finally:
            self.undo()
        homes = [home for home, _ in self.written]
        if any(home.reference() is not None and not self._is_outside(home) for home in homes):
            # Only a collection tells an array that a cycle holds from one that others can reach.
            gc.collect()
        self.written = [pair for pair in self.written if pair[0].reference() is not None]
        self.has_written_state = self.tracer.has_written_state
        del self.journal

    def _is_outside(self, home: Home) -> bool:
        owner = home.reference()
        arrays = [x for x in self.journal.outside.values() if isinstance(x, np.ndarray)]
        views = [x._view for x, _, _ in self.journal._tensors.values() if x._view]
        return any(x.storage is owner for x in views) or any(root_of(x) is owner for x in arrays)

    def _note(self, names: Collection[str]) -> None:
        journal, tracer = self.journal, self.tracer
        journal.check_generators()
        own = {place.address: name for name, place in self.variables.items()}
        wholes: dict[int, Members] = {}
        for address, place in list(journal.originals.items()):
            # After such as `reverse`, a write does not find what the other path has there.
            whole = wholes.get(id(place.owner))
            if whole and address in journal.writes and not whole.had(place):
                raise _rearranged(place)
            if type(place) is Members:
                wholes[id(place.owner)] = place
            if (
                own[address] in names
                if address in own
                else address in self._set or not place.is_unchanged()
            ):
                if address in journal.writes:
                    self._note_place(place)
                elif type(place) is Elements and not adoption_of(place.owner):
                    root = root_of(place.owner)
                    self.written.append(
                        (Home(weakref.ref(root)), as_tensor(root.transpose(memory_order(root))))
                    )
                elif not (type(place) is Elements or self._is_accounted_for(place)):
                    raise _rearranged(place)
        self.appended = [
            (log, list(map(self._held, items))) for log, items in journal.logs.values()
        ]
        self.logged = self._older(
            containers(tuple(x for _, items in journal.logs.values() for x in items))
        )
        self.twin_ids, self.older_twins = (
            set(tracer.twins),
            self._older(twin.container for twin in tracer.twins.values()),
        )
        for log, depth in journal.tails.values():
            added = len(journal.logs.get(id(log), (log, ()))[1])
            for position in range(len(log) - added - depth, len(log) - added) if added else ():
                place = journal.originals.get((last := ListItem(log, position)).address, last)
                self.places[place.address], self.held[place.address] = (
                    place,
                    self._held(log[position + added]),
                )
                self.tails.add(place.address)
        adopted = {adoption.storage: adoption.root for adoption in tracer.adoptions or ()}
        for storage, before in tracer.before.items():
            if storage.writes > before.writes:
                home = Home(adopted.get(storage) or weakref.ref(storage))
                self.written.append((home, as_tensor(settled_buffer(storage))))
        # A plain write before the adoption is in its tensor, but has to be taken back too.
        for adoption in tracer.adoptions or ():
            if tracer.before.get(adoption.storage) is None and self._was_changed(adoption):
                self.written.append(
                    (Home(adoption.root), as_tensor(settled_buffer(adoption.storage)))
                )
        # A write that went unseen would be taken back with the block, and never be found.
        for home, _ in self.written:
            for watcher in watchers_of(home.present()):
                watcher.before_adoption()

    def _is_accounted_for(self, whole: SavedPlace) -> bool:
        """Whether a container has changed only by what was reported, item by item."""
        if type(whole) is Length:
            return whole.address not in self.journal.reads
        places = whole.replaced() if type(whole) is Members else None
        return places is not None and all(place.address in self.journal.writes for place in places)

    def _was_changed(self, adoption: Any) -> bool:
        records = [x for x in self.journal.originals.values() if type(x) is Elements]
        root = adoption.root()
        return any(
            root_of(x.owner) is root
            and (
                x.owner is not root or not np.array_equal(x.value, adoption.before, equal_nan=True)
            )
            for x in records
        )

    def _note_place(self, place: SavedPlace) -> None:
        self.places[place.address], self.held[place.address] = (
            place,
            self._held(value := place.read()),
        )
        if value is place.value:
            self.unchanged.add(place.address)
        elif value is not UNBOUND:
            self.moved += self._older(containers(value))

    def _older(self, found: Iterable[Any]) -> list[Any]:
        return [x for x in found if id(x) in self.journal.outside]

    def _held(self, value: Any) -> Held:
        """An array that the block has made is another one in each round."""
        self.journal.look_into_nest(value)
        found = held(value)
        leaves = list(found.leaves)
        for place, (_, identity) in enumerate(leaves):
            if identity is not None:
                is_traced = isinstance(identity.tag, Tensor)
                tag = identity.tag if is_traced else self._tag_in_this_round(identity)
                homes = list(map(self._lasting, identity.homes))
                leaves[place] = leaves[place]._replace(identity=Identity(homes, tag))
        return found._replace(leaves=leaves)

    def _lasting(self, home: Home) -> Home:
        """The tensor behind a plain array that the block has adopted goes with the block."""
        for adoption in self.tracer.adoptions or ():
            if adoption.storage is home.reference() and (root := adoption.root()) is not None:
                return home._replace(reference=weakref.ref(root))
        return home

    def _tag_in_this_round(self, identity: Any) -> Any:
        owner = identity.homes[0].reference()
        value = owner.buffer._value if type(owner) is Storage else None
        is_made = (
            type(value) is Traced
            and value.owner is self.tracer
            and self.tracer.before.get(owner) is None
        )
        is_made = is_made or (type(owner) is np.ndarray and not self._is_outside(identity.homes[0]))
        if not (is_made and isinstance(self.tracer.clock, Tensor)):
            return identity.tag
        tag = self.tracer.clock * _STRIDE + identity.tag
        if type(owner) is Storage and owner.rivals is not None and not owner.rivals.homes:
            owner.rivals = Rivals(tag)
        return tag

    def undo(self) -> None:
        journal, tracer = self.journal, self.tracer
        tracer.finished, tracer.journal = True, None
        try:
            EMPTY.run(tracer.run_checks)
        finally:
            CURRENT.set(self._outer)
            for storage, before in tracer.before.items():
                for name, value in before._asdict().items():
                    setattr(storage, name, value)
                storage.version, storage.exclusive = storage.version + 1, False
            adoptions, tracer.adoptions = list(tracer.adoptions or ()), None
            for adoption in adoptions:
                adoption.end(adoption.before)
            for place in (*journal.generators.values(), *reversed(journal.originals.values())):
                if place.can_be_put_back and not place.is_unchanged():
                    place.put_back()
            journal.logs.clear()

    def outputs(self, values: Sequence[Any], types: Sequence[ArrayType]) -> list[int]:
        found = []
        for value, like in zip(values, types, strict=True):
            value = np.array(value, like.dtype)[()] if type(value) in SCALARS else value
            found.append(
                self.tracer.cast(
                    self.tracer.traced(wrap(value) if type(value) is not Tensor else value),
                    like.dtype,
                ).id
            )
        # Whether a result of the statement is going to be used is not known yet.
        nodes, types_of = list(self.tracer.nodes), self.tracer.body(()).types()
        raising = [node.outputs[0] for node in nodes if "raises" in node.op.traits]
        for value in dict.fromkeys([*raising, *run_only_for_errors(nodes, found)]):
            self.tracer.add(op_named("keep"), [value], (), [types_of[value]])
        return found
