"""`numpy.fft`, against the matrices of its transforms."""

import numpy as np
import pytest

import tapelib as tl
import tapelib.numpy as tnp
from tests.support.like_numpy import assert_like_numpy
from tests.support.numerical import assert_close


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
@pytest.mark.parametrize("length", [1, 4, 5])
def test_the_gradient_is_the_adjoint_for_every_length(name, length):
    transform = getattr(np.fft, name)
    units = [1] if name in ("rfft", "ihfft") else [1, 1j]
    for n in range(1, 12):
        x = np.ones(length) * units[-1]
        value, pullback = tl.vjp(lambda x, n=n: transform(x, n), x)
        weights = np.arange(1.0, len(value) + 1) * (1 + 2j if np.iscomplexobj(value) else 1)
        expected = sum(
            unit * np.real(transform(unit * np.eye(length), n) @ weights.conj()) for unit in units
        )
        assert_close(pullback(weights)[0], expected)


def test_a_round_trip_in_single_precision():
    def f(x):
        return np.sum(np.fft.irfft2(np.fft.rfft2(x), x.shape) ** 2)

    x = np.arange(15, dtype=np.float32).reshape(3, 5)
    assert f(tl.constant(x)).dtype == np.float32
    assert_close(tl.grad(f)(x), 2 * x, 1e-4)


def test_an_axis_may_be_transformed_twice():
    x = np.arange(5.0)
    assert_close(np.fft.fftn(tl.constant(x), (4, 6), (0, 0)), np.fft.fft(np.fft.fft(x, 6), 4))


def test_lengths_without_axes_are_deprecated_as_in_numpy():
    with pytest.warns(DeprecationWarning, match="axes"):
        assert np.fft.fftn(tl.constant(np.ones((2, 3))), [4]).shape == (2, 4)


@pytest.mark.parametrize("options", [{"n": 0}, {"norm": "unit"}, {"axis": 1}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=r"points|norm|axis"):
        np.fft.fft(tl.constant([1.0, 2.0]), **options)


@pytest.mark.parametrize("module", [np, tnp])
def test_frequencies_are_differentiable_in_the_spacing(module):
    assert_close(tl.jacobian(lambda d: module.fft.fftfreq(4, d))(0.5), [0, -1, 2, 1])
    assert_close(tl.jacobian(lambda d: module.fft.rfftfreq(4, d))(0.5), [0, -1, -2])


def test_frequencies_from_the_drop_in_can_be_written_to():
    def f(x):
        k = tnp.fft.fftfreq(4)
        k[0] = x
        return np.sum(k**2)

    assert tl.grad(f)(3.0) == 6


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn", "rfft2"])
def test_a_transform_over_no_axes_does_as_numpy_does(name):
    assert_like_numpy(lambda x: getattr(np.fft, name)(x, axes=()), [[1.0, 2.0]])
    assert_like_numpy(getattr(np.fft, name), 1.5)
