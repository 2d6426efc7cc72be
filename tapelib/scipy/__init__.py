"""A drop-in for `scipy`, whose `special`, `linalg` and `stats` differentiate through tensors.

A call without tensors goes to SciPy. So does every other name, and SciPy's attempt to convert a
tracked tensor then raises.
"""

import typing as _typing

from tapelib.plumbing import extras as _extras
from tapelib.plumbing import forking as _forking

with _extras.needed("scipy", by="tapelib.scipy"):
    import scipy as _scipy

from tapelib.scipy import _aliases  # noqa: F401

if _typing.TYPE_CHECKING:
    from tapelib.scipy import linalg, special, stats

__all__ = ["linalg", "special", "stats"]


def __getattr__(name: str) -> _typing.Any:
    # Like SciPy's, the subpackages load on first use: `scipy.stats` alone takes about a second.
    if name in __all__:
        return _forking.import_module(f"{__name__}.{name}")
    if name.startswith("_") and name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_scipy, name)


def __dir__() -> list[str]:
    return dir(_scipy)
