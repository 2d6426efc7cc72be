"""`solve_ivp` and `odeint`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import integrate
from scipy.optimize import OptimizeResult

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.errors import InvalidValueError
from tapelib.following.calls import run_followed
from tapelib.following.stakes import is_at_stake
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.ops.declaring.zero_wins import over
from tapelib.scipy._integrate.problems import EXPLICIT, LEAST_RTOL, Problem
from tapelib.scipy._integrate.solutions import DenseOutput, Steps
from tapelib.scipy._integrate.trajectories import at_each, trajectory
from tapelib.scipy._solving.callbacks import Solve, needs_values, reaches_stakes, solver
from tapelib.scipy._solving.pure import Callback
from tapelib.scipy._solving.watching import detaching
from tapelib.scipy._values import detached, double, is_concrete, on_values, pinned, require
from tapelib.transforms.implicit.solutions import change_of, solution

_ODEINT_TOLERANCE = 1.49012e-8


def _rate(function: Callable[..., Any], y0: Array) -> Callable[..., Array]:
    shape, dtype = y0.shape, y0.dtype

    def rate(t: Array, y: Array) -> Array:
        found = in_dtype(as_array(function(t, y)), dtype)
        return found if found.shape == shape else np.broadcast_to(np.ravel(found), shape)

    return rate


def _solved(solve: Solve, rate: Any, origin: Any, start: Any, run: Any, *others: Any) -> Any:
    """The rate as a callback, and SciPy's result from `run(rate, *others)` unless it is hidden."""
    if (callback := solve.traced(rate, origin, *start)) is None:
        result = on_values(functools.partial(run, solve.watched.plain(rate, [1])), *others)
        return solve.watched.callback(rate, [1], *start), result
    if solve.is_hidden:
        return callback, None
    plain = callback.function.on_values(*detached(callback.operands))
    return callback, on_values(
        functools.partial(run, lambda t, y: plain(np.float64(t), y)), *others
    )


def _options(solve: Solve, options: dict[str, Any]) -> dict[str, Any]:
    """As plain values. In a graph, the solver does without a function that needs a tensor."""
    if not solve.is_hidden:
        return detached(options)
    if not is_concrete(options):
        raise needs_values(f"{solve.name} with an option that is a traced or batched value")
    return {name: x for name, x in detached(options).items() if not reaches_stakes(x)}


def _guide(function: Any, args: Any) -> Any:
    """For a Jacobian or an event, which SciPy will call without the `args`."""
    if not callable(function):
        return function
    return functools.wraps(function)(lambda *given: run_followed(function, *given, *args))


@solver(integrate.solve_ivp)
def _solve_ivp(
    solve: Solve,
    fun: Any,
    t_span: Any,
    y0: Any,
    method: Any = "RK45",
    t_eval: Any = None,
    dense_output: bool = False,
    events: Any = None,
    vectorized: bool = False,
    args: Any = None,
    **options: Any,
) -> Any:
    (t0, end), y0, args = map(double, t_span), double(y0), () if args is None else tuple(args)
    t_eval = None if t_eval is None else double(t_eval)
    if y0.ndim != 1:
        raise InvalidValueError("`y0` must be 1-dimensional.")
    if events is not None and solve.is_hidden:
        raise needs_values("solve_ivp with events")
    events = events and [_guide(g, args) for g in ([events] if callable(events) else events)]
    if "jac" in options:
        options["jac"] = _guide(options["jac"], args)
    options = {name: detaching(x) for name, x in _options(solve, options).items()}
    rate = _rate(lambda t, y: run_followed(fun, t, y[:, None] if vectorized else y, *args), y0)

    def run(rate: Any, y0: Array, span: Any, times: Any, **more: Any) -> Any:
        return integrate.solve_ivp(rate, span, y0, method, times, **more, **options)

    def in_graph(rate: Any, y0: Array, atol: Array, t0: Array, end: Array, times: Array) -> Array:
        result = run(lambda t, y: rate(np.float64(t), y), y0, (t0, end), (), dense_output=True)
        if not result.success:
            raise InvalidValueError(f"solve_ivp failed: {result.message}")
        return result.sol(times).T

    if events:
        solve.watched  # noqa: B018
    whole = functools.partial(
        run, dense_output=dense_output, events=events and list(map(detaching, events))
    )
    callback, result = _solved(solve, rate, fun, (t0, y0), whole, y0, (t0, end), t_eval)
    name = getattr(method, "__name__", method)
    problem = Problem(
        solve.name,
        callback.function,
        name if name in (*EXPLICIT, "BDF", "Radau") else "LSODA",
        max(float(np.min(options.get("rtol", 1e-3))), LEAST_RTOL),
        options.get("max_step", math.inf),
        options.get("first_step"),
        call=in_graph,
        failure=None if result is None or result.success else result.message,
        is_dense=bool(dense_output or events),
    )
    along = functools.partial(trajectory, problem, atol=np.asarray(options.get("atol", 1e-6)))
    if result is None:
        return _hidden_result(along, callback, y0, (t0, end), t_eval, dense_output)
    return _with_derivatives(solve, result, along, callback, y0, (t0, end), t_eval, events)


