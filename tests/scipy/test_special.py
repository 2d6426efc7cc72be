"""`tapelib.scipy.special` where formulas break down: zeros, poles, tails and ties."""

import inspect
import math

import mpmath
import numpy as np
import pytest
import scipy.special as sc
from numpy.testing import assert_allclose

import tapelib as tl
from tapelib.errors import NoRuleError
from tapelib.ops.declaring.table import TABLE, Draw
from tapelib.scipy import special
from tests.support.numerical import assert_close, directional_derivative
from tests.support.scipy_checks import assert_gradient, slopes

UFUNCS = [
    name
    for name in special.__all__
    if isinstance(inspect.unwrap(getattr(sc, name, None)), np.ufunc)
]


@pytest.mark.parametrize("name", UFUNCS)
def test_scipys_own_ufunc_keeps_single_precision_beside_python_numbers(name):
    function = inspect.unwrap(getattr(sc, name))
    sample = TABLE[f"scipy.special.{function.__name__}"].samples(Draw(0, "float32"))[0].args
    numbers = [array.flat[0].item() for array in sample]
    for position, x in enumerate(sample):
        if x.dtype.kind == "f":

            def f(x, position=position):
                return function(*numbers[:position], x, *numbers[position + 1 :])

            value, pullback = tl.vjp(f, x)
            np.testing.assert_array_equal(value, f(x), strict=True)
            assert pullback(value)[0].dtype == np.float32


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (sc.j0, [0, -1 / 2, 0, 3 / 8]),
        (sc.j1, [1 / 2, 0, -3 / 8]),
        (sc.i0, [0, 1 / 2, 0]),
        (sc.i1, [1 / 2, 0, 3 / 8]),
        (sc.i1e, [1 / 2]),
        (lambda x: sc.jv(2, x), [0, 1 / 4, 0]),
        (lambda x: sc.iv(3, x), [0, 0, 1 / 8]),
        (lambda x: special.spherical_jn(0, x), [0, -1 / 3, 0, 1 / 5]),
        (lambda x: special.spherical_jn(1, x), [1 / 3, 0, -1 / 5]),
        (lambda x: special.spherical_jn(0, x, derivative=True), [-1 / 3, 0, 1 / 5]),
        (sc.exprel, [1 / 2, 1 / 3, 1 / 4]),
        (lambda x: sc.sici(x)[0], [1, 0, -1 / 3]),
        (sc.ellipk, [math.pi / 8, 9 * math.pi / 64]),
        (sc.ellipe, [-math.pi / 8, -3 * math.pi / 64]),
        (sc.rgamma, [1, 2 * np.euler_gamma]),
        (lambda x: sc.boxcox(math.e, x), [1 / 2, 1 / 3]),
        (lambda x: sc.gammainc(1, x), [1, -1, 1]),
        (lambda x: sc.gammainc(2, x), [0, 1, -2]),
        (lambda x: sc.betainc(2, 2, x), [0, 6, -12]),
        (lambda x: sc.poch(x, 3), [2, 6, 6]),
        (lambda x: sc.binom(x, 3), [1 / 3, -1, 1]),
        (lambda x: sc.xlogy(x, 3.0), [math.log(3), 0]),
        (lambda x: sc.xlog1py(x, 3.0), [math.log(4), 0]),
        (lambda x: sc.xlogy(x, 2 + x), [math.log(2), 1]),
        (lambda x: sc.xlogy(0, x), [0, 0]),
        (lambda x: sc.kl_div(0, x), [1, 0]),
    ],
)
def test_taylor_coefficients_at_zero(f, expected):
    for order, wanted in enumerate(expected, 1):
        assert_close(slopes(f, 0.0, order), wanted, 1e-11)


def test_zeros_that_come_from_poles_of_gamma_have_slopes():
    assert_close(slopes(sc.rgamma, [-1, -2, -3, -4]), [-1, 2, -6, 24])
    # x (x + 1), and n (n - 1) (n - 2) / 6.
    assert_close(slopes(lambda x: sc.poch(x, 2), [-1, -2, -5, -2.5]), [-1, -3, -9, -4])
    assert_close(slopes(lambda n: sc.binom(n, 3), [1, 2, 5]), [-1 / 6, 1 / 3, 47 / 6])
    assert_close(slopes(lambda n: sc.binom(n, 300), 1.0), 1 / (300 * 299))
    assert_close(slopes(lambda k: sc.binom(2, k), [3, -1]), [-1 / 3, 1 / 3])


