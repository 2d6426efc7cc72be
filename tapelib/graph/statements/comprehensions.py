"""A list comprehension, or the `sum` of a generator expression, as a `for` that may be rolled."""

from collections.abc import Callable
from typing import Any

from tapelib.core.chain import current
from tapelib.following.drivers.scope import scope_of_expression
from tapelib.graph.statements.loops import for_loop


def gathered(steps: Any, items_for: Callable[[Any], list[Any]]) -> list[Any]:
    found: list[Any] = []
    for step in for_loop(steps, scope_of_expression(lambda: (found, items_for), items_for)):
        with step as item:
            items = items_for((item,))
            if (journal := current().journal) is not None:
                journal.append(found, items)
            found.extend(items)
    return found


def summed(steps: Any, value: Any, with_term: Callable[[Any, Any], Any]) -> Any:
    scope = scope_of_expression(lambda: value, with_term)
    for step in for_loop(steps, scope):
        with step as item:
            [value] = with_term((item,), value)
    return value
