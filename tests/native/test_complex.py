"""Complex numbers and Fourier transforms in machine code, against NumPy."""

import cmath
import itertools

import numpy as np
import pytest
import scipy.linalg

import tapelib as tl
from tapelib.ops.declaring.zero_wins import over, times
from tapelib.plumbing import nest
from tests.support.numerical import assert_close

RANDOM = np.random.default_rng(0)
UNARY = [np.reciprocal, np.sign, np.exp, np.log, np.sqrt, np.sinh, np.cosh, np.tanh, np.sin]
UNARY += [np.cos, np.tan, np.square, np.abs, np.angle, np.conj, np.isnan, np.isinf, np.isfinite]
BINARY = [np.add, np.multiply, np.divide, np.power, np.equal, np.not_equal, times, over]


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    RANDOM.bit_generator.state = np.random.PCG64(1).state


def numbers(*shape, dtype=complex):
    return (RANDOM.normal(size=shape) + 1j * RANDOM.normal(size=shape)).astype(dtype)


def all_in_machine_code(f, *arguments):
    graph = tl.function(f, jit_compile=True).trace(*arguments)
    assert "Through NumPy: none" in graph.report()
    return graph(*arguments)


def grid(values, dtype):
    return np.array([complex(x, y) for x, y in itertools.product(values, repeat=2)], dtype)


def assert_like_numpy(got, wanted, operands, name, ulps=8):
    """Within a few ulp of the modulus where NumPy's is finite, and elsewhere not finite either."""
    assert got.dtype == wanted.dtype
    if wanted.dtype == bool:
        wrong = got != wanted
    else:
        info = np.finfo(wanted.dtype)
        size = np.maximum(abs(wanted.real), abs(wanted.imag))
        is_near = abs(got - wanted) <= ulps * (info.eps * size + info.smallest_subnormal)
        wrong = np.where(np.isfinite(wanted), ~is_near, np.isfinite(got))
    assert not wrong.any(), f"{name}: {np.transpose([*operands, got, wanted])[wrong][:9].tolist()}"


@pytest.mark.parametrize("dtype", [np.complex128, np.complex64])
@np.errstate(all="ignore")
def test_functions_everywhere_and_on_both_sides_of_the_cuts(dtype):
    info = np.finfo(dtype)
    sizes = [0, 4 * info.smallest_subnormal, 1e-20, 1e-4, 0.6, 1, 1.0001, 3, 30, info.max**0.6]
    sizes += [np.log(info.max) - 1, np.inf]
    z = grid([*sizes, *[-float(x) for x in sizes], np.nan], dtype)
    z = np.concatenate([z, numbers(500, dtype=dtype), 1 + numbers(100, dtype=dtype) * 1e-4])
    results = all_in_machine_code(lambda z: [f(z) for f in UNARY], z)
    for f, got in zip(UNARY, results, strict=True):
        assert_like_numpy(got, f(z), [z], f.__name__)


@pytest.mark.parametrize("dtype", [np.complex128, np.complex64])
@np.errstate(all="ignore")
def test_functions_of_two(dtype):
    z = np.concatenate([grid([0.0, -0.0, 0.5, -2, np.inf, np.nan], dtype), numbers(9, dtype=dtype)])
    x, y = (np.ravel(each) for each in np.meshgrid(z, z))
    results = all_in_machine_code(lambda x, y: [f(x, y) for f in BINARY], x, y)
    for f, got in zip(BINARY, results, strict=True):
        tried = np.isfinite(x) & np.isfinite(y) if f is np.power else ...
        assert_like_numpy(got[tried], f(x, y)[tried], [x[tried], y[tried]], f.__name__, 30)


@np.errstate(all="ignore")
def test_the_slope_of_a_quotient_is_in_range_whenever_it_can_be():
    def f(x, z, weights):
        return np.sum(weights * (x / z)).real

    z, weights = np.array([1e200j, 2 + 1j, 0], complex), np.array([1e200, 1, 0])
    _, slope = all_in_machine_code(tl.grad(f, (0, 1)), np.ones(3), z, weights)
    np.testing.assert_allclose(slope, [1e-200, np.conj(-1 / (2 + 1j) ** 2), 0])


def test_the_slope_of_the_modulus_of_a_subnormal_number():
    z = np.array([3e-320 + 4e-320j, -5e-324j])
    gradient = tl.grad(lambda z: np.sum(np.abs(z)))
    for found in (gradient(z), all_in_machine_code(gradient, z)):
        np.testing.assert_allclose(found, [0.6 + 0.8j, -1j], rtol=1e-3)


