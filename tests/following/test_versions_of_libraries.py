"""Stock SciPy, NumPy's polynomials and `as_strided`, in followed code."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.polynomial import Chebyshev, Hermite, HermiteE, Laguerre, Legendre, Polynomial
from numpy.polynomial import polynomial as power_series

import tapelib as tl
from tests.support.like_plain_call import check_eagerly, check_hidden
from tests.support.numerical import assert_close

linalg, special, stats = (pytest.importorskip(f"scipy.{x}") for x in ("linalg", "special", "stats"))

POINT = [0.4, 1.7, 2.3]
GRID = np.linspace(-0.8, 0.9, 6)
COV = np.array([[2.0, 0.3, 0.0], [0.3, 1.0, 0.2], [0.0, 0.2, 1.5]])
PRIOR, JOINT = stats.gamma(2.5, scale=3), stats.multivariate_normal([1, 2, 3], COV)
logsumexp, normal_logpdf = special.logsumexp, stats.norm.logpdf
FIXED = Chebyshev([1.0, 2.0, 3.0], domain=[0, 4])


def written_through_a_window(x):
    y = 2 * x
    every_other = as_strided(y, (2,), (16,))
    every_other[1] = x[0] ** 2
    y[0] *= x[1]
    return every_other * y[1:]


ANYWHERE = {
    "logsumexp": lambda x: logsumexp(x) + special.logsumexp([x[0], 1.0], b=[2, x[1]]),
    "softmax": lambda x: special.softmax(x),
    "a ufunc of a list": lambda x: special.erf([x[0], 1.0]),
    "spherical_jn": lambda x: special.spherical_jn(1, x),
    "expm": lambda x: linalg.expm(np.outer(x, x) / 9),
    "cho_solve": lambda x: linalg.cho_solve(linalg.cho_factor(COV + np.diag(x)), x),
    "a list as a matrix": lambda x: linalg.solve([[x[0], 1], [0, x[1]]], [1, 2]),
    "norm.logpdf": lambda x: normal_logpdf(GRID, x[0], scale=x[1]) + stats.norm.cdf(x[2]),
    "poisson.pmf": lambda x: stats.poisson.pmf(2, x),
    "frozen before": lambda x: PRIOR.logpdf(x),
    "frozen inside": lambda x: stats.t(x[2], loc=x[0], scale=x[1]).logpdf(GRID),
    "multivariate_normal": lambda x: stats.multivariate_normal.logpdf(GRID[:3], x, COV * x[0]),
    "multivariate, frozen before": lambda x: JOINT.logpdf(x) + JOINT.pdf([x[0], 1, 2]),
    "multivariate, frozen inside": lambda x: stats.multivariate_normal(x, COV).pdf(GRID[:3]),
    "a fixed series": lambda x: FIXED(x) + FIXED.deriv()(x[0]),
    "a series": lambda x: Polynomial(x)(GRID) + Legendre([1, x[0]])(GRID),
    "a domain": lambda x: Chebyshev([1, 2, 3], domain=[-x[0], x[1]])(GRID),
    "deriv": lambda x: Hermite(x).deriv()(GRID),
    "integ": lambda x: Laguerre(x).integ(2, k=[x[0], 1], lbnd=x[1]).coef,
    "sums and products": lambda x: (Polynomial(x) * Polynomial([1, x[0]]) - x[1] + 2)(GRID),
    "a factor on the left": lambda x: (x[0] * FIXED + 3 * Chebyshev(x, [0, 4]))(GRID),
    "a power": lambda x: (HermiteE(x) ** 2 / 3).coef,
    "convert": lambda x: Chebyshev(x, [0, 2]).convert(kind=Polynomial).coef,
    "polyval3d": lambda x: power_series.polyval3d(*x, np.arange(8.0).reshape(2, 2, 2)),
    "a fixed poly1d": lambda x: np.poly1d([1, 2, 3])(x) + np.polyval(np.poly1d([1, 2]), x),
    "as_strided": lambda x: as_strided(x, (2, 2), x.strides * 2) ** 2,
    "as_strided beyond a slice": lambda x: as_strided(x[1:2], (2,), (-8,)),
    "as_strided, written to": written_through_a_window,
}
# These branch on values.
EAGER = {
    "a composition": lambda x: Polynomial(x)(Polynomial([1, x[0]])).coef,
    "fit": lambda x: Polynomial.fit(GRID + x[0], np.sin(x[1] * GRID), 2, w=GRID + x[2])(0.3),
    "polyfit": lambda x: power_series.polyfit(GRID, np.exp(x[0] * GRID), [0, 2]),
    "fromroots": lambda x: Legendre.fromroots(x).coef,
    "roots": lambda x: Polynomial([x[0], -x[2], x[1]]).roots(),
    "a quotient": lambda x: np.r_[*(p.coef for p in divmod(Chebyshev(x), Chebyshev([1, x[0]])))],
    "interpolate": lambda x: Chebyshev.interpolate(lambda t: np.exp(x[0] * t), 3).coef,
    "poly1d": lambda x: (np.poly1d(x) * np.poly1d([x[0], 1]) + x[1]).deriv()(GRID),
    "a number before a poly1d": lambda x: (math.exp(x[0]) + float(x[1]) * np.poly1d(x))(GRID),
    "poly1d's integral": lambda x: np.polyint(np.poly1d(x))(2.0) + np.poly1d(x).integ(k=x[0])[0],
    "a poly1d of a poly1d": lambda x: np.poly1d(x)(np.poly1d([x[0], 1])).coeffs,
    "the roots of a poly1d": lambda x: np.sort(np.roots(np.poly1d([x[0], -x[2], x[1]]))),
    "poly1d from roots": lambda x: (np.poly1d(x, r=True) ** 2).coeffs,
    "a method without a version": lambda x: stats.weibull_min.logpdf(x, x[1], scale=x[2]),
    "frozen, without a version": lambda x: stats.expon(scale=x[0]).cdf(GRID + 1),
    "moments": lambda x: stats.norm(x[0], x[1]).mean() * stats.gamma(x[2]).std(),
}


@pytest.mark.parametrize("name", ANYWHERE | EAGER)
def test_a_call_has_the_plain_value_and_its_slope(name):
    check_eagerly((ANYWHERE | EAGER)[name], POINT)


@pytest.mark.parametrize("name", ANYWHERE)
def test_also_where_the_values_are_hidden(name):
    check_hidden(ANYWHERE[name], POINT)


@pytest.mark.parametrize("kind", [Polynomial, Chebyshev, Legendre, Hermite, HermiteE, Laguerre])
@pytest.mark.parametrize(
    "f",
    [
        lambda kind, c: (kind(c) + 1)(GRID),
        lambda kind, c: (kind(c) * kind([1, 2]))(GRID),
        lambda kind, c: (kind(1e-14 * c) * 1e14)(GRID),
        lambda kind, c: kind(c[:1]).integ()(GRID),
        lambda kind, c: kind(c).convert(domain=[0, 3], kind=Polynomial)(GRID),
    ],
)
def test_a_coefficient_that_passes_through_zero_keeps_its_slope(kind, f):
    check_eagerly(lambda c: f(kind, c), np.zeros(3))


def test_a_coefficient_that_is_always_zero_is_dropped():
    def f(x):
        return (Polynomial([x[0], x[1], 1]) - Polynomial([0, 0, 1])).coef

    check_eagerly(f, POINT)
    with pytest.raises(tl.errors.InvalidValueError, match="highest coefficient"):
        tl.vmap(lambda c: power_series.polysub(c, c))(np.ones((2, 3)))


def test_poly1d_refuses_to_drop_a_coefficient_that_has_a_slope():
    with pytest.raises(tl.errors.NoRuleError, match="leading coefficient"):
        tl.grad(lambda c: np.poly1d(c)(2.0))(np.array([0.0, 1.0]))


def test_a_distribution_that_was_frozen_inside_is_scipys_own():
    made = []
    assert_close(tl.grad(lambda x: made.append(stats.norm(x)) or made[0].logpdf(3.0))(1.0), 2.0)
    assert isinstance(made[0], stats.distributions.rv_frozen)


def test_the_compiled_part_of_a_spline_is_named():
    spline = pytest.importorskip("scipy.interpolate").make_smoothing_spline
    with pytest.raises(TypeError, match="has no rule"):
        tl.grad(lambda y: spline(np.arange(6.0), y)(1.5))(np.arange(6.0) ** 2)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: as_strided(x, (5,), (8,)), "no element"),
        (lambda x: as_strided(x, (2,), (4,)), "no element"),
        (lambda x: as_strided(x[::2], (2,), (8,)), "gaps"),
        (lambda x: as_strided(x, (2, 2), (8, 8)).fill(0), "read-only"),
    ],
)
def test_as_strided_refuses_what_it_cannot_follow(f, message):
    with pytest.raises(ValueError, match=message):
        tl.vjp(f, np.ones(4))
