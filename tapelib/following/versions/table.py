"""The table of versions."""

from collections.abc import Callable
from typing import Any, TypeVar

from tapelib.core.overrides import load

Version = TypeVar("Version", bound=Callable[..., Any])

# By a function or a class: what takes its calls, if a derivative is at stake in them. That is so if
# an argument is, or is a nest with, a tracked or hidden Tensor or a number from `.item()` of one.
# By the function of a method, such as `np.ndarray.dot`: the same, with the instance coming first.
VERSIONS: dict[Any, Callable[..., Any]] = {}

# By the start of a module's name: the file here that declares its versions, and is slow to load.
_UNLOADED: dict[str, str] = {}


def version_of(*originals: Any) -> Callable[[Version], Version]:
    def declare(version: Version) -> Version:
        VERSIONS.update(dict.fromkeys(originals, version))
        return version

    return declare


def load_versions_for(module: str) -> None:
    for start in filter(module.startswith, list(_UNLOADED)):
        load(f"following.versions.{_UNLOADED[start]}")
