"""The journal of a trace: what each of Python's operations means for its records."""

import collections
import functools
import os
import random
import sys
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any, Self

import numpy as np

from tapelib.core.opaque import refuse_traced_text
from tapelib.core.operands import SCALARS
from tapelib.following.copies import Origin, origin_of_class
from tapelib.following.state.contents import CONTAINERS, Answer
from tapelib.following.state.ledger import Ledger, in_each
from tapelib.following.state.locating import ListItem, attribute_place, item_place, own_dict
from tapelib.following.state.places import ClassAttribute, GeneratorState, SavedPlace
from tapelib.plumbing import nest


class Journal(Ledger):
    def __init__(self, parent: Self | None) -> None:
        super().__init__(parent)
        # True if the function may catch an error that depends on the data.
        self.catches = False
        # What turns a draw into an input of the graph. It is given the draw's generator and maker.
        self.on_draw: Callable[[Any, Callable[[], Any]], Any] | None = None
        # The ids of what the function got for its arguments, and whether it asks which those are.
        self.stand_ins: Collection[int] = ()
        self.asks_identity = False

    def serves_whole_trace(self) -> bool:
        """False for that of a block or a solver's callback, which are of other classes."""
        return type(self) is Journal and self.parent is None

    def tell_apart(self, *pair: Any) -> None:
        """Hear that one is not the other. What they stand for may be."""
        are_given = [id(x) in self.stand_ins for x in pair]
        self.asks_identity |= any(are_given) and all(
            (is_given or id(x) in self.outside)
            and (hasattr(type(x), "__array__") or not nest.is_leaf(x))
            for x, is_given in zip(pair, are_given, strict=True)
        )

    @in_each
    def enter(self, function: types.FunctionType) -> None:
        """Hear that a function is about to run, followed."""
        if id(function) in self.outside and self.is_new(function, "entered"):
            self.guard(Answer(functools.partial(getattr, function, "__code__")))
            if function.__defaults__:
                self.guard(Answer(functools.partial(getattr, function, "__defaults__")))
            if function.__kwdefaults__:
                self.mark(function.__kwdefaults__)
                self.look_into(function.__kwdefaults__)

    def ask(self, question: Callable[[], Any]) -> None:
        """Depend on what a function without effects gives."""
        self.depend_on(Answer(question))

    def query(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Call a function that has a cache, whose result is outside from then on."""
        self.use((args, kwargs))
        self.ask(question := functools.partial(function, *args, **kwargs))
        return question()

    # Attributes

    def read_member(self, bases: tuple[type, ...], name: str) -> None:
        for base in bases:
            if origin_of_class(base) is Origin.ANYBODYS:
                self.read(ClassAttribute(base, name))
            if name in vars(base):
                break

    @in_each
    def open(self, instance: Any) -> None:
        """The dictionary of an object that is outside is outside too. Its class can change."""
        if self.is_outside(instance) and (stored := own_dict(instance)) is not None:
            self.outside[id(stored)] = stored
        is_anybodys = (
            id(instance) in self.outside and origin_of_class(type(instance)) is Origin.ANYBODYS
        )
        if is_anybodys and self.is_new(instance, "class"):
            self.guard(Answer(functools.partial(type, instance)))

    def place_for_attribute(self, instance: Any, name: str) -> SavedPlace | None:
        self.open(instance)
        return attribute_place(instance, name)

    def read_attribute(self, instance: Any, name: str, found: Any) -> None:
        """`found` is what its class has under that name."""
        if type(instance) in SCALARS or type(instance) in (super, np.ndarray):
            return
        if isinstance(instance, type):
            self.read_member(instance.__mro__, name)
        elif (place := self.place_for_attribute(instance, name)) is not None:
            self.read(place)
        elif type(instance) in weakref.ProxyTypes or (
            isinstance(found, types.GetSetDescriptorType) and not name.startswith("__")
        ):
            self.use(instance)

    def write_attribute(self, instance: Any, name: str, found: Any) -> None:
        if (place := self.place_for_attribute(instance, name)) is None:
            self.use(instance)
        else:
            self.write(place)

    # Items

    def place_for_item(self, container: Any, index: Any) -> SavedPlace | None:
        refuse_traced_text(index)
        place = item_place(container, index)
        if type(place) is ListItem and index < 0:
            self.measure(container)
        return place

    def read_item(self, container: Any, index: Any) -> None:
        if (place := self.place_for_item(container, index)) is not None:
            self.read(place)
        elif isinstance(container, (*CONTAINERS, tuple)):
            self.look_into(container)
        elif container is os.environ:
            self.ask(functools.partial(os.environ.get, index))
        else:
            self.use(container)

    def write_item(self, container: Any, index: Any, is_deletion: bool = False) -> None:
        if (place := self.place_for_item(container, index)) is None:
            self.read_item(container, index)
        elif is_deletion and type(place) is ListItem:
            self.look_into(container)
        else:
            self.write(place)

    def look_into_nest(self, value: Any) -> None:
        if not nest.is_leaf(value) and value is not None:
            self.look_into(value)
            for child in nest.named_children(value).values():
                self.look_into_nest(child)

    def call_on_container(self, container: Any, name: str, args: tuple[Any, ...]) -> None:
        is_unbounded = not isinstance(container, collections.deque) or container.maxlen is None
        is_mapping = isinstance(container, dict) and args
        if isinstance(container, (dict, set)) and args:
            refuse_traced_text(args[0])
        if name in ("append", "extend") and len(args) == 1 and is_unbounded:
            self.append(container, args if name == "append" else args[0])
        elif name in ("get", "__getitem__", "__contains__") and is_mapping:
            self.read_item(container, args[0])
        elif name == "__setitem__" and args:
            self.write_item(container, args[0])
        else:
            for value in (container, *args):
                self.look_into(value)

    # Random generators

    def is_shared(self, generator: Any) -> bool:
        """Whether another call would find the generator in another state."""
        return id(generator) in self.outside or any(generator is g for g in _global_generators())

    def draw(self, generator: Any, make: Callable[[], Any]) -> Any:
        if not self.is_shared(generator):
            return make()
        if self.on_draw is None:
            self.consume("draws random numbers")
            return make()
        self.check_generators()
        drawn = self.on_draw(generator, make)
        # Several may share their bits.
        self.generators = {key: state.now() for key, state in self.generators.items()}
        return drawn

    @in_each
    def expose_global_generators(self) -> None:
        for generator in _global_generators():
            if id(generator) not in self.generators:
                self.generators[id(generator)] = GeneratorState(generator)

    def check_generators(self) -> None:
        if not all(state.is_unchanged() for state in self.generators.values()):
            self.consume("draws random numbers in code that is not followed")


def _global_generators() -> list[Any]:
    """Those whose methods the functions of `random` and `np.random` are."""
    modules = [random, sys.modules.get("numpy.random")]
    return [module.random.__self__ for module in modules if module is not None]
