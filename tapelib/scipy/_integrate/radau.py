"""One step of the Radau IIA method of order five, which stands for all the stiff ones in a graph.

The state follows a cubic that obeys the equation at three nodes, of which the last ends the step.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.graph.control.control_flow import while_loop
from tapelib.scipy._integrate.explicit import combined, root_mean_square
from tapelib.scipy._integrate.problems import Problem
from tapelib.scipy._integrate.stepping import dense_jacobian

# It inverts a dense matrix of three times this size in each step. SciPy reuses sparse factors.
MOST_UNKNOWNS = 24

_NODES = np.array([4 - 6**0.5, 4 + 6**0.5, 10]) / 10
_POWERS = _NODES[:, None] ** np.arange(1, 4)
# From the rates at the nodes to the changes there, and from those to the cubic's coefficients.
_INTEGRALS = _POWERS / np.arange(1, 4) @ np.linalg.inv(_POWERS / _NODES[:, None])
_CUBIC = np.linalg.inv(_POWERS)
# The error is the difference from a rule of third order, which gives the first rate this weight.
_DAMPING = 0.275
_ERROR = np.linalg.solve(_POWERS.T / _NODES, [-_DAMPING, 0, 0]) @ np.linalg.inv(_INTEGRALS)

# Newton's method has converged when it moves the state by this share of its tolerance.
_CONVERGED, _MOST_ITERATIONS = 0.01, 8


def _cubic(changes: Sequence[Array], x: Array) -> Array:
    first, second, third = (combined(row, changes) for row in _CUBIC)
    return x * (first + x * (second + x * third))


class Radau:
    order = 4

    def __init__(self, problem: Problem, f: Any, atol: Array, operands: Sequence[Array]) -> None:
        rate, self._width, count = problem.origin or (problem.rate, len(atol), len(operands))
        self._jacobian: Any = lambda t, y: dense_jacobian(rate)(
            t, y[: self._width], *operands[:count]
        )
        self._f, self._rtol, self._atol = f, problem.rtol, atol

    def first_memory(self, y: Array) -> Array:
        """The changes at the nodes of the last step, and its size."""
        return np.append(np.zeros(3 * len(y)), 1.0)

    def step(self, t: Array, y: Array, rate: Array, h: Array, memory: Array) -> Any:
        """As for `Explicit`. Each block of the state is solved for with the same Jacobian."""
        width, slopes = self._width, h * self._jacobian(t, y)
        # An infinite slope, as of a root at zero, only has to be got past.
        slopes = np.where(np.isfinite(slopes), slopes, 0)
        inverse = np.linalg.inv(np.eye(3 * width) - np.kron(_INTEGRALS, slopes))
        scale = self._atol + abs(y) * self._rtol

        def iterate(state: Any) -> Any:
            changes, _, count = state
            rates = [self._f(t + node * h, y + z) for node, z in zip(_NODES, changes, strict=True)]
            pairs = zip(_INTEGRALS, changes, strict=True)
            errors = [(h * combined(row, rates) - z).reshape(-1, width) for row, z in pairs]
            solved = np.concatenate(errors, 1) @ inverse.T
            moves = [np.ravel(part) for part in np.split(solved, 3, 1)]
            size = root_mean_square(combined([1, 1, 1], [abs(move) for move in moves]) / scale) / 3
            return [z + move for z, move in zip(changes, moves, strict=True)], size, count + 1

        last, stretch = np.split(memory[:-1], 3), h / memory[-1]
        guess = [_cubic(last, 1 + node * stretch) - last[2] for node in _NODES]
        changes, moved, _ = while_loop(
            lambda state: (
                (state[1] > _CONVERGED) & (state[1] < 1e100) & (state[2] < _MOST_ITERATIONS)
            ),
            iterate,
            (guess, np.float64(1), np.intp(0)),
        )
        new = y + changes[2]
        # Undamped, the estimate would grow with the stiffness.
        estimate = (_DAMPING * h * rate + combined(_ERROR, changes)).reshape(-1, width)
        damped = np.ravel(estimate @ np.linalg.inv(np.eye(width) - _DAMPING * slopes).T)
        error = root_mean_square(damped / (self._atol + np.maximum(abs(y), abs(new)) * self._rtol))
        # This error halves the step.
        error = np.where(moved <= _CONVERGED, error, 10.0)[()]
        memory = np.concatenate([*changes, h[None]])
        return new, self._f(t + h, new), error, memory, lambda x: y + _cubic(changes, x)