def _hidden_result(
    along: Any, rate: Callback, y0: Array, span: Any, t_eval: Any, is_dense: bool
) -> Any:
    """The graph raises if the solve fails, and counts nothing."""

    def at(times: Array, *known: Array) -> Array:
        return along(rate.operands, y0, span=span, times=times)

    if t_eval is None:
        t, y = Steps(np.stack(span), 0), Steps(at(np.stack(span)).T, 1)
    else:
        require(
            (t_eval - span[0]) * (t_eval - span[1]) <= 0,
            "Values in `t_eval` are not within `t_span`.",
        )
        require(
            np.diff(t_eval) * (span[1] - span[0]) > 0, "Values in `t_eval` are not properly sorted."
        )
        t, y = t_eval.copy(), at(t_eval).T
    message = "The solver successfully reached the end of the integration interval."
    sol = DenseOutput(at, span) if is_dense else None
    return OptimizeResult(
        t=t, y=y, sol=sol, t_events=None, y_events=None, status=0, success=True, message=message
    )


def _with_derivatives(
    solve: Solve,
    result: Any,
    along: Any,
    rate: Callback,
    y0: Array,
    span: Any,
    t_eval: Any,
    events: Any,
) -> Any:
    t0, end = span
    if result.status == 1:
        direction = np.sign(detached(end - t0))
        last = [direction * times[-1] if len(times) else -np.inf for times in result.t_events]
        reached = result.t_events[np.argmax(last)][-1]
    else:
        reached = detached(end)

    def at(times: Array, known: Array, point: Any = (y0, t0, *rate.operands)) -> Array:
        if not is_at_stake((times, point)):
            return known
        return along(point[2:], point[0], span=(point[1], reached), times=times, known=known)

    for number, event in enumerate(events or ()):
        times, states = result.t_events[number], result.y_events[number]
        if len(times):
            crossing = solve.callback(
                lambda t, y, g=event: double(g(t, y)).reshape(()), [1], times[0], states[0]
            )
            times = _crossings(at, crossing, times, states, (y0, t0, *rate.operands))
            result.t_events[number], result.y_events[number] = times, at(times, states)
    if result.status == 1:
        end = result.t_events[np.argmax(last)][-1]
    if t_eval is not None:
        times = t_eval[: len(result.t)].copy()
    else:
        # The steps are samples that keep their places within the span.
        shares = (result.t - result.t[0]) / (reached - result.t[0] or 1)
        times = pinned(t0 + shares * (end - t0), result.t) if is_at_stake((t0, end)) else result.t
    if len(times):
        result.t, result.y = times, at(times, result.y.T).T
    if result.sol is not None:
        result.sol = DenseOutput(at, (t0, end), result.sol)
    return result


def _crossings(at: Any, event: Callback, times: Array, states: Array, point: Any) -> Array:
    """The times at which the event's function is zero along the trajectory."""

    def residual(times: Array, *params: Array) -> Array:
        return at_each(
            event.function, times, at(times, states, params[: len(point)]), params[len(point) :]
        )

    def inverse(side: Array, transposed: bool, times: Array, *params: Array) -> Array:
        return over(side, change_of(lambda t: residual(t, *params), [times], [np.ones(len(times))]))

    return solution("an event", times, [*point, *event.operands], residual, inverse)


@solver(integrate.odeint)
def _odeint(
    solve: Solve,
    func: Any,
    y0: Any,
    t: Any,
    args: Any = (),
    Dfun: Any = None,
    *rest: Any,
    tfirst: bool = False,
    **options: Any,
) -> Any:
    if rest:
        unsupported("options by position")
    y0, times = np.atleast_1d(double(y0)), double(t)
    jacobian = _options(solve, {"Dfun": _guide(Dfun, args)}).get("Dfun")
    options, order = _options(solve, options), 1 if tfirst else -1
    is_full = options.pop("full_output", False)
    if is_full and solve.is_hidden:
        raise needs_values("odeint with full_output")
    rate = _rate(lambda *given: run_followed(func, *given[::order], *args), y0)

    def run(rate: Any, y0: Array, times: Array) -> Any:
        ordered = rate if tfirst else lambda y, t: rate(t, y)
        return integrate.odeint(
            ordered, y0, times, (), detaching(jacobian), full_output=True, tfirst=tfirst, **options
        )

    def failure(report: Any) -> str | None:
        return (
            None
            if report["message"].startswith(("Integration succ", "Nothing"))
            else report["message"]
        )

    def in_graph(rate: Any, y0: Array, atol: Array, t0: Array, end: Array, times: Array) -> Array:
        states, report = run(lambda t, y: rate(np.float64(t), y), y0, times)
        if failure(report):
            raise InvalidValueError(f"odeint failed: {failure(report)}")
        return states

    callback, result = _solved(solve, rate, func, (times[0], y0), run, y0, times)
    rtol, atol = (
        _ODEINT_TOLERANCE if options.get(x) is None else options[x] for x in ("rtol", "atol")
    )
    rtol, longest = max(float(np.min(rtol)), LEAST_RTOL), options.get("hmax") or math.inf
    problem = Problem(solve.name, callback.function, "LSODA", rtol, longest, call=in_graph)
    given = problem, callback.operands, y0, np.asarray(atol), (times[0], times[-1]), times
    if result is None:
        return trajectory(*given)
    states, problem.failure = result[0], failure(result[1])
    if is_at_stake((y0, times, callback.operands)):
        states = trajectory(*given, states)
    return (states, result[1]) if is_full else states
