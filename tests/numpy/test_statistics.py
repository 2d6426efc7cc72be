"""Reductions with NaNs, averages, order statistics, sets and histograms."""

import numpy as np
import pytest

import tapelib as tl
from tests.support.like_numpy import assert_jacobian, assert_like_numpy
from tests.support.numerical import assert_close, numerical_gradient

nan, inf = np.nan, np.inf
TABLE = np.random.default_rng(0).uniform(0.5, 9.5, (4, 5))
GAPS = np.where([[0, 1, 0, 0, 0], [1] * 5, [0, 1, 1, 0, 0], [1, 1, 1, 0, 1]], nan, TABLE)
DATA = {
    "float64": TABLE,
    "float32": TABLE.astype(np.float32),
    "int8": TABLE.astype(np.int8),
    "bool": TABLE > 4,
    "gaps": GAPS,
    "empty": TABLE[:, :0],
}
METHODS = """
    inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf hazen weibull
    linear median_unbiased normal_unbiased lower higher midpoint nearest
""".split()  # noqa: SIM905

every_kind_of_data = pytest.mark.parametrize("data", DATA.values(), ids=DATA)


@every_kind_of_data
@pytest.mark.parametrize(
    "name",
    """
    nansum nanprod nanmean nanvar nanstd nanmax nanmin nanmedian median ptp std average cumsum
    cumprod nancumsum nancumprod cumulative_sum cumulative_prod sort unique
    """.split(),  # noqa: SIM905
)
def test_along_each_axis(name, data):
    for axis in (None, 0, -1, 2):
        if data.size or name != "average":
            assert_like_numpy(lambda a, axis=axis: getattr(np, name)(a, axis=axis), data)


@pytest.mark.parametrize("data", [TABLE, DATA["float32"], DATA["int8"], GAPS])
@pytest.mark.parametrize("method", METHODS)
def test_quantile_methods(method, data):
    for function in (np.quantile, np.nanquantile):
        for q in (0.5, 1, np.arange(41) / 40, np.float32(0.3)):
            assert_like_numpy(lambda a, f=function, q=q: f(a, q, 1, method=method), data)
    assert_like_numpy(lambda a: np.percentile(a, np.arange(101), method=method), data)


