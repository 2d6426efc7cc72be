"""A drop-in for `numpy.testing`, whose assertions take any tensor for the array it stands for."""

import functools
from typing import Any

import numpy.testing as _original

from tapelib.numpy._dispatch.declare import on_values as _on_values

__all__ = list(_original.__all__)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    original = getattr(_original, name)
    if not any(word in name for word in ("equal", "close", "array")):
        return original
    return functools.wraps(original)(lambda *args, **kwargs: _on_values(original, args, kwargs))


def __dir__() -> list[str]:
    return __all__
