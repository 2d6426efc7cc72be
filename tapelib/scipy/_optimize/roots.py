"""Roots of one equation and of several."""

import inspect
from typing import Any

import numpy as np
from scipy import optimize

from tapelib.core.op import Array
from tapelib.errors import InvalidTypeError
from tapelib.following.calls import run_followed
from tapelib.scipy._optimize.reports import as_root, guarded, value_at, with_args
from tapelib.scipy._solving.callbacks import Solve, solver
from tapelib.scipy._solving.watching import detaching
from tapelib.scipy._values import double
from tapelib.transforms.reverse import grad

_NUMBER = np.float64(1)
# For `args` that are no tuple, these call `f(x, *args)`, and these `f(*((x,) + args))`. The other
# solvers call `f(x, args)`.
_UNPACKING = {"fixed_point", "fmin_bfgs", "fmin_cg", "fminbound", "least_squares", "newton"}
_UNPACKING |= {"differential_evolution", "dual_annealing", "fmin_l_bfgs_b"}
_APPENDING = {"brent", "fmin", "fmin_powell", "golden"}


def arguments_of(solve: Solve, args: Any, kwargs: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The function, its further arguments, and all the others that were given, by name."""
    given = inspect.signature(solve.original).bind(*args, **kwargs).arguments
    function = given.pop(next(iter(given)))
    solve.start = given.get("x0", given.get("p0", given.get("xin")))
    if "callback" in given:
        given["callback"] = detaching(given["callback"])
    return function, _as_tuple(given.pop("args", ()), solve), dict(given)


def _as_tuple(args: Any, solve: Solve) -> tuple[Any, ...]:
    if isinstance(args, tuple) or solve.original.__name__ in _UNPACKING:
        return tuple(args)
    if solve.original.__name__ in _APPENDING:
        raise InvalidTypeError(f"The `args` of {solve.name} must be a tuple.")
    return (args,)


def with_slopes(function: Any, args: Any, given: dict[str, Any], names: Any) -> list[Any]:
    """The function and its derivatives by these names. True means that it returns them too."""
    count = sum(given.get(name) is True for name in names)
    if count:
        parts = [
            lambda x, n=n: double(run_followed(function, x, *args)[n]) for n in range(1 + count)
        ]
        for name in names[:count]:
            del given[name]
        return [*parts, *[None] * (len(names) - count)]
    slopes = [given.pop(name) if callable(given.get(name)) else None for name in names]
    return [with_args(f, args) for f in (function, *slopes)]


def run_with(solve: Solve, functions: list[Any], names: Any, like: Array, given: Any) -> Any:
    """SciPy's own call. The functions after the first are the arguments of those names."""
    original = solve.original

    def routine(plain: list[Any], given: dict[str, Any]) -> Any:
        slopes = {name: f for name, f in zip(names, plain[1:], strict=True) if f}
        return original(plain[0], **slopes, **given)

    return solve.run(routine, functions, like, given)


@solver(optimize.bisect, optimize.brenth, optimize.brentq, optimize.ridder, optimize.toms748)
@solver(optimize.newton)
def _scalar(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    function, extra, given = arguments_of(solve, args, kwargs)
    names, is_full = ("fprime", "fprime2"), given.pop("full_output", False)
    functions, like = with_slopes(function, extra, given, names), double(given.get("x0", _NUMBER))
    x, *report = run_with(solve, functions, names, like, given | {"full_output": True})
    root = as_root(
        solve, functions[0], x, np.all(report[0]) if like.size > 1 else report[0]["converged"]
    )
    if like.size <= 1:
        report[0]["root"] = root
    return (root, *report) if is_full else root


@solver(optimize.root_scalar)
def _root_scalar(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    function, extra, given = arguments_of(solve, args, kwargs)
    names = "fprime", "fprime2"
    functions, like = with_slopes(function, extra, given, names), given.get("x0")
    result = run_with(solve, functions, names, _NUMBER if like is None else double(like), given)
    result["root"] = as_root(solve, functions[0], result["root"], result["converged"])
    return result


@solver(optimize.fsolve)
def _fsolve(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    function, extra, given = arguments_of(solve, args, kwargs)
    functions, like = with_slopes(function, extra, given, ["fprime"]), np.ravel(double(given["x0"]))
    result = run_with(solve, functions, ["fprime"], like, given)
    if not given.get("full_output"):
        # It has warned if it failed, and the root is checked anyway.
        return as_root(solve, functions[0], result, True)
    x = as_root(solve, functions[0], result[0], result[2] == 1)
    return x, guarded(result[1], x, solve.name), *result[2:]


@solver(optimize.root)
def _root(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    function, extra, given = arguments_of(solve, args, kwargs)
    functions, like = with_slopes(function, extra, given, ["jac"]), double(given["x0"])
    is_flat = given.get("method", "hybr").lower() in ("hybr", "lm")
    result = run_with(solve, functions, ["jac"], np.ravel(like) if is_flat else like, given)
    x, values = result["x"], result["fun"]
    is_square = np.size(values) == np.size(x)
    equations = functions[0] if is_square else grad(lambda x: np.sum(functions[0](x) ** 2))
    x = as_root(solve, equations, x, result["success"])
    return updated(
        guarded(result, x, solve.name), x=x, fun=value_at(solve, functions[0], x, values)
    )


@solver(optimize.anderson, optimize.broyden1, optimize.broyden2, optimize.newton_krylov)
def _large_system(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    function, _, given = arguments_of(solve, args, kwargs)
    given |= given.pop("kw", {})
    equations = with_args(function, ())
    x = run_with(solve, [equations], (), double(given["xin"]), given)
    # It has raised if it failed, and the root is checked anyway.
    return as_root(solve, lambda x: equations(x).reshape(x.shape), x, True)


@solver(optimize.fixed_point)
def _fixed_point(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    function, extra, given = arguments_of(solve, args, kwargs)
    step = with_args(function, extra)
    x = run_with(solve, [step], (), double(given["x0"]), given)
    return as_root(solve, lambda x: step(x) - x, x, True)


def updated(report: Any, **fields: Any) -> Any:
    report.update(fields)
    return report