@pytest.mark.parametrize(
    ("f", "x", "order", "expected"),
    [
        (sc.log_ndtr, -1e8, 1, 1e8),
        (sc.log_ndtr, -1e8, 2, -1),
        (sc.log_ndtr, -1e200, 1, 1e200),
        (sc.log_ndtr, 30, 2, -30 * math.exp(-450) / math.sqrt(2 * math.pi)),
        (sc.erfcx, 1e8, 1, -1e-16 / math.sqrt(math.pi)),
        (sc.dawsn, -1e8, 2, -1e-24),
        (lambda x: sc.wofz(x + 1j).imag, 1e8, 1, -1e-16 / math.sqrt(math.pi)),
        (sc.expit, 50, 1, math.exp(-50)),
        (sc.log_expit, -800, 1, 1),
        (special.softplus, 800, 1, 1),
        (sc.exprel, -1e9, 1, 1e-18),
        (sc.exprel, -100, 1, 1e-4),
        (sc.exprel, 100, 1, 99e-4 * math.exp(100)),
        (lambda a: sc.betaln(a, 1), 1e12, 1, -1e-12),
        (lambda n: sc.binom(n, 2), 1e12, 1, 1e12 - 0.5),
        (lambda x: sc.gammainc(2.5, x), np.inf, 1, 0),
        (sc.ellipk, 0.999, 1, (sc.ellipe(0.999) / 0.001 - sc.ellipk(0.999)) / 1.998),
        (sc.ellipe, -1e4, 1, (sc.ellipe(-1e4) - sc.ellipk(-1e4)) / -2e4),
    ],
)
def test_tails_keep_their_digits(f, x, order, expected):
    assert_allclose(slopes(f, x, order), expected, rtol=1e-10)


@pytest.mark.parametrize("name", "jv yv iv kv ive kve".split())  # noqa: SIM905
def test_bessel_functions_of_fractional_order(name):
    assert_gradient(lambda x: np.sum(getattr(special, name)([0.3, -1.5], x)), [0.9, 2.5])


def test_complex_digamma_left_of_its_poles():
    z, direction = np.array([-30.3 + 0.2j, 2 + 40j]), np.array([1, 1j])
    [expected] = directional_derivative(sc.psi, [z], [direction], 1e-4)
    assert_close(tl.jvp(sc.psi, (z,), (direction,))[1], expected, 1e-9)


def finite_difference(f, x, step):
    return directional_derivative(f, [np.float64(x)], [1], step)[0]


@pytest.mark.parametrize("a", [1e-3, 0.4, 3.0, 150.0, 1e4])
def test_incomplete_gamma_in_its_shape_from_tail_to_tail(a):
    x = np.append(sc.gammainccinv(a, [1e-100, 1e-8, 0.01, 0.4]), [a, a + 1])
    step = 1e-4 * min(a, math.sqrt(a))
    expected = finite_difference(lambda a: sc.gammaincc(a, x), a, step)
    assert_allclose(slopes(lambda a: sc.gammaincc(a, x), np.full(6, a)), expected, rtol=1e-8)


@pytest.mark.parametrize(("a", "b"), [(0.05, 0.02), (0.5, 300), (4, 0.3), (2000, 900)])
def test_incomplete_beta_in_its_shapes(a, b):
    x = np.append(sc.betaincinv(a, b, [1e-12, 0.01, 0.25]), (a + 1.1) / (a + b + 2))
    for f, at in ((lambda a: sc.betainc(a, b, x), a), (lambda b: sc.betainc(a, b, x), b)):
        expected = finite_difference(f, at, 1e-4 * min(at, math.sqrt(at)))
        assert_allclose(slopes(f, np.full(4, at)), expected, rtol=1e-8)


def test_incomplete_functions_are_flat_in_their_shapes_at_the_ends():
    assert_close(slopes(lambda a: sc.gammainc(a, [0, np.inf]), [0.5, 2]), [0, 0])
    assert_close(slopes(lambda a: sc.betainc(a, a, [0, 1]), [0.5, 2], 2), [0, 0])


