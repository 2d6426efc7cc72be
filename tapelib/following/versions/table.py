"""The table of versions."""

from collections.abc import Callable
from typing import Any, TypeVar

from tapelib.core.overrides import OPERATIONS, load

Version = TypeVar("Version", bound=Callable[..., Any])

# By a function or a class: what takes its calls, if a derivative is at stake in them. That is so if
# an argument is, or is a nest with, a tracked or hidden Tensor or a number from `.item()` of one.
# By the function of a method, such as `np.ndarray.dot`: the same, with the instance coming first.
VERSIONS: dict[Any, Callable[..., Any]] = {}

# By the start of a module's name: the file here that declares its versions, and is slow to load.
_UNLOADED = {
    "math": "math_functions",
    "cmath": "math_functions",
    "statistics": "statistics_functions",
}


def version_of(*originals: Any) -> Callable[[Version], Version]:
    def declare(version: Version) -> Version:
        VERSIONS.update(dict.fromkeys(originals, version))
        return version

    return declare


def load_versions_for(module: str) -> None:
    for start in filter(module.startswith, list(_UNLOADED)):
        load(f"following.versions.{_UNLOADED[start]}")


def _may_have_version(callee: Any) -> bool:
    """Whether following its caller might get a tensor through it. None is an unknown callee."""
    module = str(getattr(callee, "__module__", None))
    if not module.startswith("scipy"):
        return True
    load_versions_for(module)
    return any(callee is original for original in list(VERSIONS))


OPERATIONS.may_have_version = _may_have_version
