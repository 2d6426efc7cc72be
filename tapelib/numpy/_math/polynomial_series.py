"""Evaluating the series of `numpy.polynomial`, whose coefficients come lowest degree first."""

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, hermite, hermite_e, laguerre, legendre, polynomial

from tapelib.core.op import Array
from tapelib.core.operands import as_array, as_operand
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import as_floats, in_dtype
from tapelib.numpy._dispatch.declare import axes_of, composite
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.table import call

# recurrence(k, x) is the pair (a, b) for which a family has P[k + 1] = a * P[k] - b * P[k - 1].
Recurrence = Callable[[int, Array], tuple[Array, float]]

FAMILIES: dict[ModuleType, tuple[str, Recurrence]] = {
    polynomial: ("poly", lambda k, x: (x, 0)),
    chebyshev: ("cheb", lambda k, x: (2 * x if k else x, 1)),
    legendre: ("leg", lambda k, x: ((2 * k + 1) / (k + 1) * x, k / (k + 1))),
    hermite: ("herm", lambda k, x: (2 * x, 2 * k)),
    hermite_e: ("herme", lambda k, x: (x, k)),
    laguerre: ("lag", lambda k, x: ((2 * k + 1 - x) / (k + 1), k / (k + 1))),
}


def _at_least_a_vector(values: Any) -> Array:
    return as_floats(np.atleast_1d(as_array(values)))


def _evaluate(recurrence: Recurrence, x: Any, c: Any, tensor: bool) -> Array:
    """Clenshaw's rule, which for the powers of `x` is Horner's."""
    x, c = as_operand(x), _at_least_a_vector(c)
    if tensor:
        c = shapes.reshape(c, c.shape + (1,) * np.ndim(x))
    total, pending = c[-1] + 0 * x, None
    for k in reversed(range(len(c) - 1)):
        a, b = recurrence(k, x)
        coefficient = c[k] if pending is None else c[k] - pending
        total, pending = coefficient + a * total, b * total if b else None
    return total


def _declare_values(function: Any, recurrence: Recurrence) -> None:
    @composite(
        function,
        samples=lambda draw: [call(draw(2), draw(4, 2)), call(draw(2), draw(2, 2), False)],
    )
    def values(x: Any, c: Any, tensor: bool = True) -> Array:
        return _evaluate(recurrence, x, c, tensor)


def _declare_surface(function: Any, recurrence: Recurrence, on_grid: bool) -> None:
    @composite(function, samples=lambda draw: [call(draw(2), draw(2), draw(2, 2))])
    def surface(x: Any, y: Any, c: Any) -> Array:
        x, y = as_array(x), as_array(y)
        if not on_grid and x.shape != y.shape:
            raise InvalidValueError(f"x and y must have one shape, not {x.shape} and {y.shape}.")
        return _evaluate(recurrence, y, _evaluate(recurrence, x, c, True), on_grid)


def _declare_basis(function: Any, recurrence: Recurrence) -> None:
    @composite(function, samples=lambda draw: [call(draw(2), 3), call(draw(), 0)])
    def basis(x: Any, deg: Any) -> Array:
        if operator.index(deg) < 0:
            raise InvalidValueError(f"The degree must not be negative, but is {deg}.")
        x = _at_least_a_vector(x)
        members = [0 * x + 1]
        for k in range(deg):
            a, b = recurrence(k, x)
            members.append(a * members[k] - b * members[k - 1] if k and b else a * members[k])
        return np.moveaxis(np.stack(members), 0, -1)


def _declare_derivative(function: Any) -> None:
    @composite(function, samples=lambda draw: [call(draw(2, 4), 2, draw(), -1)])
    def derivative(c: Any, m: Any = 1, scl: Any = 1, axis: Any = 0) -> Array:
        c = _at_least_a_vector(c)
        (axis,) = axes_of(axis, c.ndim)
        # Differentiating is linear, so NumPy's result for the identity is its matrix.
        matrix = function(np.eye(c.shape[axis], dtype=c.dtype), m)
        result = np.moveaxis(np.tensordot(matrix, c, (1, axis)), 0, axis)
        return in_dtype(result * as_operand(scl) ** m, c.dtype)


for _module, (_prefix, _recurrence) in FAMILIES.items():
    _declare_values(getattr(_module, _prefix + "val"), _recurrence)
    _declare_surface(getattr(_module, _prefix + "val2d"), _recurrence, on_grid=False)
    _declare_surface(getattr(_module, _prefix + "grid2d"), _recurrence, on_grid=True)
    _declare_basis(getattr(_module, _prefix + "vander"), _recurrence)
    _declare_derivative(getattr(_module, _prefix + "der"))
