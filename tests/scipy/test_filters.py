"""`scipy.signal` and `scipy.ndimage` under their own names."""

import numpy as np
import pytest
from scipy import ndimage, signal

import tapelib as tl
from tapelib.errors import ConversionError
from tests.support.stock_scipy import X, check, check_transforms, table

MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
GRID_MODES = (*MODES, "grid-constant", "grid-mirror", "grid-wrap")
PARTS = ("full", "same", "valid")
SOS = signal.butter(4, 0.3, output="sos")


def image(x):
    return np.sin(np.outer(x[:5], x[5:11]) * 3)


def series(x):
    return np.sin(np.outer(x[:4], x[2:]) * 3).ravel()


def poles(x):
    return np.array([x[0], -x[1], x[2] / 5])


def places(x):
    """Inside the image, at its edges and far outside."""
    return np.stack([x[:6] * [1, 9, -0.3, 6.3, -5, 37], x[6:] * [2, -1, 9.4, 1, 41, -19]])


def into_an_output(x):
    out = np.empty((5, 6))
    ndimage.gaussian_filter(image(x), 0.7, output=out)
    return out


SIGNAL = (
    lambda x: [signal.convolve(x[:7], x[8:], part) for part in PARTS],
    lambda x: [signal.convolve(x[:3], x[3:], part, "fft") for part in PARTS],
    lambda x: [signal.correlate(x[:7] * (1 + 1j), x[8:] + 1j, part) for part in PARTS],
    lambda x: [signal.correlate(x[:4], x[4:], part, "direct") for part in PARTS],
    lambda x: [signal.convolve(image(x), x[:6].reshape(2, 3), part) for part in PARTS],
    lambda x: signal.correlate(series(x).reshape(2, 4, 5), x.reshape(2, 2, 3), "same"),
    lambda x: [signal.fftconvolve(image(x), x[:6].reshape(2, 3), part) for part in PARTS],
    lambda x: signal.fftconvolve(image(x), x[None, :3], axes=1),
    lambda x: signal.oaconvolve(series(x), x[:3], "same"),
    lambda x: [signal.convolve2d(image(x), x[:8].reshape(2, 4), part) for part in PARTS],
    lambda x: [signal.correlate2d(image(x), x[:8].reshape(2, 4), part) for part in PARTS],
    lambda x: [
        signal.convolve2d(image(x), x[:6].reshape(3, 2), "same", edge) for edge in ("wrap", "symm")
    ],
    lambda x: signal.correlate2d(image(x), x[:6].reshape(3, 2) * 1j, "full", fillvalue=x[0]),
    lambda x: signal.convolve2d(x[:4].reshape(2, 2), image(x), "valid"),
    lambda x: signal.lfilter(x[3:7], poles(x), series(x)),
    lambda x: signal.lfilter([1.0], [1, -x[1]], image(x), axis=0),
    lambda x: signal.lfilter(x[:3], 2, np.arange(6)),
    lambda x: signal.lfilter(x[3:5] * (1 + 1j), poles(x) + 0.1j, series(x), zi=x[:2]),
    lambda x: signal.lfilter(x[3:7], poles(x), image(x)[:2], 0, zi=image(x)[2:]),
    lambda x: signal.lfilter_zi(x[3:6], poles(x)),
    lambda x: signal.sosfilt(SOS, series(x)),
    lambda x: signal.sosfilt(
        SOS * [x[0], 1, x[2], 1, x[3], 1], image(x), 0, x.repeat(2).reshape(2, 2, 6)
    ),
    lambda x: signal.filtfilt(x[3:6], poles(x), series(x)),
    lambda x: signal.filtfilt(*signal.butter(2, 0.2), series(x).reshape(20, 2), 0, "even"),
    lambda x: signal.sosfiltfilt(SOS, series(x)),
    lambda x: signal.savgol_filter(series(x), 7, 3, deriv=1, delta=0.5, mode="mirror"),
    lambda x: signal.savgol_filter(series(x), 7, 2),
    lambda x: signal.savgol_filter(image(x), 5, 3, 1, axis=0),
    lambda x: signal.hilbert(series(x)),
    lambda x: signal.resample(series(x), 13),
)
FILTERS = (
    lambda x: [ndimage.correlate1d(image(x), x[:4], 0, mode=mode, cval=x[0]) for mode in MODES],
    lambda x: [ndimage.convolve1d(x[:3], x[2:], origin=origin) for origin in (-1, 0, 2)],
    lambda x: [ndimage.correlate(image(x), x[:6].reshape(2, 3), mode=mode) for mode in GRID_MODES],
    lambda x: ndimage.convolve(image(x), x[:8].reshape(4, 2), origin=(1, -1)),
    lambda x: ndimage.convolve(image(x) * 1j, x[:3] + 1j, axes=(1,)),
    lambda x: ndimage.correlate(image(x), x[:6].reshape(2, 3) + 1j),
    lambda x: ndimage.gaussian_filter(image(x), 1.3),
    lambda x: ndimage.gaussian_filter(image(x), (0, 0.8), (0, 1), mode=("wrap", "nearest")),
    lambda x: ndimage.gaussian_filter1d(image(x), 0.9, 0, 2, radius=2),
    lambda x: ndimage.uniform_filter(image(x), (2, 3), mode="constant", cval=1.5),
    lambda x: ndimage.uniform_filter1d(x, 4, origin=-1),
    lambda x: (ndimage.sobel(image(x)), ndimage.prewitt(image(x), 0), ndimage.laplace(image(x))),
    lambda x: ndimage.gaussian_laplace(image(x), 0.8),
    lambda x: ndimage.gaussian_gradient_magnitude(image(x), 0.8),
    lambda x: [
        ndimage.spline_filter(image(x), order, mode=mode) for order in (2, 5) for mode in GRID_MODES
    ],
    lambda x: ndimage.center_of_mass(image(x) + 2),
    into_an_output,
)
RESAMPLING = (
    lambda x: ndimage.map_coordinates(image(x), places(x)),
    lambda x: ndimage.map_coordinates(x, [[x[0], 3.3]], prefilter=False, order=2),
    lambda x: ndimage.map_coordinates(series(x).reshape(2, 4, 5), x.reshape(3, 2, 2) / 2, order=1),
    lambda x: ndimage.shift(image(x), x[:2]),
    lambda x: ndimage.shift(image(X), x[2], order=1, mode="nearest"),
    lambda x: ndimage.affine_transform(
        image(x), x[:4].reshape(2, 2), x[4:6], (3, 4), mode="reflect"
    ),
    lambda x: ndimage.affine_transform(image(x), x[:6].reshape(2, 3), order=2, cval=x[0]),
    lambda x: ndimage.affine_transform(image(x), np.vstack([x[:6].reshape(2, 3), [0, 0, 1]])),
    lambda x: ndimage.rotate(image(x), 30 * x[0], reshape=False, mode="nearest"),
    lambda x: ndimage.rotate(series(x).reshape(4, 2, 5), 25, (0, 2), order=1),
    lambda x: ndimage.zoom(image(x), 1.7),
    lambda x: ndimage.zoom(image(x), (0.6, 2), order=1, mode="grid-constant", grid_mode=True),
)
RANKS = (
    lambda x: ndimage.median_filter(x.reshape(3, 4), 3),
    lambda x: ndimage.median_filter(x, 4, mode="constant", cval=x[0] + 0.05, origin=1),
    lambda x: ndimage.maximum_filter(x.reshape(3, 4), footprint=[[1, 0], [1, 1]], mode="wrap"),
    lambda x: ndimage.minimum_filter1d(x.reshape(3, 4), 2, 0, np.empty((3, 4))),
    lambda x: ndimage.percentile_filter(x.reshape(2, 3, 2), 30, 3, axes=(0, 1)),
    lambda x: ndimage.grey_opening(x.reshape(3, 4), (2, 3)) + ndimage.white_tophat(x, 3)[:4],
    lambda x: (signal.medfilt(x - 0.5, 5), signal.medfilt2d(x.reshape(3, 4))),
    lambda x: signal.order_filter(x.reshape(3, 4), np.eye(3), 1),
)
RATES = (
    lambda x: signal.upfirdn(x[:5], x[5:], 3, 2),
    lambda x: signal.upfirdn(x[:2] * 1j, x.reshape(4, 3), 3, 1, 0, cval=0.5),
    lambda x: [signal.upfirdn(x[:7], x[7:], 2, 3, mode=m) for m in ("edge", "wrap")],
    lambda x: [signal.upfirdn(x[:7], x[7:], mode=m) for m in ("reflect", "symmetric")],
    lambda x: signal.resample_poly(x, 3, 4, padtype="mean"),
    lambda x: signal.decimate(x, 2, ftype="fir"),
)
EAGER = (
    lambda x: ndimage.gaussian_filter(image(x), x[0]),
    lambda x: ndimage.rotate(image(x), 30 * x[0]),
    lambda x: signal.filtfilt(*signal.butter(3, x[1]), series(x)),
    lambda x: signal.detrend(series(x)),
    lambda x: signal.welch(series(x), nperseg=16)[1],
    lambda x: signal.freqz(x[3:6], poles(x), 8)[1],
)


