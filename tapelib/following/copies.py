"""Which functions are followed, and the rewritten code of each, which is made on first use."""

import enum
import functools
import inspect
import os
import sys
import types
import weakref
from typing import Any

from tapelib.core.overrides import load
from tapelib.following.control.rewriting import ControlRewriter
from tapelib.following.reporting import ReportingRewriter
from tapelib.following.rewriting import Rewriter, codes_in, with_hooks
from tapelib.following.source import NoSource, source_of
from tapelib.plumbing import frames


class Origin(enum.Enum):
    """Whose code something is, which decides what a call of it means."""

    # Followed. That is all code but what is listed below.
    ANYBODYS = enum.auto()
    # tapelib's. It follows the functions that it is given by itself.
    OWN = enum.auto()
    # Followed if a derivative is at stake in the arguments, and else a routine for plain arrays.
    NUMERICAL = enum.auto()
    # Never followed: for plain arrays only. Differentiating a solver's steps gives wrong slopes.
    SOLVER = enum.auto()
    # Run as it is. It has a way of its own with tensors, or no use for their derivatives.
    APART = enum.auto()
    # Run as it is, to tell somebody something. No result depends on that.
    MESSENGER = enum.auto()


_ORIGINS = {
    name: origin
    for origin, names in {
        Origin.ANYBODYS: "contextlib functools",
        Origin.OWN: "tapelib",
        Origin.NUMERICAL: """
            colorsys copy dataclasses numpy scipy scipy.sparse.linalg._interface
            scipy.sparse.linalg._norm statistics scipy.optimize._optimize.rosen
            scipy.optimize._optimize.rosen_der scipy.optimize._optimize.rosen_hess
            scipy.optimize._optimize.rosen_hess_prod scipy.sparse.csgraph._laplacian
        """,
        Origin.SOLVER: """
            numba numpy.ma scipy.integrate._bvp scipy.integrate._ivp scipy.integrate._ode
            scipy.integrate._odepack_py scipy.integrate._quad_vec scipy.integrate._quadpack_py
            scipy.integrate._tanhsinh scipy.differentiate scipy.odr scipy.optimize
            scipy.sparse.csgraph scipy.sparse.linalg
        """,
        Origin.APART: """
            _pytest array_api_compat autograd cloudpickle cupy dask distributed hypothesis jax
            joblib llvmlite pandas pint polars pytest sympy tensorflow torch xarray
        """,
        Origin.MESSENGER: """
            IPython bdb debugpy ipykernel logging loguru matplotlib numpy.testing pdb pprint rich
            structlog tqdm traceback warnings _py_warnings _warnings
        """,
    }.items()
    for name in names.split()
}
_IS_METHOD = getattr(inspect, "CO_METHOD", 0)
_STANDARD_LIBRARY = (os.path.join(os.path.dirname(os.__file__), ""), "<frozen ")


@functools.lru_cache(maxsize=4096)
def origin_of(name: str, filename: str = "") -> Origin:
    """That of a module, or of a function in it, by the longest prefix that is listed."""
    is_standard = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    while name and name not in _ORIGINS:
        name = name.rpartition(".")[0]
    return _ORIGINS.get(name, Origin.APART if is_standard else Origin.ANYBODYS)


class Copies:
    """What is known of one code object. `codes` has its copies for known and hidden values."""

    __slots__ = ("_reference", "codes", "eager", "origin", "quick_count")

    def __init__(self, function: types.FunctionType) -> None:
        code = function.__code__
        name = f"{function.__globals__.get('__name__')}.{code.co_qualname}"
        self.origin = origin_of(name, code.co_filename)
        if not frames.is_the_users(code) and self.origin is Origin.ANYBODYS:
            self.origin = Origin.OWN
        elif self.origin is Origin.OWN and code.co_filename.startswith("<doctest"):
            self.origin = Origin.ANYBODYS
        elif str(function.__module__).startswith("scipy.") and os.environ.get("SCIPY_ARRAY_API"):
            # It then asks a Tensor for its namespace.
            self.origin = Origin.APART
        self.codes: list[types.CodeType | None] = [None, None]
        # For `quick_calls`: the eager copy, and the number of arguments that fill its parameters.
        self.eager: Any = None
        self.quick_count = -1
        self._reference = weakref.ref(code, functools.partial(KNOWN.pop, id(code)))
        KNOWN[id(code)] = self

    def code_for(self, function: types.FunctionType, reporting: bool) -> types.CodeType | None:
        """None if the function cannot be followed."""
        original = function.__code__
        if self.codes[reporting] is None and frames.UNFOLLOWED.get(original) is None:
            try:
                self.codes[reporting] = _rewritten(function, reporting)
            except NoSource as reason:
                frames.UNFOLLOWED[original] = str(reason)
            except RecursionError:
                # Not remembered, since the stack may only be too deep at this moment.
                return None
            if (
                self.codes[False]
                and self.origin is Origin.ANYBODYS
                and not original.co_kwonlyargcount
            ):
                self.eager, self.quick_count = self.codes[False], original.co_argcount
        return self.codes[reporting]


# By the id of a code object, since its own hash takes as long as a call and ignores its file.
KNOWN: dict[int, Copies] = {}


def copies_of(function: types.FunctionType) -> Copies:
    return KNOWN.get(id(function.__code__)) or Copies(function)


def _rewritten(function: types.FunctionType, reporting: bool) -> types.CodeType:
    source = source_of(function)
    try:
        code = source.compiled(
            (ControlRewriter if reporting else Rewriter)(source).rewritten(source.definition)
        )
    except SyntaxError:
        # The drivers' blocks are nested more deeply than Python allows.
        code = source.compiled(ReportingRewriter(source).rewritten(source.definition))
    code = with_hooks(code, load("following.hooks"), source.code)
    # A copy holds its arguments. Free-threaded Python leaves a function to the collector, unless
    # it is nested and no method.
    code = code.replace(co_flags=code.co_flags & ~_IS_METHOD | inspect.CO_NESTED)
    _mark(code, set(codes_in(source.code)))
    return code


def _mark(code: types.CodeType, original: set[types.CodeType]) -> None:
    frames.FOLLOWED.add(code)
    for part in code.co_consts:
        if isinstance(part, types.CodeType) and part not in original:
            _mark(part, original)


def stands_in_for_scipys(kind: type) -> bool:
    """Whether it is one of tapelib's classes that hold tensors in place of SciPy's arrays."""
    return str(kind.__module__).startswith("tapelib.scipy.")


def origin_of_class(kind: type) -> Origin:
    name = str(kind.__module__)
    # A module with no file is built into the interpreter, or else a notebook's or made by `exec`.
    filename = "<frozen " if name in sys.builtin_module_names else ""
    return origin_of(name, getattr(sys.modules.get(name), "__file__", None) or filename)
