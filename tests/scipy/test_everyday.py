"""Functions of SciPy's that choose indices, or that are followed up to one compiled step."""

import numpy as np
import pytest
from scipy import integrate, interpolate, linalg, ndimage, optimize, signal, stats

import tapelib as tl
from tapelib.errors import NoRuleError
from tests.support.numerical import assert_close, directional_derivative

X, Y = np.random.default_rng(0).uniform(0.2, 0.9, (2, 12))


def matched(x):
    costs = x.reshape(3, 4) ** 2
    return costs[optimize.linear_sum_assignment(costs, maximize=True)].sum()


def peaks(x):
    places, found = signal.find_peaks(x, height=x.min(), threshold=0, prominence=0)
    sizes = ("peak_heights", "left_thresholds", "right_thresholds", "prominences")
    return x[places].sum() + sum(k * np.sum(found[name] ** 2) for k, name in enumerate(sizes, 1))


PROGRAMS = [
    matched,
    peaks,
    lambda x: optimize.rosen(x) + optimize.rosen_der(x) @ Y,
    lambda x: (
        abs(signal.stft(x, nperseg=4)[2][1]).sum() + signal.spectrogram(x, nperseg=4)[2].sum()
    ),
    lambda x: np.sum(linalg.lu(x[:9].reshape(3, 3), permute_l=True)[0] * Y[:9].reshape(3, 3)),
    lambda x: np.sum(linalg.lu(x[:9].reshape(3, 3))[0] * Y[:9].reshape(3, 3)) * x[0],
    lambda x: sum(np.sum(y) for y in linalg.pinv(x.reshape(3, 1, 2, 2), return_rank=True)),
    lambda x: signal.lfiltic(x[:3], x[3:6] - X[3] + 1, x[6:8], x[8:10]).sum(),
    lambda x: interpolate.make_interp_spline(np.arange(12), x, 0)([10.5, 11, 12]) @ Y[:3],
    lambda x: interpolate.interp1d(np.arange(13), np.append(x, np.nan), "slinear")(1.5) ** 2,
    lambda x: interpolate.interpn(([1.0], np.arange(12)), x[None], [1.0, 2.5])[0] ** 2,
    lambda x: ndimage.label(x > 0.5)[1] * x[0],
    lambda x: stats.spearmanr(x, Y).statistic * x[0],
    lambda x: stats.ttest_rel(x, Y).pvalue + stats.linregress(Y, x).intercept_stderr,
    lambda x: stats.gaussian_kde(x)(Y).sum(),
    lambda x: stats.gaussian_kde(Y, weights=Y).logpdf(x).sum(),
    lambda x: stats.gaussian_kde(x.reshape(2, 6), x[0], x[6:]).pdf(x[:2])[0],
]


@pytest.mark.parametrize("f", PROGRAMS)
def test_value_and_gradient(f):
    expected = [directional_derivative(f, [X], [v], 1e-5)[0] for v in np.eye(12)]
    both = tl.value_and_grad(f)
    batched = [part[1] for part in tl.vmap(both)(np.stack([X + 0.01, X]))]
    for value, gradient in (both(X), tl.function(both)(X), batched):
        assert_close(value, f(X))
        assert_close(gradient, expected, 1e-6)
    assert_close(tl.jvp(f, (X,), (Y,))[1], expected @ Y, 1e-6)


def test_a_traced_function_can_return_a_statistic():
    fit = tl.function(lambda x: stats.linregress(Y, x))
    for x in (X, X**2):
        found, expected = fit(x), stats.linregress(Y, x)
        assert_close([*found, found.intercept_stderr], [*expected, expected.intercept_stderr])


def test_a_coefficient_of_zero_keeps_its_slope_in_a_graph():
    def f(b):
        return signal.bilinear(b, X[:3], 0.5)[0] @ Y[:3]

    # It is linear in b.
    expected = [f(1 + unit) - f(np.ones(3)) for unit in np.eye(3)]
    assert_close(tl.function(tl.grad(f))(np.array([1.0, 0.0, 0.2])), expected)


