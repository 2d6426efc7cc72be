"""What a call of a graph does besides returning results, to do what the plain call would.

A graph itself is pure. It gets further inputs, such as fresh draws and the present value of state
that the function advances, and has further outputs, which are written where the function put them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.core.opaque import is_python_number
from tapelib.core.operands import SCALARS, is_numeric
from tapelib.core.storage import view_of
from tapelib.core.tensor import Tensor
from tapelib.core.variable import Variable
from tapelib.following.stakes import ATOMS, is_at_stake, resolved
from tapelib.following.state.places import UNBOUND, GeneratorState
from tapelib.graph.calling.arguments import Path, StandIns, change_members, found_at, write_back
from tapelib.graph.statements.identities import identity_of
from tapelib.ops.aliasing.adoption import root_of
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.transforms.calling import export, ordinary

ALIASED = (
    "A traced function writes to an array or a container that shares its memory with another which "
    "it uses, and its graph takes the two for separate. Pass a copy."
)


class _Slot:
    """A leaf of a template, which each call fills."""

    def filled(self, arguments: Nest, outputs: Sequence[Any]) -> Any:
        raise NotImplementedError


class _Output(_Slot):
    def __init__(self, number: int, is_number: bool) -> None:
        self.number, self.is_number = number, is_number

    def filled(self, arguments: Nest, outputs: Sequence[Any]) -> Any:
        value = outputs[self.number]
        if is_at_stake(value):
            return value
        return export(value, True).item() if self.is_number else export(value, True)


class Argument(_Slot):
    def __init__(self, path: Path) -> None:
        self.path = path

    def filled(self, arguments: Nest, outputs: Sequence[Any]) -> Any:
        return found_at(self.path, arguments)


def argument_slot(given: StandIns, value: Any) -> _Slot | None:
    return Argument(given.paths[id(value)]) if id(value) in given.paths else None


class Fixed(_Slot):
    def __init__(self, value: Any) -> None:
        self.value = value

    def filled(self, arguments: Nest, outputs: Sequence[Any]) -> Any:
        return self.value


class Present(_Slot):
    """State that is an input of the graph, as it is before any effect."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self.read = read

    def filled(self, arguments: Nest, outputs: Sequence[Any]) -> Any:
        return self.read()


class _Either(_Slot):
    def __init__(self, *slots: _Slot) -> None:
        self.flag, self.if_true, self.if_false = slots

    def filled(self, arguments: Nest, outputs: Sequence[Any]) -> Any:
        chosen = self.if_true if self.flag.filled(arguments, outputs) else self.if_false
        return chosen.filled(arguments, outputs)


