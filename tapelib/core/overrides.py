"""The tables through which a Tensor finds tapelib's version of a NumPy call.

`tapelib.ops` and `tapelib.numpy` fill them, so the core need not import either.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tapelib.errors import InvalidTypeError
from tapelib.plumbing import forking

if TYPE_CHECKING:
    from tapelib.core.op import Op, Params
    from tapelib.core.tensor import Tensor

# By ufunc: what to call for `ufunc(*inputs)`, without keywords.
UFUNCS: dict[Any, Callable[..., Any]] = {}

# By ufunc: its differentiable op, which lets the arithmetic operators skip one call.
OPS: dict[Any, Any] = {}

# By NumPy function: an implementation with the same signature.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}

# By a package: the module of tapelib with its ops and versions, which is loaded on first use.
NUMPY_PACKAGES = {name: name for name in ("numpy.fft", "numpy.linalg", "numpy.polynomial")}
SCIPY_PACKAGES = {f"scipy.{name}": f"scipy.{name}" for name in ("linalg", "special", "stats")} | {
    f"scipy.{name}": f"scipy._{name}"
    for name in "fft fftpack integrate interpolate ndimage optimize signal sparse spatial".split()  # noqa: SIM905
}
_ON_FIRST_USE = [
    *NUMPY_PACKAGES.items(),
    *SCIPY_PACKAGES.items(),
    ("cmath", "following.versions.math_functions"),
    ("math", "following.versions.math_functions"),
    ("numpy.polynomial", "following.versions.series"),
    ("numpy.random", "following.versions.numpy_generators"),
    ("statistics", "following.versions.statistics_functions"),
]
_LOADED_FOR: set[str | None] = set()


class UnsupportedOption(Exception):
    """Raised by one of `FUNCTIONS` for a call that it cannot serve. Its text names the option."""


class NotAnOperand(InvalidTypeError):
    """Text, None, a masked array or the like, where an op needs plain numbers."""


class _Operations:
    """What a Tensor does that NumPy has no function for. The module that has each assigns it."""

    # core.dispatch
    unary: Callable[[Op, Any, Params], Tensor]
    binary: Callable[[Op, Any, Any], Tensor]
    # ops.arrays.casting
    copy_in: Callable[[Any, Any], Tensor]
    from_nested: Callable[[Any], Any]
    # ops.aliasing
    getitem: Callable[[Any, Any], Any]
    setitem: Callable[[Any, Any, Any], None]
    in_place: Callable[[np.ufunc, Tensor, Any], Tensor]
    refresh: Callable[[Tensor], None]
    note_strided_copy: Callable[[Tensor, Any], None]
    behind: Callable[[Any], Any]
    release: Callable[[Any, bool], None]
    # ops.elementwise.builtins
    round_number: Callable[[Tensor, int], Tensor]
    modular_power: Callable[[Any, Any, Any], Tensor]
    # numpy._dispatch, numpy._ufuncs and numpy._labelled
    without_rule: Callable[..., Any]
    tracked_numbers: Callable[[Any, Tensor], Any]
    ufunc: Callable[[np.ufunc, str, Any, dict[str, Any]], Any]
    labelled_ufunc: Callable[[np.ufunc, str, Any, dict[str, Any]], Any]
    # numpy._arrays: ndarray's attributes and methods of these names
    astype: Callable[..., Tensor]
    base: Callable[[Tensor], Any]
    flags: Callable[[Tensor], Any]
    flat: Callable[[Tensor], Any]
    set_shape: Callable[[Tensor, Any], None]
    setflags: Callable[..., None]
    strides: Callable[[Tensor], tuple[int, ...]]
    view: Callable[..., Any]
    # following.entry
    is_worth_following: Callable[[Any], bool]
    # autodiff.imaginary_parts
    is_real: Callable[[Any, Callable[[], Any]], bool]
    stays_zero: Callable[[Any], bool]


OPERATIONS = _Operations()


def load(name: str) -> ModuleType:
    """A part of tapelib that is imported on first use, being slow to load or optional."""
    return forking.import_module(f"tapelib.{name}")


def load_versions_for(module: str | None) -> None:
    """Fill the tables with what tapelib has for the functions and classes of this module."""
    if module not in _LOADED_FOR:
        for package, part in _ON_FIRST_USE:
            if f"{module}.".startswith(f"{package}."):
                load(part)
        _LOADED_FOR.add(module)


def has_version(function: Any) -> bool:
    """Whether it is in `FUNCTIONS`, which until now may not have been filled with its package."""
    # Even if it is there already, another thread may be halfway through the module that has it.
    if (module := getattr(function, "__module__", None)) not in _LOADED_FOR:
        load_versions_for(module)
    return function in FUNCTIONS
