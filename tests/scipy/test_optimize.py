"""`scipy.optimize` under its own names."""

import math

import numpy as np
import pytest
from scipy import interpolate, optimize, sparse
from scipy.optimize import brentq, curve_fit, least_squares, minimize, minimize_scalar

import tapelib as tl
from tapelib.errors import NoRuleError, StateError
from tests.support.depth import some_of
from tests.support.numerical import assert_close
from tests.support.stock_scipy import X, check, check_transforms, table

TIMES = np.linspace(0, 2, 8)
FIT = ("x", "cost", "fun")
EXACT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def kepler(e, mean, eccentricity):
    return e - eccentricity * math.sin(e) - mean


def system(v, x):
    return [v[0] ** 3 + x[0] * v[1] - x[1], np.exp(v[1]) - x[2] - v[0] / 3]


def bowl(v, x):
    return np.sum(np.cosh(v - x[:3])) + x[3] * v[0] * v[1] / 3


def slopes(v, x):
    return np.sinh(v - x[:3]) + x[3] / 3 * np.array([v[1], v[0], 0])


def model(t, a, k):
    return a * np.exp(-k * t)


def model_slopes(t, a, k):
    return np.stack([model(t, 1, k), -t * model(t, a, k)], 1)


def data(x):
    return model(TIMES, 2, x[8]) + x[:8] / 5


def errors(p, x):
    return model(TIMES, *p) - data(x)


def fields(result, names):
    return [result[name] for name in names.split()]


ROOTS = (
    lambda x: brentq(kepler, 0, 4, (x[0], x[1]), 1e-14),
    lambda x: [
        f(lambda e: kepler(e, *x[:2]), x[2] - 1, 4, xtol=1e-14)
        for f in (optimize.bisect, optimize.ridder)
    ],
    lambda x: optimize.brenth(kepler, 0, 4, args=(x[0], 0.3), full_output=True)[1].root,
    lambda x: optimize.newton(kepler, x[0], lambda e, m, c: 1 - c * np.cos(e), (x[0], x[1])),
    lambda x: optimize.newton(lambda v: v**2 - x[0], np.sqrt(X[0]), tol=1e-13),
    lambda x: optimize.newton(lambda v: v**3 - x, np.ones(12), lambda v: 3 * v**2),
    lambda x: optimize.newton(lambda z: z * z + x[0] + 1j * x[1], 1j, lambda z: 2 * z),
    lambda x: optimize.root_scalar(kepler, (x[0], x[1]), bracket=[0, 4], xtol=1e-14).root,
    lambda x: optimize.root_scalar(lambda v: (v**3 - x[0], 3 * v**2), x0=1.0, fprime=True).root,
    lambda x: optimize.fsolve(system, [1, 1], (x,), xtol=1e-12),
    lambda x: optimize.fsolve(lambda v: v**3 - x[0], 1, full_output=True, xtol=1e-13)[0],
    lambda x: fields(optimize.root(system, x[:2], (x,), tol=1e-13), "x fun"),
    lambda x: optimize.root(system, [1, 1], (x,), "krylov", tol=1e-13).x,
    lambda x: optimize.broyden1(lambda v: v - np.tanh(v / 3 + x[:2]), x[2:4], f_tol=1e-13),
    lambda x: optimize.fixed_point(lambda v: np.cos(x[:2] * v), [1.0, 1.0], xtol=1e-13),
)
MINIMA = (
    lambda x: optimize.nnls(x.reshape(4, 3), x[:4] - 0.5),
    lambda x: [optimize.lsq_linear(x.reshape(4, 3), x[:4], (0, x[5]), "bvls")[k] for k in FIT],
    lambda x: fields(minimize(bowl, np.zeros(3), (x,), jac=slopes, tol=1e-10), "x fun"),
    lambda x: (
        minimize(
            lambda v: (bowl(v, x), slopes(v, x)), [0, 0, 0], jac=True, method="CG", tol=1e-10
        ).x
    ),
    lambda x: fields(
        minimize(
            bowl, np.zeros(3), (x,), jac=slopes, bounds=[(None, x[5]), (0, 9), (2, None)], tol=1e-15
        ),
        "x fun",
    ),
    lambda x: (
        minimize(
            bowl, np.ones(3), (x,), "SLSQP", slopes, bounds=optimize.Bounds(x[3], 9), tol=1e-16
        ).x
    ),
    lambda x: fields(least_squares(errors, [1, 1], "cs", args=(x,), **EXACT), "x cost fun jac"),
    lambda x: least_squares(errors, [1, 0.1], "cs", (0, [9, x[5]]), kwargs={"x": x}, **EXACT).x,
    lambda x: [
        least_squares(errors, [2, 1], "cs", args=(x,), loss=loss, f_scale=x[0] / 15, **EXACT).x
        for loss in ("huber", "cauchy")
    ],
    lambda x: optimize.leastsq(
        errors, [1, 1], (x,), lambda p, x: model_slopes(TIMES, *p), xtol=1e-15, ftol=1e-15
    )[0],
    lambda x: curve_fit(model, TIMES * x[9], data(x), jac=model_slopes, **EXACT),
    lambda x: curve_fit(
        model, TIMES, data(x), [1, 1], x[4:], True, jac=model_slopes, bounds=(0, 9), **EXACT
    ),
    lambda x: curve_fit(
        model, list(TIMES), data(x), sigma=np.diag(x[4:]) + 0.1, jac=model_slopes, **EXACT
    )[0],
)


