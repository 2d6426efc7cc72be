"""Matrix products and factorisations in compiled functions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tapelib as tl

pytest.importorskip("llvmlite")


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def covariances(*shape, dtype=np.float64):
    a = normal(*shape, dtype=dtype)
    return a @ a.mT / shape[-1] + np.eye(shape[-1], dtype=dtype)


def assert_same(found, expected):
    for x, y in zip(found, expected, strict=True):
        tolerance = 1000 * np.finfo(y.dtype).eps * np.max(abs(y), initial=0)
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance, strict=True)


def check_value_and_gradient(f, *arguments):
    """The value is compared with NumPy's, and the gradient with eager mode's."""
    gradient = tl.grad(lambda *xs: np.sum(f(*xs) ** 2), tuple(range(len(arguments))))

    def both(*xs):
        return f(*xs), *gradient(*xs)

    assert_same(tl.function(both, jit_compile=True)(*arguments), both(*arguments))


@pytest.mark.parametrize(
    ("f", "a", "b"),
    [
        (lambda a, b: a.T @ b[::-2, 1:], normal(7, 6), normal(13, 9)),
        (lambda a, b: a @ b.T, normal(70, 90, dtype="f4"), normal(50, 90, dtype="f4")),
        (np.matmul, normal(2, 1, 5, 6, dtype="f4"), normal(3, 6, 5)),
        (np.matmul, normal(6, 5).T, normal(12)[::2]),
        (np.matmul, normal(0, 6), normal(6, 5)),
        (np.matmul, normal(5, 0), normal(0, 6)),
    ],
    ids=["strided", "large", "stacks", "vector", "no rows", "no terms"],
)
def test_products(f, a, b):
    check_value_and_gradient(f, a, b)


@pytest.mark.parametrize(
    "a",
    [covariances(2, 3, 3, dtype="f4"), covariances(70, 70), covariances(0, 3, 3)],
    ids=["stack", "large", "empty"],
)
def test_whitening(a):
    b = normal(a.shape[-1], dtype=a.dtype)
    check_value_and_gradient(lambda a, b: np.linalg.solve(np.linalg.cholesky(a), b), a, b)


def test_other_factorisations():
    def f(a):
        qr, svd = np.linalg.qr(a[:, :3]), np.linalg.svd(a[::2])
        return np.linalg.inv(a.T[::-1]), *np.linalg.slogdet(-a), *np.linalg.eigh(a), *qr, *svd

    a = covariances(5, 5)
    assert_same(tl.function(f, jit_compile=True)(a), f(a))


def iterate(a, rows):
    return tl.scan(lambda x, row: (np.linalg.solve(a, np.tanh(a @ x + row)), x), rows[0], rows)[1]


def test_inside_a_scan():
    check_value_and_gradient(iterate, covariances(5, 5), normal(4, 5))


@pytest.mark.parametrize("size", [5, 60])
def test_zero_wins_in_the_gradient_of_a_product(size):
    b = np.ones((size, size))
    b[:, -1] = np.inf
    gradient = tl.function(tl.grad(lambda a, b: np.sum((a @ b)[:, :-1])), jit_compile=True)
    np.testing.assert_array_equal(gradient(np.ones_like(b), b), np.full_like(b, size - 1))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (np.linalg.cholesky, "positive definite"),
        (np.linalg.inv, "Singular"),
        (lambda a: iterate(a[-1], a[0]), "Singular"),
    ],
    ids=["cholesky", "inv", "solve in a scan"],
)
def test_a_bad_matrix_raises_and_the_function_still_works(f, message):
    compiled, good = tl.function(f, jit_compile=True), covariances(2, 3, 3)
    with pytest.raises(np.linalg.LinAlgError, match=message):
        compiled(np.stack([good[0], np.ones((3, 3))]))
    assert_same([compiled(good)], [f(good)])


def test_several_threads_at_once_get_the_very_same_numbers():
    def f(a):
        return np.linalg.eigvalsh(a[:9, :9]), a @ a

    compiled = tl.function(f, jit_compile=True)
    matrices = [covariances(130, 130) + n for n in range(4)]
    alone = [compiled(a) for a in matrices]
    assert_same(alone[-1], f(matrices[-1]))
    with ThreadPoolExecutor(4) as callers:
        np.testing.assert_equal(list(callers.map(compiled, matrices * 10)), alone * 10)
