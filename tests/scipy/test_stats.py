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

POINTS = np.array([-3, -0.5, 0, 0.3, 1, 2, 5, 7.5, np.nan])[:, None, None]
SHAPES = np.array([-1, 0, 0.5, 1, 2.5, np.nan])
SCALES = np.array([[1], [2], [0], [-1], [np.nan]])
COV = np.array([[2.0, 9.0], [0.5, 1.0]])


def assert_as_scipy(name, method, x, *args, **kwargs):
    with np.errstate(all="ignore"):
        expected = getattr(getattr(scipy.stats, name), method)(x, *args, **kwargs)
    family, x = getattr(stats, name), tl.constant(x)
    assert_close(getattr(family, method)(x, *args, **kwargs), expected)
    assert_close(getattr(family(*args, **kwargs), method)(x), expected)


@pytest.mark.parametrize("method", ["logpdf", "pdf"])
@pytest.mark.parametrize(
    "name", sorted(set(stats.__all__) - {"binom", "poisson", "multivariate_normal"})
)
def test_densities_outside_the_support_and_for_invalid_parameters(name, method):
    shapes = [SHAPES, 1.5][: getattr(scipy.stats, name).numargs]
    assert_as_scipy(name, method, POINTS, *shapes, scale=SCALES)


@pytest.mark.parametrize("method", ["cdf", "sf", "logcdf", "logsf", "ppf", "isf"])
def test_the_normal_distribution_function_at_its_edges(method):
    assert_as_scipy("norm", method, np.append(POINTS, [-np.inf, np.inf]), 0.5, SCALES)


@pytest.mark.parametrize("method", ["logpmf", "pmf"])
def test_counts_outside_the_support_and_for_invalid_parameters(method):
    assert_as_scipy("poisson", method, POINTS, SHAPES, loc=1)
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
        lambda x: stats.gamma(x).cdf(1.0),
        lambda x: stats.weibull_min.logpdf(x, 2),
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
