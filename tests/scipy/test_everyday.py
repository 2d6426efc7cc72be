"""Functions of SciPy's that choose indices, or that are followed up to one compiled step."""

import numpy as np
import pytest
from scipy import optimize, signal, stats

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


def test_a_traced_search_sees_new_values():
    assignment, search = tl.function(matched), tl.function(peaks)
    for x in (X, X[::-1].copy()):
        assert_close([assignment(x), search(x)], [matched(x), peaks(x)])
    with pytest.raises(ValueError, match="search_for_peaks gave"):
        search(np.cos(np.arange(12) * 3.0))


def test_the_widths_of_peaks_are_refused():
    with pytest.raises(NoRuleError, match="find_peaks with width"):
        tl.grad(lambda x: signal.find_peaks(x, width=0)[1]["widths"].sum())(X)
