"""The tables in which a call is looked up. The files of `versions` fill them."""

from collections.abc import Callable
from typing import Any, TypeVar

Version = TypeVar("Version", bound=Callable[..., Any])

# By a function or a class: what takes its calls, if a derivative is at stake in them. That is so if
# an argument is, or is a nest with, a tracked or hidden Tensor or a number from `.item()` of one.
# By the Python function of a method: the same, with the instance coming first.
VERSIONS: dict[Any, Callable[..., Any]] = {}

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
# A call that is ready to be made.
Prepared = Callable[[], Any]
# It is asked about every call, with the callee, and gives None for one that needs nothing special.
Preparer = Callable[[Any, Arguments, Keywords], Prepared | None]
# By a function or a class; by the class of a method's instance; by that of a callable object.
PREPARERS: dict[Any, Preparer] = {}
METHOD_PREPARERS: dict[type, Preparer] = {}
CALLABLE_PREPARERS: dict[type, Preparer] = {}
# By the qualified name of the code, for a function that was made by `exec`.
GENERATED_PREPARERS: dict[str, Callable[[Any, Arguments, Keywords], Prepared]] = {}


def version_of(*originals: Any, table: Any = VERSIONS) -> Callable[[Version], Version]:
    def declare(version: Version) -> Version:
        table.update(dict.fromkeys(originals, version))
        return version

    return declare
