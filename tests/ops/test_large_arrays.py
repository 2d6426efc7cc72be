"""The routes that only large arrays take: blocks, threads, and structured linear algebra."""

import numpy as np
import pytest

import tapelib as tl
from tapelib.core.keys import LARGE
from tapelib.ops.linalg.matmul import OUTERS_AT_ONCE
from tests.support.numerical import assert_close

random = np.random.default_rng(0)


@pytest.mark.parametrize("order", "CF")
def test_a_formula_by_blocks(order):
    x = np.asarray(random.normal(size=(LARGE // 100 + 7, 100)), order=order)
    x[0, 0] = x[-1, -1] = 0
    weights = np.where(x == 0, 0.0, 2.0)

    def f(x, scale):
        grown = np.exp(x)
        return np.sum(np.sin(grown) * grown + weights * np.sqrt(abs(x)) - scale * np.cos(x))

    value, (by_x, by_scale) = tl.value_and_grad(f, (0, 1))(x, 3.0)
    grown = np.exp(x)
    root_slope = np.sign(x) / np.sqrt(np.where(x == 0, 1, abs(x)))
    assert_close(value, f(x, 3.0))
    assert_close(by_x, (np.cos(grown) * grown + np.sin(grown)) * grown + root_slope + 3 * np.sin(x))
    assert_close(by_scale, -np.sum(np.cos(x)))


def test_slopes_of_sine_and_cosine_keep_their_digits_near_their_zeros():
    x = np.concatenate([np.pi / 2 * np.arange(-2000, 2000), random.normal(size=9000) ** 9])
    np.testing.assert_allclose(tl.jvp(np.sin, (x,), (x * 0 + 1,))[1], np.cos(x), rtol=2e-14)
    np.testing.assert_allclose(tl.jvp(np.cos, (x,), (x * 0 + 1,))[1], -np.sin(x), rtol=2e-14)


def test_a_source_in_the_middle_of_a_formula():
    x = tl.constant(np.ones(LARGE))
    with tl.GradientTape() as tape:
        tape.watch(x)
        middle = 2 * x
        y = np.sum(3 * middle * middle)
    assert [np.unique(g.numpy()).tolist() for g in tape.gradient(y, [x, middle])] == [[24], [12]]


def test_floating_point_errors_reach_the_caller_from_any_block():
    x = np.ones(LARGE)
    x[-1] = 0
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        np.log(tl.constant(x))
    with np.errstate(divide="ignore"):
        assert np.log(tl.constant(x))[-1] == -np.inf


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dimensions", [2, 3, 4])
def test_distances_between_points(dimensions, dtype, order):
    x, y = (random.normal(size=(count, dimensions)).astype(dtype, order) for count in (170, 50))
    weights = random.normal(size=(170, 50)).astype(dtype)
    plain = x[:, None] - y

    def squared_distances(x, y):
        separations = x[:, None] - y
        assert separations.strides == plain.strides
        return np.sum(separations**2, -1)

    value, pullback = tl.vjp(squared_distances, x, y)
    np.testing.assert_array_equal(value, squared_distances(x, y), strict=True)
    by_x, by_y = pullback(weights)
    assert_close(by_x, 2 * (weights.sum(1)[:, None] * x - weights @ y), 1e-4)
    assert_close(by_y, 2 * (weights.sum(0)[:, None] * y - weights.T @ x), 1e-4)


def test_sets_of_points_that_do_not_match():
    with pytest.raises(ValueError, match="could not be broadcast together"):
        tl.constant(np.ones((3000, 3))) - np.ones((2000, 3))


def test_a_sum_of_negative_zeros_is_numpys():
    zeros = np.full((3000, 3), -0.0)
    assert np.sum(tl.constant(zeros), 1).tobytes() == np.sum(zeros, 1).tobytes()


def test_one_matrix_applied_many_times():
    vectors = random.normal(size=(2 * OUTERS_AT_ONCE + 3, 3))

    def f(a):
        return sum(np.sum((2 * a @ v) ** 2) + v @ a @ v for v in vectors)

    a, gram = random.normal(size=(3, 3)), vectors.T @ vectors
    assert_close(tl.grad(f)(a), 8 * a @ gram + gram, 1e-10)
    assert_close(tl.hvp(f)(a, np.eye(3)), 8 * gram, 1e-10)


@pytest.mark.parametrize("triangle", [np.tril, np.triu])
def test_solving_a_triangular_system(triangle):
    a, b = triangle(random.normal(size=(150, 150))) + 20 * np.eye(150), random.normal(size=150)
    by_a, by_b = tl.grad(lambda a, b: np.sum(np.linalg.solve(a, b)), (0, 1))(a, b)
    weights = np.linalg.inv(a).sum(0)
    assert_close(by_b, weights)
    assert_close(by_a, -np.outer(weights, np.linalg.solve(a, b)))
    a[70, 70] = 0
    with pytest.raises(np.linalg.LinAlgError):
        np.linalg.solve(tl.constant(a), b)


@pytest.mark.parametrize("shift", [-1, 1])
def test_log_determinant_of_a_symmetric_matrix(shift):
    factor = random.normal(size=(170, 170))
    a = factor @ factor.T + shift * np.eye(170)
    assert_close(tl.grad(lambda a: np.linalg.slogdet(a)[1])(a), np.linalg.inv(a), 1e-9)
    if shift > 0:
        by_cholesky = tl.grad(lambda a: 2 * np.sum(np.log(np.diag(np.linalg.cholesky(a)))))(a)
        assert_close((by_cholesky + by_cholesky.T) / 2, np.linalg.inv(a), 1e-9)
        assert not np.triu(by_cholesky, 1).any()


@pytest.mark.parametrize("ufunc", [np.add, np.multiply, np.divide, np.hypot])
@pytest.mark.parametrize("shape", [(3,), (6000, 1), (1, 3)])
def test_any_ufunc_on_short_rows(ufunc, shape):
    x, y = random.normal(size=(6000, 3)).astype(np.float32), random.integers(1, 9, shape)
    for pair in ((x, y), (y, x)):
        found = ufunc(tl.constant(pair[0]), pair[1]).numpy()
        np.testing.assert_array_equal(found, ufunc(*pair), strict=True)


@pytest.mark.parametrize("triangle", [np.tril, np.triu])
def test_solving_a_stack_of_triangular_systems(triangle):
    a = triangle(random.normal(size=(2, 1, 101, 101))) + 20 * np.eye(101)
    b = random.normal(size=(3, 101, 2))
    assert_close(np.linalg.solve(tl.constant(a), b), np.linalg.solve(a, b))


def test_a_graph_by_blocks_with_comparisons_and_choices():
    def f(x, limit):
        inside = (abs(x) < limit) & (x != 0)
        return np.where(inside, np.sin(x), 2 * x), inside

    x = random.normal(size=(LARGE // 100 + 7, 100))
    for found, wanted in zip(tl.function(f)(x, 1.0), f(x, 1.0), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