@pytest.mark.parametrize("method", METHODS)
def test_quantile_derivatives_in_data_and_level(method):
    def quantiles(x):
        return np.sum(np.quantile(x[2:], x[:2], method=method) ** 2)

    x = np.array([0.02, 0.57, 3, 1, 4, 1.5, 9])
    assert_jacobian(quantiles, x, numerical_gradient(quantiles, x, 1e-4), 1e-8)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.quantile(a, [[0.1, 0.2]], (1, 0), keepdims=True),
        lambda a: np.quantile(a, [], 0),
        lambda a: np.quantile(a[:1], 0.3, 0),
        lambda a: np.quantile(a[0, 0], 0.3),
        lambda a: np.quantile(a, [1.5]),
        lambda a: np.quantile(a, 0.5, method="best"),
        lambda a: np.quantile(a[:0], 0.5),
        lambda a: np.quantile(a * 1j, 0.5),
        lambda a: np.quantile(a, 0.5, weights=TABLE),
        lambda a: np.quantile(a, [0, 0.4, 1], 1, method="inverted_cdf", weights=[0, 1, 2, 3, 0]),
        lambda a: np.nanpercentile(a, [0, 40, 100], 1, method="inverted_cdf", weights=TABLE),
        lambda a: np.quantile(a, 0.5, method="inverted_cdf", weights=-TABLE),
        lambda a: np.nanmedian(a, (0, 1), keepdims=True),
        lambda a: np.median(a, 0, out=np.zeros(5, like=a)),
        lambda a: np.median(a[0, 0]),
        lambda a: np.median(a[0] * 0 + 1.7e308),
        lambda a: np.nanvar(a, 1, ddof=1),
        lambda a: np.nanstd(a, 1, correction=3, keepdims=True),
        lambda a: np.nanmean(a, dtype=int),
        lambda a: np.nanmean(a, 0, np.float32, where=TABLE > 2),
        lambda a: np.nanmax(a, 1, initial=5, where=TABLE > 2),
        lambda a: np.nansum(a[0, 1]),
        lambda a: np.sum(a[0, 0], axis=0),
        lambda a: np.cumprod(a[0, 0]),
        lambda a: np.partition(a, [1, 3]),
        lambda a: np.partition(a, 7),
        lambda a: np.sort(a[0, 0]),
        lambda a: np.sort_complex(a),
        lambda a: np.unique(np.round(a), True, True, True, equal_nan=False),
        lambda a: np.unique_all(np.round(a)),
        lambda a: np.intersect1d(np.round(a), np.arange(5), return_indices=True),
        lambda a: np.union1d(np.round(a), range(5)),
        lambda a: np.setdiff1d(np.round(a), [1, 3, 9]),
        lambda a: np.setxor1d(np.round(a), np.round(a[0] + 1)),
    ],
)
@pytest.mark.parametrize("data", [TABLE, GAPS], ids=["complete", "gaps"])
def test_order_statistics_and_their_errors(function, data):
    assert_like_numpy(function, data)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.average(a, 0, [1, 2, 3, 4], True),
        lambda a: np.average(a, weights=a, returned=True),
        lambda a: np.average(a, weights=[1, 2]),
        lambda a: np.average(a, 0, [1, 2]),
        lambda a: np.average(a, 0, [1, -1, 0, 0]),
        lambda a: np.cov(a, a[0], dtype=np.float32),
        lambda a: np.cov(a[:, :1]),
        lambda a: np.cov(a, aweights=a[0], fweights=[1, 2, 3, 4, 0]),
        lambda a: np.cov(a, aweights=-a[0]),
        lambda a: np.cov(a, aweights=a[0, :2]),
        lambda a: np.cov(a, fweights=[1.5] * 5),
        lambda a: np.cov(a[None]),
        lambda a: np.corrcoef(a, a[:, 0], rowvar=False),
        lambda a: np.trim_zeros(np.concatenate([0 * a[0], a[0], 0 * a[0]]), "F"),
        lambda a: np.trim_zeros(0 * a[0]),
        lambda a: np.bincount([0, 3, 3, 1, 0], a[0], 6),
        lambda a: np.bincount([0, -1, 3, 1, 0], a[0]),
        lambda a: np.bincount([0, 1], a[0]),
        lambda a: np.bincount(a[0].astype(int)),
        lambda a: np.histogram(a),
        lambda a: np.histogram(a, "auto", density=True),
        lambda a: np.histogram(a, 4, (2, 6), weights=a),
        lambda a: np.histogram(a, [1, 3, 3, 8], weights=a),
        lambda a: np.histogram(TABLE, np.sort(a[0])),
        lambda a: np.histogram(0 * a, 3, weights=a, density=True),
        lambda a: np.histogram(a[:0], 2, weights=a[:0]),
        lambda a: np.histogram(a, weights=a[0]),
        lambda a: np.histogram(a, [3, 1]),
        lambda a: np.histogram2d(a[0], a[1], 3, [[2, 6], [0, 9]], True, a[2]),
        lambda a: np.histogram2d(a[0], a[1], [[0, 4, 9], 2]),
        lambda a: np.histogram2d(a[0], a[1, :2]),
        lambda a: np.histogramdd(a[:3].T, (2, 3, 1), weights=a[3]),
        lambda a: np.histogramdd(a[0], 2),
    ],
)
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
def test_weighted_statistics_and_their_errors(function, dtype):
    assert_like_numpy(function, TABLE.astype(dtype))


@pytest.mark.parametrize(
    "name", ["sum", "prod", "mean", "var", "std", "max", "min", "median", "cumprod"]
)
def test_a_nan_is_left_out_of_the_derivatives_too(name):
    numbers, present = np.array([1.0, 4.0, 2.5]), np.array([True, False, True, True])

    def loss(function):
        return lambda x: np.ravel(function(x))[-1] ** 2

    gradient, hessian = np.zeros(4), np.zeros((4, 4))
    gradient[present] = numerical_gradient(loss(getattr(np, name)), numbers)
    hessian[np.ix_(present, present)] = tl.hessian(loss(getattr(np, name)))(numbers)
    with_nan, x = loss(getattr(np, "nan" + name)), np.insert(numbers, 1, nan)
    assert_jacobian(with_nan, x, gradient, 1e-8)
    assert_close(tl.hessian(with_nan)(x), hessian)


