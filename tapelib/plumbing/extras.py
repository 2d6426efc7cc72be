"""The optional dependencies, and the error for one that is missing."""

import contextlib
import importlib.util
from collections.abc import Iterator

from tapelib.errors import MissingExtraError
from tapelib.plumbing import forking

# As in pyproject.toml. The advice names these, since the command that installs an extra itself
# depends on where tapelib came from: a clone, a wheel or a git URL.
REQUIREMENTS = {
    "cluster": ["dask[array,distributed]>=2025.5"],
    "gpu": ["cupy-cuda12x[ctk]>=14.2"],
    "jit": ["llvmlite>=0.50", "scipy>=1.16"],
    "scipy": ["scipy>=1.16"],
    "testing": ["hypothesis>=6.100"],
}


@contextlib.contextmanager
def needed(extra: str, by: str) -> Iterator[None]:
    """A block that imports the packages of an extra, for the feature that `by` names."""
    try:
        with forking.importing():
            yield
    except ImportError as error:
        packages = " ".join(f'"{requirement}"' for requirement in REQUIREMENTS[extra])
        raise MissingExtraError(
            f"{by} needs the extra `{extra}` ({error}). Install it with: pip install {packages}",
            name=error.name,
        ) from error


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