def test_a_traced_search_sees_new_values():
    assignment, search = tl.function(matched), tl.function(peaks)
    for x in (X, X[::-1].copy()):
        assert_close([assignment(x), search(x)], [matched(x), peaks(x)])
    with pytest.raises(ValueError, match="search_for_peaks gave"):
        search(np.cos(np.arange(12) * 3.0))


def test_the_widths_of_peaks_are_refused():
    with pytest.raises(NoRuleError, match="find_peaks with width"):
        tl.grad(lambda x: signal.find_peaks(x, width=0)[1]["widths"].sum())(X)


def weighted(args):
    return sum(k * np.sum(np.array(arg)) for k, arg in enumerate(args, 1))


def residual(x, *args):
    return x**3 - weighted(args)


def cost(x, *args):
    return np.sum((x - weighted(args)) ** 2 + 0.1 * x**4)


SOLVES = [
    lambda a: optimize.newton(residual, 1.0, args=a),
    lambda a: optimize.brentq(residual, 0, 9, args=a),
    lambda a: optimize.fsolve(residual, 1.0, args=a)[0],
    lambda a: optimize.least_squares(residual, [1.0], args=a).x[0],
    lambda a: optimize.fixed_point(lambda x, *a: 0.3 * x + weighted(a), 1.0, args=a),
    lambda a: optimize.minimize(cost, [1.0], args=a).x[0],
    lambda a: optimize.fmin_bfgs(cost, [1.0], args=a, disp=0)[0],
    lambda a: optimize.fminbound(cost, 0, 9, args=a),
    lambda a: integrate.quad(residual, 0, 1, args=a)[0],
    lambda a: integrate.nquad(residual, [[0, 1]], args=a)[0],
    lambda a: integrate.solve_ivp(lambda t, y, *a: [residual(t, *a)], (0, 1), [0], args=a).y[0, -1],
]


@pytest.mark.parametrize("solve", SOLVES)
@pytest.mark.parametrize("kind", [list, np.array])
def test_args_that_are_no_tuple_mean_what_they_do_to_scipy(solve, kind):
    def f(x):
        return solve(kind([x[0], x[1]]))

    assert_close(tl.value_and_grad(f)(X)[0], f(X), 1e-5)


def test_args_that_scipy_would_add_to_a_tuple_are_refused():
    with pytest.raises(TypeError, match="must be a tuple"):
        tl.grad(lambda x: optimize.brent(cost, args=x))(X)


def test_a_result_owes_nothing_to_the_first_guess_only_if_it_is_a_solution():
    def found(x0, steps):
        return optimize.minimize(optimize.rosen, x0, options={"maxiter": steps}, tol=1e-8).x[0]

    assert_close(tl.grad(found)(X[:2], 500), [0, 0])
    with pytest.raises(ValueError, match="no derivative"):
        tl.grad(found)(X[:2], 2)


def test_the_slope_by_a_leading_coefficient_of_one():
    # The steady state of y = (b / a) x is sum(b) / sum(a), of which b[0] / a[0] comes at once.
    def state(a):
        return signal.lfilter_zi([1.0, 2.0], a)[0]

    assert_close(tl.grad(state)(np.array([1.0, 1.0])), [-3 / 4 + 1, -3 / 4])


def test_a_solver_finds_the_tensors_in_a_list_of_numbers():
    def decayed(p):
        return integrate.solve_ivp(lambda t, y: -y, (0, 1), p, rtol=1e-9).y[0, -1]

    def root(p):
        return optimize.brentq(lambda x: x * p[0] - p[1], 0, 9)

    assert_close(tl.grad(decayed)([1.0, 2.0]), [np.exp(-1), 0], 1e-5)
    assert_close(tl.grad(root)((1.0, 2.0)), [-2, 1])


def test_a_list_of_numbers_as_the_first_guess():
    def roots(p):
        return optimize.newton(lambda x: x * x - p[0], p).sum()

    assert_close(tl.grad(roots)([4.0, 1.0]), [0.5, 0])