@pytest.mark.parametrize(
    "f",
    [
        lambda v: sc.jv(v, 1.0),
        lambda v: special.kv([v, 1.0], 1.0),
        lambda v: special.polygamma(v, 1.0),
        lambda v: special.spherical_jn(v, 1.0),
        lambda v: special.spherical_jn(v, 1.0, True),
        lambda v: special.zeta(v, 1.0),
        lambda v: special.zeta(v),
        lambda v: special.ive(1, v * 1j).imag,
        lambda v: special.struve(1, v),
    ],
)
def test_what_has_no_rule_is_refused(f):
    with pytest.raises(NoRuleError, match="has no derivative rule"):
        tl.grad(lambda v: np.sum(f(v)))(2.0)
    with pytest.raises(NoRuleError, match="has no derivative rule"):
        tl.jvp(f, (2.0,), (1.0,))


def test_an_untracked_tensor_may_be_an_order():
    assert_close(slopes(lambda x: sc.jv(tl.constant(0.0), x), 1.3), -sc.j1(1.3))


def test_lists_of_tensors_and_ufunc_keywords():
    assert_gradient(lambda x: np.sum(special.gammaln([x[0], 2 * x[1]])), [1.5, 2.5])
    assert_gradient(lambda x: special.logsumexp([x[0], 1.0, x[1]]), [1.5, 2.5])
    assert_gradient(lambda x: np.sum(special.xlogy.outer(x, x)), [1.5, 2.5])
    assert_gradient(lambda x: np.sum(sc.gamma(x, out=np.zeros_like(x), where=x > 0)), [1.5, -2])


def test_logsumexp_of_impossible_rows_passes_nothing_back():
    def f(x):
        return special.logsumexp(special.logsumexp(x + np.array([[-np.inf], [0]]), axis=-1))

    x = np.array([[5.0, 6.0], [0.0, math.log(4)]])
    assert_gradient(f, x, [[0, 0], [0.2, 0.8]])
    curvature = np.zeros((2, 2, 2, 2))
    curvature[1, :, 1] = [[0.16, -0.16], [-0.16, 0.16]]
    assert_close(tl.hessian(f)(x), curvature)


def test_sums_of_exponentials_are_smooth_at_a_tie():
    x = np.full(3, 900.0)
    curvature = np.eye(3) / 3 - 1 / 9
    assert_close(tl.hessian(special.logsumexp)(x), curvature)
    assert_close(tl.jacobian(special.softmax)(x), curvature)
    assert_close(tl.hessian(lambda x: special.log_softmax(x)[0])(x), -curvature)


def test_a_zero_weight_in_logsumexp_has_a_slope_and_hides_its_term():
    assert_gradient(lambda b: special.logsumexp([0, math.log(6)], b=b), [2, 0], [0.5, 3])
    assert_gradient(lambda a: special.logsumexp(a, b=[2, 0]), [1, 1e4], [1, 0])


@pytest.mark.parametrize(
    ("a", "options"),
    [
        ([0, -50.0], {}),
        ([1, 2], {}),
        ([-np.inf, -np.inf], {}),
        ([np.inf, 1], {}),
        ([np.nan, 1], {}),
        (np.zeros((2, 0)), {"axis": 1}),
        (2.0, {"keepdims": True}),
        ([1.0, 2.0], {"b": [1, -1]}),
        ([1.0, 2.0], {"b": [1, -1], "return_sign": True}),
        ([1.0, 1.0], {"b": [1, -1], "return_sign": True}),
    ],
)
def test_logsumexp_has_scipys_values(a, options):
    got, wanted = special.logsumexp(tl.constant(a), **options), sc.logsumexp(a, **options)
    assert_allclose(np.asarray(got), np.asarray(wanted), rtol=1e-14, strict=True)


def test_plain_arguments_get_plain_results():
    for f in (special.erf, special.softmax, special.factorial):
        assert type(f(np.array([1.0, 2.0]))) is np.ndarray
    assert special.comb(50, 25, exact=True) == math.comb(50, 25)


def exact_slope(f, x):
    with mpmath.workdps(100):
        x = mpmath.mpf(float(x))
        return float(mpmath.diff(f, x, h=abs(x) * mpmath.mpf(10) ** -30))


def scaled(bessel, order, growth):
    return lambda x: bessel(order, x) * mpmath.exp(-growth * x)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-4), ("f8", 1e-9)])
