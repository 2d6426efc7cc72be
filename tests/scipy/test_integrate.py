"""`solve_ivp`, `odeint` and `quad` under their own names."""

import math
import tracemalloc

import numpy as np
import pytest
from scipy import integrate, interpolate, optimize, sparse, special
from scipy.integrate import odeint, quad, solve_ivp

import tapelib as tl
from tapelib.errors import ConversionError, NoRuleError, StateError
from tapelib.scipy._integrate import adjoints, trajectories
from tests.support.depth import DEEP
from tests.support.numerical import assert_close
from tests.support.stock_scipy import X, check, check_transforms, table

METHODS = ("RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA")
TIGHT = {"rtol": 1e-10, "atol": 1e-12}
FINE = {"method": "DOP853", **TIGHT}
TIMES = np.array([0.0, 0.4, 1.1])
FORCING = interpolate.CubicSpline([0, 1, 2, 3], [0, 1, -1, 2])


def prey(t, y, a, b):
    return [a * y[0] - y[0] * y[1], y[0] * y[1] - b * y[1] + math.sin(t)]


def hunted(x, **options):
    return solve_ivp(prey, (0, 1.2), x[:2], args=(x[2], x[3]), **FINE | options)


def in_a_class(x):
    class Pendulum:
        def __init__(self):
            self.length, self.friction = x[0], x[1:3]

        def rate(self, t, y):
            dy = np.zeros(2)
            dy[0], dy[1] = y[1], -np.sin(y[0]) / self.length - self.friction @ y
            return dy

    return solve_ivp(Pendulum().rate, (0, 1), [1, 0], **FINE).y[:, -1]


def untraceable(x):
    """It counts, and reads a table by a key."""
    calls, table, k = [0], {0: 1.0, 1: 2.0}, float(x[0])

    def rate(t, y):
        calls[0] += 1
        return -k * y * table[int(t > 5)] + x[1] * t

    return solve_ivp(rate, (0, x[2]), x[3:5], **FINE).y[:, -1]


def bouncing(x):
    def ground(t, y, *args):
        return y[0] - x[4] / 10

    ground.terminal, ground.direction = True, -1
    t, y, found = 0.0, [x[0], 0.0], []
    for _ in range(2):
        sol = solve_ivp(
            lambda t, y, c: [y[1], -9 - c * y[1]], (t, 9), y, args=[x[1]], events=ground, **FINE
        )
        t, y = sol.t[-1], sol.y[:, -1] * [1, -x[3]]
        found += [sol.t_events[0], sol.y_events[0]]
    return t, y, found


def crossings(x):
    events = [lambda t, y: y[0] - x[1], lambda t, y: t - x[2], lambda t, y: 1]
    sol = solve_ivp(
        lambda t, y: [y[1], -9 * x[0] * y[0]], (0, 3), [1, 0], t_eval=TIMES, events=events, **FINE
    )
    return sol.t_events[:2], sol.y_events[:2], sol.y


def in_two_stages(x):
    def rate(t, y):
        return -y * (x[1] if t < x[0] else 3 * x[2])

    first = solve_ivp(rate, (0, x[0] - 1e-13), [1.0], **FINE)
    return solve_ivp(rate, (x[0], 2), first.y[:, -1], **FINE).y[0, -1]


def in_a_loop(x):
    return [solve_ivp(lambda t, y: -k * y, (0, 1), [1], **FINE).y[0][-1] for k in x[:2]]  # noqa: B023


def shooting(x):
    def miss(speed):
        return (
            solve_ivp(lambda t, y: [y[1], -x[0] * np.sin(y[0])], (0, 1), [0, speed], **FINE).y[
                0, -1
            ]
            - x[1]
        )

    return optimize.brentq(miss, 0, 2, xtol=1e-13)


def turning_point(x):
    return quad(
        lambda s: 1 / np.sqrt(x[0] ** 2 - s**2 + x[1] * (x[0] ** 4 - s**4)), 0, x[0], epsrel=1e-11
    )[0]


