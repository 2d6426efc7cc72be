"""`least_squares`, `curve_fit` and their kin: minima of a sum over residuals."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.linalg import LinearOperator

from tapelib.core.op import Array
from tapelib.core.operands import is_numeric
from tapelib.following.calls import run_followed
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.scipy import linalg
from tapelib.scipy._optimize.conditions import as_minimum
from tapelib.scipy._optimize.reports import guarded, value_at
from tapelib.scipy._optimize.roots import arguments_of, run_with, updated, with_slopes
from tapelib.scipy._solving.callbacks import Solve, solver
from tapelib.scipy._solving.watching import detaching
from tapelib.scipy._values import attributes, double, on_values
from tapelib.transforms.jacobian import jacobian

# Of a squared residual.
_LOSSES: dict[str, Callable[[Array], Array]] = {
    "arctan": np.arctan,
    "cauchy": np.log1p,
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(np.where(z <= 1, 1, z)) - 1),
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * (np.sqrt(1 + z) - 1),
}


def _bounds(given: dict[str, Any]) -> Any:
    if isinstance(given.get("bounds"), optimize.Bounds):
        given["bounds"] = tuple(
            x[0] if len(x) == 1 else x for x in map(np.ravel, attributes(given["bounds"], "lb ub"))
        )
    return given.get("bounds")


def _cost(residuals: Callable[[Array], Array], given: dict[str, Any]) -> Callable[[Array], Array]:
    loss, scale = given.get("loss", "linear"), given.get("f_scale", 1.0)
    if callable(loss):
        unsupported("a loss of your own")
    return lambda x: scale**2 / 2 * np.sum(_LOSSES[loss]((residuals(x) / scale) ** 2))


def _slopes(residuals: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return jacobian(lambda x: np.ravel(residuals(x)))


@solver(optimize.least_squares)
def _least_squares(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    function, extra, given = arguments_of(solve, args, kwargs)
    keywords, slopes = given.pop("kwargs", None) or {}, given.get("jac")
    if callable(slopes):
        given["jac"] = lambda *xs: run_followed(slopes, *xs, **keywords)
    functions = with_slopes(
        lambda *xs: run_followed(function, *xs, **keywords), tuple(extra), given, ["jac"]
    )
    if callable(slopes) and not solve.is_hidden:
        # It only guides the solver, and so may be sparse.
        functions[1] = None
        given["jac"] = detaching(lambda x: run_followed(slopes, x, *extra, **keywords))
    cost, bounds = _cost(functions[0], given), _bounds(given)
    result = run_with(solve, functions, ["jac"], np.atleast_1d(double(given["x0"])), given)
    x = as_minimum(solve, cost, result["x"], bounds, result["success"])
    fields = {"fun": functions[0], "cost": cost}
    is_dense = is_numeric(result["jac"])
    if given.get("loss", "linear") == "linear" and is_dense and "jac_sparsity" not in given:
        fields["jac"] = _slopes(functions[0])
    found = {name: value_at(solve, f, x, result[name]) for name, f in fields.items()}
    return updated(guarded(result, x, solve.name), x=x, **found)


def _linear_residuals(matrix: Any, target: Any) -> Callable[[Array], Array]:
    if sparse.issparse(matrix) or isinstance(matrix, LinearOperator):
        unsupported("a matrix that is not dense")
    # The derivative comes later, when the caller may have written to them.
    matrix, target = double(matrix).copy(), double(target).flatten()
    return lambda x: matrix @ x - target


@solver(optimize.nnls)
def _nnls(solve: Solve, A: Any, b: Any, **options: Any) -> Any:
    residuals = _linear_residuals(A, b)
    found, size = on_values(functools.partial(optimize.nnls, **options), double(A), double(b))
    x = as_minimum(solve, _cost(residuals, {}), found, (0, np.inf), True)
    return x, value_at(solve, lambda x: np.linalg.norm(residuals(x)), x, size)


@solver(optimize.lsq_linear)
def _lsq_linear(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    matrix, _, given = arguments_of(solve, args, kwargs)
    residuals, bounds = _linear_residuals(matrix, given["b"]), _bounds(given)

    def routine(_: Any, matrix: Array, given: dict[str, Any]) -> Any:
        return optimize.lsq_linear(matrix, **given)

    result = solve.run(routine, [], np.zeros(0), double(matrix), given)
    fields = {"fun": residuals, "cost": _cost(residuals, {})}
    x = as_minimum(solve, fields["cost"], result["x"], bounds, result["success"])
    found = {name: value_at(solve, f, x, result[name]) for name, f in fields.items()}
    return updated(guarded(result, x, solve.name), x=x, **found)


def _covariance(slopes: Array) -> Array:
    inverse = np.linalg.pinv(slopes)
    return inverse @ inverse.T


@solver(optimize.leastsq)
def _leastsq(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    function, extra, given = arguments_of(solve, args, kwargs)
    functions = with_slopes(function, extra, given, ["Dfun"])
    found, *report = run_with(solve, functions, ["Dfun"], np.ravel(double(given["x0"])), given)
    x = as_minimum(
        solve, _cost(functions[0], {}), found, None, (report[-1] >= 1) & (report[-1] <= 4)
    )
    return x, *guarded(report, x, solve.name)


@solver(optimize.curve_fit)
def _curve_fit(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    model, _, given = arguments_of(solve, args, kwargs)
    given |= given.pop("kwargs", {})
    if given.get("nan_policy") == "omit":
        unsupported("nan_policy='omit'")
    signature, bounds = (
        inspect.signature(model) if given.get("p0") is None else None,
        _bounds(given),
    )
    like = (
        np.ones(len(signature.parameters) - 1) if signature else np.atleast_1d(double(given["p0"]))
    )
    places, data, sigma = given.pop("xdata"), double(given["ydata"]), given.get("sigma")
    places = double(places) if isinstance(places, list | tuple | np.ndarray) else places
    sigma = double(1.0 if sigma is None else sigma)

    def at_places(f: Any) -> Any:
        return (lambda p: double(run_followed(f, places, *p))) if callable(f) else None

    def residuals(p: Array) -> Array:
        errors = at_places(model)(p) - data
        if sigma.ndim < 2:
            return errors / sigma
        return linalg.solve_triangular(np.linalg.cholesky(sigma), errors, lower=True)

    def routine(plain: list[Any], given: dict[str, Any]) -> Any:
        values, slopes = (f and (lambda _, *p, f=f: f(np.array(p))) for f in plain)
        values.__signature__ = signature  # type: ignore[union-attr]
        return optimize.curve_fit(
            values, np.zeros(1), **given | ({"jac": slopes} if slopes else {})
        )

    guide = at_places(given.pop("jac")) if callable(given.get("jac")) else None
    found, covariance, *report = solve.run(routine, [at_places(model), guide], like, given)
    x = as_minimum(solve, _cost(residuals, given), found, bounds, True)

    def its_covariance(p: Array) -> Array:
        spread = np.sum(residuals(p) ** 2) / max(data.size - len(p), 1)
        return _covariance(_slopes(residuals)(p)) * (1 if given.get("absolute_sigma") else spread)

    if given.get("loss", "linear") == "linear":
        return x, value_at(solve, its_covariance, x, covariance), *guarded(report, x, solve.name)
    return x, *guarded([covariance, *report], x, solve.name)
