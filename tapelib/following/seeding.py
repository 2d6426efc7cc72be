"""Which random generators would give each example of a `vmap` other numbers, as in a loop.

One *varies* unless the function is seen to put it into a state that is the same for all: by a seed,
by a stored state, or as the copy of a generator that stands still. The examples then share a draw.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.errors import StateError
from tapelib.following.reachable import reachable
from tapelib.following.state.places import GeneratorState, is_generator
from tapelib.following.tables import Arguments, Keywords, Prepared
from tapelib.plumbing.frames import user_line

_SEED_NAMES = frozenset({"random_state", "rng", "seed"})


def _bits_of(source: Any) -> Any:
    return getattr(source, "bit_generator", source)


def _state_of(generator: Any) -> int | None:
    return hash(GeneratorState(generator).value) if is_generator(generator) else None


class Seeding:
    """What one `vmap` knows of its *sources*: generators, and the seed sequences for them."""

    def __init__(self) -> None:
        # By id: the source, and whether it varies.
        self._verdicts: dict[int, tuple[Any, bool]] = {}
        # The states in which varying generators have been seen.
        self._states: set[int | None] = set()
        # By the state in which they began: the copies that are taken not to vary.
        self._copies: dict[int | None, list[Any]] = {}
        # By id: each generator that was drawn from for each example, and its state before that.
        self._starts: dict[int, tuple[Any, int | None]] = {}

    def varies(self, source: Any, by_default: bool = True) -> bool:
        return self._verdicts.get(id(_bits_of(source)), (source, by_default))[1]

    def varies_as_seed(self, seed: Any) -> bool:
        """Unlike a generator, a seed sequence is not changed by the generators made from it."""
        return seed is None or self.varies(seed, by_default=is_generator(seed))

    def note(self, source: Any, varies: bool) -> None:
        self._verdicts[id(_bits_of(source))] = source, varies
        if varies and is_generator(source):
            self._states.add(_state_of(source))

    def note_copy(self, generator: Any) -> None:
        state = _state_of(generator)
        self.note(generator, state in self._states)
        if state not in self._states:
            self._copies.setdefault(state, []).append(generator)

    def note_reset(self, generator: Any, earlier: int | None, is_seeded: bool | None) -> None:
        """`is_seeded` is None for a stored state, which may be one that this call has saved."""
        state = _state_of(generator)
        if self.varies(generator) and (is_seeded or state != earlier):
            self._states.add(earlier)
        self.note(generator, state in self._states if is_seeded is None else not is_seeded)

    def note_draw(self, generator: Any) -> None:
        """Before each example draws from it."""
        state = _state_of(generator)
        for copy in self._copies.pop(state, ()):
            if _state_of(copy) != state:
                raise _too_late(
                    f"from a generator after it has from a copy of that.\n  {user_line()}"
                )
            self.note(copy, True)
        self._starts.setdefault(id(_bits_of(generator)), (generator, state))
        self.note(generator, True)

    def note_drawn(self, generator: Any) -> None:
        self.note(generator, True)
        if _state_of(generator) == self._starts[id(_bits_of(generator))][1]:
            del self._starts[id(_bits_of(generator))]

    def finish(self) -> None:
        if any(_state_of(generator) == start for generator, start in self._starts.values()):
            raise _too_late("from a generator, and then puts its state back.")


def _too_late(what: str) -> StateError:
    return StateError(
        "vmap cannot tell in time whether its examples are to get the same random numbers. Draw "
        f"them beforehand, and pass them in. The function draws {what}"
    )


def watching(function: Any, args: Arguments, kwargs: Keywords, call: Prepared) -> Prepared:
    """A call that is not followed. If that drew, it would do so once for all the examples."""
    batches = [h.seeding for h in current().interceptors() if h.seeding and not h.in_loop]  # type: ignore[attr-defined]
    if not batches or "numpy.random" not in sys.modules:
        return call
    generators = list(filter(is_generator, (*args, *kwargs.values())))
    if _seed_parameters(function):
        generators.append(np.random.random.__self__)  # type: ignore[attr-defined]
    generators = [x for x in generators if any(known.varies(x) for known in batches)]

    def checked() -> Any:
        before, result = list(map(_state_of, generators)), call()
        if before != list(map(_state_of, generators)):
            raise StateError(
                f"{getattr(function, '__qualname__', function)} draws random numbers in code that "
                "is not followed, and so would give all the examples of a vmap the same. Draw "
                f"beforehand, and map over the draws.\n  {user_line()}"
            )
        return result

    return checked if generators else call


def seedings() -> list[Seeding]:
    return [handler.seeding for handler in current().interceptors() if handler.seeding]


def reset(generator: Any, change: Callable[[], Any], is_seeded: bool | None = None) -> Any:
    """`change()`, which gives the generator another state."""
    if (journal := current().journal) is not None and journal.is_shared(generator):
        journal.consume("sets the state of a random generator")
    if not (listening := seedings()):
        return change()
    earlier, result = _state_of(generator), change()
    for seeding in listening:
        seeding.note_reset(generator, earlier, is_seeded)
    return result


def copying(make: Callable[[], Any], originals: Any) -> Any:
    """`make()`, whose result may hold copies of generators."""
    if (journal := current().journal) is not None:
        for generator in filter(is_generator, reachable(originals, is_whole=is_generator)):
            if journal.is_shared(generator):
                journal.ask(functools.partial(_state_of, generator))
    result = make()
    if copies := list(_generators_in(result)):
        known = set(map(id, _generators_in(originals)))
        for seeding in seedings():
            for generator in copies:
                if id(generator) not in known:
                    seeding.note_copy(generator)
    return result


def _generators_in(value: Any) -> Iterator[Any]:
    return map(_bits_of, filter(is_generator, reachable(value, is_whole=is_generator)))


def may_draw(callee: Any, args: Arguments, kwargs: Keywords) -> bool:
    """Whether a function or class of SciPy's takes a seed, and a trace or `vmap` must look inside.

    A class that gets none keeps the global generator, unless it calls the parameter `rng`.
    """
    if current().interceptor is None:
        return False
    is_class = isinstance(callee, type)
    places = _seed_parameters(callee.__init__ if is_class else callee)
    if not is_class or "rng" in places:
        return bool(places)
    given = (kwargs.get(name, (None, *args, *[None] * n)[n]) for name, n in places.items())
    return any(seed is not None for seed in given)


def _seed_parameters(function: Any) -> dict[str, int]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return {} if code is None else _seeds_of(code)


@functools.lru_cache(maxsize=4096)
def _seeds_of(code: Any) -> dict[str, int]:
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {name: place for place, name in enumerate(names) if name in _SEED_NAMES}