@table(*ROOTS)
def test_roots(program):
    check(program, 1e-7, 1e-3, same=1e-9)


@table(*MINIMA)
def test_minima(program):
    check(program, 2e-5, 2e-3, same=1e-7)


@table(*some_of([*ROOTS, *MINIMA], 2))
def test_traced_and_batched(program):
    check_transforms(program, 1e-6)


def parabola(v, p):
    return np.sum((v - p) ** 2 + (v - p) ** 4)


@pytest.mark.parametrize(
    "solve",
    [
        lambda p: minimize_scalar(parabola, args=(p,)).x,
        lambda p: minimize_scalar(parabola, bounds=(0, 3), args=(p,)).x,
        lambda p: minimize_scalar(parabola, bounds=(0, p), args=(5,)).x,
        lambda p: optimize.fmin_l_bfgs_b(parabola, [0], args=(p,), approx_grad=True)[0][0],
        lambda p: optimize.fmin_l_bfgs_b(lambda v: (-v[0], [-1.0]), [0], bounds=[(0, p)])[0][0],
        lambda p: optimize.newton_krylov(lambda v: np.sinh(v - p), [0.0], f_tol=1e-9)[0],
        lambda p: optimize.differential_evolution(parabola, [(0, 3)], (p,), popsize=5, rng=0).x[0],
        lambda p: optimize.dual_annealing(parabola, [(0, p)], (5,), 3, rng=0).x[0],
        lambda p: optimize.basinhopping(parabola, [0], 1, minimizer_kwargs={"args": p}, rng=0).x[0],
        lambda p: optimize.golden(parabola, (p,)),
        lambda p: optimize.brent(parabola, (p,), full_output=True)[0],
        lambda p: optimize.fminbound(parabola, p, 9, (-1,)),
        lambda p: optimize.fmin(parabola, [0], (p,), disp=False)[0],
        *[
            lambda p, method=method: minimize(
                parabola, [1, 2], (p,), method, bounds=[(0, 9)] * 2
            ).x[0]
            for method in ("Nelder-Mead", "Powell", "L-BFGS-B", "TNC", "SLSQP", "COBYQA")
        ],
        lambda p: minimize(parabola, [0.1], (5,), "trust-constr", bounds=[(0, p)]).x[0],
        lambda p: minimize(
            parabola, [1], (p,), "trust-exact", tl.grad(parabola), tl.hessian(parabola)
        ).x[0],
    ],
)
def test_each_method_at_its_own_tolerance(solve):
    """The minimum is at p."""
    value, slope = tl.value_and_grad(solve)(0.7)
    assert value == solve(0.7)
    assert_close([slope, tl.jvp(solve, (0.7,), (1.0,))[1], tl.hessian(solve)(0.7)], [1, 1, 0], 1e-5)


def test_a_minimum_near_a_bound_is_not_on_it():
    def f(p):
        return minimize(lambda v: v[0] - p * np.log(v[0]), [1e-3], bounds=[(1e-9, 1)], tol=1e-14).x[
            0
        ]

    assert_close(tl.grad(f)(1e-3), 1, 1e-3)


@pytest.mark.filterwarnings("ignore:delta_grad")
@pytest.mark.parametrize("method", ["SLSQP", "trust-constr"])
@pytest.mark.parametrize("form", ["dicts", "classes"])
def test_constraints(method, form):
    """The nearest point whose sum is p₂, to (p₀, p₁, -1), has its last at the bound 0."""

    def f(p):
        rules = [
            {"type": "eq", "fun": lambda v, total: v.sum() - total, "args": [p[2]]},
            {"type": "ineq", "fun": lambda v: 9 - v @ v},
        ]
        if form == "classes":
            rules = [
                optimize.LinearConstraint(np.ones(3), p[2], p[2]),
                optimize.NonlinearConstraint(lambda v: v @ v, 0, 9),
            ]
        target = np.array([p[0], p[1], -1])
        return minimize(
            lambda v: np.sum((v - target) ** 2),
            np.ones(3),
            method=method,
            jac=lambda v: 2 * (v - target),
            bounds=[(0, None)] * 3,
            constraints=rules,
        ).x

    assert_close(tl.jacobian(f)(X[:3]), [[0.5, -0.5, 0.5], [-0.5, 0.5, 0.5], [0, 0, 0]], 1e-6)