@pytest.mark.parametrize("function", [np.nanmean, np.nanstd, np.nanmax, np.nanmedian])
def test_a_row_of_nans_does_not_spoil_the_others(function):
    x = np.array([[1, 3], [nan, nan]])
    expected = [numerical_gradient(function, x[0]), [0, 0]]
    with pytest.warns(RuntimeWarning, match="slice"):
        assert_jacobian(lambda x: function(x, 1)[0], x, expected, 1e-8)


@pytest.mark.parametrize("std", [np.std, np.nanstd])
@pytest.mark.parametrize("x", [[2, 2, 2], [0.1, 0.1, 0.1], [1e-200, 0, 0]])
def test_std_is_flat_where_there_is_no_spread(std, x):
    assert_jacobian(std, x, np.zeros(3))
    assert_jacobian(lambda x: std(x) ** 2, x, np.zeros(3))


def test_a_perfect_correlation_has_curvature():
    # The correlation is cos(angle), and rounding takes it beyond 1 for some of these scales.
    along, across = np.array([1.0, 0, -1]), np.array([1.0, -2, 1]) / np.sqrt(3)
    for scale in np.linspace(0.1, 2, 12):

        def correlation(angle, scale=scale):
            return np.corrcoef(scale * along, np.cos(angle) * along + np.sin(angle) * across)[0, 1]

        assert correlation(tl.constant(0.0)) <= 1
        assert_close(tl.grad(tl.grad(correlation))(0.0), -1.0)


def test_sorting_ties_keeps_symmetric_functions_right():
    assert_close(tl.hessian(lambda x: np.sum(np.sort(x) ** 2))(np.ones(3)), 2 * np.eye(3))


def test_order_statistics_split_ties_evenly():
    assert_jacobian(np.median, [2, 2, 0, 2, 7], [1 / 3, 1 / 3, 0, 1 / 3, 0])
    assert_jacobian(lambda x: np.quantile(x, 1.0), [5, 1, 5], [0.5, 0, 0.5])


def test_infinite_outliers_do_not_reach_the_median():
    assert_jacobian(np.median, [-inf, 1, inf], [0, 1, 0])
    assert_jacobian(lambda x: np.quantile(x, 0.5), [-inf, 1, inf], [0, 1, 0])


def test_the_extreme_levels_have_the_slope_of_their_gap():
    assert_jacobian(lambda q: np.quantile([0, 1, 5], q), [0, 1], np.diag([2, 8]))


def test_a_level_that_falls_on_an_entry_has_the_slope_of_the_next_gap():
    assert_jacobian(lambda q: np.quantile([0, 1, 5], q), 0.5, 8)


def test_a_repeated_value_has_the_derivative_of_its_first_occurrence():
    assert_jacobian(np.unique, [3, 1, 3], [[0, 1, 0], [1, 0, 0]])
    assert_jacobian(lambda x: np.intersect1d(x, [3, 4]), [1, 3, 3], [[0, 1, 0]])


def test_results_do_not_alias_their_argument():
    x = tl.constant([1.0])
    for function in (np.sort, np.unique, np.cumprod, np.nancumsum, np.add.accumulate):
        function(x)[0] = 5
    np.median(x, keepdims=True)[0] = 5
    assert x.item() == 1
    np.trim_zeros(x)[0] = 5
    assert x.item() == 5


def test_histogram_edges_follow_the_extremes_of_the_data():
    assert_jacobian(
        lambda x: np.histogram(x, 2)[1], [4, 1, 0], [[0, 0, 1], [0.5, 0, 0.5], [1, 0, 0]]
    )
    # Two of three values in a bin of width (x0 - x2) / 2.
    assert_jacobian(
        lambda x: np.histogram(x, 2, density=True)[0][0], [4, 1, 0], [-1 / 12, 0, 1 / 12]
    )


def test_weights_outside_the_range_count_for_nothing():
    def totals(weights):
        return np.histogram([-1, 0, 2, 3, nan], 2, (0, 2), weights=weights)[0]

    assert_jacobian(totals, [inf, 1, 1, 1, 1], np.eye(5)[1:3])


def test_a_python_number_does_not_widen_a_union():
    x = np.float32([3, 1])
    assert np.union1d(tl.constant(x), 2.5).dtype == np.union1d(x, 2.5).dtype
