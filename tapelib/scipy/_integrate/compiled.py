"""A trajectory as a loop of the graph, for machine code. Each round tries one step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.graph.control.control_flow import cond, while_loop
from tapelib.ops.results.inference import ArrayType
from tapelib.scipy._integrate import radau, stepping
from tapelib.scipy._integrate.explicit import Explicit, root_mean_square
from tapelib.scipy._integrate.problems import EXPLICIT, Problem

# The bounds on the change of a step's size, and the share that it takes of what the error allows.
_LEAST, _MOST, _SAFETY = 0.2, 10.0, 0.9


def as_loop(
    problem: Problem, types: list[ArrayType], otherwise: Any
) -> Callable[..., Array] | None:
    """`otherwise` takes the same operands, and says what is wrong if the loop comes to no end."""
    y0, _, t0, _, times, *operands = [np.ones(*like)[()] for like in types]
    width = problem.origin[1] if problem.origin else len(y0)
    is_possible = problem.may_compile and problem.rate.is_traceable and y0.dtype == float
    is_possible = is_possible and (problem.method in EXPLICIT or width <= radau.MOST_UNKNOWNS)
    if not (is_possible and times.size) or stepping.may_jump(problem, t0, y0, operands):
        return None

    def run(*xs: Array) -> Array:
        states, is_complete = _integrated(problem, *xs)
        return cond(is_complete, lambda: states, lambda: otherwise(*xs))

    return run


def _first_step(
    problem: Problem, f: Any, order: int, y: Array, rate: Array, atol: Any, span: Any
) -> Array:
    """From the sizes of the state and its first two derivatives, as Hairer and Wanner have it."""
    if problem.first_step is not None:
        return np.float64(problem.first_step)
    scale, length = atol + abs(y) * problem.rtol, span[1] - span[0]
    size, slope = root_mean_square(y / scale), root_mean_square(rate / scale)
    guess = np.minimum(
        np.where((size < 1e-5) | (slope < 1e-5), 1e-6, 0.01 * size / slope), abs(length)
    )
    step = guess * np.sign(length)
    bend = root_mean_square((f(span[0] + step, y + step * rate) - rate) / scale) / guess
    steepest = np.maximum(slope, bend)
    best = np.where(
        steepest <= 1e-15, np.maximum(1e-6, guess * 1e-3), (0.01 / steepest) ** (1 / order)
    )
    return np.minimum(np.minimum(100 * guess, best), abs(length))


def _integrated(
    problem: Problem, y0: Array, atol: Array, t0: Array, end: Array, times: Array, *operands: Array
) -> tuple[Array, Array]:
    def f(t: Array, y: Array) -> Array:
        return problem.rate(t, y, *operands)

    is_explicit, count, direction = problem.method in EXPLICIT, len(times), np.sign(end - t0)
    method: Any = (
        Explicit(problem, f, atol) if is_explicit else radau.Radau(problem, f, atol, operands)
    )
    is_sorted = np.all(direction * np.diff(times) >= 0)

    def goes_on(state: Any) -> Array:
        t, _, _, size, _, _, done, _ = state
        return is_sorted & (done < count) & (size > 2e-15 * abs(t))

    def attempt(state: Any) -> Any:
        t, y, rate, size, was_rejected, memory, done, states = state
        later = t + direction * np.minimum(size, problem.max_step)
        is_last = direction * (later - end) >= 0
        later = np.where(is_last, end, later)[()]
        new, its_rate, error, its_memory, at = method.step(t, y, rate, later - t, memory)
        is_accepted = error < 1

        def is_passed(found: Any) -> Array:
            time = times[np.minimum(found[0], count - 1)]
            return is_accepted & (found[0] < count) & (is_last | (direction * (time - later) <= 0))

        def sample(found: Any) -> Any:
            number, states = found
            states[number] = at((times[number] - t) / (later - t))
            return number + 1, states

        found = while_loop(is_passed, sample, (done, states))
        factor = np.fmax(_LEAST, _SAFETY * error ** (-1 / method.order))
        size = abs(later - t) * np.minimum(factor, np.where(was_rejected, 1.0, _MOST))
        pairs = zip((later, new, its_rate, its_memory), (t, y, rate, memory), strict=True)
        t, y, rate, memory = (np.where(is_accepted, *pair)[()] for pair in pairs)
        return t, y, rate, size[()], ~is_accepted, memory, *found

    rate = f(t0, y0)
    size = _first_step(problem, f, method.order, y0, rate, atol, (t0, end))
    start = (
        t0,
        y0,
        rate,
        size,
        np.False_,
        method.first_memory(y0),
        np.intp(0),
        np.zeros((count, len(y0))),
    )
    *_, done, states = while_loop(goes_on, attempt, start)
    return states, done == count
