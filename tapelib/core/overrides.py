"""The tables through which a Tensor finds tapelib's version of a NumPy call.

`tapelib.ops` and `tapelib.numpy` fill them, so the core need not import either.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from tapelib.errors import InvalidTypeError
from tapelib.plumbing import forking

# By ufunc: what to call for `ufunc(*inputs)`, without keywords.
UFUNCS: dict[Any, Callable[..., Any]] = {}

# By ufunc: its differentiable op, which lets the arithmetic operators skip one call.
OPS: dict[Any, Any] = {}

# By NumPy function: an implementation with the same signature.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}


class UnsupportedOption(Exception):
    """Raised by one of `FUNCTIONS` for a call that it cannot serve. Its text names the option."""


class NotAnOperand(InvalidTypeError):
    """Text, None, a masked array or the like, where an op needs plain numbers."""


# By name: the operations on a tensor that NumPy has no function for, such as "getitem".
OPERATIONS: dict[str, Callable[..., Any]] = {}

# By name: the parts of tapelib that are imported on first use, being slow to load or optional.
LAZY = {
    "array_api": "tapelib.numpy._array_api",
    "debug": "tapelib.debug",
    "graph": "tapelib.graph",
    "runtime": "tapelib.runtime",
    "runtime hooks": "tapelib.runtime.hooks",
    "scipy": "tapelib.scipy",
    "scipy.special": "tapelib.scipy.special",
    "testing": "tapelib.testing",
}


def load(name: str) -> ModuleType:
    """One of `LAZY`. If another thread is importing it, the import system waits for that."""
    return forking.import_module(LAZY[name])