ODES = (
    lambda x: hunted(x, t_eval=TIMES).y,
    lambda x: hunted(x, t_eval=np.cumsum(x[4:7]) / 3).y,
    lambda x: hunted(x, dense_output=True).sol([x[5], 0.1, x[6]]),
    lambda x: solve_ivp(prey, (x[0], -x[1]), [1, 2], args=(1.0, x[2]), **FINE).y[:, -1],
    lambda x: (
        solve_ivp(
            lambda t, y: -1j * x[0] * y[::-1] + x[1], (0, 1), x[2:4] + 1j, t_eval=[1], **FINE
        ).y
    ),
    lambda x: solve_ivp(
        lambda t, y: x[0] * FORCING(t * x[1]) - y, (0, 1), [0], vectorized=True, **FINE
    ).y.T[-1],
    lambda x: (
        solve_ivp(lambda t, y: sparse.diags(x[:3], 1) @ y, (0, 1), x[4:8], t_eval=[1], **FINE).y
    ),
    lambda x: odeint(
        lambda y, t, *p: prey(t, y, *p), x[:2], TIMES + x[4], (x[2], x[3]), rtol=1e-12, atol=1e-13
    ),
    lambda x: odeint(
        lambda t, y: -x[0] * y,
        1.0,
        TIMES,
        Dfun=lambda t, y: [[-x[0]]],
        tfirst=True,
        rtol=1e-12,
        atol=1e-13,
    ),
    in_a_class,
    in_two_stages,
    in_a_loop,
)
INTEGRALS = (
    lambda x: quad(lambda s: np.exp(-x[0] * s**2) * math.cos(x[1] * s), x[2], 2 + x[3])[0],
    lambda x: quad(lambda s, a, b: s**a * np.exp(-b * s), 0, np.inf, (x[0], x[1]), epsrel=1e-12)[0],
    lambda x: quad(lambda s: special.erf(s - x[0]) ** 2 - 1, -np.inf, x[1], epsabs=1e-13)[0],
    lambda x: quad(math.sin, x[1], x[0] - 3)[0],
    lambda x: quad(lambda s: x[0] * s if s < 1 else x[1], 0, 1 + x[2], points=[1])[0],
    lambda x: quad(lambda s: np.exp(-x[0] * s), 0, np.inf, weight="cos", wvar=2, epsabs=1e-12)[0],
    lambda x: quad(lambda s: np.exp(1j * x[0] * s), 0, x[1], complex_func=True)[0],
    lambda x: integrate.quad_vec(lambda s: np.sin(np.outer(x, x[:3]) * s), x[1], 1)[0],
    lambda x: integrate.fixed_quad(lambda s: np.exp(x[0] * s), 0, 1)[0],
)
EAGER = (
    untraceable,
    bouncing,
    crossings,
    lambda x: integrate.dblquad(lambda v, u: np.exp(x[0] * u * v), 0, x[1], 0, lambda u: x[2] * u)[
        0
    ],
)


@table(*ODES, *INTEGRALS, *EAGER)
def test_value_and_derivatives(program):
    # It is quad within quad, whose second order is checked, and takes the square of the time.
    is_slow = "dblquad" in program.__code__.co_names and not DEEP
    check(program, 1e-6, 1e-3, 2 - is_slow, same=1e-9)


@table(
    shooting,
    lambda x: quad(lambda u: (1 + x[1] * x[0] ** 2 * (1 + np.sin(u) ** 2)) ** -0.5, 0, 1.5)[0],
    lambda x: solve_ivp(lambda t, y: max(x[0] - t, 0) - y, (0, 2), [1], **FINE).y[0, -1],
)
def test_first_derivatives(program):
    check(program, 1e-6, 1e-3, order=1, same=1e-9)


@table(*ODES, *INTEGRALS)
def test_traced_and_batched(program):
    check_transforms(program, 1e-8)


@table(*ODES[:5], untraceable, bouncing)
def test_by_the_adjoint(program, monkeypatch):
    monkeypatch.setattr(trajectories, "_SMALL", 0)
    monkeypatch.setattr(trajectories, "_FEW", 0)
    check(program, 1e-6, 1e-3, same=1e-9)


