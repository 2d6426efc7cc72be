"""Solving the problem of a derivative with SciPy's steppers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import integrate, sparse

from tapelib.core.op import Array
from tapelib.errors import InvalidValueError
from tapelib.scipy._integrate.problems import EXPLICIT, Problem
from tapelib.scipy._solving.pure import Pure
from tapelib.transforms.forward import jvp
from tapelib.transforms.sparse.derivatives import sparse_jacobian
from tapelib.transforms.vmap import vmap

# Up to this many unknowns, a dense Jacobian is the quicker.
DENSE = 200


def dense_jacobian(rate: Pure) -> Pure:
    def jacobian(t: Array, y: Array, *operands: Array) -> Array:
        def column(direction: Array) -> Array:
            return jvp(lambda y: rate(t, y, *operands), (y,), (direction,))[1]

        return vmap(column)(np.eye(len(y), dtype=y.dtype)).T

    return rate.derived("jacobian", jacobian)


def jacobian_of(problem: Problem, size: int, operands: Sequence[Array]) -> Callable[..., Any]:
    """The diagonal blocks, which are all the same. Newton's method converges without the others."""
    rate, width, count = problem.origin or (problem.rate, size, len(operands))
    operands, unit = operands[:count], sparse.eye_array(size // width)
    if width <= DENSE:
        block = dense_jacobian(rate).on_values(*operands)
    else:
        by_state = sparse_jacobian(lambda y, t: rate(t, y, *operands))
        block = lambda t, y: by_state(y, t)  # noqa: E731

    def jacobian(t: float, y: Array) -> Any:
        matrix = block(np.float64(t), y[:width])
        if size > DENSE:
            return sparse.kron(unit, matrix, "csc")
        # An infinite slope, as of a root at zero, must not stop the factorisation.
        return np.kron(np.eye(size // width), np.nan_to_num(matrix, posinf=0, neginf=0))

    return jacobian


def steps(
    problem: Problem,
    rate: Any,
    jacobian: Any,
    span: tuple[Any, Any],
    y0: Array,
    atol: Array,
    first_step: float | None = None,
) -> Iterator[Any]:
    """The stepper, after each of its steps."""
    method = problem.method
    if method == "LSODA" and (len(y0) > DENSE or np.iscomplexobj(y0)):
        method = "BDF"
    options = {} if method in EXPLICIT else {"jac": jacobian}
    stepper = getattr(integrate, method)(
        lambda t, y: rate(np.float64(t), y),
        span[0],
        y0,
        span[1],
        rtol=problem.rtol,
        # With no tolerance of its own, an unknown that starts at zero could take no step.
        atol=np.maximum(atol, 1e-100),
        max_step=problem.max_step,
        first_step=first_step and min(first_step, abs(span[1] - span[0])),
        **options,
    )
    while stepper.status == "running":
        message = stepper.step()
        if stepper.status == "failed" or not np.isfinite(stepper.y).all():
            raise InvalidValueError(
                f"The derivative of {problem.name} cannot be integrated beyond "
                f"t = {stepper.t:.6g}, where it may be infinite. {message or ''}"
            )
        yield stepper
    # Its functions refer to it, so its arrays would linger until the next collection of garbage.
    vars(stepper).update({name: None for name, x in vars(stepper).items() if callable(x)})


def refuse_jumps(problem: Problem, solution: Any, operands: Sequence[Array]) -> None:
    """For the rates that can switch, along a dense solution."""

    def message(t: float) -> str:
        what = "slope of the " * (level > 0)
        return (
            f"The {what}right-hand side of {problem.name} jumps at t = {t:.6g}, and the derivative "
            "would miss that this time moves. Stop the solve there, with a terminal event or at "
            "the end of t_span, and start another."
        )

    # At its very ends, a function that switches there is already on the other side.
    times = np.array(solution.ts)
    times[[0, -1]] += 1e-9 * (times[[1, -2]] - times[[0, -1]])
    for level, (switches, size) in enumerate(problem.switches):  # noqa: B007
        switches.refuse(lambda t: [t, solution(t)[:size], *operands], times, message)  # noqa: B023


def may_jump(problem: Problem, t: Any, y: Any, operands: Sequence[Any]) -> bool:
    return any(
        switches.are_possible([t, y[:size], *operands]) for switches, size in problem.switches
    )


def joined(pieces: list[Any]) -> Any:
    return integrate.OdeSolution([pieces[0].t_old, *[piece.t for piece in pieces]], pieces)


def samples(problem: Problem, values: Sequence[Array]) -> Array:
    """The state at each of the times, which may come in any order."""
    y0, atol, t0, end, times, *operands = values
    rate, direction = problem.rate.on_values(*operands), np.sign(end - t0)
    if not (direction and len(times)):
        return np.tile(y0, (len(times), 1))
    if not np.isfinite([y0, atol, rate(t0, y0)]).all():
        return np.full((len(times), len(y0)), np.nan, y0.dtype)
    jacobian = jacobian_of(problem, len(y0), operands)
    stepping, is_checked = (
        steps(problem, rate, jacobian, (t0, end), y0, atol),
        may_jump(problem, t0, y0, operands),
    )
    if problem.is_dense:
        key = [x.tobytes() for x in (y0, t0, end, *operands)]
        if (last := problem.kept.get("solution", [None]))[0] != key:
            last = key, joined([stepper.dense_output() for stepper in stepping])
            refuse_jumps(problem, last[1], operands)
            problem.kept["solution"] = last
        return np.ascontiguousarray(last[1](times).T)
    order = np.argsort(direction * times, kind="stable")
    found, done, ahead = np.empty((len(times), len(y0)), y0.dtype), 0, direction * times[order]
    for stepper in stepping:
        if is_checked:
            refuse_jumps(problem, joined([stepper.dense_output()]), operands)
        is_last = stepper.status == "finished"
        if is_last or ahead[done] <= direction * stepper.t:
            stop = len(times) if is_last else np.searchsorted(ahead, direction * stepper.t, "right")
            found[order[done:stop]] = stepper.dense_output()(times[order[done:stop]]).T
            if (done := stop) == len(times):
                break
    return found
