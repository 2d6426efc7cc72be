"""`tapelib.scipy.stats`: the edges of supports, invalid parameters and frozen distributions."""

import copy
import pickle

import numpy as np
import pytest
import scipy.stats

import tapelib as tl
from tapelib.errors import ConversionError, NoRuleError
from tapelib.scipy import stats
from tests.support.numerical import assert_close, numerical_gradient
from tests.support.scipy_checks import assert_gradient, slopes
from tests.support.stock_scipy import X, check, check_transforms, table

POINTS = np.array([-3, -0.5, 0, 0.3, 1, 2, 5, 7.5, np.nan])[:, None, None]
SHAPES = np.array([-1, 0, 0.5, 1, 2.5, np.nan])
SCALES = np.array([[1], [2], [0], [-1], [np.nan]])
COV = np.array([[2.0, 9.0], [0.5, 1.0]])


def assert_as_scipy(name, method, x, *args, **kwargs):
    with np.errstate(all="ignore"):
        expected = getattr(getattr(scipy.stats, name), method)(x, *args, **kwargs)
        if method == "logcdf":
            # It may overlook an invalid parameter.
            expected = expected + 0 * getattr(scipy.stats, name).cdf(x, *args, **kwargs)
    family, x = getattr(stats, name), tl.constant(x)
    for found in (
        getattr(family, method)(x, *args, **kwargs),
        getattr(family(*args, **kwargs), method)(x),
    ):
        # Some of SciPy's logarithms underflow, and its t.ppf has eleven digits in 1.16.
        assert_close(np.maximum(found, -700), np.maximum(expected, -700), 1e-10)


TAILS = ("cdf", "sf", "logcdf", "logsf")
CONTINUOUS = [
    n for n in stats.__all__ if isinstance(getattr(scipy.stats, n), scipy.stats.rv_continuous)
]


@pytest.mark.parametrize("name", CONTINUOUS)
def test_outside_the_support_and_for_invalid_parameters(name):
    shapes = [SHAPES, 1.5][: getattr(scipy.stats, name).numargs]
    for method in ("logpdf", "pdf", *TAILS, "ppf", "isf"):
        assert_as_scipy(name, method, POINTS, *shapes, scale=SCALES)


@pytest.mark.parametrize("method", [*TAILS, "ppf", "isf"])
def test_the_normal_distribution_function_at_its_edges(method):
    assert_as_scipy("norm", method, np.append(POINTS, [-np.inf, np.inf]), 0.5, SCALES)


@pytest.mark.parametrize("name", CONTINUOUS)
def test_the_far_tails_under_stock_names(name):
    """The slope of a tail is the density, and that of a quantile is one over it."""
    shapes = {"truncnorm": [2, np.inf], "genextreme": [-0.1]}.get(name, [1.5, 2.5])
    family = getattr(scipy.stats, name)
    family = family(*shapes[: family.numargs])
    sides = (1, family.ppf, family.cdf, family.logcdf), (-1, family.isf, family.sf, family.logsf)
    for (sign, quantile, tail, log), end in zip(sides, family.support(), strict=True):
        # Floats come near only to zero and to infinity.
        q = 1e-30 if end in (0, np.inf, -np.inf) else 1e-4
        x, slope = tl.value_and_grad(quantile)(q)
        density = sign * np.exp(family.logpdf(x))
        found = [1 / slope, *tl.value_and_grad(tail)(x), *tl.value_and_grad(log)(x)]
        np.testing.assert_allclose(found, [density, q, density, np.log(q), density / q], 1e-9)


@table(
    lambda x: scipy.stats.truncnorm.logpdf(x[:3], -x[3] / x[4], (np.inf - x[3]) / x[4], x[3], x[4]),
    lambda x: [
        scipy.stats.truncnorm(30 + x[0], 40).ppf(x[1]),
        scipy.stats.t.cdf(x[0] - X[0], x[1]),
    ],
    lambda x: [
        f(x[0], x[1] - X[1]) for f in (scipy.stats.genextreme.logcdf, scipy.stats.genpareto.isf)
    ],
    lambda x: [
        scipy.stats.nbinom(x[0], x[1]).logsf([0, 9]),
        scipy.stats.poisson.ppf(0.4, x[0]) * x[1],
    ],
    lambda x: scipy.stats.dirichlet.logpdf(x[:3] / x[:3].sum(), x[3:6]),
    lambda x: scipy.stats.dirichlet(x[:3]).pdf([[0.2, 0.1], [0.3, 0.5]]),
    lambda x: scipy.stats.multinomial.logpmf([[1, 2, 3], [0, 6, 0]], 6, x[:3] / x[:3].sum()),
    lambda x: scipy.stats.multinomial(6, x[:3] / x[:3].sum()).pmf([1, 2, 3]),
)
def test_stock_programs(program):
    check(program, 1e-6)
    check_transforms(program)


@pytest.mark.parametrize("method", ["logpmf", "pmf", *TAILS])
def test_counts_outside_the_support_and_for_invalid_parameters(method):
    for name in ("poisson", "bernoulli", "geom"):
        assert_as_scipy(name, method, POINTS, SHAPES, loc=1)
    assert_as_scipy("nbinom", method, POINTS, np.array([[0], [2], [2.5], [-1]]), SHAPES)
    assert_as_scipy("binom", method, POINTS, np.array([[0], [2], [5], [2.5], [-1]]), SHAPES)


