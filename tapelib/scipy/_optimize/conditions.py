"""The equations that hold at a minimum, among the bounds and constraints that are active there.

An unknown at a bound equals it. For the others the gradient is zero, or with constraints a
combination of theirs, whose multipliers are further unknowns.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.scipy._optimize.reports import as_root
from tapelib.scipy._solving.callbacks import Solve
from tapelib.scipy._solving.pure import Pure
from tapelib.scipy._values import double, on_values
from tapelib.transforms.jacobian import jacobian
from tapelib.transforms.reverse import grad

# The solvers that keep inside their bounds stop within this share of an unknown, or of 1, from one.
_NEAR = 1e-2


def _sides(gradient: Pure, x: Array, low: Array, high: Array, operands: Any) -> Array:
    """-1 or 1 for an unknown that belongs on its lower or its upper bound, and 0 for the others.

    It does if the objective still falls outward when the unknown is put there.
    """
    slopes = gradient.on_values(*operands)
    sides = -np.sign(slopes(x))
    bounds = np.where(sides > 0, high, low)
    sides[abs(x - bounds) > _NEAR * np.maximum(abs(x), 1)] = 0
    while np.any((sides != 0) & (x != bounds)):
        try:
            with np.errstate(all="ignore"):
                there = slopes(np.where(sides != 0, bounds, x))
        except (ArithmeticError, ValueError):
            there = np.where(x == bounds, -sides, np.nan)
        stays = (sides * there < 0) & np.isfinite(there)
        if np.all(stays | (sides == 0)):
            break
        # One bound at which the objective is undefined spoils all the slopes, so the farthest goes.
        is_spoilt = np.isnan(there).all()
        sides[np.argmax(abs(sides) * abs(x - bounds)) if is_spoilt else ~stays] = 0
    return np.where(low == high, -1, sides).astype(int)


def as_minimum(
    solve: Solve, objective: Callable[[Array], Array], x: Any, bounds: Any, has_converged: Any
) -> Array:
    """`bounds` is None, or the lower and the upper ones."""
    x, gradient = double(x), grad(lambda x: np.sum(objective(x)))
    if bounds is None:
        return as_root(solve, gradient, x, has_converged)
    flat, (low, high) = (
        np.ravel(x),
        (np.broadcast_to(double(side), x.size).copy() for side in bounds),
    )
    shape = x.shape

    def slopes(x: Array) -> Array:
        return np.ravel(gradient(x.reshape(shape)[()]))

    pure, operands = solve.callback(slopes, [0], flat)
    sides = on_values(functools.partial(_sides, pure), flat, low, high, list(operands))

    def equations(x: Array) -> Array:
        bound = np.where(sides > 0, high, np.where(sides < 0, low, 0))
        return np.where(sides == 0, slopes(np.where(sides == 0, x, bound)), x - bound)

    return as_root(solve, equations, flat, has_converged).reshape(shape)[()]


def _multipliers(slopes: Pure, x: Array, operands: Any) -> tuple[Array, Array]:
    """Which gaps are closed, and their multipliers."""
    gradient, gaps, normals, is_equality = slopes.on_values(*operands)(x)
    lengths = np.linalg.norm(normals, axis=1)
    is_active = is_equality | (gaps <= _NEAR * lengths * max(np.max(abs(x)), 1) / 10)
    while True:
        found = np.zeros(len(gaps))
        found[is_active] = np.linalg.lstsq(normals[is_active].T, gradient)[0]
        # Of a gap and its multiplier one is zero. A solver leaves it the smaller, in their units.
        force = found * lengths / max(np.linalg.norm(gradient), 1e-300)
        doubt = np.where(is_active & ~is_equality, np.maximum(gaps, 0) / lengths + 1e-9 - force, -1)
        if not np.any(doubt > 0):
            return is_active, found
        is_active[np.argmax(doubt)] = False


def as_constrained_minimum(
    solve: Solve,
    objective: Any,
    x: Array,
    gaps: Callable[[Array], tuple[Array, Array]],
    has_converged: Any,
) -> Array:
    """`gaps(x)` gives what must not be negative, and which of those must be zero."""
    size = len(x)

    def slopes(x: Array) -> Any:
        values, is_equality = gaps(x)
        return (
            grad(lambda x: np.sum(objective(x)))(x),
            values,
            jacobian(lambda x: gaps(x)[0])(x),
            is_equality,
        )

    pure, operands = solve.callback(slopes, [0], x)
    is_active, multipliers = on_values(functools.partial(_multipliers, pure), x, list(operands))

    def equations(z: Array) -> Array:
        x, forces = z[:size], z[size:]
        gradient = grad(
            lambda x: np.sum(objective(x)) - np.sum(np.where(is_active, forces * gaps(x)[0], 0))
        )
        return np.concatenate([gradient(x), np.where(is_active, gaps(x)[0], forces)])

    return as_root(solve, equations, np.concatenate([x, multipliers]), has_converged)[:size]
