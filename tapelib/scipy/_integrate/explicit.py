"""One step of an explicit Runge–Kutta method. With SciPy's tables, its steps are SciPy's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import integrate

from tapelib.core.op import Array
from tapelib.scipy._integrate.problems import Problem


def root_mean_square(x: Array) -> Array:
    return np.sqrt(np.sum(x * x) / x.size)


def combined(weights: Any, arrays: Sequence[Array]) -> Array:
    terms = [weight * x for weight, x in zip(weights, arrays, strict=False) if weight]
    return sum(terms[1:], terms[0])


class Explicit:
    def __init__(self, problem: Problem, f: Any, atol: Array) -> None:
        self._table, self._f = getattr(integrate, problem.method), f
        self._rtol, self._atol = problem.rtol, atol
        # The power of the step that its estimate of the error goes with.
        self.order = self._table.error_estimator_order + 1

    def first_memory(self, y: Array) -> Array:
        return np.float64(0)

    def step(self, t: Array, y: Array, rate: Array, h: Array, memory: Array) -> Any:
        """The next state and rate, the error in tolerances, the memory, and the interpolant."""
        table, stages = self._table, [rate]

        def with_stages(known: list[Array], rows: Any, nodes: Any) -> list[Array]:
            for row, node in zip(rows, nodes, strict=True):
                known = [*known, self._f(t + node * h, y + h * combined(row, known))]
            return known

        stages = with_stages(stages, table.A[1:], table.C[1:])
        new = y + h * combined(table.B, stages)
        stages.append(self._f(t + h, new))
        scale = self._atol + np.maximum(abs(y), abs(new)) * self._rtol

        def by_powers(x: Array) -> Array:
            total = 0.0
            for column in table.P.T[::-1]:
                total = (total + combined(column, stages)) * x
            return y + h * total

        def by_more_stages(x: Array) -> Array:
            more, change, total = with_stages(stages, table.A_EXTRA, table.C_EXTRA), new - y, 0.0
            terms = [change, h * rate - change, 2 * change - h * (rate + stages[-1])]
            terms += [h * combined(row, more) for row in table.D]
            for number, term in enumerate(reversed(terms)):
                total = (total + term) * (1 - x if number % 2 else x)
            return y + total

        if table is not integrate.DOP853:
            error = root_mean_square(h * combined(table.E, stages) / scale)
            return new, stages[-1], error, memory, by_powers
        fifth, third = (np.sum((combined(e, stages) / scale) ** 2) for e in (table.E5, table.E3))
        error = np.where(fifth == 0, 0, abs(h) * fifth / np.sqrt((fifth + 0.01 * third) * len(y)))
        return new, stages[-1], error, memory, by_more_stages
