"""Writes, layouts and empty results under `function` and `vmap`."""

import numpy as np
import pytest

import tapelib as tl
from tapelib.errors import ConversionError, StateError

WRAPPERS = {
    "function": tl.function,
    "compiled": lambda f: tl.function(f, jit_compile=True),
    "vmap": lambda f: lambda x: tl.vmap(f)(x[None])[0],
}


def count_positive(x):
    counts = (0 * x).astype(int)
    counts[...] = x > 0
    counts[1] = x[1]
    return counts


def mark_largest(x):
    marks = x > 100
    marks[np.argmax(x)] = np.argmax(x)
    return marks


def add_at_places(x):
    counts = (0 * x).astype(np.int16)
    np.add.at(counts, [0, 0, 2], np.argsort(x))
    return counts


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("f", [count_positive, mark_largest, add_at_places])
def test_a_write_into_integers_casts(f, wrapper):
    x = np.array([-1.0, 2.5, 0.5])
    np.testing.assert_array_equal(WRAPPERS[wrapper](f)(x), f(x), strict=True)


def test_a_write_into_integers_that_would_lose_a_derivative():
    with pytest.raises(ConversionError, match="integer or boolean array"):
        tl.grad(lambda xs: np.sum(xs * tl.vmap(count_positive)(xs)))(np.ones((2, 3)))


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("transform", [tl.grad, tl.hessian, tl.vmap])
@pytest.mark.parametrize("nothing", [None, (), {"note": "fine"}])
def test_a_traced_function_with_no_array_among_its_results(nothing, transform, jit_compile):
    @tl.function(jit_compile=jit_compile)
    def check(x):
        np.linalg.cholesky(np.sum(x) * np.eye(2))
        return nothing

    def f(x):
        assert check(x) == nothing
        return np.sum(x**3)

    x = np.array([1.0, 2.0])
    np.testing.assert_allclose(transform(f)(x), transform(lambda x: np.sum(x**3))(x))


def test_a_batched_branch_may_not_write_to_a_large_array():
    settings = [{"log": np.zeros(1)} for _ in range(300)] + [{"log": np.zeros(100_000)}]

    def noted(x):
        settings[-1]["log"][7] = 1
        return x

    with pytest.raises(StateError, match="wrote to an array"):
        tl.vmap(lambda x: tl.cond(x > 0, np.sin, noted, x))(np.ones(2))
    assert not settings[-1]["log"].any()


def total_off_the_diagonal(y):
    y.ravel()[:: len(y) + 1] = 0
    return np.sum(y * np.arange(len(y)))


ROWS = np.broadcast_to(np.array([1.0, 3.0, 2.0]), (3, 3))


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: 2 * x, ROWS),
        (lambda x: 2 * x, ROWS.T),
        (np.sort, np.asfortranarray(ROWS)),
        (lambda x: x[:, np.argsort(x[0])], ROWS.copy()),
        (lambda x: np.copy(np.broadcast_to(x[0], (3, 3))), ROWS.copy()),
        (lambda x: np.linalg.cholesky(x @ x.T + np.eye(3), upper=True), ROWS.copy()),
        (lambda x: np.cumprod(x, 0), np.ones((70, 70), order="F")),
    ],
)
def test_a_write_through_ravel_reaches_what_it_does_in_numpy(f, x):
    def total(x):
        return total_off_the_diagonal(f(x))

    for wrapper in WRAPPERS.values():
        assert wrapper(total)(x) == pytest.approx(total(x))
    assert tl.value_and_grad(total)(x)[0] == pytest.approx(total(x))


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.T.copy(),
        lambda x: 2 * x.T.copy(),
        lambda x: np.broadcast_to(x[0], x.shape).copy(),
        tl.grad(lambda x: np.sum(np.sum(x, 0) ** 2)),
    ],
)
def test_a_result_in_c_order_stays_in_it(f, jit_compile):
    x = np.ones((70, 70))
    assert f(x).flags.c_contiguous
    assert tl.function(f, jit_compile)(x).flags.c_contiguous
