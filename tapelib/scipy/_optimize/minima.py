"""`minimize`, `minimize_scalar`, and the older names for their methods."""

from typing import Any

import numpy as np
from scipy import optimize

from tapelib.core.op import Array
from tapelib.following.calls import run_followed
from tapelib.following.operands import binary
from tapelib.scipy._declare import stock
from tapelib.scipy._optimize.conditions import as_constrained_minimum, as_minimum
from tapelib.scipy._optimize.reports import guarded, value_at, with_args
from tapelib.scipy._optimize.roots import arguments_of, run_with, updated, with_slopes
from tapelib.scipy._solving.callbacks import Solve, needs_values, solver
from tapelib.scipy._solving.watching import detaching
from tapelib.scipy._values import StandIn, attributes, detached, double, is_concrete

_NUMBER = np.float64(1)


class _Bounds(StandIn):
    _original = optimize.Bounds

    def __init__(self, lb: Any = -np.inf, ub: Any = np.inf, keep_feasible: Any = False) -> None:
        self.lb, self.ub, self.keep_feasible = double(lb), double(ub), keep_feasible


class _Linear(_Bounds):
    _original = optimize.LinearConstraint

    def __init__(self, A: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.A = np.atleast_2d(double(A))


class _Nonlinear(_Bounds):
    _original = optimize.NonlinearConstraint

    def __init__(
        self,
        fun: Any,
        lb: Any,
        ub: Any,
        jac: Any = "2-point",
        hess: Any = None,
        keep_feasible: Any = False,
    ) -> None:
        super().__init__(lb, ub, keep_feasible)
        self.fun, self.jac, self.hess = fun, jac, hess


for _kind in (_Bounds, _Linear, _Nonlinear):
    stock(_kind._original)(_kind)


def limits_of(given: dict[str, Any]) -> Any:
    """The lower and upper bounds. SciPy's class for them gives way to a nest, or to a plain one."""
    if isinstance(bounds := given.get("bounds"), optimize.Bounds):
        low, high, keep = attributes(bounds, "lb ub keep_feasible")
        is_plain = is_concrete(low, high)
        start = np.ravel(double(0 if given.get("x0") is None else given["x0"]))
        pairs = np.stack(np.broadcast_arrays(low, high, start)[:2], 1)
        given["bounds"] = optimize.Bounds(*detached((low, high)), keep) if is_plain else pairs
        return low, high
    if bounds is None:
        return None
    return [
        [infinite if pair[n] is None else pair[n] for pair in bounds]
        for n, infinite in enumerate((-np.inf, np.inf))
    ]


def _as_ranges(constraint: Any) -> tuple[Any, Array, Array, Any]:
    """Its function, the bounds on that, and the same constraint for SciPy."""
    if isinstance(constraint, dict):
        plain = {
            key: detaching(with_args(x, tuple(constraint.get("args", ())))) or x
            for key, x in constraint.items()
            if key != "args"
        }
        function = with_args(constraint["fun"], tuple(constraint.get("args", ())))
        return (
            function,
            np.zeros(()),
            np.array(0.0 if constraint["type"] == "eq" else np.inf),
            plain,
        )
    low, high, keep = attributes(constraint, "lb ub keep_feasible")
    # The derivative comes later, when the caller may have written to them.
    low, high = double(low).copy(), double(high).copy()
    if isinstance(constraint, optimize.LinearConstraint):
        matrix = run_followed(attributes(constraint, "A")[0].copy)
        return (
            lambda x: binary("matmul", matrix, x),
            low,
            high,
            optimize.LinearConstraint(*detached((matrix, low, high)), keep),
        )
    function, *slopes = attributes(constraint, "fun jac hess")
    plain = optimize.NonlinearConstraint(
        detaching(function), *detached((low, high)), *map(detaching, slopes), keep
    )
    return with_args(function, ()), low, high, plain


def _gaps(ranges: list[Any], x: Array) -> tuple[Array, Array]:
    gaps, is_equality = [], []
    for function, low, high, *_ in ranges:
        values, low, high = np.broadcast_arrays(np.ravel(function(x)), low, high)
        lowest, highest = detached((low, high))
        for gap, is_kept in (
            (values - low, np.isfinite(lowest)),
            (high - values, np.isfinite(highest) & (lowest != highest)),
        ):
            gaps.append(gap[is_kept])
            is_equality.append((lowest == highest)[is_kept])
    return np.concatenate(gaps), np.concatenate(is_equality)


@solver(optimize.minimize)
def _minimize(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    function, extra, given = arguments_of(solve, args, kwargs)
    functions, bounds = with_slopes(function, extra, given, ["jac"]), limits_of(given)
    constraints = given.get("constraints") or []
    constraints = constraints if isinstance(constraints, list | tuple) else [constraints]
    for name in ("hess", "hessp"):
        if callable(guide := given.get(name)) and not isinstance(
            guide, optimize.HessianUpdateStrategy
        ):
            given[name] = detaching(lambda *xs, guide=guide: run_followed(guide, *xs, *extra))
    if solve.is_hidden and (
        constraints or any(callable(given.get(name)) for name in ("hess", "hessp"))
    ):
        raise needs_values("minimize with constraints or a Hessian")
    if ranges := list(map(_as_ranges, constraints)):
        given["constraints"] = [plain for *_, plain in ranges]
    result = run_with(solve, functions, ["jac"], np.atleast_1d(double(given["x0"])), given)
    if ranges:
        ranges += (
            [] if bounds is None else [(lambda x: x, double(bounds[0]), double(bounds[1]), None)]
        )
        x = as_constrained_minimum(
            solve, functions[0], result["x"], lambda x: _gaps(ranges, x), result["success"]
        )
    else:
        x = as_minimum(solve, functions[0], result["x"], bounds, result["success"])
    return updated(
        guarded(result, x, solve.name), x=x, fun=value_at(solve, functions[0], x, result["fun"])
    )


@solver(optimize.minimize_scalar)
def _minimize_scalar(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    function, extra, given = arguments_of(solve, args, kwargs)
    objective = with_args(function, extra)
    result = run_with(solve, [objective], (), _NUMBER, given)
    x = as_minimum(solve, objective, result["x"], given.get("bounds"), result["success"])
    return updated(result, x=x, fun=value_at(solve, objective, x, result["fun"]))


@solver(optimize.fmin_l_bfgs_b)
def _within_bounds(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    function, extra, given = arguments_of(solve, args, kwargs)
    if given.get("approx_grad"):
        given.pop("fprime", None)
    elif given.get("fprime") is None:
        given["fprime"] = True
    functions, bounds = with_slopes(function, extra, given, ["fprime"]), limits_of(given)
    found, least, report = run_with(
        solve, functions, ["fprime"], np.ravel(double(given["x0"])), given
    )
    x = as_minimum(solve, functions[0], found, bounds, report["warnflag"] != 1)
    return x, value_at(solve, functions[0], x, least), guarded(report, x, solve.name)


@solver(optimize.brent, optimize.fminbound, optimize.golden)
@solver(optimize.fmin, optimize.fmin_bfgs, optimize.fmin_cg, optimize.fmin_powell)
def _by_older_name(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    function, extra, given = arguments_of(solve, args, kwargs)
    functions = with_slopes(function, extra, given, ["fprime"])
    like = np.ravel(double(given["x0"])) if "x0" in given else _NUMBER
    result = run_with(solve, functions, ["fprime"], like, given)
    found, *report = result if type(result) is tuple else [result]
    bounds = (given["x1"], given["x2"]) if "x1" in given else None
    x = as_minimum(solve, functions[0], found, bounds, True)
    if not report:
        return x
    report = guarded(report, x, solve.name)
    if given.get("full_output"):
        report[0] = value_at(solve, functions[0], x, result[1])
    return x, *report
