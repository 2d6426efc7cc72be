import math
import sys

import numpy as np
import pytest
from scipy import optimize, sparse
from scipy.sparse.linalg import spsolve

import tapelib as tl
from tapelib.errors import CaptureError, InvalidTypeError, InvalidValueError, StateError
from tapelib.testing import check_grads
from tests.support.numerical import assert_close
from tests.support.unfollowed import as_plain

RANDOM = np.random.default_rng(0)
A = RANDOM.normal(size=(3, 3)) + 3 * np.eye(3)
P = np.array([0.5, 1.0, 2.0])

sqrt = tl.implicit_root(lambda x, p: x * x - p, lambda p: np.asarray(p) ** 0.5)


def cubic(x, a, b):
    return a @ x + x**3 - b


cubic_root = tl.implicit_root(
    cubic, lambda a, b: optimize.root(cubic, np.zeros(3), args=(a, b), tol=1e-14).x
)


def forward(f):
    return lambda p: tl.jvp(f, (p,), (np.ones_like(p),))[1]


def total(f):
    return lambda *args: np.sum(f(*args))


@pytest.mark.parametrize("first", [tl.grad, forward])
@pytest.mark.parametrize("second", [tl.grad, forward])
@pytest.mark.parametrize("third", [tl.grad, forward])
def test_third_derivative_in_every_nesting(first, second, third):
    assert_close(third(second(first(sqrt)))(4.0), 3 / 8 * 4.0**-2.5)


def test_a_system_against_finite_differences():
    check_grads(cubic_root, (A, P))


def test_nests_and_parameters_that_are_no_floats():
    def residual(x, p, power, mode):
        assert (type(power), mode) == (int, "product")
        return [x["u"] ** power - p[0], x["v"][0] - x["u"] * p[1]]

    def solve(p, power, mode):
        u = math.pow(p[0], 1 / power)
        return {"u": u, "v": (u * p[1],)}

    g = tl.implicit_root(residual, solve)
    check_grads(lambda p: g(p, 3, "product"), ((2.0, P),))


def test_complex_residual_that_is_not_holomorphic():
    g = tl.implicit_root(
        lambda z, p: 2 * z + np.conj(z) - p**2, lambda p: (p**2).real / 3 + 1j * (p**2).imag
    )
    check_grads(g, (np.array([1 + 2j, 0.5 - 1j]),))


def test_float32():
    p = P.astype(np.float32)
    value, tangent = tl.jvp(sqrt, (p,), (np.ones_like(p),))
    gradient = tl.grad(total(sqrt))(p)
    assert value.dtype == tangent.dtype == gradient.dtype == np.float32
    assert_close(gradient, 0.5 / np.sqrt(P), 1e-6)


def test_solve_runs_once_on_plain_copies_as_if_nothing_recorded():
    calls = []

    def solve(p):
        calls.append((type(p), type(tl.jacobian(np.sin)(p))))
        p **= 0.5
        return list(p)

    g, p = tl.implicit_root(lambda x, p: x**2 - p, solve), P.copy()
    assert type(g(p)) is np.ndarray
    assert_close(tl.hessian(total(g))(p), np.diag(-0.25 * P**-1.5))
    assert calls == [(np.ndarray, np.ndarray)] * 2
    assert_close(p, P)


def test_vmap_in_any_order():
    slopes, curvatures = 0.5 * P**-0.5, -0.25 * P**-1.5
    assert_close(tl.vmap(sqrt)(P), np.sqrt(P))
    assert_close(tl.vmap(tl.grad(sqrt))(P), slopes)
    assert_close(tl.vmap(forward(tl.grad(sqrt)))(P), curvatures)
    assert_close(tl.grad(total(tl.vmap(sqrt)))(P), slopes)
    assert_close(tl.hessian(total(tl.vmap(sqrt)))(P), np.diag(curvatures))
    weighted = tl.grad(lambda p, w: np.sum(w * sqrt(p)))
    assert_close(tl.vmap(weighted, (None, 0))(P, A), A * slopes)


@pytest.mark.parametrize("inner", ["forward", "reverse"])
@pytest.mark.parametrize("outer", ["forward", "reverse"])
def test_jacobians_invert_once(inner, outer, monkeypatch):
    x = cubic_root(A, P)
    inverse = np.linalg.inv(A + np.diag(3 * x**2))
    expected = -np.einsum("im,m,mj,mk->ijk", inverse, 6 * x, inverse, inverse)
    calls, invert = [], np.linalg.inv
    monkeypatch.setattr(np.linalg, "inv", lambda a: calls.append(a) or invert(a))
    assert_close(tl.jacobian(tl.jacobian(cubic_root, 1, inner), 1, outer)(A, P), expected, 1e-9)
    assert len(calls) == 1