@pytest.mark.parametrize(
    ("f", "exact", "points"),
    [
        (special.i0e, scaled(mpmath.besseli, 0, 1), [70, 1e4, 1e20]),
        (special.i1e, scaled(mpmath.besseli, 1, -1), [-200, -2e4, -1e20]),
        (special.k0e, scaled(mpmath.besselk, 0, -1), [1e4, 1e20]),
        (special.k1e, scaled(mpmath.besselk, 1, -1), [2e4, 1e20]),
        (lambda x: special.ive(3, x), scaled(mpmath.besseli, 3, 1), [300, 4e4, 1e8]),
        (lambda x: special.kve(3, x), scaled(mpmath.besselk, 3, -1), [4e4, 1e8]),
        (special.ellipk, mpmath.ellipk, [-0.5, -3, -1e20]),
        (lambda a: special.beta(a, 2**-40), lambda a: mpmath.beta(a, 2**-40), [0.5, 150]),
    ],
)
def test_slopes_whose_usual_formulas_cancel(f, exact, points, dtype, tolerance):
    x = np.array(points, dtype)
    expected = [exact_slope(exact, point) for point in x]
    assert_allclose(tl.grad(lambda x: np.sum(f(x)))(x), expected, rtol=tolerance)


@pytest.mark.parametrize("shape", [np.float32(1e5), np.float64(2e3), np.float64(1e15)])
def test_incomplete_integrals_of_a_large_shape_keep_the_digits_of_their_slopes(shape):
    x, half = shape + np.sqrt(shape), type(shape)(0.5)
    with mpmath.workdps(50):
        a, t = mpmath.mpf(float(shape)), mpmath.mpf(float(x))
        gamma = t ** (a - 1) * mpmath.exp(-t) / mpmath.gamma(a)
        beta = 4 ** (1 - a) / mpmath.beta(a, a)
    assert_allclose(tl.grad(special.gammainc, 1)(shape, x), float(gamma), rtol=1e-6)
    assert_allclose(tl.grad(special.betainc, 2)(shape, shape, half), float(beta), rtol=1e-6)


@pytest.mark.parametrize("degree", [-3, -2, -1, 0, 1, 2, 7, 40, 0.5, 2.5, -1.5, -0.3])
@pytest.mark.parametrize(
    "family",
    [
        "legendre",
        "chebyt",
        "chebyu",
        "laguerre",
        "hermite",
        "hermitenorm",
        "genlaguerre 0.5",
        "gegenbauer 0.7",
        "jacobi 0.5 -0.2",
    ],
)
def test_polynomials_of_any_degree(family, degree):
    name, *parameters = family.split()
    if name.startswith("hermite") and (degree < 0 or degree % 1):
        pytest.skip("SciPy has no such degree")
    x = np.array([-0.8, 0.0, 0.3, 0.9])

    def f(x):
        return getattr(sc, f"eval_{name}")(degree, *map(float, parameters), x)

    expected = finite_difference(f, x, 1e-4)
    if np.isfinite(expected).all():
        assert_allclose(slopes(f, x), expected, rtol=1e-6, atol=1e-7 * max(abs(expected)))
    else:
        assert np.isnan(f(x)).all()


def test_polynomials_at_the_ends_of_their_interval():
    assert_close(slopes(lambda x: sc.eval_legendre(5, x), [-1.0, 1.0]), [15, 15])
    assert_close(slopes(lambda x: sc.eval_chebyt(4, x), [-1.0, 1.0]), [-16, 16])
    assert_close(slopes(lambda x: sc.legendre(2)(x), [0.5], 2), [3])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: sc.hyp0f1(1.5, -x),
        lambda x: sc.hyp1f1(-2, 0.5, x) + sc.hyp1f1(0, 0.5, x) + sc.hyp1f1(-1, -2, x),
        lambda x: sc.hyp2f1(0.5, -0.3, 1.2, x) + sc.hyp2f1(0.5, 1, 2, x * 1j).imag,
        lambda x: sc.hyperu(0.7, 1.5, x),
        lambda x: sc.expn(0, x) + sc.expn(1, x) + sc.expn(3, x),
        lambda x: sc.lambertw(x - 0.3).real + sc.lambertw(-x / 3, -1).real,
        lambda x: sc.voigt_profile(x, 0, x * x) + sc.voigt_profile(x, x * x, 0),
        lambda x: sc.voigt_profile(30 * x, x * x, 0.2),
    ],
)
def test_slopes_at_parameters_that_the_table_does_not_draw(f):
    x = np.array([0.3, 0.5, 0.8])
    assert_allclose(slopes(f, x), finite_difference(f, x, 1e-4), rtol=1e-6)


def test_the_curvature_of_betaln_far_out():
    # There betaln(a, b) is gammaln(b) - b log(a).
    assert_close(tl.hessian(lambda t: sc.betaln(1e20 * t, 3.0))(1.0), 3.0)