@table(*SIGNAL, *FILTERS, *RESAMPLING, *RANKS, *RATES, *EAGER)
def test_value_and_derivatives(program):
    check(program, step=1e-5)


@table(*SIGNAL, *FILTERS, *RESAMPLING, *RANKS, *RATES)
def test_traced_and_batched(program):
    check_transforms(program)


@pytest.mark.parametrize("mode", GRID_MODES)
@pytest.mark.parametrize("order", range(6))
def test_each_spline_in_each_mode(order, mode):
    def program(x):
        return ndimage.map_coordinates(image(x), places(x), order=order, mode=mode, cval=x[0])

    check(program, step=1e-6, order=1)


def test_a_rank_filter_treats_nan_as_scipy_does():
    x = np.where(np.arange(12) % 5 == 1, np.nan, X).reshape(3, 4)
    for choose in (ndimage.median_filter, ndimage.maximum_filter, ndimage.minimum_filter):
        np.testing.assert_array_equal(
            tl.jvp(lambda x, f=choose: f(x, 2), [x], [x])[0], choose(x, 2)
        )


def test_an_image_of_integers_would_round_the_derivative_away():
    with pytest.raises(ConversionError, match="float"):
        tl.grad(lambda x: ndimage.shift(np.eye(4, dtype=int), x).sum())(0.3)


def test_a_filter_with_no_rule_is_named():
    with pytest.raises(ConversionError, match="generic_filter"):
        tl.grad(lambda x: ndimage.generic_filter(x, np.ptp, 3).sum())(X)
