"""Sums of derivatives in float16 and float32 are as accurate as NumPy's own sums of values."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tapelib as tl

# Added one after the other, so many equal terms are off by far more than the tolerance.
COUNTS = {np.float16: 6000, np.float32: 200_000}


def compiled(f):
    return tl.function(f, jit_compile=True)


WAYS = {
    "reverse": tl.grad,
    "forward": lambda f: tl.jacobian(f, mode="forward"),
    "batched": lambda f: lambda x: tl.vmap(tl.grad(f), 1)(np.stack([x, x], 1))[0],
    "grad of batched": lambda f: (
        lambda x: tl.grad(lambda xs: tl.vmap(f, 1)(xs)[0])(np.stack([x, x], 1))[:, 0]
    ),
    "traced": lambda f: tl.function(tl.grad(f)),
    "compiled": lambda f: compiled(tl.grad(f)),
}


def assert_accurate(found, wanted, dtype):
    assert found.dtype == dtype
    np.testing.assert_allclose(found.astype(float), wanted, rtol=8 * np.finfo(dtype).eps)


def broadcast_after_a_write(x, n):
    x = x.copy()
    rows = np.broadcast_to(x, (n, 2))
    x[0] = x[0]
    return rows[:]


# Each uses both entries of x n times.
REPEATS = {
    "broadcasting": lambda x, n: np.zeros((n, 2), x.dtype) + x,
    "broadcast_to": lambda x, n: np.broadcast_to(x, (n, 2)),
    "tile": lambda x, n: np.tile(x, n),
    "repeat": lambda x, n: np.repeat(x, [n, n]),
    "index": lambda x, n: x[np.arange(2 * n) % 2],
    "take": lambda x, n: np.take(x[:, None], np.arange(2 * n) % 2, 0),
    "pad": lambda x, n: np.pad(x, n - 1, "edge"),
    "cumsum": lambda x, n: np.cumsum(np.pad(x[:, None], ((0, 0), (0, n - 1))), 1),
    "matrix @ x": lambda x, n: np.ones((n, 2), x.dtype) @ x,
    "x @ matrix": lambda x, n: x @ np.ones((2, n), x.dtype),
    "matrix @ column": lambda x, n: np.ones((n, 2), x.dtype) @ x[:, None],
    "row @ matrix": lambda x, n: x[None] @ np.ones((2, n), x.dtype),
    "written view": broadcast_after_a_write,
}


@pytest.mark.parametrize("dtype", COUNTS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", REPEATS)
def test_an_entry_that_is_used_very_often(name, way, dtype):
    weight, n = dtype(0.1), COUNTS[dtype]
    gradient = WAYS[way](lambda x: np.sum(weight * REPEATS[name](x, n)))(np.ones(2, dtype))
    assert_accurate(gradient, n * float(weight), dtype)


def test_an_entry_that_is_in_very_many_windows():
    weight = np.float16(0.1)
    total = tl.grad(lambda x: np.sum(weight * sliding_window_view(x, 500)))
    assert_accurate(total(np.ones(999, np.float16))[499], 500 * float(weight), np.float16)


def test_values_are_still_summed_as_numpy_sums_them():
    rows = np.full((6000, 20), 0.1, np.float16)
    np.testing.assert_array_equal(np.sum(tl.constant(rows), 0), np.sum(rows, 0))


@pytest.mark.parametrize("way", ["reverse", "traced", "compiled"])
@pytest.mark.parametrize("shape", [(70_000,), (3000, 2)])
def test_the_shares_of_very_many_ties(shape, way):
    gradient = WAYS[way](lambda x: 1000 * np.sum(np.max(x, 0)))(np.ones(shape, np.float16))
    assert_accurate(gradient, 1000 / shape[0], np.float16)


@pytest.mark.parametrize("way", ["reverse", "batched", "traced"])
@pytest.mark.parametrize("use", [lambda w: w, lambda w: w[0]], ids=["whole", "entry"])
def test_a_parameter_of_a_long_python_loop(use, way):
    weight = np.float16(0.1)

    def total(x):
        w = x * 1
        return np.sum(np.stack([weight * use(w) for _ in range(600)]))

    assert_accurate(WAYS[way](total)(np.ones(1, np.float16)), 600 * float(weight), np.float16)


def by_scan(checkpoints):
    def last(step, steps):
        return tl.scan(lambda x, _: (step(x), None), np.float32(0), None, steps, checkpoints)[0]

    return last


def by_while_loop(step, steps):
    first = (0, np.float32(0))
    return tl.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, step(s[1])), first)[1]


@pytest.mark.parametrize("loop", [by_scan(None), by_scan(100), by_while_loop])
def test_a_parameter_of_a_long_compiled_loop(loop):
    weight = np.float32(0.1)
    gradient = compiled(tl.grad(lambda w: loop(lambda x: x + weight * w, 20_000)))(np.float32(1))
    assert_accurate(gradient, 20_000 * float(weight), np.float32)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("ufunc", [np.logaddexp, np.logaddexp2])
@pytest.mark.parametrize("score", [np.float16(-6e4), np.float32(-1e9), np.float64(1e300)])
def test_equal_scores_get_equal_weights(score, ufunc, way):
    x = np.array([-np.inf, score, score, -np.inf, score], score.dtype)
    assert_accurate(WAYS[way](ufunc.reduce)(x), np.isfinite(x) / 3, x.dtype)
    running = WAYS[way](lambda x: ufunc.accumulate(x)[2])(x)
    assert_accurate(running, [0, 0.5, 0.5, 0, 0], x.dtype)


@pytest.mark.parametrize(
    ("f", "x", "slopes"),
    [
        (np.prod, np.array([1e-30, 1e38, 1e20], np.float32), lambda x: 1 / x),
        (np.prod, np.array([1e200, 1e-200, 1e-200]), lambda x: 1 / x),
        (lambda x: np.cumprod(x)[-1], np.array([1e-30, 1e30, 1e30], np.float32), lambda x: 1 / x),
        (np.divide.reduce, np.array([1e-5, 1e25], np.float32), lambda x: [1, -1] / x),
        (np.hypot.reduce, np.array([3e200, 4e200]), lambda x: [0.12e-200, 0.16e-200]),
        (np.hypot.reduce, np.array([3e-200, 4e-200]), lambda x: [0.12e200, 0.16e200]),
        (
            lambda x: np.linalg.det(np.diag(x)),
            np.array([1e20, 1e-25, 1e-25], np.float32),
            lambda x: 1 / x,
        ),
        (
            lambda x: np.linalg.pinv(x[:, None])[0, 0],
            np.array([1e250, 2e250]),
            lambda x: [0.6e-250, -0.8e-250],
        ),
        (lambda x: 1 / (1 + np.exp(-x[0])), np.array([-60], np.float32), lambda x: 1),
    ],
)
def test_the_logarithm_of_a_huge_or_tiny_result(f, x, slopes):
    def logarithm(x):
        return np.log(f(x))

    wanted = slopes(x.astype(float))
    for way in WAYS.keys() - {"forward"}:
        assert_accurate(WAYS[way](logarithm)(x), wanted, x.dtype)
    # The tangent of f itself has to be in range, and is for a change in proportion to x.
    tangents = [tl.jvp(logarithm, (x,), (change,))[1] for change in np.diag(x)]
    assert_accurate(np.array(tangents), x.astype(float) * wanted, x.dtype)


@pytest.mark.parametrize("axis", [None, 1, (0, 2)])
def test_a_compiled_product_is_taken_in_numpys_order(axis):
    x = np.tile([1e100, 1e-100], 36).reshape(3, 4, 6)
    x = x.swapaxes(1, 2).copy() if axis == 1 else x
    np.testing.assert_allclose(compiled(lambda x: np.prod(x, axis))(x), np.prod(x, axis))


@pytest.mark.parametrize("outer", ["reverse", "forward"])
@pytest.mark.parametrize("inner", ["reverse", "forward"])
def test_the_curvature_of_a_handwritten_softplus(inner, outer):
    slope = tl.jacobian(lambda z: np.log(1 + np.exp(z)), mode=inner)
    assert abs(tl.jacobian(slope, mode=outer)(np.float32(60))) < 1e-6