def test_whole_powers_and_mixed_operands():
    def f(z, x, k):
        powers = [z**n for n in (2, 3, 7, -1, -4, 0, 0.5, 1.5, 2j)]
        return (
            powers,
            np.linalg.norm(z),
            x**z,
            z * x + k,
            np.where(x > 0, z, 1),
            np.concatenate([x, z, k]),
        )

    arguments = numbers(20, dtype=np.complex64), RANDOM.uniform(size=20), np.arange(20)
    got, wanted = all_in_machine_code(f, *arguments), f(*arguments)
    for x, y in zip(nest.leaves(got), nest.leaves(wanted), strict=True):
        assert x.dtype == y.dtype
        np.testing.assert_allclose(x, y, rtol=1e-5)


def test_a_scalar_loop_with_branches_writes_and_its_gradient():
    def f(c):
        z, path = 0j, np.zeros(40, complex)
        for n in range(40):
            z = z * z + c[0] + 1j * c[1]
            if abs(z) > 0.4:
                z = cmath.sqrt(z) / 2
            path[n] = z + path[n - 1] / 3
        return np.sum(np.abs(path) ** 2)

    c, steps = np.array([0.3, 0.2]), 1e-6 * np.eye(2)
    value, gradient = all_in_machine_code(tl.value_and_grad(f), c)
    assert_close(value, f(c))
    np.testing.assert_allclose(gradient, [(f(c + h) - f(c - h)) / 2e-6 for h in steps], rtol=1e-6)


@pytest.mark.parametrize(
    ("left", "right"),
    [((3,), (3,)), ((9,), (9,)), ((5, 2, 2), (2,)), ((2,), (5, 2, 3)), ((7, 1, 2, 2), (5, 2, 3)),
     ((6, 9), (9,)), ((2, 6, 9), (9, 5))],
)  # fmt: skip
def test_matrix_products(left, right):
    def f(a, b):
        return a @ b, a.real @ b, a @ b.imag

    a, b = numbers(*left), numbers(*right)
    assert_close(all_in_machine_code(f, a, b), f(a, b))


@pytest.mark.parametrize("shape", [(1,), (12,), (5, 1, 7), (64, 96)])
@pytest.mark.parametrize("dtype", [np.complex128, np.complex64])
def test_fourier_transforms_are_numpys(shape, dtype):
    def f(z):
        return [
            (transform(z.real if transform is np.fft.rfft else z.T, n, axis, norm))
            for transform in (np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft)
            for n, axis, norm in [(4, 0, None), (9, -1, "ortho"), (70, 0, "forward")]
        ] + [np.fft.fftn(z.imag), np.fft.ifft(z[::-1].real > 0)]

    z = numbers(*shape, dtype=dtype)
    for got, wanted in zip(all_in_machine_code(f, z), f(z), strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got, wanted, atol=np.finfo(dtype).eps * np.abs(wanted).max() * 9)


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 5, 5), (12, 12), (70, 70)])
@pytest.mark.parametrize("norm", [0, 1e-3, 1, 40, 3000])
def test_the_matrix_exponential_and_its_slope(shape, norm):
    def both(a, direction):
        return tl.jvp(scipy.linalg.expm, (a,), (direction,))

    z, direction = numbers(*shape), numbers(*shape)
    z = (z - z.conj().mT) * norm / shape[-1] - np.eye(shape[-1]) * min(norm, 40)
    for a, change in [(z.real, direction.real), (z, direction)][: 1 + (shape[-1] < 20)]:
        value, slope = all_in_machine_code(both, a, change)
        for index in np.ndindex(shape[:-2]):
            wanted = scipy.linalg.expm_frechet(a[index], change[index])
            for got, matrix in zip((value[index], slope[index]), wanted, strict=True):
                np.testing.assert_allclose(
                    got, matrix, atol=1e-13 * max(norm, 1) * abs(matrix).max(), rtol=0
                )


@pytest.mark.parametrize("f", [np.exp, np.log, np.sqrt, np.sinh, np.cosh, np.tanh, np.sin, np.tan])
@np.errstate(all="ignore")
def test_each_part_is_nan_or_infinite_where_numpys_is(f):
    z = grid([0.0, 0.6, -3, 30, -30, 1e200, -1e200, np.inf, -np.inf, np.nan], complex)
    got, wanted = all_in_machine_code(f, z).view(float), f(z).view(float)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(wanted))
    np.testing.assert_array_equal(np.isinf(got), np.isinf(wanted))