def test_points_outside_the_support_do_not_spoil_a_mixture():
    data = np.array([-1.0, 0.0, 0.5, 3.0])

    def f(p):
        inside = stats.gamma.pdf(data, p[0], scale=p[1]) + stats.lognorm(p[1]).pdf(data)
        return np.sum(np.log(inside + stats.beta.pdf(data, *p) + stats.norm.pdf(data, *p)))

    assert_gradient(f, [2.5, 1.3])
    assert np.isfinite(tl.hessian(f)(np.array([2.5, 1.3]))).all()


def test_probabilities_have_slopes_at_the_ends_of_a_parameter():
    assert_close(slopes(lambda mu: stats.poisson.pmf([0, 1, 2], mu), np.zeros(3)), [-1, 1, 0])
    assert_close(
        slopes(lambda p: stats.binom.pmf([0, 1, 3, 4], 4, p), [0, 0, 1, 1]), [-4, 4, -4, 4]
    )
    assert_close(slopes(lambda p: stats.binom.logpmf([0, 4], 4, p), [0, 1]), [-4, 4])


def test_student_with_infinite_freedom_is_normal():
    assert_gradient(lambda x: stats.t.logpdf(x, np.inf), 1.5, -1.5)


def test_a_far_censored_observation_still_pulls():
    assert_close(slopes(lambda mu: stats.norm(mu, 1).logsf(1e6), 0.0), 1e6 + 1e-6)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: stats.poisson.logpmf(x, 1.0),
        lambda x: stats.poisson.pmf(3, 1.0, loc=x),
        lambda x: stats.binom(x, 0.5).logpmf(1),
        lambda x: stats.multivariate_normal.logpdf(
            [x, x], cov=np.ones((2, 2)), allow_singular=True
        ),
    ],
)
def test_counts_and_singular_covariances_are_refused(f):
    with pytest.raises(NoRuleError, match=r"a count or `loc`|a singular covariance"):
        tl.grad(f)(2.0)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: stats.norm(x).mean(),
        lambda x: stats.skewnorm.logpdf(1.0, x),
        lambda x: stats.exponweib.cdf(x, 2, 3),
    ],
)
def test_other_methods_are_scipys_and_have_to_be_followed(f):
    assert_close(tl.grad(f)(2.0), numerical_gradient(f, 2.0), 1e-9)
    with tl.GradientTape(), pytest.raises(ConversionError, match="to a plain ndarray"):
        f(tl.Variable(2.0))


def test_a_draw_with_a_tracked_shape_parameter_is_refused():
    with pytest.raises(ConversionError, match="to a plain ndarray"):
        tl.grad(stats.gamma.rvs)(2.0)


@pytest.mark.parametrize(
    ("shape", "mean", "cov"),
    [
        ((), None, 1),
        ((3,), 0.5, 2.0),
        ((3, 1), [0.5], [[2.0]]),
        ((2,), None, COV),
        ((0, 2), None, COV),
        ((1, 2), [1, 2], 3),
        ((4, 1, 2), [1, 2], [3, 4]),
        ((3, 2), [1, 2], scipy.stats.Covariance.from_diagonal([3, 4])),
    ],
)
def test_multivariate_normal_takes_scipys_shapes(shape, mean, cov):
    x = np.random.default_rng(0).normal(size=shape)
    assert_as_scipy("multivariate_normal", "logpdf", x, mean, cov)


def test_multivariate_normal_reads_the_lower_triangle():
    assert_gradient(lambda cov: stats.multivariate_normal([1, 2], cov, seed=0).logpdf([0, 1]), COV)


def test_frozen_distributions_sample_and_copy_as_scipys_do():
    frozen = stats.multivariate_normal([1, 2], seed=3)
    assert_close(frozen.rvs(2), scipy.stats.multivariate_normal([1, 2], seed=3).rvs(2))
    frozen.random_state = 4
    assert_close(frozen.rvs(2), scipy.stats.multivariate_normal([1, 2], seed=4).rvs(2))
    for twin in (copy.deepcopy(stats.norm(1, 2)), pickle.loads(pickle.dumps(stats.norm(1, 2)))):
        assert_gradient(twin.logpdf, 3.0, -0.5)


def test_the_entropy_of_a_frozen_multivariate_normal():
    variances = np.array([0.5, 2.0])
    found = tl.value_and_grad(lambda v: scipy.stats.multivariate_normal(v, np.diag(v)).entropy())
    assert_close(np.append(*found(variances)), [np.log(2 * np.pi * np.e), 1, 0.25])
    with pytest.raises(NoRuleError, match=r"multivariate_normal\.cdf"):
        tl.grad(lambda v: scipy.stats.multivariate_normal(v).cdf(v))(variances)


def test_a_traced_function_runs_as_python_where_scipy_needs_the_values():
    fast = tl.function(tl.grad(lambda shape: scipy.stats.gamma.mean(shape, scale=3.0) ** 2))
    assert_close([fast(1.0), fast(2.0)], [18, 36])
