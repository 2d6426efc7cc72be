"""SciPy's functions that have to see the values, say to look for NaN, in a trace or under `vmap`.

Such a function is called in each run of the graph, or for each example.
"""

import functools
from typing import Any

from tapelib.core.elsewhere import call_anyway
from tapelib.core.opaque import HiddenValueError
from tapelib.following.stakes import resolved
from tapelib.following.tables import Arguments, Keywords, Prepared


def is_public_in_scipy(function: Any) -> bool:
    name = function.__qualname__
    return function.__module__.startswith("scipy.") and name.isidentifier() and name[0] != "_"


def or_on_values(
    attempt: Prepared, followed: functools.partial[Any], args: Arguments, kwargs: Keywords
) -> Any:
    """`followed` runs the function that is its one argument."""
    kinds: set[type] = set()

    @functools.wraps(followed.args[0])
    def as_nest(*args: Any, **kwargs: Any) -> Any:
        # The results of `scipy.stats` are tuples that hold more in their attributes.
        if hasattr(result := followed(*args, **kwargs), "_extra_fields"):
            kinds.add(type(result))
            return tuple(result), vars(result)
        return result

    try:
        return attempt()
    except HiddenValueError as error:
        found = call_anyway(as_nest, resolved(args), resolved(kwargs), error)
    if not kinds:
        return found
    result: Any = tuple.__new__(kinds.pop(), found[0])
    vars(result).update(found[1])
    return result