def decay(p, method, **options):
    """The second unknown is stiff. It is p₁ (exp(-p₀ t) - exp(-50 t)) / (50 - p₀)."""
    rate = lambda t, y: [-p[0] * y[0], p[1] * y[0] - 50 * y[1]]  # noqa: E731
    return solve_ivp(rate, (0, 2), [1, 0], method, [1, 2], **options).y[1].sum()


def exact_decay(p):
    return sum(p[1] * (np.exp(-p[0] * t) - np.exp(-50 * t)) / (50 - p[0]) for t in (1, 2))


@pytest.mark.parametrize("way", ["sensitivities", "adjoint", "compiled"])
@pytest.mark.parametrize("method", METHODS)
def test_each_method_is_as_accurate_as_asked(method, way, monkeypatch):
    if way == "adjoint":
        monkeypatch.setattr(trajectories._Trajectory, "_has_few", lambda *_: False)
    f = tl.value_and_grad(lambda p: decay(p, method, rtol=1e-6, atol=1e-10))
    if way == "compiled":
        f = tl.function(f, jit_compile=True).trace(X[:2])
    value, gradient = f(X[:2])
    np.testing.assert_allclose(gradient, tl.grad(exact_decay)(X[:2]), 2e-5)
    is_scipys = way != "compiled" or method in METHODS[:3]
    np.testing.assert_allclose(
        value, decay(X[:2], method, rtol=1e-6, atol=1e-10), 1e-8 if is_scipys else 2e-5
    )


@pytest.mark.parametrize("method", ["RK45", "BDF"])
def test_machine_code_does_not_return_to_scipy(method, monkeypatch):
    f = tl.function(tl.hessian(lambda p: decay(p, method, rtol=1e-8, atol=1e-12)), jit_compile=True)
    monkeypatch.setattr(trajectories._Trajectory, "compute", None)
    np.testing.assert_allclose(f(X[:2]), tl.hessian(exact_decay)(X[:2]), 1e-5, 1e-9)


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: tl.function(f, jit_compile=True)])
def test_the_derivative_at_rest_has_steps_of_its_own(transform):
    def f(push):
        return solve_ivp(
            lambda t, y: [y[1], push - 100 * y[0]], (0, 3), [0, 0], rtol=1e-8, atol=1e-12
        ).y[0, -1]

    assert_close(transform(tl.grad(f))(0.0), (1 - np.cos(30)) / 100, 1e-8)


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: tl.function(f, jit_compile=True)])
def test_drag_on_a_body_at_rest(transform):
    def f(c):
        return solve_ivp(
            lambda t, v: [0, 1] - c * np.linalg.norm(v) * v, (0, 1), [0, 0], **TIGHT
        ).y[1, -1]

    assert_close(transform(tl.grad(f))(1.0), (1 - np.tanh(1) ** 2 - np.tanh(1)) / 2, 1e-8)


def test_many_parameters_on_a_stiff_grid():
    n, wave = 300, np.sin(np.linspace(0, np.pi, 302)[1:-1])
    second = sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], (n, n), "csr") * (n + 1) ** 2

    def f(loss):
        sol = solve_ivp(
            lambda t, u: second @ u - loss * u,
            (0, 0.1),
            wave,
            "BDF",
            jac=second,
            rtol=1e-7,
            atol=1e-10,
        )
        return sol.y[:, -1] @ wave

    rate = wave @ (second @ wave) / (wave @ wave)
    assert_close(tl.grad(f)(np.zeros(n)), -0.1 * np.exp(0.1 * rate) * wave**2, 1e-6)


