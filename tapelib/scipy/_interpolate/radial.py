"""`RBFInterpolator`. The object is SciPy's own, and holds tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import spatial, special
from scipy.interpolate import RBFInterpolator

from tapelib.core.op import Array
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.ops.arrays import shapes
from tapelib.scipy._declare import stock
from tapelib.scipy._values import attributes, double, on_values, take

# Of the squared distance.
_KERNELS: dict[str, Callable[[Array], Array]] = {
    "cubic": lambda q: q**1.5,
    "gaussian": lambda q: np.exp(-q),
    "inverse_multiquadric": lambda q: (1 + q) ** -0.5,
    "inverse_quadratic": lambda q: 1 / (1 + q),
    "linear": lambda q: -np.sqrt(q),
    "multiquadric": lambda q: -np.sqrt(1 + q),
    "quintic": lambda q: -(q**2.5),
    "thin_plate_spline": lambda q: special.xlogy(q, q) / 2,
}


def _squares(x: Array, y: Array, epsilon: Array) -> Array:
    return epsilon**2 * np.sum((x[..., :, None, :] - y[..., None, :, :]) ** 2, -1)


def _monomials(x: Array, shift: Array, scale: Array, powers: Array) -> Array:
    return np.prod(((x - shift[..., None, :]) / scale[..., None, :])[..., None, :] ** powers, -1)


def _fit(y: Array, d: Array, smoothing: Array, kernel: str, epsilon: Array, powers: Array) -> Any:
    """The centre and half the width of the points, and the coefficients. It takes stacks."""
    fixed = shapes.stop_gradient(y)
    half = np.ptp(fixed, -2) / 2
    shift, scale = np.min(fixed, -2) + half, np.where(half > 0, half, 1)
    # Most kernels are singular at a point's distance from itself, which never changes.
    is_self, function = np.eye(y.shape[-2], dtype=bool), _KERNELS[kernel]
    between = function(np.where(is_self, 1, _squares(y, y, epsilon)))
    between = np.where(is_self, function(np.float64(0)) + smoothing[..., None], between)
    trend, stack = _monomials(y, shift, scale, powers), y.shape[:-2]
    system = np.block([[between, trend], [trend.mT, np.zeros((*stack, len(powers), len(powers)))]])
    sides = np.concatenate([d, np.zeros((*stack, len(powers), d.shape[-1]))], -2)
    return shift, scale, np.linalg.solve(system, sides)


@stock(RBFInterpolator.__init__)
def _initialise(
    self: Any,
    y: Any,
    d: Any,
    neighbors: Any = None,
    smoothing: Any = 0.0,
    kernel: str = "thin_plate_spline",
    epsilon: Any = None,
    degree: Any = None,
) -> None:
    y, d, smoothing = double(y), double(d), double(smoothing)
    # SciPy checks the arguments. Given a number of neighbours, it solves nothing yet.
    blanks = np.zeros(y.shape), np.zeros(d.shape, d.dtype)
    options = np.zeros(smoothing.shape)[()], kernel, None if epsilon is None else 1.0, degree
    RBFInterpolator.__init__(self, *blanks, neighbors or len(y), *options)
    self.y, self.d, self.smoothing = y, d.reshape(len(y), -1), smoothing + np.zeros(len(y))
    self.epsilon = double(1 if epsilon is None else epsilon)
    if neighbors is None:
        self.neighbors = None
        self._shift, self._scale, self._coeffs = _fit(
            y, self.d, self.smoothing, self.kernel, self.epsilon, self.powers
        )


@stock(RBFInterpolator.__call__)
def _call(self: Any, x: Any) -> Array:
    y, d, neighbors, smoothing = attributes(self, "y d neighbors smoothing")
    kernel, epsilon, powers = attributes(self, "kernel epsilon powers")
    if np.dtype(self.d_dtype).kind == "c":
        unsupported("complex data")
    if (x := double(x)).shape[1:] != y.shape[1:]:
        raise InvalidValueError(f"`x` needs a row of {y.shape[1]} for each point, not {x.shape}.")
    if neighbors is None:
        shift, scale, coefficients = attributes(self, "_shift _scale _coeffs")
    else:
        ranks = np.arange(neighbors) + 1
        near = on_values(lambda y, x: spatial.KDTree(y).query(x, ranks)[1], y, x)
        x, (y, d, smoothing) = x[:, None], (take(part, near) for part in (y, d, smoothing))
        shift, scale, coefficients = _fit(y, d, smoothing, kernel, epsilon, powers)
    basis = _KERNELS[kernel](_squares(x, y, epsilon)), _monomials(x, shift, scale, powers)
    return (np.concatenate(basis, -1) @ coefficients).reshape(len(x), *self.d_shape)
