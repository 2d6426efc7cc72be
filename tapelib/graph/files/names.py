"""The ops, dtypes, classes and functions that a graph file can name.

A name is only ever a key into one of these tables. Saved graphs hold them, so none may change.
"""

import reprlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tapelib.core.op import Op
from tapelib.core.overrides import FUNCTIONS, NUMPY_PACKAGES, UFUNCS, load
from tapelib.errors import InvalidValueError
from tapelib.graph.composites.callbacks import LIBRARY_CALL
from tapelib.graph.composites.composite import DERIVED
from tapelib.graph.composites.custom_rules import CUSTOM
from tapelib.graph.control.control_ops import COND, WHILE
from tapelib.graph.control.pullback import PULLBACK
from tapelib.graph.control.reversal import UPPER_BOUND
from tapelib.graph.control.scan_op import SCAN
from tapelib.graph.ir.body import CONSTANT, PARAMETER
from tapelib.numpy._dispatch.declare import qualified_name
from tapelib.ops.declaring.registry import op_named
from tapelib.ops.declaring.table import TABLE
from tapelib.plumbing import forking

GRAPH_OPS: dict[str, Op] = {
    op.name: op
    for op in (
        PARAMETER,
        CONSTANT,
        COND,
        WHILE,
        SCAN,
        DERIVED,
        CUSTOM,
        LIBRARY_CALL,
        UPPER_BOUND,
        PULLBACK,
    )
}

# Without the long doubles, whose bits mean other numbers on other machines.
_NATIVE = {np.dtype(code).name: np.dtype(code) for code in "?bhiqlBHIQLefdFD"}
DTYPES = _NATIVE | {
    f"swapped {name}": dtype.newbyteorder() for name, dtype in _NATIVE.items() if dtype.itemsize > 1
}

CLASSES: dict[str, type] = {
    **{kind.__name__: kind for kind in (bool, int, float, complex)},
    **{f"numpy.{name}": dtype.type for name, dtype in _NATIVE.items()},
    **{kind.__name__: kind for kind in (RuntimeWarning, UserWarning)},
    **{kind.__name__: kind for kind in (OverflowError, ZeroDivisionError)},
    **{kind.__name__: kind for kind in (ValueError, InvalidValueError)},
    **{kind.__name__: kind for kind in (ArithmeticError, AssertionError, Exception, IndexError)},
    **{kind.__name__: kind for kind in (KeyError, RuntimeError, TypeError, UnboundLocalError)},
    **{kind.__name__: kind for kind in (FloatingPointError, NotImplementedError)},
    "numpy.linalg.LinAlgError": np.linalg.LinAlgError,
}

# These take a path, a callable or an iterator, give text, or give memory that was never written.
_IMPURE = frozenset(
    f"numpy.{name}"
    for name in """
        fromfile genfromtxt load loadtxt save savetxt savez savez_compressed
        apply_along_axis apply_over_axes fromfunction fromiter piecewise
        array2string array_repr array_str datetime_as_string einsum_path format_float_positional
        format_float_scientific empty empty_like
    """.split()  # noqa: SIM905
)
_UFUNC_METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")
_SCIPY = ("scipy.linalg", "scipy.special", "scipy.stats")


def pure_functions() -> dict[str, Any]:
    """Those of NumPy, and of the parts of SciPy for which tapelib has loaded its own versions."""
    for module in NUMPY_PACKAGES.values():
        load(module)
    found = {qualified_name(function): function for function in list(FUNCTIONS)}
    for name, declaration in list(TABLE.items()):
        if name.startswith("scipy.") and hasattr(declaration.function, "__wrapped__"):
            found[name] = declaration.function
    for module in filter(sys.modules.get, ("numpy", "scipy.special")):
        for ufunc in list(UFUNCS):
            name = f"{module}.{ufunc.__name__}"
            if vars(sys.modules[module]).get(ufunc.__name__) is ufunc:
                found[name] = ufunc
                found |= {f"{name}.{method}": getattr(ufunc, method) for method in _UFUNC_METHODS}
    return {name: function for name, function in found.items() if name not in _IMPURE}


class Functions:
    """`pure_functions`, for one file. SciPy is imported only if the file names a part of it."""

    def __init__(self) -> None:
        self._known: dict[str, Any] = {}

    def named(self, name: str) -> Any:
        if name not in self._known:
            for module in _SCIPY:
                if name.startswith(f"{module}."):
                    forking.import_module(f"tapelib.{module}")
            self._known = pure_functions()
        return look_up(self._known, name, "function")

    def __contains__(self, function: Any) -> bool:
        return callable(function) and function in self._known.values()


def stored_op(name: str) -> Op:
    return GRAPH_OPS[name] if name in GRAPH_OPS else op_named(name)


def look_up(table: Mapping[str, Any], name: Any, what: str) -> Any:
    if type(name) is not str or name not in table:
        raise InvalidValueError(f"{reprlib.repr(name)} is not a {what} that a graph file can name")
    return table[name]