def test_a_residual_may_write_to_its_arguments():
    def residual(x, p, scratch):
        scratch[:] = x[::-1]
        x *= scratch[::-1]
        p[1:] *= -1
        x[1:] += p[1:]
        x[0] -= p[0]
        return x

    g = tl.implicit_root(residual, lambda p, scratch: np.sqrt(p))
    assert_close(tl.hessian(total(g))(P, np.zeros(3)), np.diag(-0.25 * P**-1.5))


@pytest.mark.parametrize("size", [3, 5000])
def test_a_residual_with_only_an_opaque_vjp(size):
    exp = tl.primitive(np.exp, vjp=lambda g, out, x: [as_plain(g) * out])
    g = tl.implicit_root(lambda x, p: exp(x) - p, lambda p: np.log(p) + 1e-10)
    p = np.linspace(1, 2, size)
    assert_close(tl.grad(total(g))(p), 1 / p, 1e-8)


@pytest.mark.parametrize(
    ("residual", "solve"),
    [
        (lambda x, p, t: x - p * t, lambda p, t: 2 * p),
        (lambda x, p, t: x - 2 * p, lambda p, t: t * p),
        (lambda x, p, t: x - 2 * p, lambda p, t: float(t) * p),
        (lambda x, p, t: x - 2 * p, lambda p, t: t),
    ],
)
def test_captured_tensors(residual, solve):
    def f(t):
        return tl.implicit_root(lambda x, p: residual(x, p, t), lambda p: solve(p, t))(1.0)

    with pytest.raises(CaptureError, match="argument"):
        tl.grad(f)(2.0)
    with pytest.raises(CaptureError, match="argument"), tl.GradientTape():
        f(tl.Variable(2.0))
    with pytest.raises(CaptureError, match="argument"):
        tl.vmap(f)(np.full(2, 2.0))


def test_a_transform_inside_solve_hides_no_capture():
    def f(a):
        return tl.implicit_root(np.subtract, lambda p: tl.vjp(lambda y: a, p)[0])(a)

    with pytest.raises(CaptureError, match="`solve` of implicit_root uses a tracked"):
        tl.grad(f)(1.0)


def test_a_residual_that_changes_before_the_derivative():
    factor = np.array(2.0)
    _, pullback = tl.vjp(tl.implicit_root(lambda x, p: factor * x - p, lambda p: p / 2), 1.0)
    factor += 1
    with pytest.raises(StateError, match="no longer"):
        pullback(1.0)


def fixed_point(f):
    x = 1.0
    while abs(f(x)) > 1e-6:
        x -= f(x)
    return x


@pytest.mark.parametrize(
    "solver",
    [
        fixed_point,
        lambda f: optimize.brentq(f, -1, 7),
        lambda f: optimize.newton(f, 1.0),
        lambda f: optimize.root(f, 1.0).x[0],
        lambda f: np.float32(optimize.brentq(f, -1, 7)),
    ],
)
@pytest.mark.parametrize("p", [0.0, 1e-12, 1e-6, 1e-3, 2.0])
def test_real_solvers_pass_also_near_zero(solver, p):
    def residual(x, p):
        return x - np.sin(x) / 2 - p

    g = tl.implicit_root(residual, lambda p: solver(lambda x: residual(x, p)))
    assert_close(tl.grad(g)(p), 1 / (1 - np.cos(g(p)) / 2), 1e-6)


def test_unknowns_that_are_small_beside_their_neighbours():
    matrix = 3 * np.eye(15) - np.eye(15, k=1) - np.eye(15, k=-1)

    def jacobi(b):
        x = np.zeros(15)
        while np.max(abs(step := (matrix @ x - b) / 3)) > 1e-6:
            x -= step
        return x

    for solve, b in [
        (jacobi, np.eye(15)[0]),
        (lambda b: np.linalg.solve(matrix, b) + 1e4, matrix @ np.arange(15) * 1e12),
    ]:
        g = tl.implicit_root(lambda x, b: matrix @ x - b, solve)
        assert_close(tl.jacobian(g)(b), np.linalg.inv(matrix))


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("weight", [1e-20, 1e20])
@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_no_root_in_any_units(power, weight, unit):
    units = np.array([1, unit, 1])

    def with_error(error):
        return tl.implicit_root(
            lambda x, p: weight * ((x / units) ** power - p),
            lambda p: units * p ** (1 / power) * [1, 1 + error, 1],
        )

    assert_close(forward(with_error(1e-7))(P) / units, P ** (1 / power - 1) / power, 1e-6)
    if unit < 1:
        # By any solver's measure it has converged.
        assert_close(with_error(0.01)(P) / units, P ** (1 / power), 2e-4)
        assert_close(forward(with_error(0.01))(P) / units, P ** (1 / power - 1) / power, 2e-4)
    else:
        with pytest.raises(InvalidValueError, match="not a root"):
            with_error(0.01)(P)


