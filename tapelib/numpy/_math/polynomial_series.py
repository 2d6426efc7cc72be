"""The series of `numpy.polynomial`, whose coefficients come lowest degree first.

Here are those that evaluate a series, and those in which NumPy drops a coefficient for being zero.
Followed code runs NumPy's own Python for the rest, and for the classes.
"""

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.polynomial import (
    chebyshev,
    hermite,
    hermite_e,
    laguerre,
    legendre,
    polynomial,
    polyutils,
)

from tapelib.core.op import Array
from tapelib.core.opaque import is_hidden
from tapelib.core.operands import as_array, as_operand
from tapelib.core.overrides import FUNCTIONS, OPERATIONS
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import as_floats, in_dtype
from tapelib.numpy._dispatch.checks import complain_if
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

_HIDDEN_ZERO = (
    "The highest coefficient of a series is zero, and numpy.polynomial would drop it. Under vmap "
    "or tl.function a shape cannot depend on the data. Leave that coefficient out."
)


def _at_least_a_vector(values: Any) -> Array:
    return as_floats(np.atleast_1d(as_array(values)))


def _trimmed(c: Any) -> Any:
    """`c` without its highest zeros, but for those that are only passing through zero.

    Dropping one of those would drop its derivative, and the series is the same with it.
    """
    while len(c) > 1:
        is_zero = as_array(c[-1]) == 0
        if isinstance(is_zero, Tensor) and is_hidden(is_zero._value):
            complain_if(is_zero, InvalidValueError, _HIDDEN_ZERO)
            break
        if not (is_zero and OPERATIONS.stays_zero(as_array(c[-1]))):
            break
        c = c[:-1]
    return c


FUNCTIONS[polyutils.trimseq] = _trimmed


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


def _at_points(recurrence: Recurrence, coordinates: Any, c: Any, on_grid: bool) -> Array:
    coordinates = list(map(as_array, coordinates))
    if not on_grid and len(found := {x.shape for x in coordinates}) > 1:
        raise InvalidValueError(f"The coordinates must have one shape, not {sorted(found)}.")
    for number, x in enumerate(coordinates):
        c = _evaluate(recurrence, x, c, on_grid or not number)
    return c


def _declare_surface(function: Any, recurrence: Recurrence, on_grid: bool) -> None:
    @composite(function, samples=lambda draw: [call(draw(2), draw(2), draw(2, 2))])
    def surface(x: Any, y: Any, c: Any) -> Array:
        return _at_points(recurrence, (x, y), c, on_grid)


def _declare_field(function: Any, recurrence: Recurrence) -> None:
    @composite(function, samples=lambda draw: [call([draw(2), draw(2), draw(2)], draw(2, 1, 2))])
    def field(pts: Any, c: Any) -> Array:
        return _at_points(recurrence, pts, c, on_grid=False)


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


def _matrix_of(linear: Any, size: int, dtype: Any) -> Array:
    """That of a function which raises the degree of a series by one."""
    matrix = np.zeros((size + 1, size), dtype)
    for degree in range(size):
        matrix[: degree + 2, degree] = linear([0] * degree + [1])
    return matrix


def _declare_integral(function: Any, recurrence: Recurrence) -> None:
    @composite(
        function,
        samples=lambda draw: [call(draw(2, 3), 2, draw(2), draw(), draw(), -1), call(draw(1))],
    )
    def integral(
        c: Any, m: Any = 1, k: Any = (), lbnd: Any = 0, scl: Any = 1, axis: Any = 0
    ) -> Array:
        c = _at_least_a_vector(c)
        constants = list(k) if np.iterable(k) else [k]
        # For its errors.
        function(np.ones(c.shape), m, [0] * len(constants), *_blanks(lbnd, scl), axis)
        series = np.moveaxis(c, axis, 0).copy()
        for constant in [*constants, *[0] * (m - len(constants))]:
            matrix = _matrix_of(function, len(series), c.dtype)
            series = np.tensordot(matrix, series * as_operand(scl), 1)
            lowest = series[:1] + as_operand(constant) - _evaluate(recurrence, lbnd, series, True)
            series = np.concatenate([lowest, series[1:]])
            series = _trimmed(series) if series.shape == (2,) else series
        return in_dtype(np.moveaxis(series, 0, axis), c.dtype)


def _blanks(*values: Any) -> list[Array]:
    return [np.zeros(as_array(value).shape) for value in values]


def _declare_times_x(function: Any) -> None:
    @composite(function, samples=lambda draw: [call(draw(3)), call(draw(1))])
    def times_x(c: Any) -> Array:
        c = _at_least_a_vector(c)
        function(*_blanks(c))
        c = _trimmed(c)
        return _trimmed(_matrix_of(function, len(c), c.dtype) @ c)


def _declare_line(function: Any) -> None:
    constant, slope = function(0, 1).tolist()

    @composite(function, samples=lambda draw: [call(draw(), draw())])
    def line(off: Any, scl: Any) -> Array:
        off, scl = as_array(off), as_array(scl)
        return _trimmed(np.stack([off + constant * scl if constant else off, slope * scl]))


for _module, (_prefix, _recurrence) in FAMILIES.items():
    _declare_values(getattr(_module, _prefix + "val"), _recurrence)
    _declare_surface(getattr(_module, _prefix + "val2d"), _recurrence, on_grid=False)
    _declare_surface(getattr(_module, _prefix + "grid2d"), _recurrence, on_grid=True)
    if hasattr(_module, _prefix + "valnd"):  # Only recent releases of NumPy have it.
        _declare_field(getattr(_module, _prefix + "valnd"), _recurrence)
    _declare_basis(getattr(_module, _prefix + "vander"), _recurrence)
    _declare_derivative(getattr(_module, _prefix + "der"))
    _declare_integral(getattr(_module, _prefix + "int"), _recurrence)
    _declare_times_x(getattr(_module, _prefix + "mulx"))
    _declare_line(getattr(_module, _prefix + "line"))