def test_the_adjoint_keeps_to_its_budget(monkeypatch):
    monkeypatch.setattr(adjoints, "BUDGET", 1 << 21)
    speeds = np.linspace(1, 2, 2000)

    def f(w):
        return solve_ivp(
            lambda t, y: np.cos(w * t), (0, 9), 0 * speeds, t_eval=[9], max_step=0.03
        ).y.sum()

    tl.grad(f)(speeds)
    tracemalloc.start()
    gradient = tl.grad(f)(speeds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(gradient, 9 * np.cos(9 * speeds) / speeds - np.sin(9 * speeds) / speeds**2, 1e-6)
    # All 300 steps would take 24 MB.
    assert peak < 6e6


def stateful_switch(p):
    calls = []
    return solve_ivp(lambda t, y: calls.append(1) or [float(float(y[0]) < p)], (0, 2), [0.0]).y[
        0, -1
    ]


@pytest.mark.parametrize(
    "transform", [tl.grad, tl.jacobian, lambda f: tl.function(tl.grad(f), jit_compile=True)]
)
@pytest.mark.parametrize(
    "f",
    [
        lambda p: solve_ivp(lambda t, y: [1.0 if t < p else 0.0], (0, 2), [0]).y[0, -1],
        lambda p: solve_ivp(lambda t, y: 1 + np.heaviside(y - 1, 0), (0, 2), [p / 2]).y[0, -1],
        lambda p: odeint(lambda y, t: t % p, 0, [0, 2])[-1, 0],
        lambda p: solve_ivp(lambda t, y: [{0: 1, 1: 2, 2: 0}[int(t / p)]], (0, 2), [0]).y[0, -1],
        stateful_switch,
        lambda p: stateful_switch(float(p)),
    ],
)
def test_a_switch_that_moves_points_to_events(f, transform):
    with pytest.raises(NoRuleError, match=r"jumps at t = .*terminal event"):
        transform(f)(0.9)


def test_a_switch_at_a_fixed_time_is_no_obstacle():
    def f(p, when):
        return solve_ivp(lambda t, y: [p if t < when else 0], (0, 2), [0], **TIGHT).y[0, -1]

    assert_close(tl.function(tl.grad(f), jit_compile=True)(1.0, 0.7), 0.7, 1e-7)


def test_a_jump_of_an_integrand_or_of_its_slope():
    with pytest.raises(NoRuleError, match=r"integrand of quad jumps at 0\.3"):
        tl.grad(lambda p: quad(lambda s: 1.0 * (s > p), 0, 1)[0])(0.3)
    call = tl.grad(lambda p: quad(lambda s: np.maximum(s - p, 0), 0, 1)[0])
    assert_close(call(0.3), -0.7, 1e-7)
    with pytest.raises(NoRuleError, match="slope of the integrand"):
        tl.grad(call)(0.3)


def test_a_singularity_at_a_limit_that_moves():
    with pytest.raises(ValueError, match="infinite at a tracked limit"):
        tl.grad(turning_point)(X)


def test_a_solve_that_failed():
    def f(p):
        sol = solve_ivp(lambda t, y: p * y**2, (0, 2), [1.0])
        return sol.y[0, -1] if sol.success else -p

    assert tl.grad(f)(1.0) == tl.function(tl.grad(f), jit_compile=True)(1.0) == -1
    with pytest.raises(ValueError, match="failed, so it has no derivative"):
        tl.grad(lambda p: solve_ivp(lambda t, y: p * y**2, (0, 2), [1.0]).y[0, -1])(1.0)


def test_what_no_graph_can_hold_runs_as_python():
    def area(p):
        sol = solve_ivp(lambda t, y: -p * y, (0, 1), [1], max_step=0.01)
        return np.trapezoid(sol.y[0], sol.t)

    assert_close(tl.function(tl.grad(area))(1.0), 2 / np.e - 1, 1e-4)
    with pytest.raises(ConversionError, match="t_eval"):
        tl.vmap(area)(X)


def test_the_effects_of_a_callback_are_the_plain_calls():
    class Model:
        calls = 0

        def rate(self, t, y):
            self.calls += 1
            self.flux = self.k * y
            return -self.flux

        def solved(self, k):
            self.k = k
            return solve_ivp(self.rate, (0, 1), [1.0])

    plain, tracked = Model(), Model()
    tl.grad(lambda k: tracked.solved(k).y[0, -1])(0.5)
    assert tracked.calls == plain.solved(0.5).nfev
    with pytest.raises(StateError, match="stored"):
        tl.grad(lambda k: tracked.solved(k).y[0, -1] + tracked.flux[0])(0.5)


def test_a_variable_under_a_tape():
    k = tl.Variable(0.5)
    with tl.GradientTape() as tape:
        y = tl.follow(lambda: solve_ivp(lambda t, y: -k * y, (0, 1), [1.0], **TIGHT).y[0, -1])()
    assert_close(tape.gradient(y, k), -np.exp(-0.5), 1e-8)