@pytest.mark.parametrize("mode", [tl.grad, forward])
@pytest.mark.parametrize("size", [2, 30, 700])
@pytest.mark.parametrize("small", [5e-5, 1e-9, 1e-30])
@pytest.mark.parametrize("dtype", [np.float32, float])
def test_a_small_unknown_is_as_accurate_as_the_others(mode, size, small, dtype):
    def solve(a):
        return (np.r_[3 * small, np.ones(size - 1)] / a).astype(dtype)

    def residual(x, a):
        return a * x - np.r_[small, np.ones(size - 1)]

    g = tl.implicit_root(residual, solve)
    assert g(2.0).dtype == dtype
    assert_close(mode(lambda a: g(a)[0].astype(float) / small)(2.0), -0.25, 1e-3)
    assert_close(mode(lambda a: (g(a)[0].astype(float) / small) ** 2)(2.0), -0.25, 1e-3)


def test_a_result_that_is_accurate_is_returned_as_it_is():
    g = tl.implicit_root(lambda x, p: x * x - p, lambda p: p**0.5 * (1 + 1e-5))
    assert g(P).tolist() == (P**0.5 * (1 + 1e-5)).tolist()
    corrected = tl.implicit_root(lambda x, p: x + x**3 - p, lambda p: 1e-7)(1e-9)
    assert type(corrected) is float
    assert_close(corrected / 1e-9, 1.0, 2e-4)


def test_a_solver_that_stops_on_the_wrong_side_of_a_kink():
    g = tl.implicit_root(lambda x, p: x + np.maximum(x, 0) - p, lambda p: -1e-7)
    assert_close(tl.value_and_grad(g)(1e-9), (5e-10, 0.5))


def test_a_residual_that_changes_and_keeps_its_value():
    factor = np.array(2.0)
    _, pullback = tl.vjp(tl.implicit_root(lambda x, p: factor * x - p, lambda p: p / 2), 0.0)
    factor += 1
    with pytest.raises(StateError, match="no longer"):
        pullback(1.0)


@pytest.mark.parametrize(
    ("solve", "error", "message"),
    [
        (lambda p: 0 * p, InvalidValueError, "not a root"),
        (lambda p: p * np.nan, InvalidValueError, "NaN"),
        (lambda p: None, InvalidTypeError, "return"),
        (lambda p: (p, "converged"), InvalidTypeError, "only numbers.*root alone"),
        (lambda p: optimize.root(lambda x: x * x - p, p), InvalidTypeError, r"Return its `\.x`"),
        (lambda p: 1.0, InvalidValueError, "size 3, but the root has size 1"),
    ],
)
def test_bad_results(solve, error, message):
    with pytest.raises(error, match=message):
        tl.grad(total(tl.implicit_root(lambda x, p: x * x - p, solve)))(P)
    assert_close(tl.grad(sqrt)(4.0), 0.25)


def test_a_keyword_is_refused():
    with pytest.raises(InvalidTypeError, match="Pass parameters by position"):
        sqrt(p=4.0)


@pytest.mark.parametrize("exp", [np.exp, math.exp])
def test_a_large_equation_hides_no_other_where_there_is_no_newton_step(exp):
    def residual(x, p):
        return [x[0] - 1e6, exp(x[1] ** 2) - p]

    g = tl.implicit_root(residual, lambda p: [1e6, 0.0])
    assert_close(g(1 + 1e-12), [1e6, 0.0])
    with pytest.raises(InvalidValueError, match="not a root"):
        g(0.5)


RANK_TWO = A[:, :2] @ A[:2]


@pytest.mark.parametrize("mode", [tl.grad, forward])
@pytest.mark.parametrize(
    ("residual", "solve"),
    [
        (lambda x, p: x * x - p, lambda p: 0.0),
        (lambda x, p: np.sin(x) - (1 - p), lambda p: np.pi / 2),
        (lambda x, p: RANK_TWO @ (x - p - P), lambda p: p + P),
        (lambda x, p: x - np.mean(x) + p * np.sin(x), lambda p: np.ones(700)),
        (lambda x, p: 2 * x - np.roll(x, 1) - np.roll(x, -1) - p, lambda p: np.ones(5000)),
    ],
)
def test_a_singular_system_has_a_value_but_no_derivative(residual, solve, mode):
    g = tl.implicit_root(residual, solve)
    assert_close(g(0.0), solve(0.0))
    with pytest.raises(InvalidValueError, match="singular"):
        mode(total(g))(0.0)


