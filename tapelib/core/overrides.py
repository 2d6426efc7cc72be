"""The tables through which a Tensor finds tapelib's version of a NumPy call.

`tapelib.ops` and `tapelib.numpy` fill them, so the core need not import either.
"""

from collections.abc import Callable
from typing import Any

# By ufunc: what to call for `ufunc(*inputs)`, without keywords.
UFUNCS: dict[Any, Callable[..., Any]] = {}

# By NumPy function: an implementation with the same signature.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}

# By name: the operations on a tensor that NumPy has no function for, such as "getitem".
OPERATIONS: dict[str, Callable[..., Any]] = {}
