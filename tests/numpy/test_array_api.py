"""The Array API standard: the namespace, devices, and SciPy's own functions written against it."""

import numpy as np
import pytest

import tapelib as tl
from tapelib.errors import InvalidValueError
from tests.support.numerical import assert_close
from tests.support.scipy_checks import assert_gradient, run_python

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
x = tl.constant([2.0, 1.0, 2.0])
xp = x.__array_namespace__()


def test_versions():
    assert x.__array_namespace__(api_version="2023.12") is xp
    assert xp.__array_api_version__ >= "2023.12"
    with pytest.raises(ValueError, match=r"1999\.12"):
        x.__array_namespace__(api_version="1999.12")


def test_devices():
    assert x.device == xp.__array_namespace_info__().default_device() == CPU
    with tl.runtime.Context(cpu_devices=2):
        assert xp.__array_namespace_info__().devices() == (CPU, CPU.replace("CPU:0", "CPU:1"))
    for name in (CPU, "CPU:0", "cpu"):
        assert_gradient(lambda x, name=name: x.to_device(name) ** 2, 3.0, 6.0)
        assert xp.zeros(2, device=name).device == CPU
    for refused in (lambda: x.to_device("TPU:0"), lambda: xp.ones(2, device="TPU:0")):
        with pytest.raises(InvalidValueError, match=r"no device .*TPU:0"):
            refused()


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, x: xp.arange(3, device=x.device),
        lambda xp, x: xp.asarray([True, False]),
        lambda xp, x: xp.asarray(np.arange(2), dtype=xp.float32),
        lambda xp, x: xp.full((2,), 3),
        lambda xp, x: xp.linspace(0, 1, 3),
        lambda xp, x: xp.eye(2, k=1, dtype=xp.int8),
        lambda xp, x: xp.from_dlpack(np.ones(2)),
        lambda xp, x: xp.astype(x, xp.int32, device=x.device),
        lambda xp, x: xp.argmax(x),
        lambda xp, x: xp.any(x > 1),
        lambda xp, x: xp.nonzero(x)[0],
        lambda xp, x: xp.unique_counts(x).counts,
        lambda xp, x: xp.fft.rfftfreq(4, d=0.5),
        lambda xp, x: xp.linalg.matrix_rank(xp.eye(2)),
    ],
)
def test_every_result_is_a_tensor_with_numpys_value(f):
    result = f(xp, x)
    assert type(result) is tl.Tensor
    np.testing.assert_array_equal(result.numpy(), np.asarray(f(np, x.numpy())), strict=True)


def test_descending_sorts_are_stable():
    assert_close(xp.argsort(x, descending=True), [0, 2, 1])
    assert_close(xp.sort(x, descending=True), [2, 2, 1])
    assert_gradient(lambda x: xp.sort(x, descending=True)[0], x.numpy(), [1, 0, 0])


def test_clip_keeps_the_dtype_and_takes_a_single_bound():
    single = xp.astype(x, xp.float32)
    assert xp.clip(single, xp.asarray(1.5), x).dtype == xp.float32
    assert xp.clip(xp.asarray([1, 5], dtype=xp.int8), max=xp.asarray(3)).dtype == xp.int8
    assert_gradient(lambda x: xp.clip(x, 1.5), [2, 1], np.diag([1, 0]))


@pytest.mark.parametrize("name", ["fftfreq", "rfftfreq"])
def test_frequencies(name):
    frequencies, expected = getattr(xp.fft, name), getattr(np.fft, name)(7, 0.3)
    np.testing.assert_array_equal(frequencies(7, d=0.3).numpy(), expected, strict=True)
    assert frequencies(7, dtype=xp.float32, device=x.device).dtype == xp.float32
    with pytest.raises(InvalidValueError, match="real floating"):
        frequencies(7, dtype=xp.int32)


def test_a_forbidden_copy_is_never_made():
    assert xp.asarray(x, copy=False) is x
    with pytest.raises(InvalidValueError, match="allow a copy"):
        xp.asarray(np.ones(2), copy=False)
    with pytest.raises(BufferError, match="allow a copy"):
        xp.from_dlpack(np.ones(2), copy=False)


def test_questions_about_dtypes():
    assert xp.isdtype(x.dtype, "real floating")
    assert xp.finfo(x).eps == 2**-52
    limits = xp.finfo(xp.complex64)
    assert (limits.bits, limits.dtype, limits.smallest_normal) == (32, xp.float32, 2**-126)
    assert {type(limit) for limit in (limits.eps, limits.min, limits.max)} == {float}
    assert xp.iinfo(xp.asarray([1], dtype=xp.int8)).max == 127
    assert xp.result_type(xp.ones(1, dtype=xp.float32), 1.0) == xp.float32
    assert xp.__array_namespace_info__().dtypes(device=CPU, kind="bool") == {"bool": xp.bool}


def test_a_library_may_write_into_what_it_creates_and_reduces():
    def f(x):
        xp = x.__array_namespace__()
        result = xp.zeros(3, dtype=x.dtype, device=x.device)
        result[1:] = xp.asarray(x, copy=True) ** 2
        total = xp.sum(result)
        total[total == 0] = 1
        return total

    assert_gradient(f, [1, 3], [2, 6])


def test_scipys_own_functions_differentiate():
    run_python(
        """
        import numpy as np, pytest, tapelib as tl
        from scipy import cluster, fft, integrate, linalg, special, stats
        from tests.support.numerical import assert_close, directional_derivative

        x = np.array([[0.3, 1.2, 0.7], [2.1, 1.6, 0.9], [2.6, 0.5, 1.1]])
        units = np.eye(9).reshape(9, 3, 3)
        for f in (
            special.logsumexp,
            special.softmax,
            special.log_softmax,
            special.gammaln,
            lambda x: special.polygamma(1, x),
            stats.zscore,
            stats.gmean,
            stats.hmean,
            stats.skew,
            stats.kurtosis,
            stats.entropy,
            stats.circmean,
            lambda x: stats.ttest_1samp(x, 1.0).pvalue,
            integrate.trapezoid,
            integrate.romb,
            integrate.cumulative_trapezoid,
            cluster.vq.whiten,
            lambda x: abs(fft.fft(x)),
            lambda x: stats.pearsonr(x[0], x[1]).statistic,
            lambda x: linalg.block_diag(x, x**2),
        ):
            expected = np.stack([directional_derivative(f, [x], [v], 1e-4)[0] for v in units], -1)
            for mode in ("forward", "reverse"):
                assert_close(tl.jacobian(f, mode=mode)(x).reshape(expected.shape), expected, 1e-8)

        # SciPy converts to NumPy for what the namespace lacks.
        with pytest.raises(tl.errors.ConversionError, match="to a plain ndarray"):
            tl.jacobian(special.spence)(x)
        """,
        SCIPY_ARRAY_API="1",
    )