@pytest.mark.parametrize(
    ("residual", "x"),
    [
        (lambda x, p: np.tan(x) - p, np.pi / 2 + 1e-12),
        (lambda x, p: np.sin(x) - p / 2, 1e5),
        (lambda x, p: (x - p) ** 2, 1 + 1e-6),
    ],
)
def test_a_short_newton_step_is_not_enough(residual, x):
    with pytest.raises(InvalidValueError, match="not a root"):
        tl.grad(tl.implicit_root(residual, lambda p: x))(1.0)


def test_a_kink_near_the_root_is_not_singular():
    g = tl.implicit_root(lambda x, p: x + np.maximum(x, 0) - p, lambda p: p)
    assert_close(tl.grad(g)(-1e-13), 1.0)


@pytest.mark.parametrize("size", [5, 5000])
def test_badly_scaled_is_not_singular(size):
    rows, units = 10.0 ** np.random.default_rng(0).uniform(-12, 12, (2, size))

    def residual(x, p):
        u = x / units - p
        return rows * (3 * u + np.roll(u, 1))

    g = tl.implicit_root(residual, lambda p: units * p)
    assert_close(tl.grad(lambda p: np.sum(g(p) / units))(np.ones(size)), np.ones(size), 1e-8)


def drift_diffusion(u, source):
    padded, n = np.pad(u, 1), len(u) + 1
    return n * n * (2 * u - padded[2:] - padded[:-2]) + 20 * n * (u - padded[:-2]) - source


def test_an_ill_conditioned_boundary_value_problem():
    size, n = 5000, 5001.0
    bands = [-n * n - 20 * n, 2 * n * n + 20 * n, -n * n]
    matrix = sparse.diags_array(bands, offsets=[-1, 0, 1], shape=(size, size), format="csc")
    g, ones = tl.implicit_root(drift_diffusion, lambda b: spsolve(matrix, b)), np.ones(size)
    assert_close(tl.grad(total(g))(ones), spsolve(matrix.T, ones), 1e-9)
    assert_close(forward(g)(ones), spsolve(matrix, ones), 1e-9)
    # The residual of this is a billionth of its terms.
    with pytest.raises(InvalidValueError, match="not a root"):
        tl.implicit_root(drift_diffusion, lambda b: 1.01 * spsolve(matrix, b))(ones.astype("f4"))


@pytest.mark.parametrize("shuffled", [False, True], ids=["stencil", "no pattern"])
def test_an_ill_conditioned_black_box(shuffled):
    line = sparse.diags_array([-1.05, 2.05, -1.0], offsets=[-1, 0, 1], shape=(75, 75))
    order = np.random.default_rng(0).permutation(75**2) if shuffled else slice(None)
    matrix, ones = sparse.kronsum(line, line, "csc")[order][:, order], np.ones(75**2)
    times = tl.primitive(lambda u: matrix @ u, vjp=lambda g, out, u: [matrix.T @ as_plain(g)])
    g = tl.implicit_root(lambda u, b: times(u) - b, lambda b: spsolve(matrix, b))
    assert_close(tl.grad(total(g))(ones), spsolve(matrix.T, ones), 1e-8)


def mean_field(size):
    g = tl.implicit_root(lambda x, p: x + np.mean(x) - p**2, lambda p: p**2 - np.mean(p**2) / 2)
    return total(g), np.linspace(1, 2, size)


def test_a_large_dense_jacobian_is_never_formed():
    f, p = mean_field(20_000)
    assert_close(tl.hvp(f)(p, p), p, 1e-8)


def test_without_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.sparse.linalg", None)
    f, p = mean_field(700)
    assert_close(tl.grad(f)(p), p, 1e-10)
    f, p = mean_field(5000)
    with pytest.raises(ImportError, match="extra `scipy`"):
        tl.grad(f)(p)


def test_no_unknowns():
    assert tl.grad(total(sqrt))(np.zeros(0)).shape == (0,)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_linear_solve_of_the_users(mode):
    transposes = set()

    def linear_solve(side, transposed, x, a, b):
        transposes.add(transposed)
        jacobian = a + np.diag(3 * x**2)
        return np.linalg.solve(jacobian.T if transposed else jacobian, side)

    def solve(a, b):
        return optimize.fsolve(cubic, np.zeros(3), (a, b), xtol=1e-13)

    found = tl.jacobian(tl.implicit_root(cubic, solve, linear_solve), 1, mode=mode)(A, P)
    assert_close(found, np.linalg.inv(A + np.diag(3 * solve(A, P) ** 2)))
    assert (mode == "reverse") in transposes


def test_a_wrong_linear_solve_is_found_out():
    root = tl.implicit_root(lambda x, p: x**3 - p, np.cbrt, lambda side, *_: side)
    with pytest.raises(InvalidValueError, match="linear_solve"):
        tl.grad(root)(8.0)
