"""`solve_bvp`. Its solution is a root of the collocation equations on its last mesh."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import integrate, interpolate

from tapelib.core.op import Array
from tapelib.following.calls import run_followed
from tapelib.following.stakes import is_at_stake
from tapelib.scipy._optimize.reports import as_root, guarded, value_at
from tapelib.scipy._solving.callbacks import Solve, needs_values, solver
from tapelib.scipy._solving.watching import detaching
from tapelib.scipy._values import detached, double, on_values, pinned


def _defects(rate: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """By how much a cubic on each interval misses Simpson's rule."""
    widths, ends = np.diff(x), rate(x, y)
    middles = (y[:, 1:] + y[:, :-1]) / 2 - widths / 8 * np.diff(ends)
    inner = rate(x[:-1] + widths / 2, middles)
    return np.diff(y) - widths / 6 * (ends[:, :-1] + 4 * inner + ends[:, 1:])


def _singular_term(rates: Array, matrix: Array, offsets: Array, y: Array) -> Array:
    """The rates with `matrix @ y / offsets`, which at the left end is a limit."""
    is_end = offsets == 0
    limits = np.linalg.pinv(np.eye(len(matrix)) - matrix) @ rates
    return np.where(is_end, limits, rates + matrix @ y / np.where(is_end, 1, offsets))


@solver(integrate.solve_bvp)
def _solve_bvp(
    solve: Solve,
    fun: Any,
    bc: Any,
    x: Any,
    y: Any,
    p: Any = None,
    S: Any = None,
    *args: Any,
    **options: Any,
) -> Any:
    if solve.is_hidden:
        raise needs_values("solve_bvp, whose mesh depends on the values,")
    x, solve.start = double(x), double(y)
    fun, bc = (functools.partial(_as_array, f) for f in (fun, bc))
    count = 2 + (p is not None)
    plain = solve.watched.plain(fun, range(1, count)), solve.watched.plain(bc, range(count))
    guides = list(map(detaching, args)), {name: detaching(f) for name, f in options.items()}
    result = on_values(
        lambda *given: integrate.solve_bvp(*plain, *given, *guides[0], **guides[1]), x, y, p, S
    )
    # The nodes that SciPy has added keep their places between the given ones.
    mesh = pinned(np.interp(result.x, detached(x), x), result.x) if is_at_stake(x) else result.x
    shape, size = result.y.shape, result.y.size

    def split(z: Array) -> tuple[Array, ...]:
        return (z[:size].reshape(shape), z[size:])[: count - 1]

    def rate(x: Array, y: Array, *p: Array) -> Array:
        rates = fun(x, y, *p)
        return rates if S is None else _singular_term(rates, double(S), x - mesh[0], y)

    def equations(z: Array) -> Array:
        y, *p = split(z)
        defects = _defects(lambda x, y: rate(x, y, *p), mesh, y)
        return np.concatenate([np.ravel(defects), bc(y[:, 0], y[:, -1], *p)])

    found = np.append(result.y, [] if p is None else result.p)
    root = as_root(solve, equations, found, result.success)
    slopes = value_at(solve, lambda z: rate(mesh, *split(z)), root, result.yp)
    result.update(zip(("y", "p"), split(root), strict=False), x=mesh, yp=slopes)
    result.rms_residuals = guarded(result.rms_residuals, root, solve.name)
    result.sol = run_followed(interpolate.CubicHermiteSpline, mesh, result.y, slopes, 1)
    return result


def _as_array(function: Any, *args: Array) -> Array:
    return double(run_followed(function, *args))
