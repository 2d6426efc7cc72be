"""Checking derivatives against finite differences, and transforms against the plain call.

`check_grads` needs NumPy alone, and `check_transforms` the extra `jit` for machine code.
`check_function` and `strategies` need Hypothesis, which is the extra `testing`.
"""

import typing as _typing

from tapelib.plumbing import extras as _extras
from tapelib.plumbing import forking as _forking
from tapelib.testing.check import InconclusiveWarning, check_grads
from tapelib.testing.generated_points import check_function
from tapelib.testing.transforms import check_transforms

__all__ = ["InconclusiveWarning", "check_function", "check_grads", "check_transforms"]

if _typing.TYPE_CHECKING:
    from tapelib.testing import strategies as strategies
else:

    def __getattr__(name: str) -> object:
        if name == "strategies":
            return _forking.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "strategies"] if _extras.is_installed("hypothesis") else __all__
