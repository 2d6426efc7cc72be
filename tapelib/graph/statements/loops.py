"""A `for` or a `while`, which runs round by round until it can be rolled into one node.

If that fails and the number of rounds is known, the loop is unrolled.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

from tapelib.core.causes import surface_refusal
from tapelib.core.chain import current
from tapelib.following.drivers.deciding import Plain, is_undecided, truth
from tapelib.following.drivers.scope import Scope, scope_of_expression
from tapelib.following.drivers.steps import (
    ENDLESS,
    FEW,
    Steps,
    is_finite,
    items_of,
    plain,
    steps_of,
    strong,
)
from tapelib.following.stakes import is_at_stake
from tapelib.following.state.places import ClosureCell
from tapelib.graph.statements.branches import Branch
from tapelib.graph.statements.results import (
    refuse,
)
from tapelib.graph.statements.rolling import NothingTraced, Rolling, Widens
from tapelib.graph.statements.values import NoGraph

# The first rounds often set up what the others find, so a loop has another chance after each.
_TRIES = 3


class _Guarded:
    """A round that happens only if the flag is set. `take` gives its item."""

    def __init__(self, scope: Scope, flag: Any, take: Callable[[], Any] = lambda: None) -> None:
        self._branch, self._takes = Branch(truth(flag), scope), [take]

    def __enter__(self) -> Any:
        self._branch.__enter__()
        return self._takes.pop()()

    def __exit__(self, *error: Any) -> bool:
        if is_dealt_with := self._branch.__exit__(*error):
            with self._branch:
                pass
        return is_dealt_with


def _unless_left(scope: Scope, item: Any) -> _Guarded:
    """A round that happens only if no earlier one has left the loop."""
    scope.facts = scope.facts._replace(skipped_by=6)
    return _Guarded(scope, scope.jump() == 0, lambda: item)


class _Driver:
    def __init__(self, scope: Scope, steps: Steps | None, test: str | None) -> None:
        self.scope, self.steps, self.test = scope, steps, test
        self.tracer = cast(Any, current().tracer)
        may_roll = self.tracer and self.tracer.collector.may_roll
        self.tries = _TRIES if may_roll and scope.facts.may_trace else 0
        self.nodes, self.may_peel = self._count_nodes(), True

    def _count_nodes(self) -> int:
        return len(self.tracer.nodes) if self.tracer else 0

    def is_worth_a_try(self, number: int) -> bool:
        """Whether its rounds are seen, or are likely, to add to the graph."""
        if not self.tries:
            return False
        if number:
            return self._count_nodes() > self.nodes
        return any(is_at_stake(ClosureCell(cell).value) for cell in self.scope.all_cells())

    def roll(self, number: int, must: bool) -> Any:
        """Gives the passes, and returns whether that is the end of the loop."""
        tries, self.tries = self.tries, max(self.tries - 1, 0)
        try:
            rolling = Rolling(self.scope, self.steps, self.test, number, not must, self.may_peel)
            yield from rolling.passes()
        except NothingTraced:
            self.nodes, self.tries = self._count_nodes(), self.tries + bool(not number)
            return False
        except Widens:
            self.tries, self.may_peel = tries, False
            return False
        except Exception as error:
            if must and isinstance(error, NoGraph):
                refuse("A loop", self.scope, error)
            if must:
                surface_refusal(error)
                if (journal := current().journal) is not None:
                    # Only the function knows whether the loop has any round to raise it in.
                    journal.root().catches = True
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
        if not (yield from driver.roll(0, must=True)):
            yield _Guarded(scope, strong(steps.length) > 0, functools.partial(steps.at, 0))
            yield from driver.roll(1, must=True)
        return
    items = items_of(iterable)
    for number in itertools.count():
        if type(jump := scope.jump()) is int and jump:
            return
        is_open = is_undecided(jump)
        left = ENDLESS if steps is None else steps.length - number
        must = is_open and left > FEW and (driver.tracer is None or left > ENDLESS // 2)
        is_tried = steps is not None and left > FEW and (must or driver.is_worth_a_try(number))
        if is_tried and (yield from driver.roll(number, must)):
            return
        if is_open and steps is None and not is_finite(iterable):
            refuse("A jump", scope, NoGraph(f"leaves a loop over a {type(iterable).__name__}"))
        try:
            round_ = _unless_left(scope, next(items)) if is_open else Plain(True, next(items))
        except StopIteration:
            break
        yield round_
    if steps is None and number > FEW and driver.is_worth_a_try(number):
        driver.note(f"it goes through a {type(plain(iterable)).__name__}, not a range or an array")


def while_loop(test: str, scope: Scope) -> Iterator[Any]:
    driver = _Driver(scope, None, test)
    for number in itertools.count():
        if (goes_on := scope[test]) is False:
            return
        if goes_on is not True and not scope.facts.may_trace:
            goes_on = bool(goes_on)
        must = goes_on is not True
        if (must or (number >= FEW // 2 and driver.is_worth_a_try(number))) and (
            yield from driver.roll(number, must)
        ):
            return
        yield _Guarded(scope, goes_on) if must else Plain(True)


def folded(count: Any, step: Callable[[Any, Any], Any], value: Any) -> Any:
    """`for k in range(count): value = step(k, value)`, for tapelib's own use. It may write."""
    if type(count) is int and count <= FEW:
        return functools.reduce(lambda x, number: step(number, x), range(count), value)
    rolling = Rolling(scope_of_expression(lambda: value), Steps(count, strong, tuple), None, 0)
    with contextlib.suppress(NothingTraced):
        for trial in rolling.passes():
            with trial as number:
                value = step(number, value)
        return value
    return functools.reduce(lambda x, number: step(number, x), range(count), value)
