"""What machine code spares itself, which must change no result."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import tapelib as tl
from tapelib.native import row_blocks
from tapelib.plumbing import nest

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    RANDOM.bit_generator.state = np.random.PCG64(1).state


def compiled(f):
    return tl.function(f, jit_compile=True)


def assert_close(got, wanted):
    for x, y in zip(nest.leaves(got), nest.leaves(wanted), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-9, atol=1e-12, strict=True)


def nearest_cost(centres, points):
    return np.sum(np.min(np.sum((points[:, None] - centres) ** 2, 2), 1))


def test_a_broadcast_is_stored_neither_by_the_trace_nor_by_the_code():
    def newton(centres, points):
        slope = tl.grad(lambda centres: 3 * nearest_cost(centres, points))
        return tl.jvp(slope, (centres,), (np.ones(centres.shape),))

    points, centres = RANDOM.normal(size=(500, 200)), RANDOM.normal(size=(40, 200))
    compiled(newton)(centres[:2], points[:3])
    tracemalloc.start()
    slope, curvature = compiled(newton)(centres, points)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500 * 40 * 200 * 8 / 4
    owners = np.argmin(np.sum((points[:, None] - centres) ** 2, 2), 1) == np.arange(40)[:, None]
    counts = owners.sum(1, keepdims=True)
    assert_close(
        (slope, curvature), (6 * (counts * centres - owners @ points), 6 * counts + 0 * slope)
    )


@pytest.mark.parametrize("first", [0.0, 1.0, np.nan])
def test_rounds_with_a_zero_cotangent_are_skipped_and_no_others(first):
    def f(centres, points, weights):
        return np.sum(weights * np.sum((points[:, None] - centres) ** 2, 2))

    points, centres = RANDOM.normal(size=(300, 40)), RANDOM.normal(size=(30, 40))
    weights = RANDOM.normal(size=(300, 30)) * (RANDOM.random((300, 30)) < 0.05)
    weights[0, 0], weights[:, 1], weights[7] = first, 0, 0
    terms = 2 * weights[..., None] * (centres - points[:, None])
    gradient = compiled(tl.grad(f, (0, 1)))
    for _ in range(2):
        assert_close(gradient(centres, points, weights), (terms.sum(0), -terms.sum(1)))


def test_a_shifted_product_is_computed_where_it_is_read():
    def f(x, y):
        return y + np.concatenate([x[:1], x[1:] * y[:-1]]) / 3

    x, y = RANDOM.normal(size=(2, 50))
    assert_close(compiled(f)(x, y), f(x, y))
    assert "in 1 loops" in compiled(f).trace(x, y).report()


def test_small_jacobians_of_many_examples_share_their_loops():
    def f(x):
        return np.sin(x) * np.sum(x**2)

    xs, jacobians = RANDOM.normal(size=(100, 3)), compiled(tl.vmap(tl.jacobian(f)))
    wanted = [np.diag(np.cos(x)) * (x @ x) + 2 * np.outer(np.sin(x), x) for x in xs]
    assert_close(jacobians(xs), np.array(wanted))
    assert "[100, " not in jacobians.trace(xs).report()


@pytest.mark.parametrize("length", [64, 67])
@pytest.mark.parametrize("order", "CF")
def test_a_huge_matrix_is_read_by_blocks(length, order, monkeypatch):
    monkeypatch.setattr(row_blocks, "_BYTES_OF_A_BLOCK", 4 * 6 * 8)
    matrix = np.asarray(RANDOM.normal(size=(length, 6)), order=order)

    def f(w, y):
        scores = np.tanh(matrix @ w - y) * y[0]
        return scores @ matrix, np.sum(scores), scores, (scores / np.sum(scores)) @ matrix

    w, y = RANDOM.normal(size=6), RANDOM.normal(size=length)
    assert_close(compiled(f)(w, y), f(w, y))
    assert f"scan of {(length - 1) // 4} steps" in compiled(f).trace(w, y).report()


def test_a_sum_of_few_large_slabs():
    x = RANDOM.normal(size=(3, 200, 300))
    assert_close(compiled(lambda x: (np.exp(x).sum(0), x.max(0)))(x), (np.exp(x).sum(0), x.max(0)))


MATRIX = sparse.random_array((20, 20), density=0.2, rng=RANDOM).tocsr()
TABLE = np.linspace(-2, 2, 9)
STEPS = {
    "sort": np.sort,
    "sort of columns": lambda x: np.sort(x.reshape(5, 4), 0, stable=True).ravel(),
    "cumprod": np.cumprod,
    "running maximum": np.maximum.accumulate,
    "sparse": lambda x: MATRIX @ x + MATRIX.T @ x,
    "sparse by a matrix": lambda x: (MATRIX @ np.outer(x, x[:11]))[:, 10],
    "complex sparse": lambda x: ((MATRIX * (1 + 2j)) @ np.exp(1j * x)).imag,
    "sparse entries": lambda x: (
        sparse.csr_array((x, (np.arange(20) // 2, np.arange(20))), (20, 20)).T @ x
    ),
    "convolve": lambda x: np.convolve(x, x[:5], "same") + np.correlate(x[:3], x, "full")[2:],
    "interp": lambda x: np.interp(x, TABLE, np.sin(TABLE)),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_that_need_no_python(name):
    def f(x):
        for _ in range(3):
            x = np.sin(x + STEPS[name](x))
        return x @ np.arange(20)

    x, v = RANDOM.normal(size=(2, 20))
    graph = compiled(tl.value_and_grad(f)).trace(v)
    value, gradient = graph(x)
    assert "Through NumPy: none" in graph.report()
    assert_close(value, f(x))
    np.testing.assert_allclose(gradient @ v, (f(x + 1e-7 * v) - f(x - 1e-7 * v)) / 2e-7, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i4", "u1", "?"])
def test_places_are_numpys_also_at_ties_and_nans(dtype):
    def f(x, table):
        orders = [np.argsort(x), np.argsort(x, 0, kind="stable"), np.argsort(x, None, stable=True)]
        return orders, [np.searchsorted(table, x, side) for side in ("left", "right")]

    g = compiled(f)
    for x in (RANDOM.permutation(120), RANDOM.integers(5, size=120)):
        x = x.reshape(4, 30).astype(dtype)
        for _ in range(1 + (dtype[0] == "f")):
            table = np.sort(x[0, :13])
            assert_close(g(x, table), f(x, table))
            x[:2, 3] = np.nan if dtype[0] == "f" else 0
