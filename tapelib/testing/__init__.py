"""Checking derivatives against finite differences.

`check_grads` needs NumPy alone. `check_function` and `strategies` need Hypothesis, which is the
extra `testing`.
"""

import importlib as _importlib
from typing import Any as _Any

from tapelib.testing._check import InconclusiveWarning, check_grads
from tapelib.testing._property import check_function

__all__ = ["InconclusiveWarning", "check_function", "check_grads"]


def __getattr__(name: str) -> _Any:
    if name == "strategies":
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