def test_a_large_minimum():
    def f(weight):
        def energy(u):
            return np.sum((u - 1) ** 2 + weight * u**2) + np.sum(np.diff(u) ** 2)

        return minimize(energy, np.zeros(5000), method="L-BFGS-B", jac=tl.grad(energy)).x.mean()

    assert_close(tl.grad(f)(1.0), -0.25, 1e-5)


@pytest.mark.parametrize(
    "f",
    [
        lambda p: brentq(lambda v: 1.0 * (v > p) - 0.5 + v / 9, 0, 2),
        lambda p: minimize_scalar(lambda v: abs(v - p) + v**2 / 9).x,
        lambda p: minimize_scalar(lambda v: 0.003 * abs(v - p) + (v - 0.701) ** 2).x,
        lambda p: minimize(parabola, [9], (p,), options={"maxiter": 1}).x[0],
        lambda p: optimize.root(lambda v: v**2 + p, [1]).x[0],
    ],
)
def test_what_is_no_smooth_solution_has_no_derivative(f):
    with pytest.raises(ValueError, match="no derivative"):
        tl.grad(f)(0.7)


def test_the_rest_of_a_report_can_be_read_but_not_differentiated():
    def f(p, name):
        result = minimize(parabola, [0], (p,))
        assert result.success and result.nit > 0 and result.hess_inv[0, 0] > 0
        return np.sum(result[name])

    assert_close(tl.grad(f)(0.7, "x"), 1, 1e-6)
    with pytest.raises(NoRuleError, match="reports"):
        tl.grad(f)(0.7, "hess_inv")
    assert np.isnan(tl.jvp(lambda p: f(p, "hess_inv"), (0.7,), (1.0,))[1])


def test_a_callback_that_remembers_its_last_result():
    def f(p):
        memory = {}

        def residual(v):
            if not np.array_equal(v, memory.get("at")):
                memory.update(at=v.copy(), value=v**2 - p)
            return memory["value"]

        return optimize.fsolve(residual, [1.0])[0]

    assert_close(tl.grad(f)(4.0), 0.25, 1e-8)


@pytest.mark.parametrize("a", np.linspace(0.1, 5, 12))
def test_a_residual_that_is_all_rounding_is_not_taken_for_a_changed_one(a):
    curve = interpolate.CubicSpline(np.arange(6), np.arange(6) ** 2 + 1)

    def root(a):
        return brentq(lambda x: curve(0.9 * x) + math.expm1(0.7 * x) - 1 - a, 0, 5, xtol=1e-15)

    x = root(a)
    assert_close(tl.grad(root)(a), 1 / (1.62 * x + 0.7 * math.exp(0.7 * x)))


def test_a_callback_whose_large_array_has_changed_is_refused():
    def root(a):
        weights = np.ones(200_000)
        found = brentq(lambda x: x**3 * weights.mean() - a, 0, 5)
        weights *= 2
        return found

    with pytest.raises(StateError, match="no longer computes"):
        tl.grad(root)(2.0)


@pytest.mark.filterwarnings("ignore::tapelib.graph.RetracingWarning")
def test_a_solver_that_fails_in_the_first_call_does_not_decide_the_others():
    def root(a):
        try:
            return brentq(lambda x: x - a, 0, 1)
        except ValueError:
            return 7.0

    assert_close(list(map(tl.function(root), [2.0, 0.25, 3.0])), [7, 0.25, 7])


def test_a_batch_of_callbacks_that_may_raise():
    table = interpolate.interp1d([0, 1, 2], [0, 2, 6])
    roots = tl.vmap(lambda a: brentq(lambda x: table(x) - a, 0, 2))
    assert_close(roots(np.array([1.0, 4.0])), [0.5, 1.5])


def test_a_solver_that_needs_no_derivative_is_left_alone():
    def f(p):
        return p * brentq(lambda v: math.erf(v) - 0.5, 0, 1)

    assert_close(tl.grad(f)(2.0), f(1.0))


@pytest.mark.parametrize("search", [optimize.fmin_slsqp, optimize.linearmixing])
def test_a_solver_with_no_rule_is_named(search):
    with pytest.raises(TypeError, match=search.__name__):
        tl.grad(lambda p: search(lambda v: parabola(v, p), [0.7]))(0.7)


@pytest.mark.parametrize("transform", [tl.follow, tl.function])
def test_a_sparse_jacobian_guides_a_fit(transform):
    def root(p):
        def slopes(y):
            return sparse.diags_array(3 * y * y * p)

        return optimize.least_squares(lambda y: p * y**3 - 1, [1, 1], slopes, **EXACT).x.sum()

    p = np.array([0.5, 2.0])
    assert_close(transform(tl.grad(root))(p), -(p ** (-4 / 3)) / 3, 1e-7)