class Effects:
    def __init__(self) -> None:
        self.feeds: list[Callable[[], Any]] = []
        self.generators: list[Any] = []
        # The tensors for the further outputs, while the function is being traced, and their number.
        self.tensors: list[Any] = []
        self.count = 0
        # The arrays that a call writes to, and the captured ones that the graph holds copies of.
        self.targets: list[_Slot] = []
        self.others: list[_Slot] = []
        # The functions to call afterwards, and a template of the arguments for each.
        self.steps: list[Callable[..., Any]] = []
        self.templates: list[tuple[Nest, ...]] = []
        # While tracing: the objects to store that the function made, and that have no template.
        self.unrepeatable: list[Any] = []
        # And by id: the arrays that have a slot, and the containers and memory that are in use.
        self.templated: dict[int, tuple[Any, _Slot]] = {}
        self.claimed: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return bool(self.feeds or self.steps or self.count)

    @property
    def touch_surroundings(self) -> bool:
        return any(not given or type(given[0]) is not Argument for given in self.templates)

    # Making them

    def template(self, value: Any, slot_for: Callable[[Any], _Slot | None]) -> Nest:
        """`value`, with a slot for each leaf. `slot_for` knows those from outside."""
        if type(value) in ATOMS or value is UNBOUND or isinstance(value, Variable):
            return Fixed(value)
        if (slot := slot_for(value)) is not None:
            return slot
        if is_numeric(array := resolved(value, 1)):
            if id(value) not in self.templated:
                if (memory := memory_of(array)) is not None:
                    self._claim(memory, array)
                self.templated[id(value)] = value, self._unless_it_is_another(array, slot_for)
            return self.templated[id(value)][1]
        if (
            nest.is_leaf(value)
            or isinstance(value, nest.Wrapper)
            or nest.own_extra_attributes(value)
        ):
            self.unrepeatable.append(value)
            return Fixed(value)
        if not isinstance(value, tuple):
            self._claim(value, value)
        children = nest.named_children(value).items()
        parts = {name: self.template(child, slot_for) for name, child in children}
        return ordinary(nest.with_children(value, parts))

    def _unless_it_is_another(self, array: Any, slot_for: Callable[[Any], _Slot | None]) -> _Slot:
        """After a traced branch or loop it may be an array from outside, which must stay that."""
        slot: _Slot = self._output(array)
        rivals: Any = getattr(memory_of(array), "rivals", None)
        for home in rivals.homes if rivals else ():
            if (other := self.claimed.get(id(home.present()))) is not None:
                is_whole = home.is_exact and getattr(other, "shape", None) == array.shape
                if (
                    is_whole
                    and identity_of(array).homes[0].is_exact
                    and (its_slot := slot_for(other))
                ):
                    slot = _Either(
                        self._output(rivals.tag == identity_of(other).tag), its_slot, slot
                    )
                else:
                    self.unrepeatable.append(array)
        return slot

    def _claim(self, shared: Any, value: Any) -> None:
        """Each call would make two things of one that is stored twice, or with a view of it."""
        if id(shared) in self.claimed:
            self.unrepeatable.append(value)
        self.claimed[id(shared)] = shared

    def _output(self, array: Any) -> _Output:
        self.tensors.append(array)
        self.count += 1
        return _Output(self.count - 1, is_python_number(getattr(array, "_value", None)))

    def add(self, action: Callable[..., Any], *templates: Nest) -> None:
        self.steps.append(action)
        self.templates.append(templates)

    def add_write(self, target: _Slot, tensor: Tensor) -> None:
        self.targets.append(target)
        self.add(write_back, target, self._output(tensor))

    def add_changes_to(self, given: StandIns, slot_for: Callable[[Any], _Slot | None]) -> None:
        for path, tensor in given.written():
            self.add_write(Argument(path), tensor)
        for path, new, removed in given.changed():
            self.add(change_members, Argument(path), self.template(new, slot_for), Fixed(removed))

    # In each call

    def inputs(self) -> list[Any]:
        values = [resolved(feed()) for feed in self.feeds]
        return [np.asarray(x)[()] if type(x) in SCALARS else x for x in values]

    def generator_states(self) -> list[GeneratorState]:
        return list(map(GeneratorState, self.generators))

    def meet_aliases(self, arguments: Nest) -> bool:
        """Whether an array that is written to shares memory with another, unknown to the graph."""
        if not self.targets:
            return False
        arrays = [x for x in nest.leaves(arguments) if isinstance(x, (np.ndarray, Tensor))]
        arrays += [slot.filled(arguments, ()) for slot in self.others]
        targets = [slot.filled(arguments, ()) for slot in self.targets]
        return any(sum(_overlap(target, other) for other in arrays) > 1 for target in targets)

    def apply(self, arguments: Nest, outputs: Sequence[Any]) -> None:
        # All are found first, since one step may move what another refers to.
        filled = {x: x.filled(arguments, outputs) for x in set(nest.leaves(self.templates))}
        found = nest.map_leaves(filled.__getitem__, self.templates)
        for action, values in zip(self.steps, found, strict=True):
            action(*values)


def memory_of(array: Any) -> Any:
    """What it has in common with its views. None if it has none."""
    if isinstance(array, np.ndarray):
        return root_of(array)
    return array._view.storage if type(array) is Tensor and array._view else None


def _overlap(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is type(b) is Tensor and a._view and b._view and a._view.storage is b._view.storage:
        a, b = view_of(a).template, view_of(b).template
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and bool(np.shares_memory(a, b))
