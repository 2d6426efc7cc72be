"""Giving a solver's result its derivative, and seeing to the rest of its report."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from tapelib.autodiff.custom.custom_op import CustomOp
from tapelib.core.op import Array
from tapelib.core.operands import as_array, is_inexact, is_numeric
from tapelib.following.calls import run_followed
from tapelib.following.stakes import is_at_stake
from tapelib.plumbing import nest
from tapelib.scipy._declare import refusal
from tapelib.scipy._solving.callbacks import Solve
from tapelib.scipy._values import StandIn, double, pinned
from tapelib.transforms.implicit.rules import root_found_by


def with_args(function: Any, args: Any) -> Any:
    """A function of the unknowns alone, which gives an array. None if `function` is not one."""
    return (lambda x: double(run_followed(function, x, *args))) if callable(function) else None


def as_root(solve: Solve, equations: Callable[[Array], Array], x: Any, has_converged: Any) -> Array:
    function, operands = solve.callback(equations, [0], x := double(x))
    if is_at_stake(operands):
        return root_found_by(solve.name, function, x, operands, has_converged)
    if not is_at_stake(solve.start):
        return x
    # Only a solution that is checked, and the only one nearby, owes nothing to the first guess.
    operands = (double(solve.start), *operands)
    return root_found_by(
        solve.name, lambda x, _, *rest: function(x, *rest), x, operands, has_converged
    )


def value_at(solve: Solve, function: Callable[[Array], Array], x: Array, reported: Any) -> Array:
    """What the solver reports of a function at its solution, with the derivative of that."""
    pure, operands = solve.callback(function, [0], x)
    if not is_at_stake((x, operands)):
        return reported
    return pinned(np.reshape(pure(x, *operands), np.shape(reported)), reported)


class _Approximation(StandIn):
    def __init__(self, original: type) -> None:
        self._original = original


def guarded(report: Any, x: Array, name: str) -> Any:
    """Its floats depend on the solver's path. They can be read, but have no derivative."""

    def refuse(*args: Any) -> Any:
        raise refusal(f"{name}, in what it reports besides its solution and the value there,")

    def guard(leaf: Any) -> Any:
        if isinstance(leaf, LinearOperator) or sparse.issparse(leaf):
            return _Approximation(type(leaf))
        if not (is_numeric(leaf) and is_inexact(array := as_array(leaf))):
            return leaf
        # Forward mode has to give a tangent before it knows whether that is wanted.
        unknown = np.full(array.shape, np.nan, array.dtype)
        return CustomOp(name, refuse, lambda *_: [unknown]).record([array], [x])[0]

    return nest.map_leaves(guard, report) if is_at_stake(x) else report
