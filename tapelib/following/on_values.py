"""SciPy's functions that have to see the values, say to look for NaN, in a trace or under `vmap`.

Such a function is called in each run of the graph, or for each example.
"""

import functools
from typing import Any

from tapelib.core.elsewhere import call_anyway
from tapelib.core.opaque import HiddenValueError
from tapelib.core.operands import is_numeric
from tapelib.following.stakes import resolved
from tapelib.following.tables import Arguments, Keywords, Prepared
from tapelib.plumbing import nest


def is_public_in_scipy(function: Any) -> bool:
    name = function.__qualname__
    return function.__module__.startswith("scipy.") and name.isidentifier() and name[0] != "_"


def or_on_values(
    attempt: Prepared, followed: functools.partial[Any], args: Arguments, kwargs: Keywords
) -> Any:
    """`followed` runs the function that is its one argument."""
    bunches: list[tuple[type, dict[str, Any]]] = []

    @functools.wraps(followed.args[0])
    def as_nest(*args: Any, **kwargs: Any) -> Any:
        result = followed(*args, **kwargs)
        if not (isinstance(result, tuple) and nest.own_extra_attributes(result)):
            return result
        # The others, such as the name of a test's alternative, do not depend on the data.
        numbers = {name: x for name, x in vars(result).items() if is_numeric(x)}
        others = {name: x for name, x in vars(result).items() if name not in numbers}
        bunches[:] = [(type(result), others)]
        return tuple(result), numbers

    try:
        return attempt()
    except TypeError as error:
        # A compiled step that wants an ndarray raises Python's own.
        if type(error) is not TypeError and not isinstance(error, HiddenValueError):
            raise
        found = call_anyway(as_nest, resolved(args), resolved(kwargs), error)
    if not bunches:
        return found
    [(kind, others)] = bunches
    result: Any = tuple.__new__(kind, found[0])
    vars(result).update(found[1] | others)
    return result
