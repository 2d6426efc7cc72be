"""The global searches. Each ends with a local one, so its result is a minimum like any other."""

from typing import Any

import numpy as np
from scipy import optimize

from tapelib.numpy._dispatch.declare import unsupported
from tapelib.scipy._optimize.conditions import as_minimum
from tapelib.scipy._optimize.minima import limits_of
from tapelib.scipy._optimize.reports import guarded, value_at, with_args
from tapelib.scipy._optimize.roots import arguments_of, run_with, updated
from tapelib.scipy._solving.callbacks import Solve, needs_values, solver


@solver(optimize.basinhopping, optimize.differential_evolution, optimize.dual_annealing)
def _search(solve: Solve, *args: Any, **kwargs: Any) -> Any:
    if solve.is_hidden:
        raise needs_values(f"{solve.name}, which draws random numbers,")
    function, extra, given = arguments_of(solve, args, kwargs)
    local = dict(given.get("minimizer_kwargs") or {})
    if "args" in local:
        extra = local.pop("args")
        extra, given["minimizer_kwargs"] = extra if type(extra) is tuple else (extra,), local
    for name in ("constraints", "hess", "hessp", "integrality", "jac", "vectorized"):
        if np.any((given | local).get(name)):
            unsupported(name)
    if given.get("workers", 1) != 1:
        unsupported("several workers")
    objective, bounds = with_args(function, extra), limits_of(given if "bounds" in given else local)
    result = run_with(solve, [objective], (), np.zeros(0), given)
    x = as_minimum(solve, objective, result["x"], bounds, result["success"])
    reported = value_at(solve, objective, x, result["fun"])
    return updated(guarded(result, x, solve.name), x=x, fun=reported)
